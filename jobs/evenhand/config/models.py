"""What a model is, and the table of those that are built in."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from evenhand import limits
from evenhand.settings import ByType, Component

if TYPE_CHECKING:
    from evenhand.models.base import Fitted, Scorer, Training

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

Input = Literal["binary", "counts", "value"]
# What a fold's histories must hold, beside the items.
HistoryContent = Input | Literal["times"]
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
