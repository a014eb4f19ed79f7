"""Keeps PostgreSQL tables equal to the live lists."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal

from pydantic import field_validator

from evenhand.config.base import Variable
from evenhand.config.delivery import Target
from evenhand.deferred import psycopg
from evenhand.errors import EvenhandError, InputError
from evenhand.store.secrets import HIDDEN

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.config.shelves import Shelf
    from evenhand.delivery.postgres_tables import Tables
    from evenhand.spark.workers import Workers
    from evenhand.store.versions import Store

LOCK = int.from_bytes(b"evenhand")
# PostgreSQL cuts longer names.
MAX_NAME = 63


class Postgres(Target):
    title = "PostgreSQL"

    type: Literal["postgres"] = "postgres"
    table: str
    url_env: Variable = "EVENHAND_POSTGRES_URL"

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        for name in shelves:
            if len(f"{self.table.rpartition('.')[2]}_{name}_visitors") > MAX_NAME:
                raise ValueError(f"shelves.{name} and delivery.table make too long a table's name")

    def require_usable(
        self, store: Store, take_over: bool = False, shelves: Mapping[str, Shelf] | None = None
    ) -> None:
        from evenhand.store.files import LISTS, MAIN

        planned = {name: [x.key_column, *LISTS.names[1:]] for name, x in (shelves or {}).items()}
        with suppress(psycopg.Error), self._locked() as tables:
            tables.require_usable(store, store.root.name, take_over, {MAIN: LISTS.names} | planned)

    def deliver(
        self, store: Store, take_over: bool = False, workers: Workers | None = None
    ) -> None:
        try:
            with self._locked() as tables:
                # Read under the lock, so the last run to deliver knows the newest truth.
                live = store.require()
                published = {name: x.schema().names for name, x in live.files.all_lists().items()}
                tables.require_usable(store, live.manifest.pipeline, take_over, published)
                added = [tables.of(name, own)[0].add_reasons() for name, own in published.items()]
                is_whole = all(tables.of(name)[0].has_rows() for name in published)
                if not any(added) and (tables.holds()[1] != live.name or not is_whole):
                    tables.fill(live)
                    tables.commit_and_vacuum(live.manifest.pipeline, "ANALYZE, SKIP_LOCKED")
            # A new column locks readers out until it is committed, so the rows follow afterwards.
            if any(added):
                self.deliver(store, take_over)
        except psycopg.Error as error:
            cause = self._cause(error)
            if isinstance(error, psycopg.errors.InsufficientPrivilege):
                cause += " (to make the tables, the role needs GRANT USAGE, CREATE ON SCHEMA; "
                cause += "only a table's owner can add its column `because text`)"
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
                if pipeline != store.root.name:
                    return 0
                if version not in own_attempts(store):
                    raise EvenhandError(f"{self.table} is another home's; erase from there.")
                every = (table for own in tables.delivered(pipeline).values() for table in own)
                deleted = sum(table.erase(users) for table in every)
                # The planner's statistics keep sample ids until the table is analysed again.
                tables.commit_and_vacuum(pipeline, "ANALYZE")
                return deleted
        except psycopg.Error as error:
            raise EvenhandError(
                f"{self.table} ({self.url_env}) was not cleaned: {self._cause(error)}."
            ) from None

    def variables_for(self, connection: Connection) -> dict[str, str]:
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
        given = {key: value for key, value in settings.items() if value}
        return {self.url_env: psycopg.conninfo.make_conninfo("", **given)}

    @contextmanager
    def _locked(self) -> Iterator[Tables]:
        """Begins a transaction that no other delivery overlaps."""
        from evenhand.delivery.postgres_tables import Tables

        with psycopg.connect(**self._settings()) as connection:
            # Under a stricter level we would not see what the lock's last holder committed.
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
            yield Tables(connection, self.table)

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


def _after_user_info(address: str) -> tuple[str, str]:
    """The host and the path, as libpq divides them."""
    authority, _, path = address.partition("://")[2].partition("?")[0].partition("/")
    return authority.partition("@")[2], path
