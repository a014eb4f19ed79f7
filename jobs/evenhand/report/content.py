"""What goes into a report. A part that is empty is left off the page.

A label names one set of lists that was measured, such as `popular`, `base` or `1_eqnet`.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from evenhand.ingest.validation.data_docs import Finding
from evenhand.metrics.evaluation import Evaluation, Interval
from evenhand.metrics.list_stats import BASE, LAST_STEP, POPULAR, TRENDING, ListStats, Metrics
from evenhand.models.auto.model import Diagnostics
from evenhand.publish.manifest import GateVerdict, ListChanges, LiveScore
from evenhand.publish.stored_config import metrics_are_comparable
from evenhand.recommend.budget import Budget
from evenhand.recommend.guarantees.enforce import Enforced
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.shelves import ITEM, MAIN, Shelf
from evenhand.report.comparisons import Backtest, MoneyPoint
from evenhand.report.guarantees import GuaranteeCost, ShelfGuarantees
from evenhand.report.items import Example, Lookup, Sample, WhoGetsSeen
from evenhand.report.over_time import RunFigures
from evenhand.report.wording import (
    FINAL_LISTS,
    METRIC_TERMS,
    MODEL_ALONE,
    explanations,
    step_names,
    what_changed_the_lists,
)


@dataclass(frozen=True)
class DataQuality:
    """The run's counts of rows, events and users, and what validation found."""

    counts: dict[str, int] = field(default_factory=dict)
    checks: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """The content of one page."""

    name: str
    evaluation: Evaluation | None
    # The labels whose lists the opening sentence, the groups and the curves set side by side.
    after: str
    before: str = BASE
    # What the opening sentence credits with the change. By default it names the two labels.
    cause: str | None = None
    # What to call each label.
    names: dict[str, str] = field(default_factory=dict)
    # Under the heading, such as {"Model": "als"}.
    facts: dict[str, str] = field(default_factory=dict)
    # Sentences that follow the opening ones.
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # In plain words: the models, re-rankers and rules by name, and the long tail.
    explanations: dict[str, str] = field(default_factory=dict)
    long_tail: str = "The less popular items."
    # What happened to the lists. An audit has none.
    status: RunStatus | None = None
    samples: list[Sample] = field(default_factory=list)
    quality: DataQuality = field(default_factory=DataQuality)

    # Only for one recipe whose lists were made for all users, as in a run.
    all_users_stats: ListStats | None = None
    # The labels of the base lists and of each step, which the charts join.
    step_labels: list[str] = field(default_factory=list)
    # The label of the lists before the rules and the guarantees, which is what a budget is about.
    last_reranker: str = BASE
    budget: Budget | None = None
    # For each shelf that has any, starting with the main list.
    guarantees: list[ShelfGuarantees] = field(default_factory=list)
    live_score: LiveScore | None = None
    changes: ListChanges | None = None
    auto: Diagnostics | None = None
    # What each candidate model of `auto` does, by name.
    candidate_models: dict[str, str] = field(default_factory=dict)
    shelves: list[ShelfSummary] = field(default_factory=list)
    # One list of each shelf that is not for users, by the shelf's name.
    examples: dict[str, Example] = field(default_factory=dict)
    who_gets_seen: WhoGetsSeen | None = None
    lookup: Lookup | None = None
    over_time: list[RunFigures] = field(default_factory=list)

    # Only for a comparison. Each method has a line in the trade-off charts, through its labels.
    methods: dict[str, list[str]] = field(default_factory=dict)
    # The picks, starting with the one behind `after`, and the evaluation that picked them.
    picks: list[MethodPick] = field(default_factory=list)
    validation: Evaluation | None = None
    # The validation nDCG of each model's base lists, by label.
    ndcg_by_model: dict[str, float] = field(default_factory=dict)
    guarantee_costs: Sequence[GuaranteeCost] = ()
    money_curve: Sequence[MoneyPoint] = ()
    backtest: Backtest | None = None

    def for_recipe(
        self,
        recipe: Recipe,
        budget: Budget | None,
        all_users_stats: ListStats,
        enforced: Enforced | None = None,
    ) -> Report:
        """Returns this report as one on a single recipe, whose steps it names and explains.

        Args:
            recipe: With the chain as it ran.
            budget: What its accuracy budget chose, if it has one.
            all_users_stats: Has the exposure of all users' lists.
            enforced: What its guarantees did, if it has any.
        """
        chain, steps = list(step_by_step(recipe)), step_names(recipe)
        names = [MODEL_ALONE, *steps[:1], *(f"+\N{NO-BREAK SPACE}{name}" for name in steps[1:])]
        facts = {"Model": recipe.model.title, "Then": " → ".join(steps) or "no re-ranking"}
        metrics = {x: self.evaluation.flat_metrics(x) for x in chain} if self.evaluation else {}
        return replace(
            self,
            before=chain[0],
            after=chain[-1],
            step_labels=chain,
            last_reranker=chain[len(recipe.rerank)],
            cause=what_changed_the_lists(recipe),
            names=dict(zip(chain, names, strict=True)),
            facts=facts | self.facts,
            explanations=explanations([recipe]),
            candidate_models=recipe.model.candidate_model_explanations(recipe.rules.repeats),
            budget=budget,
            guarantees=[ShelfGuarantees.of(MAIN, recipe, enforced, metrics)] if enforced else [],
            all_users_stats=all_users_stats,
        )

    @property
    def evaluation_if_any(self) -> Evaluation | None:
        """The evaluation, if it had any test users."""
        return self.evaluation if self.evaluation and self.evaluation.users else None

    @property
    def before_and_after(self) -> list[str]:
        """The two labels, or only one where nothing was re-ranked."""
        return list(dict.fromkeys([self.before, self.after]))

    @property
    def baseline_labels(self) -> list[str]:
        """The labels of the lists that are the same for everybody."""
        # A caller may have named external lists `trending`.
        return [POPULAR] if TRENDING in self.names else [POPULAR, TRENDING]

    @property
    def best_baseline(self) -> str | None:
        """The more accurate baseline, if one has a hit and the report is not about it."""
        metrics = self.evaluation.metrics if self.evaluation else {}
        labels = [
            label
            for label in self.baseline_labels
            if metrics.get(label, {}).get("ndcg") and label not in self.before_and_after
        ]
        return max(labels, key=lambda label: metrics[label]["ndcg"], default=None)

    @property
    def headline_exposure(self) -> HeadlineExposure | None:
        """The exposure of all users' lists if they were made, and else that of the test users'."""
        if self.all_users_stats:
            before, after = self.all_users_stats.base_exposure, self.all_users_stats.exposure
            return HeadlineExposure(before, after, f"the lists of all {after['lists']:,.0f} users")
        if not (evaluation := self.evaluation_if_any):
            return None
        before, after = (evaluation.metrics[label] for label in (self.before, self.after))
        return HeadlineExposure(before, after, f"the lists of {evaluation.users:,} test users")

    @property
    def budgeted_change(self) -> Interval | None:
        """On test data, the change in nDCG that the budget limits on validation data."""
        if not (self.budget and self.evaluation and self.step_labels):
            return None
        return self.evaluation.reranked_changes.get(self.last_reranker)

    def name_of(self, label: str) -> str:
        return self.names.get(label) or label.capitalize()

    def short_name_of(self, label: str) -> str:
        """Returns a name for `before` or `after` where the two stand side by side.

        Away from the steps before it, the last step's name would take all the credit.
        """
        if (self.picks or self.step_labels) and label in self.before_and_after:
            return MODEL_ALONE if label == self.before else FINAL_LISTS
        return self.name_of(label)


