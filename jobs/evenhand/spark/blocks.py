"""The adapter between Spark DataFrames and kernels, which are plain functions on NumPy blocks.

`map_blocks` and `map_partitions` make a DataFrame of what a kernel returns. `sum_blocks` and
`in_one_task` bring a small result to the driver. Kernels that follow each other run in one Python
task: see `FusedSteps`.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from evenhand.deferred import F, np, pa
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import cores

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType

T = TypeVar("T")
# What a kernel returns: columns of equal length, by name.
Columns = Mapping[str, "Array | Ragged | pa.Array"]
# What a kernel of `sum_blocks` returns: anything that `+` adds up, under any keys.
Totals = dict[Any, Any]
Step = Callable[[Iterable["pa.RecordBatch"]], Iterable["pa.RecordBatch"]]

_PARSED_SCHEMAS: dict[str, StructType] = {}
_FUSED_STEPS: WeakKeyDictionary[DataFrame, FusedSteps] = WeakKeyDictionary()


@dataclass(frozen=True)
class Block:
    """Some rows of a DataFrame, usually one for each user, as read-only NumPy arrays.

    `len(block)` is the number of rows, `block[name]` is a plain column, `block.ragged(name)` is an
    array column, and `name in block` says whether there is such a column.

    Attributes:
        batch: The rows in Arrow's memory, of which the arrays are views.

    Example:
        >>> users = Block.of({"user": [7, 8], "history": Ragged.from_rows([[0, 2], [1]])})
        >>> len(users), users["user"].tolist(), users.ragged("history").tolist()
        (2, [7, 8], [[0, 2], [1]])
    """

    batch: pa.RecordBatch

    @staticmethod
    def of(columns: Columns) -> Block:
        """Makes a block, for instance to test a scorer without Spark.

        Args:
            columns: By name, an array for each plain column and a `Ragged` for each array column.
        """
        return Block(pa.record_batch({name: _to_arrow(data) for name, data in columns.items()}))

    @staticmethod
    def stacked(blocks: Iterable[Block]) -> Block:
        """Returns the rows of one or more blocks as a single block."""
        batches = [block.batch for block in blocks]
        return Block(batches[0] if len(batches) == 1 else pa.concat_batches(batches))

    @property
    def columns(self) -> dict[str, pa.Array]:
        """The columns by name, as Arrow arrays."""
        return dict(zip(self.batch.schema.names, self.batch.columns, strict=True))

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def __contains__(self, name: str) -> bool:
        return name in self.batch.schema.names

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.batch[name].to_numpy(zero_copy_only=False))

    def ragged(self, name: str) -> Ragged:
        """Returns an array column. A null, such as an outer join leaves, becomes an empty row.

        Args:
            name: The column's name, such as `history`.
        """
        column = self.batch[name]
        lengths = column.value_lengths().fill_null(0).to_numpy()
        return Ragged.from_lengths(lengths, column.flatten().to_numpy(zero_copy_only=False))

    def unpacked(self, name: str, dtype: DTypeLike) -> Ragged:
        """Returns a column that `as_bytes` made. A null becomes an empty row here too."""
        column = self.batch[name].fill_null(b"")
        _, offsets, data = column.buffers()
        ends = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
        values = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]].view(dtype)
        return Ragged((ends - ends[0]).astype(np.int64) // values.itemsize, values)

    def without_truth(self) -> Block:
        """Returns the block without its held-out items, for code that must not know them."""
        kept = [name for name in self.columns if not name.startswith("truth")]
        return Block(self.batch.select(kept))

    def where(self, keep: Array) -> Block:
        """Returns the rows for which the mask `keep` is true."""
        return self if keep.all() else Block(self.batch.filter(keep))

    def slices(self, rows: int) -> Iterator[Block]:
        """Cuts the block into blocks of at most so many rows."""
        return (Block(self.batch.slice(start, rows)) for start in range(0, len(self), rows))


def map_blocks(
    frame: DataFrame, kernel: Callable[[Block], Columns], schema: str, most_rows: int = sys.maxsize
) -> DataFrame:
    """Runs `kernel` on each block of `frame`.

    Args:
        frame: The input rows.
        kernel: Turns a block into columns. Spark broadcasts whatever it closes over.
        schema: The result's columns, as DDL. Those that the kernel does not return pass through.
        most_rows: The size to which larger blocks are cut first.
    """

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        parts = (part for block in blocks for part in block.slices(min(most_rows, len(block))))
        return ({**part.columns, **kernel(part)} for part in parts)

    return map_partitions(frame, run, schema)


def map_partitions(
    frame: DataFrame, kernel: Callable[[Iterator[Block]], Iterable[Columns]], schema: str
) -> DataFrame:
    """Runs `kernel` once for each partition, on all its blocks. It yields rows of `schema`."""
    return _add_kernel(FusedSteps.of(frame), kernel, schema)


def sum_blocks(frame: DataFrame, kernel: Callable[[Block], Totals]) -> Totals:
    """Adds up, key by key, the numbers or item-sized arrays that `kernel` gives for each block."""

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        yield {"totals": pa.array([pickle.dumps(_add_totals(map(kernel, blocks)))])}

    # One subtotal a core, so what reaches the driver does not grow with the data.
    tasks = FusedSteps.of(frame).in_tasks(cores(frame.sparkSession))
    subtotals = _add_kernel(tasks, run, "totals binary").collect()
    return _add_totals(pickle.loads(row[0]) for row in subtotals)


def in_one_task(
    frame: DataFrame, function: Callable[[Block], T], key: str = "user", if_empty: T | None = None
) -> T:
    """Runs `function` on one executor, on all rows at once, and returns its result.

    Args:
        frame: The input rows.
        function: Gets them as one block. Its result is pickled.
        key: The column by which the rows are sorted, so that partitioning changes nothing.
        if_empty: The result if there are no rows. A frame that may have none needs this.
    """

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        if rows := concatenated(blocks):
            result = function(Block(rows.batch.sort_by(key)))
            yield {"result": pa.array([pickle.dumps(result)])}

    collected = _add_kernel(FusedSteps.of(frame).in_tasks(1), run, "result binary").collect()
    if not collected and if_empty is not None:
        return if_empty
    result: T = pickle.loads(collected[0][0])
    return result


def concatenated(blocks: Iterable[Block]) -> Block | None:
    """Returns a whole partition as one block, or None if it is empty."""
    blocks = list(blocks)
    return Block.stacked(blocks) if blocks else None


def in_chunks(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    """Yields the same rows in blocks of at least so many, except for the last."""
    waiting: list[Block] = []
    for block in blocks:
        waiting.append(block)
        if sum(map(len, waiting)) >= rows:
            yield Block.stacked(waiting)
            waiting = []
    if waiting:
        yield Block.stacked(waiting)


def as_bytes(rows: Ragged) -> pa.Array:
    """Packs rows into a binary column, which Spark moves far faster than an array column.

    `Block.unpacked` reads it.
    """
    values = np.ascontiguousarray(rows.values)
    offsets = pa.array(rows.offsets * values.itemsize, pa.int32()).buffers()[1]
    buffers = [None, offsets, pa.py_buffer(values.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(), rows.size, buffers)


def never_broadcast(frame: DataFrame) -> DataFrame:
    """Marks one side of a join of users, so that neither is broadcast in a caller's own session."""
    return frame.hint("merge")


