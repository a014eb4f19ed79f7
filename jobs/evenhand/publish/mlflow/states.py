"""Ends an attempt's MLflow run, and keeps its name and `state` tag true to its version's state."""

from __future__ import annotations

import datetime as dt
import re

from evenhand.deferred import mlflow
from evenhand.publish.files import REPORT_FILE
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.client import Tracker, ignoring_error, retry_on_conflict
from evenhand.publish.mlflow.registry import set_model_state, state_tags
from evenhand.publish.mlflow.runs import PARENT_TAG, find_run, log_folder, log_values
from evenhand.publish.versions import Version, VersionStore
from evenhand.storage import Location

# A run in any other state has that state in its name.
_UNNAMED_STATES = ("live", "published", "running")


def finish_run(tracker: Tracker, store: VersionStore, version: Version, seconds: float) -> None:
    """Ends the run of a version, as failed if the gate refused it. Publishing took `seconds`."""
    run_id = version.manifest.mlflow_run
    log_values(tracker, run_id, metrics={"seconds/publish": seconds})
    tracker.client.set_terminated(run_id, "FAILED" if version.state == "refused" else "FINISHED")
    sync_run_state(tracker, store, version.manifest)


def fail_run(
    tracker: Tracker, store: VersionStore, attempt: Attempt, cause: str, artifacts: Location
) -> None:
    """Ends an attempt's run as failed, with the cause and the artifacts that it has made so far."""
    log_values(tracker, attempt.mlflow_run, tags={"error": cause})
    tracker.client.set_terminated(attempt.mlflow_run, "FAILED")
    sync_run_state(tracker, store, attempt)
    # The report says that the lists go live, which they have not.
    log_folder(tracker, attempt.mlflow_run, artifacts, without=REPORT_FILE)


def sync_run_states(tracker: Tracker, store: VersionStore, dates: set[dt.date]) -> None:
    """Updates the run of every attempt at `dates`, and every run that is still tagged as live."""
    tagged_live = tracker.client.search_runs([tracker.experiment], "tags.state = 'live'")
    dates = dates | {dt.date.fromisoformat(run.data.tags["date"]) for run in tagged_live}
    attempts = [attempt for date in dates for attempt in store.attempts(date)]
    for attempt in attempts:
        sync_run_state(tracker, store, attempt)
    synced = {attempt.mlflow_run for attempt in attempts}
    for run in tagged_live:
        # Such a run is another home's, or was logged in place of one that MLflow had lost.
        if run.info.run_id not in synced:
            date = dt.date.fromisoformat(run.data.tags["date"])
            name = run.data.tags.get("version", "")
            state = store.states(date).get(name, "published")
            _set_state_tags(tracker, run, state, store.find(date, name))


def sync_run_state(tracker: Tracker, store: VersionStore, attempt: Attempt) -> None:
    """Names and tags an attempt's run for its state, and again if that changes meanwhile."""
    synced_states = None
    while (states := store.states(attempt.date)) != synced_states:
        run = find_run(tracker, attempt.mlflow_run)
        if run is None or run.info.lifecycle_stage == "deleted":
            return
        _update_run(tracker, store, attempt, run, states.get(attempt.name))
        synced_states = states


def _update_run(
    tracker: Tracker,
    store: VersionStore,
    attempt: Attempt,
    run: mlflow.entities.Run,
    state: str | None,
) -> None:
    """Sets the run's status, name and tags. `state` is None if the attempt has made no version."""
    run_id, status = run.info.run_id, run.info.status
    if state is None:
        published = store.published_for(attempt.date)
        is_superseded = published and published.manifest.started > attempt.started
        if status == "RUNNING" and is_superseded:
            # It was most likely killed. If it is only slow, it will correct this when it ends.
            tracker.client.set_terminated(run_id, "KILLED")
        state = "running" if status == "RUNNING" and not is_superseded else "failed"
    elif status == "KILLED":
        tracker.client.set_terminated(run_id)

    number = 1 + sum(other.started < attempt.started for other in store.attempts(attempt.date))
    name = _run_name(attempt.date, number, state, run.data.tags.get("differs", ""))
    if name != run.info.run_name:
        retry_on_conflict(tracker.client.set_tag, run_id, "mlflow.runName", name)
    # Release 0.1 nested the attempts at a date under one of them.
    if PARENT_TAG in run.data.tags:
        with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_tag(run_id, PARENT_TAG)
    _set_state_tags(tracker, run, state, store.find(attempt.date, attempt.name))


def _run_name(date: dt.date, number: int, state: str, changed_settings: str) -> str:
    """Names the `number`th attempt at a date, as in `lambda=5.0 2024-03-02 #2 trial`.

    MLflow's tables show about 20 characters of a name. So where the date does not tell a run from
    others, the changed settings come first, each without its section.
    """
    attempt = [
        str(date),
        f"#{number}" if number > 1 else "",
        "" if state in _UNNAMED_STATES else state,
    ]
    # The last part of a key says enough, unless it is `type` or the position in a list.
    settings = re.sub(r"(?<!\S)(?:\w+\.)+(?!type=|\d)(?=\w+=)", "", changed_settings)[:200]
    words = [settings, *attempt] if number > 1 or state == "trial" else [*attempt, settings]
    return " ".join(filter(None, words))


def _set_state_tags(
    tracker: Tracker, run: mlflow.entities.Run, state: str, version: Version | None
) -> None:
    run_id, tags = run.info.run_id, run.data.tags
    changes = {key: new for key, new in state_tags(state, version).items() if tags.get(key) != new}
    if changes:
        # The model comes first, so that a retry after a crash still finds something to change.
        set_model_state(tracker, run_id, state, version)
    for key, value in changes.items():
        retry_on_conflict(tracker.client.set_tag, run_id, key, value)
