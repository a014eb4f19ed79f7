"""Where a fold keeps the tables that are computed from it: in files, or in Spark's memory."""

from dataclasses import dataclass, field
from typing import Protocol

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from evenhand.spark.parquet import read_folder, write_parts
from evenhand.storage import Location


class TableStore(Protocol):
    """Keeps computed tables by name."""

    def keep(self, name: str, frame: DataFrame) -> DataFrame:
        """Computes the frame now, and returns it as it is kept."""
        ...

    def find(self, name: str) -> DataFrame | None: ...


@dataclass(frozen=True)
class FileTableStore:
    """Keeps tables as Parquet files, so that a later stage can read them in another process."""

    spark: SparkSession
    folder: Location

    def keep(self, name: str, frame: DataFrame) -> DataFrame:
        write_parts(frame, self.folder / name)
        # Spark needs a job to learn a schema from the files themselves.
        self._schema(name).write_json(frame.schema.jsonValue())
        return read_folder(self.spark, self.folder / name, frame.schema)

    def find(self, name: str) -> DataFrame | None:
        if not self._schema(name).exists():
            return None
        schema = StructType.fromJson(self._schema(name).read_json())
        return read_folder(self.spark, self.folder / name, schema)

    def _schema(self, name: str) -> Location:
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
