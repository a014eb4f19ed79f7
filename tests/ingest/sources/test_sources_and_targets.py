"""Every source and every target, with a date and in zones that are not UTC.

`test_both_sparks.py` runs this file again on Spark 3.5.
"""

import datetime as dt
import json

import pandas as pd
import pytest
from deltalake import DeltaTable

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.synthetic import synthetic_log
from evenhand.errors import EvenhandError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.schema import infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.ingest.sources.row_sources import open_snapshot
from evenhand.ingest.sources.table import TableReader
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run, new_run_id
from evenhand.publish.targets.delivery import holds_live_lists
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location
from tests.support.warehouse import at, days_of, rows_of

pytestmark = [pytest.mark.platform, pytest.mark.usefixtures("jvm_in_new_york")]

DATE = dt.date(2024, 1, 12)
SETTINGS = {
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 3},
    "rerank": [],
    "split": {"method": "none"},
    "timezone": "Asia/Tokyo",
}
NAMED = {"columns": {"user": "user_id", "item": "item_id", "time": "at"}}


def delivered(target, warehouse, site):
    """Each user's items, as a reader of the target finds them."""
    if target.type == "redis":
        lists = site.hgetall(f"{target.prefix}:lists")
        return {user: json.loads(value)["items"] for user, value in lists.items() if user}
    if target.type == "postgres":
        query = f"SELECT user_id, array_agg(item_id ORDER BY rank) FROM {target.table} GROUP BY 1"
        return dict(warehouse.database.query(query))
    return by_user(DeltaTable(target.path).to_pandas())


def by_user(lists):
    return lists.sort_values("rank").groupby("user")["item"].agg(list).to_dict()


def test_every_source_gives_every_target_the_same_lists(warehouse, site, client, home):
    log = synthetic_log(users=150, items=96, events=3_000, days=14)
    rows = [*rows_of(log), (None, "i1", at(3), "buy"), ("u1", "i1", None, "buy")]
    # The date ends at 15:00 in UTC.
    rows += [("in time", "i1", at(12, 14), "buy"), ("too late", "i1", at(12, 15), "buy")]
    deleted = [(f"u{n}", "withdrawn", at(5), "buy") for n in range(100)]
    items = [(item, f"Title of {item}", int(item != "i3")) for item in sorted(set(log["item"]))]
    cases = {
        "files": ("parquet", {"table": "lists_from_files"}),
        "delta": ("delta", {"type": "redis", "prefix": "delta"}),
        "named": ("iceberg", {"type": "delta", "path": str(warehouse.folder / "lists")}),
        "by_path": ("iceberg", {"type": "redis", "prefix": "by_path"}),
        "database": ("jdbc", {"table": "lists"}),
    }
    lists, counts = {}, {}
    for name, (kind, delivery) in cases.items():
        is_table = kind != "parquet"
        source = warehouse.append(kind, rows + deleted * is_table, name)
        if is_table:
            warehouse.delete(kind, "item = 'withdrawn'", name)
        if name == "by_path":
            source = {"format": kind, "path": str(warehouse.folder / "lake" / "shop" / name)}
        schema = "sku string, name string, stock int"
        described = warehouse.append(kind, items, f"{name}_items", schema)
        pipeline = Pipeline.model_validate(
            SETTINGS
            | {"name": name, "source": source | {"filter": "kind <> 'view'"}, "delivery": delivery}
            | {"items": described | {"columns": {"item": "sku", "available": "stock"}}}
        )

        def commit_in_mid_run(stage, kind=kind, name=name):
            if stage == "validate" and kind != "parquet":
                warehouse.append(kind, deleted, name)
                warehouse.delete(kind, "item = 'i2'", name)

        run = Run(pipeline, new_run_id(), DATE)
        counts[name] = run_night(warehouse.spark, run, on_start=commit_in_mid_run).counts
        live = VersionStore(Location.of(home / name)).require_published()
        lists[name] = live.files.lists.read_table().to_pandas()
        pd.testing.assert_frame_equal(lists[name], lists["files"], obj=name)
        assert delivered(pipeline.delivery, warehouse, site) == by_user(lists["files"])
        assert holds_live_lists(pipeline.delivery, VersionStore(run.root))
        tags = client.get_run(live.manifest.mlflow_run).data.tags
        assert tags.get("input.snapshot") == live.manifest.input.get("snapshot")
        assert (
            ("input.snapshot" in tags)
            == ("input.items_snapshot" in tags)
            == (kind in ("delta", "iceberg"))
        )
        assert (home / name / "ingest").exists() != is_table

    assert set(lists["files"]["item"]) & {"i2", "i3", "withdrawn"} == {"i2"}
    assert set(lists["files"]["user"]) & {"in time", "too late"} == {"in time"}
    assert counts["delta"] == counts["named"] == counts["by_path"] == counts["files"]
    assert counts["database"]["rejected"] == counts["files"]["rejected"] == 2
    assert (
        VersionStore(Location.of(home / "delta")).require_published().manifest.input["snapshot"]
        == "1"
    )
    secret = warehouse.database.password.encode()
    files = (path for path in home.rglob("*") if path.is_file())
    assert not [path for path in files if secret in path.read_bytes()]


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_table_that_is_read_by_name_stays_at_its_snapshot(warehouse, kind):
    source = warehouse.append(kind, days_of(1))
    if kind == "delta":
        warehouse.spark.sql(
            f"CREATE TABLE {warehouse.lake} USING delta LOCATION '{source['path']}'"
        )
        source = {"table": warehouse.lake}
    pinned = open_snapshot(warehouse.spark, SourceSettings(**source)).id
    warehouse.append(kind, days_of(2))
    assert open_snapshot(warehouse.spark, SourceSettings(**source), pinned).frame.count() == 40


