"""Keeps a PostgreSQL table equal to the live lists."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from evenhand.config.publishing import Delivery
from evenhand.errors import EvenhandError, InputError
from evenhand.store.postgres_tables import Target
from evenhand.store.secrets import HIDDEN
from evenhand.store.versions import Store

LOCK = int.from_bytes(b"evenhand")


def connection_settings(delivery: Delivery) -> dict[str, Any]:
    address = os.environ.get(delivery.url_env)
    if not address:
        raise InputError(f"delivery needs PostgreSQL's address in the variable {delivery.url_env}.")
    # libpq's complaints quote pieces of the address, which may be pieces of the password.
    malformed = InputError(
        f"{delivery.url_env} is not of the form postgresql://user:password@host/database, "
        "with any @, / or % in the password percent-encoded."
    )
    if "://" in address and any("@" in part for part in _after_user_info(address)):
        raise malformed
    try:
        return {"connect_timeout": 10, "client_encoding": "utf8", **conninfo_to_dict(address)}
    except (psycopg.Error, UnicodeError):
        raise malformed from None


def require_deliverable(store: Store, delivery: Delivery, take_over: bool = False) -> None:
    """Raises what `deliver` would, short of an outage: lists go live without PostgreSQL too."""
    with suppress(psycopg.Error), _locked(delivery) as target:
        target.require_usable(store, store.root.name, take_over)


def deliver(store: Store, delivery: Delivery, take_over: bool = False) -> None:
    try:
        with _locked(delivery) as target:
            # Read under the lock, so the last run to deliver knows the newest truth.
            live = store.require()
            target.require_usable(store, live.manifest.pipeline, take_over)
            if target.holds()[1] == live.name and target.lists.has_rows():
                return
            target.fill(live)
            target.connection.commit()
            target.connection.autocommit = True
            tidy = target.lists.statement("VACUUM (ANALYZE, SKIP_LOCKED, TRUNCATE false) {table}")
            target.connection.execute(tidy)
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if password := connection_settings(delivery).get("password"):
            cause = cause.replace(password, HIDDEN)
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            cause += " (to make the tables, the role needs GRANT USAGE, CREATE ON SCHEMA)"
        raise EvenhandError(
            f"PostgreSQL ({delivery.url_env}) did not take the lists, so {delivery.table} stays "
            f"as it was until this is run again: {cause}."
        ) from None


@contextmanager
def _locked(delivery: Delivery) -> Iterator[Target]:
    """Begins a transaction that no other delivery overlaps."""
    with psycopg.connect(**connection_settings(delivery)) as connection:
        # Under a stricter level we would not see what the lock's last holder committed.
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
        yield Target(connection, delivery)


def _after_user_info(address: str) -> tuple[str, str]:
    """The host and the path, as libpq divides them."""
    authority, _, path = address.partition("://")[2].partition("?")[0].partition("/")
    return authority.partition("@")[2], path
