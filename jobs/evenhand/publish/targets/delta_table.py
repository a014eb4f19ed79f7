"""The Delta table of one pipeline. It is written without Spark, so a rollback needs none."""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, DeltaTable, QueryBuilder, write_deltalake
from deltalake.exceptions import CommitFailedError, TableNotFoundError
from pyarrow import fs

from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.ownership import other_home_error, owned_versions
from evenhand.publish.targets.counts import count_rows
from evenhand.publish.targets.delta import MAIN_SHELF
from evenhand.publish.versions import Version, VersionStore
from evenhand.spark.s3 import profile_credentials
from evenhand.storage import Location

# A delivery starts again when another, a rollback or an erasure has come in between.
TRIES = 10
UNLESS_OVERTAKEN = CommitProperties(max_commit_retries=0)
# Delta's log would otherwise keep the first and last id of each file, where nothing erases them.
PROPERTIES = {"delta.dataSkippingNumIndexedCols": "0"}
ORIGIN = pa.schema({"pipeline": pa.string(), "date": pa.date32(), "version": pa.string()})
# A commit's metadata has the pipeline and the version under this key, in case the rows are lost.
COMMIT_KEY = "evenhand"


@dataclass(frozen=True)
class Lists:
    folder: Location

    def require_usable(self, store: VersionStore, take_over: bool) -> None:
        self._require_own(store, take_over)
        # On S3, only a write shows whether writing is allowed. Delta's readers ignore this name.
        rehearsal = self.folder / f"_rehearsal-{uuid.uuid4().hex}"
        rehearsal.write_bytes(b"")
        rehearsal.delete()
        for folder in self.folder.children() if self.folder.is_local else ():
            if Path(folder.path).is_dir() and not os.access(folder.path, os.W_OK):
                raise PermissionError(f"permission denied for {folder}")

    def holds(self, version: Version) -> bool:
        table = self._open()
        return table is not None and self._is_whole(table, version)

    def _require_own(self, store: VersionStore, take_over: bool) -> None:
        if (table := self._open()) is None:
            # A first delivery that was killed leaves its folders, and no commit.
            is_ours = all(
                x.name.startswith(("shelf=", "_delta_log", "_rehearsal", "."))
                for x in self.folder.children()
            )
        else:
            is_ours = _has_our_columns(table)
            held = self._held(table) if is_ours else {}
            if held is None and not take_over:
                raise self._owner_unknown()
            is_ours &= not held or held["pipeline"] == store.root.name
            if is_ours and held and not take_over and held["version"] not in owned_versions(store):
                raise other_home_error(f"The Delta table {self.folder}", held["version"])
        if not is_ours:
            raise InputError(
                f"delivery.path: {self.folder} holds what this pipeline did not write; "
                "name another."
            )
        if table and table.metadata().configuration.get("delta.appendOnly") == "true":
            raise InputError(
                f"The Delta table {self.folder} is append-only, so its lists cannot be replaced. "
                "Unset its property delta.appendOnly."
            )

    def follow(self, store: VersionStore, take_over: bool, erases: bool = False) -> None:
        """Makes the table hold the live version.

        If it `erases`, it writes the table anew and deletes all older files, which time travel
        could read.
        """
        is_clean, written = not erases, None
        for _ in range(TRIES):
            # The table comes first: a commit is refused if another has come since it was opened.
            table = self._open()
            self._require_own(store, take_over)
            live, erased = store.require_published(), ErasedUsers.read(store.root)
            opened = table.version() if table else None
            try:
                # Rows that were just written are not counted: an erasure may have kept some out.
                if table and is_clean and self._is_whole(table, live, written != live.name):
                    _vacuum(table, erases)
                    return
                self._replace(table, live, erased)
                is_clean, written = True, live.name
            except CommitFailedError:
                if ((now := self._open()) and now.version()) == opened:
                    raise
            # Also a file whose commit was refused may hold somebody who was erased meanwhile.
            if ErasedUsers.read(store.root) != erased:
                erases, is_clean = True, False
        raise EvenhandError(f"Others kept changing the Delta table {self.folder}; run this again.")

    def erase(self, store: VersionStore, users: Sequence[str]) -> int:
        table = self._open()
        if table is None or not _has_our_columns(table):
            return 0
        if (held := self._held(table)) is None:
            raise self._owner_unknown()
        if held.get("pipeline") != store.root.name:
            return 0
        if held["version"] not in owned_versions(store):
            raise EvenhandError(f"{self.folder} is another home's; erase from there.")
        wanted = pa.array(users, pa.string())
        batches = () if self._has_lost_files(table) else _select(table, '"user" FROM t')
        entries = sum(pc.is_in(x[0].cast(pa.string()), wanted).true_count for x in batches)
        self.follow(store, False, erases=True)
        return entries

    def _replace(self, table: DeltaTable | None, live: Version, erased: ErasedUsers) -> None:
        if table and not PROPERTIES.items() <= table.metadata().configuration.items():
            table.alter.set_table_properties(PROPERTIES, commit_properties=UNLESS_OVERTAKEN)
        schema = _schema(live)
        origin = {"pipeline": live.manifest.pipeline, "version": live.name}
        # A `forget` that is under way may not have reached the version's files yet.
        batches = (x.filter(pc.invert(erased.among(x["user"]))) for x in _batches(live, schema))
        write_deltalake(
            table or self.folder.address,
            pa.RecordBatchReader.from_batches(schema, batches),
            mode="overwrite",
            schema_mode="overwrite",
            partition_by=["shelf"],
            configuration=PROPERTIES,
            storage_options=self._options(),
            commit_properties=CommitProperties(
                custom_metadata={COMMIT_KEY: json.dumps(origin)}, max_commit_retries=0
            ),
        )

    def _open(self) -> DeltaTable | None:
        if not (self.folder / "_delta_log").exists():
            return None
        with suppress(TableNotFoundError):
            return DeltaTable(self.folder.address, storage_options=self._options())
        return None

    def _held(self, table: DeltaTable) -> dict[str, str] | None:
        """The `pipeline` and `version` of the lists: empty if the table is, and None if unknown."""
        if self._has_lost_files(table):
            ours = (commit[COMMIT_KEY] for commit in table.history() if COMMIT_KEY in commit)
            return next(map(json.loads, ours), None)
        batches = _select(table, "pipeline, version FROM t LIMIT 1")
        return next((row for batch in batches for row in batch.to_pylist()), {})

    def _is_whole(self, table: DeltaTable, version: Version, counts_rows: bool = True) -> bool:
        if not _has_our_columns(table) or self._has_lost_files(table):
            return False
        if (self._held(table) or {}).get("version") != version.name:
            return False
        if not counts_rows:
            return True
        expected = sum(sum(count_rows(files)) for files in version.files.all_lists().values())
        return bool(next(_select(table, "count(*) FROM t"))[0][0].as_py() == expected)

    def _has_lost_files(self, table: DeltaTable) -> bool:
        """Whether a data file that the table's log names is missing, or has another size."""
        listing = fs.FileSelector(self.folder.path, recursive=True)
        sizes = {file.path: file.size for file in self.folder.file_system.get_file_info(listing)}
        logged = pa.table(table.get_add_actions()).select(["path", "size_bytes"]).to_pylist()
        return any(
            sizes.get((self.folder / unquote(file["path"])).path) != file["size_bytes"]
            for file in logged
        )

    def _owner_unknown(self) -> InputError:
        return InputError(
            f"The Delta table {self.folder} has lost a data file, and its log does not say whose "
            "lists it held. If they were this pipeline's, `evenhand run --take-over` rewrites it."
        )

    def _options(self) -> dict[str, str]:
        if not self.folder.is_on_s3:
            return {}
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
        place = {"allow_http": str(is_plain).lower(), "region": self.folder.file_system.region}
        return profile_credentials() | {name: value for name, value in place.items() if value}


