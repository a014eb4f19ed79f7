"""The names of metrics and of the lists that are measured, and what a run records of them.

This imports nothing heavy, so Airflow and the commands that only read a home can use it.
"""

from pydantic import BaseModel, Field

# A label names one set of lists. Each step of a chain has one too, such as "1_eqnet".
# These two are the baselines.
POPULAR, TRENDING = "popular", "trending"
# The model's own lists, with no re-ranker and no merchandising rule.
BASE = "base"
# The lists after the last step. (The fold of that name is another thing: it has no metrics.)
LAST_STEP = "final"
# Each user's held-out items in the order of their visits. Distances are judged against these.
SKYLINE = "skyline"

# The metrics whose changes get an interval.
ACCURACY = ("ndcg", "precision", "recall", "hit_rate", "map")
# Every metric that a run can have, without the `_at_10`. `per_user.py` and `exposure.py` have their
# formulas. Some need coordinates, ratings or a step that changes the lists.
METRIC_NAMES = (
    *(*ACCURACY, "ndcg_served", "precision_served", "users_served", "user_coverage"),
    *("arp", "arp_norm", "epc", "aplt", "aplt_discounted", "aclt", "demographic_disparity", "popc"),
    *("coverage", "tail_coverage", "gini", "gini_diversity", "popi", "expp", "expr"),
    *("distt", "distu"),
    *(f"{metric}_change{bound}" for metric in ACCURACY for bound in ("", "_low", "_high")),
    *("reranked_ndcg_change", "rmse", "mae", "nmae"),
)

Metrics = dict[str, float]


class ListStats(BaseModel):
    """What was counted and measured of one shelf's lists."""

    counts: dict[str, int] = Field(default_factory=dict)
    # Measured on held-out events. By label, in this order: popular, trending, base, each step,
    # final. The names end in the lists' length, as in `ndcg_at_10`.
    metrics: dict[str, Metrics] = Field(default_factory=dict)
    # Counted on all the finished lists, under plain names such as `coverage`.
    exposure: Metrics = Field(default_factory=dict)
    # The same for the lists that the model alone would have made.
    base_exposure: Metrics = Field(default_factory=dict)

    def joined(self, later: "ListStats") -> "ListStats":
        """Returns the figures of both. Where both have one, that of `later` counts."""
        labels = dict.fromkeys([*later.metrics, *self.metrics])
        return ListStats(
            counts=self.counts | later.counts,
            metrics={
                label: self.metrics.get(label, {}) | later.metrics.get(label, {})
                for label in labels
            },
            exposure=self.exposure | later.exposure,
            base_exposure=self.base_exposure | later.base_exposure,
        )


def metric_of(by_label: dict[str, Metrics], label: str, metric: str) -> float | None:
    """Returns a metric of one label's lists, such as `ndcg` of `final`, at whatever k it has."""
    metrics = by_label.get(label, {})
    return next((metrics[name] for name in metrics if name.startswith(f"{metric}_at_")), None)


def exposure_sentence(exposure: Metrics) -> str:
    """Returns one short sentence on the `exposure` of finished lists, or "" if there are none."""
    if "aplt" not in exposure:
        return ""
    return (
        f"The lists cover {exposure['coverage']:.1%} of the catalogue; the long tail has "
        f"{exposure['aplt']:.1%} of a list."
    )
