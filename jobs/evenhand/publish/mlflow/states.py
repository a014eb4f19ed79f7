"""Keeps the names and tags in MLflow true to what has become of each attempt."""

import datetime as dt
import re

from mlflow.entities import Run

from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.client import Tracker, ignoring_error, retry_on_conflict
from evenhand.publish.mlflow.registry import mark_model, state_tags
from evenhand.publish.mlflow.runs import PARENT, find_run
from evenhand.publish.versions import Version, VersionStore

# A date's standing lists go by the date alone.
UNNAMED_STATES = ("live", "published", "running")


def sync_run_states(tracker: Tracker, store: VersionStore, dates: set[dt.date]) -> None:
    """Marks every attempt at `dates`, and whatever MLflow last heard was live."""
    was_live = tracker.client.search_runs([tracker.experiment], "tags.state = 'live'")
    dates = dates | {dt.date.fromisoformat(run.data.tags["date"]) for run in was_live}
    attempts = [attempt for date in dates for attempt in store.attempts(date)]
    for attempt in attempts:
        sync_run_state(tracker, store, attempt)
    held = {attempt.mlflow_run for attempt in attempts}
    for run in was_live:
        # The home that made it has handed over, or it was logged anew for a lost run.
        if run.info.run_id not in held:
            date = dt.date.fromisoformat(run.data.tags["date"])
            name = run.data.tags.get("version", "")
            state = store.states(date).get(name, "published")
            _set_state(tracker, run, state, store.find(date, name))


def sync_run_state(tracker: Tracker, store: VersionStore, attempt: Attempt) -> None:
    """Names and tags an attempt for its state, and again if another run has changed that since."""
    marked = None
    while (states := store.states(attempt.date)) != marked:
        run = find_run(tracker, attempt.mlflow_run)
        if run is None or run.info.lifecycle_stage == "deleted":
            return
        _mark(tracker, store, attempt, run, states.get(attempt.name))
        marked = states


def _mark(
    tracker: Tracker, store: VersionStore, attempt: Attempt, run: Run, state: str | None
) -> None:
    run_id, status, standing = run.info.run_id, run.info.status, store.published_for(attempt.date)
    if state is None:
        is_outdone = standing and standing.manifest.started > attempt.started
        if status == "RUNNING" and is_outdone:
            # It was most likely killed. If it is only slow, it will put this right when it ends.
            tracker.client.set_terminated(run_id, "KILLED")
        state = "running" if status == "RUNNING" and not is_outdone else "failed"
    elif status == "KILLED":
        tracker.client.set_terminated(run_id)

    number = 1 + sum(other.started < attempt.started for other in store.attempts(attempt.date))
    name = _run_name(attempt.date, number, state, run.data.tags.get("differs", ""))
    if name != run.info.run_name:
        retry_on_conflict(tracker.client.set_tag, run_id, "mlflow.runName", name)
    # Release 0.1 nested the attempts at a date under one of them.
    if PARENT in run.data.tags:
        with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_tag(run_id, PARENT)
    _set_state(tracker, run, state, store.find(attempt.date, attempt.name))


def _run_name(date: dt.date, number: int, state: str, differs: str) -> str:
    """Names the `number`th attempt at a date. `differs` has its changed settings in one line.

    MLflow's tables show about 20 characters of a name. So where the date does not tell a run from
    others, the settings come first, each without its section.
    """
    attempt = [
        str(date),
        f"#{number}" if number > 1 else "",
        "" if state in UNNAMED_STATES else state,
    ]
    # The last part of a key says enough, unless it is `type` or the position in a list.
    settings = re.sub(r"(?<!\S)(?:\w+\.)+(?!type=|\d)(?=\w+=)", "", differs)[:200]
    words = [settings, *attempt] if number > 1 or state == "trial" else [*attempt, settings]
    return " ".join(filter(None, words))


def _set_state(tracker: Tracker, run: Run, state: str, version: Version | None) -> None:
    run_id, tags = run.info.run_id, run.data.tags
    changes = {key: new for key, new in state_tags(state, version).items() if tags.get(key) != new}
    if changes:
        # The model first, so that a retry after a crash does not pass it over.
        mark_model(tracker, run_id, state, version)
    for key, value in changes.items():
        retry_on_conflict(tracker.client.set_tag, run_id, key, value)
