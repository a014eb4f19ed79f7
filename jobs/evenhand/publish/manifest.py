"""The JSON documents that a store keeps. Every later release has to open them."""

import datetime as dt
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field

from evenhand.errors import EvenhandError
from evenhand.metrics.list_stats import ListStats, Metrics
from evenhand.storage import Location

FORMAT = 1


class StoredDocument(BaseModel):
    format: int = FORMAT
    REMEDY: ClassVar[str] = "restore it or delete its folder"

    @classmethod
    def read(cls, file: Location) -> Self | None:
        try:
            content = file.read_json()
            if content["format"] > FORMAT:
                raise EvenhandError(f"{file} was written by a newer Evenhand; upgrade this one.")
            return cls.model_validate(content)
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError):
            raise EvenhandError(f"{file} is damaged; {cls.REMEDY}.") from None

    def write(self, file: Location) -> None:
        file.write_json(self.model_dump(mode="json"))


class Attempt(StoredDocument):
    """One try at a date. It is written first, so that a killed run can be cleared up."""

    date: dt.date
    started: dt.datetime
    run_id: str
    mlflow_experiment: str
    mlflow_run: str

    @property
    def name(self) -> str:
        return f"{self.started:%Y%m%dT%H%M%S}-{self.mlflow_run[:8]}"


class GateVerdict(BaseModel):
    """What the gate found, in sentences: why it refuses, what `--force` waived, what it skipped."""

    reasons: list[str] = Field(default_factory=list)
    waived: list[str] = Field(default_factory=list)
    skipped: list[str] = Field(default_factory=list)
    # The names of the comparisons that were made and passed.
    held: list[str] = Field(default_factory=list)
    compared_with: str | None = None
    # The withdrawal of its date that this attempt overrides.
    revives: str | None = None
    # Whether it refuses only for reasons that `--force` would waive.
    can_be_forced: bool = False

    @property
    def passed(self) -> bool:
        return not self.reasons


class LiveScore(BaseModel):
    """How the lists that were live before a run did on the events that came after them."""

    # Of those lists.
    date: dt.date
    version: str
    users: int
    metrics: Metrics


class Manifest(Attempt):
    """Describes a version. It is written last, so a folder without one is no version."""

    pipeline: str
    written: dt.datetime
    code_version: str
    publish: bool
    force: bool
    # Who started the run, unless a schedule did, and the reason that they gave.
    by: str | None = None
    reason: str | None = None
    gate: GateVerdict
    config: dict[str, Any]
    # The steps as they ran, and what an accuracy budget chose for one of them.
    chain: list[dict[str, Any]] | None = None
    budget: dict[str, Any] | None = None
    # What the model `auto` did, as its `Account` tells it.
    auto: dict[str, Any] | None = None
    # The number of input files, their bytes and a fingerprint of them all, or else the table
    # and its snapshot; and the newest few files.
    input: dict[str, Any] = Field(default_factory=dict)
    input_files: list[dict[str, Any]]
    items_fingerprint: str | None = None
    counts: dict[str, int]
    metrics: dict[str, Metrics]
    # Of the version's own lists. Versions of earlier releases have none.
    exposure: Metrics = Field(default_factory=dict)
    base_exposure: Metrics = Field(default_factory=dict)
    shelves: dict[str, ListStats] = Field(default_factory=dict)
    shelf_chains: dict[str, list[dict[str, Any]]] = Field(default_factory=dict)
    live_score: LiveScore | None = None
    seconds: dict[str, float]
    warnings: list[str]


class Withdrawal(StoredDocument):
    """What rollbacks took back of one date: the whole of it if there is an `id`, or `attempts`."""

    id: str | None = None
    attempts: list[str] = Field(default_factory=list)
    # When the date's last rollback was, and which version it withdrew. Release 0.2 kept no name.
    at: dt.datetime
    last_withdrawn: str | None = None
    # Until MLflow and the delivery have followed, another `rollback` only finishes this one.
    followed: bool = False


def final_metrics(by_label: dict[str, Metrics]) -> Metrics:
    """The metrics of the re-ranked lists, with those of the model alone, such as RMSE."""
    of_model = {name: v for name, v in by_label.get("base", {}).items() if "_at_" not in name}
    return of_model | by_label.get("final", {})
