"""The two CSV files on guarantees among a version's artifacts.

One has each value's bounds, exposure and cost on that night, and is meant for the suppliers. The
other has each value's share over the nights. It is a file because MLflow stores a row for each
point of a line, and each run repeats the nights before it.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

import pyarrow as pa
from pyarrow import csv

from evenhand.deferred import pd
from evenhand.publish.reading import export
from evenhand.publish.versions import Version
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.storage import Location

GUARANTEES_FILE, OVER_TIME_FILE = "guarantees.csv", "guarantees_over_time.csv"
# These columns name a value on any night, however the guarantees are ordered.
VALUE_COLUMNS = ["shelf", "each", "value"]
# The file over time has as many nights as fit in both limits.
MAX_NIGHTS, MAX_CELLS = 60, 1_000_000
# Enough for one place among a hundred million.
DECIMALS = 8


def write_guarantee_tables(
    artifacts: Location,
    date: dt.date,
    shelves: Mapping[str, tuple[Guarantees, pd.DataFrame]],
    earlier: Iterable[Version],
) -> None:
    """Writes both files, unless no guarantee is about values or single items.

    Args:
        artifacts: The run's folder of artifacts.
        date: The run's date.
        shelves: By name, each shelf's guarantees and its `outcome.table_of_groups`.
        earlier: The versions that are published for earlier dates, newest first.
    """
    parts = [
        _described(table[table["key"] == key], shelf, guarantee.each, guarantee.by)
        for shelf, (guarantees, table) in shelves.items()
        for key, guarantee in guarantees.by_key().items()
    ]
    if not any(map(len, parts)):
        return
    _write(pd.concat(parts), artifacts / GUARANTEES_FILE)

    # Tonight's shares are read back, so that their values are spelt as in the earlier files.
    nights = {str(date): _read_shares(artifacts)}
    values = nights[str(date)].index
    for version in islice(earlier, max(min(MAX_NIGHTS, MAX_CELLS // len(values)) - 1, 0)):
        # That night may have had no guarantees, and damage to it must not hold back these lists.
        with suppress(OSError, ValueError, KeyError):
            nights[str(version.date)] = _read_shares(version.files.artifacts).reindex(values)
    _write(pd.DataFrame(dict(sorted(nights.items()))).reset_index(), artifacts / OVER_TIME_FILE)


def read_shares_over_time(artifacts: Location) -> pd.DataFrame | None:
    """Returns `VALUE_COLUMNS` and a column for each date, or None if there is no such file."""
    file = artifacts / OVER_TIME_FILE
    return _read(file) if file.exists() else None


def _described(rows: pd.DataFrame, shelf: str, each: str, by: str) -> pd.DataFrame:
    """Returns one guarantee's rows, largest first, with columns that say what they are about."""
    rows = rows.sort_values(["own_share", "share_after"], ascending=False)
    rows = rows.rename(columns={"key": "guarantee"}).assign(shelf=shelf, each=each, by=by)
    first = ["shelf", "guarantee", "each", "value", "items", "own_share", "by"]
    return rows[[*first, *rows.columns.drop(first)]]


def _read_shares(artifacts: Location) -> pd.Series:
    """Returns a night's shares of places by value. Two guarantees on one column give the same."""
    table = _read(artifacts / GUARANTEES_FILE, [*VALUE_COLUMNS, "share_after"])
    return table.drop_duplicates(VALUE_COLUMNS).set_index(VALUE_COLUMNS)["share_after"]


def _write(frame: pd.DataFrame, file: Location) -> None:
    table = pa.Table.from_pandas(frame.round(DECIMALS), preserve_index=False)
    export(table.to_batches(), table.schema, file)


def _read(file: Location, columns: list[str] | None = None) -> pd.DataFrame:
    as_text = dict.fromkeys(VALUE_COLUMNS, pa.string())
    return csv.read_csv(
        pa.BufferReader(file.read_bytes()),
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=as_text, include_columns=columns),
    ).to_pandas()
