"""`versions` and `rollback`: what has been published, and taking the last of it back."""

import datetime as dt
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Column, Table

from evenhand.cli.console import ConfigArgument, SetOption, output
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline

if TYPE_CHECKING:
    from evenhand.store.versions import Store, Version


def versions(
    config: ConfigArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as a JSON list.")] = False,
    overrides: SetOption = None,
) -> None:
    """List the versions, newest first, with the gate's reasons for any that it refused."""
    store = _store(load_pipeline(config, overrides or ()))
    rows = [row for date in store.dates() for row in _rows(store, date)]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    if not rows:
        output.print(f"{store.root} has no versions yet; `evenhand run` makes one.")
        return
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
        if row["state"] == "refused":
            output.print(f"\n{row['date']} ({row['version']}): {' '.join(row['reasons'])}")


def rollback(config: ConfigArgument, overrides: SetOption = None) -> None:
    """Withdraw the live lists, so that those they displaced are live again everywhere."""
    pipeline = load_pipeline(config, overrides or ())
    store = _store(pipeline)
    store.require()
    from evenhand.publishing.live import roll_back

    withdrawn, live = roll_back(pipeline), store.require()
    if live.date == withdrawn.date:
        output.print(f"Withdrew {withdrawn.name}. {live.date} is live again as {live.name}.")
    else:
        output.print(f"Withdrew {withdrawn.date}. {live.date} is live again.")


def _store(pipeline: Pipeline) -> "Store":
    from evenhand.home import pipeline_folder
    from evenhand.store.versions import Store

    return Store(pipeline_folder(pipeline))


def _rows(store: "Store", date: dt.date) -> list[dict[str, Any]]:
    versions, states = store.versions(date), store.states(date)
    return [_row(version, states[version.name]) for version in versions if version.name in states]


def _row(version: "Version", state: str) -> dict[str, Any]:
    manifest = version.manifest
    return {
        "date": str(version.date),
        "version": version.name,
        "state": state,
        "forced": manifest.force,
        "events": manifest.counts.get("events", 0),
        "users_served": manifest.counts.get("users_served", 0),
        "ndcg": manifest.metrics.get("final", {}).get(f"ndcg_at_{manifest.config['k']}"),
        "reasons": manifest.gate.reasons,
        "lists": str(version.files.lists),
        "mlflow_run": manifest.mlflow_run,
    }
