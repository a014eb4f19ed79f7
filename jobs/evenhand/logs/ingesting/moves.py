"""Tells a log that has moved, with its project or alone, from another log."""

import posixpath
import re

from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.ledger import Ledger
from evenhand.logs.reading.files import Listing
from evenhand.storage import Location


def follow_move(ledger: Ledger, source: str, listing: Listing, folder: Location) -> list[Entry]:
    """The ledger's entries, with their new paths if `source` names the last ingest's log."""
    if ledger.source is None or ledger.source == source:
        return ledger.entries
    old, new = _fixed_part(ledger.source), _fixed_part(source)
    moved = [
        entry.but(path=new + entry.path.removeprefix(old), source=source)
        if entry.source == ledger.source and f"{entry.path}/".startswith(f"{old}/")
        else entry
        for entry in ledger.entries
    ]
    if old == new:
        return ledger.entries
    if ledger.folder and posixpath.relpath(old, ledger.folder) == posixpath.relpath(
        new, folder.address
    ):
        return moved
    # No sign is enough alone: a disk may be unmounted, and many logs are called `logs`.
    signs = (
        Location(old).is_local and not Location(old).exists(),
        any(entry.size and listing.sizes.get(entry.path) == entry.size for entry in moved),
        posixpath.basename(old) == posixpath.basename(new) and ledger.folder != folder.address,
    )
    return moved if sum(signs) > 1 else ledger.entries


def _fixed_part(source: str) -> str:
    """The path up to the first name with a wildcard in it."""
    return re.sub(r"/[^/]*[*?].*", "", Location.of(source).address)
