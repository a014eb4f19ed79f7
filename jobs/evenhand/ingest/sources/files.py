"""A log that is files, which are copied into the pipeline's archive and read from there."""

import datetime as dt
import hashlib
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
from pyspark.sql import SparkSession

from evenhand.errors import InputError, shortened
from evenhand.ingest.archive.ledger import (
    UNKNOWN_FOLDER,
    Archive,
    ArchivedFile,
    DropReason,
    TrialCache,
    archive_folder,
    base_folder,
    open_archive,
)
from evenhand.ingest.archive.update import ArchiveState, entries_after_move, update_archive
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import day_number
from evenhand.ingest.parts import CountedPart, RowCounts, counts_by_day
from evenhand.ingest.readers.files import Listing, day_in_name, list_files
from evenhand.ingest.settings import SourceSettings, ValidationSettings
from evenhand.ingest.sources.base import (
    FROZEN_INPUT_FILE,
    SAMPLE_EVENTS,
    IngestRequest,
    IngestStats,
    StoredSource,
)
from evenhand.ingest.validation import row_checks
from evenhand.ingest.validation.row_checks import MAX_NAMED_FILES, file_names
from evenhand.storage import Location

# A manifest lists so many files. Listing all would make the home grow as the square of the nights.
MAX_LISTED_FILES = 20
# Rows that were set aside are reported for this long, since the run that set them aside may have
# failed before it printed its warnings.
REPORTED_FOR = dt.timedelta(hours=20)
DROPPED_WARNINGS = {
    DropReason.FILE_REPLACED: "Overwritten files whose old events are dropped "
    "(source.changed_files)",
    DropReason.FILE_MISSING: "Deleted files whose events are dropped",
    DropReason.TRIAL_ONLY: "These rows were read only by a trial or a backfill, and are not used "
    "since their files have changed",
}
# What to do about an earlier copy that cannot be read, by its status.
UNREADABLE_ADVICE = {
    "gone": "That file is gone, but its copy is still read. Name it in validation.accept to keep "
    "the events that it last gave, or leave them out with `evenhand drop CONFIG FILE`.",
    "overwritten": "Those are the rows that it held before it was overwritten, which are still "
    "read. Name in source.columns only columns that they have too, name the file in "
    "validation.accept to keep the events that they last gave, or leave them out with "
    "`evenhand drop CONFIG FILE`.",
}


class FileSource(StoredSource):
    """The files at `source.path`, and the rows that the archive has kept of earlier ones.

    Args:
        ignored: Files and folders under `source.path` that are no part of the log.
    """

    def __init__(
        self,
        settings: SourceSettings,
        zone: str,
        root: Location,
        work: Location,
        ignored: Sequence[Location] = (),
    ) -> None:
        super().__init__(settings, zone, root, work)
        self._ignored = ignored

    @property
    def _folder(self) -> Location:
        return archive_folder(self._root)

    def ingest(self, request: IngestRequest) -> IngestStats:
        last_date = self._last_date(request)
        with open_archive(self._root, self.settings.address) as archive:
            # Sweeping first frees a disk that a killed run has filled.
            archive.sweep_leftovers(self._in_use_by_any_run(), request.now)
            try:
                stats = self._update(archive, request, last_date)
                # This must happen under the lock, or another run could sweep the parts away.
                self._write_frozen(stats)
            finally:
                archive.sweep(self._in_use_by_any_run(), request.now)
        return stats

    def sample_ids(self, spark: SparkSession | None, role: str) -> pd.Series:
        # Reading the newest parts on the driver saves a Spark job.
        ids: list[str] = []
        for name in reversed(self.frozen.parts):
            column = (self._folder / name).read_table(columns=[role])[role]
            ids += column[:SAMPLE_EVENTS].to_pylist()
            if len(ids) >= SAMPLE_EVENTS:
                break
        return pd.Series(ids, dtype=object)

    def _update(self, archive: Archive, request: IngestRequest, last_date: dt.date) -> IngestStats:
        """Updates the archive from the log's files, and then validates them."""
        settings, now = self.settings, request.now
        listing, erased = list_files(settings.address, self._ignored), ErasedUsers.read(self._root)
        # With the ledger, these decide the result, so a run with the same reuses a trial's work.
        inputs = settings.model_dump_json(), self.zone, listing.stamps, erased.fingerprint
        trial_key = hashlib.sha256(repr(inputs).encode()).hexdigest()
        if archive.ledger.trial.key != trial_key:
            archive.discard_trial(now)
        ledger = archive.ledger
        known = ledger.trial.entries or entries_after_move(archive, settings.address, listing)
        state = update_archive(
            known, listing, settings, self.zone, self._folder, erased, now, request.workers
        )
        files = CountedFiles(state, last_date, self._folder, request.validation)
        date = self._run_date(request, files.total)
        is_production = request.is_production(date)
        warnings = list(_archive_warnings(state, archive, listing, now, is_production))

        location = {"source_path": settings.address, "folder": self._folder.address}
        if is_production:
            archive.commit(
                state.entries_after_production_run(now), has_production_run=True, **location
            )
        elif request.may_start_archive and not ledger.has_production_run:
            # A pipeline that has only been tried so far must not lose files that rotate meanwhile.
            archive.commit(state.entries, **location)
        else:
            archive.commit(ledger.entries, trial=TrialCache(key=trial_key, entries=state.entries))

        files.validate()
        return IngestStats(
            state.schema,
            date,
            files.parts,
            files.counted,
            files.total,
            erased=sum(entry.erased_rows for entry, _ in files.entries),
            unread=sum(entry.is_unfinished for entry in state.present),
            warnings=[*warnings, *files.warnings()],
            rejected_folder=files.rejected_folder,
            inputs=files.inputs(),
        )

    def _in_use_by_any_run(self) -> Iterator[str]:
        for work in self._work.parent.children():
            # The file is not validated, since an earlier release may have left it.
            with suppress(FileNotFoundError, NotADirectoryError):
                frozen = (work / FROZEN_INPUT_FILE).read_json()
                yield from (*frozen["parts"], *frozen.get("guests", ()))


