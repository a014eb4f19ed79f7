"""Gives each user their *options*: the entries of their finished list, and what could replace them.

Those are the user's further candidates, their proposals, and items that the model has not scored
for them. Users get the last kind in turns, from a queue in which each group comes up as often as
its floor asks. So a floor can be met for a new supplier, and a user without a history can share
the cost.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit
from evenhand.recommend.guarantees.bounds import NO_CEILING, PLACES, Bounds
from evenhand.recommend.rules.apply import ItemFilter
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block, Columns
from evenhand.spark.ragged import Array, Ragged

SCHEMA = "options array<int>, option_scores array<float>"

# The queue has about so many entries for each item in it.
QUEUE_ENTRIES_PER_ITEM = 4
# A prime that spreads the users' first turns over the queue.
TURN_STRIDE = 7_919


class Breadth(NamedTuple):
    """How many options each user gets, besides their list and their proposals."""

    candidates: int
    # A user with fewer options than this gets turns to make up the number.
    at_least: int
    # Every user gets this many turns more.
    turns: int


@dataclass(frozen=True)
class OptionFinder:
    """Gives a block of users the columns of `SCHEMA`. A user's options begin with their list.

    An option's score is the model's, with any boost. An item that the model has not scored ranks
    below all that it has, in the order of the fallback.
    """

    breadth: Breadth
    item_filter: ItemFilter
    boosts: Array
    fallback_scores: Array
    queue: Array

    @staticmethod
    def of(
        rules: Rules, catalogue: Catalogue, bounds: Bounds, breadth: Breadth, missed: Array | None
    ) -> "OptionFinder":
        """`missed` is the items' exposure on an earlier try that broke the bounds, if any."""
        catalogue = catalogue.with_untrained
        item_filter, boosts = ItemFilter(rules, catalogue), rules.boosts(catalogue)
        fallback_scores = catalogue.fallback_scores(rules.fallback).astype(np.float64)
        # Without a fallback, the user has asked for nothing but what the model scores.
        is_known = (catalogue.pop > 0) | np.asarray(catalogue.items.get("listed", False), bool)
        eligible = item_filter.allowed & is_known & (rules.fallback != "none")
        appeal = eligible * (fallback_scores * boosts + fallback_scores.mean() / 10)
        return OptionFinder(
            breadth, item_filter, boosts, fallback_scores, _queue(bounds, appeal, missed)
        )

    def __call__(self, users: Block, lists: Ragged) -> Columns:
        """Returns the options of users whose block of candidates this is, and whose lists."""
        nothing = Ragged.from_lengths(np.zeros(len(users), np.int64), np.empty(0, np.int32))
        seen, out_of_area = nothing, np.empty((0, 0), bool)
        if len(self.queue):
            exclusions = self.item_filter.exclusions(users)
            seen, out_of_area = exclusions.per_user, exclusions.out_of_area
        proposed, proposed_scores = nothing, np.empty(0, np.float32)
        if "proposed" in users:
            proposed = users.ragged("proposed")
            proposed_scores = users.ragged("proposed_scores").values
        options, scores = _gather(
            users["user"].astype(np.int64),
            lists.copied(np.int32),
            (users.ragged("items").copied(np.int32), users.ragged("scores").values.astype(float)),
            (proposed.copied(np.int32), proposed_scores.astype(float)),
            (self.queue, seen.copied(np.int32), out_of_area),
            self.breadth,
        )
        self._score_the_unscored(options, scores)
        boosts = self.boosts[options.values]
        scores = np.where(scores > 0, scores * boosts, scores / boosts)
        # The auction keeps an infinite score for the entries that must stay.
        scores = np.clip(scores, -1e30, 1e30).astype(np.float32)
        return {"options": options, "option_scores": options.with_values(scores)}

    def _score_the_unscored(self, options: Ragged, scores: Array) -> None:
        """Replaces each NaN by a score below the user's lowest, in the fallback's order."""
        unscored = np.flatnonzero(np.isnan(scores))
        if not len(unscored):
            return
        best = self.fallback_scores.max()
        lowest = np.fmin.reduceat(np.append(scores, np.nan), options.offsets[:-1])
        lowest = np.where(np.isnan(lowest), best, lowest)[options.owners()[unscored]]
        shortfall = 1 - self.fallback_scores[options.values[unscored]] / best
        scores[unscored] = lowest - np.abs(lowest) * shortfall


