"""What became of every row of a log up to a day, and whether a run for that day may go on.

Tells the user what an ingest found about the files, what it kept, and what it left out.
"""

import datetime as dt
import hashlib
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from evenhand.errors import InputError, shortened
from evenhand.ingest.archive.entries import Entry, base_of
from evenhand.ingest.archive.ledger import UNKNOWN_FOLDER, Archive
from evenhand.ingest.archive.update import Update
from evenhand.ingest.events import day_number
from evenhand.ingest.parts import Part, RowCounts, counts_by_day
from evenhand.ingest.readers.files import Listing, day_in_name
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import ValidationSettings
from evenhand.ingest.validation import rows
from evenhand.ingest.validation.rows import NAMED_FILES, some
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


# A loss is repeated for this long, since the run that found it may have failed before it spoke.
NEWS = dt.timedelta(hours=20)
LEFT_OUT = {
    "replaced": "Overwritten, with their earlier events replaced (source.changed_files)",
    "missing": "Gone, with their events dropped",
    "tried": "Left out unless the log has them anyway, because only a trial or a backfill read "
    "them before they changed",
}


def notices(
    update: Update, archive: Archive, listing: Listing, now: dt.datetime, is_night: bool
) -> Iterator[str]:
    if archive.was_rebuilt:
        yield f"The ledger in {archive.folder} was lost, and has been rebuilt from the copies."
    yield from _about_left_out(update, now, is_night)
    if losses := _counted(update.losses):
        yield f"The changed settings leave fewer events in {losses}, until they are changed back."
    source, last_source = update.mapping.source, archive.ledger.source
    if undecided := [entry for entry in update.other_logs if entry.events and not entry.set_aside]:
        path = undecided[0].source
        events = _counted(_by_file(entry for entry in undecided if entry.source == path))
        yield (
            f"Left out, because source.path no longer names them: {events}. Run `evenhand restore "
            f"CONFIG {shlex.quote(path)}` to add them to this log, or `drop` in place of `restore`."
        )
    if update.kept and last_source and base_of(last_source) != base_of(source.address):
        yield f"source.path was {last_source}, and the events that were kept there still count."
    if lost := _by_file(
        e for e in archive.lost if e.status != "present" or e.path not in listing.stamps
    ):
        yield f"Lost, because their copies were deleted from {archive.folder}: {_counted(lost)}."

    kept = [entry for entry in update.kept if not entry.is_restored]
    if gone := _by_file(entry for entry in kept if entry.status == "gone"):
        yield (
            f"Gone, with their events kept: {_counted(gone)}. To drop those events, run "
            f"{_drop_command(gone)}, or set source.missing_files to drop."
        )
    overwritten = _by_file(entry for entry in kept if entry.status == "overwritten")
    if overwritten and source.changed_files == "auto":
        yield (
            f"Overwritten, with their earlier events kept: {_counted(overwritten)}. To drop those "
            f"events, run {_drop_command(overwritten)}. To decide for all files and end this "
            "warning, set source.changed_files to keep or to replace."
        )
    about_files = {
        "Empty: {}.": [entry.path for entry in update.present if not entry.size],
        "The last line is half written, and left for the next run, in {}.": [
            entry.path for entry in update.present if entry.is_unfinished
        ],
        "Skipped, because their format is unknown: {}.": listing.skipped,
    }
    yield from (text.format(some(paths)) for text, paths in about_files.items() if paths)


def _about_left_out(update: Update, now: dt.datetime, is_night: bool) -> Iterator[str]:
    left_out = [(entry, entry.set_aside) for entry in update.left_out if entry.set_aside]
    for reason, what in LEFT_OUT.items():
        news = [
            (e, aside) for e, aside in left_out if aside.reason == reason and aside.at > now - NEWS
        ]
        if events := _by_file(entry for entry, _ in news):
            until = min(aside.until or now for _, aside in news)
            remedy = f"`evenhand restore` brings them back until {until:%Y-%m-%d %H:%M} UTC."
            if not is_night and reason != "tried":
                remedy = "A trial, a backfill or a comparison does not change what other runs read."
            yield f"{what}: {_counted(events)}. {remedy}"
    if guessed := _by_file(entry for entry, aside in left_out if aside.reason == "guessed"):
        yield (
            "An earlier release took these files for corrected, and left out their earlier events: "
            f"{_counted(guessed)}. `evenhand restore CONFIG FILE` brings them back, and "
            f"{_drop_command(guessed)} confirms that they should go."
        )


def _by_file(entries: Iterable[Entry]) -> Counter[str]:
    """The events of each file that has any."""
    events: Counter[str] = Counter()
    for entry in entries:
        events[entry.name] += entry.events
    return +events


def _counted(events: Counter[str]) -> str:
    """The files with the most events, each with its count."""
    most = events.most_common()
    named = [f"{shortened(name, 80)} ({count:,})" for name, count in most[:NAMED_FILES]]
    rest = [count for _, count in most[NAMED_FILES:]]
    return ", ".join(named) + (f" and {len(rest):,} more ({sum(rest):,})" if rest else "")


def _drop_command(events: Counter[str]) -> str:
    name = shlex.quote(shortened(next(iter(events)), 200)) if len(events) == 1 else "FILE"
    return f"`evenhand drop CONFIG {name}`"
