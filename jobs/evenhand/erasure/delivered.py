"""Deletes erased users' lists from PostgreSQL."""

from collections.abc import Sequence

import psycopg
from psycopg import sql

from evenhand.config.publishing import Delivery
from evenhand.errors import EvenhandError
from evenhand.store.postgres import LOCK, connection_settings
from evenhand.store.secrets import HIDDEN


def erase_delivered(pipeline: str, delivery: Delivery, users: Sequence[str]) -> int:
    """Returns how many rows it deleted, from every table of the schema that the pipeline filled.

    Call it once the versions are clean. A delivery holds the same lock while it reads them, so
    it either ends before this begins or finds the users gone.
    """
    settings = connection_settings(delivery)
    *schema, _ = delivery.table.split(".")
    try:
        with psycopg.connect(**settings, autocommit=True) as connection:
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            deleted = 0
            with connection.transaction():
                connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
                tables = _tables_of(connection, schema, pipeline)
                for table in tables:
                    delete = sql.SQL("DELETE FROM {} WHERE user_id = ANY(%s)").format(table)
                    deleted += connection.execute(delete, [list(users)]).rowcount
            for table in tables:
                # The planner's statistics keep sample ids until the table is analysed again.
                connection.execute(sql.SQL("VACUUM (ANALYZE, TRUNCATE false) {}").format(table))
            return deleted
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if password := settings.get("password"):
            cause = cause.replace(password, HIDDEN)
        raise EvenhandError(f"PostgreSQL ({delivery.url_env}) failed: {cause}.") from None


def _tables_of(
    connection: psycopg.Connection, schema: list[str], pipeline: str
) -> list[sql.Identifier]:
    def exists(table: sql.Identifier) -> bool:
        found = connection.execute("SELECT to_regclass(%s)", [table.as_string()]).fetchone()
        return found != (None,)

    ledger = sql.Identifier(*schema, "evenhand_live")
    if not exists(ledger):
        return []
    query = sql.SQL("SELECT table_name FROM {} WHERE pipeline = %s").format(ledger)
    names = connection.execute(query, [pipeline]).fetchall()
    return list(filter(exists, (sql.Identifier(*schema, name) for (name,) in names)))
