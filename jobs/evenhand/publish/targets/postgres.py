"""Keeps PostgreSQL tables equal to the live lists."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from pydantic import field_validator

from evenhand.config.delivery import Target
from evenhand.deferred import psycopg
from evenhand.errors import EvenhandError, InputError
from evenhand.publish.safe_text import HIDDEN
from evenhand.publish.targets.delivery import ignoring_outages
from evenhand.settings import Variable

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.publish.targets.postgres_tables import Tables
    from evenhand.publish.versions import Version, VersionStore
    from evenhand.recommend.shelves import Shelf
    from evenhand.spark.tasks import Workers

LOCK = int.from_bytes(b"evenhand")
# PostgreSQL cuts longer names.
MAX_NAME = 63
# libpq gives a failed login no error code. These are its words, the server's and PgBouncer's.
REFUSED_LOGIN = (
    r"authentication failed|no password supplied|does not exist|no such (database|user)|"
    r"pg_hba\.conf|permission denied|not permitted to log in|does not support SSL|"
    r"certificate verify failed|does not match host name|invalid \w+ value|session is read-only"
)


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
        self,
        store: VersionStore,
        take_over: bool = False,
        shelves: Mapping[str, Shelf] | None = None,
        has_reasons: bool = False,
    ) -> None:
        from evenhand.publish.files import PUBLISHED_SCHEMA
        from evenhand.recommend.shelves import MAIN

        planned = {
            name: [x.key_column, *PUBLISHED_SCHEMA.names[1:]] for name, x in (shelves or {}).items()
        }
        planned[MAIN] = [*PUBLISHED_SCHEMA.names, *["because"] * has_reasons]
        with ignoring_outages(), self._locked("cannot be used") as tables:
            tables.require_usable(store, store.root.name, take_over, planned)
            tables.rehearse(planned)

    def holds(self, store: VersionStore, version: Version) -> bool:
        with self._tables("cannot be read") as tables:
            return tables.are_whole(version)

    def deliver(
        self, store: VersionStore, take_over: bool = False, workers: Workers | None = None
    ) -> None:
        failure = f"did not take the lists, so {self.table} stays as it was until this is run again"
        with self._locked(failure) as tables:
            # Read under the lock, so the last run to deliver knows the newest truth.
            live = store.require_published()
            published = {name: x.schema().names for name, x in live.files.all_lists().items()}
            tables.require_usable(store, live.manifest.pipeline, take_over, published)
            added = [tables.of(name, own)[0].add_reasons() for name, own in published.items()]
            if not any(added) and not tables.are_whole(live):
                tables.fill(live)
                tables.commit_and_vacuum(live.manifest.pipeline, "ANALYZE, SKIP_LOCKED")
        # A new column locks readers out until it is committed, so the rows follow afterwards.
        if any(added):
            self.deliver(store, take_over)

    def erase(self, store: VersionStore, users: Sequence[str]) -> int:
        """Deletes the users' rows, and returns how many there were.

        A delivery takes the same lock, so it either ends first or finds the users gone.
        """
        from evenhand.publish.ownership import owned_versions
        from evenhand.recommend.shelves import MAIN

        with self._locked(f"did not erase the users from {self.table}") as tables:
            pipeline, version = tables.last_delivery()
            if pipeline is None and tables.of(MAIN)[0].has_rows():
                raise tables.written_by_another(MAIN)
            if pipeline != store.root.name:
                return 0
            if version not in owned_versions(store):
                raise EvenhandError(f"{self.table} is another home's; erase from there.")
            every = [table for own in tables.delivered(pipeline).values() for table in own]
            deleted = sum(table.erase(users) for table in every)
            tables.commit_and_vacuum(pipeline, "ANALYZE")
            if stale := [table.name for table in every if table.has_statistics_on(users)]:
                raise EvenhandError(
                    "The users' rows are deleted, but PostgreSQL's statistics (pg_stats) still "
                    f"hold an erased id, because this role could not analyse {', '.join(stale)}. "
                    f"Have the owner run `VACUUM ANALYZE {', '.join(stale)}`, then repeat this."
                )
            return deleted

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
    def _locked(self, failure: str) -> Iterator[Tables]:
        """Begins a transaction that no other delivery overlaps."""
        with self._tables(failure) as tables:
            tables.connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
            yield tables

    @contextmanager
    def _tables(self, failure: str) -> Iterator[Tables]:
        """Connects. An error becomes one message, which says `failure` of PostgreSQL."""
        from evenhand.publish.targets.postgres_tables import Tables

        try:
            # Behind PgBouncer, the next transaction may be in a session with other statements.
            with psycopg.connect(**self._settings(), prepare_threshold=None) as connection:
                # Under a stricter level we would not see what the lock's last holder committed.
                connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
                yield Tables(connection, self.table)
        except psycopg.Error as error:
            cause = self._cause(error)
            if isinstance(
                error, psycopg.errors.InsufficientPrivilege | psycopg.errors.InvalidSchemaName
            ):
                cause += " (to make the tables, the role needs GRANT USAGE, CREATE ON SCHEMA)"
            raise (InputError if _is_refusal(error) else EvenhandError)(
                f"PostgreSQL ({self.url_env}) {failure}: {cause}."
            ) from None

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


def _is_refusal(error: psycopg.Error) -> bool:
    """Whether the error will come again until somebody changes a setting or a right."""
    if error.sqlstate is None:
        return bool(re.search(REFUSED_LOGIN, str(error)))
    lasting = (
        psycopg.ProgrammingError,
        psycopg.NotSupportedError,
        psycopg.errors.ReadOnlySqlTransaction,
        psycopg.errors.ObjectNotInPrerequisiteState,
    )
    return isinstance(error, lasting)


def _after_user_info(address: str) -> tuple[str, str]:
    """The host and the path, as libpq divides them."""
    authority, _, path = address.partition("://")[2].partition("?")[0].partition("/")
    return authority.partition("@")[2], path
