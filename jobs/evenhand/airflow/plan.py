"""What the tasks of one DAG run share: the plan going in, and each task's outcome coming back."""

import datetime as dt
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ModelWrapValidatorHandler, model_validator

from evenhand.config.pipeline import Pipeline
from evenhand.own_code import code_beside
from evenhand.pipeline.attempts import attempt_file
from evenhand.pipeline.run import Run
from evenhand.publish.manifest import Attempt, StoredDocument
from evenhand.publish.versions import Version, VersionStore
from evenhand.storage import Location


class Plan(StoredDocument):
    """What a DAG run is to do. It is written once, so retries and edits cannot change a run."""

    pipeline: Pipeline
    id: str
    # None for the log's last whole day.
    date: dt.date | None
    publish: bool
    force: bool
    overrides: tuple[str, ...] = ()
    file: Path | None = None
    by: str | None = None
    reason: str | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _finds_own_code(cls, stored: Any, parse: ModelWrapValidatorHandler[Self]) -> Self:
        if not (isinstance(stored, dict) and stored.get("file")):
            return parse(stored)
        with code_beside(Path(stored["file"]).parent):
            return parse(stored)

    @property
    def run(self) -> Run:
        asked = ("publish", "force", "overrides", "file", "by", "reason")
        return Run(self.pipeline, self.id, self.date, **{x: getattr(self, x) for x in asked})


class Outcome(BaseModel):
    """How a task's job ended. The `headline` is for the run's page, and `summary` ends the log.

    Airflow shows about 100 characters of a run's note, so a headline starts with what matters.
    """

    exit_status: int = 0
    error: str = ""
    headline: str = ""
    summary: str = ""
    links: dict[str, str] = {}


def plan_file(root: Location, run_id: str) -> Location:
    """Where a run's `Plan` is: in its work folder, so it goes when the run has finished."""
    return root / "work" / run_id / "plan.json"


def version_made(root: Location, run_id: str) -> Version | None:
    attempt = Attempt.read(attempt_file(root, run_id))
    versions = VersionStore(root).versions(attempt.date) if attempt else []
    return next((found for found in versions if found.manifest.run_id == run_id), None)
