"""What goes into a report. A part that is empty is left off the page."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from evenhand.ingest.validation.data_docs import Finding
from evenhand.metrics.evaluation import BASE, POPULAR, TRENDING, Evaluation
from evenhand.metrics.intervals import Interval
from evenhand.models.auto.account import Diagnostics
from evenhand.publish.manifest import LiveScore
from evenhand.recipes.steps import step_by_step
from evenhand.recommend.budget import Budget
from evenhand.recommend.recipe import Recipe
from evenhand.report.glossary import FINAL_LISTS, MODEL_ALONE
from evenhand.report.items import Exposure
from evenhand.report.lookup import Lookup
from evenhand.report.samples import Example, Sample
from evenhand.report.shelves import ShelfSummary
from evenhand.report.status import RunStatus
from evenhand.report.trend import Night
from evenhand.report.wording import cause_name, explanations, step_names
from evenhand.results import ListStats, Metrics


@dataclass(frozen=True)
class DataQuality:
    counts: dict[str, int] = field(default_factory=dict)
    checks: list[Finding] = field(default_factory=list)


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
    is_own: bool = False
    # On test data, the change that the comparison's budget limits.
    reranking_on_test: Interval | None = None


class HeadlineExposure(NamedTuple):
    """The exposure that a report leads with, before and after, and whose lists it is counted on."""

    before: Metrics
    after: Metrics
    whose: str


@dataclass(frozen=True)
class Report:
    name: str
    evaluation: Evaluation | None
    # The labels whose lists the opening sentence, the groups and the curves set side by side.
    after: str
    before: str = BASE
    # What the opening sentence credits with the change. By default it names the two labels.
    cause: str | None = None
    # Under the heading, such as {"Date": "2011-12-09", "Model": "als"}.
    facts: dict[str, str] = field(default_factory=dict)
    # Sentences that follow the opening one.
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # In plain words: the models, re-rankers and rules by name, `auto`'s sources, and the long tail.
    explanations: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    long_tail: str = "The less popular items."
    # The exposure of all users' lists, where they were made. A comparison and an audit have none.
    published: ListStats | None = None
    # What happened to the lists. An audit has none.
    status: RunStatus | None = None
    # What to call each label.
    names: dict[str, str] = field(default_factory=dict)
    # For a run: the labels of the base lists and of each step, which the charts join.
    chain: list[str] = field(default_factory=list)
    # For a comparison: a line in the trade-off charts for each method, through these labels.
    methods: dict[str, list[str]] = field(default_factory=dict)
    # For a comparison: its picks, the one behind `after` first, and what they were picked on.
    choices: list[MethodPick] = field(default_factory=list)
    validation: Evaluation | None = None
    # For a comparison of models: the validation nDCG of each one's base lists, by label.
    models: dict[str, float] = field(default_factory=dict)
    budget: Budget | None = None
    live: LiveScore | None = None
    auto: Diagnostics | None = None
    shelves: list[ShelfSummary] = field(default_factory=list)
    # A list of each shelf that is not for users, by the shelf's name.
    examples: dict[str, Example] = field(default_factory=dict)
    exposure: Exposure | None = None
    lookup: Lookup | None = None
    samples: list[Sample] = field(default_factory=list)
    quality: DataQuality = field(default_factory=DataQuality)
    trend: list[Night] = field(default_factory=list)

    def for_recipe(self, recipe: Recipe, budget: Budget | None, published: ListStats) -> "Report":
        """The report on one resolved recipe, with its steps measured and its lists made."""
        chain, steps = list(step_by_step(recipe)), step_names(recipe)
        names = [MODEL_ALONE, *steps[:1], *(f"+\N{NO-BREAK SPACE}{name}" for name in steps[1:])]
        facts = {"Model": recipe.model.title, "Then": " → ".join(steps) or "no re-ranking"}
        return replace(
            self,
            before=chain[0],
            after=chain[-1],
            chain=chain,
            cause=cause_name(recipe),
            names=dict(zip(chain, names, strict=True)),
            facts=facts | self.facts,
            explanations=explanations([recipe]),
            budget=budget,
            published=published,
        )

    @property
    def tested(self) -> Evaluation | None:
        """The evaluation, if it had any test users."""
        return self.evaluation if self.evaluation and self.evaluation.users else None

    @property
    def headline_exposure(self) -> HeadlineExposure | None:
        """That of all users' lists where there are any, and else that of the test users'."""
        if self.published:
            before, after = self.published.base_exposure, self.published.exposure
            return HeadlineExposure(before, after, f"the lists of all {after['lists']:,.0f} users")
        if not (evaluation := self.tested):
            return None
        before, after = (evaluation.metrics[label] for label in (self.before, self.after))
        return HeadlineExposure(before, after, f"the lists of {evaluation.users:,} test users")

    @property
    def budgeted_change(self) -> Interval | None:
        """On test data, the change in nDCG that the budget limits on validation data."""
        if not (self.budget and self.evaluation and self.chain):
            return None
        last_reranker = self.chain[-2 if self.budget.has_rules else -1]
        return self.evaluation.reranked_changes.get(last_reranker)

    def called(self, label: str) -> str:
        return self.names.get(label) or label.capitalize()

    def called_in_pair(self, label: str) -> str:
        """A short name, for `before` and `after` side by side.

        Away from the steps before it, the last step's name would take all the credit.
        """
        if (self.choices or self.chain) and label in self.pair:
            return MODEL_ALONE if label == self.before else FINAL_LISTS
        return self.called(label)

    @property
    def impersonal(self) -> list[str]:
        """The labels of the lists that are the same for everybody."""
        # A caller may have named lists of their own `trending`.
        return [POPULAR] if TRENDING in self.names else [POPULAR, TRENDING]

    @property
    def rival(self) -> str | None:
        """The most accurate impersonal list that has a hit, unless the report is about it."""
        found = self.evaluation.metrics if self.evaluation else {}
        labels = [x for x in self.impersonal if found.get(x, {}).get("ndcg") and x not in self.pair]
        return max(labels, key=lambda label: found[label]["ndcg"], default=None)

    @property
    def pair(self) -> list[str]:
        """`before` and `after`, or one label where nothing was re-ranked."""
        return list(dict.fromkeys([self.before, self.after]))
