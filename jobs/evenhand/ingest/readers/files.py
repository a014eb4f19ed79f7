"""Lists the files that a path stands for, and reads dates and formats from their names."""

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
from evenhand.ingest.settings import Format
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
# The log of each MovieLens release, and the items file beside it.
MOVIELENS_FILES = {"ratings.csv": "movies.csv", "ratings.dat": "movies.dat", "u.data": "u.item"}
NETFLIX_LOG = r"(mv|combined_data)_\d+\.txt"
# The other files of those releases, which are skipped without a warning.
OTHER_RELEASE_FILES = (
    r"(movies|tags|links|users|genome-\w+|movie_titles|probe|qualifying|checksums)\.\w+"
    r"|u\.\w+|u[1-5ab]\.(base|test)|.*\.(sh|pl)"
)
_GLOB = r"[*?\[]"
NEVER_DATA = r"readme.*|licen[cs]e.*|_.*|.*\.(md|ya?ml|crc|md5|sha\d*|tmp|part|partial|bak)"


@dataclass(frozen=True)
class File:
    """A file to read, or some rows of a table that are read like one."""

    # Where the user put the file. Messages name it, and its ending tells the format.
    path: str
    # Where its bytes are: the same place, or the archive's copy.
    stored: Location
    # For an excerpt in the archive: what the whole file showed, since the remaining rows may not.
    format: Format | None = None
    decimal: str | None = None
    # For a table: its rows, in place of the bytes.
    rows: pa.Table | None = field(default=None, compare=False)

    @staticmethod
    def at(location: Location) -> "File":
        return File(location.address, location)

    @staticmethod
    def from_rows(table_name: str, rows: pa.Table | None) -> "File":
        return File(table_name, Location(table_name), rows=rows)

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(posixpath.splitext(self.path.lower())[1])


@dataclass(frozen=True)
class Listing:
    """The files that a path stands for, in the order of their paths."""

    # For each file, a text that changes whenever the file does.
    stamps: dict[str, str]
    # Files of a folder that may be data, but were not taken for the log. The run warns about them.
    skipped: list[str]
    sizes: dict[str, int]

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def files(self) -> list[File]:
        return [File.at(Location(path)) for path in self.stamps]


def list_files(path: str, leave_out: Sequence[Location] = ()) -> Listing:
    """Lists the files that a file name, folder, glob or URI stands for.

    A folder is read with its subfolders, except hidden files, scratch folders such as `_temporary`
    and the places in `leave_out`.

    Raises:
        InputError: If the path cannot be listed, or lies in a Delta, Iceberg or Hudi table.
    """
    try:
        base, pattern = Location.of(path), list[str]()
        # Brackets in a name that exists are part of the name.
        while re.search(_GLOB, base.address) and not base.exists():
            base, pattern = base.parent, [base.name, *pattern]
        for folder in _possible_table_roots(base):
            _refuse_table(folder)
        base_info = base.file_system.get_file_info(base.path)
        matches = list(_walk(base, base_info, pattern, set(leave_out)))
        infos = {address: info for address, info, _ in matches}
        named = {address for address, _, is_named in matches if is_named}
        logs, skipped = _logs_and_skipped(sorted(infos.keys() - named))
        stamps = {address: _stamp(address, infos[address]) for address in sorted([*named, *logs])}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot list {path}: {error_reason(error)}.") from None
    return Listing(stamps, skipped, {address: infos[address].size for address in stamps})


def path_covers(path: str, file: str) -> bool:
    """Whether `file` is, fits or lies under `path`, which is read as `list_files` reads it."""

    def fits(pattern: list[str], names: list[str]) -> bool:
        if not (pattern and names):
            return not pattern
        if pattern[0] == "**":
            return fits(pattern[1:], names) or fits(pattern, names[1:])
        is_glob = re.search(_GLOB, pattern[0])
        is_match = is_glob and fnmatch.fnmatchcase(names[0].lower(), pattern[0].lower())
        return bool(is_match or names[0] == pattern[0]) and fits(pattern[1:], names[1:])

    return fits(Location.of(path).address.split("/"), file.split("/"))


def _walk(
    place: Location,
    info: fs.FileInfo,
    pattern: list[str],
    leave_out: set[Location],
    is_named: bool = True,
) -> Iterator[tuple[str, fs.FileInfo, bool]]:
    """Yields each file under `place` that fits the parts of a glob in `pattern`.

    It yields (address, info, is_named). `is_named` is False if only a folder or `*` selected it.
    """
    if info.type == fs.FileType.File and not pattern:
        yield place.address, info, is_named
    if info.type != fs.FileType.Directory:
        return
    wanted, rest = (pattern[0], pattern[1:]) if pattern else ("*", [])
    if wanted == "**":
        yield from _walk(place, info, rest, leave_out)
        wanted, rest = "*", pattern
    for child in place.file_system.get_file_info(fs.FileSelector(place.path)):
        name = child.base_name
        if name in ("_delta_log", "metadata", ".hoodie"):
            _refuse_table(place)
        is_scratch = name.startswith("_") and "=" not in name and not child.is_file
        if is_scratch or name.startswith((".", "~$")) or (inner := place / name) in leave_out:
            continue
        if fnmatch.fnmatchcase(name.lower(), wanted.lower()):
            yield from _walk(inner, child, rest, leave_out, is_named=wanted != "*")