class HeadlineExposure(NamedTuple):
    """The exposure that a report leads with, and whose lists it is counted on."""

    before: Metrics
    after: Metrics
    whose: str


StatusKind = Literal["passed", "forced", "backfill", "trial", "refused", "comparison"]

_GATE = "the checks that come before publishing"
STATUS_SENTENCES: dict[StatusKind, str] = {
    "passed": f"These lists passed {_GATE}.",
    "forced": f"These lists were forced past {_GATE}.",
    "backfill": "These lists were made for a date before the newest published one.",
    "trial": "This run was a trial, so its lists were not published.",
    "refused": f"These lists failed {_GATE}, and were not published.",
    "comparison": "This comparison published nothing.",
}


@dataclass(frozen=True)
class RunStatus:
    """What happened to a run's lists, as things stood just before it published.

    A page is stored and never changed, so it cannot know what is live when somebody reads it.
    """

    kind: StatusKind
    date: dt.date
    # Further sentences, such as why the lists were refused.
    details: Sequence[str] = ()
    written: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.UTC))

    @staticmethod
    def of_run(
        night: RunFigures, live: RunFigures | None, is_trial: bool, gate: GateVerdict
    ) -> RunStatus:
        """`night` is the run itself, and `live` the version that is live at this moment."""
        about_live = _describe_live(night, live)
        if is_trial:
            return RunStatus("trial", night.date, [about_live])
        if not gate.passed:
            return RunStatus("refused", night.date, [*gate.reasons, about_live])
        if live and live.date > night.date:
            return RunStatus("backfill", night.date, [about_live])
        return RunStatus("forced" if gate.waived else "passed", night.date, [about_live])

    @property
    def sentence(self) -> str:
        return " ".join([STATUS_SENTENCES[self.kind], *self.details])


