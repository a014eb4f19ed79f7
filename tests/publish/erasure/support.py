"""Versions with several users, made without Spark."""

import html

import mlflow
import pandas as pd
import pyarrow as pa
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.pipeline.stages.publish import publish_version
from evenhand.publish.files import PUBLISHED_SCHEMA
from tests.support.publishing import day, gated_run, ingest_result

ANN = "ann@shop.example"
# In two parts. A user's number is their place here, so user 7 is not number 7.
PARTS = (["007", "17", "7", "70"], ["7.0", ANN, "table", "u-7"])
USERS = [user for part in PARTS for user in part]
# Everybody is offered an item whose id is also a user's.
ITEMS = ["7", "table"]


def write_files(files):
    for number, users in enumerate(PARTS):
        rows = [
            {"user": user, "item": item, "rank": rank, "score": 1 / rank, "source": "model"}
            for user in users
            for rank, item in enumerate(ITEMS, 1)
        ]
        part = f"part-{number:05}.parquet"
        (files.lists / part).write_table(pa.Table.from_pylist(rows, PUBLISHED_SCHEMA))
        numbers = pa.array(map(USERS.index, users), pa.int32())
        (files.users / part).write_table(pa.table({"user": users, "number": numbers}))
    numbers = pa.array(range(len(USERS)), pa.int32())
    factors = pa.FixedSizeListArray.from_arrays(pa.array(range(2 * len(USERS)), pa.float32()), 2)
    for side in ("users", "items"):
        table = pa.table({"number": numbers, "factors": factors})
        (files.factors / f"{side}.parquet").write_table(table)
    visitors = [{"item": "top", "rank": 1, "score": 0.5, "source": "popular"}]
    files.visitors.write_table(pa.Table.from_pylist(visitors, PUBLISHED_SCHEMA.remove(0)))
    files.items.write_table(pa.table({"item": ITEMS, "number": [0, 1]}))
    (files.artifacts / "report.html").write_bytes(page(USERS).encode())


def old_warning(user):
    """As release 0.2 worded it."""
    return f"The user “{user}” holds 7% of the events (700), as a bot would."


def page(users):
    """A report as release 0.2 wrote it."""
    samples = (f'<article data-user="{html.escape(user)}">7 items</article>' for user in users)
    return f'<table><tr><td>7</td></tr></table><section id="samples">{"".join(samples)}</section>'


def ready(number, pipeline=None, **flags):
    """A run of that day of March that has reached the gate, with a warning that names Ann."""
    note = ingest_result(day(number))
    note.warnings.append(old_warning(ANN))
    return gated_run(day(number), pipeline, note, **flags)


def night(number, pipeline=None, **flags):
    run = ready(number, pipeline, **flags)
    note = publish_version(run, write_files)
    run.work.delete()
    return note


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def champion(uri):
    """The items that the live model gives each of `USERS`."""
    mlflow.set_tracking_uri(uri)
    try:
        model = mlflow.pyfunc.load_model("models:/shop@champion")
    finally:
        mlflow.set_tracking_uri(None)
    return model.predict(pd.DataFrame({"user": USERS})).groupby("user")["item"].agg(list).to_dict()


def lists_without(*erased):
    return {user: ["top"] if user in erased else ITEMS for user in USERS}
