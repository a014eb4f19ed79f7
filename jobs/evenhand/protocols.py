"""All that a model or a re-ranker of your own is built from. docs/own-code.md explains each."""

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.training import Training, interaction_matrix
from evenhand.models.base import Fitted, Model, Scorer
from evenhand.recommend.rerankers.base import Needs, Reranker, Reserves
from evenhand.recommend.rerankers.chain import Candidates, Chains
from evenhand.recommend.rerankers.pool import Pool, Rerank
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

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
