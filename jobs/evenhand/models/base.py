"""What a model is, and the table of those that are built in.

What a model learns from, and what it gives back.
"""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, runtime_checkable

from pydantic import Field

from evenhand import limits
from evenhand.dataset.settings import Input
from evenhand.deferred import np
from evenhand.settings import ByType, Component
from evenhand.spark.blocks import Block, never_broadcast
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from evenhand.dataset.training import Training
    from evenhand.models.auto.model import Diagnostics


MODELS = {
    "popular": "evenhand.models.popular:Popular",
    "trending": "evenhand.models.trending:Trending",
    "als": "evenhand.models.als:Als",
    "svd": "evenhand.models.svd:Svd",
    "puresvd": "evenhand.models.puresvd:PureSvd",
    "random": "evenhand.models.random:Random",
    "user_knn": "evenhand.models.user_knn:UserKnn",
    "item_knn": "evenhand.models.item_knn:ItemKnn",
    "ease": "evenhand.models.ease:Ease",
    "sequence": "evenhand.models.sequence:Sequence",
    "repeat": "evenhand.models.repeat:Repeat",
    "together": "evenhand.models.together:Together",
    "popgeonn": "evenhand.models.places.popgeonn:PopGeoNn",
    "bpr": "evenhand.models.bpr:Bpr",
    "geobpr": "evenhand.models.places.geobpr:GeoBpr",
    "fmfmgm": "evenhand.models.places.fmfmgm:FmfMgm",
    "irenmf": "evenhand.models.places.irenmf:IrenMf",
    "hybrid": "evenhand.models.hybrid:Hybrid",
    "auto": "evenhand.models.auto.model:Auto",
}
FactorCount = Annotated[int, Field(ge=1, le=limits.MAX_FACTORS, strict=True)]


class Model(Component):
    """Learns from training events to score every item for a user. Its fields are its settings."""

    built_in = MODELS
    needs_coordinates: ClassVar[bool] = False
    # Whether its histories need `tables.VISITS`.
    reads_times: ClassVar[bool] = False
    # The re-rankers of a recipe that names none.
    default_chain: ClassVar[tuple[dict[str, Any], ...]] = ({"type": "eqnet"}, {"type": "fair"})

    input: Input = "binary"

    @abstractmethod
    def fit(self, training: Training) -> Scorer | Fitted:
        """Learns from one fold's training events, on the driver, and returns what scores users."""

    def parts(self) -> list[Model]:
        """This model and every model that it is made of."""
        return [self]

    @property
    def needs_repeats(self) -> bool:
        """Whether it is pointless unless the rules allow items that the user has seen."""
        return False

    @property
    def reads_type_weights(self) -> bool:
        """Whether `source.type_weights` changes its own scores, apart from those of its parts."""
        return self.input != "value"

    @property
    def title(self) -> str:
        """What the report calls it."""
        factors = getattr(self, "factors", None)
        return self.type + (f", {factors} factors" if factors else "")


AnyModel = Annotated[Model, ByType()]


@runtime_checkable
class Scorer(Protocol):
    """Scores users on the executors. It is sent there, so it may hold arrays but no DataFrame."""

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        """A new users × items matrix of floats, with -inf where the model has no opinion.

        The caller applies the rules. A scorer whose formula ranges over the candidates can call
        `exclude` on such a matrix, which sets what the rules forbid to -inf.
        """
        ...


@dataclass(frozen=True)
class Fitted:
    """A scorer, and what else a model has learnt."""

    scorer: Scorer
    # State too large to broadcast, keyed by `user`. Its columns appear in the scorer's blocks.
    per_user: tuple[DataFrame, ...] = ()
    # Stored with the version. Row r of an array belongs to user or item number r, and a DataFrame
    # has `number` and `factors`. A `FactorScorer` needs no table of the users'.
    user_factors: Array | DataFrame | None = None
    item_factors: Array | None = None
    # Set where the product of the factors predicts a rating, which lies in this range.
    value_range: tuple[float, float] | None = None
    # Set by `auto`: what it did, and why.
    diagnostics: Diagnostics | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the DataFrames behind, since a user's scorer may take a `Fitted` along."""
        factors = self.user_factors if isinstance(self.user_factors, np.ndarray) else None
        return vars(self) | {"per_user": (), "user_factors": factors}


def _states_read_by(scorer: Scorer, models: Iterable[Fitted]) -> list[DataFrame]:
    """The `per_user` states of those models whose scorers this one holds, however deep inside."""
    from pyspark import cloudpickle

    pickler = cloudpickle.CloudPickler(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
    pickler.dump(scorer)
    held = pickler.memo.copy()
    return [state for model in models if id(model.scorer) in held for state in model.per_user]


def with_states(users: DataFrame, states: Iterable[DataFrame]) -> DataFrame:
    """The users' rows, with the columns of models' `per_user` states."""
    for state in states:
        if new_columns := [name for name in state.columns if name not in users.columns]:
            users = users.join(never_broadcast(state.select("user", *new_columns)), "user", "left")
    return users
