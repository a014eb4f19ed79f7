"""Numbers for ids. They follow id order, so they depend on the ids alone."""

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.errors import InputError


def number_users(events: DataFrame) -> DataFrame:
    """Numbers the users, as `tables.USERS`. Only distinct ids pass through the one sorting task."""
    number = F.row_number().over(Window.orderBy(F.length("id"), "id")) - 1
    ids = events.select(F.col("user").alias("id")).dropna().distinct()
    return ids.select(number.alias("user"), "id")


def number_items(events: DataFrame, with_titles: bool = False) -> pa.Table:
    """A row for each item of `tables.EVENTS`, on the driver.

    The columns are `item` (its number), `id`, `key` (a hash of the id), `has_dislikes`,
    `has_users`, `first_seen` (in microseconds, and null without likes), and if asked for `title`:
    the one that most of its events have, or of several such the smallest.
    """
    kinds = {"id": pa.string(), "key": pa.int32(), "has_dislikes": pa.bool_()}
    kinds |= {"has_users": pa.bool_(), "first_seen": pa.float64()}
    facts = [F.hash("item"), F.max("dislike").eqNullSafe(True), F.max("has_user")]
    facts.append(F.unix_micros(F.min("time")).cast("double"))
    # A return or a write-off does not show that an item is for sale.
    liked_at = F.when(~F.col("dislike").eqNullSafe(True), F.col("time"))
    events = events.withColumns({"has_user": F.col("user").isNotNull(), "time": liked_at})
    if with_titles:
        events = events.groupBy("item", F.trim("title").alias("title")).agg(
            *(F.max(name).alias(name) for name in ("dislike", "has_user")),
            F.min("time").alias("time"),
            F.count("*").alias("rows"),
        )
        usual_first = F.when(F.col("title") != "", F.struct(-F.col("rows"), "title"))
        facts.append(F.min(usual_first)["title"])
        kinds["title"] = pa.string()
    rows = events.groupBy("item").agg(*facts).coalesce(1).limit(limits.MAX_ITEMS + 1).collect()
    if len(rows) > limits.MAX_ITEMS:
        raise InputError(
            f"The log has more than {limits.MAX_ITEMS:,} distinct items, which is the limit; "
            "check source.columns.item."
        )
    rows.sort(key=lambda row: (len(row[0]), row[0]))
    columns = {
        name: pa.array([row[at] for row in rows], kind)
        for at, (name, kind) in enumerate(kinds.items())
    }
    return pa.table({"item": pa.array(range(len(rows)), pa.int32()), **columns})
