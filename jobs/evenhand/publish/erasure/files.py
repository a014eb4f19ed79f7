"""Erases users from a folder of a run's files: a version, a comparison, or MLflow's copy of one."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.validation import data_docs
from evenhand.publish.erasure.texts import clean_message, clean_report
from evenhand.publish.files import REPORT_FILE
from evenhand.publish.safe_text import map_strings
from evenhand.storage import Location

# Gives, for each value of a column, whether its row is to be dropped.
RowTest = Callable[[pa.ChunkedArray], Any]

# A report's sample shows somebody's history. It does not say whose, so it may be an erased user's.
_SAMPLES = re.compile(r'<section id="samples".*?</section>', re.DOTALL)
_NO_SAMPLES = (
    '<section id="samples"><p>The sample lists were removed from this report when a user was '
    "erased, since one of them may have been that user's.</p></section>"
)


class Folder(Protocol):
    """A tree of files, named by their paths within it. MLflow's `ArtifactFolder` is one."""

    def files(self) -> list[PurePosixPath]: ...

    def open(self, name: PurePosixPath) -> pa.NativeFile: ...

    def replace(self, name: PurePosixPath, content: bytes | pa.Buffer) -> None: ...

    def delete(self, name: PurePosixPath) -> None: ...


@dataclass(frozen=True)
class StorageFolder:
    """A `Folder` that Evenhand reaches directly, on a disk or an object store."""

    root: Location

    def __str__(self) -> str:
        return str(self.root)

    def files(self) -> list[PurePosixPath]:
        everything = fs.FileSelector(self.root.path, allow_not_found=True, recursive=True)
        entries = self.root.file_system.get_file_info(everything)
        paths = (PurePosixPath(entry.path) for entry in entries if entry.is_file)
        return sorted(path.relative_to(self.root.path) for path in paths)

    def open(self, name: PurePosixPath) -> pa.NativeFile:
        return self.root.file_system.open_input_file((self.root / str(name)).path)

    def replace(self, name: PurePosixPath, content: bytes | pa.Buffer) -> None:
        (self.root / str(name)).write_bytes(content)

    def delete(self, name: PurePosixPath) -> None:
        with suppress(FileNotFoundError):
            (self.root / str(name)).delete()


