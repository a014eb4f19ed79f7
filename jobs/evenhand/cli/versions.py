"""`versions` and `rollback`: what has been published, and taking the last of it back.

`evenhand deliver`: the live lists into the delivery target and MLflow, with no training.
"""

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


def versions(
    config: ConfigArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as a JSON list.")] = False,
    overrides: SetOption = None,
) -> None:
    """Say what is live, and list the versions with the gate's and the operators' reasons."""
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.home import pipeline_folder
    from evenhand.publish.status import unfinished_sync_warning, version_rows, what_is_live
    from evenhand.publish.versions import VersionStore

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
    """Withdraw the live lists, so that those they displaced are live again everywhere."""
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.airflow.pipeline_files import has_run_in_airflow
    from evenhand.home import evenhand_home, pipeline_folder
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
        bool, typer.Option("--take-over", help="Take champion and the target from another home.")
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Bring the delivery target and MLflow in line with the live lists, with no training."""
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.publish.live import deliver_again
    from evenhand.publish.versions import clean_reason

    delivery = deliver_again(pipeline, shell_user(), clean_reason(reason), take_over)
    output.print(delivery.sentence)
