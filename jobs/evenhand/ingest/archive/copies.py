"""Copies the log's new and changed files into the archive.

Events are made from the copy, so a file that is still growing cannot change while it is read.
"""

import datetime as dt
import hashlib
import heapq
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from evenhand.ingest.archive.ledger import (
    ArchivedFile,
    fingerprint,
    new_copy_name,
    open_file,
    read_chunks,
)
from evenhand.ingest.readers.files import (
    File,
    Listing,
    day_in_name,
    format_by_name,
    partition_values,
)
from evenhand.ingest.settings import SourceSettings
from evenhand.storage import Location

TAIL_BYTES = 16 << 10
# A file that has not been written to for this long is finished, however it ends.
FINISHED_AFTER = dt.timedelta(days=1)
# A new file may be a growing one that was renamed. It is compared with this many newest copies.
RENAMED_CANDIDATES = 8


@dataclass(frozen=True)
class Copier:
    """Finds or makes a copy, in the archive's `folder`, of each file of the `listing`."""

    listing: Listing
    settings: SourceSettings
    folder: Location
    now: dt.datetime

    def copy_files(self, known: list[ArchivedFile]) -> tuple[list[ArchivedFile], dict[str, str]]:
        """Copies the files whose content is not among the `known` entries.

        Returns:
            An entry for each file of the log; and, by the path of each file that has only grown,
            the name of its earlier copy.
        """
        stamps = self.listing.stamps
        last_seen = {entry.path: entry for entry in known if entry.status == "present"}
        by_path = {
            path: entry
            for path, entry in last_seen.items()
            if entry.stamp == stamps.get(path) and not entry.is_unfinished
        }
        unmatched = [entry for entry in known if by_path.get(entry.path) is not entry]
        by_path |= self._match_by_content(stamps.keys() - by_path.keys(), unmatched)
        in_use = {entry.copy_file for entry in by_path.values()}
        changed = {path: old for path, old in last_seen.items() if old.copy_file not in in_use}
        latest = heapq.nlargest(
            RENAMED_CANDIDATES, changed.values(), lambda entry: entry.total.last_day or 0
        )
        new = [path for path in stamps if path not in by_path]
        with ThreadPoolExecutor(4) as pool:
            copies = list(pool.map(lambda path: self._copy(path, changed.get(path), latest), new))
        by_path |= {entry.path: entry for entry, _ in copies}
        counting = {"status": "present", "set_aside": None, "is_restored": False}
        present = [
            by_path[path].but(path=path, stamp=stamp, source_path=self.settings.address, **counting)
            for path, stamp in stamps.items()
        ]
        return present, {entry.path: prefix.copy_file for entry, prefix in copies if prefix}

    def _match_by_content(
        self, paths: set[str], entries: list[ArchivedFile]
    ) -> dict[str, ArchivedFile]:
        """Returns, by path, the entries of files that were only touched, resent or renamed."""
        by_content = defaultdict(list)
        for entry in entries:
            by_content[entry.size, entry.fingerprint].append(entry)
        sizes, matches = {entry.size for entry in entries}, {}
        for path in sorted(path for path in paths if self.listing.sizes[path] in sizes):
            size = self.listing.sizes[path]
            equal = by_content[size, fingerprint(Location(path), size)]
            if alike := [entry for entry in equal if _name_hints(entry.path) == _name_hints(path)]:
                match = min(alike, key=lambda entry: entry.path != path)
                equal.remove(match)
                matches[path] = match.but(is_unfinished=False)
        return matches

    def _copy(
        self, path: str, same_name: ArchivedFile | None, latest: list[ArchivedFile]
    ) -> tuple[ArchivedFile, ArchivedFile | None]:
        """Copies a file. Returns its entry, and the earlier copy that it starts with, if any.

        That earlier copy is the one of the `same_name`, or after a renaming one of the `latest`.
        """
        name, digest, prefix = new_copy_name(), hashlib.sha256(), None
        copy = self.folder / name
        copy.parent.make_folder()
        with (
            open_file(Location(path)) as stream,
            copy.file_system.open_output_stream(copy.path) as writer,
        ):
            renamed = (entry for entry in latest if self._may_start_with(path, stream, entry))
            earlier = next(renamed, same_name)
            unfinished_bytes = self._half_written_bytes(path, stream, earlier)
            size = stream.size() - unfinished_bytes
            # Pausing at the earlier copy's size tells, in the same pass, whether it is a prefix.
            pause = min(earlier.size, size) if earlier else 0
            for count in (pause, size - pause):
                for chunk in read_chunks(stream, count):
                    digest.update(chunk)
                    writer.write(chunk)
                if earlier and pause and digest.hexdigest() == earlier.fingerprint:
                    prefix = earlier
        copy.sync()
        entry = ArchivedFile(
            path=path,
            source_path=self.settings.address,
            size=size,
            fingerprint=digest.hexdigest(),
            copy_file=name,
            is_unfinished=bool(unfinished_bytes),
        )
        if prefix:
            entry.before_growing = prefix.total if size > prefix.size else prefix.before_growing
        return entry, prefix

    def _may_start_with(self, path: str, stream: pa.NativeFile, entry: ArchivedFile) -> bool:
        """Whether the file is read as the entry's was, and has its last bytes in the same place."""
        # Ignore the date in the name, the last of `_name_hints`, since rotation may add one.
        if _name_hints(entry.path)[:-1] != _name_hints(path)[:-1]:
            return False
        has_grown = 0 < entry.size < stream.size()
        return has_grown and self._tail_of_copy(entry) == _tail(stream, entry.size)

    def _tail_of_copy(self, entry: ArchivedFile, end: int | None = None) -> bytes:
        """Returns the last bytes of an entry's copy, or the last before `end`."""
        with open_file(self.folder / entry.copy_file) as stream:
            return _tail(stream, min(end or stream.size(), stream.size()))

    def _half_written_bytes(
        self, path: str, stream: pa.NativeFile, earlier: ArchivedFile | None
    ) -> int:
        """Returns the length of a last line that its writer has not finished yet, or else 0.

        Many finished files lack a last line end, so that alone proves nothing. The file must also
        have been written to recently, and either its last field is cut short, or it ended its
        lines when it was last copied.
        """
        file = Location(path)
        has_plain_line_ends = "\n".encode(self.settings.encoding or "utf-8").endswith(b"\n")
        if File.at(file).compression or not has_plain_line_ends:
            return 0
        *lines, last = _tail(stream, stream.size()).split(b"\n")
        if not lines or not last.strip() or last.rstrip().endswith((b"}", b"]", b"PAR1")):
            return 0
        if file.file_system.get_file_info(file.path).mtime < self.now - FINISHED_AFTER:
            return 0
        is_cut = _last_field_is_cut(lines[1:], last) or self._ended_its_lines(file, stream, earlier)
        return len(last) if is_cut else 0

    def _ended_its_lines(
        self, file: Location, stream: pa.NativeFile, old: ArchivedFile | None
    ) -> bool:
        """Whether the `old` copy is the same text, shorter or longer, and ends with a line end."""
        if old is None:
            return False
        if old.size <= stream.size():
            had_line_end = _tail(stream, old.size).endswith(b"\n")
            return had_line_end and fingerprint(file, old.size) == old.fingerprint
        is_same_text = self._tail_of_copy(old, stream.size()) == _tail(stream, stream.size())
        return is_same_text and self._tail_of_copy(old).endswith(b"\n")


def _last_field_is_cut(lines: list[bytes], last: bytes) -> bool:
    """Whether `last` ends in only the start of what all `lines` end in, as 170000 of 1700000000."""

    def shape(line: bytes) -> bytes:
        return re.sub(rb"\d", b"0", re.split(rb"[,;|\t]|::", line)[-1].strip())

    last_shape, shapes = shape(last), [shape(line) for line in lines if line.strip()]
    # Numbers of up to four characters, such as ratings and quantities, vary in length anyway.
    return len(shapes) > 1 and all(
        len(other) > max(len(last_shape), 4) and other.startswith(last_shape) for other in shapes
    )


def _name_hints(path: str) -> tuple[object, ...]:
    """Returns what a path says about its file. If this differs, equal bytes give other events."""
    compression = File.at(Location(path)).compression
    return compression, format_by_name(path), partition_values(path), day_in_name(path)


def _tail(stream: pa.NativeFile, end: int) -> bytes:
    """Returns the last bytes before `end`, and rewinds the stream."""
    start = max(0, end - TAIL_BYTES)
    tail = bytes(stream.read_at(end - start, start))
    stream.seek(0)
    return tail
