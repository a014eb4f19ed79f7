"""`RowSource`, which supplies the rows of a log, the items or the users, and the built-in ones."""

import pickle
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.errors import EvenhandError, InputError, cause_in
from evenhand.ingest.readers.files import File
from evenhand.ingest.settings import SOURCES, Origin
from evenhand.ingest.sources import jdbc
from evenhand.spark.blocks import Block, Columns, arrow_schema, map_partitions
from evenhand.spark.parquet import quoted
from evenhand.spark.tasks import unwrap_task_errors
from evenhand.storage import Location

# Types that have no plain form in Arrow. A column of one is read as text.
_TYPES_READ_AS_TEXT = r"\b(variant|interval|void|udt|vector|geometry|geography)\b(?!:)|\btime\("
# What is cut from the cause of an error.
_NOISE = r"^\w+Exception: |^ERROR: |; line \d.*| Verify the.*"
# Where a database or Spark quotes the cell that it could not read.
_CELL = r"""(?i)(?<=: )["'].*|(?<=value )["'].*["']|(?<=bad value for type).*|(?<=range: ).*"""
# Errors that another try will not mend.
_MISSING = r"NOT_FOUND|NOT_EXIST|MISSING_DELTA_TABLE|NoSuch(Table|Namespace)|not (exist|be found)"
_REFUSED = r"(?i)permission denied|access ?denied|authentication failed|forbidden|not a \w+ table"


@dataclass(frozen=True)
class Snapshot:
    """A table at one commit: Delta's version or Iceberg's snapshot, which is its `id`.

    Without an `id`, each read may find other rows.
    """

    origin: Origin
    frame: DataFrame
    id: str | None
    # The text behind the columns that `jdbc.read_postgres` has cast.
    texts: dict[str, Column] = field(default_factory=dict)

    @staticmethod
    def of(origin: Origin, frame: DataFrame, id_: str | None = None) -> "Snapshot":
        """Wraps a DataFrame, with those columns as text that Arrow could not carry."""
        names = (name for name, type_ in frame.dtypes if re.search(_TYPES_READ_AS_TEXT, type_))
        as_text = {name: F.col(quoted(name)).cast("string") for name in names}
        return Snapshot(origin, frame.withColumns(as_text) if as_text else frame, id_)

    def header(self) -> File:
        """Returns the table's columns, as a file without rows."""
        return File.from_rows(self.origin.address, arrow_schema(self.frame.schema).empty_table())

    def columns_behind(self, names: Collection[str]) -> list[Column]:
        """Returns the table's columns that hold these, which may be fields such as `items.id`."""
        return [
            F.col(quoted(column))
            for column in self.frame.columns
            if any(f"{name}.".startswith(f"{column}.") for name in names)
        ]

    def first_rows(self, limit: int) -> File:
        """Brings up to `limit` rows to the driver, as a file."""

        def pack(blocks: Iterator[Block]) -> Iterator[Columns]:
            return ({"batch": pa.array([pickle.dumps(block.batch)])} for block in blocks)

        with explained_errors(self.origin):
            packed = map_partitions(self.frame.limit(limit), pack, "batch binary").collect()
        batches = [pickle.loads(row[0]) for row in packed]
        if not batches:
            return self.header()
        return File.from_rows(self.origin.address, pa.Table.from_batches(batches))


@dataclass(frozen=True)
class RowSource(ABC):
    """Supplies rows as they are. To add one, implement `rows` and name the class in `SOURCES`.

    All else is done for it, by `TableSource`: the columns are recognised, erased users and
    `source.filter` are applied, the rows are validated, and the events are frozen for the run.
    It can serve as `items` and `users` too. Here is one for `source: {format: orc, path: ...}`:

        class OrcFiles(RowSource):
            def rows(self, spark):
                return spark.read.orc(Location.of(self.origin.address).spark_uri)

    Its rows are not archived: what it no longer gives is gone from the next run. For files whose
    events should outlast them, add a `Reader` instead. A source has no settings of its own, so any
    option is a new field of `Origin`. Its jars go in `spark.jars`, or in `origins.libraries_of` and
    `spark/installation.py` to be fetched. `init` finds it only if `origins.origin_settings` does.

    Attributes:
        origin: The pipeline file's `source`, `items` or `users`, with its `path` or `table`.
    """

    origin: Origin

    @abstractmethod
    def rows(self, spark: SparkSession) -> DataFrame:
        """Returns all rows as they are now, with any columns."""

    def snapshot(self, spark: SparkSession, id_: str | None) -> Snapshot:
        """Returns the snapshot of that id, or else the newest.

        Override it if the source keeps versions of its rows.
        """
        return Snapshot.of(self.origin, self.rows(spark))


