"""Tells the versions that a home made from those that it got by being copied.

MLflow's `champion` alias and a delivery target belong to the home that made the version they hold,
so that a copy of production's home on a laptop cannot overwrite production's lists. A home that
was moved, or is mounted somewhere else, still owns its versions. A copy only inherits them.

An id in a file could not tell the two apart, because it would be copied too. So the record holds
where the folder was last used, with two marks that a move keeps and a copy does not. The
mounts that keep only one of them, such as gcsfuse, are only simulated in the tests.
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
MARKER_FILE = ".created"


class OwnerRecord(StoredDocument):
    """Where the pipeline's folder was when it was last used, and what it does not own."""

    REMEDY = "delete it, unless this home is a copy of one that still publishes"

    address: str
    machine: str
    # The folder's inode. It survives a rename and a `chown`, and is the same in each container.
    inode: int | None = None
    # The marker's `ctime`. It is the same on each machine also where inodes are not, as on gcsfuse.
    created: int | None = None
    # Machines that have been judged once at this address, so that a shared mount which keeps
    # neither inodes nor times is not taken for a new copy each night.
    machines: list[str] = Field(default_factory=list)
    # The attempts that the folder held when it turned out to be a copy.
    inherited: list[str] = Field(default_factory=list)


def owned_versions(store: VersionStore) -> set[str]:
    """Returns the names of the attempts that this home made, here or before it was moved.

    It updates the owner record first, which writes that file if the home has moved.
    """
    return _attempt_names(store) - set(update_owner_record(store).inherited)


def claim_all_versions(store: VersionStore) -> None:
    """Makes the home the owner of the versions that it inherited, as `--take-over` does."""
    record = update_owner_record(store)
    record.inherited = []
    record.write(store.root / OWNER_FILE)


def other_home_error(holder: str, version: str | None) -> InputError:
    """Returns the refusal to write to `holder`, an alias or a table with another home's version."""
    return InputError(
        f"{holder} holds version {version}, which this home did not make, so it belongs to "
        "another. `evenhand run --no-publish` makes a trial, and `evenhand run --take-over` hands "
        "it over to this home."
    )


def update_owner_record(store: VersionStore) -> OwnerRecord:
    """Records where the folder is now and, if it got there by being copied, what it inherited."""
    last, current = OwnerRecord.read(store.root / OWNER_FILE), _current_record(store.root)
    if last:
        is_copy = _is_copy(store, last, current)
        current.inherited = sorted(_attempt_names(store)) if is_copy else last.inherited
        if last.address == current.address:
            new_machines = {last.machine, current.machine} if is_copy else set()
            current.machines = sorted(new_machines.union(last.machines))
    if current != last:
        current.write(store.root / OWNER_FILE)
    return current


def migrate_0_1_owner_record(root: Location, origin: Location) -> None:
    """Gives a folder of release 0.1, which has no record, one that says where it came from."""
    if root.exists() and not (root / OWNER_FILE).exists():
        OwnerRecord(address=origin.address, machine=socket.gethostname()).write(root / OWNER_FILE)


def _current_record(root: Location) -> OwnerRecord:
    record = OwnerRecord(address=root.address, machine=socket.gethostname())
    if root.is_local:
        if not (root / MARKER_FILE).exists():
            (root / MARKER_FILE).write_bytes(b"")
        record.inode = Path(root.path).stat().st_ino
        record.created = Path(root.path, MARKER_FILE).stat().st_ctime_ns
    return record


def _is_copy(store: VersionStore, last: OwnerRecord, current: OwnerRecord) -> bool:
    if last.address != current.address and _original_remains(Location(last.address), store):
        return True
    if last.address == current.address and current.machine in last.machines:
        return False
    has_same_marker = current.created is not None and current.created == last.created
    is_same_folder = last.inode == current.inode or has_same_marker
    # A move to another machine's disk cannot be told from a copy, so it counts as one.
    return last.machine != current.machine and not is_same_folder


def _original_remains(origin: Location, store: VersionStore) -> bool:
    """Whether another folder is still at `origin`, and holds some of the store's attempts."""
    try:
        shared = _attempt_names(VersionStore(origin)) & _attempt_names(store)
        are_local = origin.is_local and store.root.is_local
        return bool(shared) and not (are_local and Path(origin.path).samefile(store.root.path))
    except OSError:
        # Something is there that we may not read, such as a colleague's home.
        return True


def _attempt_names(store: VersionStore) -> set[str]:
    return {files.folder.name for date in store.dates() for files in store.folders(date)}
