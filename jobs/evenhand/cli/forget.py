"""`evenhand forget`: erases users from all that a pipeline wrote, and keeps them out."""

from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.cli.common import ConfigArgument, SetOption, check_writable, output, print_notes
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.home import create_home, local_home, pipeline_folder

if TYPE_CHECKING:
    from evenhand.publish.erasure.forget import ErasureResult

# In a pipeline's folder. A home with none of them is most likely not the one that was meant.
WRITTEN_BY_RUNS = ("ingest", "versions", "work", "comparisons", "rejected")

UsersArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="USER...",
        help="The users' ids, as the lists have them. Put -- before an id that begins with a dash.",
    ),
]


def forget(config: ConfigArgument, users: UsersArgument, overrides: SetOption = None) -> None:
    """Erase users from all that Evenhand wrote, and keep them out of later runs.

    This cannot be undone, and is safe to repeat. Run it with the account and the variables of the
    nightly runs. The exit status is 1 if a place could not be cleaned, and 2 if nobody was erased.
    """
    pipeline, users = load_pipeline(config, overrides or ()), list(dict.fromkeys(users))
    if not all(user.strip() for user in users):
        raise InputError("One of the ids is empty, so nobody was erased.")
    from evenhand.ingest.erased import ErasedUsers
    from evenhand.publish.erasure import forget as erasure

    root = pipeline_folder(pipeline.name)
    check_writable(local_home() / pipeline.name)
    if not any((root / folder).children() for folder in WRITTEN_BY_RUNS):
        create_home()
        ErasedUsers.record(root, users)
        raise InputError(
            f"{root} holds no run of {pipeline.name}, so nobody was erased. Set EVENHAND_HOME as "
            "the nightly runs have it, and repeat this command. If the pipeline has yet to run, "
            "nothing more is needed: its runs in this home will leave those users out."
        )
    result = erasure.forget(pipeline, users)
    _print_removed(result)
    output.print(f"Later runs of {pipeline.name} leave out {_counted(len(users), 'user')}.")
    print_notes(_likely_mistakes(pipeline, users, result))
    if not result.problems and erasure.live_run_is_in_unnamed_store(pipeline):
        result.problems.append(
            "MLflow: The run of the live version is not in the home's own store, so another may "
            "hold its lists. Set MLFLOW_TRACKING_URI as the nightly runs have it."
        )
    if result.problems:
        raise EvenhandError(
            "The erasure is not complete. Repeat this command once these are mended:\n  "
            + "\n  ".join(result.problems)
        )


def _print_removed(result: "ErasureResult") -> None:
    places = {place: +removed for place, removed in result.removed.items() if +removed}
    output.print("Removed:" if places else "Found nothing to remove.")
    for place, removed in places.items():
        output.print(f"  {place}: {', '.join(_counted(n, kind) for kind, n in removed.items())}")


def _counted(count: int, kind: str) -> str:
    return f"{count:,} {kind}{'' if count == 1 else 's'}"


def _likely_mistakes(pipeline: Pipeline, users: list[str], result: "ErasureResult") -> list[str]:
    """Returns notes on the ids. They give an id's position, since this output is often kept."""
    from evenhand.ingest.erased import spellings
    from evenhand.publish.erasure.texts import settings_naming_users
    from evenhand.publish.stored_config import flatten_config

    notes = [
        f"{key} seems to name an erased user. Take the id out: each run records its settings, "
        "and `forget` does not change those."
        for key in settings_naming_users(users, flatten_config(pipeline.model_dump(mode="json")))
    ]
    found = {spellings(user)[0] for user in result.found}
    unknown = [str(n) for n, user in enumerate(users, 1) if spellings(user)[0] not in found]
    if unknown:
        who = "that user" if len(users) == 1 else f"the ids at positions {', '.join(unknown)}"
        notes.append(f"No version held {who}. If this is no repeat, check the spelling.")
    return notes
