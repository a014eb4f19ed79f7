"""Opens and closes a run's attempt, in the store and in MLflow.

MLflow takes seconds to import, so it is imported only once there is something to tell it.
"""

import datetime as dt
import logging
from contextlib import suppress

from evenhand.config.pipeline import Retention
from evenhand.errors import EvenhandError, GateError
from evenhand.pipeline.run import Run
from evenhand.pipeline.trials import is_from_another_file, what_differs
from evenhand.publish.live import apply_retention
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.ownership import update_owner_record
from evenhand.publish.retention import remove
from evenhand.publish.safe_text import redact
from evenhand.publish.stored_config import describe_changes, redacted_config
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location

# In a run's work folder: its open attempt, the settings of that, and a mark that it has failed.
ATTEMPT, SETTINGS, FAILED = "attempt.json", "settings.json", "failed"


def has_begun(run: Run) -> bool:
    """Whether the run has opened an attempt with its present date and settings.

    MLflow cannot change a run's parameters, so other settings need another attempt.
    """
    attempt, settings = Attempt.read(run.work / ATTEMPT), run.work / SETTINGS
    is_open = attempt is not None and attempt.date == run.date and settings.exists()
    return is_open and settings.read_json() == redacted_config(run.pipeline)


def open_attempt(run: Run) -> Attempt:
    """Opens the run's attempt, or carries on with the one that it has."""
    attempt = Attempt.read(run.work / ATTEMPT)
    if attempt is None or not has_begun(run):
        return new_attempt(run)
    if (run.work / FAILED).exists():
        from evenhand.publish.mlflow.runs import reopen_run
        from evenhand.publish.mlflow.states import sync_run_state

        with open_tracker(run.pipeline) as tracker:
            if not reopen_run(tracker, attempt.mlflow_run):
                return new_attempt(run)
            sync_run_state(tracker, VersionStore(run.root), attempt)
        remove(run.work / FAILED)
    return attempt


def new_attempt(run: Run) -> Attempt:
    from evenhand.publish.mlflow.runs import start_attempt_run
    from evenhand.publish.mlflow.states import sync_run_state

    store, config, differs = (
        VersionStore(run.root),
        redacted_config(run.pipeline),
        what_differs(run),
    )
    with open_tracker(run.pipeline) as tracker:
        # A copy of the home must know what it inherited before it adds attempts of its own.
        update_owner_record(store)
        attempt = Attempt(
            date=run.date,
            started=dt.datetime.now(dt.UTC),
            run_id=run.id,
            mlflow_experiment=tracker.experiment,
            mlflow_run=start_attempt_run(
                tracker, run.date, config, run.by, run_id=run.id, differs=describe_changes(differs)
            ),
        )
        attempt.write(store.files(attempt).attempt)
        attempt.write(attempt_file(run.root, run.id))
        attempt.write(run.work / ATTEMPT)
        (run.work / SETTINGS).write_json(config)
        sync_run_state(tracker, store, attempt)
    return attempt


def record_failure(run: Run, error: BaseException) -> None:
    """Records why the run stopped, with its artifacts so far. It never hides `error` by raising."""
    try:
        attempt = Attempt.read(run.work / ATTEMPT)
        # `publish` has recorded a refusal in full.
        if attempt is None or isinstance(error, GateError):
            return
        from evenhand.publish.mlflow.runs import log_folder, log_values
        from evenhand.publish.mlflow.states import sync_run_state

        (run.work / FAILED).write_bytes(b"")
        # Only our own messages are known to hold no secret.
        cause = redact(str(error)) if isinstance(error, EvenhandError) else type(error).__name__
        with open_tracker(run.pipeline) as tracker:
            log_values(tracker, attempt.mlflow_run, tags={"error": cause})
            tracker.client.set_terminated(attempt.mlflow_run, "FAILED")
            sync_run_state(tracker, VersionStore(run.root), attempt)
            # The report says that the lists go live, which they have not.
            log_folder(tracker, attempt.mlflow_run, run.artifacts, without="report.html")
    except Exception as second:
        # Each artifact store's client has errors of its own.
        logging.getLogger(__name__).info("The failure was not recorded: %s", redact(str(second)))


def discard_work(run: Run) -> None:
    """Deletes the work of a run that will not be resumed.

    Its artifacts stay, since its error message may send the user to them.
    """
    with suppress(EvenhandError, OSError):
        if attempt := Attempt.read(run.work / ATTEMPT):
            files = VersionStore(run.root).files(attempt)
            if not files.manifest.exists():
                remove(*(part for part in files.folder.children() if part != files.attempt))
        remove(*(part for part in run.work.children() if part != run.artifacts))
        if not run.artifacts.exists():
            remove(run.work)


def attempt_file(root: Location, run_id: str) -> Location:
    """The file that holds the run's latest `Attempt`, also once its work folder is gone."""
    return root / "runs" / f"{run_id}.json"


def remove_expired(run: Run) -> list[str]:
    """Removes what has expired. A failure is only returned as a warning: no lists depend on it."""
    try:
        pipeline = run.pipeline
        if is_from_another_file(run) and (live := VersionStore(run.root).live()):
            # A file made for an experiment has no say in how long production's versions stay.
            days = max(pipeline.retention.days, live.manifest.config["retention"]["days"])
            pipeline = pipeline.model_copy(update={"retention": Retention(days=days)})
        apply_retention(pipeline, dt.datetime.now(dt.UTC), sparing=run.id)
    except (EvenhandError, OSError) as error:
        return [f"Old versions were not removed: {error}"]
    return []
