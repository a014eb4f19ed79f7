"""Removes the versions, work folders and logs that are older than `retention.days`."""

import datetime as dt
from collections.abc import Collection
from itertools import islice

from pyarrow import fs

from evenhand.config.pipeline import Pipeline
from evenhand.home import local_home
from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Attempt, Manifest
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.registry import champion_of_other_home, unregister_model
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location

# The live date, and the one that a rollback would return to.
KEPT_DATES = 2
# However short the retention, a run that has been quiet for less than this may yet be retried.
MIN_ABANDONED_DAYS = 7


def apply_retention(pipeline: Pipeline, now: dt.datetime, current_run: str | None = None) -> None:
    """Removes what has expired, with each version's MLflow model. Its metrics stay in MLflow.

    Args:
        pipeline: Names the folder, and has the setting `retention.days`.
        now: The time from which ages are counted.
        current_run: The id of a run whose work folder stays, however old it is.
    """
    store, days = VersionStore.of(pipeline), pipeline.retention.days
    work, logs = store.root / "work", Location.of(local_home()) / pipeline.name / "logs"
    for entry in (*work.children(), *logs.children()):
        if entry.name != current_run and is_abandoned(entry, days, now):
            entry.delete()

    unfinished_runs = {folder.name for folder in work.children()}
    if not (expired := expired_versions(store, days, now, unfinished_runs)):
        return
    with open_tracker(pipeline) as tracker:
        owns_models = champion_of_other_home(tracker, store) is None
        for files in expired:
            if owns_models and (attempt := Attempt.read(files.attempt)):
                unregister_model(tracker, attempt.mlflow_run)
            # The manifest goes first, so that no reader finds half a version.
            files.manifest.delete()
            files.folder.delete()


def expired_versions(
    store: VersionStore, days: int, now: dt.datetime, unfinished_runs: Collection[str]
) -> list[VersionFiles]:
    """Returns the versions that were written over `days` ago, and the attempts that were abandoned.

    It spares the newest published dates, and the attempts of the runs with the ids that are given.
    """
    # MLflow's alias or a delivery target that has fallen behind may hold any published version.
    # If that were removed, the alias or the target would seem to belong to another home.
    kept = islice(store.published(), None if store.is_sync_pending() else KEPT_DATES)
    kept_dates = {version.date for version in kept}

    def has_expired(files: VersionFiles) -> bool:
        manifest = Manifest.read(files.manifest)
        attempt = manifest or Attempt.read(files.attempt)
        if attempt and attempt.run_id in unfinished_runs:
            return False
        if manifest is None:
            return is_abandoned(files.folder, days, now)
        return manifest.date not in kept_dates and now - manifest.written > dt.timedelta(days)

    return [files for date in store.dates() for files in store.folders(date) if has_expired(files)]


def is_abandoned(entry: Location, days: int, now: dt.datetime) -> bool:
    """Whether nothing in a file or a folder has been written for `days`, and at least a week."""
    infos = [entry.file_system.get_file_info(entry.path)]
    if infos[0].type == fs.FileType.Directory:
        try:
            infos += entry.file_system.get_file_info(fs.FileSelector(entry.path, recursive=True))
        except FileNotFoundError:
            # A run is changing the folder at this moment.
            return False
    last_write = max((info.mtime for info in infos if info.mtime), default=now)
    return bool(now - last_write > dt.timedelta(max(days, MIN_ABANDONED_DAYS)))
