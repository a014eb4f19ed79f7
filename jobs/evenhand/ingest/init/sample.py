"""The sample that `init` looks at, and what it shows about how users return.

It holds all rows of some users, since repeats and test users cannot be counted in a sample of rows.
The functions that take `goals` want its goal events: `user`, `item`, and `time` in microseconds.
"""

import datetime as dt
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.events import parse_rows
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.times import ZERO_TIME
from evenhand.ingest.readers.values import as_text, matches
from evenhand.ingest.recognition.meanings import POSSIBLE_PLACEHOLDER
from evenhand.ingest.schema import SourceSchema
from evenhand.spark.tables import BASKET_GAP_MICROS, DAY_MICROS

if TYPE_CHECKING:
    from evenhand.ingest.sources.row_sources import Snapshot

# With these bounds, `init` took 0.7 GB of memory for 20 million rows of Parquet, and 0.9 GB for a
# CSV file of 580 MB.
SAMPLE_ROWS, SAMPLE_BYTES = 1_000_000, 120 << 20
# So many rows are read, from the newest files. A row of JSON takes as long as ten others.
READ_ROWS = 30_000_000

# The default of `split.fraction`.
HELD_OUT_FRACTION = 0.2
# For `split.days`. These are whole weeks, so that every night holds out each weekday equally often.
HELD_OUT_DAYS = (7, 14, 28, 56)
# A run goes back four windows or more, and the models need events before the earliest.
WINDOWS_IN_LOG = 7
# Warm users are test users who also have training events. With the first number of them the metrics
# are steady, and with the second they are of use.
PLENTY_WARM_USERS, ENOUGH_WARM_USERS = 500, 200
# Baskets say something if this share of the events has another item in its basket.
MIN_MULTI_ITEM_SHARE = 0.3


def take_sample(schema: SourceSchema, files: Sequence[File]) -> pd.DataFrame:
    """Returns the rows of the users with the lowest hashes, as `parse_rows` gives them.

    Two more columns mark the rows that are `malformed`, and whose time is empty or 0, `lacks_time`.
    """
    kept: list[pa.Table] = []
    highest_hash = pa.scalar(2**64 - 1, pa.uint64())
    for block in _hashed_blocks(schema, files):
        kept.append(block.filter(pc.less_equal(block["hash"], highest_hash)))
        rows = pa.concat_tables(kept)
        excess = max(len(rows) / SAMPLE_ROWS, rows.nbytes / SAMPLE_BYTES)
        if excess > 1:
            # Making room for more spares a sort after every block.
            lowest = pc.sort_indices(rows["hash"])[: int(0.75 * len(rows) / excess) + 1]
            kept = [rows.take(lowest)]
            highest_hash = pc.max(kept[0]["hash"])
    return pa.concat_tables(kept).drop_columns("hash").to_pandas(strings_to_categorical=True)


def _hashed_blocks(schema: SourceSchema, files: Sequence[File]) -> Iterator[pa.Table]:
    """Yields the parsed rows of the newest files, each with a `hash` of its user."""
    now, rows_read, random = dt.datetime.now(dt.UTC), 0, np.random.default_rng(0)
    for table in map(schema.open, reversed(files)):
        for rows in table.read(schema.names_in(table)):
            columns = parse_rows(rows, table, schema, now)
            lacks_time = pa.repeat(False, len(rows))
            if len(schema.time_columns) == 1 and columns["time"].null_count:
                time_column = table.column(schema.time_columns[0], "source.columns.time")
                text = as_text(rows.columns[time_column])
                lacks_time = pc.or_(text.is_null(), matches(text, ZERO_TIME))
            # Rows without a real user are drawn one by one, which keeps their share.
            users = columns["user"].fill_null("null").dictionary_encode()
            is_anonymous = matches(users.dictionary, POSSIBLE_PLACEHOLDER).take(users.indices)
            user_hashes = pd.util.hash_array(np.asarray(users.dictionary), categorize=False)
            row_hashes = random.integers(2**64, size=len(rows), dtype=np.uint64)
            added = {
                "hash": np.where(is_anonymous, row_hashes, user_hashes[np.asarray(users.indices)]),
                "title": pc.utf8_slice_codeunits(columns["title"], 0, 60),
                "lacks_time": lacks_time,
                "malformed": rows.problem.is_valid(),
            }
            yield pa.table(columns | added).drop_columns("content")
            rows_read += len(rows) * (10 if table.reader.is_schemaless else 1)
            if rows_read > READ_ROWS:
                return


