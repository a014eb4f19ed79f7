"""Reads a version without Spark: one user, item or list for `show`, and all lists for `export`."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.publish.files import VersionFiles
from evenhand.recommend.shelves import MAIN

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
