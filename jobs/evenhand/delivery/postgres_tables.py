"""The tables that one pipeline has in PostgreSQL, within a transaction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
from psycopg import sql
from pyarrow import csv as pa_csv

from evenhand.config.shelves import USER
from evenhand.errors import InputError
from evenhand.store.files import LISTS, MAIN
from evenhand.store.ownership import belongs_elsewhere, own_attempts

if TYPE_CHECKING:
    from evenhand.store.versions import Store, Version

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

    def add_reasons(self) -> bool:
        """Adds `because` if the table dates from before it had reasons, and says whether it did."""
        found = self.present_columns()
        if not found or ADDED_LATER in found or ADDED_LATER not in self.columns:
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
        return self.connection.execute(delete, [list(users)]).rowcount

    @property
    def _identifier(self) -> sql.Identifier:
        return sql.Identifier(*self.name.split("."))

    def _ask(self, query: str) -> list[Any]:
        return [row[0] for row in self.connection.execute(query, [self._identifier.as_string()])]


class Tables:
    """The tables of one delivery: those of the main lists, those of each shelf, and the ledger.

    The ledger has a row for each set of lists. A shelf's names its pipeline as `shop/similar`.
    """

    def __init__(self, connection: psycopg.Connection, table: str) -> None:
        schema, dot, self.name = table.rpartition(".")
        self.connection, self._schema = connection, schema + dot
        self.ledger = Table(connection, f"{self._schema}evenhand_live", LEDGER, "table_name")

    def of(self, shelf: str, published: Sequence[str] = LISTS.names) -> list[Table]:
        """The table for lists with these columns, and if they are for users the visitors' table."""
        name = self._schema + self._name_of(shelf)
        key = RENAMED.get(published[0], published[0])
        lists = Table(self.connection, name, _columns(published), f"{key}, rank")
        visitors = Table(self.connection, f"{name}_visitors", _columns(LISTS.names[1:]), "rank")
        return [lists, visitors] if published[0] == USER else [lists]

    def holds(self, shelf: str = MAIN) -> tuple[str | None, str | None]:
        """The pipeline and the version that were last delivered."""
        query = self.ledger.statement("SELECT pipeline, version FROM {table} WHERE table_name = %s")
        name = self._name_of(shelf)
        found = self.ledger.exists() and self.connection.execute(query, [name]).fetchone()
        return found or (None, None)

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
        self, store: Store, pipeline: str, take_over: bool, published: Mapping[str, Sequence[str]]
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
                writer, version = self.holds(shelf)
                if writer != _writer(pipeline, shelf):
                    raise InputError(
                        f"delivery.table: {name} or {name}_visitors holds rows that this "
                        "pipeline did not write; name another table."
                    )
                if not take_over and version not in own_attempts(store):
                    raise belongs_elsewhere(f"PostgreSQL's table {name}", version)
            for table in tables:
                table.require_columns(shelf)

    def fill(self, live: Version) -> None:
        """Replaces all rows. The tables of a shelf that the version lacks are left empty."""
        statement, execute = self.ledger.statement, self.connection.execute
        pipeline, wanted = live.manifest.pipeline, live.files.all_lists()
        self.ledger.create()
        earlier = self.delivered(pipeline)
        for table in (table for shelf in earlier.keys() - wanted for table in earlier[shelf]):
            table.clear()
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
        delivered = self.delivered(pipeline).values()
        self.connection.commit()
        self.connection.autocommit = True
        for lists in (lists for tables in delivered for lists in tables[:1]):
            self.connection.execute(
                lists.statement(f"VACUUM ({options}, TRUNCATE false) {{table}}")
            )

    def _name_of(self, shelf: str) -> str:
        return self.name if shelf == MAIN else f"{self.name}_{shelf}"


def _writer(pipeline: str, shelf: str) -> str:
    return pipeline if shelf == MAIN else f"{pipeline}/{shelf}"


def _columns(published: Sequence[str]) -> dict[str, str]:
    names = (RENAMED.get(name, name) for name in published)
    return {name: KINDS.get(name, "text") for name in names}
