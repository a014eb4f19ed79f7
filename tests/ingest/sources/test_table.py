"""Ingest, `init`, `audit` and `forget` on tables."""

import datetime as dt
import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.pipeline.results import IngestResult
from evenhand.pipeline.run_input import source_of
from evenhand.publish.erasure.forget import forget
from tests.support.ports import free_port
from tests.support.warehouse import at, days_of

pytestmark = pytest.mark.platform

NAMED = {"columns": {"user": "user", "item": "item", "time": "time"}}


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_the_date_and_the_filter_spare_files_and_nothing_is_copied(warehouse, kind):
    for rows in (days_of(1, 20), days_of(2, kind="view"), days_of(21)):
        source = warehouse.append(kind, rows)
    if kind == "iceberg":
        source = {"format": kind, "path": str(warehouse.folder / "lake" / "shop" / "events")}
    run = warehouse.ingest(source | {"filter": "kind = 'buy'"}, "2024-01-20")
    assert run.summary().counts == {
        "rows": 160,
        "filtered": 40,
        "rejected": 0,
        "later": 40,
        "events": 80,
    }
    assert not list((warehouse.folder / "home").rglob("parts/*"))
    # A reader that opened the two other files would now fail.
    first, *others = sorted(
        warehouse.folder.glob("[dl]*/**/*.parquet"), key=lambda file: file.stat().st_mtime_ns
    )
    assert len(others) == 2
    for file in others:
        file.unlink()
    assert len(warehouse.events(run)) == 80
    first.unlink()
    with pytest.raises(Exception, match=first.name):
        source_of(run).events(warehouse.spark).count()


def test_a_delta_table_by_its_name_and_a_view_without_snapshots(warehouse):
    path = warehouse.append("delta", days_of(1))["path"]
    name = warehouse.lake
    warehouse.spark.sql(f"CREATE TABLE {name} USING delta LOCATION '{path}'")
    warehouse.spark.sql(f"CREATE TEMP VIEW {name}_view AS SELECT * FROM {name}")
    runs = [
        warehouse.ingest({"table": table})
        for table in (f"spark_catalog.default.{name}", f"{name}_view")
    ]
    warehouse.append("delta", days_of(1, rows=5))
    assert [run.summary().get(IngestResult).input.snapshot for run in runs] == ["0", None]
    assert [len(warehouse.events(run)) for run in runs] == [40, 40]


def test_a_databases_times_names_and_rights(warehouse, monkeypatch):
    query = warehouse.database.query
    query(
        'CREATE TABLE "Order; --" ("user" uuid, item numeric, "time" timestamp, email text);'
        """INSERT INTO "Order; --" SELECT md5('a')::uuid, 17850, time, 'x' FROM unnest("""
        "'{2024-01-01 23:30, 2024-01-02 00:30}'::timestamp[]) AS time;"
        "DROP ROLE IF EXISTS reader; CREATE ROLE reader LOGIN PASSWORD 'p@ss/word';"
        "GRANT USAGE ON SCHEMA public TO reader"
    )
    place = f"127.0.0.1:{warehouse.database.port}/postgres"
    monkeypatch.setenv("EVENHAND_JDBC_URL", f"postgresql://reader:p%40ss%2Fword@{place}")
    source = {"format": "jdbc", "table": "Order; --"} | NAMED
    with pytest.raises(InputError, match=r"^Cannot read Order; --: .*permission denied for table"):
        warehouse.ingest(source)
    query('GRANT SELECT ON "Order; --" TO reader')
    run = warehouse.ingest(source, "2024-01-01", timezone="Asia/Tokyo")
    instant = dt.datetime(2024, 1, 1, 14, 30, tzinfo=dt.UTC).timestamp() * 1e6
    assert warehouse.events(run) == [("0cc175b9-c0f1-b6a8-31c3-99e269772661", "17850", instant)]

    for address, error, message in [
        (f"jdbc:postgresql://{place}?user=reader&password=hunter2", InputError, "authentication"),
        (f"postgresql://reader:hunter2@127.0.0.1:{free_port()}/x", EvenhandError, "refused"),
        ("postgresql://reader:hunter2@x@127.0.0.1/x", InputError, "percent-encoded"),
    ]:
        monkeypatch.setenv("EVENHAND_JDBC_URL", address)
        with pytest.raises(EvenhandError, match=message) as raised:
            warehouse.ingest(source)
        assert type(raised.value) is error
        assert not re.search("hunter2|\n", str(raised.value))


def test_what_is_missing_is_named_in_one_line(warehouse):
    events = warehouse.append("delta", days_of(1))
    warehouse.append("iceberg", days_of(1))
    nowhere, iceberg = warehouse.folder / "nowhere", warehouse.folder / "lake" / "shop" / "events"
    for source, message in [
        ({"format": "delta", "path": str(nowhere)}, "nowhere"),
        ({"format": "iceberg", "path": str(nowhere)}, "give its name there as `table`"),
        ({"table": f"{warehouse.lake}.shop.nothing"}, "nothing"),
        ({"table": "undefined.shop.events"}, "Define spark.sql.catalog.undefined"),
        ({"format": "jdbc", "table": "nothing"}, 'relation "nothing" does not exist'),
        (events | {"columns": {"user": "buyer"}}, "has no column buyer"),
        (events | {"filter": "price > 0"}, "has no column price"),
        ({"path": events["path"]}, "deleted rows: .* format: delta"),
        ({"path": str(iceberg)}, "deleted rows: .* format: iceberg"),
        ({"path": str(iceberg / "data" / "*.parquet")}, "deleted rows: .* format: iceberg"),
    ]:
        with pytest.raises(InputError, match=message) as raised:
            warehouse.ingest(source)
        assert "\n" not in str(raised.value)


