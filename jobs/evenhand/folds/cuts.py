"""One split of the timelines into training and held-out events."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from evenhand.folds.dislikes import without_interests
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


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
