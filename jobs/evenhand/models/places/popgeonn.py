"""PopGeoNN: popularity, similar users' votes and closeness to the midpoint, in equal parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from evenhand.dataset import geo
from evenhand.dataset.training import Training
from evenhand.deferred import np
from evenhand.models.base import Fitted
from evenhand.models.places.coordinates import coordinates_of, km_between
from evenhand.models.solvers.neighbours import Neighbourhood
from evenhand.models.user_knn import VoteScorer, fit_votes
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

# A place that is nearer than this counts as this far, so that closeness stays finite.
MIN_KM = 0.01


class PopGeoNn(Neighbourhood):
    """Adds up a place's popularity, its votes under `user_knn`, and its closeness to the user.

    Closeness is 1 / km from the midpoint of the user's places. Each of the three is divided by its
    largest value among the user's allowed places. It also serves users without a history.
    """

    needs_coordinates = True
    explanation = "Offers places that are popular, visited by similar users, and near."
    lists_for = ("user",)

    type: Literal["popgeonn"] = "popgeonn"

    def fit(self, training: Training) -> Fitted:
        coordinates = coordinates_of(training.catalogue, self)
        vote_scorer, votes = fit_votes(self, training)
        return Fitted(
            PopGeoNnScorer(training.catalogue.pop, coordinates, vote_scorer), per_user=(votes,)
        )


@dataclass(frozen=True)
class PopGeoNnScorer:
    pop: Array
    coordinates: Array
    votes: VoteScorer

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        midpoints = geo.midpoints(users.ragged("history"), self.coordinates)
        km = km_between(midpoints, self.coordinates)
        closeness = np.nan_to_num(1 / np.maximum(km, MIN_KM))
        popularity = np.tile(self.pop.astype(np.float64), (len(users), 1))
        scores = np.zeros_like(closeness)
        for part in popularity, self.votes.score(users, exclude), closeness:
            # Each part is a share of its best candidate, not of a place that the user has seen.
            exclude(part)
            best = part.max(axis=1, keepdims=True)
            scores += np.maximum(part, 0) / np.where(best > 0, best, 1)
        return scores.round(9)
