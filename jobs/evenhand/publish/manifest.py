"""The JSON documents that describe versions. Every later release has to open them.

A field that an earlier release did not write has a default, or is filled in by
`Manifest._migrate`. No reader needs to know which release wrote a document.
"""

import datetime as dt
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evenhand.errors import EvenhandError
from evenhand.metrics.list_stats import BASE, LAST_STEP, GroupFigures, ListStats, Metrics
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.shelves import MAIN
from evenhand.storage import Location

FORMAT = 1
# An alias is the key under which a field is stored.
WITH_ALIASES = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class StoredDocument(BaseModel):
    """A JSON file in the home, with the number of its format."""

    format: int = FORMAT
    # What to do if the file is damaged.
    REMEDY: ClassVar[str] = "restore it or delete its folder"

    @classmethod
    def read(cls, file: Location) -> Self | None:
        """Returns the document, or None if there is no such file."""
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
        """The name of the attempt's folder, and of the version that it may become."""
        return f"{self.started:%Y%m%dT%H%M%S}-{self.mlflow_run[:8]}"


class GateVerdict(BaseModel):
    """What the gate found."""

    model_config = WITH_ALIASES

    # In sentences: why it refuses, what `--force` waived, and what it could not compare.
    reasons: list[str] = Field(default_factory=list)
    waived: list[str] = Field(default_factory=list)
    skipped: list[str] = Field(default_factory=list)
    # The names of the comparisons that were made and passed.
    passed_checks: list[str] = Field(default_factory=list, alias="held")
    # The newest version that the run was compared with, as `<date>/<name>`.
    compared_with: str | None = None
    # If the date had been rolled back: the `whole_date_id` of the withdrawal that this overrides.
    overrides_withdrawal: str | None = Field(None, alias="revives")
    # Whether it refuses only for reasons that `--force` would waive.
    can_be_forced: bool = False

    @property
    def passed(self) -> bool:
        return not self.reasons


class LiveScore(BaseModel):
    """How the lists that were live before a run did on the events that came after them."""

    # The date and the version of those lists.
    date: dt.date
    version: str
    users: int
    metrics: Metrics


class ChangeRates(BaseModel):
    """How far some users' lists differ from their earlier ones."""

    users: int
    # The share of the users whose first item is another.
    first_pick_changed: float
    # The share of the entries whose item was nowhere on the user's earlier list.
    picks_replaced: float


class ListChanges(BaseModel):
    """How far a run's main lists differ from those of the date before, for the users of both."""

    # The date and the version of the earlier lists.
    date: dt.date
    version: str
    all: ChangeRates
    # Those who have had no event since, if there are any.
    idle: ChangeRates | None = None

    @property
    def metrics(self) -> Metrics:
        """The shares, under names such as `idle/first_pick_changed`."""
        groups = self.model_dump(include={"all", "idle"}, exclude_none=True)
        return {
            f"{group}/{name}": share
            for group, figures in groups.items()
            for name, share in figures.items()
            if name != "users"
        }

    @property
    def sentence(self) -> str:
        sentence = (
            f"Since {self.date}, {self.all.first_pick_changed:.1%} of the users have another first "
            f"pick, and {self.all.picks_replaced:.1%} of the picks are new to their list."
        )
        if self.idle is None:
            return sentence
        return (
            f"{sentence} For the users without new events, these are "
            f"{self.idle.first_pick_changed:.1%} and {self.idle.picks_replaced:.1%}."
        )


class Manifest(Attempt):
    """Describes a version. It is written last, so a folder without one is no version."""

    pipeline: str
    written: dt.datetime
    code_version: str
    # False for a trial.
    publish: bool
    force: bool
    # Who started the run, unless a schedule did, and the reason that they gave.
    by: str | None = None
    reason: str | None = None
    gate: GateVerdict
    config: dict[str, Any]
    # The steps as they ran, and what an accuracy budget chose for one of them.
    chain: list[dict[str, Any]]
    budget: dict[str, Any] | None = None
    # The `Diagnostics` of the model `auto`.
    auto: dict[str, Any] | None = None
    # The number of input files, their bytes and a fingerprint of them all, or else the table
    # and its snapshot; and the newest few files.
    input: dict[str, Any] = Field(default_factory=dict)
    input_files: list[dict[str, Any]]
    items_fingerprint: str | None = None
    # The `ListStats` of the main list, whose counts include those of the whole run.
    counts: dict[str, int]
    metrics: dict[str, Metrics]
    exposure: Metrics = Field(default_factory=dict)
    base_exposure: Metrics = Field(default_factory=dict)
    user_groups: GroupFigures = Field(default_factory=dict)
    shelves: dict[str, ListStats] = Field(default_factory=dict)
    shelf_chains: dict[str, list[dict[str, Any]]] = Field(default_factory=dict)
    # By the name of each shelf that has any, with the main list's under `MAIN`.
    guarantees: dict[str, GuaranteeSummary] = Field(default_factory=dict)
    live_score: LiveScore | None = None
    changes: ListChanges | None = None
    seconds: dict[str, float]
    warnings: list[str]

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Fills in the chain for release 0.1, which had no budgets and so ran the file's own."""
        if stored.get("chain") is None:
            return stored | {"chain": stored["config"].get("rerank", [])}
        return stored

    @property
    def stats(self) -> dict[str, ListStats]:
        """Each shelf's statistics by its name, starting with the main list's under `MAIN`."""
        main = ListStats(**{field: getattr(self, field) for field in ListStats.model_fields})
        return {MAIN: main, **self.shelves}


class Withdrawal(StoredDocument):
    """The record of one date's rollbacks: they withdrew the whole date, or some `attempts`."""

    model_config = WITH_ALIASES

    # Set anew each time that the whole date is withdrawn.
    whole_date_id: str | None = Field(None, alias="id")
    attempts: list[str] = Field(default_factory=list)
    # When the date's last rollback was, and which version it withdrew, if that was recorded.
    at: dt.datetime
    last_withdrawn: str | None = None
    # Whether MLflow and the target have been synced since. Until then, another `rollback` only
    # finishes this one.
    is_synced: bool = Field(False, alias="followed")


def final_metrics(by_label: dict[str, Metrics]) -> Metrics:
    """Returns the final lists' metrics, with those that only the model has, such as RMSE."""
    of_model = {name: value for name, value in by_label.get(BASE, {}).items() if "_at_" not in name}
    return of_model | by_label.get(LAST_STEP, {})
