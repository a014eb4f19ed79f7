"""The gate and publish stages on Spark, over a work folder that is written by hand."""

import datetime as dt

import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql.pandas.types import from_arrow_schema

from evenhand.dataset.folds import Fold
from evenhand.dataset.splits import Selection
from evenhand.dataset.training import Training
from evenhand.errors import GateError, InputError
from evenhand.pipeline import attempts
from evenhand.pipeline.night import run_night
from evenhand.pipeline.results import RerankResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import ITEMS
from evenhand.publish.gate import FAULTS
from evenhand.publish.reading import look_up_user
from tests.support.datasets import catalogue_of
from tests.support.publishing import day, ingest_result, shop, store

NOON = int(dt.datetime(2024, 3, 1, 12, tzinfo=dt.UTC).timestamp()) * 10**6
# Item "old" was dropped before training, so the timelines' numbers are one ahead of the fold's.
LOG_ITEMS = ["old", "A", "B", "C", "=D", "POST"]
USERS = ["7", "007", "all"]
TIMELINES = [[0, 1], [2], [1, 2, 3, 4]]
LISTS = [
    (0, [3, 1], [0.9, -0.5], [0, 0], [1, 2]),
    (1, [0, 2], [0.5, 0.25], [0, 1], [0]),
    (2, [], [], [], []),
]


def write(folder, rows, **types):
    columns = [list(column) for column in zip(*rows, strict=True)]
    (folder / "part-0.parquet").write_table(pa.table(columns, schema=pa.schema(types)))
    (folder / "_schema.json").write_json(from_arrow_schema(pa.schema(types)).jsonValue())


def ready(lists):
    pipeline = shop(k=2, rules={"block": ["POST"]}, items={"path": "/items.csv"})
    run = Run(pipeline, "example", day(1))
    whole, many = pa.int32(), pa.list_(pa.int32())
    scores, codes = pa.list_(pa.float32()), pa.list_(pa.int8())
    write(
        run.final_fold.lists, lists, user=whole, items=many, scores=scores, sources=codes, base=many
    )
    write(run.users_path, enumerate(USERS), user=whole, id=pa.string())
    events = [(user, items, [NOON + i for i in items]) for user, items in enumerate(TIMELINES)]
    write(run.timelines_path, events, user=whole, items=many, times=pa.list_(pa.int64()))
    run.items_path.write_table(pa.table({"id": LOG_ITEMS, "has_users": [True] * len(LOG_ITEMS)}))
    titles = {"id": ["old", "A", "=D"], "title": ["Old lamp", "Anvil", "[red]Drum\x1b[2J"]}
    (run.work / ITEMS).write_table(pa.table(titles))
    histories = [[0, 4], [1, 4], [0, 1, 2, 3, 4]]
    allowed = [item != "POST" for item in LOG_ITEMS[1:]]
    catalogue = catalogue_of(histories, id=LOG_ITEMS[1:], allowed=allowed)
    run.final_fold.write(Fold(None, Selection(), Training(None, catalogue, 3), None))
    run.save_result(1, "rerank", RerankResult(labels=[], chain=()))
    run.save_result(0, "ingest", ingest_result(day(1)))
    return run


def test_numbers_become_ids_in_a_version_that_outlives_the_work(spark, client):
    run = ready(LISTS)
    result = run_night(spark, run, ["gate", "publish"])
    assert (result.counts["recommendations"], result.counts["users_served"]) == (4, 2)
    assert (result.counts["items_on_offer"], result.details["state"]) == (3, "live")
    assert not run.work.exists()
    assert pd.read_parquet(result.details["lists"]).round(3).to_numpy().tolist() == [
        ["007", "A", 1, 0.5, "model"],
        ["007", "C", 2, 0.25, "popular"],
        ["7", "=D", 1, pytest.approx(0.9), "model"],
        ["7", "B", 2, -0.5, "model"],
    ]
    files = store().live().files
    assert files.visitors.read_table()["item"].to_pylist() == ["A", "B"]
    view = look_up_user(files, "7")
    assert [event["title"] for event in view.recent] == ["Anvil", "Old lamp"]
    assert [row["item"] for row in view.base] == ["B", "C"]
    assert look_up_user(files, "all").published == []


def test_faulty_lists_are_refused_and_kept(spark, client):
    seen_and_blocked = (0, [0, 4], [1, 1], [0, 0], [])
    infinite, twice = (1, [0, 9], [float("inf"), 1], [0, 0], []), (2, [4], [1], [0], [])
    with pytest.raises(GateError, match="nothing was live"):
        run_night(spark, ready([seen_and_blocked, infinite, twice, twice]), ["gate", "publish"])
    (refused,) = store().versions(day(1))
    counts = {"unknown": 1, "blocked": 3, "doubled": 2, "non_finite": 1, "seen": 1}
    assert refused.manifest.gate.reasons == [f"{FAULTS[x]}: {n}." for x, n in counts.items()]


def test_a_run_that_will_not_be_resumed_leaves_only_its_artifacts():
    run = ready(LISTS)
    (run.artifacts / "quality.html").write_bytes(b"")
    attempts.discard_work(run)
    assert run.work.children() == [run.artifacts]


def test_a_missing_delivery_address_stops_the_run_before_training(monkeypatch):
    monkeypatch.delenv("EVENHAND_POSTGRES_URL", raising=False)
    run = Run(shop(delivery={"table": "lists"}), "example", day(1))
    run.save_result(0, "ingest", ingest_result(day(1)))
    with pytest.raises(InputError, match="EVENHAND_POSTGRES_URL"):
        run_night(None, run, ["validate"])
