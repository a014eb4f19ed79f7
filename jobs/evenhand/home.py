"""Where Evenhand keeps what it writes."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from evenhand.storage import Location


def evenhand_home() -> Location:
    return Location.of(os.environ.get("EVENHAND_HOME") or ".evenhand")


def local_home() -> Path:
    """The home on a disk, which logs and SQLite need even if the rest is on an object store."""
    home = evenhand_home()
    return Path(home.address if home.is_local else ".evenhand").absolute()


def pipeline_folder(name: str) -> Location:
    return evenhand_home() / name


def rejected_folder(root: Location) -> Location:
    """In a pipeline's folder: the rows of a table that its latest runs rejected."""
    return root / "rejected"


def create_home() -> Path:
    """Makes the local home if it is missing, and closes a new one to everybody but its owner.

    A home that is in use keeps its mode. So does a folder with the setgid bit, which is how a
    group shares one.
    """
    home = local_home()
    home.mkdir(0o700, parents=True, exist_ok=True)
    if not home.stat().st_mode & stat.S_ISGID and not any(home.iterdir()):
        # Only its owner may change the mode of a folder, such as a mounted volume.
        with suppress(PermissionError):
            home.chmod(0o700)
    return home
