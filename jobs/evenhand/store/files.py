"""The files of one version, and how to read them without Spark."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.storage import Location

# `tables.PUBLISHED`, for readers that have no Spark.
LISTS = pa.schema(
    {
        "user": pa.string(),
        "item": pa.string(),
        "rank": pa.int32(),
        "score": pa.float32(),
        "source": pa.string(),
    }
)


@dataclass(frozen=True)
class VersionFiles:
    folder: Location

    @property
    def attempt(self) -> Location:
        return self.folder / "attempt.json"

    @property
    def manifest(self) -> Location:
        return self.folder / "manifest.json"

    @property
    def lists(self) -> Location:
        """One row for each recommendation, sorted by user and rank."""
        return self.folder / "lists"

    @property
    def visitors(self) -> Location:
        """The list for unknown visitors: the columns of `lists`, without `user`."""
        return self.folder / "visitors.parquet"

    @property
    def users(self) -> Location:
        """Sorted by `user`: its `number`, its `base` list and its `recent` events."""
        return self.folder / "users"

    @property
    def items(self) -> Location:
        """Each `item` with its `number` (null if it was not trained on), `title` and `tail`."""
        return self.folder / "items.parquet"

    @property
    def factors(self) -> Location:
        return self.folder / "factors"

    @property
    def artifacts(self) -> Location:
        return self.folder / "artifacts"

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The lists in order, a little at a time."""
        parts = [part for part in self.lists.children() if part.name.endswith(".parquet")]
        if not parts:
            raise FileNotFoundError(f"{self.lists} holds no lists")
        # Spark pads part numbers to five digits only.
        for part in sorted(parts, key=lambda part: (len(part.name), part.name)):
            with pq.ParquetFile(part.path, filesystem=part.file_system) as file:
                yield from (batch.cast(LISTS) for batch in file.iter_batches())

    def digest(self) -> str:
        """A hash of who is offered what, in which order, however the files divide the rows."""
        digest = hashlib.sha256()
        for batch in self.batches():
            rows = pc.binary_join_element_wise(batch["user"], batch["item"], "", "\0")
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")
            digest.update(text[0].as_buffer())
        return digest.hexdigest()
