"""The re-ranker `xquad`."""

from __future__ import annotations

from typing import Literal

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Needs, Rerank, Reranker, Weight
from evenhand.recommend.rerankers.groups import mixing_step, next_of_group
from evenhand.spark.ragged import Array, Ragged


class XQuad(Reranker):
    """Smooth xQuAD (Abdollahpouri, Burke and Mobasher, 2019): mixes head and tail as the user does.

    It fills a list greedily. With each user's scores scaled to run from 0 to 1, the next item
    maximises (1 − `weight`) × score + `weight` × (its group's share of the user's history) ×
    (1 − that group's share of the list so far). The next step sees only its k items.
    """

    strength_name = "weight"
    ladder = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
    explanation = "Mixes popular and long-tail items in each list as the user's history does."

    type: Literal["xquad"] = "xquad"
    weight: Weight = 0.3
    """The strength, from 0 for the order of the scores to 1 for the mix alone."""

    def needs(self) -> Needs:
        return Needs(histories=True)

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        return mixing_step(catalogue.tail.astype(np.int8), 2, _greedy, self.weight, k)

    @property
    def title(self) -> str:
        return "xQuAD"


@njit(cache=True)
def _greedy(
    groups: Ragged, relevance: Array, depth: Array, history_mix: Array, weight: float, k: int
) -> Array:
    """Fills each list a position at a time, with a bonus for the group that it lacks so far.

    A group's items share their bonus, so only its best one left can win a position.
    """
    places = np.full((len(depth), k), -1)
    for user in range(len(depth)):
        end = groups.offsets[user] + depth[user]
        # Each group's first place that is not on the list yet, and its items on the list.
        firsts, counts = np.full(2, groups.offsets[user]), np.zeros(2)
        for rank in range(min(k, depth[user])):
            best, pick = -np.inf, end
            for group in range(2):
                first = firsts[group] = next_of_group(groups.values, group, firsts[group], end)
                if first < end:
                    bonus = history_mix[user, group] * (1 - counts[group] / max(rank, 1))
                    value = (1 - weight) * relevance[first] + weight * bonus
                    if value > best or (value == best and first < pick):
                        best, pick = value, first
            places[user, rank] = pick
            firsts[groups.values[pick]] += 1
            counts[groups.values[pick]] += 1
    return places