def _describe_live(night: RunFigures, live: RunFigures | None) -> str:
    if not live:
        return "No published lists existed at the time."
    sentence = f"The newest published lists at the time were those of {live.date}"
    figures = [
        f"{name} {METRIC_TERMS[metric].show(value)}"
        for metric, name in {"coverage": "coverage", "ndcg": "nDCG"}.items()
        if (value := live.value(LAST_STEP, metric)) is not None
    ]
    # A run that takes their place is set beside them in the charts over time.
    if night.is_published or not figures:
        return f"{sentence}."
    caveat = (
        ""
        if metrics_are_comparable(live.config, night.config)
        else ", measured under other settings"
    )
    return f"{sentence} ({', '.join(figures)}{caveat})."


@dataclass(frozen=True)
class ShelfSummary:
    """What the report and a run's printed summary say of one shelf."""

    name: str
    shelf: Shelf
    # With the chain as it ran.
    recipe: Recipe
    figures: ListStats
    max_ndcg_loss: float | None = None

    @property
    def lists(self) -> int:
        return int(self.figures.exposure["lists"])

    @property
    def steps(self) -> list[str]:
        return step_names(self.recipe)

    @property
    def method(self) -> str:
        title = self.recipe.model.title
        return " → ".join([f"Similar by {title}" if self._is_by_similarity else title, *self.steps])

    @property
    def explanation(self) -> str:
        if self._is_by_similarity:
            return "Offers the items that users of the same tastes choose."
        return self.recipe.model.explanation

    @property
    def change(self) -> list[float]:
        """What all steps together did to nDCG, and the ends of its interval. Empty if unknown."""
        names = ("ndcg_change", "ndcg_change_low", "ndcg_change_high")
        return [value for name in names if (value := self.value(LAST_STEP, name)) is not None]

    @property
    def reranking_change(self) -> float | None:
        """The change in nDCG that a budget limits. None without a re-ranker or without tests."""
        last_reranker = list(step_by_step(self.recipe))[len(self.recipe.rerank)]
        return self.value(last_reranker, "reranked_ndcg_change")

    @property
    def outside_budget(self) -> str:
        """Names the steps after the chain, such as "rules and guarantees", if there are any."""
        steps = {"rules": self.recipe.rules.has_merchandising, "guarantees": self.recipe.guarantees}
        return " and ".join(name for name, is_there in steps.items() if is_there)

    @property
    def baseline(self) -> str:
        """The label of the more accurate of the lists that are the same for everybody."""
        return max((POPULAR, TRENDING), key=lambda label: self.value(label, "ndcg") or 0)

    def value(self, label: str, metric: str) -> float | None:
        return self.figures.metrics.get(label, {}).get(f"{metric}_at_{self.recipe.k}")

    @property
    def _is_by_similarity(self) -> bool:
        return self.shelf.for_ == ITEM and self.recipe.model.finds_similar_items


@dataclass(frozen=True)
class MethodPick:
    """What a comparison says of one method: its setting, why, and the YAML that selects it."""

    label: str
    name: str
    # If not, the method has no setting within the budget, and this is its weakest.
    is_picked: bool
    why: str
    lines: str
    # Whether it is the recipe of the pipeline file.
    is_from_file: bool = False
    # On test data, the change that the comparison's budget limits.
    reranking_on_test: Interval | None = None
