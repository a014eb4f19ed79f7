"""The Delta target: one table with all shelves, replaced in one commit.

It is written with the library deltalake and without Spark, so that a rollback needs no Spark.
"""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote

from evenhand.deferred import deltalake, fs, pa, pc
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.settings import Address
from evenhand.publish.targets.base import LiveLists, PlannedLists, Target, TargetError
from evenhand.recommend.shelves import Shelf
from evenhand.storage import Location

if TYPE_CHECKING:
    from deltalake import DeltaTable

# What the column `shelf` has for the main lists.
MAIN_SHELF = "main"
# A table without these columns is somebody else's.
OUR_COLUMNS = {"user", "item", "rank", "score", "source", "pipeline", "date", "version"}
# Delta's log would otherwise keep the first and last id of each file, where nothing erases them.
TABLE_PROPERTIES = {"delta.dataSkippingNumIndexedCols": "0"}
# A commit's metadata has the pipeline and the version under this key, in case the rows are lost.
COMMIT_KEY = "evenhand"
# A delivery starts again when another delivery, a rollback or an erasure interferes.
MAX_TRIES = 10
# deltalake panics on a path with one of these, or cannot read back what it wrote there.
UNUSABLE_IN_PATH = r"%[0-9A-Fa-f]{2}|[\[\]|\\]"
REFUSALS = (
    r"(?i)permission denied|access[ _]?denied|read-only|not a directory|no_?such_?bucket|"
    r"InvalidAccessKeyId|SignatureDoesNotMatch"
)


class Delta(Target):
    """Keeps one Delta table equal to the live lists. It needs the pip extra `delta`.

    Each version replaces the table in one commit. The table is partitioned by the column `shelf`,
    which is `main` for the main lists. A delivery removes the files that are past the table's
    retention, a week by default. `forget` removes those of all earlier versions, which ends time
    travel and fails a query that is reading one.
    """

    library = "deltalake"
    checks_ownership = True

    type: Literal["delta"] = "delta"
    path: Address
    """The table's folder, on a disk or as `s3://…`. A relative path counts from the pipeline file.
    It cannot hold `[`, `]`, a vertical bar, a backslash or a percent code such as `%20`."""

    @property
    def title_with_address(self) -> str:
        return f"The Delta table {self.path}"

    def deliver(self, lists: LiveLists) -> None:
        with self._folder() as folder:
            folder.deliver(lists)

    def check(self, planned: PlannedLists) -> None:
        with self._folder() as folder:
            folder.require_own(planned)
            folder.require_writable()

    def holds(self, lists: LiveLists) -> bool:
        with self._folder() as folder:
            table = folder.open()
            return table is not None and folder.holds(table, lists)

    def erase(self, users: Sequence[str], lists: LiveLists) -> int:
        with self._folder() as folder:
            return folder.erase(users, lists)

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        if MAIN_SHELF in shelves:
            raise ValueError(f"shelves.{MAIN_SHELF}: in Delta, the main list has that name")

    @contextmanager
    def _folder(self) -> Iterator[TableFolder]:
        location = Location.of(self.path)
        address = str(Path(location.path).resolve()) if location.is_local else location.address
        if unusable := re.search(UNUSABLE_IN_PATH, address):
            raise InputError(
                f"delivery.path: a Delta table cannot be kept at {address}, because of the "
                f"{unusable[0]} in that path. Name a path without it."
            )
        try:
            yield TableFolder(location)
        except EvenhandError:
            raise
        except Exception as error:
            # deltalake raises its own errors, Arrow's, the system's and plain `Exception`.
            cause = " ".join(re.sub(r"\x1b\[\d+m|↳", "", str(error)).split())[:300]
            raise TargetError(cause, is_permanent=bool(re.search(REFUSALS, cause))) from None


