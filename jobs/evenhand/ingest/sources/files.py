"""What became of every row of a log up to a day, and whether a run for that day may go on."""

import datetime as dt
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from evenhand.errors import InputError
from evenhand.ingest.archive.entries import Entry
from evenhand.ingest.archive.ledger import UNKNOWN_FOLDER
from evenhand.ingest.archive.update import Update
from evenhand.ingest.events import day_number
from evenhand.ingest.parts import Part, RowCounts, counts_by_day
from evenhand.ingest.readers.files import day_in_name
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import ValidationSettings
from evenhand.ingest.validation import rows
from evenhand.storage import Location

# Every manifest lists these, so listing all would make the home grow as the square of the nights.
LISTED_FILES = 20
IF_UNREADABLE = {
    "gone": "That file is gone, but its copy is still read. Name it in validation.accept to keep "
    "the events that it last gave, or leave them out with `evenhand drop CONFIG FILE`.",
    "overwritten": "Those are the rows that it held before it was overwritten, which are still "
    "read. Name in source.columns only columns that they have too, name the file in "
    "validation.accept to keep the events that they last gave, or leave them out with "
    "`evenhand drop CONFIG FILE`.",
}


class IngestStats(ABC):
    """The counts and warnings that files and tables share. The log's parts are in `folder`."""

    # The rows up to `last_date`, and all rows.
    counted: RowCounts
    everything: RowCounts
    # Rows that are in neither tally: those of erased users, and later ones that were not read.
    erased = unread = 0

    def __init__(
        self, mapping: SourceSchema, last_date: dt.date, folder: Location, rejected_rows: Location
    ) -> None:
        self.mapping, self.rejected_rows = mapping, rejected_rows
        self._last_date, self._last_day, self._folder = last_date, day_number(last_date), folder
        self.parts: list[Part] = []
        self.guests_files: list[str] = []
        self._with_events: list[rows.NamedPart] = []

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """What the run read, for its manifest."""

    @abstractmethod
    def check(self) -> None:
        """Raises if too many rows were rejected or filtered."""

    @property
    def events_files(self) -> list[str]:
        return [str(part.events_file) for _, part in self._with_events]

    def counts(self) -> dict[str, int]:
        return {
            "rows": self.everything.rows + self.erased + self.unread,
            "filtered": self.counted.filtered + self.erased,
            "rejected": self.counted.rejected,
            "later": self.everything.rows - self.counted.rows + self.unread,
            "events": self.counted.events,
        }

    def warnings(self) -> list[str]:
        rejects = rows.about_rejects(self.counted.rejected, self.rejected_rows)
        return [*rejects, *rows.about_id_forms(self._with_events, self.mapping)]

    def _add(self, name: str, parts: list[Part]) -> RowCounts:
        """Takes in the parts of a file or a table, and returns their rows up to `last_date`."""
        tallies = [(part, part.up_to(self._last_day, self._folder)) for part in parts]
        self.parts += parts
        self.guests_files += [x.guests_file for x, own in tallies if x.guests_file and own.rows]
        self._with_events += [(name, part) for part, own in tallies if own.events]
        return RowCounts.sum(own for _, own in tallies)