def _logs_and_skipped(paths: list[str]) -> tuple[list[str], list[str]]:
    """Returns the logs among a folder's files, and the skipped files that deserve a warning."""
    names = {path: plain_name(path) for path in paths}
    present, formats = set(names.values()), {path: format_by_name(path) for path in paths}
    movielens = [log for log, items in MOVIELENS_FILES.items() if {log, items} <= present]
    logs = [path for path in paths if names[path] in movielens[:1]]
    logs = logs or [path for path in paths if re.fullmatch(NETFLIX_LOG, names[path])]
    if logs:
        no_logs = f"{NEVER_DATA}|{NETFLIX_LOG}|{OTHER_RELEASE_FILES}"
        others = (path for path in paths if names[path] not in movielens[:1])
        return logs, [path for path in others if not re.fullmatch(no_logs, names[path])]
    known = [path for path in paths if formats[path]]
    others = (path for path in paths if not formats[path])
    unknown = [path for path in others if not re.fullmatch(NEVER_DATA, names[path])]
    return (known, unknown) if known else (unknown, [])


def _stamp(path: str, info: fs.FileInfo) -> str:
    # Copying a file over another can keep its size and its mtime, but not its ctime.
    ctime = os.stat(path).st_ctime_ns if Location(path).is_local else 0  # noqa: PTH116
    return f"{info.size}-{info.mtime_ns}-{ctime}"


def table_format_at(path: str) -> str | None:
    """Returns the format of the table in that folder, if it holds one."""
    folder = Location.of(path)
    # What cannot be listed is reported by whoever reads it.
    with suppress(OSError, ValueError):
        if (folder / "_delta_log").exists():
            return "delta"
        metadata = [folder] if path.endswith(".json") else (folder / "metadata").children()
        if any(re.search(r"\.metadata\.json(\.gz)?$", file.name) for file in metadata):
            return "iceberg"
    return None


def _refuse_table(folder: Location) -> None:
    """Raises if the folder is a table, whose files also hold deleted and replaced rows."""
    if format_ := table_format_at(folder.address):
        raise InputError(
            f"{folder} is a table of {format_.title()}, whose files also hold deleted rows: give "
            f"that folder as the path, with format: {format_}."
        )
    with suppress(OSError):
        if (folder / ".hoodie").exists():
            raise InputError(
                f"{folder} is a table of Hudi, whose files also hold deleted rows: give its name "
                "in a Spark catalog as `table`, or export it as plain Parquet."
            )


def _possible_table_roots(place: Location) -> Iterator[Location]:
    """Yields the folders above `place` that would be a table's, if it were among its data files."""
    while place.parent.name and not place.parent.address.endswith(":"):
        if place.name != "data" and not re.search(r"=|\.parquet$", place.name):
            return
        place = place.parent
        yield place


def plain_name(path: str) -> str:
    """Returns a file's name in lower case, without an ending of log rotation such as `.2.gz`."""
    return re.sub(r"([.-][\d-]+)?(\.gz|\.bz2|\.zst)?$", "", posixpath.basename(path).lower())


def uncompressed_path(path: str) -> str:
    """Returns the path that a compressed file had before it was compressed."""
    stem, ending = posixpath.splitext(path)
    return stem if ending.lower() in COMPRESSIONS else path


def format_by_name(path: str) -> Format | None:
    name = plain_name(path)
    if re.fullmatch(r"u\.data|u[1-5ab]\.(base|test)|ratings\.dat", name):
        return "movielens"
    return FORMATS.get(posixpath.splitext(name)[1])


def partition_values(path: str) -> dict[str, str | None]:
    """Returns the columns that Hive-style folders such as `date=2024-01-31/` add to a file."""
    pairs = re.findall(r"/([^/=]+)=([^/]*)(?=/)", path)
    return {key: None if "HIVE_DEFAULT" in value else unquote(value) for key, value in pairs}


def day_in_name(path: str) -> dt.date | None:
    """Returns the last date in a file's name, or in folders like `date=2024-01-31` or `2024/01/31`.

    A folder such as `shop-2024-01-31` does not count: it tells when somebody made it, and not what
    its files hold.
    """
    *folders, name = (re.sub(r"^\w+=", "", part) for part in path.split("/")[-5:])
    tail = "/".join([*(part if re.fullmatch(r"[\d_-]+", part) else "" for part in folders), name])
    if dates := re.findall(r"(?<!\d)((?:19|20)\d\d)([-_/]?)(\d\d)\2(\d\d)(?!\d)", tail):
        year, _, month, day = dates[-1]
        with suppress(ValueError):
            return dt.date(int(year), int(month), int(day))
    return None