class ErasedUserMatcher:
    """Finds erased users in columns of ids, and collects in `found` those that it has seen."""

    def __init__(self, erased: ErasedUsers) -> None:
        self.found: set[str] = set()
        self._erased = erased
        self._tested = pa.array([], pa.string())

    def among(self, users: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Says for each id whether it was erased.

        Every version holds much the same users, so each id's digest is computed only once.
        """
        users = users.cast(pa.string())
        distinct = users.unique()
        untested = distinct.filter(pc.invert(pc.is_in(distinct, self._tested)))
        self.found.update(untested.filter(self._erased.among(untested)).to_pylist())
        self._tested = pa.concat_arrays([self._tested, untested])
        return pc.is_in(users, pa.array(self.found, pa.string()))


class FolderEraser:
    """Erases users from one folder, at any depth. Only the files that change are written.

    Args:
        folder: The folder.
        matcher: Recognises the erased users.
        is_abandoned: Whether no run will use the folder again. A file that cannot be read is then
            deleted, and not reported.

    Attributes:
        removed: How many of each kind of thing `erase` removed.
        unreadable: The files that it could not read, and so could not clean.
    """

    def __init__(
        self, folder: Folder, matcher: ErasedUserMatcher, is_abandoned: bool = False
    ) -> None:
        self.removed: Counter[str] = Counter()
        self.unreadable: list[PurePosixPath] = []
        self._folder, self._matcher, self._is_abandoned = folder, matcher, is_abandoned
        self._files = folder.files()
        # The erased users' numbers in each file of a version's table `users`.
        self._erased_numbers: dict[PurePosixPath, list[int]] = {}

    def erase(self) -> None:
        tables = [name for name in self._files if name.suffix == ".parquet"]
        user_tables = [name for name in tables if "users" in name.parent.parts]
        for name in tables:
            # The users' factors are one file of this name, or a folder of files.
            version, is_factors, _ = f"/{name}".partition("/factors/users.parquet")
            if is_factors:
                users = [part for part in user_tables if f"/{part.parent}" == f"{version}/users"]
                self._drop_factors(name, users)
        for name in tables:
            if "lists" in name.parent.parts and name not in user_tables:
                self._drop_rows(name, "user", self._matcher.among, "recommendation")
        # Only `users` tells whose factors are whose, so it comes last, and a repeat can finish.
        for name in user_tables:
            self._drop_rows(name, "user", self._matcher.among, "user record")
        for name in self._files:
            if name.name == REPORT_FILE:
                self._clean_report(name)
            elif name.parts[-2:] == (data_docs.FOLDER, data_docs.RESULT):
                self._clean_data_docs(name)
            elif name.suffix == ".json":
                self._clean_json(name)
            elif name.match(".*.tmp"):
                # A write that was cut short left this, as when an earlier `forget` crashed.
                self._delete(name)

    def _drop_factors(self, name: PurePosixPath, user_tables: list[PurePosixPath]) -> None:
        """Drops the erased users' factors, which know them by their numbers in `user_tables`."""
        for part in (part for part in user_tables if part not in self._erased_numbers):
            with self._tolerating_bad_file(part), self._folder.open(part) as file:
                self._erased_numbers[part] = self._read_erased_numbers(pq.ParquetFile(file))
        if numbers := [x for part in user_tables for x in self._erased_numbers.get(part, ())]:
            is_erased = partial(pc.is_in, value_set=pa.array(numbers, pa.int32()))
            self._drop_rows(name, "number", is_erased, "factor row")

    def _read_erased_numbers(self, parquet: pq.ParquetFile) -> list[int]:
        if "number" not in parquet.schema_arrow.names:
            return []
        users = parquet.read(["user", "number"])
        return list(users["number"].filter(self._matcher.among(users["user"])).to_pylist())

    def _drop_rows(self, name: PurePosixPath, column: str, is_erased: RowTest, kind: str) -> None:
        with self._tolerating_bad_file(name), self._folder.open(name) as file:
            parquet = pq.ParquetFile(file)
            if _has_erased_rows(parquet, column, is_erased):
                content, dropped = _without_erased_rows(parquet, column, is_erased)
                # Spark refuses a file that differs from its checksum, but needs no checksum.
                if (checksum := name.with_name(f".{name.name}.crc")) in self._files:
                    self._folder.delete(checksum)
                self._folder.replace(name, content)
                self.removed[kind] += dropped

    def _clean_report(self, name: PurePosixPath) -> None:
        with self._tolerating_bad_file(name), self._folder.open(name) as file:
            page = file.read().decode()
            cleaned = _SAMPLES.sub(_NO_SAMPLES, clean_report(page))
            if cleaned != page:
                self._folder.replace(name, cleaned.encode())
                self.removed["report passage"] += 1

    def _clean_data_docs(self, name: PurePosixPath) -> None:
        """Drops the values that release 0.1 stored for checks on users."""
        with self._tolerating_bad_file(name), self._folder.open(name) as file:
            result = json.loads(file.read())
            cleaned = data_docs.without_user_ids(result)
            if json.dumps(cleaned, sort_keys=True) != json.dumps(result, sort_keys=True):
                # Only the result shows that the page is not clean, so the page comes first.
                page = data_docs.render_page(cleaned).encode()
                self._folder.replace(name.with_name(data_docs.PAGE), page)
                self._folder.replace(name, json.dumps(cleaned, indent=1).encode())
                self.removed["report passage"] += 1

    def _clean_json(self, name: PurePosixPath) -> None:
        with self._tolerating_bad_file(name), self._folder.open(name) as file:
            document = json.loads(file.read())
            cleaned = map_strings(document, clean_message)
            # These are compared as text, because NaN equals nothing.
            if json.dumps(cleaned) != json.dumps(document):
                self._folder.replace(name, json.dumps(cleaned, indent=1).encode())
                self.removed["message"] += 1

    def _delete(self, name: PurePosixPath) -> None:
        self._folder.delete(name)
        self.removed["unfinished file"] += 1

    @contextmanager
    def _tolerating_bad_file(self, name: PurePosixPath) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # Retention has removed it meanwhile.
        except ValueError:
            if self._is_abandoned:
                self._delete(name)
            elif name not in self.unreadable:
                self.unreadable.append(name)


def _has_erased_rows(parquet: pq.ParquetFile, column: str, is_erased: RowTest) -> bool:
    """Reads only `column`. A file without that column has no such rows."""
    if column not in parquet.schema_arrow.names:
        return False
    groups = (parquet.read_row_group(number, [column]) for number in range(parquet.num_row_groups))
    return any(pc.any(is_erased(group[column])).as_py() for group in groups)


def _without_erased_rows(
    parquet: pq.ParquetFile, column: str, is_erased: RowTest
) -> tuple[pa.Buffer, int]:
    """Returns the file without those rows, and their count. It keeps the order and row groups."""
    content, dropped = pa.BufferOutputStream(), 0
    with pq.ParquetWriter(content, parquet.schema_arrow) as writer:
        for number in range(parquet.num_row_groups):
            group = parquet.read_row_group(number)
            kept = group.filter(pc.invert(is_erased(group[column])))
            dropped += len(group) - len(kept)
            if len(kept):
                writer.write_table(kept, row_group_size=len(kept))
    return content.getvalue(), dropped
