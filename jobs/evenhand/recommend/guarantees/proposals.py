"""Finds, for each user, the items that would meet the guarantees' floors at the least cost.

A small supplier's items are among nobody's top candidates, so they are proposed apart. Each user
gets the items whose score stands highest above a threshold. The thresholds are set on a sample of
users, so that each group gets proposals in proportion to its floor.

Scoring every such item for every user would take too long on a large log. There the items are dealt
into `hands`, and each user is scored on one hand.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pyspark.sql import DataFrame
from scipy import sparse

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.training import Exclusions
from evenhand.deferred import njit
from evenhand.models.auto.model import AutoScorer
from evenhand.models.base import Scorer
from evenhand.models.search import users_per_slice
from evenhand.models.solvers.factorisation import FactorScorer
from evenhand.models.topk import top_k
from evenhand.recommend.guarantees.bounds import Groups, rank_weights
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.apply import ItemFilter
from evenhand.spark.blocks import Block, Columns, in_one_task
from evenhand.spark.ragged import Array, Ragged

SCHEMA = "proposed array<int>, proposed_scores array<float>"

# All users together get about so many proposals, and each from 3 to 20 for a place of their list.
TOTAL_PROPOSALS, FEWEST_PER_PLACE, MOST_PER_PLACE = 10_000_000, 3, 20
# About so many scores are computed in all, and so many for the sample.
TOTAL_SCORES, SAMPLE_SCORES = 2_000_000_000, 20_000_000
MIN_SAMPLE_USERS = 16
# A group's proposals are in proportion to its floor plus this, so that a small one has a choice.
SPARE_PLACES = 3
# Coverage can choose its items, and is offered this many times as many as it needs.
COVERAGE_CHOICE = 2
BALANCING_ROUNDS = 3
# A user's scores are put on a common scale by their mean and spread on about so many items.
SCALE_ITEMS = 256


def proposals_per_user(users: int, k: int) -> int:
    return min(max(TOTAL_PROPOSALS // users, FEWEST_PER_PLACE * k), MOST_PER_PLACE * k)


@dataclass(frozen=True)
class Proposer:
    """Gives a block of users their proposals, as the columns of `SCHEMA`.

    Attributes:
        scorer: The fitted model.
        item_filter: What the rules forbid.
        items: The items to propose, ascending. Hand h has every `hands`th of them, from the hth.
        groups: Groups × `items`, with a 1 for each item of a group.
        shares: Each group's share of all proposals.
        users: The number of users.
        per_user: How many proposals each gets.
        thresholds: For each of `items`, once they are set.
    """

    scorer: Scorer
    item_filter: ItemFilter
    items: Array
    groups: sparse.csr_array
    shares: Array
    users: int
    per_user: int
    thresholds: Array | None = None

    @staticmethod
    def of(
        recipes: Sequence[Recipe],
        scorer: Scorer,
        catalogue: Catalogue,
        rows: DataFrame | Block,
        users: int,
    ) -> "Proposer | None":
        """Returns the proposer for recipes that share their candidates, or None if none needs one.

        Args:
            recipes: Those of them that have guarantees.
            scorer: Their model's scorer.
            catalogue: The fold's items.
            rows: The users, as the scorer reads them.
            users: How many they are.
        """
        # Without personal scores, the options that users get in turns are as good as any.
        if not (recipes and recipes[0].model.is_personal):
            return None
        first = recipes[0]
        item_filter = ItemFilter(first.rules, catalogue)
        groups, floors = _groups_with_floors(recipes, catalogue, item_filter, users)
        items = np.flatnonzero((groups.sum(axis=0) > 0) & item_filter.allowed).astype(np.int32)
        if not len(items):
            return None
        per_user = proposals_per_user(users, first.k)
        shares = (floors + SPARE_PLACES) / (floors + SPARE_PLACES).sum()
        proposer = Proposer(scorer, item_filter, items, groups[:, items], shares, users, per_user)
        return replace(proposer, thresholds=proposer._thresholds_for(rows))

    def __call__(self, users: Block, exclusions: Exclusions, candidate_scores: Ragged) -> Columns:
        assert self.thresholds is not None
        proposed = np.full((len(users), self.per_user), -1, np.int32)
        proposed_scores = np.zeros(proposed.shape, np.float32)
        for hand, rows, scores in self._scores(users, exclusions):
            spreads = _means_and_spreads(scores)[1]
            best = top_k(scores - spreads * self.thresholds[hand :: self.hands], self.per_user)
            cells = rows[best.owners()], best.positions()
            proposed[cells] = self.items[hand :: self.hands][best.values]
            proposed_scores[cells] = scores[best.owners(), best.values]
        if isinstance(self.scorer, AutoScorer):
            # The ranker has scored only the candidates. The rest follow them in the order of `als`.
            lowest = candidate_scores.padded(np.inf).min(axis=1, keepdims=True, initial=1)
            largest = np.abs(proposed_scores).max(axis=1, keepdims=True, initial=1e-15)
            proposed_scores = lowest * (1 + proposed_scores / largest) / 2
        items = Ragged.from_padded(proposed, proposed >= 0)
        return {
            "proposed": items,
            "proposed_scores": items.with_values(proposed_scores[proposed >= 0]),
        }

    @cached_property
    def hands(self) -> int:
        return min(math.ceil(self.users * len(self.items) / TOTAL_SCORES), len(self.items))

    @cached_property
    def _factor_scorer(self) -> FactorScorer | None:
        """The part of the model that can score some items without the others, if it has one."""
        scorer = self.scorer.generator.als if isinstance(self.scorer, AutoScorer) else self.scorer
        return scorer if isinstance(scorer, FactorScorer) else None

    @cached_property
    def _positions(self) -> Array:
        """For each item of the catalogue, its position in `items`, or -1."""
        positions = np.full(len(self.item_filter.allowed), -1, np.int32)
        positions[self.items] = np.arange(len(self.items))
        return positions

    def _scores(self, users: Block, exclusions: Exclusions) -> Iterator[tuple[int, Array, Array]]:
        """Yields a hand's number, some rows of its users, and their scores for its items."""
        factors, hand_of_user = self._factor_scorer, users["user"] % self.hands
        if factors:
            user_factors = factors.user_factors(users)
            hand_of_user = np.where(users.ragged("history").lengths > 0, hand_of_user, -1)
        else:
            all_scores = self.scorer.score(users, exclusions.apply)
        for hand in np.unique(hand_of_user[hand_of_user >= 0]).tolist():
            items, its_users = self.items[hand :: self.hands], np.flatnonzero(hand_of_user == hand)
            item_factors = factors.item_factors[items] if factors else None
            step = users_per_slice(len(items))
            for rows in np.split(its_users, range(step, len(its_users), step)):
                if item_factors is None:
                    scores = all_scores[np.ix_(rows, items)].astype(np.float32)
                else:
                    scores = user_factors[rows] @ item_factors.T
                _hide_seen(scores, rows, exclusions.per_user, self._positions, hand, self.hands)
                if len(exclusions.out_of_area):
                    scores[exclusions.out_of_area[np.ix_(rows, items)]] = -np.inf
                yield hand, rows, scores

    def _thresholds_for(self, rows: DataFrame | Block) -> Array:
        """Sets the thresholds on every `stride`th user of each hand."""
        per_hand = max(SAMPLE_SCORES // len(self.items), MIN_SAMPLE_USERS)
        stride = math.ceil(self.users / self.hands / per_hand)
        if isinstance(rows, Block):
            return self._balance(rows.where(rows["user"] // self.hands % stride == 0), stride)
        sample = rows.where(f"user div {self.hands} % {stride} = 0")
        return in_one_task(sample, lambda block: self._balance(block, stride))

    def _balance(self, sample: Block, stride: int) -> Array:
        """Returns the thresholds at which the sample's proposals go to the groups by their shares.

        Groups and users take turns. A group's threshold lets through as many scores as it should
        get. Then each user's scores are shifted, until as many get through as the user should get.
        """
        hands = self.hands
        # A row for each item, and a column for each sampled user of the item's hand.
        shape = len(self.items), math.ceil(self.users / hands / stride)
        standard = np.full(shape, -np.inf, np.float32)
        needs_all_scores = self.item_filter.has_masks or not self._factor_scorer
        step = users_per_slice(len(self._positions)) if needs_all_scores else len(sample)
        for users in sample.slices(step):
            for hand, rows, scores in self._scores(users, self.item_filter.exclusions(users)):
                means, spreads = _means_and_spreads(scores)
                columns = users["user"][rows] // hands // stride
                standard[hand::hands, columns] = ((scores - means) / spreads).T

        wanted = np.ceil(self.shares * self.per_user * len(sample)).astype(np.int64)
        groups = Ragged(self.groups.indptr.astype(np.int64), self.groups.indices.astype(np.int32))
        thresholds = _lowest_thresholds(standard, groups, wanted)
        for _ in range(BALANCING_ROUNDS):
            for hand in range(hands):
                margins = standard[hand::hands].T - thresholds[hand::hands]
                if margins.shape[1] > self.per_user:
                    last = np.partition(margins, -self.per_user, axis=1)[:, -self.per_user]
                    standard[hand::hands] -= np.where(np.isfinite(last), last, 0)
            thresholds = _lowest_thresholds(standard, groups, wanted)
        return thresholds


def _groups_with_floors(
    recipes: Sequence[Recipe], catalogue: Catalogue, item_filter: ItemFilter, users: int
) -> tuple[sparse.csr_array, Array]:
    """Returns the recipes' groups that have a floor, as groups × items, and the floors in places.

    Each item that coverage may choose is a group with a floor of one place.
    """
    members, floors, to_cover = [], [], 0
    for recipe in recipes:
        weights = rank_weights(recipe.k)
        groups = Groups.of(recipe.guarantees, catalogue, recipe.rules)
        bounds = groups.bounds(users * recipe.k, users * int(weights.sum()))
        has_floor = np.flatnonzero(bounds.floors)
        members.append(bounds.members[has_floor][:, : catalogue.size])
        floors.append((bounds.floors / np.where(bounds.by_rank, weights.mean(), 1))[has_floor])
        to_cover = max(to_cover, bounds.min_covered)
    most_popular = item_filter.by_popularity[: COVERAGE_CHOICE * to_cover]
    members.append(sparse.eye_array(catalogue.size, dtype=np.int64, format="csr")[most_popular])
    floors.append(np.ones(len(most_popular)))
    return sparse.vstack(members, format="csr"), np.concatenate(floors)


def _means_and_spreads(scores: Array) -> tuple[Array, Array]:
    """Returns the mean and the standard deviation of each row's scores, each as a column."""
    some = scores[:, :: math.ceil(scores.shape[1] / SCALE_ITEMS)].astype(np.float64)
    is_scored = np.isfinite(some)
    counts = np.maximum(is_scored.sum(axis=1, keepdims=True), 1)
    means = np.where(is_scored, some, 0).sum(axis=1, keepdims=True) / counts
    squares = np.square(np.where(is_scored, some - means, 0)).sum(axis=1, keepdims=True)
    spreads = np.sqrt(squares / counts).astype(np.float32)
    return means.astype(np.float32), np.where(spreads > 0, spreads, np.float32(1))


@njit(cache=True, nogil=True)
def _hide_seen(
    scores: Array, users: Array, seen: Ragged, positions: Array, hand: int, hands: int
) -> None:
    for row, user in enumerate(users):
        for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
            if positions[item] >= 0 and positions[item] % hands == hand:
                scores[row, positions[item] // hands] = -np.inf


def _lowest_thresholds(scores: Array, groups: Ragged, wanted: Array) -> Array:
    """Returns each row's threshold: the lowest that lets a group's `wanted` best scores through."""
    thresholds = np.full(len(scores), np.inf, np.float32)
    for group, count in enumerate(wanted):
        rows = groups.row(group)
        of_group = scores[rows].ravel()
        if len(of_group := of_group[of_group > -np.inf]):
            rank = max(len(of_group) - count, 0)
            thresholds[rows] = np.minimum(thresholds[rows], np.partition(of_group, rank)[rank])
    return np.where(np.isfinite(thresholds), thresholds, np.float32(0))
