"""Finds or takes a copy of each file of the log.

Parts are made from the copy, so a file that is still growing cannot change under them.
"""

import datetime as dt
import hashlib
import heapq
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from evenhand.config.source import Source
from evenhand.errors import InputError
from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.reading.files import (
    File,
    Listing,
    day_in_name,
    first_line,
    format_by_name,
    partition_values,
)
from evenhand.storage import Location

CHUNK_BYTES = 4 << 20
TAIL_BYTES = 16 << 10
# A file that has not been written to for this long is finished, however it ends.
QUIET = dt.timedelta(days=1)
# A new file may be a growing one under another name. So many of the latest are tried for that.
RENAMED_CANDIDATES = 8


def new_copy_name() -> str:
    return f"copies/{uuid.uuid4().hex}"


@dataclass(frozen=True)
class Look:
    """How the log's files compare with the copies that were taken before."""

    # An entry for each file that is there.
    present: list[Entry]
    # The known copies that no file still holds as they are.
    absent: list[Entry]
    # The known copies that are only the start of a file that has grown, by that file's path.
    outgrown: dict[str, Entry]


@dataclass(frozen=True)
class Copier:
    listing: Listing
    source: Source
    folder: Location
    now: dt.datetime

    def look(self, known: list[Entry]) -> Look:
        whole = [entry for entry in known if entry.fate in (None, "gone")]
        at = {entry.path: entry for entry in whole}
        found = {
            path: at[path]
            for path, stamp in self.listing.stamps.items()
            if path in at and at[path].stamp == stamp and not at[path].is_unfinished
        }
        spare = [entry for entry in whole if found.get(entry.path) is not entry]
        found |= self._unchanged_content(self.listing.stamps.keys() - found.keys(), spare)
        used = {entry.copy_file for entry in found.values()}
        new = [path for path in self.listing.stamps if path not in found]
        departed = [entry for entry in spare if entry.fate is None and entry.copy_file not in used]
        latest = heapq.nlargest(RENAMED_CANDIDATES, departed, lambda e: e.total.last_day or 0)
        with ThreadPoolExecutor(4) as pool:
            renamed = pool.map(partial(self._renamed_in_mid_line, latest), new)
            earlier = [entry or at.get(path) for path, entry in zip(new, renamed, strict=True)]
            copies = list(pool.map(self._copy, new, earlier))
        found |= {entry.path: entry for entry, _ in copies}
        outgrown = {}
        for old, (entry, has_grown) in zip(earlier, copies, strict=True):
            if old and has_grown and old.copy_file not in used:
                outgrown[entry.path] = old
                used.add(old.copy_file)
        present = [
            found[path].but(path=path, stamp=stamp, source=self.source.address, fate=None)
            for path, stamp in self.listing.stamps.items()
        ]
        return Look(present, [entry for entry in known if entry.copy_file not in used], outgrown)

    def _unchanged_content(self, paths: set[str], spare: list[Entry]) -> dict[str, Entry]:
        """Finds the known copy of each file that was only touched, delivered again or renamed."""
        by_content = defaultdict(list)
        for entry in spare:
            by_content[entry.size, entry.fingerprint].append(entry)
        sizes, found = {entry.size for entry in spare}, {}
        for path in sorted(path for path in paths if self.listing.sizes[path] in sizes):
            size = self.listing.sizes[path]
            with _opened(path) as file:
                same = by_content[size, _fingerprint(file, size)]
            alike = [entry for entry in same if _told_by_name(entry.path) == _told_by_name(path)]
            if alike:
                match = min(alike, key=lambda entry: entry.path != path)
                same.remove(match)
                found[path] = match.but(is_unfinished=False)
        return found

    def _renamed_in_mid_line(self, candidates: list[Entry], path: str) -> Entry | None:
        """The copy that this file has outgrown under another name, if either ends in mid-line.

        Comparing rows recognises any other renamed file, but cannot tell a row from its start.
        """
        told = _told_by_name(path)[:-1]
        alike = [e for e in candidates if e.path != path and _told_by_name(e.path)[:-1] == told]
        if not alike or File.at(Location(path)).compression:
            return None
        with _opened(path) as file:
            for entry in sorted(alike, key=lambda entry: -entry.size):
                if not 0 < entry.size < file.size():
                    continue
                ends = (_tail(file, end).endswith(b"\n") for end in (entry.size, file.size()))
                if not all(ends) and self._starts_with(file, entry):
                    return entry
        return None

    def _starts_with(self, file: pa.NativeFile, entry: Entry) -> bool:
        """Whether the file starts with all that `entry` saw, rows of erased users included."""
        may_be_same = entry.erased_rows or self._tail_of(entry) == _tail(file, entry.size)
        return bool(may_be_same and _fingerprint(file, entry.size) == entry.fingerprint)

    def _tail_of(self, entry: Entry, end: int | None = None) -> bytes:
        """The last bytes of an entry's copy, or those before `end`."""
        copy = self.folder / entry.copy_file
        with copy.file_system.open_input_file(copy.path) as file:
            return _tail(file, min(end or file.size(), file.size()))

    def _copy(self, path: str, earlier: Entry | None) -> tuple[Entry, bool]:
        """The new entry, and whether the file starts with all that `earlier` saw of it."""
        name, digest, has_grown = new_copy_name(), hashlib.sha256(), False
        copy = self.folder / name
        copy.parent.make_folder()
        with _opened(path) as file, copy.file_system.open_output_stream(copy.path) as writer:
            unfinished = self._half_written(path, file, earlier)
            size = file.size() - unfinished
            shared = min(earlier.size, size) if earlier else 0
            for count in (shared, size - shared):
                for chunk in _chunks(file, count):
                    digest.update(chunk)
                    writer.write(chunk)
                has_grown |= bool(earlier and shared and digest.hexdigest() == earlier.fingerprint)
        copy.sync()
        before = None
        if earlier and has_grown:
            before = earlier.total if size > earlier.size else earlier.before_growing
        entry = Entry(
            path=path,
            source=self.source.address,
            size=size,
            fingerprint=digest.hexdigest(),
            copy_file=name,
            is_unfinished=bool(unfinished),
            before_growing=before,
        )
        return entry, has_grown

    def _half_written(self, path: str, file: pa.NativeFile, earlier: Entry | None) -> int:
        """The length of a last line that its writer is still in the middle of, or else 0.

        Many finished files lack a last line end, so that alone proves nothing.
        """
        place, size = Location(path), file.size()
        is_text = "\n".encode(self.source.encoding or "utf-8").endswith(b"\n")
        if File.at(place).compression or not is_text:
            return 0
        *lines, last = _tail(file, size).split(b"\n")
        if not lines or not last.strip() or last.rstrip().endswith((b"}", b"]", b"PAR1")):
            return 0
        if place.file_system.get_file_info(place.path).mtime < self.now - QUIET:
            return 0
        shows = _last_field_is_cut(lines[1:], last) or self._ended_its_lines(file, earlier)
        return len(last) if shows else 0

    def _ended_its_lines(self, file: pa.NativeFile, earlier: Entry | None) -> bool:
        """Whether the same text, since extended or cut, had a line end at the last look."""
        if earlier is None:
            return False
        if earlier.size <= file.size():
            return _tail(file, earlier.size).endswith(b"\n") and self._starts_with(file, earlier)
        is_same_text = self._tail_of(earlier, file.size()) == _tail(file, file.size())
        return is_same_text and self._tail_of(earlier).endswith(b"\n")


