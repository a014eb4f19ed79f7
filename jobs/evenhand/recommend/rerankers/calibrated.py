"""The re-ranker `calibrated`."""

from __future__ import annotations

from typing import Literal

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Needs, Rerank, Reranker, Weight
from evenhand.recommend.rerankers.groups import BANDS, bands, mixing_step, next_of_group
from evenhand.spark.ragged import Array, Ragged


class Calibrated(Reranker):
    """Calibrated popularity (Abdollahpouri et al., 2021): mixes popularity bands as the user does.

    The bands `hits`, `middle` and `niche` hold 20%, 60% and 20% of the training events. It fills a
    list greedily. With each user's scores scaled to run from 0 to 1, the next item maximises
    (1 − `weight`) × Σ scores / k − `weight` × the Jensen-Shannon divergence, in bits, between the
    bands of the history and of the list. The next step sees only its k items.
    """

    strength_name = "weight"
    ladder = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
    explanation = "Gives each list the same mix of popular and niche items as the user's history."

    type: Literal["calibrated"] = "calibrated"
    weight: Weight = 0.3
    """The strength, from 0 for the order of the scores to 1 for the mix alone."""

    def needs(self) -> Needs:
        return Needs(histories=True)

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        return mixing_step(bands(catalogue), len(BANDS), _greedy, self.weight, k)


@njit(cache=True)
def _greedy(
    groups: Ragged, relevance: Array, depth: Array, history_mix: Array, weight: float, k: int
) -> Array:
    """Fills each list a position at a time, trading relevance against the mismatch of bands.

    A band's items shift the mix alike, so only its best one left can win a position.
    """
    places = np.full((len(depth), k), -1)
    band_count = history_mix.shape[1]
    for user in range(len(depth)):
        end = groups.offsets[user] + depth[user]
        # Each band's first place that is not on the list yet, and its items on the list.
        firsts, counts = np.full(band_count, groups.offsets[user]), np.zeros(band_count)
        for rank in range(min(k, depth[user])):
            best, pick = -np.inf, end
            for band in range(band_count):
                first = firsts[band] = next_of_group(groups.values, band, firsts[band], end)
                if first < end:
                    counts[band] += 1
                    mismatch = _jensen_shannon(history_mix[user], counts)
                    counts[band] -= 1
                    value = (1 - weight) * relevance[first] / k - weight * mismatch
                    if value > best or (value == best and first < pick):
                        best, pick = value, first
            places[user, rank] = pick
            firsts[groups.values[pick]] += 1
            counts[groups.values[pick]] += 1
    return places


@njit(cache=True)
def _jensen_shannon(user_mix: Array, counts: Array) -> float:
    """Returns the divergence of a list's mix of bands from the user's, or 0 without a history."""
    if not user_mix.any():
        return 0.0
    total, divergence = counts.sum(), 0.0
    for band in range(len(user_mix)):
        wanted, listed = user_mix[band], counts[band] / total
        for share in (wanted, listed):
            if share > 0:
                divergence += share * np.log2(2 * share / (wanted + listed)) / 2
    return divergence
