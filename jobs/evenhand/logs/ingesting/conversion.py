"""Converts the copies of log files to Parquet parts, on Spark or in this process."""

import contextlib
import datetime as dt
from collections import Counter
from dataclasses import dataclass, field

from evenhand.errors import InputError
from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.job import Job
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.ingesting.parts import Part, Piece
from evenhand.logs.reading.reader import SPAN_BYTES
from evenhand.spark.workers import Workers
from evenhand.storage import Location

# Smaller files are one piece each, and the driver need not open them.
SMALL_BYTES = SPAN_BYTES // 8


@dataclass
class Converter:
    mapping: Mapping
    folder: Location
    now: dt.datetime
    workers: Workers
    # Why a copy could not be read, by its name.
    errors: dict[str, str] = field(default_factory=dict)
    # How many fewer events a copy gave than under the settings before, by its file's name.
    losses: Counter[str] = field(default_factory=Counter)
    files_read: int = 0

    def converted(self, entries: list[Entry]) -> list[Entry]:
        """The entries with up-to-date parts. One whose copy cannot be read stays as it was."""
        stale = [
            entry
            for entry in entries
            if not entry.is_current(self.mapping.key, self.now)
            and entry.copy_file not in self.errors
        ]
        self.files_read += len(stale)
        pieces = [(entry, piece) for entry in stale for piece in self._pieces(entry)]
        parts: dict[str, list[Part]] = {entry.copy_file: [] for entry in stale}
        if pieces:
            job = Job([piece for _, piece in pieces], self.mapping, self.folder, self.now)
            for (entry, _), part in zip(pieces, job.run(self.workers.spark), strict=True):
                parts[entry.copy_file].append(part)
        return [self._with(e, parts[e.copy_file]) if e.copy_file in parts else e for e in entries]

    def _with(self, entry: Entry, parts: list[Part]) -> Entry:
        new = entry.but(mapping=self.mapping.key, parts=parts)
        if new.error:
            self.errors[entry.copy_file] = new.error
            return entry
        if (loss := entry.total.events - new.total.events) > 0:
            self.losses[entry.name] += loss
        return new.but(before_growing=None) if entry.mapping else new

    def _pieces(self, entry: Entry) -> list[Piece]:
        file, name = entry.file(self.folder), f"{entry.fingerprint[:16]}-{self.mapping.key}"
        if entry.size > SMALL_BYTES:
            # If the file cannot be opened, the task that tries next reports it.
            with contextlib.suppress(InputError):
                spans = self.mapping.open(file).spans()
                return [Piece(file, span, entry.size // len(spans), name) for span in spans]
        return [Piece(file, None, entry.size, name)]
