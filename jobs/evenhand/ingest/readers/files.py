"""Which files a path names, and what their names say."""

import datetime as dt
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from evenhand.errors import InputError, error_reason
from evenhand.ingest.settings import Format, TableFormat
from evenhand.storage import Location

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
# A published data set's folder holds other tables too. These are its log and its items file.
DATA_SETS = {"ratings.csv": "movies.csv", "ratings.dat": "movies.dat", "u.data": "u.item"}
NETFLIX_LOG = r"(mv|combined_data)_\d+\.txt"
NEVER_DATA = r"readme.*|licen[cs]e.*|_.*|.*\.(md|ya?ml|crc|md5|sha\d*|tmp|part|partial|bak)"


@dataclass(frozen=True)
class File:
    """A file to read. `path` is where the user put it, and `stored` is where its bytes are."""

    path: str
    stored: Location
    # For an excerpt: what the whole file showed, since the rows that are left may not.
    format: Format | None = None
    decimal: str | None = None
    # For a table: some of its rows, which stand in for a file's bytes.
    rows: pa.Table | None = field(default=None, compare=False)

    @staticmethod
    def from_rows(table: str, rows: pa.Table | None) -> "File":
        return File(table, Location(table), rows=rows)

    @staticmethod
    def at(location: Location) -> "File":
        return File(location.address, location)

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(posixpath.splitext(self.path.lower())[1])


@dataclass(frozen=True)
class Listing:
    """The files that a path names. `stamps` has a text for each, which changes when it does."""

    stamps: dict[str, str]
    skipped: list[str]
    sizes: dict[str, int]

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def files(self) -> list[File]:
        return [File.at(Location(path)) for path in self.stamps]


def plain_name(path: str) -> str:
    """A file's name in lower case, without endings of rotation or compression, as in `.2.gz`."""
    return re.sub(r"([.-][\d-]+)?(\.gz|\.bz2|\.zst)?$", "", posixpath.basename(path).lower())


def uncompressed_path(path: str) -> str:
    """The path that a compressed file had before it was compressed."""
    stem, ending = posixpath.splitext(path)
    return stem if ending.lower() in COMPRESSIONS else path


def format_by_name(path: str) -> Format | None:
    name = plain_name(path)
    if re.fullmatch(r"u\.data|u[1-5ab]\.(base|test)|ratings\.dat", name):
        return "movielens"
    return FORMATS.get(posixpath.splitext(name)[1])


def partition_values(path: str) -> dict[str, str | None]:
    """The columns that folders such as `date=2024-01-31/` add to the files in them."""
    pairs = re.findall(r"/([^/=]+)=([^/]*)(?=/)", path)
    return {key: None if "HIVE_DEFAULT" in value else unquote(value) for key, value in pairs}


def day_in_name(path: str) -> dt.date | None:
    """The last date in the file's name, or in folders such as `date=2024-01-31` or `2024/01/31`.

    A folder such as `shop-2024-01-31` tells when somebody made it, and not what its files hold.
    """
    *folders, name = (re.sub(r"^\w+=", "", part) for part in path.split("/")[-5:])
    tail = "/".join([*(part if re.fullmatch(r"[\d_-]+", part) else "" for part in folders), name])
    dates = re.findall(r"(?<!\d)((?:19|20)\d\d)([-_/]?)(\d\d)\2(\d\d)(?!\d)", tail)
    try:
        return dt.date(int(dates[-1][0]), int(dates[-1][2]), int(dates[-1][3])) if dates else None
    except ValueError:
        return None


def list_files(path: str, leave_out: Sequence[Location] = ()) -> Listing:
    """The files that a file name, folder, glob or URI stands for, in order of their paths."""
    try:
        base, pattern = Location.of(path), list[str]()
        # Brackets in a name that exists are part of the name.
        while re.search(r"[*?\[]", base.address) and not base.exists():
            base, pattern = base.parent, [base.name, *pattern]
        for folder in _folders_above(base):
            _refuse_a_table(folder)
        found = {
            location.address: (info, is_named)
            for location, info, is_named in _walk(base, _info(base), pattern, set(leave_out))
        }
        named = [name for name, (_, is_named) in found.items() if is_named]
        chosen, skipped = _logs_among(sorted(found.keys() - named))
        stamps = {name: _stamp(name, found[name][0]) for name in sorted(named + chosen)}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot list {path}: {error_reason(error)}.") from None
    return Listing(stamps, skipped, {name: found[name][0].size for name in stamps})


