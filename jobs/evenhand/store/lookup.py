"""What a version knows about one user."""

import datetime as dt
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.store.files import VersionFiles

Row = dict[str, Any]
EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)
# How far an id may have been padded with zeros.
MOST_DIGITS = 20


@dataclass(frozen=True)
class UserView:
    """Each row has `item`, `title` and `tail`. An unknown user has only the visitors' list."""

    # With `rank`, `score` and `source`.
    published: list[Row]
    base: list[Row] = field(default_factory=list)
    # Newest first, with `time`.
    recent: list[Row] = field(default_factory=list)
    events: int | None = None


def near_ids(files: VersionFiles, user: str) -> list[str]:
    """The known users whose ids differ from `user` only as tools and typists change ids."""
    bare = user.strip().removesuffix(".0")
    spellings = {bare, bare.lower(), bare.upper()}
    if bare.isdecimal():
        number = bare.lstrip("0") or "0"
        spellings |= {f"{number}.0", *(number.zfill(width) for width in range(MOST_DIGITS + 1))}
    wanted = pa.array(sorted(spellings - {user}), pa.string())
    found = files.users.read_table(columns=["user"], filters=pc.field("user").isin(wanted))
    return sorted(found["user"].to_pylist())


def look_up(files: VersionFiles, user: str) -> UserView:
    items = files.items.read_table()

    def described(column: str, keys: list[Any]) -> list[Row]:
        wanted = pa.array(keys, items[column].type)
        return list(items.take(pc.index_in(wanted, items[column])).to_pylist())

    found = files.users.read_table(filters=pc.field("user") == user).to_pylist()
    listed = (
        files.lists.read_table(filters=pc.field("user") == user)
        if found
        else files.visitors.read_table()
    ).sort_by("rank")
    about = described("item", listed["item"].to_pylist())
    published = [item | row for item, row in zip(about, listed.to_pylist(), strict=True)]
    if not found:
        return UserView(published)
    row = found[0]
    visited = items.take(pa.array(row["recent"], pa.int32())).to_pylist()
    recent = [
        item | {"time": EPOCH + dt.timedelta(microseconds=time)}
        for item, time in zip(visited, row["recent_times"], strict=True)
    ]
    return UserView(published, described("number", row["base"]), recent, row["events"])
