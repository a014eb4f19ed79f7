"""Lets rows stay in Python from one kernel to the next.

Spark turns Arrow's columns into rows and back on each side of a kernel, which for array columns
costs several times what most kernels do. So a DataFrame that is made here remembers its `Flow`. If
its next step is a kernel too, that joins the flow. For anything else it is an ordinary DataFrame.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame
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
