"""Which runs read the log before an erasure, and so may hold somebody who is now erased."""

from evenhand.ingest.erased import ErasedUsers
from evenhand.publish.erasure.folders import OwnFolder
from evenhand.storage import Location

STAMP = "erased.json"


def stamp(work: Location, erased: ErasedUsers) -> None:
    """Notes in a run's work folder who had been erased when the run began to read the log."""
    (work / STAMP).write_json(erased.fingerprint)


def stale_after_erasure(work: Location, erased: ErasedUsers) -> bool:
    """Whether anybody was erased since. A folder without a stamp knows of no erasure."""
    try:
        return bool(erased) and (work / STAMP).read_json() != erased.fingerprint
    except (FileNotFoundError, ValueError):
        return True


def discard_tables(work: Location) -> int:
    """Deletes all but a run's notes and pages, by which it can still say why it stopped."""
    folder = OwnFolder(work)
    discarded = [
        name
        for name in folder.files()
        # In release 0.1, the note of `validate` held the values that checks found.
        if name.suffix not in (".json", ".html", "") or name.match("notes/*validate.json")
    ]
    for name in discarded:
        folder.delete(name)
    return len(discarded)
