"""What every stage reports about its work."""

from typing import Any

from pydantic import BaseModel, Field

Metrics = dict[str, float]


def metric_of(by_label: dict[str, Metrics], label: str, metric: str) -> float | None:
    """A metric of one set of lists, such as `ndcg` of `final`, at whatever k it was measured."""
    found = by_label.get(label, {})
    return next((found[name] for name in found if name.startswith(f"{metric}_at_")), None)


def exposure_sentence(exposure: Metrics) -> str:
    """One short sentence on the `exposure` of finished lists. It is empty without any lists."""
    if "aplt" not in exposure:
        return ""
    return (
        f"The lists cover {exposure['coverage']:.1%} of the catalogue; the long tail has "
        f"{exposure['aplt']:.1%} of a list."
    )


class ListStats(BaseModel):
    """What was counted and measured of the main lists, or of a shelf's."""

    counts: dict[str, int] = Field(default_factory=dict)
    # On held-out events. By label, in this order: popular, trending, base, each step, final.
    metrics: dict[str, Metrics] = Field(default_factory=dict)
    # Counted on all the finished lists, under plain names such as `coverage`; and on those that the
    # model alone would have made.
    exposure: Metrics = Field(default_factory=dict)
    base_exposure: Metrics = Field(default_factory=dict)

    def joined(self, later: "ListStats") -> "ListStats":
        labels = dict.fromkeys([*later.metrics, *self.metrics])
        metrics = {x: self.metrics.get(x, {}) | later.metrics.get(x, {}) for x in labels}
        return ListStats(
            counts=self.counts | later.counts,
            metrics=metrics,
            exposure=self.exposure | later.exposure,
            base_exposure=self.base_exposure | later.base_exposure,
        )


class StageResult(ListStats):
    """A stage's figures and warnings. A stage that has more to tell returns a subclass."""

    shelves: dict[str, ListStats] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)

    @property
    def details(self) -> dict[str, Any]:
        """The subclass's own fields, as `run --json` prints them. Stages read the fields."""
        return self.model_dump(
            mode="json", include=self.model_fields_set - {*StageResult.model_fields}
        )

    def merged(self, later: "StageResult") -> "StageResult":
        """The figures and warnings of both."""
        shelves = {
            x: self.shelves.get(x, ListStats()).joined(own) for x, own in later.shelves.items()
        }
        return StageResult(
            **dict(self.joined(later)),
            shelves=self.shelves | shelves,
            seconds=self.seconds | later.seconds,
            warnings=list(dict.fromkeys(self.warnings + later.warnings)),
        )