class CountedFiles:
    """Counts the rows of each file up to `last_date`, and validates the files by those counts."""

    def __init__(
        self,
        state: ArchiveState,
        last_date: dt.date,
        folder: Location,
        validation: ValidationSettings,
    ) -> None:
        self._state, self._folder, self._validation = state, folder, validation
        self._last_date, self._last_day = last_date, day_number(last_date)
        self.rejected_folder = folder / "rejected"
        self.parts: list[CountedPart] = []
        # Each copy that counts, those of the present files first, with its rows up to `last_date`.
        self.entries: list[tuple[ArchivedFile, RowCounts]] = []
        accepted = [entry for entry, _ in state.unreadable if self._is_accepted(entry)]
        for entry in state.present + state.kept + accepted:
            parts = [
                CountedPart(entry.path, part, part.counts_up_to(self._last_day, folder))
                for part in entry.parts
            ]
            self.parts += parts
            counts = RowCounts.sum(each.counts for each in parts)
            self.entries.append((entry, _without_mended_rows(entry, counts)))
        self.counted = RowCounts.sum(counts for _, counts in self.entries)
        self.total = RowCounts.sum(
            _without_mended_rows(entry, entry.total) for entry, _ in self.entries
        )

    def validate(self) -> None:
        """Raises `InputError` for an unreadable file, or too many rejected or filtered rows."""
        for entry, error in self._state.unreadable:
            if not self._why_tolerated(entry):
                raise InputError(f"{error} {UNREADABLE_ADVICE.get(entry.status, '')}".strip())
        # Files that are gone are not validated, or deleting a bad one would not help.
        present = self.entries[: len(self._state.present)]
        files = [(entry, counts) for entry, counts in present if not self._is_accepted(entry)]
        failed = [*self._files_with_many_rejected(files), *self._days_with_many_filtered(files)]
        if failed and self.counted.events:
            entry, why = failed[0]
            others = file_names(other.path for other, _ in failed if other.path != entry.path)
            also = f" So did {others}." if others else ""
            raise InputError(
                f"{entry.path} failed validation: {why}.{also} Mend or remove it, or name it in "
                f"validation.accept.{self._reasons([entry])}"
            )
        worst_first = sorted(files, key=lambda file: -file[1].rejected)
        total = RowCounts.sum(counts for _, counts in files)
        reasons = self._reasons(entry for entry, _ in worst_first)
        row_checks.require_few_rejected(total.rejected, total.rows, self._validation, reasons)

    def warnings(self) -> Iterator[str]:
        for entry, error in self._state.unreadable:
            yield f"{error} {self._why_tolerated(entry)}"
        schema, limit = self._state.schema, self._validation.max_rejected
        yield from row_checks.warnings(self.parts, self.counted, schema, self.rejected_folder)
        poor = (entry for entry, counts in self.entries if counts.rejected > limit * counts.rows)
        if names := file_names(entry.path for entry in poor):
            yield f"More than {limit * 100:g}% of the rows were rejected in {names}."

    def inputs(self) -> dict[str, Any]:
        """Returns a summary of all files that have rows, and a list of those with the newest."""
        with_rows = [(entry, counts) for entry, counts in self.entries if counts.rows]
        with_rows.sort(key=lambda file: (file[1].last_day, file[0].path))
        entries = [entry for entry, _ in with_rows]
        fingerprints = "".join(sorted(entry.fingerprint for entry in entries))
        return {
            "input": {
                "files": len(entries),
                "bytes": sum(entry.size for entry in entries),
                "fingerprint": hashlib.sha256(fingerprints.encode()).hexdigest(),
            },
            "input_files": [
                entry.model_dump(include={"path", "size", "fingerprint"})
                for entry in entries[-MAX_LISTED_FILES:]
            ],
            "files_read": self._state.files_read,
        }

    def _files_with_many_rejected(
        self, files: list[tuple[ArchivedFile, RowCounts]]
    ) -> Iterator[tuple[ArchivedFile, str]]:
        """Checks each file, and the rows by which it last grew."""
        limit = self._validation.max_rejected
        for entry, counts in files:
            why = row_checks.too_many_rejected(counts, limit)
            why = why or row_checks.too_many_rejected(_new_rows(entry, counts), limit, "new rows")
            if why:
                yield entry, why

    def _days_with_many_filtered(
        self, files: list[tuple[ArchivedFile, RowCounts]]
    ) -> Iterator[tuple[ArchivedFile, str]]:
        """Checks the recent days and each day with a file of its own, and blames the worst file."""
        if not self.counted.filtered or self.counted.last_day is None:
            return
        first_recent = self.counted.last_day - row_checks.RECENT_DAYS + 1
        first_needed = first_recent - row_checks.BASELINE_DAYS

        def days_of(entries: Iterable[ArchivedFile]) -> dict[int, RowCounts]:
            # A part of several days has their counts in a file, not worth reading for an old part.
            parts = [
                part
                for entry in entries
                for part in entry.parts
                if not part.days_file or (part.total.last_day or 0) >= first_needed
            ]
            return counts_by_day(parts, self._folder)

        entries = [entry for entry, _ in files]
        all_days = days_of(entry for entry, _ in self.entries)
        own_file = {counts.last_day for _, counts in files if counts.first_day == counts.last_day}
        for day, counts in days_of(entries).items():
            if day > self._last_day or (day < first_recent and day not in own_file):
                continue
            why = row_checks.too_many_filtered(day, counts, all_days, self._state.schema)
            name = row_checks.name_of_day(day)
            if why and not row_checks.is_accepted(name, self._validation):
                filtered = [days_of([entry]).get(day, RowCounts()).filtered for entry in entries]
                yield entries[filtered.index(max(filtered))], f"on {name}, {why}"

    def _is_accepted(self, entry: ArchivedFile) -> bool:
        return row_checks.is_accepted(entry.path, self._validation)

    def _why_tolerated(self, entry: ArchivedFile) -> str | None:
        """Returns why a file that cannot be read does not stop the run, or None if it does."""
        if self._is_accepted(entry):
            return "validation.accept names it."
        if entry.path.startswith(f"{UNKNOWN_FOLDER}/"):
            return f"It is kept as {entry.copy_file} in the ingest folder."
        if (day_in_name(entry.path) or self._last_date) > self._last_date:
            return "It is dated after this run."
        return None

    def _reasons(self, entries: Iterable[ArchivedFile]) -> str:
        parts = ((entry.path, part) for entry in entries for part in entry.parts)
        return row_checks.reasons_for_rejecting(parts, self._last_day, self.rejected_folder)


