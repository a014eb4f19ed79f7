"""Masks erased users in the SQLite databases under the home, and leaves no old copy of a row."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from evenhand.errors import EvenhandError
from evenhand.publish.erasure.logs import LogMasker

WAIT_SECONDS = 60

_MASK_COLUMN = """
    UPDATE "{table}" SET "{column}" = masked("{column}")
    WHERE CASE typeof("{column}") WHEN 'text' THEN masked("{column}") != "{column}" END
"""


def mask_cells(database: Path, tables: tuple[str, ...], masker: LogMasker) -> int:
    """Masks the text in those of `tables` that exist, and returns how many cells it changed."""
    with _connected(database) as connection:
        connection.create_function("masked", 1, masker.mask_text)
        for table in tables:
            columns = connection.execute("SELECT name, type FROM pragma_table_info(?)", [table])
            for column, kind in columns.fetchall():
                # Keys and states are short strings. Messages are not, but for a task's headline.
                if kind in ("TEXT", "JSON", "VARCHAR(1000)") or column == "rendered_map_index":
                    connection.execute(_MASK_COLUMN.format(table=table, column=column))
        return connection.total_changes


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


@contextmanager
def _connected(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(database, WAIT_SECONDS, isolation_level=None)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise EvenhandError(f"{database} could not be cleaned: {error}.") from None
