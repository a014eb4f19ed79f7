"""The tables that one pipeline has in PostgreSQL, within a transaction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
from psycopg import sql
from pyarrow import csv as pa_csv

from evenhand.errors import InputError
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.ownership import other_home_error, owned_versions
from evenhand.publish.targets.counts import count_rows
from evenhand.recommend.shelves import MAIN, USER

if TYPE_CHECKING:
    from evenhand.publish.versions import Version, VersionStore

# An unquoted `user` is PostgreSQL's own login name, so the id columns are renamed.
RENAMED = {"user": "user_id", "item": "item_id"}
# Any other column is text.
KINDS = {
    "item_id": "text NOT NULL",
    "rank": "integer",
    "score": "real NOT NULL",
    "source": "text NOT NULL",
}
ADDED_LATER = "because"
LEDGER = {"table_name": "text", "pipeline": "text", "date": "date", "version": "text"}
RIGHTS = ("SELECT", "INSERT", "DELETE")
# Valid as text, as a number and as a uuid, so it fits a table that was made beforehand.
PLACEHOLDER = "0" * 32


@dataclass(frozen=True)
class Table:
    """One table. If it exists already, it may have its columns in any order, and others too."""

    connection: psycopg.Connection
    # The name needs no quoting, and has its schema in front if there is one.
    name: str
    columns: dict[str, str]
    key: str

    def statement(self, text: str) -> sql.Composed:
        """`text` as SQL, with {table} and {columns} filled in and quoted."""
        columns = sql.SQL(", ").join(map(sql.Identifier, self.columns))
        return sql.SQL(text).format(table=self._identifier, columns=columns)

    def exists(self) -> bool:
        return self._ask("SELECT to_regclass(%s)") != [None]

    def has_rows(self) -> bool:
        query = self.statement("SELECT 1 FROM {table} LIMIT 1")
        return self.exists() and bool(self.connection.execute(query).fetchone())

    def count(self) -> int | None:
        """The number of rows, or None if the table does not exist."""
        query = self.statement("SELECT count(*) FROM {table}")
        return self.connection.execute(query).fetchall()[0][0] if self.exists() else None

    def create(self) -> None:
        # IF NOT EXISTS would ask for the right to create even where the table is there.
        if not self.exists():
            columns = ", ".join(f"{name} {kind}" for name, kind in self.columns.items())
            text = f"CREATE TABLE {{table}} ({columns}, PRIMARY KEY ({self.key}))"
            self.connection.execute(self.statement(text))

    def require_rights(self) -> None:
        if self.exists() and not all(
            self._ask(f"SELECT has_table_privilege(%s, '{right}')")[0] for right in RIGHTS
        ):
            role = sql.Identifier(self.connection.info.user).as_string()
            raise InputError(
                f"delivery needs a right in PostgreSQL, which the owner of {self.name} can give: "
                f"GRANT {', '.join(RIGHTS)} ON {self._identifier.as_string()} TO {role};"
            )

    def present_columns(self) -> list[str]:
        """Those that the table has in the database, which are none if it does not exist."""
        return self._ask("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s)")

    def require_columns(self, shelf: str) -> None:
        found = self.present_columns()
        if found and (missing := [x for x in self.columns if x not in (*found, ADDED_LATER)]):
            is_key = missing[0] == self.key.partition(",")[0]
            hint = " A shelf whose `for` has changed needs a new name." if is_key and shelf else ""
            raise InputError(f"delivery.table: {self.name} has no column {missing[0]}.{hint}")
        required = self._ask(
            "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0 "
            "AND attnotnull AND NOT atthasdef AND attidentity = ''"
        )
        if unfilled := [name for name in required if name not in self.columns]:
            raise InputError(
                f"delivery.table: the column {unfilled[0]} of {self.name} is NOT NULL, and the "
                "lists have no value for it. Give it a default."
            )
        is_owner = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass(%s)"
        if self._lacks_reasons() and self._ask(is_owner) == [False]:
            raise InputError(
                f"The reasons need a column, which only the owner of {self.name} can add: "
                f"ALTER TABLE {self._identifier.as_string()} ADD {ADDED_LATER} text;"
            )

    def add_reasons(self) -> bool:
        """Adds `because` if the table dates from before it had reasons, and says whether it did."""
        if not self._lacks_reasons():
            return False
        # Readers would queue up behind a change that itself waits for a slow one.
        self.connection.execute("SET LOCAL lock_timeout = '5s'")
        self.connection.execute(self.statement(f"ALTER TABLE {{table}} ADD {ADDED_LATER} text"))
        return True

    def clear(self) -> None:
        # After TRUNCATE or a rename, a reader with an older snapshot would find the table empty.
        # DELETE also blocks no reader, and keeps grants, indexes and views.
        self.connection.execute(self.statement("DELETE FROM {table}"))

    def replace(self, batches: Iterable[pa.RecordBatch]) -> None:
        self.create()
        self.clear()
        self._copy(batches)

    def rehearse(self) -> None:
        """Runs the statements of `replace` on no rows. The caller rolls them back."""
        self.create()
        self.connection.execute(self.statement("DELETE FROM {table} WHERE false"))
        if not self._lacks_reasons():
            self._copy([])

    def _copy(self, batches: Iterable[pa.RecordBatch]) -> None:
        statement = self.statement("COPY {table} ({columns}) FROM STDIN (FORMAT csv)")
        with self.connection.cursor().copy(statement) as copy:
            for batch in batches:
                text = pa.BufferOutputStream()
                pa_csv.write_csv(batch, text, pa_csv.WriteOptions(include_header=False))
                copy.write(text.getvalue().to_pybytes())

    def erase(self, users: Sequence[str]) -> int:
        """Deletes those users' rows, if the table has users, and counts them."""
        if RENAMED[USER] not in self.present_columns():
            return 0
        delete = self.statement("DELETE FROM {table} WHERE user_id = ANY(%s)")
        deleted = self.connection.execute(delete, [list(users)]).rowcount
        self.reset_statistics_if_empty()
        return deleted

    def reset_statistics_if_empty(self) -> None:
        """ANALYZE keeps the sample ids of a table without rows, so it is given one for a moment."""
        if not self.has_rows():
            with suppress(psycopg.Error), self.connection.transaction():
                self._copy([pa.record_batch({name: [PLACEHOLDER] for name in self.columns})])
                self.connection.execute(self.statement("ANALYZE {table}"))
                self.clear()

    def has_statistics_on(self, users: Sequence[str]) -> bool:
        """Whether one of these ids is among the samples that PostgreSQL's planner keeps."""
        query = (
            "SELECT 1 FROM pg_stats JOIN pg_class ON relname = tablename "
            "JOIN pg_namespace ON pg_namespace.oid = relnamespace AND nspname = schemaname "
            "WHERE pg_class.oid = to_regclass(%s) AND attname = 'user_id' "
            "AND (most_common_vals::text::text[] || histogram_bounds::text::text[]) && %s"
        )
        return bool(self._ask(query, list(users)))

    def _lacks_reasons(self) -> bool:
        found = self.present_columns()
        return bool(found) and ADDED_LATER in self.columns and ADDED_LATER not in found

    @property
    def _identifier(self) -> sql.Identifier:
        return sql.Identifier(*self.name.split("."))

    def _ask(self, query: str, *further: object) -> list[Any]:
        """The first column of a query whose first parameter is the table's name."""
        found = self.connection.execute(query, [self._identifier.as_string(), *further])
        return [row[0] for row in found]


