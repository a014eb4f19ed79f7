"""The tables that a delivery writes in PostgreSQL."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import psycopg
import pyarrow as pa
from psycopg import sql
from pyarrow import csv

from evenhand.config.publishing import Delivery
from evenhand.errors import InputError
from evenhand.store.ownership import belongs_elsewhere, own_attempts
from evenhand.store.versions import Store, Version

# An unquoted `user` is PostgreSQL's own login name, so the id columns are renamed.
ENTRY = {
    "item_id": "text NOT NULL",
    "rank": "integer",
    "score": "real NOT NULL",
    "source": "text NOT NULL",
}
LEDGER = {"table_name": "text", "pipeline": "text", "date": "date", "version": "text"}
RIGHTS = ("SELECT", "INSERT", "DELETE")


@dataclass(frozen=True)
class Table:
    """One that exists already may have these columns in any order, and others beside them."""

    connection: psycopg.Connection
    # Of plain letters, with its schema if it has one.
    name: str
    columns: dict[str, str]
    key: str

    def statement(self, text: str) -> sql.Composed:
        """`text` may hold {table} and {columns}."""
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

    def require_columns(self) -> None:
        found = self._ask("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s)")
        if found and (missing := [name for name in self.columns if name not in found]):
            raise InputError(f"delivery.table: {self.name} has no column {missing[0]}.")

    def replace(self, batches: Iterable[pa.RecordBatch]) -> None:
        # After TRUNCATE or a rename, a reader with an older snapshot would find the table empty.
        # DELETE also blocks no reader, and keeps grants, indexes and views.
        self.connection.execute(self.statement("DELETE FROM {table}"))
        statement = self.statement("COPY {table} ({columns}) FROM STDIN (FORMAT csv)")
        with self.connection.cursor().copy(statement) as copy:
            for batch in batches:
                text = pa.BufferOutputStream()
                csv.write_csv(batch, text, csv.WriteOptions(include_header=False))
                copy.write(text.getvalue().to_pybytes())

    @property
    def _identifier(self) -> sql.Identifier:
        return sql.Identifier(*self.name.split("."))

    def _ask(self, query: str) -> list[Any]:
        return [row[0] for row in self.connection.execute(query, [self._identifier.as_string()])]


class Target:
    """The three tables of one delivery."""

    def __init__(self, connection: psycopg.Connection, delivery: Delivery) -> None:
        schema, dot, self.name = delivery.table.rpartition(".")
        self.connection = connection
        self.lists = Table(connection, delivery.table, {"user_id": "text"} | ENTRY, "user_id, rank")
        self.visitors = Table(connection, f"{delivery.table}_visitors", ENTRY, "rank")
        self.ledger = Table(connection, f"{schema}{dot}evenhand_live", LEDGER, "table_name")

    def holds(self) -> tuple[str | None, str | None]:
        """The pipeline and the version that were last delivered."""
        query = self.ledger.statement("SELECT pipeline, version FROM {table} WHERE table_name = %s")
        found = self.ledger.exists() and self.connection.execute(query, [self.name]).fetchone()
        return found or (None, None)

    def require_usable(self, store: Store, pipeline: str, take_over: bool) -> None:
        for table in (self.ledger, self.lists, self.visitors):
            table.require_rights()
        if self.lists.has_rows() or self.visitors.has_rows():
            writer, version = self.holds()
            if writer != pipeline:
                raise InputError(
                    f"delivery.table: {self.name} or {self.name}_visitors holds rows that this "
                    "pipeline did not write; name another table."
                )
            if not take_over and version not in own_attempts(store):
                raise belongs_elsewhere(f"PostgreSQL's table {self.name}", version)
        for table in (self.lists, self.visitors):
            table.require_columns()

    def fill(self, live: Version) -> None:
        for table in (self.ledger, self.lists, self.visitors):
            table.create()
        self.lists.replace(live.files.batches())
        self.visitors.replace(live.files.visitors.read_table().to_batches())
        statement, execute = self.ledger.statement, self.connection.execute
        execute(statement("DELETE FROM {table} WHERE table_name = %s"), [self.name])
        execute(
            statement("INSERT INTO {table} ({columns}) VALUES (%s, %s, %s, %s)"),
            [self.name, live.manifest.pipeline, live.date, live.name],
        )
