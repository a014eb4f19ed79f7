"""Private folders for the temporary files of Spark, which hold events and lists.

Spark deletes its files when it exits, but not when it is killed. So each process has a folder of
its own, and holds a lock on it, by which others tell that it is still in use.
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

PREFIX = "evenhand-spark-"


def private_scratch() -> Path:
    """Returns this process's temporary folder, which only its user may read.

    The first call also removes the folders that earlier processes left.
    """
    return _create_locked_folder(Path(tempfile.gettempdir()))


def private_local_dirs(local_dirs: str) -> str:
    """Returns a value for `spark.local.dir` with such a folder in each of the given ones."""
    return ",".join(str(_create_locked_folder(parent)) for parent in _paths(local_dirs))


def remove_abandoned_scratch(local_dirs: str) -> int:
    """Removes this user's folders whose process has ended, and returns how many files they held.

    It looks in the temporary folder, and in those that `local_dirs` lists with commas.
    """
    return sum(map(_remove_abandoned, {Path(tempfile.gettempdir()), *_paths(local_dirs)}))


def is_owned_by_user(path: Path) -> bool:
    """Whether this user made `path` in a folder that anybody may write to, and it is no link."""
    with suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode)
    return False


def _paths(local_dirs: str) -> list[Path]:
    return [Path(path.strip()).absolute() for path in local_dirs.split(",") if path.strip()]


def _remove_abandoned(parent: Path) -> int:
    removed = 0
    for folder in filter(is_owned_by_user, parent.glob(f"{PREFIX}*")):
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
    unnamed = Path(tempfile.mkdtemp(prefix=f".{PREFIX}", dir=parent))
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
    """A job of `spark-submit` can outlive the task that holds the lock. Release 0.2 took none."""
    option = re.compile(rf"(tmpdir=|local\.dir=(.*,)?){re.escape(str(folder))}\b")
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return any(option.search(argument) for command in commands for argument in command)