class Tables:
    """The tables of one delivery: those of the main lists, those of each shelf, and the ledger.

    The ledger has a row for each set of lists. A shelf's names its pipeline as `shop/similar`.
    """

    def __init__(self, connection: psycopg.Connection, table: str) -> None:
        schema, dot, self.name = table.rpartition(".")
        self.connection, self._schema = connection, schema + dot
        self.ledger = Table(connection, f"{self._schema}evenhand_live", LEDGER, "table_name")

    def of(self, shelf: str, published: Sequence[str] = PUBLISHED_SCHEMA.names) -> list[Table]:
        """The table for lists with these columns, and if they are for users the visitors' table."""
        name = self._schema + self._name_of(shelf)
        key = RENAMED.get(published[0], published[0])
        lists = Table(self.connection, name, _columns(published), f"{key}, rank")
        visitors = Table(
            self.connection, f"{name}_visitors", _columns(PUBLISHED_SCHEMA.names[1:]), "rank"
        )
        return [lists, visitors] if published[0] == USER else [lists]

    def last_delivery(self, shelf: str = MAIN) -> tuple[str | None, str | None]:
        """The pipeline and the version that were last delivered."""
        query = self.ledger.statement("SELECT pipeline, version FROM {table} WHERE table_name = %s")
        name = self._name_of(shelf)
        found = self.ledger.exists() and self.connection.execute(query, [name]).fetchone()
        return found or (None, None)

    def are_whole(self, version: Version) -> bool:
        """Whether the ledger names this version, and each table has as many rows as it does."""
        return all(
            self.last_delivery(shelf)[1] == version.name
            and [table.count() for table in self.of(shelf, files.schema().names)]
            == count_rows(files)
            for shelf, files in version.files.all_lists().items()
        )

    def delivered(self, pipeline: str) -> dict[str, list[Table]]:
        """The tables that exist of the main lists and of each shelf that was last delivered."""
        query = self.ledger.statement("SELECT table_name, pipeline FROM {table}")
        found = {}
        for name, writer in self.connection.execute(query).fetchall():
            shelf = writer.partition("/")[2]
            if (name, writer) == (self._name_of(shelf), _writer(pipeline, shelf)):
                own = self.of(shelf)
                is_for_users = RENAMED[USER] in own[0].present_columns()
                found[shelf] = [x for x in (own if is_for_users else own[:1]) if x.exists()]
        return found

    def require_usable(
        self,
        store: VersionStore,
        pipeline: str,
        take_over: bool,
        published: Mapping[str, Sequence[str]],
    ) -> None:
        """Raises if a table is another's, or lacks a right or a column.

        `published` has the columns of each set of lists that is to be delivered.
        """
        self.ledger.require_rights()
        for shelf, columns in published.items():
            tables, name = self.of(shelf, columns), self._name_of(shelf)
            for table in tables:
                table.require_rights()
            if any(table.has_rows() for table in tables):
                writer, version = self.last_delivery(shelf)
                if writer != _writer(pipeline, shelf):
                    raise self.written_by_another(shelf)
                if not take_over and version not in owned_versions(store):
                    raise other_home_error(f"PostgreSQL's table {name}", version)
            for table in tables:
                table.require_columns(shelf)

    def written_by_another(self, shelf: str) -> InputError:
        name = self._name_of(shelf)
        return InputError(
            f"delivery.table: {name} or {name}_visitors holds rows that, going by "
            f"{self.ledger.name}, this pipeline did not write. Name another table, or empty them "
            "if the rows can go."
        )

    def rehearse(self, published: Mapping[str, Sequence[str]]) -> None:
        """Raises whatever PostgreSQL would refuse a delivery with, and changes nothing."""
        self.ledger.rehearse()
        for shelf, columns in published.items():
            for table in self.of(shelf, columns):
                table.rehearse()
        self.connection.rollback()

    def fill(self, live: Version) -> None:
        """Replaces all rows. The tables of a shelf that the version lacks are left empty."""
        statement, execute = self.ledger.statement, self.connection.execute
        pipeline, wanted = live.manifest.pipeline, live.files.all_lists()
        self.ledger.create()
        earlier = self.delivered(pipeline)
        for table in (table for shelf in earlier.keys() - wanted for table in earlier[shelf]):
            table.clear()
            table.reset_statistics_if_empty()
        names = [self._name_of(shelf) for shelf in earlier | wanted]
        execute(statement("DELETE FROM {table} WHERE table_name = ANY(%s)"), [names])
        for shelf, files in wanted.items():
            lists, *visitors = self.of(shelf, files.schema().names)
            lists.replace(files.batches())
            for table in visitors:
                table.replace(files.visitors.read_table().to_batches())
            execute(
                statement("INSERT INTO {table} ({columns}) VALUES (%s, %s, %s, %s)"),
                [self._name_of(shelf), _writer(pipeline, shelf), live.date, live.name],
            )

    def commit_and_vacuum(self, pipeline: str, options: str) -> None:
        """Commits, and vacuums as far as it can: PostgreSQL skips a table of another owner."""
        delivered = self.delivered(pipeline).values()
        self.connection.commit()
        self.connection.autocommit = True
        for lists in (lists for tables in delivered for lists in tables[:1]):
            # The change is made, also if this times out. Autovacuum then does it later.
            with suppress(psycopg.Error):
                vacuum = lists.statement(f"VACUUM ({options}, TRUNCATE false) {{table}}")
                self.connection.execute(vacuum)

    def _name_of(self, shelf: str) -> str:
        return self.name if shelf == MAIN else f"{self.name}_{shelf}"


def _writer(pipeline: str, shelf: str) -> str:
    return pipeline if shelf == MAIN else f"{pipeline}/{shelf}"


def _columns(published: Sequence[str]) -> dict[str, str]:
    names = (RENAMED.get(name, name) for name in published)
    return {name: KINDS.get(name, "text") for name in names}
