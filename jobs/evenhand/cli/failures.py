"""Turns a failure that nobody foresaw into one sentence, and keeps its trace in a file."""

import os
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from evenhand.errors import EvenhandError, root_cause
from evenhand.store.secrets import redact


def unforeseen(error: Exception, what: str, *logs: Path) -> EvenhandError:
    """The error to show. `what` is the thing that failed, and `logs` may say more."""
    cause = redact(root_cause(error))[:300].rstrip(". ")
    with suppress(OSError):
        # Not in the home, which may be what failed.
        descriptor, path = tempfile.mkstemp(".log", "evenhand-")
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(redact("".join(traceback.format_exception(error))))
        logs = (Path(path), *logs)
    where = f"; the details are in {' and '.join(map(str, logs))}" if logs else ""
    return EvenhandError(f"{what} failed ({cause}){where}.")
