"""Rows of unequal length in two flat arrays: how an array column looks to a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from evenhand.deferred import np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    Array = NDArray[Any]
else:
    Array = Any


class Ragged(NamedTuple):
    """Row r is `values[offsets[r]:offsets[r + 1]]`. Numba accepts it as an argument."""

    offsets: NDArray[np.int64]
    values: Array

    @staticmethod
    def from_lengths(lengths: Array, values: Array) -> Ragged:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return Ragged(offsets, values)

    @staticmethod
    def from_rows(rows: Iterable[Sequence[Any]], dtype: DTypeLike = "int32") -> Ragged:
        rows = list(rows)
        values = np.array([value for row in rows for value in row], dtype)
        return Ragged.from_lengths(np.array([len(row) for row in rows], np.int64), values)

    @staticmethod
    def from_padded(matrix: Array, present: NDArray[np.bool_]) -> Ragged:
        return Ragged.from_lengths(present.sum(axis=1), matrix[present])

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def row(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def owners(self) -> NDArray[np.int64]:
        """The row of each value."""
        return np.repeat(np.arange(self.size), self.lengths)

    def positions(self) -> NDArray[np.int64]:
        """Each value's place in its row, from 0."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def pair_keys(self) -> NDArray[np.int64]:
        """An integer for each value that sorts by row, then by value. Its low half is the value."""
        return self.owners() << 32 | self.values

    def with_values(self, values: Array) -> Ragged:
        return Ragged(self.offsets, values)

    def where(self, keep: NDArray[np.bool_]) -> Ragged:
        """The same rows, with only the values that `keep` marks."""
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        return Ragged(np.searchsorted(kept, self.offsets), self.values[kept])

    def joined(self, other: Ragged) -> Ragged:
        """Each row, followed by the same row of `other`."""
        if not len(other.values):
            return self
        values = np.insert(self.values, np.repeat(self.offsets[1:], other.lengths), other.values)
        return Ragged(self.offsets + other.offsets, values)

    def padded(self, fill: float, width: int | None = None) -> Array:
        """A rows × width matrix. Only for rows of bounded length: a history can be a bot's."""
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        width = longest if width is None else width
        matrix = np.full((self.size, width), fill, self.values.dtype)
        values = self.values if longest <= width else self.values[self.positions() < width]
        matrix[np.arange(width) < lengths[:, None]] = values
        return matrix

    def tolist(self) -> list[list[Any]]:
        return [self.row(index).tolist() for index in range(self.size)]