def table_format_at(path: str) -> TableFormat | None:
    """The format of the table in that folder, if it holds one."""
    folder = Location.of(path)
    # What cannot be listed is reported by whoever reads it.
    with suppress(OSError, ValueError):
        if (folder / "_delta_log").exists():
            return "delta"
        named = [folder] if path.endswith(".json") else (folder / "metadata").children()
        if any(re.search(r"\.metadata\.json(\.gz)?$", file.name) for file in named):
            return "iceberg"
    return None


def _refuse_a_table(folder: Location) -> None:
    """Raises if the folder is a table, whose files also hold deleted and replaced rows."""
    if kind := table_format_at(folder.address):
        raise InputError(
            f"{folder} is a table of {kind.title()}, whose files also hold deleted rows: give "
            f"that folder as the path, with format: {kind}."
        )
    with suppress(OSError):
        if (folder / ".hoodie").exists():
            raise InputError(
                f"{folder} is a table of Hudi, whose files also hold deleted rows: give its name "
                "in a catalogue as `table`, or export it as plain Parquet."
            )


def _folders_above(place: Location) -> Iterator[Location]:
    """The folders that would be a table's own, if `place` were among its data files."""
    while place.parent.name and not place.parent.address.endswith(":"):
        may_lie_in_one = place.name == "data" or re.search(r"=|\.parquet$", place.name)
        if not may_lie_in_one:
            return
        place = place.parent
        yield place


def path_covers(path: str, file: str) -> bool:
    """Whether `path` would stand for `file`, if that existed."""
    address = Location.of(path).address
    return f"{file}/".startswith(f"{address}/") or fnmatch.fnmatchcase(file, address)


def _info(location: Location) -> fs.FileInfo:
    return location.file_system.get_file_info(location.path)


def _walk(
    place: Location,
    info: fs.FileInfo,
    pattern: list[str],
    leave_out: set[Location],
    named: bool = True,
) -> Iterator[tuple[Location, fs.FileInfo, bool]]:
    """Files, and whether the user picked each by its name or only by its folder."""
    if info.type == fs.FileType.File and not pattern:
        yield place, info, named
    if info.type != fs.FileType.Directory:
        return
    wanted, rest = (pattern[0], pattern[1:]) if pattern else ("*", [])
    if wanted == "**":
        yield from _walk(place, info, rest, leave_out)
        wanted, rest = "*", pattern
    for child in place.file_system.get_file_info(fs.FileSelector(place.path)):
        name = child.base_name
        if name in ("_delta_log", "metadata", ".hoodie"):
            _refuse_a_table(place)
        is_scratch = name.startswith("_") and "=" not in name and not child.is_file
        if is_scratch or name.startswith((".", "~$")) or (inner := place / name) in leave_out:
            continue
        if fnmatch.fnmatchcase(name.lower(), wanted.lower()):
            yield from _walk(inner, child, rest, leave_out, named=wanted != "*")


def _logs_among(paths: list[str]) -> tuple[list[str], list[str]]:
    """The logs in a folder, and the other files that the user should hear were skipped."""
    names = {path: plain_name(path) for path in paths}
    for log, items in DATA_SETS.items():
        if {log, items} <= set(names.values()):
            return [path for path in paths if names[path] == log], []
    if netflix := [path for path in paths if re.fullmatch(NETFLIX_LOG, names[path])]:
        return netflix, []
    formats = {path: format_by_name(path) for path in paths}
    known = [path for path in paths if formats[path]]
    others = [
        path for path in paths if not (formats[path] or re.fullmatch(NEVER_DATA, names[path]))
    ]
    return (known, others) if known else (others, [])


def _stamp(path: str, info: fs.FileInfo) -> str:
    # A copy can keep the size and the time of last writing, but not a disk's time of last change.
    changed = os.stat(path).st_ctime_ns if Location(path).is_local else 0  # noqa: PTH116
    return f"{info.size}-{info.mtime_ns}-{changed}"
