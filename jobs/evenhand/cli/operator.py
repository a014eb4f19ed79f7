"""Who gives a command that changes what is live, and why."""

import getpass
import os
from typing import Annotated

import typer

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
