"""What every stage reports about its work.

The results of those stages that tell later ones more than figures and warnings.
"""

import datetime as dt
from collections.abc import Iterable
from functools import reduce
from typing import Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_serializer,
)

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError
from evenhand.metrics.list_stats import ListStats
from evenhand.models.auto.model import Diagnostics
from evenhand.publish.manifest import GateVerdict, LiveScore
from evenhand.recommend.budget import Budget
from evenhand.recommend.rerankers.chain import AnyChain, Chain
from evenhand.report.content import ShelfSummary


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


R = TypeVar("R", bound=StageResult)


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
    def _without_gaps(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialise(self).items() if value is not None}


class IngestResult(StageResult):
    date: dt.date
    # None for a log without times.
    newest_event: dt.datetime | None
    input: InputSummary
    # Only the few files with the newest rows.
    input_files: list[InputFile]
    columns: dict[str, str] = Field(default_factory=dict)
    # What the run recognised rather than read from its settings, in phrases such as `user: Email`.
    recognised: list[str] = Field(default_factory=list)
    files_read: int = 0
    # The folder of the rejected rows, if there are any.
    rejected_rows: str | None = None

    @field_serializer("newest_event")
    def _with_its_offset(self, time: dt.datetime | None) -> str | None:
        return time.isoformat() if time else None


class CheckResult(BaseModel):
    check: str
    column: str | None
    success: bool
    observed: Any
    severity: str
    finding: str


class ValidationResult(StageResult):
    quality: list[CheckResult]


class TrainResult(StageResult):
    # What `auto` did for the published lists.
    auto: Diagnostics | None = None


class PopularityResult(StageResult):
    # The ten items of the test fold with the highest PageRank, by id.
    top_pagerank: dict[str, float] = Field(default_factory=dict)


class RerankResult(StageResult):
    # The labels of `popular`, of the base lists and of each step.
    labels: list[str]
    # The steps as they ran, with the strength that a budget chose.
    chain: AnyChain
    budget: Budget | None = None
    shelf_chains: dict[str, AnyChain] = Field(default_factory=dict)

    @field_serializer("chain")
    def _as_in_a_file(self, chain: Chain) -> list[dict[str, Any]]:
        return [step.model_dump(mode="json", exclude_none=True) for step in chain]

    @field_serializer("shelf_chains")
    def _each_as_in_a_file(self, chains: dict[str, Chain]) -> dict[str, Any]:
        return {name: self._as_in_a_file(chain) for name, chain in chains.items()}

    @field_serializer("budget")
    def _with_its_sentence(self, budget: Budget | None) -> dict[str, Any] | None:
        return budget.model_dump(mode="json") | {"sentence": budget.sentence()} if budget else None


class EvaluationResult(StageResult):
    live_score: LiveScore | None = None


class GateResult(StageResult):
    gate: GateVerdict
    # Whether the lists cannot go live, whatever the gate says.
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
    # Where things are.
    lists: str
    artifacts: str
    report: str
    mlflow_run: str
    mlflow: str | None


KINDS = {
    kind.__name__: kind
    for kind in (
        StageResult,
        IngestResult,
        ValidationResult,
        TrainResult,
        PopularityResult,
        RerankResult,
        EvaluationResult,
        GateResult,
        ReportResult,
        PublishResult,
    )
}


class RunSummary(StageResult):
    """The figures and warnings of the stages that have run, and each one's own result."""

    results: list[StageResult] = Field(default_factory=list, exclude=True)

    @staticmethod
    def of(results: Iterable[StageResult]) -> "RunSummary":
        results = list(results)
        return RunSummary(
            **dict(reduce(StageResult.merged, results, StageResult())), results=results
        )

    def find(self, kind: type[R]) -> R | None:
        return next((each for each in reversed(self.results) if isinstance(each, kind)), None)

    def get(self, kind: type[R]) -> R:
        if (found := self.find(kind)) is None:
            raise EvenhandError("The work of an earlier stage is missing; start the run again.")
        return found

    def shelf_rows(self, pipeline: Pipeline, date: dt.date) -> list[ShelfSummary]:
        """The pipeline's shelves as they ran on that date, with their figures."""
        chains = self.get(RerankResult).shelf_chains
        rows = []
        for name, shelf in pipeline.shelves.items():
            asked = shelf.recipe(pipeline).on(date)
            budget = next((step.max_ndcg_loss for step in asked.rerank if step.has_budget()), None)
            recipe = asked.but(rerank=chains[name])
            rows.append(ShelfSummary(name, shelf, recipe, self.shelves[name], budget))
        return rows

    @property
    def live_score(self) -> LiveScore | None:
        evaluated = self.find(EvaluationResult)
        return evaluated.live_score if evaluated else None

    @property
    def details(self) -> dict[str, Any]:
        return {key: value for each in self.results for key, value in each.details.items()}
