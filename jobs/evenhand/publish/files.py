"""The files of one version, and how to read them without Spark.

The main list is a shelf whose files lie in the version's own folder, and whose column of
`exposure.parquet` has no suffix. `VersionFiles.shelf` and `lists_column` hide both differences.
"""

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
# In `artifacts`, here and in MLflow.
REPORT_FILE = "report.html"


@dataclass(frozen=True)
class ListFiles:
    """The published lists of one shelf."""

    folder: Location

    @property
    def lists(self) -> Location:
        """A row for each recommendation. A list's rows are together, in order of rank."""
        return self.folder / "lists"

    @property
    def visitors(self) -> Location:
        """On a shelf for users, the list for unknown visitors. It has no column `user`."""
        return self.folder / "visitors.parquet"

    def schema(self) -> pa.Schema:
        """Returns the columns of `lists`.

        They are `PUBLISHED_SCHEMA`, but a shelf that is not for users starts with a column such as
        `for_item`, and lists with reasons end with `because`.
        """
        first_part = self.parts()[0]
        names = pq.read_schema(first_part.path, filesystem=first_part.file_system).names
        types = {field.name: field.type for field in PUBLISHED_SCHEMA}
        return pa.schema((name, types.get(name, pa.string())) for name in names)

    def is_for_users(self) -> bool:
        return bool(self.schema().names[0] == "user")

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yields the rows of `lists` in order, a little at a time."""
        schema = self.schema()
        for part in self.parts():
            with pq.ParquetFile(part.path, filesystem=part.file_system) as file:
                yield from (batch.cast(schema) for batch in file.iter_batches())

    def parts(self) -> list[Location]:
        """Returns the files of `lists`, in order. No list is divided between two."""
        parts = [part for part in self.lists.children() if part.name.endswith(".parquet")]
        if not parts:
            raise FileNotFoundError(f"{self.lists} holds no lists")
        # Spark pads part numbers to five digits only.
        return sorted(parts, key=lambda part: (len(part.name), part.name))


@dataclass(frozen=True)
class VersionFiles(ListFiles):
    """The folder `versions/<date>/<attempt>/`. Its own `lists` and `visitors` are the main ones."""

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
        """Each `user`, sorted, with their `number`, their `base` list and their `recent` events."""
        return self.folder / "users"

    @property
    def items(self) -> Location:
        """Each `item` with its `number` (null if it was not trained on), `title` and `tail`."""
        return self.folder / "items.parquet"

    @property
    def exposure(self) -> Location:
        """Each `item`, whether it is `on_offer`, its `events`, and each shelf's `lists_column`."""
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
        """Returns each shelf's lists by its name, starting with the main ones under `MAIN`."""
        names = (folder.name for folder in self.shelves.children() if folder.name[0].isalpha())
        return {name: self.shelf(name) for name in (MAIN, *names)}

    def read_exposure(self) -> pa.Table:
        """Reads `item`, `on_offer` and `events`. A version of an earlier release gives no rows."""
        schema = pa.schema({"item": pa.string(), "on_offer": pa.bool_(), "events": pa.int64()})
        if not self.exposure.exists():
            return schema.empty_table()
        return self.exposure.read_table(schema=schema)

    def digest(self) -> str:
        """Hashes who is offered what, and in which order, however the files divide the rows."""
        digest = hashlib.sha256()
        for name, files in self.all_lists().items():
            digest.update(name.encode())
            for batch in files.batches():
                rows = pc.binary_join_element_wise(batch[0], batch["item"], "", "\0")
                text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")
                digest.update(text[0].as_buffer())
        return digest.hexdigest()


def lists_column(shelf: str) -> str:
    """Returns the column of `exposure.parquet` that counts the lists of this shelf."""
    return "lists" if shelf == MAIN else f"lists_{shelf}"
