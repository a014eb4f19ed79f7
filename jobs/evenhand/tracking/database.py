"""The SQLite store that is used when MLFLOW_TRACKING_URI names no other."""

import fcntl
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from evenhand.storage import Location
from evenhand.tracking.moving import ARTIFACTS, DATABASE, follow_move, sqlite_uri


def default_store(home: Path) -> str:
    """Its URI. The store is made if it is missing, and repointed if the home has moved."""
    database = home / DATABASE
    if not database.exists():
        home.mkdir(0o700, parents=True, exist_ok=True)
        # MLflow migrates in place, and a second process or a kill would leave that half done.
        with (home / ".mlflow.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not database.exists():
                Location.of(database).write_bytes(_empty_store())
    follow_move(home)
    return sqlite_uri(home)


def artifact_root(home: Path) -> Path:
    return home / ARTIFACTS


def _empty_store() -> bytes:
    from mlflow import MlflowClient
    from sqlalchemy import Connection, Engine, event

    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder) / DATABASE
        engines = set()

        def skip_syncing(connection: Connection) -> None:
            """Each of MLflow's many migrations would wait for the disk, for a scratch file."""
            if connection.engine.url.database == str(database):
                engines.add(connection.engine)
                connection.connection.cursor().execute("PRAGMA synchronous = OFF")

        event.listen(Engine, "engine_connect", skip_syncing)
        try:
            # The first use of a database makes its tables.
            MlflowClient(f"sqlite:///{database}").search_experiments(max_results=1)
        finally:
            event.remove(Engine, "engine_connect", skip_syncing)
            for engine in engines:
                engine.dispose()
        # Whoever opens the store first makes "Default" again, with its own folder for artifacts.
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.execute("DELETE FROM experiments")
        return database.read_bytes()
