"""The files of one version, and how to read them without Spark."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.recommend.shelves import MAIN
from evenhand.storage import Location

# `tables.PUBLISHED`, for readers that have no Spark.
PUBLISHED_SCHEMA = pa.schema(
    {
        "user": pa.string(),
        "item": pa.string(),
        "rank": pa.int32(),
        "score": pa.float32(),
        "source": pa.string(),
    }
)


def lists_column(shelf: str) -> str:
    """The column of a version's `exposure` that counts the lists of this shelf."""
    return "lists" if shelf == MAIN else f"lists_{shelf}"


@dataclass(frozen=True)
class ListFiles:
    """One set of lists: a version's main ones, or a shelf's."""

    folder: Location

    @property
    def lists(self) -> Location:
        """One row for each recommendation. A list's rows are together, in order of rank."""
        return self.folder / "lists"

    @property
    def visitors(self) -> Location:
        """Where lists are for users, the one for unknown visitors: `PUBLISHED_SCHEMA` without `user`."""
        return self.folder / "visitors.parquet"

    def schema(self) -> pa.Schema:
        """`PUBLISHED_SCHEMA`, perhaps with `for_item` or the like in place of `user`, or with `because`."""
        first = self.parts()[0]
        names = pq.read_schema(first.path, filesystem=first.file_system).names
        return pa.schema(
            (x, PUBLISHED_SCHEMA.field(x).type if x in PUBLISHED_SCHEMA.names else pa.string())
            for x in names
        )

    def is_for_users(self) -> bool:
        return bool(self.schema().names[0] == PUBLISHED_SCHEMA.names[0])

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The lists in order, a little at a time."""
        schema = self.schema()
        for part in self.parts():
            with pq.ParquetFile(part.path, filesystem=part.file_system) as file:
                yield from (batch.cast(schema) for batch in file.iter_batches())

    def parts(self) -> list[Location]:
        """The files of `lists`, in order. Each list lies within one."""
        parts = [part for part in self.lists.children() if part.name.endswith(".parquet")]
        if not parts:
            raise FileNotFoundError(f"{self.lists} holds no lists")
        # Spark pads part numbers to five digits only.
        return sorted(parts, key=lambda part: (len(part.name), part.name))


@dataclass(frozen=True)
class VersionFiles(ListFiles):
    @property
    def attempt(self) -> Location:
        return self.folder / "attempt.json"

    @property
    def manifest(self) -> Location:
        return self.folder / "manifest.json"

    @property
    def actions(self) -> Location:
        """A file for each rollback or repeated delivery. Only these come after the manifest."""
        return self.folder / "actions"

    @property
    def users(self) -> Location:
        """Sorted by `user`: its `number`, its `base` list and its `recent` events."""
        return self.folder / "users"

    @property
    def items(self) -> Location:
        """Each `item` with its `number` (null if it was not trained on), `title` and `tail`."""
        return self.folder / "items.parquet"

    @property
    def exposure(self) -> Location:
        """Each `item`, whether it is `on_offer`, its `events`, and each `lists_column`."""
        return self.folder / "exposure.parquet"

    @property
    def factors(self) -> Location:
        return self.folder / "factors"

    @property
    def artifacts(self) -> Location:
        return self.folder / "artifacts"

    @property
    def shelves(self) -> Location:
        return self.folder / "shelves"

    def shelf(self, name: str) -> ListFiles:
        return ListFiles(self.folder if name == MAIN else self.shelves / name)

    def all_lists(self) -> dict[str, ListFiles]:
        """The main lists, under `MAIN`, and each shelf's, by its name."""
        names = (folder.name for folder in self.shelves.children() if folder.name[0].isalpha())
        return {name: self.shelf(name) for name in (MAIN, *names)}

    def digest(self) -> str:
        """A hash of who is offered what, in which order, however the files divide the rows."""
        digest = hashlib.sha256()
        for name, files in self.all_lists().items():
            digest.update(name.encode())
            for batch in files.batches():
                rows = pc.binary_join_element_wise(batch[0], batch["item"], "", "\0")
                text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")
                digest.update(text[0].as_buffer())
        return digest.hexdigest()