class FileStats(IngestStats):
    """Adds up the rows of every copy up to `last_date`, and judges the files by those counts."""

    def __init__(
        self, update: Update, last_date: dt.date, folder: Location, validation: ValidationSettings
    ) -> None:
        super().__init__(update.mapping, last_date, folder, folder / "rejected")
        self._update, self._validation = update, validation
        excused = [entry for entry, _ in update.unreadable if self._is_accepted(entry)]
        entries = update.present + update.kept + excused
        self.files = [(e, _countable(e, self._add(e.path, e.parts))) for e in entries]
        self.counted = RowCounts.sum(own for _, own in self.files)
        self.everything = RowCounts.sum(_countable(entry, entry.total) for entry in entries)
        self.erased = sum(entry.erased_rows for entry in entries)
        self.unread = sum(entry.is_unfinished for entry in update.present)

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
                raise InputError(f"{error} {IF_UNREADABLE.get(entry.status, '')}".strip())
        # Files that are gone are not held against the run, or removing a bad one would not help.
        present = self.files[: len(self._update.present)]
        judged = [(entry, own) for entry, own in present if not self._is_accepted(entry)]
        failed = [*self._files_with_many_rejected(judged), *self._days_with_many_filtered(judged)]
        if failed and self.counted.events:
            (entry, why), others = failed[0], {e.path: None for e, _ in failed[1:]}
            others.pop(entry.path, None)
            also = f" So did {rows.some(others)}." if others else ""
            raise InputError(
                f"{entry.path} failed validation: {why}.{also} Mend or remove it, or name it in "
                f"validation.accept.{self._reasons([entry])}"
            )
        total = RowCounts.sum(own for _, own in judged)
        reasons = self._reasons(e for e, _ in sorted(judged, key=lambda file: -file[1].rejected))
        rows.require_few_rejected(total.rejected, total.rows, self._validation, reasons)

    def warnings(self) -> list[str]:
        found = [f"{error} {self._excuse(entry)}" for entry, error in self._update.unreadable]
        found += super().warnings()
        limit = self._validation.max_rejected
        if poor := rows.some(e.path for e, own in self.files if own.rejected > limit * own.rows):
            found.append(f"More than {limit * 100:g}% of the rows were rejected in {poor}.")
        return found

    def _files_with_many_rejected(
        self, judged: list[tuple[Entry, RowCounts]]
    ) -> Iterator[tuple[Entry, str]]:
        """Judges each file by itself, since one bad day is a small share of a long log."""
        limit = self._validation.max_rejected
        for entry, whole in judged:
            why = rows.too_many_rejected(whole, limit)
            if why := why or rows.too_many_rejected(_added(entry, whole), limit, "new rows"):
                yield entry, why

    def _days_with_many_filtered(
        self, judged: list[tuple[Entry, RowCounts]]
    ) -> Iterator[tuple[Entry, str]]:
        """Judges the recent days and each day that has a file of its own, and names their files."""
        if not self.counted.filtered or self.counted.last_day is None:
            return
        first_recent = self.counted.last_day - rows.RECENT_DAYS + 1

        def days_of(entries: Iterable[Entry]) -> dict[int, RowCounts]:
            # The days within a part are in a file, which is not worth reading for an old part.
            since = first_recent - rows.USUAL_DAYS
            parts = (part for entry in entries for part in entry.parts)
            wanted = [x for x in parts if not x.days_file or (x.total.last_day or 0) >= since]
            return counts_by_day(wanted, self._folder)

        files = [entry for entry, _ in judged]
        all_days = days_of(entry for entry, _ in self.files)
        with_a_file = {own.last_day for _, own in judged if own.first_day == own.last_day}
        for day, tally in days_of(files).items():
            if day > self._last_day or (day < first_recent and day not in with_a_file):
                continue
            why = rows.too_many_filtered(day, tally, all_days, self.mapping)
            if why and not rows.is_accepted(name := rows.name_of_day(day), self._validation):
                worst = max(
                    files, key=lambda entry: days_of([entry]).get(day, RowCounts()).filtered
                )
                yield worst, f"on {name}, {why}"

    def _is_accepted(self, entry: Entry) -> bool:
        return rows.is_accepted(entry.path, self._validation)

    def _excuse(self, entry: Entry) -> str | None:
        """Why a file that cannot be read does not stop the run."""
        if self._is_accepted(entry):
            return "validation.accept names it."
        if entry.path.startswith(f"{UNKNOWN_FOLDER}/"):
            return f"It is kept as {entry.copy_file} in the ingest folder."
        if (day_in_name(entry.path) or self._last_date) > self._last_date:
            return "It is dated after this run."
        return None

    def _reasons(self, entries: Iterable[Entry]) -> str:
        parts = ((entry.path, part) for entry in entries for part in entry.parts)
        return rows.reasons_for_rejecting(parts, self._last_day, self.rejected_rows)


def _countable(entry: Entry, tally: RowCounts) -> RowCounts:
    """The tally without the rejected rows of a file that was overwritten, perhaps to mend them."""
    return tally.model_copy(update={"rejected": 0}) if entry.status == "overwritten" else tally


def _added(entry: Entry, whole: RowCounts) -> RowCounts:
    """The rows by which the file last grew."""
    before = entry.before_growing
    if before is None:
        return RowCounts()
    counts = {n: getattr(whole, n) - getattr(before, n) for n in ("events", "filtered", "rejected")}
    return RowCounts(**counts) if min(counts.values()) >= 0 else RowCounts()
