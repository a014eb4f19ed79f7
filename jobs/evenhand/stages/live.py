"""What changes the live version without Spark: the copies that follow it, rollback, retention."""

import datetime as dt

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError
from evenhand.home import local_home, pipeline_folder
from evenhand.stages.record import tracker_for
from evenhand.storage import Location
from evenhand.store import postgres, retention
from evenhand.store.manifest import Attempt
from evenhand.store.versions import Store
from evenhand.tracking.dates import arrange
from evenhand.tracking.registry import crown, unregister


def follow(pipeline: Pipeline) -> None:
    """Brings PostgreSQL and the alias in line with what is live. Either may be down."""
    store = Store(pipeline_folder(pipeline))
    withdrawn = store.unfollowed()
    try:
        if pipeline.delivery:
            postgres.deliver(store, pipeline.delivery)
    finally:
        with tracker_for(pipeline) as tracker:
            crown(tracker, store)
            for date in withdrawn:
                arrange(tracker, store, date)
    for date in withdrawn:
        store.mark_followed(date)


def roll_back(pipeline: Pipeline) -> dt.date:
    """Returns the date that it withdrew. After a rollback that failed, it finishes that one."""
    store = Store(pipeline_folder(pipeline))
    if pipeline.delivery:
        postgres.connection_settings(pipeline.delivery)
    unfinished = [date for date in store.unfollowed() if not store.standing(date)]
    date = unfinished[0] if unfinished else store.withdraw_live()
    try:
        follow(pipeline)
    except EvenhandError as error:
        raise EvenhandError(
            f"{error} {date} is withdrawn, and another `evenhand rollback` will only finish that."
        ) from None
    return date


def expire(pipeline: Pipeline, now: dt.datetime) -> None:
    root, days = pipeline_folder(pipeline), pipeline.retention.days
    logs = Location.of(local_home()) / pipeline.name / "logs"
    for folder in (root / "work", logs):
        retention.remove(*retention.stale(folder, days, now))
    unfinished = {folder.name for folder in (root / "work").children()}
    for files in retention.expired(Store(root), days, now, unfinished):
        if attempt := Attempt.read(files.attempt):
            with tracker_for(pipeline) as tracker:
                unregister(tracker, attempt.mlflow_run)
        # The manifest goes first, so that no reader finds half a version.
        retention.remove(files.manifest, files.folder)