@dataclass(frozen=True)
class TableFolder:
    """The folder of a pipeline's Delta table, which need not exist yet."""

    location: Location

    def open(self) -> DeltaTable | None:
        if (self.location / "_delta_log").exists():
            with suppress(deltalake.exceptions.TableNotFoundError):
                return deltalake.DeltaTable(self.location.address, storage_options=self._options())
        return None

    def deliver(self, lists: LiveLists, purge: bool = False) -> None:
        """Makes the table hold the live lists.

        With `purge`, it writes the table anew and deletes all older files, which time travel could
        otherwise read.
        """
        must_rewrite, written_version = purge, None
        for _ in range(MAX_TRIES):
            # The table is opened first: a commit is refused if another has come since then.
            table = self.open()
            self.require_own(lists)
            lists, erased = lists.latest(), lists.erased_users()
            opened_version = table.version() if table else None
            try:
                # Rows that were just written are not counted: an erasure may have kept some out.
                count_rows = written_version != lists.version
                if table and not must_rewrite and self.holds(table, lists, count_rows):
                    _vacuum(table, purge)
                    return
                self._overwrite(table, lists)
                must_rewrite, written_version = False, lists.version
            except deltalake.exceptions.CommitFailedError:
                # Only a conflict with another commit is worth another try.
                if ((reopened := self.open()) and reopened.version()) == opened_version:
                    raise
            # Even a file whose commit was refused may hold a user who was erased meanwhile.
            if lists.erased_users() != erased:
                purge = must_rewrite = True
        raise EvenhandError(
            f"Others kept changing the Delta table {self.location}; run this again."
        )

    def holds(self, table: DeltaTable, lists: LiveLists, count_rows: bool = True) -> bool:
        if not _has_our_columns(table) or self._has_lost_files(table):
            return False
        if (self._origin(table) or {}).get("version") != lists.version:
            return False
        if not count_rows:
            return True
        expected = sum(sum(lists.count_rows(shelf)) for shelf in lists.columns)
        return bool(next(_query(table, "SELECT count(*) FROM lists"))[0][0].as_py() == expected)

    def erase(self, users: Sequence[str], lists: LiveLists) -> int:
        table = self.open()
        if table is None or not _has_our_columns(table):
            return 0
        # Even an empty table is purged, since its earlier versions may hold the users.
        if origin := self._origin(table):
            if origin["pipeline"] != lists.pipeline:
                return 0
            lists.require_ownership(f"The Delta table {self.location}", origin["version"])
        self.require_own(lists)
        ids = pa.array(users, pa.string())
        batches = () if self._has_lost_files(table) else _query(table, 'SELECT "user" FROM lists')
        removed = sum(pc.is_in(batch[0].cast(pa.string()), ids).true_count for batch in batches)
        self.deliver(lists, purge=True)
        return removed

    def require_own(self, planned: PlannedLists) -> None:
        """Raises if the folder is another pipeline's, another program's or another home's."""
        table = self.open()
        if table is None:
            # A first delivery that was killed leaves its folders, and no commit.
            leftovers = ("shelf=", "_delta_log", "_rehearsal", ".")
            is_ours = all(entry.name.startswith(leftovers) for entry in self.location.children())
        else:
            is_ours = _has_our_columns(table) and self._has_our_lists(table, planned)
        if not is_ours:
            raise InputError(
                f"delivery.path: {self.location} holds what this pipeline did not write; "
                "name another."
            )
        if table and table.metadata().configuration.get("delta.appendOnly") == "true":
            raise InputError(
                f"The Delta table {self.location} is append-only, so its lists cannot be replaced. "
                "Unset its property delta.appendOnly."
            )

    def require_writable(self) -> None:
        # On S3, only a write shows whether writing is allowed. Delta's readers ignore this name.
        rehearsal = self.location / f"_rehearsal-{uuid.uuid4().hex}"
        rehearsal.write_bytes(b"")
        rehearsal.delete()
        for entry in self.location.children() if self.location.is_local else ():
            if Path(entry.path).is_dir() and not os.access(entry.path, os.W_OK):
                raise PermissionError(f"permission denied for {entry}")

    def _has_our_lists(self, table: DeltaTable, planned: PlannedLists) -> bool:
        """Whether the table is empty or has this pipeline's lists. Raises for another home's."""
        if self._is_empty(table):
            return True
        name, origin = f"The Delta table {self.location}", self._origin(table)
        if origin is None:
            try:
                # No home owns an unknown version, so this passes only for one that takes over.
                planned.require_ownership(name, None)
            except EvenhandError:
                raise self._unknown_origin_error() from None
        else:
            if origin["pipeline"] != planned.pipeline:
                return False
            planned.require_ownership(name, origin["version"])
        return True

    def _origin(self, table: DeltaTable) -> dict[str, str] | None:
        """Returns the `pipeline` and `version` of the last delivery, or None if nothing says."""
        if not self._has_lost_files(table) and (row := _first_row(table)):
            return row
        origins = (commit[COMMIT_KEY] for commit in table.history() if COMMIT_KEY in commit)
        return next(map(json.loads, origins), None)

    def _is_empty(self, table: DeltaTable) -> bool:
        return not self._has_lost_files(table) and _first_row(table) is None

    def _unknown_origin_error(self) -> InputError:
        return InputError(
            f"The Delta table {self.location} has lost a data file, and its log does not say whose "
            "lists it held. If they were this pipeline's, `evenhand run --take-over` rewrites it."
        )

    def _has_lost_files(self, table: DeltaTable) -> bool:
        """Whether a data file that the table's log names is missing, or has another size."""
        listing = fs.FileSelector(self.location.path, recursive=True)
        sizes = {file.path: file.size for file in self.location.file_system.get_file_info(listing)}
        logged = pa.table(table.get_add_actions()).select(["path", "size_bytes"]).to_pylist()
        return any(
            sizes.get((self.location / unquote(file["path"])).path) != file["size_bytes"]
            for file in logged
        )

    def _overwrite(self, table: DeltaTable | None, lists: LiveLists) -> None:
        if table and not TABLE_PROPERTIES.items() <= table.metadata().configuration.items():
            table.alter.set_table_properties(TABLE_PROPERTIES, commit_properties=_commit())
        schema = _schema(lists)
        origin = {"pipeline": lists.pipeline, "version": lists.version}
        deltalake.write_deltalake(
            table or self.location.address,
            pa.RecordBatchReader.from_batches(schema, _batches(lists, schema)),
            mode="overwrite",
            schema_mode="overwrite",
            partition_by=["shelf"],
            configuration=TABLE_PROPERTIES,
            storage_options=self._options(),
            commit_properties=_commit({COMMIT_KEY: json.dumps(origin)}),
        )

    def _options(self) -> dict[str, str]:
        if not self.location.is_on_s3:
            return {}
        from evenhand.spark.conf import profile_credentials

        is_plain_http = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
        options = profile_credentials() | {"allow_http": str(is_plain_http).lower()}
        region = self.location.file_system.region
        return options | {"region": region} if region else options


