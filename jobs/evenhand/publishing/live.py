"""Keeps the copies of the live version up to date, rolls it back, and removes old versions.

The copies are MLflow's alias and the delivery target. Nothing here needs Spark, and MLflow is
imported only when it is needed.
"""

import datetime as dt
from typing import TYPE_CHECKING

from evenhand.config.pipeline import Pipeline
from evenhand.config.publishing import Retention
from evenhand.errors import EvenhandError, InputError
from evenhand.home import local_home, pipeline_folder
from evenhand.publishing.intent import is_from_another_file
from evenhand.publishing.record import tracker_for
from evenhand.runs.run import Run
from evenhand.spark.workers import Workers
from evenhand.storage import Location
from evenhand.store import retention
from evenhand.store.manifest import Attempt
from evenhand.store.ownership import belongs_elsewhere, own_attempts
from evenhand.store.versions import Store, Version

if TYPE_CHECKING:
    from evenhand.tracking.client import Tracker


def require_ownership(
    pipeline: Pipeline, take_over: bool = False, with_delivery: bool = True
) -> None:
    """Raises if MLflow's alias or the delivery target belongs to another home.

    Otherwise, paths that MLflow still has for an earlier place of this home are repointed.
    """
    store = Store(pipeline_folder(pipeline))
    if pipeline.delivery:
        pipeline.delivery.require_extra()
    if pipeline.delivery and with_delivery:
        pipeline.delivery.require_usable(store, take_over, pipeline.shelves)
    with tracker_for(pipeline) as tracker:
        if not take_over:
            _require_champion(tracker, store)
        tracker.bring_files_home()


def foreign_champion(tracker: "Tracker", store: Store) -> str | None:
    """The version that the alias points at, if another home made it."""
    from evenhand.tracking.registry import champion

    model = champion(tracker)
    if model is None or (tracker.is_private and tracker.may_touch(str(model.source))):
        return None
    name = str(model.tags.get("version", model.version))
    return None if name in own_attempts(store) else name


def follow(
    pipeline: Pipeline, date: dt.date, take_over: bool = False, workers: Workers | None = None
) -> None:
    """Brings the copies in line with what is live, after a version of `date` came or went.

    MLflow is brought up to date even if the delivery fails.
    """
    from evenhand.tracking.registry import crown
    from evenhand.tracking.states import mark_dates

    store = Store(pipeline_folder(pipeline))
    withdrawn = store.unfollowed()
    try:
        if pipeline.delivery:
            pipeline.delivery.deliver(store, take_over, workers)
    finally:
        with tracker_for(pipeline) as tracker:
            if not take_over:
                _require_champion(tracker, store)
            crown(tracker, store)
            mark_dates(tracker, store, {date, store.require().date, *withdrawn})
    store.mark_followed(withdrawn)


def roll_back(pipeline: Pipeline) -> Version:
    """Withdraws the live version and returns it, or finishes a rollback that failed half-way."""
    store = Store(pipeline_folder(pipeline))
    try:
        require_ownership(pipeline)
    except InputError:
        raise
    except EvenhandError:
        # The store's readers need not wait for MLflow. `follow` checks again.
        pass
    withdrawn = store.unfinished_rollback() or store.withdraw_live()
    try:
        follow(pipeline, withdrawn.date)
    except EvenhandError as error:
        raise EvenhandError(
            f"{error} {withdrawn.date} is withdrawn, and another `evenhand rollback` will only "
            "finish that."
        ) from None
    return withdrawn


def clear_old(run: Run) -> list[str]:
    """Removes what has expired. A failure is only returned as a warning: no lists depend on it."""
    try:
        pipeline = run.pipeline
        if is_from_another_file(run) and (live := Store(run.root).live()):
            # A file made for an experiment has no say in how long production's versions stay.
            days = max(pipeline.retention.days, live.manifest.config["retention"]["days"])
            pipeline = pipeline.model_copy(update={"retention": Retention(days=days)})
        expire(pipeline, dt.datetime.now(dt.UTC), sparing=run.id)
    except (EvenhandError, OSError) as error:
        return [f"Old versions were not removed: {error}"]
    return []


def expire(pipeline: Pipeline, now: dt.datetime, sparing: str | None = None) -> None:
    """Removes what is older than the retention, except the files of the run called `sparing`."""
    store, days = Store(pipeline_folder(pipeline)), pipeline.retention.days
    for folder in (store.root / "work", Location.of(local_home()) / pipeline.name / "logs"):
        retention.remove(
            *(old for old in retention.stale(folder, days, now) if old.name != sparing)
        )
    unfinished = {folder.name for folder in (store.root / "work").children()}
    if not (expired := retention.expired(store, days, now, unfinished)):
        return
    from evenhand.tracking.registry import unregister

    with tracker_for(pipeline) as tracker:
        owns_models = foreign_champion(tracker, store) is None
        for files in expired:
            if owns_models and (attempt := Attempt.read(files.attempt)):
                unregister(tracker, attempt.mlflow_run)
            # The manifest goes first, so that no reader finds half a version.
            retention.remove(files.manifest, files.folder)


def _require_champion(tracker: "Tracker", store: Store) -> None:
    if foreign := foreign_champion(tracker, store):
        raise belongs_elsewhere(f"The alias champion of MLflow's model {tracker.name}", foreign)
