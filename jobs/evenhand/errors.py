"""Failures that users can act on, and helpers for wording them.

Each is shown as one message, with no stack trace. Messages end up in logs, reports and MLflow, so
none quotes a user's id or a row of the log.
"""

import os
import re

# A line such as `java.lang.OutOfMemoryError: Java heap space`, from the JVM or a Python worker.
_CAUSE = re.compile(r"^(?:Caused by)?(?:: )?(?:\w+\.)*(\w*(?:Error|Exception): .+)", re.MULTILINE)


class EvenhandError(Exception):
    """The machine or a service is at fault, so trying again may help."""

    exit_status = 1


class InputError(EvenhandError):
    """The config or the data is at fault. The message names the file, key or column."""

    exit_status = 2


class GateError(EvenhandError):
    """The gate refused to publish the lists."""

    exit_status = 3


def root_cause(error: BaseException) -> str:
    """Returns the one line that says what went wrong, of an unexpected error."""
    return cause_in(f"{type(error).__name__}: {error}")


def cause_in(text: str) -> str:
    """Returns the line of an error's text that says what went wrong, or else its first."""
    # Spark wraps a task's error in its own, and gives the innermost last.
    line = (_CAUSE.findall(text) or text.splitlines()[:1] or ["no reason was given"])[-1]
    return re.sub(r"\[[A-Z_.]{8,}\] | SQLSTATE: \w+", "", line)


def shortened(text: str, length: int) -> str:
    """Returns the `printable` start of a text, with an ellipsis if there is more."""
    return printable(text[:length]) + ("…" if len(text) > length else "")


def printable(text: str) -> str:
    """Returns the text with spaces in the place of line breaks and control characters."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def error_reason(error: Exception) -> str:
    """Returns the first line of an error, for use inside a sentence. An OSError's has no path."""
    reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
    return reason.partition("\n")[0].rstrip(". ")