def test_a_bad_day_stops_the_run_until_it_is_accepted(warehouse):
    source = warehouse.append("jdbc", days_of(*range(1, 25))) | {"filter": "kind = 'buy'"}
    for day, rows, name, how in [
        (25, [(None, *row[1:]) for row in days_of(25)], "2024-01-25", "40 of its 40 rows"),
        (26, days_of(26, kind="purchase"), "2024-01-26", "40 of its 40 rows were filtered"),
        (27, [(*row[:2], None, "buy") for row in days_of(27)], "undated", "40 of its 40 rows"),
    ]:
        warehouse.append("jdbc", rows)
        earlier = [f"2024-01-{n}" for n in range(25, day)]
        with pytest.raises(
            InputError, match=f"The day {name} of public.events failed validation: {how}"
        ):
            warehouse.ingest(source, f"2024-01-{day}", validation={"accept": earlier})
    run = warehouse.ingest(
        source, "2024-01-27", validation={"accept": ["2024-01-2[56]", "undated"]}
    )
    assert run.summary().counts["events"] == 24 * 40


def test_a_forgotten_user_leaves_the_rejected_rows_and_stays_out(warehouse, home):
    rows = [*days_of(1), ("leaver", "i1", at(1), "buy"), ("leaver", None, at(1), "buy")]
    source = warehouse.append("delta", rows)

    def mentions():
        return [
            file for file in home.rglob("*") if file.is_file() and b"leaver" in file.read_bytes()
        ]

    first = warehouse.ingest(source)
    assert first.summary().get(IngestResult).rejected_rows == str(
        home / "shop" / "rejected" / first.id
    )
    assert mentions()
    assert not forget(first.pipeline, ["leaver"]).problems
    second = warehouse.ingest(source)
    assert "leaver" in ErasedUsers.read(second.root)
    assert not mentions()
    assert (second.summary().counts["filtered"], len(warehouse.events(second))) == (2, 40)


def test_init_and_audit_take_tables(warehouse, tmp_path):
    def command(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    schema = "buyer struct<id: long>, items array<struct<sku: string>>, ordered_at long"
    orders = [((n,), [(f"i{n % 7}",), ("i9",)], 1_704_100_000_000 + n) for n in range(40)]
    log = warehouse.append("delta", orders, "orders", schema)["path"]
    titles = [(f"i{n}", f"Title {n}") for n in range(10)]
    warehouse.append("jdbc", titles, "products", "sku string, title string")
    command("init", log, "--items", "jdbc:products", "--to", tmp_path / "shop.yaml")
    written = yaml.safe_load((tmp_path / "shop.yaml").read_text())
    assert written["items"] == {
        "format": "jdbc",
        "table": "products",
        "columns": {"item": "sku", "title": "title"},
        "only_listed": True,
    }
    assert (written["source"]["format"], written["source"]["path"]) == ("delta", "delta/orders")
    run = warehouse.ingest(written["source"] | {"path": log}, "2024-01-01", items=written["items"])
    assert len(warehouse.events(run)) == 80

    train = warehouse.append("iceberg", days_of(1))["table"]
    test = warehouse.append("delta", [(f"u{n}", f"i{(n + 1) % 7}", at(2), "") for n in range(40)])
    lists = [(f"u{n}", f"i{(n + 1 + n % 2) % 7}", 1) for n in range(40)]
    warehouse.append("jdbc", lists, "lists", "user string, item string, rank int")
    options = "--train", f"table:{train}", "--test", test["path"], "--items", "jdbc:products"
    audit = command("audit", "jdbc:lists", *options, "--json", "--report", tmp_path / "a.html")
    assert json.loads(audit)["metrics"]["jdbc:lists"]["ndcg_at_10"] == pytest.approx(0.5)


def test_an_old_log_without_a_date_has_its_own_last_days_judged(warehouse):
    rows = [*days_of(1, 3), *((None, *row[1:]) for row in days_of(2))]
    with pytest.raises(InputError, match="The day 2024-01-02 of"):
        warehouse.ingest(warehouse.append("jdbc", rows))


def test_a_database_that_ignores_case_drops_no_row_that_the_filter_keeps(warehouse):
    source = warehouse.append("jdbc", [*days_of(1, kind="View"), *days_of(20)])
    warehouse.database.query("CREATE EXTENSION citext; ALTER TABLE events ALTER kind TYPE citext")
    settings = {"filter": "kind <> 'view'", "events": {"goal": ["buy", "view"]}}
    run = warehouse.ingest(source | settings, "2024-01-20")
    assert run.summary().counts["events"] == 80