def _queue(bounds: Bounds, appeal: Array, missed: Array | None) -> Array:
    """Returns the items that users get in turns, shuffled, with repeats for those most needed.

    Each need gets an equal part of the queue: the floors, coverage, the ceilings, and whatever of
    those an earlier try has `missed`. Within a group, the items with more `appeal` come up more.
    """
    members, is_eligible = bounds.members, appeal > 0

    def by_item(by_group: Array) -> Array:
        of_group = members @ appeal
        return appeal * (members.T @ (by_group / bounds.place / np.where(of_group, of_group, 1)))

    needs = [by_item(bounds.floors), is_eligible * bounds.coverable * float(bounds.min_covered)]
    if (bounds.ceilings < NO_CEILING).any():
        needs.append(appeal * bounds.coverable)
    if missed is not None:
        exposure = bounds.exposure(missed)
        needs.append(by_item(np.maximum(bounds.floors - exposure, 0)))
        if (exposure > bounds.ceilings).any():
            needs.append(appeal * (members.T @ (exposure >= bounds.ceilings) == 0))
        if bounds.covered(missed) < bounds.min_covered:
            needs.append(1.0 * (is_eligible & bounds.coverable & (missed[PLACES] == 0)))
    shares = sum((need / need.sum() for need in needs if need.any()), np.zeros(len(appeal)))
    entries = QUEUE_ENTRIES_PER_ITEM * np.count_nonzero(shares) * shares / max(shares.sum(), 1)
    queue = np.repeat(np.arange(len(appeal), dtype=np.int32), np.ceil(entries).astype(int))
    return np.random.default_rng(0).permutation(queue)


@njit(cache=True)
def _gather(
    users: Array,
    lists: Ragged,
    candidates: tuple[Ragged, Array],
    proposals: tuple[Ragged, Array],
    turns: tuple[Array, Ragged, Array],
    breadth: Breadth,
) -> tuple[Ragged, Array]:
    """Returns each user's distinct options, and their scores, with NaN where there is none."""
    (candidate_items, candidate_scores), (proposed, proposed_scores) = candidates, proposals
    queue, seen, out_of_area = turns
    most = (
        len(lists.values) + len(proposed.values) + len(users) * (breadth.at_least + breadth.turns)
    )
    most += min(len(candidate_scores), len(users) * breadth.candidates)
    offsets, items = np.zeros(len(users) + 1, np.int64), np.empty(most, np.int32)
    scores = np.full(most, np.nan)
    largest = 0
    for numbers in (lists.values, candidate_items.values, proposed.values, queue, seen.values):
        largest = max(largest, numbers.max() if len(numbers) else 0)
    # For each item, the last user who has it as an option or has seen it, and where it then is.
    taken_by, positions = np.full(largest + 1, -1, np.int32), np.empty(largest + 1, np.int64)
    end = 0
    for user in range(len(users)):
        for item in lists.values[lists.offsets[user] : lists.offsets[user + 1]]:
            items[end], taken_by[item], positions[item] = item, user, end
            end += 1
        list_end = end
        for at in range(candidate_items.offsets[user], candidate_items.offsets[user + 1]):
            item = candidate_items.values[at]
            if taken_by[item] == user:
                scores[positions[item]] = candidate_scores[at]
            elif end - list_end < breadth.candidates:
                items[end], scores[end], taken_by[item] = item, candidate_scores[at], user
                end += 1
        for at in range(proposed.offsets[user], proposed.offsets[user + 1]):
            item = proposed.values[at]
            if taken_by[item] != user:
                items[end], scores[end], taken_by[item] = item, proposed_scores[at], user
                end += 1

        wanted = max(list_end + breadth.at_least, end) + breadth.turns
        if end < wanted:
            for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
                taken_by[item] = user
            for turn in range(len(queue)):
                item = queue[(users[user] * TURN_STRIDE + turn) % len(queue)]
                if taken_by[item] != user and not (len(out_of_area) and out_of_area[user, item]):
                    items[end], taken_by[item] = item, user
                    end += 1
                    if end == wanted:
                        break
        offsets[user + 1] = end
    return Ragged(offsets, items[:end].copy()), scores[:end].copy()
