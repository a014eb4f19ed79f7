"""Which versions and leftovers are old enough to remove."""

import datetime as dt
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pyarrow import fs

from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Attempt, Manifest
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location

# However short the retention, a run that has been quiet for less than this may yet be retried.
MIN_STALE_DAYS = 7


def expired_versions(
    store: VersionStore, days: int, now: dt.datetime, unfinished: set[str]
) -> list[VersionFiles]:
    """The versions and dead attempts that are over `days` old.

    The two newest published dates are spared, and so are the runs whose ids are in `unfinished`.
    """
    # MLflow's alias or a delivery target that has fallen behind may hold any published version.
    # Were that removed, the copy would be taken for another home's.
    newest = None if store.is_sync_pending() else 2
    spared = {version.date for version in islice(store.published(), newest)}
    found = []
    for date in store.dates():
        for files in store.folders(date):
            manifest = Manifest.read(files.manifest)
            attempt = manifest or Attempt.read(files.attempt)
            if attempt and attempt.run_id in unfinished:
                continue
            if manifest:
                is_old = date not in spared and now - manifest.written > dt.timedelta(days)
            else:
                is_old = _is_stale(files.folder, days, now)
            if is_old:
                found.append(files)
    return found


def stale(folder: Location, days: int, now: dt.datetime) -> Iterator[Location]:
    """The entries of `folder` in which nothing has been written for a long time."""
    return (entry for entry in folder.children() if _is_stale(entry, days, now))


def remove(*locations: Location) -> None:
    for location in locations:
        # Another run may be removing it too.
        with suppress(FileNotFoundError):
            location.delete()


def _is_stale(entry: Location, days: int, now: dt.datetime) -> bool:
    found = [entry.file_system.get_file_info(entry.path)]
    if found[0].type == fs.FileType.Directory:
        try:
            found += entry.file_system.get_file_info(fs.FileSelector(entry.path, recursive=True))
        except FileNotFoundError:
            return False
    touched = max((info.mtime for info in found if info.mtime), default=now)
    return bool(now - touched > dt.timedelta(max(days, MIN_STALE_DAYS)))
