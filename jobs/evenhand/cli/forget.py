"""`evenhand forget`: erases users from all that a pipeline wrote, and keeps them out."""

from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.cli.console import ConfigArgument, SetOption, output, print_notes
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError

if TYPE_CHECKING:
    from evenhand.erasure.forget import Erasure

UsersArgument = Annotated[
    list[str], typer.Argument(metavar="USER...", help="Ids, as the lists spell them.")
]


def forget(config: ConfigArgument, users: UsersArgument, overrides: SetOption = None) -> None:
    """Erase users from all that Evenhand wrote, and keep them out of later runs."""
    pipeline, users = load_pipeline(config, overrides or ()), list(dict.fromkeys(users))
    if not all(user.strip() for user in users):
        raise InputError("One of the ids is empty, so nobody was erased.")
    from evenhand.cli.run import check_writable
    from evenhand.erasure import forget as stage
    from evenhand.home import local_home, pipeline_folder

    root = pipeline_folder(pipeline)
    has_run = any((root / part).exists() for part in ("ingest", "versions"))
    check_writable(local_home() / pipeline.name)
    erasure = stage.forget(pipeline, users)
    _print_removed(erasure)
    output.print(f"Later runs of {pipeline.name} leave out {_counted(len(users), 'user')}.")
    notes = _settings_that_name(pipeline, users)
    if not has_run:
        notes.append(f"{root} holds no run. If you expected one, check EVENHAND_HOME.")
    elif unmet := [user for user in users if user not in erasure.met]:
        notes.append(
            f"No version held {', '.join(map(repr, unmet))}. Unless that was erased before, check "
            "the spelling: 17850 and 17850.0 are two ids."
        )
    print_notes(notes)
    if erasure.problems:
        raise EvenhandError(
            "The erasure is not complete. Repeat this command once these are mended:\n  "
            + "\n  ".join(erasure.problems)
        )


def _print_removed(erasure: "Erasure") -> None:
    places = {place: +removed for place, removed in erasure.removed.items() if +removed}
    output.print("Removed:" if places else "Found nothing to remove.")
    for place, removed in places.items():
        output.print(f"  {place}: {', '.join(_counted(n, kind) for kind, n in removed.items())}")


def _counted(count: int, kind: str) -> str:
    return f"{count:,} {kind}{'' if count == 1 else 's'}"


def _settings_that_name(pipeline: Pipeline, users: list[str]) -> list[str]:
    """A note for each setting that names a user, since recorded settings cannot be changed."""
    from evenhand.erasure.messages import mentions

    texts = {
        "source.filter": pipeline.source.filter or "",
        "validation.checks": str([check.kwargs for check in pipeline.validation.checks]),
    }
    return [
        f"{setting} seems to name {user!r}. Take it out: each run records its settings, and "
        "`forget` does not change those."
        for setting, text in texts.items()
        for user in users
        if mentions(text, user)
    ]
