"""Turns a failure that nobody foresaw into one sentence, and keeps its trace in a file."""

import os
import re
import shutil
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from evenhand.errors import EvenhandError, root_cause
from evenhand.publish.safe_text import redact

# As the system, the JVM and SQLite say it.
FULL_DISK = r"No space left on device|Disk quota exceeded|database or disk is full"


def explain_unexpected(error: Exception, what: str, *logs: Path) -> EvenhandError:
    """The error to show. `what` is the thing that failed, and `logs` may say more."""
    if re.search(FULL_DISK, str(error)):
        return EvenhandError(
            f"{what} failed because a disk is full. {_free_space()} Make room, or set "
            "EVENHAND_HOME or TMPDIR to another disk, and run this again."
        )
    cause = redact(root_cause(error))[:300].rstrip(". ")
    with suppress(OSError):
        # Not in the home, which may be what failed.
        descriptor, path = tempfile.mkstemp(".log", "evenhand-")
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(redact("".join(traceback.format_exception(error))))
        logs = (Path(path), *logs)
    where = f"; the details are in {' and '.join(map(str, logs))}" if logs else ""
    return EvenhandError(f"{what} failed ({cause}){where}.")


def _free_space() -> str:
    """Says how much room there is in the two folders that a command writes to."""
    from evenhand.home import local_home

    # `tempfile.gettempdir` passes over a folder that is full.
    folders = (local_home(), Path(os.environ.get("TMPDIR", "/tmp")))
    return " ".join(
        f"{folder} has {shutil.disk_usage(folder).free >> 20:,} MB free."
        for folder in folders
        if folder.exists()
    )
