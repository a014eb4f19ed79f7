"""Turns a database's address into Spark's JDBC options, with the secrets kept out of the URL."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlencode

from evenhand.errors import InputError
from evenhand.ingest.settings import Origin

if TYPE_CHECKING:
    from airflow.sdk import Connection

POSTGRESQL = "postgresql"
# Without this, a driver would hold the whole table in memory.
FETCHED_ROWS = 10_000
# MySQL's driver ignores that without a cursor, and PgBouncer cannot keep a prepared statement.
DRIVER_OPTIONS = {"mysql": {"useCursorFetch": "true"}, POSTGRESQL: {"prepareThreshold": "0"}}
_ADDRESS = re.compile(
    r"(?:jdbc:)?(?P<kind>[a-z0-9]+)(?:\+\w+)?"
    r"(?:://(?:(?P<user>[^:/@;?]*)(?::(?P<password>[^/@?]*))?@)?(?P<place>[^@?;]+)(?P<rest>[?;].*)?"
    r"|:(?P<other>(?!//)[^?;]+)(?P<other_rest>[?;].*)?)"
)
_SECRET = r"(?i)user|\w*(password|secret|token)"


def options(origin: Origin) -> dict[str, str]:
    found = _address(origin)
    credentials = {name: unquote(found[name]) for name in ("user", "password") if found[name]}
    place, rest = found["place"] or found["other"], found["rest"] or found["other_rest"] or ""
    # SQL Server parts its settings by semicolons, and escapes nothing.
    opening, between, decoded = (";", ";", str) if rest.startswith(";") else ("?", "&", unquote)
    settings = []
    for name, equals, value in (x.partition("=") for x in filter(None, rest[1:].split(between))):
        if re.fullmatch(_SECRET, name):
            credentials[name] = decoded(value)
        else:
            settings.append(name + equals + value)
    url = (
        ("//" if found["place"] else "") + place + opening * bool(settings) + between.join(settings)
    )
    kind = POSTGRESQL if found["kind"] == "postgres" else found["kind"]
    driver = origin.driver or ("org.postgresql.Driver" if kind == POSTGRESQL else None)
    if driver is None:
        raise InputError(
            f"For a database that is not PostgreSQL, as that in {origin.url_variable}, set "
            "`driver` to its JDBC class, and add its jar to spark.jars."
        )
    mark = "`" if kind in ("mysql", "mariadb") else '"'
    needed = {name: x for name, x in DRIVER_OPTIONS.get(kind, {}).items() if name not in rest}
    return (needed | credentials) | {
        "url": f"jdbc:{kind}:{url}",
        "driver": driver,
        "dbtable": ".".join(f"{mark}{part}{mark}" for part in str(origin.table).split(".")),
        "fetchsize": str(FETCHED_ROWS),
        # A time without a zone is on the pipeline's clocks, and not on the JVM's.
        "preferTimestampNTZ": "true",
    }


def without_secrets(message: str, origin: Origin) -> str:
    """An error's text without the passwords, or the URL, which in Oracle's form can hold one."""
    for name, value in options(origin).items():
        if value and name != "user" and (name == "url" or re.fullmatch(_SECRET, name)):
            message = message.replace(value, "***")
    return message


def address_of(connection: Connection) -> str:
    """The address that an Airflow connection stands for. Its host may be a whole JDBC URL."""
    settings = {"user": connection.login, "password": connection.password}
    address = connection.host or ""
    if not address.startswith("jdbc:"):
        port = f":{connection.port}" if connection.port else ""
        address = f"{connection.conn_type}://{address}{port}/{quote(connection.schema or '')}"
        settings |= {k: v for k, v in connection.extra_dejson.items() if k.startswith("ssl")}
    settings = {name: value for name, value in settings.items() if value}
    # After a semicolon, `options` would take `&password=…` for part of the setting before it.
    if re.match(r"[^?]*;", address):
        if any(";" in str(value) for value in settings.values()):
            raise InputError(
                "schedule.source_connection has a URL that parts its settings by semicolons, so "
                "its login and password must not hold a semicolon."
            )
        return address + "".join(f";{name}={value}" for name, value in settings.items())
    query = urlencode(settings, quote_via=quote)
    return f"{address}{'&' if '?' in address else '?'}{query}" if query else address


def _address(origin: Origin) -> re.Match[str]:
    variable = origin.url_variable
    if not (address := os.environ.get(variable, "").strip()):
        raise InputError(f"{origin.table} needs its database's address in the variable {variable}.")
    if found := _ADDRESS.fullmatch(address):
        return found
    raise InputError(
        f"{variable} is neither a JDBC URL nor of the form "
        "postgresql://user:password@host/database, with any @, /, ? or % in the password "
        "percent-encoded."
    )
