"""Reads a version without Spark: one user, item or list for `show`, and all lists for `export`."""

import datetime as dt
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from posixpath import splitext
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from evenhand.errors import InputError
from evenhand.publish.files import VersionFiles
from evenhand.recommend.shelves import MAIN
from evenhand.storage import Location

Row = dict[str, Any]
EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)
# The width up to which an id may have been padded with zeros.
MAX_ID_DIGITS = 20


@dataclass(frozen=True)
class UserView:
    """A user's lists and latest events, in rows that have `item`, `title` and `tail`.

    An unknown user has only the visitors' list.
    """

    # The main list, as `read_list` returns it.
    published: list[Row]
    # The list before re-ranking.
    base: list[Row] = field(default_factory=list)
    # Newest first, with `time`.
    recent: list[Row] = field(default_factory=list)
    events: int | None = None


@dataclass(frozen=True)
class ItemExposure:
    """How many of a shelf's `lists` are `holding` an item, and at which rank on average."""

    shelf: str
    holding: int
    lists: int
    mean_rank: float | None


def look_up_user(files: VersionFiles, user: str) -> UserView:
    published = read_list(files, MAIN, user)
    rows = files.users.read_table(filters=pc.field("user") == user).to_pylist()
    if not rows:
        return UserView(published)
    row = rows[0]
    recent_items = files.items.read_table().take(pa.array(row["recent"], pa.int32())).to_pylist()
    recent = [
        item | {"time": EPOCH + dt.timedelta(microseconds=time)}
        for item, time in zip(recent_items, row["recent_times"], strict=True)
    ]
    return UserView(published, _item_rows(files, "number", row["base"]), recent, row["events"])


def similar_user_ids(files: VersionFiles, user: str) -> list[str]:
    """Returns the known ids that differ from `user` only in case, spaces, zeros or a `.0`."""
    bare = user.strip().removesuffix(".0")
    spellings = {bare, bare.lower(), bare.upper()}
    if bare.isdecimal():
        number = bare.lstrip("0") or "0"
        spellings |= {f"{number}.0", *(number.zfill(width) for width in range(MAX_ID_DIGITS + 1))}
    is_similar = pc.field("user").isin(pa.array(sorted(spellings - {user}), pa.string()))
    return sorted(files.users.read_table(columns=["user"], filters=is_similar)["user"].to_pylist())


def read_list(files: VersionFiles, shelf: str, key: str) -> list[Row]:
    """Returns a shelf's list for one user, item or value. An unknown user gets the visitors' list.

    Each row has `item`, `title`, `tail`, `rank`, `score` and `source`. Its `because` is the row of
    the item that is the reason for it, or None.
    """
    shelf_files = files.shelf(shelf)
    key_column = shelf_files.schema().names[0]
    has_key = pc.field(key_column) == key
    if key_column == "user" and not files.users.read_table(columns=["user"], filters=has_key):
        table = shelf_files.visitors.read_table()
    else:
        table = shelf_files.lists.read_table(filters=has_key)
    entries = table.sort_by("rank").to_pylist()
    items = _item_rows(files, "item", [entry["item"] for entry in entries])
    reasons = _item_rows(files, "item", [entry.get("because") for entry in entries])
    return [
        item | entry | {"because": reason if reason["item"] else None}
        for item, entry, reason in zip(items, entries, reasons, strict=True)
    ]


def find_items(files: VersionFiles, text: str) -> pa.Table:
    """Returns the item with this id, or else those with this title, or else with all its words."""
    items, words = files.items.read_table(), text.split()
    if (with_id := items.filter(pc.field("item") == text)) or not words:
        return with_id
    for word in words:
        items = items.filter(pc.match_substring(items["title"], word, ignore_case=True))
    titles = [" ".join(title.casefold().split()) for title in items["title"].to_pylist()]
    is_whole_title = pa.array([title == " ".join(words).casefold() for title in titles], pa.bool_())
    return items.filter(is_whole_title) or items