def micros(text):
    return pd.Timestamp(text).value // 1000


@pytest.mark.parametrize(
    ("kind", "last", "first_later", "instant"),
    [
        ("timestamptz", "2024-01-01 14:30Z", "2024-01-01 15:00Z", "2024-01-01 14:30Z"),
        ("timestamp", "2024-01-01 23:30", "2024-01-02 00:00", "2024-01-01 14:30Z"),
        ("date", "2024-01-01", "2024-01-02", "2023-12-31 15:00Z"),
        ("numeric(12)", "1704119400", "1704121200", "2024-01-01 14:30Z"),
    ],
)
def test_a_databases_times_are_the_right_instants_and_it_skips_later_days(
    warehouse, kind, last, first_later, instant
):
    warehouse.database.query(
        f"CREATE DOMAIN moment AS {kind};"
        "CREATE TABLE events (user_id text, item_id text, at moment);"
        f"INSERT INTO events VALUES ('last', 'i', '{last}'), ('later', 'i', '{first_later}')"
    )
    source = {"format": "jdbc", "table": "events"} | NAMED
    run = warehouse.ingest(source, "2024-01-01", timezone="Asia/Tokyo")
    assert warehouse.events(run) == [("last", "i", micros(instant))]
    # A row that the database has left out is in no count.
    assert run.summary().counts["rows"] == 1


def test_a_database_compares_its_numbers_as_numbers(warehouse):
    warehouse.database.query(
        "CREATE TABLE events AS SELECT 'u' || n AS user_id, 'i' AS item_id, now() AS at, "
        'n::numeric AS price, n::numeric AS "net.price" FROM generate_series(8, 11) AS n'
    )
    for column, kept in [("price", {"u10", "u11"}), ("`net.price`", {"u8", "u9", "u10", "u11"})]:
        source = SourceSettings(format="jdbc", table="events", filter=f"{column} > 9.5", **NAMED)
        snapshot = open_snapshot(warehouse.spark, source)
        reader = TableReader(
            snapshot,
            infer_schema(source, "UTC", [snapshot.first_rows(100)]),
            ErasedUsers({}),
            at(20),
        )
        pushed = reader.pushdown.filter()
        frame = snapshot.frame if pushed is None else snapshot.frame.where(pushed)
        assert {row[0] for row in frame.select("user_id").collect()} == kept


def test_nan_and_infinity_stop_no_run_and_come_through_pgbouncer(warehouse, monkeypatch):
    warehouse.database.query(
        "CREATE TABLE events AS SELECT 'u' || n AS user_id, ARRAY[n % 7]::numeric[] AS item_id, "
        "CASE n WHEN 1 THEN 'infinity' ELSE timestamp '2024-01-01 12:00' END AS at, "
        "CASE n WHEN 2 THEN 'NaN' WHEN 3 THEN 1e30 ELSE 0.1 END AS margin, "
        "'1,200.50'::money AS rebate, date '-infinity' AS since, time '24:00' AS closes, "
        "'{1, NaN, NULL}'::numeric[] AS sizes, '{infinity}'::timestamptz[] AS visits "
        "FROM generate_series(1, 200) AS n;"
        "CREATE TABLE products AS SELECT n AS item_id, 'Thing ' || n AS title, "
        "'NaN'::numeric AS stars, timestamptz 'infinity' AS valid_to "
        "FROM generate_series(0, 6) AS n"
    )
    source = {"format": "jdbc", "table": "events"} | NAMED
    with warehouse.database.behind_pgbouncer() as address:
        monkeypatch.setenv("EVENHAND_JDBC_URL", address)
        run = warehouse.ingest(source, "2024-01-01", items={"format": "jdbc", "table": "products"})
    events = warehouse.events(run)
    assert (len(events), run.summary().counts["rejected"]) == (199, 1)
    assert {item for _, item, _ in events} == set("0123456")


def test_a_databases_error_is_shown_without_the_cell_that_caused_it(warehouse):
    warehouse.database.query(
        "CREATE TABLE raw AS SELECT 'ann@example.com' AS user_id, 'i' AS item_id, now() AS at;"
        "CREATE VIEW events AS SELECT user_id::int, item_id, at FROM raw"
    )
    with pytest.raises(EvenhandError, match="invalid input syntax for type integer") as raised:
        warehouse.ingest({"format": "jdbc", "table": "events"} | NAMED)
    assert "ann@" not in str(raised.value)
