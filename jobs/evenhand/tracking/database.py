"""The SQLite store that is used when MLFLOW_TRACKING_URI names no other."""

import fcntl
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from evenhand.errors import EvenhandError, cause_in
from evenhand.publish.mlflow.backend import ARTIFACTS, DATABASE, repoint_moved_home, sqlite_uri
from evenhand.storage import Location


def home_store_uri(home: Path) -> str:
    """The store's URI. It is made if it is missing, and follows a newer MLflow or a moved home."""
    database, migrated = home / DATABASE, home / f".mlflow-{version('mlflow-skinny')}"
    if not (database.exists() and migrated.exists()):
        home.mkdir(0o700, parents=True, exist_ok=True)
        # MLflow migrates in place, and a second process or a kill would leave that half done.
        with (home / ".mlflow.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not database.exists():
                Location.of(database).write_bytes(_empty_store())
            elif not migrated.exists():
                _migrate(database)
            migrated.touch()
    repoint_moved_home(home)
    return sqlite_uri(home)


def artifact_root(home: Path) -> Path:
    return home / ARTIFACTS


def _migrate(database: Path) -> None:
    """Has `mlflow db upgrade` work on a copy, which then takes the store's place in one step."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        MlflowClient(sqlite_uri(database.parent)).search_experiments(max_results=1)
        return
    except MlflowException as error:
        if "out-of-date database schema" not in str(error):
            return
    with tempfile.TemporaryDirectory(dir=database.parent) as folder:
        copy = Path(folder, DATABASE)
        _copy(database, copy)
        command = [sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_uri(copy.parent)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise EvenhandError(
                f"MLflow {version('mlflow-skinny')} cannot upgrade {database}, which is unchanged "
                f"({cause_in(done.stderr)}). If a newer MLflow wrote it, install that."
            )
        _copy(copy, database)


def _copy(source: Path, target: Path) -> None:
    """Copies a database in one transaction, so that whoever has either open is not harmed."""
    with (
        closing(sqlite3.connect(source, timeout=60)) as reading,
        closing(sqlite3.connect(target, timeout=60)) as writing,
    ):
        reading.backup(writing)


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
