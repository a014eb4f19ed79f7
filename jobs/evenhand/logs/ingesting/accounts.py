"""What became of every row up to a day, and whether a run for that day may go on."""

import datetime as dt
import fnmatch
import hashlib
import posixpath
from collections.abc import Iterable
from typing import Any

from evenhand.config.source import Validation
from evenhand.errors import InputError
from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.events import day_number
from evenhand.logs.ingesting.ledger import UNKNOWN_FOLDER
from evenhand.logs.ingesting.notices import some
from evenhand.logs.ingesting.parts import Part, Tally
from evenhand.logs.ingesting.remarks import (
    about_id_forms,
    about_rejects,
    require_few_rejected,
    such_as,
)
from evenhand.logs.ingesting.ruin import ruined_files
from evenhand.logs.ingesting.update import Update
from evenhand.logs.reading.files import day_in_name
from evenhand.storage import Location

# Every manifest lists these, so listing all would make the home grow as the square of the nights.
LISTED_FILES = 20
IF_GONE = (
    "That file is gone, but its copy is still read: put a corrected file in its place, "
    "name it in validation.accept to keep the events that it last gave, "
    "or set source.missing_files to drop."
)
IF_OVERWRITTEN = (
    "Those are the rows that it held before it was overwritten, which are still read. Name in "
    "source.columns only columns that they have too, name the file in validation.accept to keep "
    "the events that they last gave, or set source.changed_files to replace to leave them out."
)


class Accounts:
    """Adds up the rows of every copy up to `last_date`, and judges the files by those counts."""

    def __init__(
        self, update: Update, last_date: dt.date, folder: Location, validation: Validation
    ) -> None:
        self._update, self._last_date, self._validation = update, last_date, validation
        self.rejected_rows = folder / "rejected"
        self.events_files: list[str] = []
        self.guests_files: list[str] = []
        self.files: list[tuple[Entry, Tally]] = []
        excused = [entry for entry, _ in update.unreadable if self._is_accepted(entry)]
        for entry in update.present + update.kept + excused:
            tallies = [(part, part.up_to(day_number(last_date), folder)) for part in entry.parts]
            self.events_files += [str(part.events_file) for part, own in tallies if own.events]
            self.guests_files += [x.guests_file for x, own in tallies if x.guests_file and own.rows]
            self.files.append((entry, Tally.sum(own for _, own in tallies)))
        self.counted = Tally.sum(own for _, own in self.files)
        self.everything = Tally.sum(part.total for entry, _ in self.files for part in entry.parts)

    @property
    def parts(self) -> list[Part]:
        return [part for entry, _ in self.files for part in entry.parts]

    def counts(self) -> dict[str, int]:
        """The rows by outcome. Erased users' count as filtered, and half-written ones as later."""
        erased = sum(entry.erased_rows for entry, _ in self.files)
        unfinished = sum(entry.is_unfinished for entry in self._update.present)
        return {
            "rows": self.everything.rows + erased + unfinished,
            "filtered": self.counted.filtered + erased,
            "rejected": self.counted.rejected,
            "later": self.everything.rows - self.counted.rows + unfinished,
            "events": self.counted.events,
        }

    def inputs(self) -> dict[str, Any]:
        """What the run read: a summary of all files, and the few with the newest rows."""
        used = [file for file in self.files if file[1].rows]
        used.sort(key=lambda file: (file[1].last_day, file[0].path))
        fingerprints = "".join(sorted(entry.fingerprint for entry, _ in used))
        return {
            "input": {
                "files": len(used),
                "bytes": sum(entry.size for entry, _ in used),
                "fingerprint": hashlib.sha256(fingerprints.encode()).hexdigest(),
            },
            "input_files": [
                entry.model_dump(include={"path", "size", "fingerprint"})
                for entry, _ in used[-LISTED_FILES:]
            ],
        }

    def check(self) -> None:
        for entry, error in self._update.unreadable:
            if not self._excuse(entry):
                advice = IF_OVERWRITTEN if entry.fate in ("rotated", "damaged") else IF_GONE
                raise InputError(f"{error} {advice}" if entry.fate else error)
        # Files that are gone are not held against the run, or removing a bad one would not help.
        present = self.files[: len(self._update.present)]
        judged = [(entry, own) for entry, own in present if not self._is_accepted(entry)]
        limit, total = self._validation.max_rejected, Tally.sum(own for _, own in judged)
        ruined = list(ruined_files(judged, self.files, self._update.mapping, limit))
        if ruined and self.counted.events:
            (entry, how), others = ruined[0], [entry.path for entry, _ in ruined[1:]]
            also = f" So are {some(others)}." if others else ""
            raise InputError(
                f"{entry.path} is ruined: {how}.{also} Mend or remove it, or name it in "
                f"validation.accept.{self._examples([entry])}"
            )
        worst_first = [entry for entry, _ in sorted(judged, key=lambda file: -file[1].rejected)]
        examples = self._examples(worst_first)
        require_few_rejected(total.rejected, total.rows, self._validation, examples)

    def warnings(self) -> list[str]:
        found = [f"{error} {self._excuse(entry)}" for entry, error in self._update.unreadable]
        found += about_rejects(self.counted.rejected, self.rejected_rows)
        if poor := [entry.path for entry, own in self.files if self._is_past_limit(own)]:
            limit = self._validation.max_rejected
            found.append(f"More than {limit * 100:g}% of the rows were rejected in {some(poor)}.")
        parts = [(e.path, part) for e, own in self.files if own.events for part in e.parts]
        return [*found, *about_id_forms(parts, self._update.mapping)]

    def _is_accepted(self, entry: Entry) -> bool:
        return any(is_named(entry.path, name) for name in self._validation.accept)

    def _excuse(self, entry: Entry) -> str | None:
        """Why a file that cannot be read does not stop the run."""
        if self._is_accepted(entry):
            return "validation.accept names it."
        if entry.path.startswith(f"{UNKNOWN_FOLDER}/"):
            return f"It is kept as {entry.copy_file} in the ingest folder."
        if (day_in_name(entry.path) or self._last_date) > self._last_date:
            return "It is dated after this run."
        return None

    def _examples(self, entries: Iterable[Entry]) -> str:
        parts = ((entry.path, part) for entry in entries for part in entry.parts)
        return such_as(parts, self._last_date, self.rejected_rows)

    def _is_past_limit(self, tally: Tally) -> bool:
        return tally.rejected > self._validation.max_rejected * tally.rows


def is_named(path: str, name: str) -> bool:
    """Whether `name` is the file's name, the end of its path, or a pattern for either."""
    ending = posixpath.join("*", name.lstrip("/"))
    return path.endswith(ending[1:]) or fnmatch.fnmatchcase(path, ending)
