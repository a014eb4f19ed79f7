"""The folders in which Evenhand writes: the home, and each process's temporary folder.

Both hold events and lists, so both are closed to other users. Spark deletes its temporary files
when it exits, but not when it is killed. So each process has a temporary folder of its own, and
holds a lock on it, by which later processes tell whether it is still in use.
"""

import fcntl
import os
import re
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from evenhand.storage import Location

SCRATCH_PREFIX = "evenhand-spark-"


def evenhand_home() -> Location:
    """Returns the home, which holds all state. It is on a disk or an object store."""
    return Location.of(os.environ.get("EVENHAND_HOME") or ".evenhand")


def local_home() -> Path:
    """Returns a home on a disk, which logs and SQLite need even if the rest is on S3."""
    home = evenhand_home()
    return Path(home.address if home.is_local else ".evenhand").absolute()


def pipeline_folder(name: str) -> Location:
    """Returns the folder in the home of the pipeline with this name."""
    return evenhand_home() / name


def table_rejects_folder(root: Location) -> Location:
    """Returns where, in a pipeline's folder, the rejected rows of a source table are kept."""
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


def private_scratch() -> Path:
    """Returns this process's temporary folder, which only its user may read.

    The first call also removes the folders that earlier processes left.
    """
    return _create_locked_folder(Path(tempfile.gettempdir()))


def private_local_dirs(local_dirs: str) -> str:
    """Returns a value for `spark.local.dir` with a private folder inside each given one."""
    return ",".join(str(_create_locked_folder(parent)) for parent in _paths(local_dirs))


def remove_abandoned_scratch(local_dirs: str) -> int:
    """Removes this user's folders whose process has ended, and returns how many files they held.

    It looks in the temporary folder, and in those that `local_dirs` lists with commas.
    """
    return sum(map(_remove_abandoned, {Path(tempfile.gettempdir()), *_paths(local_dirs)}))


def is_owned_by_user(path: Path) -> bool:
    """Whether `path` is this user's and no link, and so safe to remove from a shared folder."""
    with suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode)
    return False


def _paths(local_dirs: str) -> list[Path]:
    return [Path(path.strip()).absolute() for path in local_dirs.split(",") if path.strip()]


def _remove_abandoned(parent: Path) -> int:
    removed = 0
    for folder in filter(is_owned_by_user, parent.glob(f"{SCRATCH_PREFIX}*")):
        # Another process may be removing it too, and a locked folder is in use.
        with suppress(FileNotFoundError, NotADirectoryError, BlockingIOError):
            removed += _remove_unless_in_use(folder)
    return removed


@cache
def _create_locked_folder(parent: Path) -> Path:
    # What cannot be removed must not stop a run. `forget` reports it.
    with suppress(OSError):
        _remove_abandoned(parent)
    parent.mkdir(parents=True, exist_ok=True)
    # It gets its name only once it is locked, or another process might take it for abandoned.
    unnamed = Path(tempfile.mkdtemp(prefix=f".{SCRATCH_PREFIX}", dir=parent))
    # The descriptor stays open, so the lock lasts exactly as long as the process.
    fcntl.flock(os.open(unnamed, os.O_RDONLY), fcntl.LOCK_EX)
    return unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))


def _remove_unless_in_use(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_used_by_a_jvm(folder):
            return 0
        files = sum(len(names) for _, _, names in os.walk(folder))
        shutil.rmtree(folder)
        return files
    finally:
        os.close(descriptor)


def _is_used_by_a_jvm(folder: Path) -> bool:
    """Whether a JVM still uses the folder: one of `spark-submit` can outlive the lock's holder."""
    option = re.compile(rf"(tmpdir=|local\.dir=(.*,)?){re.escape(str(folder))}\b")
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return any(option.search(argument) for command in commands for argument in command)
