"""Tables into and out of Spark, mostly as Parquet files.

The JVM is far slower than PyArrow at reading and writing array columns. So with the functions that
end in `_in_python`, the task that runs a kernel also reads and writes the files. Those that end in
`_in_jvm` leave that to Spark. A `TableStore` keeps tables by name.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from evenhand.deferred import F, pa, pc, pd, pq, pyspark
from evenhand.spark.blocks import FusedSteps, arrow_schema, parse_schema
from evenhand.spark.tasks import partitions

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType

    from evenhand.storage import Location


# Files are read in blocks of about this many values, whether or not their rows hold arrays.
BLOCK_VALUES = 2_000_000
MIN_BLOCK_ROWS = 100
# Looking up one user's rows costs one row group.
ROW_GROUP_ROWS = 250_000


class TableStore(Protocol):
    """Keeps computed tables by name, such as a fold's histories and candidates."""

    def keep(self, name: str, frame: DataFrame) -> DataFrame:
        """Computes the frame now, and returns a frame that reads the stored rows."""
        ...

    def find(self, name: str) -> DataFrame | None:
        """Returns the table that is kept under this name, or None."""
        ...


@dataclass(frozen=True)
class FileTableStore:
    """Keeps tables as Parquet files, so that a later stage can read them in another process."""

    spark: SparkSession
    folder: Location

    def keep(self, name: str, frame: DataFrame) -> DataFrame:
        write_in_python(frame, self.folder / name)
        # Spark would need a job to learn the schema from the files themselves.
        self._schema_file(name).write_json(frame.schema.jsonValue())
        return read_folder_in_python(self.spark, self.folder / name, frame.schema)

    def find(self, name: str) -> DataFrame | None:
        if not self._schema_file(name).exists():
            return None
        schema = pyspark.sql.types.StructType.fromJson(self._schema_file(name).read_json())
        return read_folder_in_python(self.spark, self.folder / name, schema)

    def _schema_file(self, name: str) -> Location:
        return self.folder / name / "_schema.json"


@dataclass(frozen=True)
class MemoryTableStore:
    """Keeps tables in the executors' memory. Spark frees each once nothing refers to it."""

    frames: dict[str, DataFrame] = field(default_factory=dict)

    def keep(self, name: str, frame: DataFrame) -> DataFrame:
        self.frames[name] = frame.localCheckpoint()
        return self.frames[name]

    def find(self, name: str) -> DataFrame | None:
        return self.frames.get(name)


def read_files_in_python(
    spark: SparkSession,
    files: Sequence[Location],
    schema: str | StructType,
    before: dt.datetime | None = None,
) -> DataFrame:
    """Reads Parquet files. A kernel that follows reads them itself, in its own task.

    Args:
        spark: The session.
        files: The files, of which there must be at least one.
        schema: The columns to read.
        before: If given, only rows whose `time` is before this instant are read.
    """
    struct = parse_schema(spark, schema) if isinstance(schema, str) else schema
    frame = read_in_jvm(spark, *files, schema=struct)
    if before:
        frame = frame.where(F.col("time") < F.timestamp_seconds(F.lit(int(before.timestamp()))))
    numbers = spark.range(len(files), numPartitions=min(len(files), partitions(spark)))
    return FusedSteps(numbers, (_Scan(files, arrow_schema(struct), before),)).attach_to(frame)


def read_folder_in_python(
    spark: SparkSession, folder: Location, schema: str | StructType
) -> DataFrame:
    """Reads all the Parquet files in a folder, each in the task of the kernel that follows."""
    files = [file for file in folder.children() if file.name.endswith(".parquet")]
    if not files:
        raise FileNotFoundError(f"{folder} holds no table")
    return read_files_in_python(spark, files, schema)


def select_keeping_fusion(frame: DataFrame, *names: str) -> DataFrame:
    """Like `frame.select`, but a kernel that follows still reads the Parquet files itself."""
    fused, selected = FusedSteps.of(frame), frame.select(*names)
    match fused.steps:
        case (_Scan() as scan,):
            narrower = replace(scan, schema=arrow_schema(selected.schema))
            return replace(fused, steps=(narrower,)).attach_to(selected)
    return selected


