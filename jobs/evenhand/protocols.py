"""All that a model or a re-ranker of your own is built from. docs/own-code.md explains each."""

from evenhand.catalogue import Catalogue
from evenhand.config.models import Model
from evenhand.config.rerank import Needs, Reranker, Reserves
from evenhand.models.base import Fitted, Scorer, Training, interaction_matrix
from evenhand.ragged import Array, Ragged
from evenhand.rerank.chain import Candidates, Chains
from evenhand.rerank.pool import Pool, Rerank
from evenhand.spark.blocks import Block

__all__ = [
    "Array",
    "Block",
    "Candidates",
    "Catalogue",
    "Chains",
    "Fitted",
    "Model",
    "Needs",
    "Pool",
    "Ragged",
    "Rerank",
    "Reranker",
    "Reserves",
    "Scorer",
    "Training",
    "interaction_matrix",
]
