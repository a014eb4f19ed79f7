"""The names of metrics and of the lists that are measured, and what a run records of them.

This imports nothing heavy, so Airflow and the commands that only read a home can use it.
"""

import re
from collections.abc import Iterable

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
# Where items have prices, this one does too, and so does its own value.
REVENUE = "revenue"
# The metrics whose value in each group of users gets an interval.
GROUP_INTERVALS = ("ndcg", "recall", "aplt", "arp", "distt", "distu")
# Each of these is the lowest value of a figure among all groups of users.
WORST_GROUP_METRICS = {"worst_group_ndcg": "ndcg", "worst_group_ndcg_high": "ndcg_high"}
# Every metric that a run can have, without the `_at_10`. `per_user.py` and `exposure.py` have their
# formulas. Some need coordinates, prices, ratings or a step that changes the lists.
METRIC_NAMES = (
    *(*ACCURACY, "ndcg_served", "precision_served", "users_served", "user_coverage"),
    *("arp", "arp_norm", "epc", "aplt", "aplt_discounted", "aclt", "demographic_disparity", "popc"),
    *("coverage", "tail_coverage", "gini", "gini_diversity", "popi", "expp", "expr"),
    *("distt", "distu", *WORST_GROUP_METRICS),
    *(f"{metric}_change{bound}" for metric in ACCURACY for bound in ("", "_low", "_high")),
    *(f"{REVENUE}{change}{end}" for change in ("", "_change") for end in ("", "_low", "_high")),
    *("reranked_ndcg_change", "rmse", "mae", "nmae"),
)

Metrics = dict[str, float]
# By what divides the users, such as "activity", and then by the group's name.
GroupFigures = dict[str, dict[str, Metrics]]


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
    # How the lists after the last step serve each group of test users: see `UserGroup.figures`.
    user_groups: GroupFigures = Field(default_factory=dict)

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
            user_groups=self.user_groups | later.user_groups,
        )


def metric_of(by_label: dict[str, Metrics], label: str, metric: str) -> float | None:
    """Returns a metric of one label's lists, such as `ndcg` of `final`, at whatever k it has."""
    metrics = by_label.get(label, {})
    return next((metrics[name] for name in metrics if name.startswith(f"{metric}_at_")), None)


def flat_group_figures(user_groups: GroupFigures) -> Metrics:
    """Returns the main figures of each group, under names such as `country/united_kingdom/ndcg`."""
    return {
        f"{by}/{group}/{name}": figures[name]
        for by, groups in zip(plain_names(user_groups), user_groups.values(), strict=True)
        for group, figures in zip(plain_names(groups), groups.values(), strict=True)
        for name in ("users", "ndcg", "ndcg_low", "ndcg_high", "ndcg_change", "aplt", "arp")
        if name in figures
    }


def plain_names(names: Iterable[str]) -> list[str]:
    """Returns the names in a form that MLflow accepts, and still distinct: `65+` is not `65`."""
    plain: list[str] = []
    for name in names:
        words = "_".join(re.findall(r"\w+", name[:60].lower())) or "_"
        while words in plain:
            words += "_"
        plain.append(words)
    return plain


def exposure_sentence(exposure: Metrics) -> str:
    """Returns one short sentence on the `exposure` of finished lists, or "" if there are none."""
    if "aplt" not in exposure:
        return ""
    return (
        f"The lists cover {exposure['coverage']:.1%} of the catalogue; the long tail has "
        f"{exposure['aplt']:.1%} of a list."
    )
