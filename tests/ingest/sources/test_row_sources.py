"""A new source of events is one class and one line."""

from evenhand.home import pipeline_folder
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.settings import SOURCES
from evenhand.ingest.sources.row_sources import RowSource
from evenhand.pipeline.run_input import source_of
from evenhand.storage import Location
from tests.ingest.support import leniently


class OrcFiles(RowSource):
    """The example in `RowSource`'s docstring."""

    def rows(self, spark):
        return spark.read.orc(Location.of(self.origin.address).spark_uri)


def test_a_source_that_only_gives_rows_gets_erasure_filter_and_checks(spark, tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "orc", f"{__name__}:OrcFiles")
    rows = [(user, "A", "2024-01-01") for user in ("ann", "erased", "bot")] + [("bob", "A", "?")]
    frame = spark.createDataFrame(rows, "customer_id string, sku string, date string").coalesce(1)
    frame.write.orc(path := str(tmp_path / "log"))
    ErasedUsers.record(pipeline_folder("log"), ["erased"])

    settings = {"format": "orc", "filter": "user != 'bot'"}
    result = leniently(path, settings, spark=spark, date="2024-01-01")
    assert result.note.counts == {"rows": 4, "events": 1, "filtered": 2, "rejected": 1, "later": 0}
    frame.write.orc(path, mode="append")
    assert [row["user"] for row in source_of(result.run).events(spark).collect()] == ["ann"]
