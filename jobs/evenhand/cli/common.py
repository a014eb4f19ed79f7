"""What the commands share: their consoles, their common options, and how they explain failures."""

import datetime as dt
import getpass
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from evenhand.errors import EvenhandError, InputError, root_cause
from evenhand.home import create_home
from evenhand.ingest.settings import Origin
from evenhand.publish.safe_text import redact
from evenhand.spark.installation import Library
from evenhand.spark.settings import SparkSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


# Markup and emoji are off, so that users' ids and titles stay text.
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# The words in which the operating system, the JVM and SQLite report a full disk.
FULL_DISK = r"No space left on device|Disk quota exceeded|database or disk is full"

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="The pipeline file.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting of the pipeline file, as in k=20. Repeat it for more. A key may "
        "be a path: `rerank.0.max_ndcg_loss=0.05`. A value that is one word, a number, a list, a "
        "mapping or wholly in quotes is read as YAML, and any other is text as typed.",
    ),
]
ReasonOption = Annotated[
    str | None,
    typer.Option(
        "--reason",
        metavar="TEXT",
        help="Why you do this, in up to 500 characters. It is kept with the version and in MLflow, "
        "so leave customers' ids out of it.",
    ),
]


def parse_date(text: str | None) -> dt.date | None:
    """Reads the value of `--date`."""
    try:
        return dt.date.fromisoformat(text) if text else None
    except ValueError:
        raise InputError(f"--date {text} is not a date such as 2011-12-09.") from None


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        stderr.print(f"Note: {note}", style="yellow")


def shell_user() -> str:
    """Returns the name of the person's account, also when they have used `sudo`."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        # A container may run under a number that has no account.
        return f"uid {os.getuid()}"


def check_writable(folder: Path) -> None:
    """Creates the home and this folder in it, and raises unless a file can be written there."""
    from evenhand.home import create_home

    try:
        create_home()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}); set EVENHAND_HOME to another folder."
        ) from None


def explain_unexpected(error: Exception, what: str, *logs: Path) -> EvenhandError:
    """Turns any error into one message. The stack trace of an unexpected one goes to a file.

    Args:
        error: What was raised. One of Evenhand's own errors is returned as it is.
        what: What failed, as the subject of a sentence, such as "The stage `train`".
        logs: Other files that may say more, which the message names.
    """
    if isinstance(error, EvenhandError):
        return error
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

    # `tempfile.gettempdir` would pass over a folder that is full.
    folders = (local_home(), Path(os.environ.get("TMPDIR", "/tmp")))
    return " ".join(
        f"{folder} has {shutil.disk_usage(folder).free >> 20:,} MB free."
        for folder in folders
        if folder.exists()
    )


def spark_for_command(
    command: str, origins: Sequence[Origin], libraries: Collection[Library] = ()
) -> "SparkSession":
    """Starts a session that can read those files or tables, for a command with no pipeline file."""
    from evenhand.ingest.sources.origins import libraries_of
    from evenhand.spark.session import start_spark

    needed = {*libraries, *(library for origin in origins for library in libraries_of(origin, {}))}
    log = create_home() / f"{command}.log"
    return start_spark(f"evenhand {command}", SparkSettings(), log, needed)
