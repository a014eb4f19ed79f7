"""What commands share: their consoles and their common arguments.

Who gives a command that changes what is live, and why.

Shows which stage is running: a live bar on a terminal, a line a stage anywhere else.

Turns a failure that nobody foresaw into one sentence, and keeps its trace in a file.
"""

import datetime as dt
import getpass
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

from evenhand.errors import EvenhandError, InputError, root_cause
from evenhand.publish.safe_text import redact

# Markup and emoji are off, so that users' ids and titles stay text.
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="The pipeline file.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in k=20."),
]
DateOption = Annotated[str | None, typer.Option("--date", metavar="YYYY-MM-DD", help="The day.")]


def parse_date(text: str | None) -> dt.date | None:
    try:
        return dt.date.fromisoformat(text) if text else None
    except ValueError:
        raise InputError(f"--date {text} is not a date such as 2011-12-09.") from None


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        errors.print(f"Note: {note}", style="yellow")


ReasonOption = Annotated[
    str | None,
    typer.Option(
        "--reason", metavar="TEXT", help="Why. It is kept with the version and in MLflow."
    ),
]


def shell_user() -> str:
    """Returns the name of the person's account, also when they have used `sudo`."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        # A container may run under a number that has no account.
        return f"uid {os.getuid()}"


@contextmanager
def stage_progress(stages: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """Yields the function to call as each stage starts."""
    columns = (SpinnerColumn(), "{task.description:<12}", BarColumn(), TimeElapsedColumn())
    live = errors.is_terminal
    with Progress(*columns, console=errors, transient=True, disable=not live) as progress:
        task = progress.add_task("", total=len(stages))

        def advance(stage: str) -> None:
            progress.update(task, description=stage, completed=stages.index(stage))
            if not live:
                errors.print(f"[{stages.index(stage) + 1}/{len(stages)}] {stage}")

        yield advance


def show_progress(text: str) -> None:
    """Says how far a long stage has got. On a terminal, the line appears above the bar."""
    errors.print(f"  {text}", style="dim")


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


def check_writable(folder: Path) -> None:
    from evenhand.home import create_home

    try:
        create_home()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}); set EVENHAND_HOME to another folder."
        ) from None