class SparkTable(RowSource):
    """A table of Delta or Iceberg at a path, or any table or view in a Spark catalog."""

    def rows(self, spark: SparkSession, id_: str | None = None) -> DataFrame:
        origin = self.origin
        if origin.table:
            # Spark 3.5 ignores the option versionAsOf on a table that is read by its name.
            version = f"VERSION AS OF {int(id_)}" if id_ else ""
            return spark.sql(f"SELECT * FROM {quoted(*origin.table.split('.'))} {version}")
        reader = spark.read.options(**{"versionAsOf": id_} if id_ else {})
        return reader.format(str(origin.format)).load(Location.of(origin.address).spark_uri)

    def snapshot(self, spark: SparkSession, id_: str | None) -> Snapshot:
        id_ = id_ or self._newest_id(spark)
        return Snapshot.of(self.origin, self.rows(spark, id_), id_)

    def _newest_id(self, spark: SparkSession) -> str | None:
        """Returns the id of the newest snapshot. A view or a plain table has none."""
        table, uri = self.origin.table, Location.of(self.origin.address).spark_uri
        name = quoted(*table.split(".")) if table else quoted("delta", uri)
        match _provider(spark, name) if table else self.origin.format:
            case "delta":
                # A path that holds no table fails more clearly here.
                self.rows(spark)
                ids = spark.sql(f"DESCRIBE HISTORY {name} LIMIT 1").select("version")
            case "iceberg":
                by_path = spark.read.format("iceberg")
                refs = spark.table(f"{name}.refs") if table else by_path.load(f"{uri}#refs")
                ids = refs.where("name = 'main'").select("snapshot_id")
            case _:
                return None
        return next((str(row[0]) for row in ids.collect()), None)


class DatabaseTable(RowSource):
    """A table or view that is read over JDBC."""

    def rows(self, spark: SparkSession) -> DataFrame:
        return spark.read.format("jdbc").options(**jdbc.options(self.origin)).load()

    def snapshot(self, spark: SparkSession, id_: str | None) -> Snapshot:
        options = jdbc.options(self.origin)
        if not options["url"].startswith(f"jdbc:{jdbc.POSTGRESQL}:"):
            return super().snapshot(spark, id_)
        frame, texts = jdbc.read_postgres(spark, options)
        return Snapshot(self.origin, frame, None, texts)


def open_snapshot(spark: SparkSession, origin: Origin, id_: str | None = None) -> Snapshot:
    """Opens the snapshot of that id, or else the newest, with the `RowSource` of its format."""
    row_source = pkgutil.resolve_name(SOURCES[origin.format]) if origin.format else SparkTable
    with explained_errors(origin):
        snapshot: Snapshot = row_source(origin).snapshot(spark, id_)
    return snapshot


@contextmanager
def explained_errors(origin: Origin) -> Iterator[None]:
    """Turns Spark's failure to read the table into one sentence, without cells or secrets."""
    try:
        with unwrap_task_errors():
            yield
    except (PySparkException, Py4JJavaError) as error:
        text = str(error)
        causes = re.findall(r"(?m)\bPSQLException: (.+)", text) or [cause_in(text)]
        cause = re.sub(_CELL, "…", re.sub(_NOISE, "", causes[-1])).rstrip(".; ")
        cause = jdbc.without_secrets(cause, origin) if origin.is_jdbc else cause
        advice = _advice(origin, text)
        is_lasting = advice or re.search(_MISSING, text) or re.search(_REFUSED, cause)
        error_class = InputError if is_lasting else EvenhandError
        raise error_class(f"Cannot read {origin.address}: {cause}.{advice}") from None


def _provider(spark: SparkSession, name: str) -> str:
    details = spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()
    return next((row[1].lower() for row in reversed(details) if row[0] == "Provider"), "")


def _advice(origin: Origin, error: str) -> str:
    if re.search(r"ClassNotFound|DATA_SOURCE_NOT_FOUND|Cannot find catalog plugin", error):
        return " Spark lacks a jar: set `format`, or add the jar to spark.jars."
    if origin.table and "REQUIRES_SINGLE_PART_NAMESPACE" in error:
        catalog = origin.table.partition(".")[0]
        return f" Define spark.sql.catalog.{catalog} in spark.conf or spark-defaults.conf."
    if origin.path and origin.format == "iceberg" and re.search(_MISSING, error):
        return " If a catalog manages the table, give its name there as `table`."
    return ""
