"""The table of commands, and how failures become exit statuses."""

import gc
import logging
import os
import sys
from contextlib import suppress

import typer

from evenhand.cli import archive, external_lists, forget, init, lists, run, up, versions
from evenhand.cli.common import explain_unexpected, stderr
from evenhand.errors import EvenhandError
from evenhand.publish.safe_text import redact

HELP = """Nightly recommendations that give the long tail a fair share.

Try `evenhand demo`, or give your own log to `evenhand init` and then `evenhand run` the pipeline
file that it writes. All state is kept in the home: the folder that EVENHAND_HOME names, or else
`./.evenhand`.

The exit status is 0 on success, 2 for a mistake in the settings or the input, 3 if the gate stopped
the run, and 1 for anything else.
"""
# In the order of `--help`.
COMMANDS = (
    run.demo,
    init.init,
    run.run_command,
    lists.show,
    lists.export,
    versions.versions,
    versions.rollback,
    versions.deliver,
    forget.forget,
    archive.drop,
    archive.restore,
    run.compare,
    external_lists.audit,
    external_lists.rerank,
    up.up,
)


def _repoint_moved_home(_result: object) -> None:
    """Runs after every command, so that MLflow's clients can load the models of a moved home."""
    from evenhand.home import local_home
    from evenhand.publish.mlflow.backend import repoint_moved_home

    # A home may be read-only. Commands that need MLflow try again, and say what is wrong.
    with suppress(EvenhandError, OSError):
        repoint_moved_home(local_home())


app = typer.Typer(
    help=HELP,
    rich_markup_mode="markdown",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    result_callback=_repoint_moved_home,
)
for command in COMMANDS:
    app.command(command.__name__.removesuffix("_command"))(command)


def main() -> None:
    """Runs the command line, and turns any failure into one message and an exit status."""
    _switch_to_utf8()
    # A command imports millions of objects that all stay, so collecting often finds nothing.
    gc.set_threshold(50_000)
    # Py4J logs stack traces when it is interrupted or the JVM dies, some to the root logger.
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(lambda record: "py4j" not in record.pathname)
    try:
        app()
    except Exception as error:
        failure = explain_unexpected(error, "The command")
        stderr.print(redact(str(failure)), style="red")
        raise SystemExit(failure.exit_status) from None
    finally:
        # Else Python would search all objects for garbage, several times, as it exits.
        gc.freeze()


def _switch_to_utf8() -> None:
    """Makes Python and the JVM encode file names in UTF-8, whatever the locale, as Arrow does."""
    os.environ["LC_ALL"] = "C.UTF-8"
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
