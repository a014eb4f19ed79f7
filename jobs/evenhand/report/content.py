"""What goes into a report. A part that is empty is left off the page."""

from dataclasses import dataclass, field

from evenhand.logs.findings import Finding
from evenhand.metrics.evaluation import BASE, POPULAR, TRENDING, Evaluation
from evenhand.models.auto.account import Account
from evenhand.recipes.budget import Budget
from evenhand.report.exposure import Exposure
from evenhand.report.samples import Sample
from evenhand.report.shelves import ShelfRow
from evenhand.report.status import Status
from evenhand.report.trend import Day
from evenhand.store.manifest import LiveScore


@dataclass(frozen=True)
class Quality:
    counts: dict[str, int] = field(default_factory=dict)
    checks: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    """What a comparison says of one method: its setting, why, and the YAML that selects it."""

    label: str
    name: str
    # If not, the method has no setting within the budget, and this is its weakest.
    is_picked: bool
    why: str
    lines: str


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
    # What became of the lists, and what is live. An audit has none.
    status: Status | None = None
    # What to call each label.
    names: dict[str, str] = field(default_factory=dict)
    # For a run: the labels of the base lists and of each step, which the charts join.
    chain: list[str] = field(default_factory=list)
    # For a comparison: a line in the trade-off charts for each method, through these labels.
    methods: dict[str, list[str]] = field(default_factory=dict)
    # For a comparison: its picks, the one behind `after` first, and what they were picked on.
    choices: list[Choice] = field(default_factory=list)
    validation: Evaluation | None = None
    # For a comparison of models: the validation nDCG of each one's base lists, by label.
    models: dict[str, float] = field(default_factory=dict)
    budget: Budget | None = None
    live: LiveScore | None = None
    auto: Account | None = None
    shelves: list[ShelfRow] = field(default_factory=list)
    exposure: Exposure | None = None
    samples: list[Sample] = field(default_factory=list)
    quality: Quality = field(default_factory=Quality)
    trend: list[Day] = field(default_factory=list)

    def called(self, label: str) -> str:
        return self.names.get(label) or label.capitalize()

    def called_in_pair(self, label: str) -> str:
        """A short name, for `before` and `after` side by side.

        Away from the steps before it, the last step's name would take all the credit.
        """
        if self.choices and label in self.pair:
            return "Base" if label == self.before else "Re-ranked"
        return "Re-ranked" if self.chain[2:] and label == self.after else self.called(label)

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
