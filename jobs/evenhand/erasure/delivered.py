"""Deletes erased users' lists from PostgreSQL."""

from collections.abc import Sequence

import psycopg

from evenhand.config.publishing import Delivery
from evenhand.errors import EvenhandError
from evenhand.store.ownership import own_attempts
from evenhand.store.postgres import LOCK, connection_settings
from evenhand.store.postgres_tables import Target
from evenhand.store.secrets import HIDDEN
from evenhand.store.versions import Store


def erase_delivered(store: Store, delivery: Delivery, users: Sequence[str]) -> int:
    """Returns how many rows it deleted.

    Call it once the versions are clean. A delivery holds the same lock while it reads them, so
    it either ends before this begins or finds the users gone.
    """
    settings = connection_settings(delivery)
    try:
        with psycopg.connect(**settings, autocommit=True) as connection:
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            target = Target(connection, delivery)
            with connection.transaction():
                connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
                pipeline, version = target.holds()
                if pipeline != store.root.name or not target.lists.exists():
                    return 0
                if version not in own_attempts(store):
                    raise EvenhandError(f"{delivery.table} is another home's; erase from there.")
                delete = target.lists.statement("DELETE FROM {table} WHERE user_id = ANY(%s)")
                deleted = connection.execute(delete, [list(users)]).rowcount
            # The planner's statistics keep sample ids until the table is analysed again.
            connection.execute(target.lists.statement("VACUUM (ANALYZE, TRUNCATE false) {table}"))
            return deleted
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if password := settings.get("password"):
            cause = cause.replace(password, HIDDEN)
        raise EvenhandError(
            f"{delivery.table} ({delivery.url_env}) was not cleaned: {cause}."
        ) from None
