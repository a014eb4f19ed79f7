"""Exposure prices: the more lists an item is on, the more score it takes to get onto another.

Users and prices take turns, as in the Frank-Wolfe method. `rerank.market` spreads the turns over
Spark; this is their arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

from pydantic import PositiveFloat

from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Candidates, Chains
from evenhand.recommend.rerankers.pool import Pool, Rerank
from evenhand.spark.ragged import Array, Ragged

ROUNDS = 30
# Users are sorted by the size of their scores into octaves, from 2^-150 to 2^150.
OCTAVES = 300
# Whoever is more than so many octaves above this quantile of users is on a scale of their own.
USUAL_QUANTILE, SPARE_OCTAVES = 0.9, 3


class Prices(Reranker):
    strength_name = "eta"
    ladder = (0.001, 0.002, 0.004, 0.007, 0.012, 0.02, 0.03, 0.045, 0.065, 0.1, 0.15, 0.25)
    only_once = costs_in_proportion = True
    explanation = (
        "Spreads recommendations over more of the catalogue: the more lists an item is on, the "
        "better it must suit a user to get onto another. A pipeline file calls it prices, but it "
        "has nothing to do with what items cost."
    )

    type: Literal["prices"] = "prices"
    eta: PositiveFloat = 0.005

    @property
    def title(self) -> str:
        return "Exposure balancing"

    @classmethod
    def fit_all(cls, steps: Sequence[Self], before: Chains, candidates: Candidates) -> list[Rerank]:
        """All steps settle their prices in the same rounds over the users."""
        from evenhand.recommend.rerankers.price_solver import solve_prices

        rows = solve_prices([step.eta for step in steps], before, candidates)
        return [priced(prices, candidates.k) for prices in rows]


class Offers(NamedTuple):
    """The part of a pool, in score order, that a round of pricing reads."""

    items: Ragged
    scores: Array
    depth: Array

    @staticmethod
    def of(pool: Pool) -> Offers:
        return Offers(pool.items, pool.scores, pool.depth)

    def top_scores(self, k: int) -> Array:
        """Sums up the users' top k scores, in a form that blocks can add up, for `usual_score`.

        Each user falls in the column for the octave of their largest absolute score. The three rows
        hold the number of users, the sum of their absolute scores, and the number of those.
        """
        counts = np.minimum(self.depth, k)
        top = self.items.positions() < np.repeat(counts, self.items.lengths)
        sizes = self.items.with_values(np.abs(self.scores)).where(top).padded(0, k)
        largest = sizes.max(axis=1)
        octaves = np.clip(np.frexp(largest)[1] + OCTAVES // 2, 0, OCTAVES - 1) * (largest > 0)
        terms = (largest > 0, sizes.sum(axis=1), counts)
        return np.array([np.bincount(octaves, term, OCTAVES) for term in terms])

    def demand(self, prices: Array, k: int) -> Array:
        """How many of these users pick each item."""
        picks = _pick(*self, prices, k)
        return np.bincount(self.items.values[picks[picks >= 0]], minlength=len(prices))


def usual_score(top_scores: Array) -> float:
    """The mean size of a top-k score, from `Offers.top_scores`.

    Users whose scores dwarf the others' are left out, or one of them would set everyone's prices.
    """
    users, total, count = top_scores
    place = int(USUAL_QUANTILE * max(users.sum() - 1, 0))
    end = np.searchsorted(np.cumsum(users), place, side="right") + SPARE_OCTAVES + 1
    return float(total[:end].sum() / max(count[:end].sum(), 1))


def settle(demand: Callable[[Array], Array], rates: Array, items: int) -> Array:
    """Lets demand and prices take turns, and returns a row of item prices for each rate.

    A rate is η in units of score. All rates share their rounds.
    """
    prices, exposure = np.zeros((2, len(rates), items), np.float32)
    for turn in range(ROUNDS):
        picks = demand(prices)
        even_share = np.maximum(picks.sum(axis=1, keepdims=True), 1) / items
        exposure += (picks / even_share - exposure) * 2 / (turn + 2)
        prices = (rates[:, None] * np.log1p(10 * exposure)).astype(np.float32)
    return prices


def priced(prices: Array, k: int) -> Rerank:
    """The step that picks each user's k items at these settled prices."""

    def rerank(pool: Pool) -> Pool:
        pool = pool.by_score()
        picks = _pick(*Offers.of(pool), prices, k)
        # What was not picked stays on as reserves, in case FA*IR follows.
        places = pool.items.with_values(_picks_first(picks, pool.items.offsets))
        return pool.arranged(places, np.minimum(pool.depth, k))

    return rerank


@njit(cache=True, nogil=True)
def _pick(items: Ragged, scores: Array, depth: Array, prices: Array, k: int) -> Array:
    """The k candidates, in score order, that maximise Σ score / log2(rank + 1) − Σ price.

    Takes or skips each candidate in turn; `best[n]` is the value of the best n so far.
    """
    places = np.full((len(depth), k), -1)
    discounts = 1 / np.log2(np.arange(k) + 2)
    best, longest = np.zeros(k + 1), depth.max()
    weighed, takes = np.empty(longest, np.int64), np.empty((longest, k), np.bool_)
    for user in range(len(depth)):
        best[1:] = -np.inf
        count, affordable = 0, np.inf
        for place in range(items.offsets[user], items.offsets[user] + depth[user]):
            price = prices[items.values[place]]
            if price >= affordable:
                continue
            score = scores[place]
            for rank in range(k - 1, -1, -1):
                value = best[rank] + score * discounts[rank] - price
                takes[count, rank] = value > best[rank + 1]
                best[rank + 1] = max(best[rank + 1], value)
            weighed[count] = place
            count += 1
            if count >= k:
                # Later candidates score no more than this one, so they must cost less than this.
                affordable = -np.inf
                for rank in range(k):
                    gain = best[rank] + score * discounts[rank] - best[rank + 1]
                    affordable = max(affordable, gain)
                if affordable <= 0:
                    break
        rank = min(k, count) - 1
        for candidate in range(count - 1, -1, -1):
            if rank >= 0 and takes[candidate, rank]:
                places[user, rank] = weighed[candidate]
                rank -= 1
    return places


@njit(cache=True)
def _picks_first(picks: Array, offsets: Array) -> Array:
    places = np.empty(offsets[-1], np.int64)
    for user in range(len(picks)):
        rank, behind = 0, offsets[user] + (picks[user] >= 0).sum()
        for place in range(offsets[user], offsets[user + 1]):
            if rank < picks.shape[1] and picks[user, rank] == place:
                places[offsets[user] + rank] = place
                rank += 1
            else:
                places[behind] = place
                behind += 1
    return places
