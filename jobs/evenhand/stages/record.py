"""Opens and closes a run's attempt, in the store and in MLflow.

MLflow takes seconds to import, so it is imported only once there is something to tell it.
"""

import datetime as dt
import logging
import os
import re
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, GateError
from evenhand.home import local_home
from evenhand.stages.run import Run
from evenhand.storage import Location
from evenhand.store.manifest import Attempt
from evenhand.store.retention import remove
from evenhand.store.secrets import redact
from evenhand.store.versions import Store

if TYPE_CHECKING:
    from evenhand.tracking.client import Tracker


def tracker_for(pipeline: Pipeline) -> AbstractContextManager["Tracker"]:
    from evenhand.tracking.client import tracking

    return tracking(pipeline.name, local_home())


def begin(run: Run) -> Attempt:
    delivery = run.pipeline.delivery
    # Found out now, not after training. An Airflow connection reaches only the last task.
    if run.publish and delivery and not run.pipeline.schedule.delivery_connection:
        from evenhand.store.postgres import connection_settings

        connection_settings(delivery)
    attempt = Attempt.read(run.work / "attempt.json")
    if attempt is None or attempt.date != run.date:
        return new_attempt(run)
    if (run.work / "failed").exists():
        from evenhand.tracking.dates import reopen

        with tracker_for(run.pipeline) as tracker:
            if not reopen(tracker, attempt.mlflow_run):
                return new_attempt(run)
        remove(run.work / "failed")
    return attempt


def new_attempt(run: Run) -> Attempt:
    from evenhand.tracking.dates import open_date

    date = run.date
    with tracker_for(run.pipeline) as tracker:
        attempt = Attempt(
            date=date,
            started=dt.datetime.now(dt.UTC),
            run_id=run.id,
            mlflow_experiment=tracker.experiment,
            mlflow_run=open_date(tracker, date, run.id),
        )
    attempt.write(Store(run.root).files(attempt).attempt)
    attempt.write(link_file(run.root, run.id))
    attempt.write(run.work / "attempt.json")
    return attempt


def fail(run: Run, error: BaseException) -> None:
    """Records why the run stopped, with its artifacts so far. It never hides `error` by raising."""
    try:
        attempt = Attempt.read(run.work / "attempt.json")
        # `publish` has recorded a refusal in full.
        if attempt is None or isinstance(error, GateError):
            return
        from evenhand.tracking.dates import arrange
        from evenhand.tracking.runs import log, log_folder

        (run.work / "failed").write_bytes(b"")
        # Only our own messages are known to hold no secret.
        cause = redact(str(error)) if isinstance(error, EvenhandError) else type(error).__name__
        with tracker_for(run.pipeline) as tracker:
            log(tracker, attempt.mlflow_run, tags={"error": cause})
            tracker.client.set_terminated(attempt.mlflow_run, "FAILED")
            log_folder(tracker, attempt.mlflow_run, run.artifacts)
            arrange(tracker, Store(run.root), attempt.date)
    except (EvenhandError, OSError) as second:
        logging.getLogger(__name__).info("The failure was not recorded: %s", second)


def link_file(root: Location, run_id: str) -> Location:
    """The run's latest `Attempt`. It outlives the work folder."""
    return root / "runs" / f"{run_id}.json"


def mlflow_url(experiment: str, run_id: str, artifact: str | None = None) -> str | None:
    """A run's page, if the environment names a server that a browser can open."""
    server = os.environ.get("EVENHAND_MLFLOW_URL") or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not server.startswith("http"):
        return None
    server = re.sub(r"(?<=://).*@", "", server).partition("?")[0].rstrip("/")
    page = f"{server}/#/experiments/{experiment}/runs/{run_id}"
    return page if artifact is None else f"{page}/artifacts/{artifact}"
