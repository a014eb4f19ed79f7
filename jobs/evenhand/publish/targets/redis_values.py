"""A list as Redis holds it: a field named for its user or item, with a JSON object as value."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.publish.export import json_values
from evenhand.publish.files import ListFiles
from evenhand.storage import Location

# No id is empty, so this field is free for the list of unknown visitors.
VISITORS = ""
BATCH_ROWS = 200_000
# The arrays of a value, by the column that each is made from.
ARRAYS = {"item": "items", "because": "because"}


def fields_of(part: Location) -> Iterator[list[bytes]]:
    """The lists in a file, some at a time, as each one's key followed by its value."""
    for rows in _whole_lists(part):
        starts = _starts(rows[0])
        offsets = pa.array(np.append(starts, len(rows)), pa.int32())
        pieces: list[str | pa.Array] = []
        for column in (name for name in ARRAYS if name in rows.schema.names):
            texts = pa.ListArray.from_arrays(offsets, json_values(rows[column]))
            opening = "]," if pieces else "{"
            pieces += [f'{opening}"{ARRAYS[column]}":[', pc.binary_join(texts, ",")]
        values = pc.binary_join_element_wise(*pieces, "]}", "")
        pairs = [rows[0].take(starts).cast(pa.binary()), values.cast(pa.binary())]
        yield np.column_stack([x.to_numpy(zero_copy_only=False) for x in pairs]).ravel().tolist()


def visitors_value(files: ListFiles) -> str:
    """The list for unknown visitors. It is empty where the lists are for items or values."""
    items = files.visitors.read_table()["item"].to_pylist() if files.is_for_users() else []
    return json.dumps({"items": items}, separators=(",", ":"))


def count_entries(value: str) -> int:
    return len(json.loads(value)["items"])


def _whole_lists(part: Location) -> Iterator[pa.RecordBatch]:
    """Batches that cut no list in two."""
    rest: list[pa.RecordBatch] = []
    with pq.ParquetFile(part.path, filesystem=part.file_system, read_dictionary=["item"]) as file:
        key, *others = file.schema_arrow.names
        columns = [key, *(name for name in others if name in ARRAYS)]
        for batch in file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            rows = pa.concat_batches([*rest, batch])
            last = _starts(rows[0])[-1]
            if last:
                yield rows[:last]
            rest = [rows[last:]]
    yield from rest


def _starts(keys: pa.Array) -> np.ndarray:
    """The first row of each list."""
    changes = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)
    return np.append(0, np.flatnonzero(changes) + 1)
