"""Calibrated popularity (Abdollahpouri et al., 2021): lists that mix bands as the history does."""

from __future__ import annotations

from typing import Literal

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Needs, Reranker, Weight
from evenhand.recommend.rerankers.groups import BANDS, bands, history_shares
from evenhand.recommend.rerankers.pool import Pool, Rerank, next_of_group
from evenhand.spark.ragged import Array, Ragged


class Calibrated(Reranker):
    strength_name = "weight"
    ladder = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
    explanation = "Gives each list the same mix of popular and niche items as the user's history."

    type: Literal["calibrated"] = "calibrated"
    weight: Weight = 0.3

    def needs(self) -> Needs:
        return Needs(histories=True)

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        band, weight = bands(catalogue), self.weight

        def rerank(pool: Pool) -> Pool:
            pool = pool.by_score()
            tastes = history_shares(pool.block.ragged("history"), band, len(BANDS))
            groups = pool.items.with_values(band[pool.items.values])
            return pool.selected(_greedy(groups, pool.relevance(), pool.depth, tastes, weight, k))

        return rerank


@njit(cache=True)
def _greedy(
    groups: Ragged, relevance: Array, depth: Array, tastes: Array, weight: float, k: int
) -> Array:
    """Fills each list a position at a time, trading relevance against the mismatch of bands.

    A band's items shift the mix alike, so only its best one left can win a position.
    """
    places = np.full((len(depth), k), -1)
    band_count = tastes.shape[1]
    for user in range(len(depth)):
        end = groups.offsets[user] + depth[user]
        heads, counts = np.full(band_count, groups.offsets[user]), np.zeros(band_count)
        for rank in range(min(k, depth[user])):
            best, pick = -np.inf, end
            for band in range(band_count):
                head = heads[band] = next_of_group(groups.values, band, heads[band], end)
                if head < end:
                    counts[band] += 1
                    mismatch = _jensen_shannon(tastes[user], counts)
                    counts[band] -= 1
                    value = (1 - weight) * relevance[head] / k - weight * mismatch
                    if value > best or (value == best and head < pick):
                        best, pick = value, head
            places[user, rank] = pick
            heads[groups.values[pick]] += 1
            counts[groups.values[pick]] += 1
    return places


@njit(cache=True)
def _jensen_shannon(taste: Array, counts: Array) -> float:
    """The divergence, in bits, of a list's mix of bands from the user's. 0 without a history."""
    if not taste.any():
        return 0.0
    total, divergence = counts.sum(), 0.0
    for band in range(len(taste)):
        wanted, listed = taste[band], counts[band] / total
        for share in (wanted, listed):
            if share > 0:
                divergence += share * np.log2(2 * share / (wanted + listed)) / 2
    return divergence
