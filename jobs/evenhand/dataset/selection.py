"""One split of the timelines into training and held-out events.

Which events of a timeline a fold trains on, and which it holds out.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.outliers import within_repeats
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged


@dataclass(frozen=True)
class Cut:
    """A rule that says which events are held out.

    Events of one instant are ordered by `lots`, so that no id is likelier to be held out.
    """

    method: Literal["time", "last_per_user", "random", "given"]
    fraction: float = 0.2
    seed: int = 0
    # The time and the lot of the first event that a time split holds out.
    first: tuple[int, float] = (0, 0.0)

    def holds_out(self, timelines: Block, eligible: Array, item_keys: Array) -> Array:
        """Marks the events that are held out, among those that `eligible` marks."""
        if self.method == "given":
            return eligible & timelines.ragged("held_out").values
        if self.method == "last_per_user":
            held = self._last_per_user(timelines, without_interests(timelines, eligible), item_keys)
            if "interests" in timelines:
                held |= eligible & self._later_interests(timelines, held, item_keys)
            return held
        if self.method == "random":
            events = np.arange(len(eligible))
            return eligible & (self.lots(timelines, events, item_keys) < self.fraction)
        time, lot = self.first
        times = timelines.ragged("times").values
        held, tied = times > time, np.flatnonzero(times == time)
        held[tied] = self.lots(timelines, tied, item_keys) >= lot
        return eligible & held

    def lots(self, timelines: Block, events: Array, item_keys: Array) -> Array:
        """Draws a number in [0, 1) for each event at these places, from the seed and its two ids.

        It is the SplitMix64 finaliser of the ids' hashes, so it is the same in any partitioning.
        """
        items = timelines.ragged("items")
        owners = np.searchsorted(items.offsets, events, side="right") - 1
        user, item = (
            keys.astype(np.uint32).astype(np.uint64)
            for keys in (timelines["key"][owners], item_keys[items.values[events]])
        )
        mixed = (user << 32 | item) + np.uint64((self.seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
        return (mixed ^ mixed >> 31) / 2.0**64

    def _last_per_user(self, timelines: Block, eligible: Array, item_keys: Array) -> Array:
        places = np.flatnonzero(eligible)
        times = timelines.ragged("times").where(eligible)
        owners = times.owners()
        first_held = (times.offsets[1:] - share_of(times.lengths, self.fraction))[owners]
        is_held = np.arange(len(places)) >= first_held
        # Only the events of the instant at which a user's timeline is cut need to draw lots.
        tied = np.flatnonzero(times.values == times.values[np.maximum(first_held - 1, 0)])
        by_lot = np.lexsort((self.lots(timelines, places[tied], item_keys), owners[tied]))
        is_held[tied[by_lot]] = is_held[tied]
        held = np.zeros_like(eligible)
        held[places] = is_held
        return held

    def _later_interests(self, timelines: Block, held: Array, item_keys: Array) -> Array:
        """Marks the interests that do not come before their user's first `held` event."""
        times = timelines.ragged("times")
        owners = times.owners()
        first_time = np.full(times.size, np.iinfo(np.int64).max)
        np.minimum.at(first_time, owners[held], times.values[held])
        is_later = times.values > first_time[owners]
        tied = np.flatnonzero(times.values == first_time[owners])
        lots, first_lot = self.lots(timelines, tied, item_keys), np.ones(times.size)
        np.minimum.at(first_lot, owners[tied][held[tied]], lots[held[tied]])
        # A view draws the same lot as the purchase of its item, and so is held out with it.
        is_later[tied] = lots >= first_lot[owners[tied]]
        return np.asarray(is_later & timelines.ragged("interests").values)


def share_of(count: Any, fraction: float) -> Any:
    """floor(count × fraction), where 0.7 × 10 is 7 in spite of binary fractions."""
    return np.floor(np.round(count * fraction, 6)).astype(np.int64)


