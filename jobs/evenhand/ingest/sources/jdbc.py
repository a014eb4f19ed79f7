"""Reads a database's table over JDBC, with the secrets kept out of URLs and messages."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlencode

from evenhand.deferred import F
from evenhand.errors import InputError
from evenhand.ingest.settings import Origin
from evenhand.spark.parquet import quoted

if TYPE_CHECKING:
    from airflow.sdk import Connection
    from pyspark.sql import Column, DataFrame, SparkSession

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
# The types of PostgreSQL that are fetched as text, and what Spark casts each to. None stands for
# the type that Spark would itself choose.
_CAST_TO = {
    "numeric": None,
    "date": "date",
    "timestamp without time zone": "timestamp_ntz",
    "timestamp with time zone": "timestamp",
    "time without time zone": "string",
    "time with time zone": "string",
    "money": "string",
}
# A column of a domain has the type that the domain is built on.
_COLUMN_TYPES = """
    SELECT attname::text, format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL) AS type
    FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
    WHERE attrelid = '{table}'::regclass AND attnum > 0
"""


def options(origin: Origin) -> dict[str, str]:
    """Returns the options of Spark's JDBC source, from the address in the environment."""
    address = _parse_address(origin)
    credentials = {name: unquote(address[name]) for name in ("user", "password") if address[name]}
    url = f"//{address['place']}" if address["place"] else address["other"]
    rest = address["rest"] or address["other_rest"] or ""
    # SQL Server separates its settings by semicolons, and escapes nothing.
    opening, between, decoded = (";", ";", str) if rest.startswith(";") else ("?", "&", unquote)
    settings = []
    for setting in filter(None, rest[1:].split(between)):
        name, _, value = setting.partition("=")
        if re.fullmatch(_SECRET, name):
            credentials[name] = decoded(value)
        else:
            settings.append(setting)
    url += opening + between.join(settings) if settings else ""
    kind = POSTGRESQL if address["kind"] == "postgres" else address["kind"]
    driver = origin.driver or ("org.postgresql.Driver" if kind == POSTGRESQL else None)
    if driver is None:
        raise InputError(
            f"For a database that is not PostgreSQL, as that in {origin.url_variable}, set "
            "`driver` to its JDBC class, and add its jar to spark.jars."
        )
    quoting = "`{}`" if kind in ("mysql", "mariadb") else '"{}"'
    needed = {key: value for key, value in DRIVER_OPTIONS.get(kind, {}).items() if key not in rest}
    return (needed | credentials) | {
        "url": f"jdbc:{kind}:{url}",
        "driver": driver,
        "dbtable": ".".join(map(quoting.format, str(origin.table).split("."))),
        "fetchsize": str(FETCHED_ROWS),
        # A time without a zone is on the pipeline's clocks, and not on the JVM's.
        "preferTimestampNTZ": "true",
    }


def without_secrets(message: str, origin: Origin) -> str:
    """Returns an error's text without passwords or the URL, which for Oracle can hold one."""
    for name, value in options(origin).items():
        if value and name != "user" and (name == "url" or re.fullmatch(_SECRET, name)):
            message = message.replace(value, "***")
    return message


def address_of(connection: Connection) -> str:
    """Returns the address that an Airflow connection stands for. Its host may be a JDBC URL."""
    settings = {"user": connection.login, "password": connection.password}
    address = connection.host or ""
    if not address.startswith("jdbc:"):
        port = f":{connection.port}" if connection.port else ""
        address = f"{connection.conn_type}://{address}{port}/{quote(connection.schema or '')}"
        extras = connection.extra_dejson
        settings |= {key: extras[key] for key in extras if key.startswith("ssl")}
    settings = {name: value for name, value in settings.items() if value}
    # After a semicolon, `options` would take `&password=…` for part of the setting before it.
    if re.match(r"[^?]*;", address):
        if any(";" in str(value) for value in settings.values()):
            raise InputError(
                "schedule.source_connection has a URL that separates its settings by semicolons, "
                "so its login and password must not hold a semicolon."
            )
        return address + "".join(f";{name}={value}" for name, value in settings.items())
    query = urlencode(settings, quote_via=quote)
    return f"{address}{'&' if '?' in address else '?'}{query}" if query else address


def _parse_address(origin: Origin) -> re.Match[str]:
    variable = origin.url_variable
    if not (address := os.environ.get(variable, "").strip()):
        raise InputError(f"{origin.table} needs its database's address in the variable {variable}.")
    if match := _ADDRESS.fullmatch(address):
        return match
    raise InputError(
        f"{variable} is neither a JDBC URL nor of the form "
        "postgresql://user:password@host/database, with any @, /, ? or % in the password "
        "percent-encoded."
    )


def read_postgres(
    spark: SparkSession, jdbc_options: Mapping[str, str]
) -> tuple[DataFrame, dict[str, Column]]:
    """Reads a table of PostgreSQL, including the columns that Spark's JDBC source gets wrong.

    That fails on a `NaN` in a `numeric` and on an `infinity` in a time. Spark 3.5 also takes a
    `timestamptz` for a time without a zone, and sends conditions on such times unquoted. So these
    columns are fetched as text and cast by Spark, which makes null of what it cannot hold.

    Returns:
        The table, and by name the text behind each column that was cast. PostgreSQL evaluates a
        comparison of such text with a constant itself, in the column's type and with its indexes.
    """

    def load(**changed: str) -> DataFrame:
        return spark.read.format("jdbc").options(**{**jdbc_options, **changed}).load()

    spark_types = dict(load().dtypes)
    query = _COLUMN_TYPES.format(table=jdbc_options["dbtable"].replace("'", "''"))
    casts = {}
    for name, column_type in load(dbtable=f"({query}) AS columns").collect():
        if (element := column_type.removesuffix("[]")) in _CAST_TO:
            target = _CAST_TO[element] or spark_types[name].replace("array<", "").replace(">", "")
            casts[name] = target + column_type.removeprefix(element)
    stored = load(customSchema=", ".join(f"{quoted(name)} string" for name in casts))
    texts = {name: stored[quoted(name)] for name in casts}
    frame = stored.withColumns({name: _cast(name, casts[name]) for name in casts})
    return frame, texts


def _cast(name: str, target: str) -> Column:
    if (element := target.removesuffix("[]")) == target:
        return F.expr(f"try_cast({quoted(name)} AS {target})")
    elements = f"""regexp_extract_all({quoted(name)}, '[^{{}},"]+', 0)"""
    return F.expr(f"transform({elements}, x -> try_cast(nullif(x, 'NULL') AS {element}))")
