import datetime as dt

import pytest

from evenhand.errors import InputError
from evenhand.ingest.sources.base import IngestRequest
from evenhand.ingest.sources.dataframe import DataFrameSource
from evenhand.spark.tasks import Workers
from tests.ingest.support import NOW


def ingest(spark, header, *rows, **settings):
    schema = ", ".join(f"{name} string" for name in header.split())
    source = DataFrameSource(spark.createDataFrame(rows, schema).coalesce(1), settings)
    return source, source.ingest(IngestRequest(Workers(spark), NOW))


def test_it_gives_events_and_guests_up_to_its_newest_day_and_writes_nothing(spark, home):
    source, stats = ingest(
        spark,
        "user item time event order_id",
        ("ann", "A", "2025-06-14 10:00", "view", None),
        ("bob", "B", "2025-06-15 10:00", "purchase", "1"),
        (None, "C", "2025-06-15 11:00", "purchase", "2"),
        (None, "D", "2025-06-15 11:00", "view", None),
        columns={"basket": "order_id"},
    )
    assert (source.frozen.date, source.frozen.events) == (dt.date(2025, 6, 15), 2)
    assert source.frozen.source.events.by_type() == {"purchase": "goal", "view": "interest"}
    assert sorted(row["user"] for row in source.events(spark).collect()) == ["ann", "bob"]
    assert [row["item"] for row in source.guests(spark).collect()] == ["C"]
    assert (stats.counted.rejected, len(stats.warnings)) == (1, 1)
    assert not home.exists()


def test_without_times_equal_rows_are_no_duplicates(spark):
    source, _ = ingest(spark, "user item", ("ann", "A"), ("ann", "A"))
    assert not source.frozen.source.has_times
    assert (source.events(spark).distinct().count(), source.guests(spark)) == (2, None)


def test_a_setting_for_files_is_refused(spark):
    with pytest.raises(InputError, match=r"source\.encoding"):
        ingest(spark, "user item", ("ann", "A"), encoding="cp1252")
