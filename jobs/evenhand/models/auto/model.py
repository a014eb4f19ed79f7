"""What `auto` did on one fold, and why: for the report, the manifest and MLflow.

The settings of `auto`, and its sources.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from evenhand.dataset.training import Training
from evenhand.models.als import Als
from evenhand.models.base import AnyModel, Fitted, Model
from evenhand.models.ease import Ease
from evenhand.models.repeat import Repeat
from evenhand.models.sequence import Sequence
from evenhand.models.trending import Trending

RANKER, BLEND = "ranker", "blend"


class Diagnostics(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    # What orders the lists: the ranker, the blend, or the source of this name.
    method: str
    # Why, in words.
    sentence: str
    # The windows that it learnt from, and their sampled users.
    windows: int = 0
    users: int = 0
    # Of each source, the blend and the ranker, for those users. The ranker's is cross-validated.
    ndcg: dict[str, float] = {}
    # Each group of features' share of the ranker's gain.
    feature_importance: dict[str, float] = Field({}, alias="reliance")


def warnings_for_folds(accounts: Mapping[str, Diagnostics]) -> list[str]:
    """What to say of `auto`, given its account on each fold. The first makes the lists.

    The folds follow the test fold's method, but the oldest may have too little for a ranker.
    """
    if not accounts:
        return []
    main = next(iter(accounts.values()))
    warnings = [] if main.method == RANKER else [main.sentence]
    return warnings + [
        f"On the {fold} fold, auto's method is {other.method} and not {main.method}, so what was "
        "measured there may not hold for these lists."
        for fold, other in accounts.items()
        if other.method != main.method
    ]


# The sources besides `als`. A name with a slash is a variant, which shares the fit of its source.
SOURCES: dict[str, Model] = {
    "trending": Trending(),
    "ease": Ease(),
    "ease/month": Ease(half_life_items="never", half_life_days=30.0),
    "sequence": Sequence(),
    "sequence/last": Sequence(half_life_items=2.0),
}
# In a log with interests, the source that offers what the user has lately looked at.
INTEREST, INTEREST_HALF_LIFE_DAYS = "interest", 7.0
# The account and the features use these names.
RESERVED = (RANKER, BLEND, INTEREST, "item", "user", "agreement")


class Auto(Model):
    reads_times: ClassVar[bool] = True
    explanation = "Gathers suggestions from several models, and learns how best to combine them."
    lists_for = ("user",)
    gives_reasons = True

    type: Literal["auto"] = "auto"
    # What its source `als` reads.
    input: Literal["binary", "counts"] = "binary"
    extra_sources: tuple[AnyModel, ...] = ()

    def sources(self, repeats: bool) -> dict[str, Model]:
        """The sources by name. An extra one whose name is taken gets a number."""
        sources = {"als": Als(input=self.input), **SOURCES}
        sources |= {"repeat": Repeat()} if repeats else {}
        for number, model in enumerate(self.extra_sources, 1):
            name = model.short_name
            sources[f"{name}_{number}" if name in (*sources, *RESERVED) else name] = model
        return sources

    def parts(self) -> list[Model]:
        sources = self.sources(repeats=True).values()
        return [self, *(part for source in sources for part in source.parts())]

    @property
    def needs_repeats(self) -> bool:
        return any(model.needs_repeats for model in self.extra_sources)

    def source_explanations(self, repeats: bool) -> dict[str, str]:
        sources = self.sources(repeats).items()
        explanations = {name: model.explanation for name, model in sources if model.explanation}
        return explanations | {INTEREST: "Offers what the user has lately shown interest in."}

    def fit(self, training: Training) -> Fitted:
        from evenhand.models.auto.fitting import fit

        return fit(self, training)
