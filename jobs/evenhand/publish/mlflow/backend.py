"""Which MLflow servers can be used. This imports no MLflow, so a run can ask before it starts.

Keeps MLflow's paths inside a home that was moved or copied.

MLflow stores absolute paths and has no call that changes them, so this edits its tables.

The SQLite store that is used when MLFLOW_TRACKING_URI names no other.
"""

import fcntl
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from evenhand.errors import EvenhandError, InputError, cause_in
from evenhand.storage import Location

if TYPE_CHECKING:
    from sqlalchemy import Connection


_DATABRICKS = r"databricks|uc:|https?://[^/]*\.(databricks\.com|azuredatabricks\.net)"


def check_mlflow_server() -> None:
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if re.match(_DATABRICKS, os.environ.get(name, "")):
            raise InputError(
                f"{name} names Databricks or Unity Catalog, which take neither Evenhand's names "
                "for experiments nor its searches: name an open-source MLflow server, or unset it."
            )


DATABASE, ARTIFACTS = "mlflow.db", "mlflow.artifacts"
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_IN_A_HOME = re.compile(rf"file://(?P<home>.*)/{re.escape(ARTIFACTS)}/(?P<rest>.+)")


def sqlite_uri(home: Path, name: str = DATABASE) -> str:
    return "sqlite:///" + str(home / name).replace("%", "%25").replace("?", "%3F")


def is_database(uri: str) -> bool:
    return uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))


def other_home(uri: str, home: Path) -> Path | None:
    """The home that an artifact's `uri` lies in, unless that is `home` or none at all."""
    found = _IN_A_HOME.fullmatch(uri)
    theirs = Path(unquote(found["home"])) if found else home
    return None if theirs.resolve() == home.resolve() else theirs


def repoint_moved_home(home: Path) -> None:
    """Repoints the home's own store, if it names the place that the home has come from."""
    if not (home / DATABASE).exists():
        return

    def has_come_along(uri: str) -> bool:
        # Another home may log to this store too, and its files stay where they are.
        return _path(_within(home, uri)).exists() or not _path(uri).exists()

    try:
        with closing(sqlite3.connect(home / DATABASE, timeout=60)) as database:
            found = database.execute("SELECT name, artifact_location FROM experiments").fetchall()
    except sqlite3.Error as error:
        raise EvenhandError(f"MLflow's store {home / DATABASE} cannot be read: {error}.") from None
    origins = {
        name: origin
        for name, uri in found
        if (origin := other_home(uri, home)) and has_come_along(uri)
    }
    if origins:
        from evenhand.publish.ownership import note_origin
        from evenhand.storage import Location

        for name, origin in origins.items():
            note_origin(Location.of(home / name), Location.of(origin / name))
        _repoint(sqlite_uri(home), home, has_come_along)


def bring_home(database: str, experiment_folder: str, home: Path) -> None:
    """Has an experiment in any database keep its files in `home`: new ones, and those it holds."""

    def is_ours(uri: str) -> bool:
        is_held = uri.startswith(f"{experiment_folder}/") and _path(_within(home, uri)).exists()
        return uri == experiment_folder or is_held

    _repoint(database, home, is_ours)


def _repoint(database: str, home: Path, wanted: Callable[[str], bool]) -> None:
    import sqlalchemy as sa

    origins = set()
    with _transaction(database) as connection:
        for name, field in PATH_COLUMNS:
            table = sa.table(name, column := sa.column(field, sa.Text))
            for uri in connection.scalars(sa.select(column).distinct()).all():
                if uri and (origin := other_home(uri, home)) and wanted(uri):
                    origins.add(origin)
                    moved = {field: _within(home, uri)}
                    connection.execute(table.update().where(column == uri).values(moved))
        # The snippets on the models' pages name the home's own store.
        for origin in origins if database == sqlite_uri(home) else ():
            for name in ("registered_models", "model_versions"):
                table = sa.table(name, column := sa.column("description", sa.Text))
                snippet = sa.func.replace(column, sqlite_uri(origin), database)
                connection.execute(table.update().values(description=snippet))


@contextmanager
def _transaction(database: str) -> Iterator["Connection"]:
    from sqlalchemy import NullPool, create_engine
    from sqlalchemy.exc import DBAPIError

    try:
        with create_engine(database, poolclass=NullPool).begin() as connection:
            yield connection
    except DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise EvenhandError(f"MLflow's paths cannot follow the home's move: {cause}.") from None


def _within(home: Path, uri: str) -> str:
    return _IN_A_HOME.sub(lambda found: f"{(home / ARTIFACTS).as_uri()}/{found['rest']}", uri)


def _path(uri: str) -> Path:
    return Path(unquote(uri.removeprefix("file://")))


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


def mlflow_url(experiment: str, run_id: str, artifact: str | None = None) -> str | None:
    """A run's page, if the environment names a server that a browser can open."""
    server = os.environ.get("EVENHAND_MLFLOW_URL") or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not server.startswith("http"):
        return None
    server = re.sub(r"(?<=://).*@", "", server).partition("?")[0].rstrip("/")
    page = f"{server}/#/experiments/{experiment}/runs/{run_id}"
    return page if artifact is None else f"{page}/artifacts/{artifact}"
