"""The whole model interface. A model is a function `fit(settings, training) -> Model`."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from pyspark.sql import DataFrame
from scipy import sparse

from evenhand.catalogue import Catalogue
from evenhand.config.models import Input, ModelSettings
from evenhand.ragged import Array
from evenhand.spark.blocks import Block

INPUT_COLUMNS: dict[Input, list[str]] = {"binary": [], "counts": ["counts"], "value": ["values"]}


@dataclass(frozen=True)
class Training:
    """`histories` follows `tables.HISTORIES`. Its user numbers are below `users`."""

    histories: DataFrame
    catalogue: Catalogue
    users: int

    @property
    def pairs(self) -> int:
        return int(self.catalogue.pop.sum())

    def with_dislikes(self, signed: bool = False) -> "Training":
        """For a model of ratings: the histories and the truth also hold what users rated down.

        `signed` suits a model that takes any rating above 0 for a like. See `tables.RATINGS`.
        """
        if "rated" not in self.histories.columns:
            return self
        ratings = self.histories.selectExpr(
            "user",
            "rated as history",
            f"{'signed_ratings' if signed else 'ratings'} as values",
            "truth_rated as truth",
            "truth_ratings as truth_values",
        )
        return replace(self, histories=ratings)

    def interactions(self, input_: Input) -> DataFrame:
        """The columns that `interaction_matrix` reads. Held-out items are not among them."""
        return self.histories.select("user", "history", *INPUT_COLUMNS[input_])


def interaction_matrix(block: Block, input_: Input, items: int) -> sparse.csr_array:
    """A row for each user of the block: 1, the visit count or the value, for each visited item."""
    history = block.ragged("history")
    columns = INPUT_COLUMNS[input_]
    data = block.ragged(columns[0]).values if columns else np.ones(len(history.values), np.float32)
    offsets = history.offsets.astype(np.int32)
    return sparse.csr_array((data, history.values, offsets), shape=(len(block), items))


class Scorer(Protocol):
    """Travels to the executors, so it holds arrays and settings, never a DataFrame."""

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        """A new users × items matrix of floats, with -inf where the model has no opinion.

        The caller applies the rules. A scorer whose formula ranges over the candidates can call
        `exclude` on such a matrix, which sets what the rules forbid to -inf.
        """
        ...


@dataclass(frozen=True)
class Model:
    scorer: Scorer
    # State too large to broadcast, keyed by `user`. Its columns appear in the scorer's blocks.
    per_user: tuple[DataFrame, ...] = ()
    # Stored with the version. Row r of a table belongs to user or item number r.
    user_factors: Array | None = None
    item_factors: Array | None = None
    # Set where the product of the factors predicts a rating, which lies in this range.
    value_range: tuple[float, float] | None = None


def model_key(settings: ModelSettings) -> str:
    """Names the columns that belong to one model, where several share a table."""
    return f"{settings.type}_{hashlib.sha256(settings.model_dump_json().encode()).hexdigest()[:8]}"