def _has_our_columns(table: DeltaTable) -> bool:
    return {field.name for field in table.schema().fields} >= {
        *PUBLISHED_SCHEMA.names,
        *ORIGIN.names,
    }


def _vacuum(table: DeltaTable, at_once: bool) -> None:
    """Deletes the files that are not in use, once they are past the table's retention."""
    table.vacuum(
        0 if at_once else None,
        dry_run=False,
        enforce_retention_duration=not at_once,
        full=True,
        commit_properties=UNLESS_OVERTAKEN,
    )


def _select(table: DeltaTable, rest: str) -> Iterator[pa.RecordBatch]:
    found = QueryBuilder().register("t", table).execute(f"SELECT {rest}")
    return iter(pa.RecordBatchReader.from_stream(found))


def _schema(live: Version) -> pa.Schema:
    """The columns of all shelves. One's own key, such as `for_item`, is null on the others."""
    own = [field for files in live.files.all_lists().values() for field in files.schema()]
    fields = {
        field.name: field for field in (pa.field("shelf", pa.string()), *PUBLISHED_SCHEMA, *own)
    }
    return pa.schema([*fields.values(), *ORIGIN])


def _batches(live: Version, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    origin = {"pipeline": live.manifest.pipeline, "date": live.date, "version": live.name}
    for shelf, files in live.files.all_lists().items():
        constants = origin | {"shelf": shelf or MAIN_SHELF}
        visitors = files.visitors.read_table().to_batches() if files.is_for_users() else []
        for batch in chain(files.batches(), visitors):
            columns = [
                batch[x.name]
                if x.name in batch.schema.names
                else pa.repeat(pa.scalar(constants.get(x.name), x.type), len(batch))
                for x in schema
            ]
            yield pa.record_batch(columns, schema=schema)
