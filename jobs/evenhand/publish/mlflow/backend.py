"""Keeps MLflow's paths inside a home that was moved or copied.

MLflow stores absolute paths and has no call that changes them, so this edits its tables.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from evenhand.errors import EvenhandError

if TYPE_CHECKING:
    from sqlalchemy import Connection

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