def item_exposure(files: VersionFiles, item: str) -> Iterator[ItemExposure]:
    """Yields an item's exposure on each shelf, starting with the main lists."""
    for name, shelf_files in files.all_lists().items():
        ranks = shelf_files.lists.read_table(columns=["rank"], filters=pc.field("item") == item)
        tops = shelf_files.lists.read_table(columns=["rank"], filters=pc.field("rank") == 1)
        yield ItemExposure(name, len(ranks), len(tops), pc.mean(ranks["rank"]).as_py())


def share_of_events(files: VersionFiles, item: str) -> float | None:
    """Returns the item's share of the goal events, or None if the version did not record them."""
    if not (exposure := files.read_exposure()):
        return None
    item_events = exposure.filter(pc.field("item") == item)["events"].to_pylist()
    return float(sum(item_events) / max(pc.sum(exposure["events"]).as_py(), 1))


def _item_rows(files: VersionFiles, column: str, keys: list[Any]) -> list[Row]:
    """Returns the rows of the version's `items` with these keys. An unknown key gets only nulls."""
    items = files.items.read_table()
    positions = pc.index_in(pa.array(keys, items[column].type), items[column])
    return list(items.take(positions).to_pylist())


Batches = Iterable[pa.RecordBatch]
# A writer that has to change cells returns how many.
Writer = Callable[[Batches, pa.Schema, pa.NativeFile], int | None]

_STARTS_A_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?$"


def export(batches: Batches, schema: pa.Schema, file: Location) -> list[str]:
    """Streams lists into one file, whole or not at all, in the format that its suffix names.

    Returns:
        Notes for the user on anything that the file does not hold exactly as it was.
    """
    write = WRITERS.get(splitext(file.name)[1].lower())
    if write is None:
        raise InputError(f"{file.name} must end in .csv, .parquet or .jsonl.")
    try:
        with file.writing() as stream:
            changed_cells = write(batches, schema, stream)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {str(error).rpartition('] ')[2]}.") from None
    if not changed_cells:
        return []
    return [
        "Text that starts with =, +, - or @ got an apostrophe in front, so that a spreadsheet does "
        f"not run it as a formula. Cells changed: {changed_cells:,}. For the exact ids, export to "
        ".parquet or .jsonl."
    ]


def _write_parquet(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    with pq.ParquetWriter(stream, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_csv(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> int:
    """Puts an apostrophe before text that a spreadsheet would run, as it does even in quotes."""
    options, changed_cells = csv.WriteOptions(quoting_header="none"), 0
    with csv.CSVWriter(stream, schema, write_options=options) as writer:
        for batch in batches:
            columns = batch.columns
            for position, column in enumerate(columns):
                if column.type == pa.string() and (is_formula := _is_formula(column)).true_count:
                    quoted = pc.binary_join_element_wise("'", column, "")
                    columns[position] = pc.if_else(is_formula, quoted, column)
                    changed_cells += is_formula.true_count
            writer.write_batch(pa.record_batch(columns, schema))
    return changed_cells


def _is_formula(texts: pa.Array) -> pa.BooleanArray:
    return pc.and_not(
        pc.match_substring_regex(texts, _STARTS_A_FORMULA),
        pc.match_substring_regex(texts, _SIGNED_NUMBER),
    )


def _write_jsonl(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    for batch in batches:
        fields = [
            pc.binary_join_element_wise(f'"{name}": ', json_values(batch[name]), "")
            for name in schema.names
        ]
        rows = pc.binary_join_element_wise(*fields, ", ").to_pylist()
        stream.write("".join(f"{{{row}}}\n" for row in rows).encode())


def json_values(column: pa.Array) -> pa.Array:
    """Returns each value as JSON text."""
    if column.type != pa.string() and not pa.types.is_dictionary(column.type):
        return column.cast(pa.string())
    distinct = column.dictionary_encode()
    quoted = [json.dumps(text) for text in distinct.dictionary.to_pylist()]
    return pa.array(quoted, pa.string()).take(distinct.indices).fill_null("null")


WRITERS: dict[str, Writer] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
    ".ndjson": _write_jsonl,
}
