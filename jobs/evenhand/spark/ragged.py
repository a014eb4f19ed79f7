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
    """Rows of unequal length, such as users' histories. Numba accepts it as an argument.

    Attributes:
        offsets: Where each row starts in `values`, followed by where the last one ends.
        values: All rows' values, one row after another.

    Example:
        >>> histories = Ragged.from_rows([[4, 7], [], [5]])
        >>> histories.offsets.tolist(), histories.values.tolist()
        ([0, 2, 2, 3], [4, 7, 5])
        >>> histories.lengths.tolist(), histories.owners().tolist()
        ([2, 0, 1], [0, 0, 2])
        >>> histories.where(histories.values > 4).tolist()
        [[7], [], [5]]
        >>> histories.padded(-1).tolist()
        [[4, 7], [-1, -1], [5, -1]]
    """

    offsets: NDArray[np.int64]
    values: Array

    @staticmethod
    def from_lengths(lengths: Array, values: Array) -> Ragged:
        """Cuts the flat array `values` into rows of these lengths."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return Ragged(offsets, values)

    @staticmethod
    def from_rows(rows: Iterable[Sequence[Any]], dtype: DTypeLike = "int32") -> Ragged:
        """Makes rows of this `dtype` from Python's lists. It is slow, and meant for small data."""
        rows = list(rows)
        values = np.array([value for row in rows for value in row], dtype)
        return Ragged.from_lengths(np.array([len(row) for row in rows], np.int64), values)

    @staticmethod
    def from_padded(matrix: Array, present: NDArray[np.bool_]) -> Ragged:
        """Makes a row of each row of `matrix`, with the cells for which `present` is true."""
        return Ragged.from_lengths(present.sum(axis=1), matrix[present])

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each row."""
        return np.diff(self.offsets)

    def row(self, index: int) -> Array:
        """Returns the values of one row.

        Args:
            index: The row's number, from 0.
        """
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def owners(self) -> NDArray[np.int64]:
        """Returns the number of each value's row."""
        return np.repeat(np.arange(self.size), self.lengths)

    def positions(self) -> NDArray[np.int64]:
        """Returns each value's position in its row, from 0."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def pair_keys(self) -> NDArray[np.int64]:
        """Returns an integer for each value that sorts by row, and then by value.

        Its high 32 bits are the row's number, and its low 32 bits are the value.
        """
        return self.owners() << 32 | self.values

    def with_values(self, values: Array) -> Ragged:
        """Returns rows of the same lengths, with `values` in the place of the present ones."""
        return Ragged(self.offsets, values)

    def copied(self, dtype: DTypeLike) -> Ragged:
        """Returns the same rows in a writable array of this `dtype`."""
        return Ragged(self.offsets, self.values.astype(dtype))

    def where(self, keep: NDArray[np.bool_]) -> Ragged:
        """Returns the same rows, with only the values for which the flat mask `keep` is true."""
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        return Ragged(np.searchsorted(kept, self.offsets), self.values[kept])

    def joined(self, other: Ragged) -> Ragged:
        """Returns each row, followed by the same row of `other`."""
        if not len(other.values):
            return self
        values = np.insert(self.values, np.repeat(self.offsets[1:], other.lengths), other.values)
        return Ragged(self.offsets + other.offsets, values)

    def padded(self, fill: float, width: int | None = None) -> Array:
        """Returns the rows as a matrix. Give histories a `width`: a bot's can be very long.

        Args:
            fill: The value of the cells past the end of a row.
            width: The number of columns, at which longer rows are cut. By default, the length of
                the longest row.
        """
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        width = longest if width is None else width
        matrix = np.full((self.size, width), fill, self.values.dtype)
        values = self.values if longest <= width else self.values[self.positions() < width]
        matrix[np.arange(width) < lengths[:, None]] = values
        return matrix

    def tolist(self) -> list[list[Any]]:
        """Returns the rows as Python's lists."""
        return [self.row(index).tolist() for index in range(self.size)]