def fetch_some_users(snapshot: "Snapshot", schema: SourceSchema) -> File:
    """Brings the mapped columns of some of a table's users to the driver, for `take_sample`."""
    # PySpark takes long to import, and a log in files needs none of it.
    from pyspark.sql import functions as F

    from evenhand.ingest.sources.row_sources import explained_errors
    from evenhand.spark.parquet import quoted

    header = schema.open(snapshot.header())
    frame = snapshot.frame.select(snapshot.columns_behind(schema.names_in(header)))
    with explained_errors(snapshot.origin):
        one_in = 1 + frame.count() // SAMPLE_ROWS
    if one_in > 1 and "user" in schema.columns:
        name = header.column(schema.columns["user"], "source.columns.user")
        user = F.col(quoted(name) if name in frame.columns else quoted(*name.split(".")))
        key = F.when(user.isNull(), F.monotonically_increasing_id()).otherwise(F.xxhash64(user))
        frame = frame.where(key % one_in == 0)
    return replace(snapshot, frame=frame).first_rows(SAMPLE_ROWS)


def without_stray_dates(goals: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the few events that lie further from the others than those span."""
    first, last = goals["time"].quantile([0.01, 0.99])
    reach = max(last - first, HELD_OUT_DAYS[0] * DAY_MICROS)
    return goals.loc[goals["time"].between(first - reach, last + reach), ["user", "item", "time"]]


def count_warm_users(goals: pd.DataFrame) -> int:
    """Counts the test users of the default split by time who also have training events."""
    ordered = goals.drop_duplicates().sort_values("time")[["user", "item"]]
    is_test = np.arange(len(ordered)) >= len(ordered) * (1 - HELD_OUT_FRACTION)
    test_users = ordered["user"][is_test & ~ordered.duplicated()]
    return len(set(test_users.unique()) & set(ordered["user"][~is_test].unique()))


def repeat_share(goals: pd.DataFrame) -> float:
    """Returns the share of repeats among the newest fifth of the visits.

    A visit is a user, an item and a day. It is a repeat if the user had the item on an earlier day.
    """
    visits = goals[["user", "item"]].assign(day=goals["time"] // DAY_MICROS).drop_duplicates()
    is_repeat = visits.sort_values("day", kind="stable").duplicated(["user", "item"])
    return float(is_repeat.tail(len(visits) // 5).mean()) if len(visits) >= 5 else 0.0


def held_out_days(goals: pd.DataFrame, allows_repeats: bool) -> int | None:
    """Returns the shortest `split.days` that gives plenty of warm users.

    Failing that it is the one that gives the most, and None if even those are not enough.
    """
    goals = goals.sort_values("time", kind="stable")
    users, day = goals["user"], goals["time"] // DAY_MICROS
    can_be_hit = allows_repeats | ~goals.duplicated(["user", "item"])
    warm_users = {}
    for days in HELD_OUT_DAYS:
        if day.max() - day.quantile(0.01) >= WINDOWS_IN_LOG * days:
            is_test = day > day.max() - days
            test_users = set(users[is_test & can_be_hit].unique())
            warm_users[days] = len(test_users & set(users[~is_test].unique()))
    best = max(warm_users, key=lambda days: min(warm_users[days], PLENTY_WARM_USERS), default=None)
    return best if best and warm_users[best] >= ENOUGH_WARM_USERS else None


def has_baskets(goals: pd.DataFrame) -> bool:
    """Whether the column `basket` often holds several items together."""
    lines = goals[["basket", "item"]].dropna().drop_duplicates()
    return bool(lines["basket"].duplicated(keep=False).mean() >= MIN_MULTI_ITEM_SHARE)


def has_sessions(goals: pd.DataFrame) -> bool:
    """Whether users often take several items close in time."""
    ordered = goals.sort_values(["user", "time"])
    is_new_user = ordered["user"].ne(ordered["user"].shift())
    starts_session = is_new_user | (ordered["time"].diff() > BASKET_GAP_MICROS)
    return has_baskets(ordered.assign(basket=starts_session.cumsum()))
