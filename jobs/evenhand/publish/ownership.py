"""Tells the versions that a home made from those that it got by being copied.

MLflow's alias and a delivered table belong to the home that made the version they hold. A home
that was moved stays the maker of its versions. A copy holds the same ones, but only inherits them.
"""

import socket
from pathlib import Path

from pydantic import Field

from evenhand.errors import InputError
from evenhand.publish.manifest import StoredDocument
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location

OWNER_FILE = "whereabouts.json"
# An empty file that is never changed. A copy of it has a later `ctime`, which no tool can set.
MARKER = ".created"


class OwnerRecord(StoredDocument):
    """Where the pipeline's folder was when it was last used."""

    REMEDY = "delete it, unless this home is a copy of one that still publishes"

    address: str
    machine: str
    # The folder's inode. It survives a rename, and is the same in each container that mounts it.
    inode: int | None = None
    # The marker's `ctime`. It is the same on each machine also where inodes are not, as on gcsfuse.
    created: int | None = None
    # The machines that saw the folder at this address, with nothing to show that it was the same.
    machines: list[str] = Field(default_factory=list)
    # The attempts that the folder held when it turned out to be a copy.
    inherited: list[str] = Field(default_factory=list)


def owned_versions(store: VersionStore) -> set[str]:
    """The names of the attempts that this home made, here or before it was moved."""
    return _attempts(store) - set(update_owner_record(store).inherited)


def update_owner_record(store: VersionStore) -> OwnerRecord:
    """Notes where the folder is, and whether it got there by being copied."""
    last, here = OwnerRecord.read(store.root / OWNER_FILE), _here(store.root)
    if last:
        is_copy = _is_copy(store, last, here)
        here.inherited = sorted(_attempts(store)) if is_copy else last.inherited
        if last.address == here.address:
            met = {last.machine, here.machine} if is_copy else set()
            here.machines = sorted(met.union(last.machines))
    if here != last:
        here.write(store.root / OWNER_FILE)
    return here


def claim_all_versions(store: VersionStore) -> None:
    """Makes all the home's versions its own, as `--take-over` does."""
    update_owner_record(store).model_copy(update={"inherited": []}).write(store.root / OWNER_FILE)


def note_origin(root: Location, origin: Location) -> None:
    """Tells a folder that has no record of its whereabouts where it came from."""
    if root.exists() and not (root / OWNER_FILE).exists():
        OwnerRecord(address=origin.address, machine=socket.gethostname()).write(root / OWNER_FILE)


def other_home_error(what: str, version: str | None) -> InputError:
    return InputError(
        f"{what} holds version {version}, which this home did not make, so it belongs to another. "
        "`evenhand run --no-publish` makes a trial, and `evenhand run --take-over` hands it "
        "over to this home."
    )


def _here(root: Location) -> OwnerRecord:
    here = OwnerRecord(address=root.address, machine=socket.gethostname())
    if root.is_local:
        if not (root / MARKER).exists():
            (root / MARKER).write_bytes(b"")
        here.inode = Path(root.path).stat().st_ino
        here.created = Path(root.path, MARKER).stat().st_ctime_ns
    return here


def _is_copy(store: VersionStore, last: OwnerRecord, here: OwnerRecord) -> bool:
    if last.address != here.address and _shares_attempts(Location(last.address), store):
        return True
    if last.address == here.address and here.machine in last.machines:
        return False
    has_same_marker = here.created is not None and here.created == last.created
    # From another machine's disk, a move cannot be told from a copy.
    return last.machine != here.machine and last.inode != here.inode and not has_same_marker


def _shares_attempts(origin: Location, store: VersionStore) -> bool:
    try:
        shared = _attempts(VersionStore(origin)) & _attempts(store)
        on_disks = origin.is_local and store.root.is_local
        return bool(shared) and not (on_disks and Path(origin.path).samefile(store.root.path))
    except OSError:
        # Something is there that we may not read, such as a colleague's home.
        return True


def _attempts(store: VersionStore) -> set[str]:
    return {files.folder.name for date in store.dates() for files in store.folders(date)}
