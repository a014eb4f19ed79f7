"""Lets rows stay in Python from one kernel to the next.

Spark turns Arrow's columns into rows and back on each side of a kernel, which for array columns
costs several times what most kernels do. So a DataFrame that is made here remembers its `Flow`. If
its next step is a kernel too, that joins the flow. For anything else it is an ordinary DataFrame.

The one adapter between Spark DataFrames and kernels that work on NumPy blocks.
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


Step = Callable[[Iterable["pa.RecordBatch"]], Iterable["pa.RecordBatch"]]

_FLOWS: WeakKeyDictionary[DataFrame, Flow] = WeakKeyDictionary()


@dataclass(frozen=True)
class Flow:
    """The steps that make some rows, within one task, of each partition of `source`."""

    source: DataFrame
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of(frame: DataFrame) -> Flow:
        return Flow(frame) if frame.is_cached else _FLOWS.get(frame) or Flow(frame)

    def then(self, step: Step) -> Flow:
        return replace(self, steps=(*self.steps, step))

    def in_tasks(self, most: int) -> Flow:
        return replace(self, source=self.source.coalesce(most))

    def frame(self, schema: StructType) -> DataFrame:
        steps, source, names = self.steps, self.source, self.source.columns
        if any("." in name or "`" in name for name in names):
            # `mapInArrow` would take such a column of a user's table for a field of a struct.
            source = source.toDF(*(f"c{number}" for number in range(len(names))))
            steps = (lambda batches: (x.rename_columns(names) for x in batches), *steps)

        def run(batches: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
            for step in steps:
                batches = step(batches)
            return batches

        return self.standing_for(source.mapInArrow(run, schema))

    def standing_for(self, frame: DataFrame) -> DataFrame:
        """Notes that this flow gives the rows of `frame`, and returns that."""
        _FLOWS[frame] = self
        return frame


Columns = Mapping[str, "Array | Ragged | pa.Array"]
Totals = dict[Any, Any]
T = TypeVar("T")
_STRUCTS: dict[str, Any] = {}


@dataclass(frozen=True)
class Block:
    """Some rows of a DataFrame. Its arrays are read-only views of Arrow's memory."""

    batch: pa.RecordBatch

    @staticmethod
    def of(columns: Columns) -> Block:
        return Block(pa.record_batch({name: _to_arrow(data) for name, data in columns.items()}))

    @staticmethod
    def stacked(blocks: Iterable[Block]) -> Block:
        batches = [block.batch for block in blocks]
        return Block(batches[0] if len(batches) == 1 else pa.concat_batches(batches))

    @property
    def columns(self) -> dict[str, pa.Array]:
        return dict(zip(self.batch.schema.names, self.batch.columns, strict=True))

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def __contains__(self, name: str) -> bool:
        return name in self.batch.schema.names

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.batch[name].to_numpy(zero_copy_only=False))

    def ragged(self, name: str) -> Ragged:
        """An array column. A null, as an outer join leaves, is an empty row."""
        column = self.batch[name]
        lengths = column.value_lengths().fill_null(0).to_numpy()
        return Ragged.from_lengths(lengths, column.flatten().to_numpy(zero_copy_only=False))

    def unpacked(self, name: str, dtype: DTypeLike) -> Ragged:
        """A column that `as_bytes` made. A null is an empty row here too."""
        column = self.batch[name].fill_null(b"")
        _, offsets, data = column.buffers()
        ends = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
        values = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]].view(dtype)
        return Ragged((ends - ends[0]).astype(np.int64) // values.itemsize, values)

    def without_truth(self) -> Block:
        """The block without its held-out items, for code that must not know them."""
        return Block(self.batch.select([n for n in self.columns if not n.startswith("truth")]))

    def where(self, keep: Array) -> Block:
        return self if keep.all() else Block(self.batch.filter(keep))

    def slices(self, rows: int) -> Iterator[Block]:
        return (Block(self.batch.slice(start, rows)) for start in range(0, len(self), rows))


def arrow_schema(struct: StructType) -> pa.Schema:
    # An internal name: PySpark has no public way to the Arrow types that it expects.
    from pyspark.sql.pandas.types import to_arrow_schema

    return to_arrow_schema(struct)


def parse_schema(spark: SparkSession, schema: str) -> StructType:
    """Spark's reading of a schema such as `tables.LISTS`."""
    if schema not in _STRUCTS:
        column = F.lit(None).cast(f"struct<{schema}>")
        _STRUCTS[schema] = spark.range(0).select(column).schema[0].dataType
    struct: StructType = _STRUCTS[schema]
    return struct


def map_partitions(
    frame: DataFrame, kernel: Callable[[Iterator[Block]], Iterable[Columns]], schema: str
) -> DataFrame:
    """Runs `kernel` on the blocks of each partition. Spark broadcasts what it closes over."""
    return _mapped(Flow.of(frame), kernel, schema)


def map_blocks(
    frame: DataFrame, kernel: Callable[[Block], Columns], schema: str, most_rows: int = sys.maxsize
) -> DataFrame:
    """Runs `kernel` on each block. Columns of `schema` that it does not return pass through."""

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        parts = (part for block in blocks for part in block.slices(min(most_rows, len(block))))
        return ({**part.columns, **kernel(part)} for part in parts)

    return map_partitions(frame, run, schema)


def sum_blocks(frame: DataFrame, kernel: Callable[[Block], Totals]) -> Totals:
    """Adds up, key by key, the numbers or item-sized arrays that `kernel` finds in each block."""

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        yield {"totals": pa.array([pickle.dumps(_total(map(kernel, blocks)))])}

    # One subtotal a core, so what reaches the driver does not grow with the data.
    tasks = Flow.of(frame).in_tasks(cores(frame.sparkSession))
    return _total(pickle.loads(row[0]) for row in _mapped(tasks, run, "totals binary").collect())


def in_one_task(
    frame: DataFrame, function: Callable[[Block], T], key: str = "user", if_empty: T | None = None
) -> T:
    """Runs `function` on an executor, on all rows in order of `key`, and returns its result.

    A frame that may have no rows needs `if_empty`, which is then the result.
    """

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        if rows := concatenated(blocks):
            result = function(Block(rows.batch.sort_by(key)))
            yield {"result": pa.array([pickle.dumps(result)])}

    found = _mapped(Flow.of(frame).in_tasks(1), run, "result binary").collect()
    if not found and if_empty is not None:
        return if_empty
    result: T = pickle.loads(found[0][0])
    return result


def never_broadcast(frame: DataFrame) -> DataFrame:
    """Marks one side of a join of users, so that neither is broadcast in a caller's own session."""
    return frame.hint("merge")


def concatenated(blocks: Iterable[Block]) -> Block | None:
    """A whole partition as one block, or None if it is empty."""
    blocks = list(blocks)
    return Block.stacked(blocks) if blocks else None


def in_chunks(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    """The same rows in blocks of at least so many, but for the last."""
    waiting: list[Block] = []
    for block in blocks:
        waiting.append(block)
        if sum(map(len, waiting)) >= rows:
            yield Block.stacked(waiting)
            waiting = []
    yield from [Block.stacked(waiting)] if waiting else []


def as_bytes(rows: Ragged) -> pa.Array:
    """A binary column, which Spark moves far faster than arrays. `Block.unpacked` reads it."""
    values = np.ascontiguousarray(rows.values)
    offsets = pa.array(rows.offsets * values.itemsize, pa.int32()).buffers()[1]
    buffers = [None, offsets, pa.py_buffer(values.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(), rows.size, buffers)


def _mapped(
    flow: Flow, kernel: Callable[[Iterator[Block]], Iterable[Columns]], schema: str
) -> DataFrame:
    struct = parse_schema(flow.source.sparkSession, schema)
    fields = arrow_schema(struct)

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for columns in kernel(Block(batch) for batch in batches if batch.num_rows):
            arrays = [_to_arrow(columns[field.name]).cast(field.type) for field in fields]
            yield pa.record_batch(arrays, schema=fields)

    return flow.then(run).frame(struct)


def _total(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for key, amount in part.items():
            totals[key] = totals[key] + amount if key in totals else amount
    return totals


def _to_arrow(data: Array | Ragged | pa.Array) -> pa.Array:
    if isinstance(data, Ragged):
        return pa.ListArray.from_arrays(data.offsets.astype(np.int32), data.values)
    return data if isinstance(data, pa.Array) else pa.array(data)
