"""Numbers that stand for rows, so that two large files can be compared in little memory."""

import datetime as dt
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.events import judge
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.reading.reader import Rows
from evenhand.logs.reading.table import Table
from evenhand.ragged import Array
from evenhand.storage import Location

# Two rows that agree in these are one event.
IDENTITY = ["user", "item", "time", "value", "type"]


@dataclass(frozen=True)
class Events:
    """Events in the order of their files. `pairs` are keys of the user and the item alone."""

    keys: Array
    pairs: Array
    times: Array

    @staticmethod
    def of(entries: Iterable[Entry], folder: Location) -> "Events":
        keys, pairs, times = [_NO_KEYS], [_NO_KEYS], [np.empty(0, np.int64)]
        for name in (part.events_file for entry in entries for part in entry.parts):
            if name is None:
                continue
            with pq.ParquetFile((folder / name).path, filesystem=folder.file_system) as file:
                for block in file.iter_batches(columns=IDENTITY):
                    columns = {name: block[name] for name in IDENTITY}
                    columns["time"] = block["time"].cast(pa.int64())
                    keys.append(_hashed(columns.values()))
                    pairs.append(_hashed([block["user"], block["item"]]))
                    times.append(columns["time"].to_numpy())
        return Events(np.concatenate(keys), np.concatenate(pairs), np.concatenate(times))

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def visits(self) -> Array:
        """Keys that stay the same when only an event's value or type is changed."""
        return self.pairs ^ pd.util.hash_array(self.times)


def row_keys(rows: Rows, table: Table, mapping: Mapping, now: dt.datetime) -> Array:
    """A key for each row: that of its event, filtered or not, or of its text if it is rejected."""
    judged = judge(rows, table, mapping, now)
    return np.where(
        judged["reason"].is_null().to_numpy(zero_copy_only=False),
        _hashed(judged[name] for name in IDENTITY),
        _hashed([judged["content"]]),
    )


def file_keys(entry: Entry, folder: Location, mapping: Mapping, now: dt.datetime) -> Array:
    table = mapping.open(entry.file(folder))
    blocks = table.read(mapping.names_in(table))
    return np.concatenate([_NO_KEYS, *(row_keys(rows, table, mapping, now) for rows in blocks)])


def is_among(keys: Array, ordered: Array) -> Array:
    """Like `np.isin`, without sorting the same long array for each block of keys."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.asarray(ordered[np.searchsorted(ordered, keys) % len(ordered)] == keys)


_NO_KEYS = np.empty(0, np.uint64)


def _hashed(columns: Iterable[pa.Array]) -> Array:
    keys = np.zeros(1, np.uint64)
    for column in columns:
        if pa.types.is_string(column.type):
            coded = pc.dictionary_encode(column.fill_null(""))
            texts = coded.dictionary.to_numpy(zero_copy_only=False)
            own = pd.util.hash_array(texts, categorize=False)[coded.indices.to_numpy()]
        else:
            own = pd.util.hash_array(column.fill_null(np.iinfo(np.int32).min).to_numpy())
        keys = pd.util.hash_array(keys ^ own)
    return keys
