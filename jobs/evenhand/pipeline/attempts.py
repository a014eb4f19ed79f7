"""Opens a run's attempt at its date, records its failure, and clears up after it.

An attempt is a folder among the versions and a run in MLflow. Both are opened before training, so
that a run which fails or is killed leaves a trace. `stages/publish.py` makes a version of it.
"""

import datetime as dt
import logging
from contextlib import suppress

from evenhand.errors import EvenhandError, GateError
from evenhand.pipeline.results import GateResult, RunSummary
from evenhand.pipeline.run import Run
from evenhand.pipeline.stage_names import TASKS
from evenhand.pipeline.trials import distinguishing_settings, may_be_trial
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.runs import reopen_run, start_attempt_run
from evenhand.publish.mlflow.states import fail_run, sync_run_state
from evenhand.publish.ownership import update_owner_record
from evenhand.publish.retention import apply_retention
from evenhand.publish.safe_text import redact
from evenhand.publish.stored_config import describe_changes, redacted_config
from evenhand.storage import Location

# In a run's work folder: its open attempt, the settings of that, and a mark that it has failed.
ATTEMPT_FILE, SETTINGS_FILE, FAILED_FILE = "attempt.json", "settings.json", "failed"


def open_attempt(run: Run) -> Attempt:
    """Opens the run's attempt, or carries on with the one that it has."""
    attempt = Attempt.read(run.work / ATTEMPT_FILE)
    if attempt is None or not has_open_attempt(run):
        return _new_attempt(run)
    if (run.work / FAILED_FILE).exists():
        with open_tracker(run.pipeline) as tracker:
            if not reopen_run(tracker, attempt.mlflow_run):
                return _new_attempt(run)
            sync_run_state(tracker, run.store, attempt)
        (run.work / FAILED_FILE).delete()
    return attempt


def has_open_attempt(run: Run) -> bool:
    """Whether the run has opened an attempt with its present date and settings.

    MLflow cannot change a run's parameters, so other settings need another attempt.
    """
    attempt, settings = Attempt.read(run.work / ATTEMPT_FILE), run.work / SETTINGS_FILE
    is_open = attempt is not None and attempt.date == run.date and settings.exists()
    return is_open and settings.read_json() == redacted_config(run.pipeline)


def attempt_to_publish(run: Run, summary: RunSummary) -> Attempt:
    """Returns the attempt whose folder gets the run's lists.

    A retry finishes the version that it began. But a version never changes, so if an earlier stage
    has run again since, or the gate's decision is another, the lists need a new attempt.
    """
    # No two runs of a stage take exactly as long, so the seconds identify its result.
    seconds = {stage: n for stage, n in summary.seconds.items() if stage not in TASKS["publish"]}
    gate_result = summary.get(GateResult)
    results_id = [seconds, gate_result.trial, run.force, gate_result.gate.passed]

    def id_file(attempt: Attempt) -> Location:
        return run.work / "claims" / f"{attempt.name}.json"

    attempt = open_attempt(run)
    if id_file(attempt).exists() and id_file(attempt).read_json() != results_id:
        attempt = _new_attempt(run)
    id_file(attempt).write_json(results_id)
    return attempt


def attempt_file(root: Location, run_id: str) -> Location:
    """Returns the file that holds a run's latest `Attempt`, also once its work folder is gone."""
    return root / "runs" / f"{run_id}.json"


def _new_attempt(run: Run) -> Attempt:
    config, differs = redacted_config(run.pipeline), describe_changes(distinguishing_settings(run))
    with open_tracker(run.pipeline) as tracker:
        # A copy of the home must know what it inherited before it adds attempts of its own.
        update_owner_record(run.store)
        attempt = Attempt(
            date=run.date,
            started=dt.datetime.now(dt.UTC),
            run_id=run.id,
            mlflow_experiment=tracker.experiment,
            mlflow_run=start_attempt_run(
                tracker, run.date, config, run.by, run_id=run.id, differs=differs
            ),
        )
        attempt.write(run.store.files(attempt).attempt)
        attempt.write(attempt_file(run.root, run.id))
        attempt.write(run.work / ATTEMPT_FILE)
        (run.work / SETTINGS_FILE).write_json(config)
        sync_run_state(tracker, run.store, attempt)
    return attempt


def record_failure(run: Run, error: BaseException) -> None:
    """Tells MLflow why the run stopped. It never raises, since that would hide `error`."""
    try:
        attempt = Attempt.read(run.work / ATTEMPT_FILE)
        # The publish stage has recorded a refusal in full.
        if attempt is None or isinstance(error, GateError):
            return
        (run.work / FAILED_FILE).write_bytes(b"")
        # Only our own messages are known to hold no secret.
        cause = redact(str(error)) if isinstance(error, EvenhandError) else type(error).__name__
        with open_tracker(run.pipeline) as tracker:
            fail_run(tracker, run.store, attempt, cause, run.artifacts)
    # Each artifact store's client has errors of its own.
    except Exception as second_error:
        cause = redact(str(second_error))
        logging.getLogger(__name__).info("The failure was not recorded: %s", cause)


def discard_work(run: Run) -> None:
    """Deletes the work of a run that will not be resumed, and any half-written version.

    Its artifacts stay, since its error message may send the user to them.
    """
    with suppress(EvenhandError, OSError):
        if attempt := Attempt.read(run.work / ATTEMPT_FILE):
            files = run.store.files(attempt)
            if not files.manifest.exists():
                _delete_all_but(files.attempt)
        _delete_all_but(run.artifacts)
        if not run.artifacts.exists():
            run.work.delete()


def _delete_all_but(kept: Location) -> None:
    for entry in kept.parent.children():
        if entry != kept:
            entry.delete()


def remove_expired(run: Run) -> list[str]:
    """Applies the retention. A failure is only returned as a warning: no lists depend on it.

    Once lists are live, a trial removes nothing, so that its settings cannot shorten their life.
    """
    try:
        if not (may_be_trial(run) and run.store.live()):
            apply_retention(run.pipeline, dt.datetime.now(dt.UTC), current_run=run.id)
    except (EvenhandError, OSError) as error:
        return [f"Old versions were not removed: {error}"]
    return []
