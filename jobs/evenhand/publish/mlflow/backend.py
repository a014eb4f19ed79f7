"""Which MLflow store is used: the one that MLFLOW_TRACKING_URI names, or SQLite in the home.

This module also creates and upgrades the home's store, and repoints its paths after a move.
"""

import fcntl
import logging
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from urllib.parse import unquote

from evenhand.deferred import mlflow
from evenhand.errors import EvenhandError, InputError, cause_in
from evenhand.storage import Location

# The names of the home's store, and of its folder of artifacts.
DATABASE, ARTIFACTS = "mlflow.db", "mlflow.artifacts"

_ENVIRONMENT_DEFAULTS = {
    # By default a server that is down is tried for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    # MLflow would print the server's address, password and all, into the output of --json.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # Otherwise a model takes along the pyproject.toml of the working directory.
    "MLFLOW_UV_AUTO_DETECT": "false",
}
_DATABRICKS = r"databricks|uc:|https?://[^/]*\.(databricks\.com|azuredatabricks\.net)"


def import_mlflow() -> None:
    """Imports MLflow with the settings that Evenhand needs, some of which it reads on import."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # MLflow logs the stack trace of each error of its database, such as a full disk, and then
    # raises the error. This is a filter, because MLflow resets its loggers' levels on import.
    logging.getLogger("mlflow.store.db.utils").addFilter(_has_no_stack_trace)
    import_module("mlflow")


def _has_no_stack_trace(record: logging.LogRecord) -> bool:
    return not record.exc_info


def check_mlflow_server() -> None:
    """Raises if the environment names a kind of MLflow server that Evenhand cannot use."""
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if re.match(_DATABRICKS, os.environ.get(name, "")):
            raise InputError(
                f"{name} names Databricks or Unity Catalog, which take neither Evenhand's names "
                "for experiments nor its searches: name an open-source MLflow server, or unset it."
            )


def mlflow_url(experiment: str, run_id: str, artifact: str | None = None) -> str | None:
    """Returns the page of a run or of its artifact, or None if there is no server to browse."""
    server = os.environ.get("EVENHAND_MLFLOW_URL") or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not server.startswith("http"):
        return None
    server = re.sub(r"(?<=://).*@", "", server).partition("?")[0].rstrip("/")
    page = f"{server}/#/experiments/{experiment}/runs/{run_id}"
    return page if artifact is None else f"{page}/artifacts/{artifact}"


def is_database(uri: str) -> bool:
    """Whether a tracking URI names a database directly, and not a server."""
    return uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))


def sqlite_uri(folder: Path, name: str = DATABASE) -> str:
    return "sqlite:///" + str(folder / name).replace("%", "%25").replace("?", "%3F")


def artifact_root(home: Path) -> Path:
    """Returns the folder that holds the artifacts of runs which are logged without a server."""
    return home / ARTIFACTS


# The home's own store


def home_store_uri(home: Path) -> str:
    """Returns the URI of the home's store, once it is created, upgraded or repointed as needed."""
    _create_or_upgrade(home)
    repoint_moved_home(home)
    return sqlite_uri(home)


def _create_or_upgrade(home: Path) -> None:
    database, upgraded = home / DATABASE, home / f".mlflow-{version('mlflow-skinny')}"
    if database.exists() and upgraded.exists():
        return
    import_mlflow()
    home.mkdir(0o700, parents=True, exist_ok=True)
    # MLflow migrates a database in place, and a second process or a kill would leave that half
    # done. So one process at a time works on a temporary file.
    with (home / ".mlflow.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not database.exists():
            Location.of(database).write_bytes(_empty_database())
        elif not upgraded.exists() and _has_other_schema(home):
            _upgrade(database)
        upgraded.touch()


def _empty_database() -> bytes:
    from sqlalchemy import Connection, Engine, event

    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, DATABASE)

        def skip_syncing(connection: Connection) -> None:
            """Spares each of MLflow's many migrations the wait for the disk."""
            if connection.engine.url.database == str(database):
                connection.connection.cursor().execute("PRAGMA synchronous = OFF")

        event.listen(Engine, "engine_connect", skip_syncing)
        try:
            # The first use of a database creates its tables.
            mlflow.MlflowClient(sqlite_uri(Path(folder))).search_experiments(max_results=1)
        finally:
            event.remove(Engine, "engine_connect", skip_syncing)
        return database.read_bytes()


def _has_other_schema(home: Path) -> bool:
    """Whether the store was written by a version of MLflow that has other tables."""
    try:
        mlflow.MlflowClient(sqlite_uri(home)).search_experiments(max_results=1)
    except mlflow.MlflowException as error:
        return "out-of-date database schema" in str(error)
    return False


def _upgrade(database: Path) -> None:
    """Runs `mlflow db upgrade` on a copy, which then replaces the store in one transaction."""
    with tempfile.TemporaryDirectory(dir=database.parent) as folder:
        copy = Path(folder, DATABASE)
        _copy_database(database, copy)
        command = [sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_uri(copy.parent)]
        upgrade = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if upgrade.returncode:
            raise EvenhandError(
                f"MLflow {version('mlflow-skinny')} cannot upgrade {database}, which is unchanged "
                f"({cause_in(upgrade.stderr)}). If a newer MLflow wrote it, install that."
            )
        _copy_database(copy, database)