@dataclass(frozen=True)
class Selection:
    """Says which events a fold trains on and which it holds out, as masks over timelines.

    The `prepare` filters apply first, and then each cut in turn divides what is left. The fold's
    test events are those that the last cut holds out.
    """

    since: int | None = None
    dropped_items: tuple[int, ...] = ()
    min_user_events: int = 0
    cuts: tuple[Cut, ...] = ()
    # Whether an item that the user already has can be part of the truth.
    repeats: bool = False
    # A user with more training events than this is outsized.
    user_limit: int | None = None
    # The instant at which the training events end. None for a log without times.
    now: int | None = None
    # What would split the training events once more, much as the last cut did. None without `now`.
    next_cut: Cut | None = None
    # By item number, a hash of the id. The cuts draw their lots from it.
    item_keys: Array = field(default_factory=lambda: np.empty(0, np.int32), compare=False)

    @staticmethod
    def from_json(fields: dict[str, Any], item_keys: Array) -> "Selection":
        cuts = tuple(Cut(**cut) for cut in fields["cuts"])
        next_cut = Cut(**fields["next_cut"]) if fields.get("next_cut") else None
        return replace(Selection(**fields), cuts=cuts, next_cut=next_cut, item_keys=item_keys)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "item_keys"}

    @property
    def horizon(self) -> int | None:
        """The length of time that `next_cut` holds out, if it cuts all users at one instant."""
        if self.now is None or self.next_cut is None or self.next_cut.method != "time":
            return None
        return self.now - self.next_cut.first[0]

    @property
    def is_cut_by_time(self) -> bool:
        return all(cut.method == "time" for cut in self.cuts)

    def then(self, cut: Cut) -> "Selection":
        """This selection, with its training events divided once more."""
        divided = replace(self, cuts=(*self.cuts, cut))
        if self.next_cut is None:
            return divided
        if cut.method != "time" or self.horizon is None:
            return replace(divided, next_cut=replace(cut, seed=cut.seed + 1))
        return divided.ending(cut.first[0], self.horizon)

    def ending(self, now: int, horizon: int) -> "Selection":
        """This selection ending at `now`, whose next cut holds out the `horizon` before that."""
        return replace(self, now=now, next_cut=Cut("time", first=(now - horizon, 0.0)))

    def for_guests(self) -> "Selection":
        """This selection for timelines that are one basket each, and so have few events."""
        return replace(self, min_user_events=0)

    def masks(self, timelines: Block) -> tuple[Array, Array]:
        """The events on the training side, and those on the test side. Both include dislikes."""
        items = timelines.ragged("items")
        training = np.ones(len(items.values), bool)
        if self.since is not None:
            training &= timelines.ragged("times").values >= self.since
        if self.dropped_items:
            training &= ~np.isin(items.values, self.dropped_items)
        if self.min_user_events:
            active = items.where(training).lengths >= self.min_user_events
            training &= np.repeat(active, items.lengths)
        test = np.zeros_like(training)
        for cut in self.cuts:
            test = cut.holds_out(timelines, training, self.item_keys)
            training &= ~test
        return training, test

    def seen(self, timelines: Block, training: Array) -> Array:
        """Marks the events that make an item seen, so that the rules keep it off the user's list.

        For published lists that is all of them. For a measured fold it is the `training` events and
        those from before the window. What the other filters remove never happened, as in the
        papers. An interest makes nothing seen.
        """
        known = training if self.cuts else np.ones_like(training)
        if self.cuts and self.since is not None:
            known = training | (timelines.ragged("times").values < self.since)
        return without_interests(timelines, known)

    def ordinary(self, timelines: Block, training: Array) -> Array:
        """The `training` events of users who are not outsized."""
        if self.user_limit is None:
            return training
        items = timelines.ragged("items")
        return training & np.repeat(items.where(training).lengths <= self.user_limit, items.lengths)

    def counted(self, timelines: Block, training: Array) -> Array:
        """The `training` events that PopCount and PageRank count, which no one user dominates."""
        likes = liked(timelines, self.ordinary(timelines, training))
        return within_repeats(timelines.ragged("items"), likes)

    def training(self, timelines: Block, column: str) -> Ragged:
        return timelines.ragged(column).where(self.masks(timelines)[0])


def counted_timelines(
    timelines: DataFrame, selection: Selection, numbers: Array, ties_by_lot: bool = False
) -> DataFrame:
    """The timelines' arrays cut down to the `counted` events, with items renumbered.

    Events of one instant stay in the order of their items' ids, unless they are to draw lots.
    """
    arrays = {name: kind for name, kind in timelines.dtypes if kind.startswith("array")}

    def cut(block: Block) -> Columns:
        counted = selection.counted(block, selection.masks(block)[0])
        places, times = np.flatnonzero(counted), block.ragged("times").where(counted)
        if ties_by_lot:
            # With a seed that no split has, or the order would depend on what was held out.
            lots = Cut("random", seed=-1).lots(block, places, selection.item_keys)
            places = places[np.lexsort((lots, times.values, times.owners()))]
        kept = {name: times.with_values(block.ragged(name).values[places]) for name in arrays}
        return kept | {"items": times.with_values(numbers[kept["items"].values])}

    return map_blocks(timelines, cut, ", ".join(f"{name} {kind}" for name, kind in arrays.items()))
