"""Takes users' ids out of texts: messages, reports, logs and SQLite's cells.

Evenhand writes no user's id into a text, which leaves two jobs. Releases up to 0.2 did write ids,
in a few known passages that stay in a home until `forget` cuts them. And Spark, a database or a
user's own code may quote an id in an error, which then reaches the logs and Airflow's database.
"""

import json
import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from evenhand.errors import EvenhandError
from evenhand.publish.safe_text import map_strings

# This is one character, so that a masked line of a log always fits where the line was.
MASK = "*"

# The passages of releases up to 0.2. The group of each pattern is cut, whoever it names.
_OLD_PASSAGES = (
    # The warning about a bot.
    r"The user\s+“(.{1,1000}?)”\s+holds\b",
    # What a check on users, or on whole rows, found in release 0.1.
    r"\bexpect_\w+(?: on user)? \(observed: (.+?)(?:\)[.;](?:\s|<|$)|$)",
    # The first row of a file that has no header.
    r"its first row is (.{1,2000}?)(?: \(if that is no header|$)",
)
# The examples of rejected rows, with which an error ended. In Airflow, people's notes may follow.
_OLD_REJECTED_ROWS = r"(?:all|rows) are in [^\n]+?, such as:((?:(?!\n\n).)+)"
# The table of checks in a report of release 0.1.
_OLD_REPORT_CHECKS = r"</b> Expect [^<(]*(?:\(user\))?</td>\s*<td>([^<]+)</td>"
# A message without any of these phrases has no old passage.
_OLD_PHRASES = ("The user", "(observed: ", "its first row is ", ", such as:")

_SETTINGS_WITH_VALUES = r"source\.filter|validation\.checks\.\d+\.kwargs(?!\.m(in|ax)_value)"
# The number in `price < 10000` is no id, unlike that in `user <> 10000`.
_NUMERIC_BOUND = r"(?<!<)[<>]=?\s*[\d.]+"


def clean_message(message: str) -> str:
    """Returns a warning, an error or a line of a log without the passages of old releases."""
    return _cut([*_OLD_PASSAGES, _OLD_REJECTED_ROWS], message)


def clean_report(page: str) -> str:
    """Returns a report's HTML without the passages of old releases."""
    return _cut([*_OLD_PASSAGES, _OLD_REPORT_CHECKS], page)


def _cut(patterns: list[str], text: str) -> str:
    def masked(match: re.Match[str]) -> str:
        start, end = (position - match.start() for position in match.span(1))
        return match[0][:start] + MASK + match[0][end:]

    for pattern in patterns:
        text = re.sub(pattern, masked, text, flags=re.DOTALL)
    return text


def is_distinctive(user: str) -> bool:
    """Whether the id is unlikely to occur in a text by chance, as a small number or a word does."""
    return len(user) >= 5 and not user.isalpha()


def settings_naming_users(users: Iterable[str], settings: Iterable[tuple[str, str]]) -> list[str]:
    """Returns the keys of those settings, such as `source.filter`, that hold one of the ids."""
    ids = re.compile("|".join(map(_whole_id, users)) or "(?!)")
    return [
        key
        for key, value in settings
        if re.match(_SETTINGS_WITH_VALUES, key) and ids.search(re.sub(_NUMERIC_BOUND, "", value))
    ]


def _whole_id(user: str) -> str:
    """Returns a pattern for the id where it is not part of a longer one, as 7 is of 17 or u-7."""
    return rf"(?<!\w)(?<!\w[.@-]){re.escape(user)}(?![.@-]?\w)"


class LogMasker:
    """Cuts old passages, and masks distinctive ids anywhere and others between quotation marks."""

    def __init__(self, users: Collection[str]) -> None:
        patterns = (
            _whole_id(user) if is_distinctive(user) else f"(?<=['\"]){re.escape(user)}(?=['\"])"
            for user in users
        )
        self._ids = re.compile("|".join(patterns) or "(?!)")
        # Most lines hold none of these hints, and need not be parsed.
        hints = {*_OLD_PHRASES, *users, *(json.dumps(user)[1:-1] for user in users)}
        hints |= {json.dumps(user, ensure_ascii=False)[1:-1] for user in users}
        self._hints = re.compile("|".join(map(re.escape, hints)))

    def mask_text(self, text: str) -> str:
        """Masks a line or a database's cell, which is plain text or JSON."""
        if not self._hints.search(text):
            return text
        if text.startswith(("{", "[", '"')):
            with suppress(ValueError):
                document = json.loads(text)
                masked = map_strings(document, self.mask_text)
                compact = json.dumps(masked, ensure_ascii=False, separators=(",", ":"))
                return text if masked == document else compact
        return self._ids.sub(MASK, clean_message(text))

    def mask_file(self, log: Path) -> int:
        """Masks a log file in place, and returns how many lines it changed.

        A server may have the log open, and would go on writing to a file that was replaced. So
        each line is overwritten where it is, and padded to its length.
        """
        changed, offset = 0, 0
        with log.open("rb") as lines:
            for line in lines:
                old = line.rstrip(b"\r\n")
                text = self.mask_text(old.decode(errors="surrogateescape"))
                if (new := text.encode(errors="surrogateescape")) != old:
                    with log.open("r+b") as file:
                        file.seek(offset)
                        file.write(new.ljust(len(old))[: len(old)])
                    changed += 1
                offset += len(line)
        return changed

    def mask_database(self, database: Path, tables: Iterable[str]) -> int:
        """Masks those of an SQLite database's `tables` that exist, and counts the changed cells."""
        with _connect(database) as connection:
            connection.create_function("masked", 1, self.mask_text)
            for table in tables:
                columns = connection.execute("SELECT name, type FROM pragma_table_info(?)", [table])
                for column, type_ in columns.fetchall():
                    # Keys and states are short strings. Of messages, only a task's headline is.
                    if type_ in ("TEXT", "JSON", "VARCHAR(1000)") or column == "rendered_map_index":
                        cell = f'"{column}"'
                        connection.execute(
                            f'UPDATE "{table}" SET {cell} = masked({cell}) WHERE '
                            f"CASE typeof({cell}) WHEN 'text' THEN masked({cell}) != {cell} END"
                        )
            return connection.total_changes


def compact_database(database: Path) -> None:
    """Rewrites an SQLite file, since deleted and changed rows linger in free pages and the WAL."""
    with _connect(database) as connection:
        connection.execute("VACUUM")
        is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise sqlite3.OperationalError("a reader holds on to its old pages")


@contextmanager
def _connect(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise EvenhandError(f"{database} could not be cleaned: {error}.") from None
