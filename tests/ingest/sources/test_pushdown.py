"""What a table is told to skip is only ever what a file's reader would drop."""

import datetime as dt
import itertools
from types import SimpleNamespace

import pytest

from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.schema import infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.ingest.sources import jdbc
from evenhand.ingest.sources.row_sources import Snapshot
from evenhand.ingest.sources.table import TableReader
from tests.support.warehouse import at

NOW = at(20)
COLUMNS = {"user": "user", "item": "item", "time": "time"}


def reader_of(frame, zone="UTC", **settings):
    source = SourceSettings(table="events", columns=COLUMNS, **settings)
    snapshot = Snapshot(source, frame, "1")
    return TableReader(
        snapshot, infer_schema(source, zone, [snapshot.first_rows(100)]), ErasedUsers({}), NOW
    )


def users(frame):
    return {row["user"] for row in frame.select("user").collect()}


@pytest.fixture(scope="module")
def odd_values(spark):
    values = itertools.product(["buy", "", None, "it's", "10"], [0.5, -1.0, float("nan"), None])
    rows = [(str(n), "i", at(1), kind, price, (n % 3,)) for n, (kind, price) in enumerate(values)]
    schema = (
        "user string, item string, time timestamp, kind string, price double, shop struct<id: int>"
    )
    return spark.createDataFrame(rows, schema).coalesce(1).localCheckpoint()


@pytest.mark.parametrize(
    ("condition", "is_pushed"),
    [
        ("Kind in ('buy', 'it\\'s') and lower(item) = 'i'", True),
        ("not (kind = 'buy' or price <= -1)", True),
        ("kind not in ('buy') and kind is not null", True),
        ("price between 0 and 1 or shop.id = 2", True),
        ("not (price > 0 and kind <> 'buy')", True),
        ("kind is null or price is null", False),
        ("not (price > 0 and length(kind) > 2)", False),
        ("kind > 9", False),
    ],
)
def test_a_pushed_filter_keeps_all_that_passes(odd_values, condition, is_pushed):
    reader = reader_of(odd_values, filter=condition)
    pushed, passing = reader.pushdown.filter(), users(reader.parsed().where("not filtered"))
    assert passing
    assert (pushed is not None) == is_pushed
    if is_pushed:
        assert passing <= users(odd_values.where(pushed)) < users(odd_values)


@pytest.mark.parametrize(
    "time",
    [
        "time",
        "cast(from_utc_timestamp(time, 'Asia/Tokyo') as timestamp_ntz)",
        "to_date(from_utc_timestamp(time, 'Asia/Tokyo'))",
        "unix_millis(time)",
    ],
)
def test_the_days_after_the_date_are_skipped_but_not_a_missing_or_future_time(spark, time):
    rows = {"last": at(5, 14), "next": at(5, 15), "future": at(25), "missing": None}
    frame = spark.createDataFrame(list(rows.items()), "user string, time timestamp").coalesce(1)
    frame = frame.selectExpr("user", "'i' as item", f"{time} as time")
    kept = frame.where(reader_of(frame, "Asia/Tokyo").pushdown.until(dt.date(2024, 1, 5), NOW))
    assert users(kept) == {"last", "future", "missing"}


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("postgres://me:p%26w@db/shop", "jdbc:postgresql://db/shop"),
        ("postgresql+psycopg://me:p%26w@db/shop?sslpassword=a;b", "jdbc:postgresql://db/shop"),
        ("jdbc:postgresql:shop?user=me&password=p%26w", "jdbc:postgresql:shop"),
        ("jdbc:postgresql://db;user=me;password=p&w;a=b", "jdbc:postgresql://db;a=b"),
        (
            "jdbc:postgresql://db/shop?user=me&password=p%26w&ssl=true",
            "jdbc:postgresql://db/shop?ssl=true",
        ),
        (
            "jdbc:postgresql://db/shop?ssl=true&user=me&password=p%26w",
            "jdbc:postgresql://db/shop?ssl=true",
        ),
    ],
)
def test_secrets_are_taken_out_of_a_jdbc_url(monkeypatch, address, url):
    monkeypatch.setenv("EVENHAND_JDBC_URL", address)
    options = jdbc.options(SourceSettings(format="jdbc", table="shop.events"))
    assert [options[key] for key in ("url", "user", "password")] == [url, "me", "p&w"]


@pytest.mark.parametrize(("settings", "option"), [("", "true"), ("?useCursorFetch=false", None)])
def test_mysql_is_read_through_a_cursor_unless_its_address_decides(monkeypatch, settings, option):
    monkeypatch.setenv("EVENHAND_JDBC_URL", f"mysql://me:p@db/shop{settings}")
    options = jdbc.options(SourceSettings(format="jdbc", table="events", driver="Any"))
    assert options.get("useCursorFetch") == option


def test_an_unset_address_is_named(monkeypatch):
    monkeypatch.delenv("WAREHOUSE", raising=False)
    with pytest.raises(InputError, match="address in the variable WAREHOUSE"):
        jdbc.options(SourceSettings(format="jdbc", table="events", url_env="WAREHOUSE"))


def connection_to(host, password):
    return SimpleNamespace(host=host, login="me", password=password)


@pytest.mark.parametrize(
    "url",
    [
        "jdbc:sqlserver://db:1433;databaseName=shop",
        "jdbc:postgresql://db/shop?ssl=true",
        "jdbc:postgresql://db/shop",
    ],
)
def test_a_connections_login_stays_out_of_its_jdbc_url(monkeypatch, url):
    monkeypatch.setenv("EVENHAND_JDBC_URL", jdbc.address_of(connection_to(url, "p&w%41")))
    options = jdbc.options(SourceSettings(format="jdbc", table="events", driver="Any"))
    assert [options.get(key) for key in ("url", "user", "password")] == [url, "me", "p&w%41"]


def test_a_password_cannot_hold_the_semicolon_that_separates_a_urls_settings():
    with pytest.raises(InputError, match="must not hold a semicolon"):
        jdbc.address_of(connection_to("jdbc:sqlserver://db;databaseName=shop", "p;w"))
