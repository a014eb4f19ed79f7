"""The re-ranker `by_model`."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from evenhand import limits
from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.models.base import AnyModel
from evenhand.recommend.rerankers.base import Needs, Pool, Rerank, Reranker, Weight
from evenhand.settings import describe


class ByModel(Reranker):
    """Reorders the top of a list by a second model (Sánchez, Bellogín and Boratto, 2023, Eq. 7).

    Candidates are ordered by `lambda` × their incoming rank + (1 − `lambda`) × their rank under the
    second model, and ties keep their order. The next step sees only its k items.
    """

    strength_name = "lambda"
    ladder = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0)
    settings_in_title = ("model",)
    explanation = "Reorders the top of each list by the scores of a second model."

    type: Literal["by_model"] = "by_model"
    model: AnyModel
    """The second model. An item that it does not score counts as 0."""
    lambda_: Weight = Field(0.5, alias="lambda")
    """The weight of the incoming order. Smaller is stronger, and 0 sorts by `model` alone."""
    top: int = Field(20, ge=1, le=limits.MAX_DEPTH)
    """How many of each user's first candidates it reorders. It takes at least `k`."""

    def needs(self) -> Needs:
        return Needs(models=[self.model])

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        weight, top = self.lambda_, max(self.top, k)

        def rerank(pool: Pool) -> Pool:
            pool = pool.top(top)
            scores = pool.scores_by(self.model)
            second_scores = pool.items.with_values(np.where(np.isfinite(scores), scores, 0))
            second_order = np.argsort(-second_scores.padded(-np.inf), axis=1, kind="stable")
            first_rank = np.arange(second_order.shape[1])
            second_rank = np.argsort(second_order, axis=1)
            # The paper's scores fall evenly with rank, so blending ranks gives the same order.
            blend = np.round(weight * first_rank + (1 - weight) * second_rank, 9)
            order = np.argsort(blend, axis=1, kind="stable")[:, :k]
            places = pool.items.offsets[:-1, None] + order
            return pool.selected(np.where(order < pool.depth[:, None], places, -1))

        return rerank

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """Returns nothing, since only the user can say which second model is worth trying."""
        return []

    @property
    def title(self) -> str:
        return f"By {describe(self.model)}"
