"""The table of commands, and how failures become exit statuses."""

import gc
import logging
import os
import sys
from contextlib import suppress

import typer

from evenhand.cli import archive, compare, forget, init, lists, own_lists, run, up, versions
from evenhand.cli import lists as export
from evenhand.cli import own_lists as audit
from evenhand.cli import run as demo
from evenhand.cli import versions as deliver
from evenhand.cli.common import errors, explain_unexpected
from evenhand.errors import EvenhandError
from evenhand.publish.safe_text import redact

COMMANDS = (
    demo.demo,
    init.init,
    run.run,
    lists.show,
    export.export,
    versions.versions,
    versions.rollback,
    deliver.deliver,
    forget.forget,
    archive.drop,
    archive.restore,
    compare.compare,
    audit.audit,
    own_lists.rerank,
    up.up,
)


def _follow_a_moved_home(_result: object) -> None:
    """Ends every command, so that MLflow's own clients can then load a moved home's models."""
    from evenhand.home import local_home
    from evenhand.publish.mlflow.backend import repoint_moved_home

    # A home may be read-only. Commands that need MLflow try again, and say what is wrong.
    with suppress(EvenhandError, OSError):
        repoint_moved_home(local_home())


app = typer.Typer(
    help="Nightly recommendations that give the long tail a fair share.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    result_callback=_follow_a_moved_home,
)
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    _leave_the_locale()
    # A command imports millions of objects that all stay, so collecting often finds nothing.
    gc.set_threshold(50_000)
    # Py4J logs stack traces when it is interrupted or the JVM dies, some to the root logger.
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(lambda record: "py4j" not in record.pathname)
    try:
        app()
    except Exception as error:
        failure = (
            error if isinstance(error, EvenhandError) else explain_unexpected(error, "The command")
        )
        errors.print(redact(str(failure)), style="red")
        raise SystemExit(failure.exit_status) from None
    finally:
        # Else Python would search all objects for garbage, several times, as it exits.
        gc.freeze()


def _leave_the_locale() -> None:
    """Switches to UTF-8, as Arrow's file names are. Python's and the JVM's follow the locale."""
    os.environ["LC_ALL"] = "C.UTF-8"
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
