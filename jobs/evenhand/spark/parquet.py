"""Parquet files that kernels read and write themselves, on the executors.

Tables in and out of Spark.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from evenhand.deferred import F, pa, pyspark
from evenhand.spark.blocks import Flow, arrow_schema, parse_schema
from evenhand.spark.tasks import partitions
from evenhand.storage import Location

# A block has about this many values, in rows that hold arrays or in rows that do not.
BLOCK_VALUES, LEAST_BLOCK_ROWS = 2_000_000, 100
# Reading one user's rows costs one row group.
ROW_GROUP_ROWS = 250_000


@dataclass(frozen=True)
class _Scan:
    """The first step of a flow: it gets files' numbers, and gives their rows."""

    files: Sequence[Location]
    schema: pa.Schema
    before: dt.datetime | None

    def __call__(self, numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        names = list(dict.fromkeys([*self.schema.names, *(["time"] if self.before else [])]))
        for file in (self.files[n] for batch in numbers for n in batch[0].to_pylist()):
            with pq.ParquetFile(file.path, filesystem=file.file_system, pre_buffer=False) as part:
                rows = _block_rows(part.metadata)
                for batch in part.iter_batches(rows, columns=names, use_threads=False):
                    if self.before and (kept := pc.less(batch["time"], self.before)).false_count:
                        batch = batch.filter(kept)
                    yield batch.select(self.schema.names).cast(self.schema)


def read_parts(
    spark: SparkSession,
    files: Sequence[Location],
    schema: str | StructType,
    before: dt.datetime | None = None,
) -> DataFrame:
    """The files' rows: all of them, or those whose `time` is `before` an instant."""

    struct = parse_schema(spark, schema) if isinstance(schema, str) else schema
    # Past 32 paths, Spark would start a job with a task for each, only to learn their sizes.
    spark.conf.set("spark.sql.sources.parallelPartitionDiscovery.threshold", "100000")
    frame = read_parquet(spark, *files, schema=struct)
    if before:
        frame = frame.where(F.col("time") < F.timestamp_seconds(F.lit(int(before.timestamp()))))
    numbers = spark.range(len(files), numPartitions=min(len(files), partitions(spark)))
    return Flow(numbers, (_Scan(files, arrow_schema(struct), before),)).standing_for(frame)


def read_folder(spark: SparkSession, folder: Location, schema: str | StructType) -> DataFrame:
    files = [file for file in folder.children() if file.name.endswith(".parquet")]
    if not files:
        raise FileNotFoundError(f"{folder} holds no table")
    return read_parts(spark, files, schema)


def write_parts(frame: DataFrame, folder: Location, compact: bool = False) -> None:
    """Replaces what `folder` holds with a file for each of the frame's partitions.

    A table that `is_lasting` is made small and quick to search, rather than quick to pass on.
    """

    flow, schema = Flow.of(frame), arrow_schema(frame.schema)
    if not flow.steps:
        write_parquet(frame, folder)
        return

    # Spark may run a task twice, and an attempt that it kills still writes what it has got.
    attempts = folder / "_attempts"

    def write(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = pyspark.TaskContext.get()
        assert task
        _write(batches, schema, attempts / f"{task.taskAttemptId()}.parquet", compact)
        yield pa.record_batch({"part": [task.partitionId()], "attempt": [task.taskAttemptId()]})

    with suppress(FileNotFoundError):
        folder.delete()
    struct = parse_schema(frame.sparkSession, "part long, attempt long")
    written = flow.then(write).frame(struct).collect()
    folder.move_in({f"part-{n:05}.parquet": attempts / f"{each}.parquet" for n, each in written})
    if not written:
        _write([], schema, folder / "part-00000.parquet", compact)
    attempts.delete()
    (folder / "_SUCCESS").write_bytes(b"")


def select_columns(frame: DataFrame, *names: str) -> DataFrame:
    """Like `select`, but a kernel that follows still reads the files itself."""
    flow, selected = Flow.of(frame), frame.select(*names)
    match flow.steps:
        case (_Scan() as scan,):
            narrow = replace(scan, schema=arrow_schema(selected.schema))
            return replace(flow, steps=(narrow,)).standing_for(selected)
    return selected


def _write(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: Location, compact: bool
) -> None:
    import pyarrow.parquet as pq

    numbers = [field.name for field in schema if pa.types.is_integer(field.type)]
    options = {"use_dictionary": False, "write_statistics": numbers, "compression": "none"}
    if compact:
        # Scores hardly ever repeat.
        options = {"use_dictionary": [x.name for x in schema if not pa.types.is_floating(x.type)]}
    with file.writing() as stream, pq.ParquetWriter(stream, schema, **options) as writer:
        for batch in batches:
            writer.write_batch(batch, ROW_GROUP_ROWS)


def _block_rows(metadata: pa.FileMetaData) -> int:
    if not metadata.num_rows:
        return LEAST_BLOCK_ROWS
    group = metadata.row_group(0)
    values = sum(group.column(number).num_values for number in range(group.num_columns))
    return int(max(LEAST_BLOCK_ROWS, BLOCK_VALUES * group.num_rows // max(values, 1)))


def quoted(*parts: str) -> str:
    """A name as Spark's SQL must have it to stay a name."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


def read_parquet(
    spark: SparkSession, *locations: Location, schema: str | StructType | None = None
) -> DataFrame:
    """Reads Parquet files. Giving the schema saves the Spark job that would infer it."""
    # Hadoop reads every path as a glob.
    paths = [re.sub(r"([\\*?\[\]{}])", r"\\\1", location.spark_uri) for location in locations]
    return (spark.read.schema(schema) if schema else spark.read).parquet(*paths)


def write_parquet(frame: DataFrame, location: Location) -> None:
    frame.write.mode("overwrite").parquet(location.spark_uri)


def from_pandas(spark: SparkSession, table: pd.DataFrame, schema: str) -> DataFrame:
    """Hands a table to Spark through Arrow, so that no use of it starts Python tasks."""
    option = "spark.sql.execution.arrow.pyspark.enabled"
    before = str(spark.conf.get(option))
    spark.conf.set(option, "true")
    try:
        return spark.createDataFrame(table, schema)
    finally:
        spark.conf.set(option, before)
