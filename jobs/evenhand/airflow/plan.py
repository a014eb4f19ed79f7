"""What the tasks of one DAG run share: the plan going in, and each task's outcome coming back."""

import datetime as dt
from pathlib import Path

from pydantic import BaseModel

from evenhand.config.pipeline import Pipeline
from evenhand.stages.record import link_file
from evenhand.stages.run import Run
from evenhand.storage import Location
from evenhand.store.manifest import Attempt, Document
from evenhand.store.versions import Store, Version


class Plan(Document):
    """Written once, so that retries and edits of the pipeline file cannot change a run."""

    pipeline: Pipeline
    id: str
    date: dt.date
    publish: bool
    force: bool
    overrides: tuple[str, ...] = ()
    file: Path | None = None

    @property
    def run(self) -> Run:
        return Run(
            self.pipeline, self.id, self.date, self.publish, self.force, self.overrides, self.file
        )


class Outcome(BaseModel):
    """The `headline` is a line for the run's page, and the `summary` ends the task's log."""

    exit_status: int = 0
    error: str = ""
    headline: str = ""
    summary: str = ""
    links: dict[str, str] = {}


def plan_file(root: Location, run_id: str) -> Location:
    """In the run's work folder, so it goes when the run has finished."""
    return root / "work" / run_id / "plan.json"


def version_made(root: Location, run_id: str) -> Version | None:
    attempt = Attempt.read(link_file(root, run_id))
    versions = Store(root).versions(attempt.date) if attempt else []
    return next((found for found in versions if found.manifest.run_id == run_id), None)
