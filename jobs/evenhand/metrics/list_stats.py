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


POPULAR, BASE, FINAL, SKYLINE = "popular", "base", "final", "skyline"
TRENDING = "trending"
