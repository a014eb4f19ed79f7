"""The sample that `init` looks at, and what it shows: how users return, and which shelves suit.

It holds all rows of some users. The functions that take `events` want its goal events, with `user`,
`item` and `time` in microseconds.
"""

import datetime as dt
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.dataset.settings import Split
from evenhand.ingest.events import parse_rows
from evenhand.ingest.readers import times
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import as_text, matches
from evenhand.ingest.recognition.conditions import MAYBE_NO_ID
from evenhand.ingest.schema import SourceSchema
from evenhand.limits import SESSION_GAP_MICROS
from evenhand.spark.tables import DAY_MICROS

SAMPLE_ROWS, SAMPLE_BYTES = 1_000_000, 120 << 20
# So many rows are read, from the newest files. A row of JSON takes as long as ten others.
READ_ROWS = 30_000_000

# Whole weeks, so that every night holds out each weekday equally often.
DAYS = (7, 14, 28, 56)
# A run goes back four windows or more, and the models need events before the earliest.
WINDOWS_IN_LOG = 7
# With the first number of test users metrics are steady, and with the second they are of use.
PLENTY_WARM_USERS, ENOUGH_WARM_USERS = 500, 200
# Above this share of repeats, lists should be allowed to hold them.
HIGH_REPEAT_SHARE = 0.5

# Baskets say something if this share of the events has another item in its basket.
MIN_MULTI_ITEM_SHARE = 0.3
# Above this share of repeats, users would find a list of their own items useful.
SOME_REPEATS = 0.1
# The time of a shelf for items grows with the square of their number.
MOST_ITEMS = 100_000


def take_sample(log: SourceSchema, files: Sequence[File]) -> pd.DataFrame:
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


def _judged(log: SourceSchema, files: Sequence[File]) -> Iterator[pa.Table]:
    now, effort, random = dt.datetime.now(dt.UTC), 0, np.random.default_rng(0)
    for table in map(log.open, reversed(files)):
        for rows in table.read(log.names_in(table)):
            columns = parse_rows(rows, table, log, now)
            lacks_time = pa.repeat(False, len(rows))
            if len(log.time_columns) == 1 and columns["time"].null_count:
                text = as_text(log.time_cells(rows, table))
                lacks_time = pc.or_(text.is_null(), matches(text, times.ZERO_TIME))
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


def without_outliers(events: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the few events that lie further from the others than those span."""
    first, last = events["time"].quantile([0.01, 0.99])
    reach = max(last - first, DAYS[0] * DAY_MICROS)
    return events.loc[events["time"].between(first - reach, last + reach), ["user", "item", "time"]]


def warm_test_users(events: pd.DataFrame) -> int:
    """How many test users of the default split by time also have training events."""
    ordered = events.drop_duplicates().sort_values("time")[["user", "item"]]
    is_test = np.arange(len(ordered)) >= len(ordered) * (1 - Split().fraction)
    with_truth = ordered["user"][is_test & ~ordered.duplicated()]
    return len(set(with_truth.unique()) & set(ordered["user"][~is_test].unique()))


def repeat_share(events: pd.DataFrame) -> float:
    """Of the newest fifth of the visits, the share whose user had the item on an earlier day."""
    visits = events[["user", "item"]].assign(day=events["time"] // DAY_MICROS).drop_duplicates()
    is_repeat = visits.sort_values("day", kind="stable").duplicated(["user", "item"])
    return float(is_repeat.tail(len(visits) // 5).mean()) if len(visits) >= 5 else 0.0


def held_out_days(events: pd.DataFrame, repeats: bool) -> int | None:
    """The shortest `split.days` that gives plenty of test users with a history.

    Failing that it is the one that gives the most, and None if even those are not enough.
    """
    events = events.sort_values("time", kind="stable")
    users, day = events["user"], events["time"] // DAY_MICROS
    counts = repeats | ~events.duplicated(["user", "item"])
    warm = {}
    for days in DAYS:
        if day.max() - day.quantile(0.01) >= WINDOWS_IN_LOG * days:
            is_test = day > day.max() - days
            warm[days] = len(set(users[is_test & counts].unique()) & set(users[~is_test].unique()))
    best = max(warm, key=lambda days: min(warm[days], PLENTY_WARM_USERS), default=None)
    return best if best and warm[best] >= ENOUGH_WARM_USERS else None


def groups_items(rows: pd.DataFrame) -> bool:
    """Whether the column `basket` holds items together, and does not just number the rows."""
    lines = rows[["basket", "item"]].dropna().drop_duplicates()
    return bool(lines["basket"].duplicated(keep=False).mean() >= MIN_MULTI_ITEM_SHARE)


def has_sessions(events: pd.DataFrame) -> bool:
    """Whether users often take several items close in time."""
    ordered = events.sort_values(["user", "time"])
    opens = ordered["user"].ne(ordered["user"].shift()) | (
        ordered["time"].diff() > SESSION_GAP_MICROS
    )
    return groups_items(ordered.assign(basket=opens.cumsum()))


def suitable_shelves(
    items: int, has_baskets: bool, repeat_share: float, has_categories: bool
) -> dict[str, Any]:
    """The `shelves` section of a pipeline file."""
    shelves: dict[str, Any] = {"similar": {"for": "item"}} if items <= MOST_ITEMS else {}
    if has_baskets and items <= MOST_ITEMS:
        shelves["together"] = {"for": "item", "model": {"type": "together"}}
    # These two promise the user's own favourites and the best sellers, so nothing re-ranks them.
    if repeat_share > SOME_REPEATS:
        shelves["again"] = {"model": {"type": "repeat"}, "rules": {"repeats": True}, "rerank": []}
    if has_categories:
        shelves["by_category"] = {"for": "category", "rerank": []}
    return shelves
