"""The sample that `init` looks at: all rows of some users, so that it shows how they return."""

import datetime as dt
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.logs.ingesting.events import judge
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.reading import times
from evenhand.logs.reading.files import File
from evenhand.logs.reading.values import as_text, matches
from evenhand.logs.recognising.conditions import MAYBE_NO_ID

SAMPLE_ROWS, SAMPLE_BYTES = 1_000_000, 120 << 20
# So many rows are read, from the newest files. A row of JSON takes as long as ten others.
READ_ROWS = 30_000_000


def take_sample(log: Mapping, files: Sequence[File]) -> pd.DataFrame:
    """The rows, as ingest judges them, of the users with the lowest hashes.

    `lacks_time` marks those whose time is empty or 0.
    """
    kept: list[pa.Table] = []
    highest = pa.scalar(2**64 - 1, pa.uint64())
    for block in _judged(log, files):
        kept.append(block.filter(pc.less_equal(block["hash"], highest)))
        rows = pa.concat_tables(kept)
        excess = max(len(rows) / SAMPLE_ROWS, rows.nbytes / SAMPLE_BYTES)
        if excess > 1:
            # Making room for more spares a sort after every block.
            lowest = pc.sort_indices(rows["hash"])[: int(0.75 * len(rows) / excess) + 1]
            kept = [rows.take(lowest)]
            highest = pc.max(kept[0]["hash"])
    return pa.concat_tables(kept).drop_columns("hash").to_pandas(strings_to_categorical=True)


def _judged(log: Mapping, files: Sequence[File]) -> Iterator[pa.Table]:
    now, effort, random = dt.datetime.now(dt.UTC), 0, np.random.default_rng(0)
    for table in map(log.open, reversed(files)):
        for rows in table.read(log.names_in(table)):
            columns = judge(rows, table, log, now)
            lacks_time = pa.repeat(False, len(rows))
            if len(log.time_columns) == 1 and columns["time"].null_count:
                text = as_text(log.time_cells(rows, table))
                lacks_time = pc.or_(text.is_null(), matches(text, times.ZERO))
            # Rows without a real user are drawn one by one, which keeps their share.
            users = columns["user"].fill_null("null").dictionary_encode()
            is_nobody = matches(users.dictionary, f"^({MAYBE_NO_ID})$").take(users.indices)
            hashes = pd.util.hash_array(np.asarray(users.dictionary), categorize=False)
            drawn = random.integers(2**64, size=len(rows), dtype=np.uint64)
            added = {
                "hash": np.where(is_nobody, drawn, hashes[np.asarray(users.indices)]),
                "title": pc.utf8_slice_codeunits(columns["title"], 0, 60),
                "lacks_time": lacks_time,
                "malformed": rows.problem.is_valid(),
            }
            yield pa.table(columns | added).drop_columns("content")
            effort += len(rows) * (10 if table.reader.is_schemaless else 1)
            if effort > READ_ROWS:
                return
