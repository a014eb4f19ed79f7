"""Keeps a PostgreSQL table equal to the live lists."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import field_validator

from evenhand.config.delivery import Target
from evenhand.deferred import pa, pa_csv, psycopg, sql
from evenhand.errors import EvenhandError, InputError
from evenhand.store.secrets import HIDDEN

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.store.versions import Store, Version

LOCK = int.from_bytes(b"evenhand")
# An unquoted `user` is PostgreSQL's own login name, so the id columns are renamed.
ENTRY = {
    "item_id": "text NOT NULL",
    "rank": "integer",
    "score": "real NOT NULL",
    "source": "text NOT NULL",
}
LEDGER = {"table_name": "text", "pipeline": "text", "date": "date", "version": "text"}
RIGHTS = ("SELECT", "INSERT", "DELETE")


class Postgres(Target):
    title = "PostgreSQL"

    type: Literal["postgres"] = "postgres"
    table: str
    url_env: str = "EVENHAND_POSTGRES_URL"

    def require_usable(self, store: Store, take_over: bool = False) -> None:
        with suppress(psycopg.Error), self._locked() as tables:
            tables.require_usable(store, store.root.name, take_over)

    def deliver(self, store: Store, take_over: bool = False) -> None:
        try:
            with self._locked() as tables:
                # Read under the lock, so the last run to deliver knows the newest truth.
                live = store.require()
                tables.require_usable(store, live.manifest.pipeline, take_over)
                if tables.holds()[1] != live.name or not tables.lists.has_rows():
                    tables.fill(live)
                    tables.commit_and_vacuum("ANALYZE, SKIP_LOCKED")
        except psycopg.Error as error:
            cause = self._cause(error)
            if isinstance(error, psycopg.errors.InsufficientPrivilege):
                cause += " (to make the tables, the role needs GRANT USAGE, CREATE ON SCHEMA)"
            raise EvenhandError(
                f"PostgreSQL ({self.url_env}) did not take the lists, so {self.table} stays "
                f"as it was until this is run again: {cause}."
            ) from None

    def erase(self, store: Store, users: Sequence[str]) -> int:
        """Deletes the users' rows, and returns how many there were.

        A delivery takes the same lock, so it either ends first or finds the users gone.
        """
        from evenhand.store.ownership import own_attempts

        try:
            with self._locked() as tables:
                pipeline, version = tables.holds()
                if pipeline != store.root.name or not tables.lists.exists():
                    return 0
                if version not in own_attempts(store):
                    raise EvenhandError(f"{self.table} is another home's; erase from there.")
                delete = tables.lists.statement("DELETE FROM {table} WHERE user_id = ANY(%s)")
                deleted = tables.connection.execute(delete, [list(users)]).rowcount
                # The planner's statistics keep sample ids until the table is analysed again.
                tables.commit_and_vacuum("ANALYZE")
                return deleted
        except psycopg.Error as error:
            raise EvenhandError(
                f"{self.table} ({self.url_env}) was not cleaned: {self._cause(error)}."
            ) from None

    def address_of(self, connection: Connection) -> str:
        known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
        settings = {
            key: value for key, value in connection.extra_dejson.items() if key in known
        } | {
            "host": connection.host,
            "port": connection.port,
            "dbname": connection.schema,
            "user": connection.login,
            "password": connection.password,
        }
        return psycopg.conninfo.make_conninfo(
            "", **{key: value for key, value in settings.items() if value}
        )

    @contextmanager
    def _locked(self) -> Iterator[Tables]:
        """Begins a transaction that no other delivery overlaps."""
        with psycopg.connect(**self._settings()) as connection:
            # Under a stricter level we would not see what the lock's last holder committed.
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
            yield Tables(connection, self)

    def _settings(self) -> dict[str, Any]:
        address = os.environ.get(self.url_env)
        if not address:
            raise InputError(f"delivery needs PostgreSQL's address in the variable {self.url_env}.")
        # libpq's complaints quote pieces of the address, which may be pieces of the password.
        malformed = InputError(
            f"{self.url_env} is not of the form postgresql://user:password@host/database, "
            "with any @, / or % in the password percent-encoded."
        )
        if "://" in address and any("@" in part for part in _after_user_info(address)):
            raise malformed
        try:
            return {
                "connect_timeout": 10,
                "client_encoding": "utf8",
                **psycopg.conninfo.conninfo_to_dict(address),
            }
        except (psycopg.Error, UnicodeError):
            raise malformed from None

    def _cause(self, error: Exception) -> str:
        cause, password = (
            str(error).partition("\n")[0].rstrip("."),
            self._settings().get("password"),
        )
        return cause.replace(password, HIDDEN) if password else cause

    @field_validator("table")
    @classmethod
    def _is_a_plain_table(cls, table: str) -> str:
        # PostgreSQL cuts names at 63 bytes, and the visitors' table adds nine.
        if not re.fullmatch(r"([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,53}", table):
            raise ValueError("write table or schema.table, in up to 54 small letters, digits or _")
        return table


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
                pa_csv.write_csv(batch, text, pa_csv.WriteOptions(include_header=False))
                copy.write(text.getvalue().to_pybytes())

    @property
    def _identifier(self) -> sql.Identifier:
        return sql.Identifier(*self.name.split("."))

    def _ask(self, query: str) -> list[Any]:
        return [row[0] for row in self.connection.execute(query, [self._identifier.as_string()])]


class Tables:
    """The three tables of one delivery."""

    def __init__(self, connection: psycopg.Connection, delivery: Postgres) -> None:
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
        from evenhand.store.ownership import belongs_elsewhere, own_attempts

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

    def commit_and_vacuum(self, options: str) -> None:
        self.connection.commit()
        self.connection.autocommit = True
        self.connection.execute(
            self.lists.statement(f"VACUUM ({options}, TRUNCATE false) {{table}}")
        )


def _after_user_info(address: str) -> tuple[str, str]:
    """The host and the path, as libpq divides them."""
    authority, _, path = address.partition("://")[2].partition("?")[0].partition("/")
    return authority.partition("@")[2], path
