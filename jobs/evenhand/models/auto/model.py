"""The settings of `auto`, and its sources."""

from __future__ import annotations

from typing import ClassVar, Literal

from evenhand.config.models import AnyModel, Model
from evenhand.models.als import Als
from evenhand.models.auto.account import BLEND, RANKER
from evenhand.models.base import Fitted, Training
from evenhand.models.ease import Ease
from evenhand.models.repeat import Repeat
from evenhand.models.sequence import Sequence
from evenhand.models.trending import Trending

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

    def fit(self, training: Training) -> Fitted:
        from evenhand.models.auto.fitting import fit

        return fit(self, training)