def parse_schema(spark: SparkSession, schema: str) -> StructType:
    """Parses DDL such as `tables.LISTS`. Spark 3.5 has no `StructType.fromDDL`."""
    if schema not in _PARSED_SCHEMAS:
        column = F.lit(None).cast(f"struct<{schema}>")
        struct: Any = spark.range(0).select(column).schema[0].dataType
        _PARSED_SCHEMAS[schema] = struct
    return _PARSED_SCHEMAS[schema]


def arrow_schema(struct: StructType) -> pa.Schema:
    """Returns the Arrow types in which Spark expects rows of this schema."""
    # An internal name: PySpark has no public function for this.
    from pyspark.sql.pandas.types import to_arrow_schema

    return to_arrow_schema(struct)


@dataclass(frozen=True)
class FusedSteps:
    """Python steps that run one after another, in one task, on each partition of `rows`.

    Spark turns Arrow's columns into rows and back on each side of a kernel, which for array columns
    costs several times what most kernels do. So for each DataFrame that a kernel makes, we remember
    the steps behind it. A kernel that follows is added to those steps, and the rows stay in Python.
    For any other use it is an ordinary DataFrame.
    """

    rows: DataFrame
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of(frame: DataFrame) -> FusedSteps:
        """Returns the steps behind a frame. A cached one has none, or they would run again."""
        if frame.is_cached:
            return FusedSteps(frame)
        return _FUSED_STEPS.get(frame) or FusedSteps(frame)

    def then(self, step: Step) -> FusedSteps:
        return replace(self, steps=(*self.steps, step))

    def in_tasks(self, most: int) -> FusedSteps:
        return replace(self, rows=self.rows.coalesce(most))

    def to_frame(self, schema: StructType) -> DataFrame:
        steps, rows, names = self.steps, self.rows, self.rows.columns
        if any("." in name or "`" in name for name in names):
            # `mapInArrow` would take such a column of a user's table for a field of a struct.
            rows = rows.toDF(*(f"c{number}" for number in range(len(names))))
            steps = (lambda batches: (batch.rename_columns(names) for batch in batches), *steps)

        def run(batches: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
            for step in steps:
                batches = step(batches)
            return batches

        return self.attach_to(rows.mapInArrow(run, schema))

    def attach_to(self, frame: DataFrame) -> DataFrame:
        """Remembers that these steps give the rows of `frame`, and returns the frame."""
        _FUSED_STEPS[frame] = self
        return frame


def _add_kernel(
    fused: FusedSteps, kernel: Callable[[Iterator[Block]], Iterable[Columns]], schema: str
) -> DataFrame:
    struct = parse_schema(fused.rows.sparkSession, schema)
    fields = arrow_schema(struct)

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for columns in kernel(Block(batch) for batch in batches if batch.num_rows):
            arrays = [_to_arrow(columns[field.name]).cast(field.type) for field in fields]
            yield pa.record_batch(arrays, schema=fields)

    return fused.then(run).to_frame(struct)


def _add_totals(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for key, amount in part.items():
            totals[key] = totals[key] + amount if key in totals else amount
    return totals


def _to_arrow(data: Array | Ragged | pa.Array) -> pa.Array:
    if isinstance(data, Ragged):
        return pa.ListArray.from_arrays(data.offsets.astype(np.int32), data.values)
    return data if isinstance(data, pa.Array) else pa.array(data)