def _copy_database(source: Path, destination: Path) -> None:
    """Copies a database with SQLite's backup, which is safe while others have either one open."""
    with (
        closing(sqlite3.connect(source, timeout=60)) as reading,
        closing(sqlite3.connect(destination, timeout=60)) as writing,
    ):
        reading.backup(writing)


# Moved and copied homes
#
# MLflow stores absolute paths, and has no call that changes one. Logging everything again would
# renumber the model's versions and cut the earlier runs off from their artifacts. So the paths are
# rewritten in these columns. Nothing else in Evenhand writes to MLflow's tables.
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_ARTIFACT_IN_A_HOME = re.compile(rf"file://(?P<home>.*)/{re.escape(ARTIFACTS)}/(?P<rest>.+)")


def other_home(uri: str, home: Path) -> Path | None:
    """Returns the home that an artifact's URI lies in, unless that is `home` or no home at all."""
    match = _ARTIFACT_IN_A_HOME.fullmatch(uri)
    artifact_home = Path(unquote(match["home"])) if match else home
    return None if artifact_home.resolve() == home.resolve() else artifact_home


def repoint_moved_home(home: Path) -> None:
    """Repoints the paths in the home's store, if they name the place that the home came from."""

    def has_moved_along(uri: str) -> bool:
        # Another home may log to this store too, and its files stay where they are.
        return _exists(_in_home(uri, home)) or not _exists(uri)

    origins = {
        name: origin
        for name, uri in _experiment_folders(home)
        if (origin := other_home(uri, home)) and has_moved_along(uri)
    }
    if not origins:
        return
    from evenhand.publish.ownership import migrate_0_1_owner_record

    for name, origin in origins.items():
        migrate_0_1_owner_record(Location.of(home / name), Location.of(origin / name))
    _create_or_upgrade(home)
    # The paths come last, so that a repeat after a crash still sees that the home has moved.
    for origin in set(origins.values()):
        _repoint_descriptions(origin, home)
    _repoint_paths(sqlite_uri(home), home, has_moved_along)


def repoint_experiment(database_uri: str, experiment_folder: str, home: Path) -> None:
    """Makes an experiment keep its new artifacts in `home`, and find those that `home` has."""

    def belongs_here(uri: str) -> bool:
        is_inside = uri.startswith(f"{experiment_folder}/")
        return uri == experiment_folder or (is_inside and _exists(_in_home(uri, home)))

    _repoint_paths(database_uri, home, belongs_here)


def _experiment_folders(home: Path) -> list[tuple[str, str]]:
    """Reads each experiment's name and artifact URI.

    This runs after every command, so it uses sqlite3 and not MLflow, which takes seconds to import.
    """
    if not (home / DATABASE).exists():
        return []
    try:
        with closing(sqlite3.connect(home / DATABASE, timeout=60)) as database:
            return database.execute("SELECT name, artifact_location FROM experiments").fetchall()
    except sqlite3.Error as error:
        raise EvenhandError(f"MLflow's store {home / DATABASE} cannot be read: {error}.") from None


def _repoint_descriptions(origin: Path, home: Path) -> None:
    """Changes the store's URI in the example code on the pages of models and their versions."""
    import_mlflow()
    old_uri, new_uri = sqlite_uri(origin), sqlite_uri(home)
    try:
        client = mlflow.MlflowClient(new_uri, new_uri)
        for model in client.search_registered_models():
            if old_uri in (text := model.description or ""):
                client.update_registered_model(model.name, text.replace(old_uri, new_uri))
        for model_version in client.search_model_versions():
            if old_uri in (text := model_version.description or ""):
                new_text = text.replace(old_uri, new_uri)
                client.update_model_version(model_version.name, model_version.version, new_text)
    except mlflow.MlflowException as error:
        raise _cannot_repoint(error) from None


def _repoint_paths(database_uri: str, home: Path, should_move: Callable[[str], bool]) -> None:
    """Moves the chosen URIs from other homes into `home`, in one transaction."""
    import sqlalchemy as sa

    try:
        with sa.create_engine(database_uri, poolclass=sa.NullPool).begin() as connection:
            for table_name, column_name in _PATH_COLUMNS:
                table = sa.table(table_name, column := sa.column(column_name, sa.Text))
                for uri in connection.scalars(sa.select(column).distinct()).all():
                    if uri and other_home(uri, home) and should_move(uri):
                        moved = {column_name: _in_home(uri, home)}
                        connection.execute(table.update().where(column == uri).values(moved))
    except sa.exc.DBAPIError as error:
        raise _cannot_repoint(error.orig) from None


def _cannot_repoint(error: BaseException | None) -> EvenhandError:
    cause = str(error).partition("\n")[0]
    return EvenhandError(f"The home has moved, but MLflow's paths could not be changed: {cause}.")


def _in_home(uri: str, home: Path) -> str:
    """Returns the URI that an artifact of another home has in this one."""
    root = artifact_root(home).as_uri()
    return _ARTIFACT_IN_A_HOME.sub(lambda match: f"{root}/{match['rest']}", uri)


def _exists(file_uri: str) -> bool:
    return Path(unquote(file_uri.removeprefix("file://"))).exists()
