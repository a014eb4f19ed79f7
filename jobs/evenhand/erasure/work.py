"""Which runs read the log before an erasure, and so may hold somebody who is now erased."""

from evenhand.erased import Erased
from evenhand.erasure.folders import OwnFolder
from evenhand.storage import Location

STAMP = "erased.json"


def stamp(work: Location, erased: Erased) -> None:
    """Notes in a run's work folder how long the record was when the run began to read the log."""
    (work / STAMP).write_json(len(erased))


def is_overtaken(work: Location, erased: Erased) -> bool:
    """Whether anybody was erased since. A folder without a stamp knows of no erasure."""
    try:
        return bool((work / STAMP).read_json() < len(erased))
    except (FileNotFoundError, ValueError):
        return bool(erased)


def discard_tables(work: Location) -> int:
    """Deletes all but a run's notes and pages, by which it can still say why it stopped."""
    folder = OwnFolder(work)
    tables = [name for name in folder.files() if name.suffix not in (".json", ".html", "")]
    for name in tables:
        folder.delete(name)
    return len(tables)
