"""Finds and drops users' rows in Parquet files."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.ingest.erased import ErasedUsers

# Gives, for each value of a column, whether its row is to go.
Test = Callable[[pa.ChunkedArray], Any]


class ErasedUserMatcher:
    """Finds erased users in columns of ids, and remembers in `found` those that it has seen."""

    def __init__(self, erased: ErasedUsers) -> None:
        self.found: set[str] = set()
        self._erased = erased
        self._tested = pa.array([], pa.string())

    def among(self, users: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """For each id, whether it was erased.

        Every version holds much the same users, so each id's digest is worked out only once.
        """
        users = users.cast(pa.string())
        distinct = users.unique()
        new = distinct.filter(pc.invert(pc.is_in(distinct, self._tested)))
        self.found.update(new.filter(self._erased.among(new)).to_pylist())
        self._tested = pa.concat_arrays([self._tested, new])
        return pc.is_in(users, pa.array(self.found, pa.string()))


def holds(file: pa.NativeFile, column: str, is_erased: Test) -> bool:
    """Whether any row is to go. Only `column` is read, and a file without it has no such row."""
    table = pq.ParquetFile(file)
    if column not in table.schema_arrow.names:
        return False
    groups = (table.read_row_group(n, [column]) for n in range(table.num_row_groups))
    return any(pc.any(is_erased(group[column])).as_py() for group in groups)


def without(file: pa.NativeFile, column: str, is_erased: Test) -> tuple[pa.Buffer, int]:
    """The file without those rows, and how many they were. The order and row groups are kept."""
    table, content, dropped = pq.ParquetFile(file), pa.BufferOutputStream(), 0
    with pq.ParquetWriter(content, table.schema_arrow) as writer:
        for number in range(table.num_row_groups):
            group = table.read_row_group(number)
            kept = group.filter(pc.invert(is_erased(group[column])))
            dropped += len(group) - len(kept)
            if len(kept):
                writer.write_table(kept, row_group_size=len(kept))
    return content.getvalue(), dropped


def numbers_of(file: pa.NativeFile, matcher: ErasedUserMatcher) -> list[int]:
    """From a part of a version's `users`: the numbers by which its factors know erased users."""
    table = pq.ParquetFile(file)
    if "number" not in table.schema_arrow.names:
        return []
    users = table.read(["user", "number"])
    return list(users["number"].filter(matcher.among(users["user"])).to_pylist())
