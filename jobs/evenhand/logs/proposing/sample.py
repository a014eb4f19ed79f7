"""The rows of a log that `init` looks at."""

import datetime as dt
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.logs.ingesting.events import judge
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.reading import times
from evenhand.logs.reading.files import File
from evenhand.logs.reading.reader import Rows
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.values import as_text, matches

SAMPLE_FILES, SAMPLE_ROWS = 400, 2_000_000


def take_sample(
    log: Mapping, files: list[File], further: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The start of files from all over the log, which for a small log is all of it.

    Returns the rows as ingest judges them, and the `further` columns of the same rows.
    """
    chosen = files[:: -(-len(files) // SAMPLE_FILES)]
    now, judged, others, size = dt.datetime.now(dt.UTC), [], [], 0
    for number, table in enumerate(map(log.open, chosen), 1):
        spelled = {name: table.column(name, "") for name in further if table.may_have(name)}
        for rows in table.read([*log.names_in(table), *spelled.values()]):
            columns = judge(rows, table, log, now) | _gaps(rows, table, log)
            judged.append(pa.record_batch(columns).drop_columns(["content", "day"]))
            cells = {name: as_text(rows.columns[own]) for name, own in spelled.items()}
            absent = pa.nulls(len(rows), pa.string())
            others.append(pa.record_batch({name: cells.get(name, absent) for name in further}))
            size += len(rows)
            if size > SAMPLE_ROWS * number / len(chosen):
                break
    return _frame(judged), _frame(others)


def is_partial(files: list[File], sample: pd.DataFrame) -> bool:
    return len(files) > SAMPLE_FILES or len(sample) > SAMPLE_ROWS


def _gaps(rows: Rows, table: Table, log: Mapping) -> dict[str, pa.Array]:
    """Which rows are malformed, and which have nothing where their time or value should be."""
    gaps = dict.fromkeys(("lacks_time", "lacks_value"), pa.repeat(False, len(rows)))
    if len(log.time_columns) == 1:
        text = as_text(log.time_cells(rows, table))
        gaps["lacks_time"] = pc.or_(text.is_null(), matches(text, times.ZERO))
    if name := log.columns.get("value"):
        gaps["lacks_value"] = as_text(rows.columns[table.column(name, "value")]).is_null()
    return gaps | {"malformed": rows.problem.is_valid()}


def _frame(blocks: list[pa.RecordBatch]) -> pd.DataFrame:
    return pa.Table.from_batches(blocks).to_pandas(strings_to_categorical=True)
