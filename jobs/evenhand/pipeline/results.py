"""What each stage reports about its work, and the summary of a whole run.

Results are saved in the work folder, so later stages can read them in another process. The fields
of the subclasses are also the keys under `details` in `evenhand run --json`.
"""

import datetime as dt
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_serializer,
)

from evenhand.errors import EvenhandError
from evenhand.metrics.list_stats import ListStats
from evenhand.models.auto.model import Diagnostics
from evenhand.publish.manifest import GateVerdict, ListChanges, LiveScore
from evenhand.recommend.budget import Budget
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.rerankers.chain import AnyChain, Chain
from evenhand.recommend.shelves import MAIN


class StageResult(ListStats):
    """A stage's counts, metrics and warnings. A stage that has more to report uses a subclass.

    The inherited fields are about the log and the main list, and `shelves` has those of the other
    shelves. `figures` and `from_shelves` treat them all alike.
    """

    shelves: dict[str, ListStats] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)

    @classmethod
    def from_shelves(cls, figures: Mapping[str, ListStats], **fields: Any) -> Self:
        """Makes a result of each shelf's figures, by name, and of any other fields."""
        shelves = dict(figures)
        return cls(**dict(shelves.pop(MAIN, ListStats())), shelves=shelves, **fields)

    @property
    def figures(self) -> dict[str, ListStats]:
        """Each shelf's figures by name. The main list is the first, under `MAIN`."""
        main = ListStats(**{name: getattr(self, name) for name in ListStats.model_fields})
        return {MAIN: main, **self.shelves}

    @property
    def details(self) -> dict[str, Any]:
        """The subclass's fields as JSON values, without those that the stage never assigned."""
        return self.model_dump(
            mode="json", include=self.model_fields_set - {*StageResult.model_fields}
        )

    def merged(self, later: "StageResult") -> "StageResult":
        """Returns the figures, seconds and warnings of both results, without their details."""
        figures = self.figures
        for name, stats in later.figures.items():
            figures[name] = figures.get(name, ListStats()).joined(stats)
        return StageResult.from_shelves(
            figures,
            seconds=self.seconds | later.seconds,
            warnings=list(dict.fromkeys(self.warnings + later.warnings)),
        )


class InputFile(BaseModel):
    path: str
    size: int
    fingerprint: str


class InputSummary(BaseModel):
    """All the files that a run's events came from, or else the table and its snapshot."""

    files: int = 0
    bytes: int = 0
    fingerprint: str
    table: str | None = None
    snapshot: str | None = None
    items_snapshot: str | None = None

    @model_serializer(mode="wrap")
    def _without_unset_fields(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialise(self).items() if value is not None}


class IngestResult(StageResult):
    date: dt.date
    # None for a log without times.
    newest_event: dt.datetime | None
    input: InputSummary
    # Only the few files with the newest rows.
    input_files: list[InputFile]
    # The log's column for each role, such as `user`.
    columns: dict[str, str] = Field(default_factory=dict)
    # What the run recognised rather than read from its settings, in phrases such as `user: Email`.
    recognised: list[str] = Field(default_factory=list)
    files_read: int = 0
    # The folder of the rejected rows, if there are any.
    rejected_rows: str | None = None

    @field_serializer("newest_event")
    def _with_utc_offset(self, time: dt.datetime | None) -> str | None:
        return time.isoformat() if time else None


class ExpectationResult(BaseModel):
    """The outcome of one expectation of Great Expectations."""

    check: str
    column: str | None
    success: bool
    observed: Any
    severity: str
    finding: str


class ValidationResult(StageResult):
    quality: list[ExpectationResult]


class TrainResult(StageResult):
    # What the model `auto` did on the final fold, for the main list.
    auto: Diagnostics | None = None


class PopularityResult(StageResult):
    # The ten items of the test fold with the highest PageRank, by id. Only for `--json`.
    top_pagerank: dict[str, float] = Field(default_factory=dict)


