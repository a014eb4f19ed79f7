"""All that a model, a re-ranker or a delivery target of your own is built from.

Start with `Model`, `Reranker` or `Target`. docs/guides/own-code.md has an example of each.
"""

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.training import Training, interaction_matrix
from evenhand.models.base import Fitted, Model, Scorer
from evenhand.publish.targets.base import LiveLists, PlannedLists, Target, TargetError
from evenhand.recommend.rerankers.base import (
    Candidates,
    Chains,
    Needs,
    Pool,
    Rerank,
    Reranker,
    Reserves,
)
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

__all__ = [
    "Array",
    "Block",
    "Candidates",
    "Catalogue",
    "Chains",
    "Fitted",
    "LiveLists",
    "Model",
    "Needs",
    "PlannedLists",
    "Pool",
    "Ragged",
    "Rerank",
    "Reranker",
    "Reserves",
    "Scorer",
    "Target",
    "TargetError",
    "Training",
    "interaction_matrix",
]