def _without_mended_rows(entry: ArchivedFile, counts: RowCounts) -> RowCounts:
    """Leaves out the rejected rows of a file that was overwritten, perhaps to mend them."""
    return counts.model_copy(update={"rejected": 0}) if entry.status == "overwritten" else counts


def _new_rows(entry: ArchivedFile, counts: RowCounts) -> RowCounts:
    """Counts the rows by which the file last grew. `counts` are those of all its rows."""
    if entry.before_growing is None:
        return RowCounts()
    fields = ("events", "filtered", "rejected")
    added = {name: getattr(counts, name) - getattr(entry.before_growing, name) for name in fields}
    return RowCounts(**added) if min(added.values()) >= 0 else RowCounts()


def _archive_warnings(
    state: ArchiveState, archive: Archive, listing: Listing, now: dt.datetime, is_production: bool
) -> Iterator[str]:
    """Tells the user what was kept, dropped or lost. Call it before the `state` is committed."""
    settings, last_path = state.schema.source, archive.ledger.source_path
    if archive.was_rebuilt:
        yield f"The ledger in {archive.folder} was lost, and has been rebuilt from the copies."
    yield from _dropped_warnings(state.dropped, now, is_production)
    if losses := _describe(state.losses):
        yield f"The changed settings leave fewer events in {losses}, until they are changed back."
    if undecided := [entry for entry in state.other_logs if entry.events and not entry.set_aside]:
        path = undecided[0].source_path
        events = _describe(
            _events_by_file(entry for entry in undecided if entry.source_path == path)
        )
        yield (
            f"Unused files that source.path no longer names: {events}. Run `evenhand restore "
            f"CONFIG {shlex.quote(path)}` to add them to this log, or `drop` in place of `restore`."
        )
    if state.kept and last_path and base_folder(last_path) != base_folder(settings.address):
        yield f"source.path was {last_path}, and the events that were kept there still count."
    if lost := _events_by_file(
        entry
        for entry in archive.lost
        if entry.status != "present" or entry.path not in listing.stamps
    ):
        yield f"Events whose copies in {archive.folder} were deleted are lost: {_describe(lost)}."

    kept = [entry for entry in state.kept if not entry.is_restored]
    if gone := _events_by_file(entry for entry in kept if entry.status == "gone"):
        yield (
            f"Deleted files whose events are still used: {_describe(gone)}. To drop those, run "
            f"{_drop_command(gone)}, or set source.missing_files to drop."
        )
    overwritten = _events_by_file(entry for entry in kept if entry.status == "overwritten")
    if overwritten and settings.changed_files == "auto":
        yield (
            f"Overwritten files whose earlier events are still used: {_describe(overwritten)}. To "
            f"drop those, run {_drop_command(overwritten)}. To decide for all files and end this "
            "warning, set source.changed_files to keep or to replace."
        )
    if names := file_names(entry.path for entry in state.present if not entry.size):
        yield f"Empty files: {names}."
    if names := file_names(entry.path for entry in state.present if entry.is_unfinished):
        yield f"The last line is half written, and left for the next run, in {names}."
    if names := file_names(listing.skipped):
        yield (
            f"Skipped, since the names of the folder's other files are more like a log's: {names}. "
            "To read them too, make source.path a glob for all the log's files, such as `*.json*`."
        )


