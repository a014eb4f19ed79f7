"""The SQLite store that is used when MLFLOW_TRACKING_URI names no other."""

import fcntl
import tempfile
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
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder) / "mlflow.db"
        engine = sqlalchemy.create_engine(f"sqlite:///{database}")
        sqlalchemy.event.listen(
            engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF")
        )
        _initialize_tables(engine)
        engine.dispose()
        return database.read_bytes()
