"""Masks erased users in the SQLite databases under the home, and leaves no old copy of a row."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from evenhand.erasure.logs import LogMasker
from evenhand.errors import EvenhandError

WAIT_SECONDS = 60


def mask_cells(database: Path, tables: tuple[str, ...], masker: LogMasker) -> int:
    """Masks the text in those of `tables` that exist, and returns how many cells it changed."""
    changed = 0
    with _connected(database) as connection:
        for table in tables:
            columns = connection.execute("SELECT name, type FROM pragma_table_info(?)", [table])
            for column, kind in columns.fetchall():
                # Keys and states are short strings, and messages are not.
                if kind in ("TEXT", "JSON", "VARCHAR(1000)"):
                    changed += _mask_column(connection, f'"{table}"', f'"{column}"', masker)
    return changed


def compact(database: Path) -> None:
    """Rewrites the file, since what was deleted or changed lingers in free pages and in the WAL."""
    with _connected(database) as connection:
        connection.execute("VACUUM")
        is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise sqlite3.OperationalError("a reader holds on to its old pages")


def file_of(uri: str) -> Path | None:
    """The file that a database's URI names, if it is SQLite's."""
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "") if uri.startswith("sqlite") else None


def _mask_column(connection: sqlite3.Connection, table: str, column: str, masker: LogMasker) -> int:
    query = f"SELECT rowid, {column} FROM {table} WHERE typeof({column}) = 'text'"
    changes = [
        (new, row, old)
        for row, old in connection.execute(query)
        if any(sign in old for sign in masker.signs) and (new := masker.text(old)) != old
    ]
    update = f"UPDATE {table} SET {column} = ? WHERE rowid = ? AND {column} = ?"
    connection.executemany(update, changes)
    return len(changes)


@contextmanager
def _connected(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(database, WAIT_SECONDS, isolation_level=None)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise EvenhandError(f"{database} could not be cleaned: {error}.") from None