class RerankResult(StageResult):
    # The labels of `popular`, of the base lists and of each step. Only for `--json`.
    labels: list[str]
    # The main list's steps as they ran, with the strength that a budget chose.
    chain: AnyChain
    budget: Budget | None = None
    shelf_chains: dict[str, AnyChain] = Field(default_factory=dict)
    # What the guarantees did, on the main list and on each other shelf that has any.
    guarantees: GuaranteeSummary | None = None
    shelf_guarantees: dict[str, GuaranteeSummary] = Field(default_factory=dict)

    @property
    def all_guarantees(self) -> dict[str, GuaranteeSummary]:
        """Both of those by the shelf's name, with the main list's under `MAIN`."""
        return ({MAIN: self.guarantees} if self.guarantees else {}) | self.shelf_guarantees

    @property
    def chains(self) -> dict[str, Chain]:
        """Each shelf's chain as it ran, by name. The main list is the first, under `MAIN`."""
        return {MAIN: self.chain, **self.shelf_chains}

    @field_serializer("chain")
    def _as_settings(self, chain: Chain) -> list[dict[str, Any]]:
        return [step.model_dump(mode="json", exclude_none=True) for step in chain]

    @field_serializer("shelf_chains")
    def _each_as_settings(self, chains: dict[str, Chain]) -> dict[str, Any]:
        return {name: self._as_settings(chain) for name, chain in chains.items()}

    @field_serializer("budget")
    def _with_its_sentence(self, budget: Budget | None) -> dict[str, Any] | None:
        return budget.model_dump(mode="json") | {"sentence": budget.sentence()} if budget else None


class EvaluationResult(StageResult):
    live_score: LiveScore | None = None
    changes: ListChanges | None = None


class GateResult(StageResult):
    gate: GateVerdict
    # Whether the run is a trial, whose lists do not go live whatever the gate says.
    trial: bool

    @field_serializer("gate")
    def _with_its_outcome(self, verdict: GateVerdict) -> dict[str, Any]:
        return {"passed": verdict.passed, **verdict.model_dump()}


class ReportResult(StageResult):
    # The sentences that the report opens with.
    opening: list[str]


class PublishResult(StageResult):
    published: bool
    state: Literal["live", "published", "trial", "refused"]
    # What happened and what is live, in words.
    verdict: str
    version: str
    live_date: dt.date | None
    # The addresses of the version's files.
    lists: str
    artifacts: str
    report: str
    # The id of the MLflow run, and the URL of its page if a server is known.
    mlflow_run: str
    mlflow: str | None


# The class of each stage's result. A stage that is not here returns a plain `StageResult`.
RESULT_CLASSES: dict[str, type[StageResult]] = {
    "ingest": IngestResult,
    "validate": ValidationResult,
    "train": TrainResult,
    "popularity": PopularityResult,
    "rerank": RerankResult,
    "evaluate": EvaluationResult,
    "gate": GateResult,
    "report": ReportResult,
    "publish": PublishResult,
}

Result = TypeVar("Result", bound=StageResult)


class RunSummary(StageResult):
    """The figures and warnings of the stages that have run, merged, and each stage's result."""

    results: list[StageResult] = Field(default_factory=list, exclude=True)

    @staticmethod
    def of(results: Iterable[StageResult]) -> "RunSummary":
        results = list(results)
        merged = reduce(StageResult.merged, results, StageResult())
        return RunSummary(**dict(merged), results=results)

    def find(self, kind: type[Result]) -> Result | None:
        """Returns the result of that class, or None if its stage has not run."""
        return next((each for each in reversed(self.results) if isinstance(each, kind)), None)

    def get(self, kind: type[Result]) -> Result:
        """Returns the result of that class, and raises if its stage has not run."""
        if (result := self.find(kind)) is None:
            raise EvenhandError("The work of an earlier stage is missing; start the run again.")
        return result

    @property
    def live_score(self) -> LiveScore | None:
        evaluated = self.find(EvaluationResult)
        return evaluated.live_score if evaluated else None

    @property
    def changes(self) -> ListChanges | None:
        evaluated = self.find(EvaluationResult)
        return evaluated.changes if evaluated else None

    @property
    def details(self) -> dict[str, Any]:
        return {key: value for each in self.results for key, value in each.details.items()}