def write_in_python(frame: DataFrame, folder: Location, compact: bool = False) -> None:
    """Writes a Parquet file for each partition. If a kernel makes the rows, its task writes them.

    Args:
        frame: The rows.
        folder: Where the files go. Whatever it held is deleted.
        compact: Whether to make the files small and quick to search, as suits a table that is
            kept. Otherwise they are quick to write and to read whole.
    """
    fused, schema = FusedSteps.of(frame), arrow_schema(frame.schema)
    if not fused.steps:
        write_in_jvm(frame, folder)
        return

    # Spark may run a task twice, and an attempt that it kills still writes what it has got. So
    # only the files of the attempts that report back are moved into place.
    attempts = folder / "_attempts"

    def write(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = pyspark.TaskContext.get()
        assert task
        _write_file(batches, schema, attempts / f"{task.taskAttemptId()}.parquet", compact)
        yield pa.record_batch({"part": [task.partitionId()], "attempt": [task.taskAttemptId()]})

    folder.delete()
    struct = parse_schema(frame.sparkSession, "part long, attempt long")
    written = fused.then(write).to_frame(struct).collect()
    folder.move_in(
        {f"part-{part:05}.parquet": attempts / f"{attempt}.parquet" for part, attempt in written}
    )
    if not written:
        _write_file([], schema, folder / "part-00000.parquet", compact)
    attempts.delete()
    (folder / "_SUCCESS").write_bytes(b"")


def read_in_jvm(
    spark: SparkSession, *locations: Location, schema: str | StructType | None = None
) -> DataFrame:
    """Reads Parquet files with Spark. Giving the schema saves the job that would infer it."""
    # Hadoop reads every path as a glob.
    paths = [re.sub(r"([\\*?\[\]{}])", r"\\\1", location.spark_uri) for location in locations]
    return (spark.read.schema(schema) if schema else spark.read).parquet(*paths)


def write_in_jvm(frame: DataFrame, location: Location) -> None:
    """Writes Parquet files with Spark, in place of whatever is at `location`."""
    frame.write.mode("overwrite").parquet(location.spark_uri)


def from_pandas(spark: SparkSession, table: pd.DataFrame, schema: str) -> DataFrame:
    """Hands a table to Spark through Arrow, so that using it starts no Python tasks."""
    option = "spark.sql.execution.arrow.pyspark.enabled"
    before = str(spark.conf.get(option))
    spark.conf.set(option, "true")
    try:
        return spark.createDataFrame(table, schema)
    finally:
        spark.conf.set(option, before)


def quoted(*parts: str) -> str:
    """Quotes the name of a column or a table for Spark SQL."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


@dataclass(frozen=True)
class _Scan:
    """The first of some `FusedSteps`: it gets files' numbers, and yields the files' rows."""

    files: Sequence[Location]
    schema: pa.Schema
    before: dt.datetime | None

    def __call__(self, numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        names = list(dict.fromkeys([*self.schema.names, *(["time"] if self.before else [])]))
        for file in (self.files[number] for batch in numbers for number in batch[0].to_pylist()):
            with pq.ParquetFile(file.path, filesystem=file.file_system, pre_buffer=False) as part:
                rows = _rows_per_block(part.metadata)
                for batch in part.iter_batches(rows, columns=names, use_threads=False):
                    if self.before and (kept := pc.less(batch["time"], self.before)).false_count:
                        batch = batch.filter(kept)
                    yield batch.select(self.schema.names).cast(self.schema)


def _rows_per_block(metadata: pq.FileMetaData) -> int:
    if not metadata.num_rows:
        return MIN_BLOCK_ROWS
    group = metadata.row_group(0)
    values = sum(group.column(number).num_values for number in range(group.num_columns))
    return int(max(MIN_BLOCK_ROWS, BLOCK_VALUES * group.num_rows // max(values, 1)))


def _write_file(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: Location, compact: bool
) -> None:
    integers = [column.name for column in schema if pa.types.is_integer(column.type)]
    options = {"use_dictionary": False, "write_statistics": integers, "compression": "none"}
    if compact:
        # Scores hardly ever repeat.
        repeating = [column.name for column in schema if not pa.types.is_floating(column.type)]
        options = {"use_dictionary": repeating}
    with file.writing() as stream, pq.ParquetWriter(stream, schema, **options) as writer:
        for batch in batches:
            writer.write_batch(batch, ROW_GROUP_ROWS)