def _last_field_is_cut(lines: list[bytes], last: bytes) -> bool:
    """Whether `last` ends in only the start of what all `lines` end in, as 170000 of 1700000000."""

    def shape(line: bytes) -> bytes:
        return re.sub(rb"\d", b"0", re.split(rb"[,;|\t]|::", line)[-1].strip())

    own, usual = shape(last), [shape(line) for line in lines if line.strip()]
    # Short numbers, such as ratings and quantities, differ in length by nature.
    return len(usual) > 1 and all(
        len(other) > max(len(own), 4) and other.startswith(own) for other in usual
    )


def _told_by_name(path: str) -> tuple[object, ...]:
    """What a file's path says about how to read it. Equal bytes may differ in this."""
    compression = File.at(Location(path)).compression
    return compression, format_by_name(path), partition_values(path), day_in_name(path)


def _opened(path: str) -> pa.NativeFile:
    place = Location(path)
    try:
        return place.file_system.open_input_file(place.path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from None


def _chunks(file: pa.NativeFile, count: int) -> Iterator[bytes]:
    while count > 0 and (chunk := file.read(min(count, CHUNK_BYTES))):
        count -= len(chunk)
        yield chunk


def _fingerprint(file: pa.NativeFile, size: int) -> str:
    """The SHA-256 of the file's first `size` bytes."""
    digest = hashlib.sha256()
    for chunk in _chunks(file, size):
        digest.update(chunk)
    file.seek(0)
    return digest.hexdigest()


def _tail(file: pa.NativeFile, end: int) -> bytes:
    start = max(0, end - TAIL_BYTES)
    tail = bytes(file.read_at(end - start, start))
    file.seek(0)
    return tail
