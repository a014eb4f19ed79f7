"""Keeps the names and tags in MLflow true to what has become of each attempt."""

import datetime as dt

from mlflow.entities import Run

from evenhand.store.manifest import Attempt
from evenhand.store.versions import Store
from evenhand.tracking.client import Tracker, despite_races, unless
from evenhand.tracking.registry import mark_model
from evenhand.tracking.runs import PARENT, find_run

# A date's standing lists go by the date alone.
UNNAMED_STATES = ("live", "published", "running")


def mark_dates(tracker: Tracker, store: Store, dates: set[dt.date]) -> None:
    """Marks every attempt at `dates`, and whatever MLflow last heard was live."""
    was_live = tracker.client.search_runs([tracker.experiment], "tags.state = 'live'")
    dates = dates | {dt.date.fromisoformat(run.data.tags["date"]) for run in was_live}
    attempts = [attempt for date in dates for attempt in store.attempts(date)]
    for attempt in attempts:
        mark(tracker, store, attempt)
    held = {attempt.mlflow_run for attempt in attempts}
    for run in was_live:
        # The home that made it has handed over, or it was logged anew for a lost run.
        if run.info.run_id not in held:
            date = dt.date.fromisoformat(run.data.tags["date"])
            state = store.states(date).get(run.data.tags.get("version", ""), "published")
            _set_state(tracker, run, state)


def mark(tracker: Tracker, store: Store, attempt: Attempt) -> None:
    """Names and tags an attempt for its state, and again if another run has changed that since."""
    marked = None
    while (states := store.states(attempt.date)) != marked:
        run = find_run(tracker, attempt.mlflow_run)
        if run is None or run.info.lifecycle_stage == "deleted":
            return
        _mark(tracker, store, attempt, run, states.get(attempt.name))
        marked = states


def _mark(tracker: Tracker, store: Store, attempt: Attempt, run: Run, state: str | None) -> None:
    run_id, status, standing = run.info.run_id, run.info.status, store.standing(attempt.date)
    if state is None:
        is_outdone = standing and standing.manifest.started > attempt.started
        if status == "RUNNING" and is_outdone:
            # It was most likely killed. If it is only slow, it will put this right when it ends.
            tracker.client.set_terminated(run_id, "KILLED")
        state = "running" if status == "RUNNING" and not is_outdone else "failed"
    elif status == "KILLED":
        tracker.client.set_terminated(run_id)

    number = 1 + sum(other.started < attempt.started for other in store.attempts(attempt.date))
    words = [
        str(attempt.date),
        f"#{number}" if number > 1 else "",
        "" if state in UNNAMED_STATES else state,
        run.data.tags.get("differs", ""),
    ]
    name = " ".join(filter(None, words))[:250]
    if name != run.info.run_name:
        despite_races(tracker.client.set_tag, run_id, "mlflow.runName", name)
    # Release 0.1 nested the attempts at a date under one of them.
    if PARENT in run.data.tags:
        with unless("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_tag(run_id, PARENT)
    _set_state(tracker, run, state)


def _set_state(tracker: Tracker, run: Run, state: str) -> None:
    if run.data.tags.get("state") != state:
        # The model first, so that a retry after a crash does not pass it over.
        mark_model(tracker, run.info.run_id, state)
        despite_races(tracker.client.set_tag, run.info.run_id, "state", state)