def _dropped_warnings(
    dropped: list[ArchivedFile], now: dt.datetime, is_production: bool
) -> Iterator[str]:
    for reason, what_happened in DROPPED_WARNINGS.items():
        recent = [
            (entry, aside)
            for entry in dropped
            if (aside := entry.set_aside)
            and aside.reason == reason
            and aside.at > now - REPORTED_FOR
        ]
        if events := _events_by_file(entry for entry, _ in recent):
            until = min(aside.until or now for _, aside in recent)
            remedy = f"`evenhand restore` brings them back until {until:%Y-%m-%d %H:%M} UTC."
            if not is_production and reason != DropReason.TRIAL_ONLY:
                remedy = "A trial, a backfill or a comparison does not change what other runs read."
            yield f"{what_happened}: {_describe(events)}. {remedy}"
    if guessed := _events_by_file(
        entry for entry in dropped if entry.reason == DropReason.LEGACY_CORRECTION
    ):
        yield (
            "Release 0.2 took these files for corrections, and dropped their earlier events: "
            f"{_describe(guessed)}. `evenhand restore CONFIG FILE` brings them back, and "
            f"{_drop_command(guessed)} confirms that they should go."
        )


def _events_by_file(entries: Iterable[ArchivedFile]) -> Counter[str]:
    """Counts the events of each file that has any."""
    events: Counter[str] = Counter()
    for entry in entries:
        events[entry.name] += entry.events
    return +events


def _describe(events: Counter[str]) -> str:
    """Lists the files with the most events, as in `a.csv (20), b.csv (3) and 2 more (4)`."""
    ranked = events.most_common()
    named = [f"{shortened(name, 80)} ({count:,})" for name, count in ranked[:MAX_NAMED_FILES]]
    rest = [count for _, count in ranked[MAX_NAMED_FILES:]]
    return ", ".join(named) + (f" and {len(rest):,} more ({sum(rest):,})" if rest else "")


def _drop_command(events: Counter[str]) -> str:
    name = shlex.quote(shortened(next(iter(events)), 200)) if len(events) == 1 else "FILE"
    return f"`evenhand drop CONFIG {name}`"
