"""What an evaluation found. It is small, whatever the data, and is stored as JSON."""

from pydantic import BaseModel, Field

from evenhand.metrics.intervals import Interval
from evenhand.metrics.list_stats import Metrics


class Change(BaseModel):
    """How one accuracy metric differs from that of the baseline's lists, over the same users."""

    absolute: Interval
    # None where the baseline scores zero.
    relative: Interval | None


class Group(BaseModel):
    """The metrics of a group of users, by label and then by plain name, such as `ndcg`.

    A metric that is undefined is absent.
    """

    users: int = 0
    metrics: dict[str, Metrics] = Field(default_factory=dict)
    changes: dict[str, dict[str, Change]] = Field(default_factory=dict)


class Curves(BaseModel):
    """Running shares, sampled after the first `ranks` items."""

    ranks: list[int] = Field(default_factory=list)
    # The head and then the tail, most popular item first: the share of training pairs, and of each
    # label's recommendations.
    training: list[float] = Field(default_factory=list)
    exposure: dict[str, list[float]] = Field(default_factory=dict)
    # Most recommended item first: the height of the PopI curve that far from its right end.
    popi: dict[str, list[float]] = Field(default_factory=dict)


class Evaluation(Group):
    """The group of all test users, with its subgroups. Without test users it has no metrics."""

    format_version: int = 1
    k: int
    catalogue_items: int
    head_items: int
    # test_users, cold_users, truth_pairs and cold_items.
    counts: dict[str, int]
    # For each label in `changes`, the label that it is compared with.
    baselines: dict[str, str] = Field(default_factory=dict)
    # By label, the relative change in nDCG among the users who have candidates to re-rank. For a
    # chain without rules, that is what an accuracy budget limits.
    reranked_changes: dict[str, Interval] = Field(default_factory=dict)
    groups: dict[str, Group] = Field(default_factory=dict)
    curves: Curves = Curves()

    def relative_change(self, label: str, metric: str = "ndcg") -> Interval | None:
        change = self.changes.get(label, {}).get(metric)
        return change.relative if change else None

    def logged(self, label: str) -> Metrics:
        """One label's metrics under their full names: `ndcg_at_10`, `ndcg_change_low_at_10`."""
        values = dict(self.metrics.get(label, {}))
        for name, change in self.changes.get(label, {}).items():
            if change.relative:
                values[f"{name}_change"] = change.relative.estimate
                values[f"{name}_change_low"] = change.relative.low
                values[f"{name}_change_high"] = change.relative.high
        if reranked := self.reranked_changes.get(label):
            values["reranked_ndcg_change"] = reranked.estimate
        return {f"{name}_at_{self.k}": value for name, value in values.items()}
