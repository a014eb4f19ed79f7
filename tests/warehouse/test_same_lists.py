"""A whole run gives the same lists from files and from each kind of table."""

import datetime as dt

import pandas as pd
import pytest

from evenhand.config.pipeline import Pipeline
from evenhand.logs.synthetic import synthetic_log
from evenhand.runs.run import Run, new_run_id
from evenhand.storage import Location
from evenhand.store.versions import Store
from evenhand.workflows.runner import run_stages
from tests.warehouse.support import at, rows_of

pytestmark = pytest.mark.platform

DATE = dt.date(2024, 1, 12)
SETTINGS = {
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 3},
    "rerank": [],
    "split": {"method": "none"},
    "timezone": "Asia/Tokyo",
}


def test_rows_deleted_and_a_commit_in_mid_run_change_nothing(warehouse, client, home):
    log = synthetic_log(users=150, items=96, events=3_000, days=14)
    rows = [*rows_of(log), (None, "i1", at(3), "buy"), ("u1", "i1", None, "buy")]
    deleted = [(f"u{n}", "withdrawn", at(5), "buy") for n in range(100)]
    items = [(item, f"Title of {item}", int(item != "i3")) for item in sorted(set(log["item"]))]
    lists, counts = {}, {}
    for kind in ("parquet", "delta", "iceberg", "jdbc"):
        is_table = kind != "parquet"
        source = warehouse.append(kind, rows + deleted * is_table)
        if is_table:
            warehouse.delete(kind, "item = 'withdrawn'")
        described = warehouse.append(kind, items, "items", "sku string, name string, stock int")
        pipeline = Pipeline.model_validate(
            SETTINGS
            | {"name": kind, "source": source | {"filter": "kind <> 'view'"}}
            | {"items": described | {"columns": {"item": "sku", "available": "stock"}}}
        )

        def commit(stage, kind=kind):
            if stage == "validate" and kind != "parquet":
                warehouse.append(kind, deleted)
                warehouse.delete(kind, "item = 'i2'")

        counts[kind] = run_stages(
            warehouse.spark, Run(pipeline, new_run_id(), DATE), on_start=commit
        ).counts
        live = Store(Location.of(home / kind)).require()
        lists[kind] = live.files.lists.read_table().to_pandas()
        tags = client.get_run(live.manifest.mlflow_run).data.tags
        assert tags.get("input.snapshot") == live.manifest.input.get("snapshot")
        assert (
            ("input.snapshot" in tags)
            == ("input.items_snapshot" in tags)
            == (kind in ("delta", "iceberg"))
        )
        assert (home / kind / "ingest").exists() != is_table

    assert set(lists["parquet"]["item"]) & {"i2", "i3", "withdrawn"} == {"i2"}
    for kind in ("delta", "iceberg", "jdbc"):
        pd.testing.assert_frame_equal(lists[kind], lists["parquet"])
    assert counts["delta"] == counts["iceberg"] == counts["parquet"]
    assert counts["jdbc"]["rejected"] == counts["parquet"]["rejected"] == 2
    assert Store(Location.of(home / "delta")).require().manifest.input["snapshot"] == "1"
    secret = warehouse.database.password.encode()
    files = (path for path in home.rglob("*") if path.is_file())
    assert not [path for path in files if secret in path.read_bytes()]
