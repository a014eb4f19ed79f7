"""What a version knows about one user, one item or one list."""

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
# How far an id may have been padded with zeros.
MOST_DIGITS = 20


@dataclass(frozen=True)
class UserView:
    """A user's lists and latest events, in rows that have `item`, `title` and `tail`.

    An unknown user has only the visitors' list.
    """

    # With `rank`, `score`, `source`, and as `because` another such row or None.
    published: list[Row]
    base: list[Row] = field(default_factory=list)
    # Newest first, with `time`.
    recent: list[Row] = field(default_factory=list)
    events: int | None = None


@dataclass(frozen=True)
class ItemExposure:
    """How many of a shelf's lists hold an item, and at which rank on average."""

    shelf: str
    holding: int
    lists: int
    mean_rank: float | None


def similar_user_ids(files: VersionFiles, user: str) -> list[str]:
    """The known users whose ids differ from `user` only as tools and typists change ids."""
    bare = user.strip().removesuffix(".0")
    spellings = {bare, bare.lower(), bare.upper()}
    if bare.isdecimal():
        number = bare.lstrip("0") or "0"
        spellings |= {f"{number}.0", *(number.zfill(width) for width in range(MOST_DIGITS + 1))}
    wanted = pa.array(sorted(spellings - {user}), pa.string())
    found = files.users.read_table(columns=["user"], filters=pc.field("user").isin(wanted))
    return sorted(found["user"].to_pylist())


def find_items(files: VersionFiles, text: str) -> pa.Table:
    """The version's item with this id, or else those with this title, or with all of its words."""
    items, words = files.items.read_table(), text.split()
    if (by_id := items.filter(pc.field("item") == text)) or not words:
        return by_id
    for word in words:
        items = items.filter(pc.match_substring(items["title"], word, ignore_case=True))
    titles = [" ".join(title.casefold().split()) for title in items["title"].to_pylist()]
    is_whole_title = pa.array([title == " ".join(words).casefold() for title in titles], pa.bool_())
    return items.filter(is_whole_title) or items


def read_list(files: VersionFiles, shelf: str, key: str) -> list[Row]:
    """A shelf's list for that user, item or value. An unknown user gets the visitors'."""
    own = files.shelf(shelf)
    column = own.schema().names[0]
    wanted = pc.field(column) == key
    is_visitor = column == "user" and not files.users.read_table(columns=["user"], filters=wanted)
    listed = own.visitors.read_table() if is_visitor else own.lists.read_table(filters=wanted)
    rows = listed.sort_by("rank").to_pylist()
    about = described(files, "item", [row["item"] for row in rows])
    reasons = described(files, "item", [row.get("because") for row in rows])
    return [
        item | row | {"because": reason if reason["item"] else None}
        for item, row, reason in zip(about, rows, reasons, strict=True)
    ]


def item_exposure(files: VersionFiles, item: str) -> Iterator[ItemExposure]:
    """An item's exposure in the main lists, and then on each shelf."""
    for name, own in files.all_lists().items():
        ranks = own.lists.read_table(columns=["rank"], filters=pc.field("item") == item)["rank"]
        lists = len(own.lists.read_table(columns=["rank"], filters=pc.field("rank") == 1))
        yield ItemExposure(name, len(ranks), lists, pc.mean(ranks).as_py())


def share_of_events(files: VersionFiles, item: str) -> float | None:
    """The item's share of the goal events. None for a version that did not record them."""
    if not files.exposure.exists():
        return None
    counts = files.exposure.read_table(columns=["item", "events"])
    own = counts.filter(pc.field("item") == item)["events"].to_pylist()
    return float(sum(own) / max(pc.sum(counts["events"]).as_py(), 1))


def described(files: VersionFiles, column: str, keys: list[Any]) -> list[Row]:
    """The rows of the version's `items` with these keys. An unknown key gets a row of nulls."""
    items = files.items.read_table()
    wanted = pa.array(keys, items[column].type)
    return list(items.take(pc.index_in(wanted, items[column])).to_pylist())


def look_up_user(files: VersionFiles, user: str) -> UserView:
    found = files.users.read_table(filters=pc.field("user") == user).to_pylist()
    published = read_list(files, MAIN, user)
    if not found:
        return UserView(published)
    row = found[0]
    visited = files.items.read_table().take(pa.array(row["recent"], pa.int32())).to_pylist()
    recent = [
        item | {"time": EPOCH + dt.timedelta(microseconds=time)}
        for item, time in zip(visited, row["recent_times"], strict=True)
    ]
    return UserView(published, described(files, "number", row["base"]), recent, row["events"])