def _commit(metadata: dict[str, str] | None = None) -> deltalake.CommitProperties:
    """Returns the properties of a commit that fails if another has come in between."""
    return deltalake.CommitProperties(custom_metadata=metadata, max_commit_retries=0)


def _has_our_columns(table: DeltaTable) -> bool:
    return {field.name for field in table.schema().fields} >= OUR_COLUMNS


def _vacuum(table: DeltaTable, purge: bool) -> None:
    """Deletes unused files that are past the table's retention, or with `purge` all of them."""
    table.vacuum(
        0 if purge else None,
        dry_run=False,
        enforce_retention_duration=not purge,
        full=True,
        commit_properties=_commit(),
    )


def _query(table: DeltaTable, sql: str) -> Iterator[pa.RecordBatch]:
    """Runs a query in which the table is called `lists`."""
    result = deltalake.QueryBuilder().register("lists", table).execute(sql)
    return iter(pa.RecordBatchReader.from_stream(result))


def _first_row(table: DeltaTable) -> dict[str, str] | None:
    batches = _query(table, "SELECT pipeline, version FROM lists LIMIT 1")
    return next((row for batch in batches for row in batch.to_pylist()), None)


def _schema(lists: LiveLists) -> pa.Schema:
    """Returns the columns of all shelves. A shelf's key, such as `for_item`, is null on others."""
    columns = {field.name: field.type for files in lists.files.values() for field in files.schema()}
    origin = {"pipeline": pa.string(), "date": pa.date32(), "version": pa.string()}
    return pa.schema({"shelf": pa.string()} | columns | origin)


def _batches(lists: LiveLists, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    origin = {"pipeline": lists.pipeline, "date": lists.date, "version": lists.version}
    for shelf in lists.columns:
        constants = origin | {"shelf": shelf or MAIN_SHELF}
        visitors = lists.visitors(shelf)
        for batch in chain(lists.batches(shelf), visitors.to_batches() if visitors else []):
            columns = [
                batch[field.name]
                if field.name in batch.schema.names
                else pa.repeat(pa.scalar(constants.get(field.name), field.type), len(batch))
                for field in schema
            ]
            yield pa.record_batch(columns, schema=schema)
