"""`evenhand versions`, `rollback` and `deliver`: see and change which version is live."""

import json
from typing import Annotated

import typer
from rich.table import Column, Table

from evenhand.cli.common import (
    ConfigArgument,
    ReasonOption,
    SetOption,
    output,
    print_notes,
    shell_user,
)
from evenhand.config.load import load_pipeline
from evenhand.home import evenhand_home, pipeline_folder


def versions(
    config: ConfigArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as a JSON list.")] = False,
    overrides: SetOption = None,
) -> None:
    """Say what is live, and list the versions with the gate's and the operators' reasons.

    A version's state is one of these:

    - `live`: readers get its lists.
    - `published`: it holds the lists of a date before the live one.
    - `replaced`: a later run of its date took its place.
    - `refused`: it failed the gate.
    - `trial`: its run was not meant to publish.
    - `withdrawn`: it was rolled back.
    """
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.publish.versions import (
        VersionStore,
        unfinished_sync_warning,
        version_rows,
        what_is_live,
    )

    store = VersionStore(pipeline_folder(pipeline.name))
    rows = list(version_rows(store))
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    if not rows:
        output.print(f"{store.root} has no versions yet; `evenhand run` makes one.")
        return
    output.print("\n".join(what_is_live(store)), end="\n\n")
    figures = (Column(name, justify="right") for name in ("Events", "Users", "nDCG"))
    table = Table("Date", Column("Version", no_wrap=True), "State", *figures, box=None)
    for row in rows:
        table.add_row(
            row["date"],
            row["version"],
            row["state"] + ("*" if row["forced"] else ""),
            *(f"{row[name]:,}" for name in ("events", "users_served")),
            "" if row["ndcg"] is None else f"{row['ndcg']:.4f}",
            style="bold" if row["state"] == "live" else None,
        )
    output.print(table)
    if any(row["forced"] for row in rows):
        output.print("\n* run with --force")
    for row in rows:
        lines = [action["sentence"] for action in row["actions"]]
        if row["state"] == "refused":
            lines.append(f"The gate refused {row['date']}. {' '.join(row['reasons'])}")
        if lines:
            output.print("\n  ".join([f"\n{row['version']}:", *lines]))
    print_notes(filter(None, [unfinished_sync_warning(store)]))


def rollback(
    config: ConfigArgument, reason: ReasonOption = None, overrides: SetOption = None
) -> None:
    """Withdraw the live lists, so that those they displaced are live again everywhere.

    It returns to the live date's last version that had other settings or other lists. If there is
    none, it withdraws the whole date and returns to the one before, and only `run --force` revives
    that date. It needs no training. If MLflow or the delivery target is down, `evenhand deliver`
    finishes the rollback later.
    """
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.airflow.pipeline_files import has_run_in_airflow
    from evenhand.publish.rollback import roll_back, rollback_warnings
    from evenhand.publish.versions import VersionStore, clean_reason

    withdrawn = roll_back(pipeline, shell_user(), clean_reason(reason))
    live = VersionStore(pipeline_folder(pipeline.name)).require_published()
    if live.date == withdrawn.date:
        output.print(f"Withdrew {withdrawn.name}. {live.date} is live again as {live.name}.")
    else:
        output.print(f"Withdrew {withdrawn.date}. {live.date} is live again.")
    notes = rollback_warnings(pipeline)
    if has_run_in_airflow(config, str(evenhand_home())):
        notes.append(
            "A shell cannot update Airflow's asset. To tell the DAGs that follow it, trigger "
            f"evenhand_{pipeline.name}.deliver."
        )
    print_notes(notes)


def deliver(
    config: ConfigArgument,
    reason: ReasonOption = None,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over",
            help="Take MLflow's alias `champion` and the delivery target from the home that owns "
            "them. That home's runs are refused from then on.",
        ),
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Bring the delivery target and MLflow in line with the live lists, with no training.

    Use it after an outage, or when the target has lost its lists. It makes no version, and leaves a
    target that is whole as it is. If the target is down, it still updates MLflow, and then fails.
    """
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.publish.sync import deliver_again
    from evenhand.publish.versions import clean_reason

    delivery = deliver_again(pipeline, shell_user(), clean_reason(reason), take_over)
    output.print(delivery.sentence)
