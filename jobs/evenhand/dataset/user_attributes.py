"""`UserAttributes`: what the users file and the log say about each user, by the user's number.

The table stays on Spark. The driver learns only how each attribute divides the users: its commonest
values and, for numbers, the bounds of a few ranges.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand.errors import InputError, printable
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.attributes import SEPARATOR, UNDECIDED_NUMBER
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.readers.values import FLOAT_ID, PLAIN_NUMBER, as_numbers, matches, null_unless
from evenhand.spark.blocks import Block, Columns, Totals, map_blocks, never_broadcast, sum_blocks
from evenhand.spark.parquet import TableStore
from evenhand.spark.ragged import Array, Ragged

# The table's name in a `TableStore`.
USER_ATTRIBUTES = "user-attributes"
# No smaller group of users is named or measured by itself, since it could point to a person.
MIN_GROUP_USERS = 20
# So many of an attribute's commonest values are told apart.
MAX_VALUES = 50
# A longer value is free text, and names no group.
MAX_VALUE_CHARACTERS = 60
# A shorter value, such as 25 or F, may equal a user's id by chance.
MIN_ID_CHARACTERS = 5
# With more distinct numbers than this, such as ages, an attribute is cut into ranges.
FEW_NUMBERS = 8
MAX_RANGES = 5
# Only some of a range's users are test users, so it should have about this many.
USERS_PER_RANGE = 100
# Under a name that ends so, numbers are labels, and ranges of them would mean nothing.
_CODE_ENDING = re.compile(r"((?i:code|zip|(^|[_ .-])id)|[a-z]I[dD])\s*$")


class Attribute(BaseModel, frozen=True):
    """One attribute, and how it divides the users."""

    # As the file or the log spells it.
    name: str
    # Its column in `UserAttributes.table`.
    column: str
    is_from_log: bool
    # The values that many users have, the commonest first. Their case does not matter.
    values: list[str] = Field(default_factory=list)
    # If its numbers are cut into ranges: the start of each range but the first, ascending.
    bounds: list[float] = Field(default_factory=list)

    @property
    def range_names(self) -> list[str]:
        if not (texts := [f"{bound:.10g}" for bound in self.bounds]):
            return []
        between = (f"{start} to under {end}" for start, end in pairwise(texts))
        return [f"under {texts[0]}", *between, f"{texts[-1]} or more"]

    @property
    def group_names(self) -> list[str]:
        """Its ranges, and then its values."""
        return [*self.range_names, *self.values]

    def groups_of(self, cells: pa.Array) -> Array:
        """Returns each cell's place in `group_names`, or -1 if it is empty or has a rare value."""
        known = pc.utf8_lower(pa.array(self.values, pa.string()))
        value = np.asarray(pc.index_in(pc.utf8_lower(cells), known).fill_null(-1))
        groups = np.where(value >= 0, len(self.range_names) + value, -1)
        if not self.bounds:
            return groups
        numbers = numbers_in(cells)
        return np.where(np.isnan(numbers), groups, np.searchsorted(self.bounds, numbers, "right"))


@dataclass(frozen=True)
class AttributeRows:
    """Rows that describe users: an `id`, a `position`, and the `cells` of these attributes."""

    names: Sequence[str]
    rows: DataFrame
    # The users file's path or table. None stands for the log.
    address: str | None = None

    @staticmethod
    def of_log(names: Sequence[str], events: DataFrame) -> "AttributeRows":
        """Takes the log's `tables.EVENT_ATTRIBUTES`. An event's position is its time."""
        columns = "user as id", "unix_micros(time) as position", "user_attributes as cells"
        return AttributeRows(names, events.selectExpr(*columns))


@dataclass(frozen=True)
class UserAttributes:
    """Every user's attributes.

    Attributes:
        table: A row for each user of the log: `user`, and a column of text for each attribute. It
            is empty where a user has no value, and null where the users file has no row for them.
            An attribute from the log also has a `_since_column`: the time of the value's event.
        attributes: Those of the users file, and then those of the log.
    """

    table: DataFrame
    attributes: list[Attribute]

    def joined_to(self, rows: DataFrame) -> DataFrame:
        """Adds the attributes' columns to rows that have a `user`."""
        return rows.join(never_broadcast(self.table), "user", "inner")

    def groups(self, attributes: Sequence[Attribute], before: int | None = None) -> DataFrame:
        """Returns each `user` with their `groups`: what `groups_of` gives for each attribute.

        A value that only an event from the time `before` on has told is not known yet.
        """

        def number(users: Block) -> Columns:
            groups = np.empty((len(users), len(attributes)), np.int32)
            for of_attribute, attribute in zip(groups.T, attributes, strict=True):
                of_attribute[:] = attribute.groups_of(users.batch[attribute.column])
                if attribute.is_from_log and before is not None:
                    of_attribute[users[_since_column(attribute.column)] >= before] = -1
            return {"groups": Ragged.from_padded(groups, np.ones(groups.shape, bool))}

        return map_blocks(self.table, number, "user int, groups array<int>")


def find_attribute(attributes: Sequence[Attribute], name: str) -> Attribute | None:
    """Returns the attribute of that name, in any spelling, if there is one."""
    return next((x for x in attributes if normalised_name(x.name) == normalised_name(name)), None)


def build_user_attributes(
    users: DataFrame,
    sources: Sequence[AttributeRows],
    store: TableStore,
    erased: ErasedUsers,
    active: DataFrame | None = None,
) -> tuple[UserAttributes, list[str]]:
    """Gives each user their attributes, and returns those with any warnings about them.

    Of several values for one user the first counts, and of several in one position the smallest.
    So an attribute from the log is the same in every fold, and later events never change it.

    Args:
        users: The log's `tables.USERS`.
        sources: The rows of the users file, of the log, or of both.
        store: Keeps the table.
        erased: Those whose ids must not name a group, although they are users no more.
        active: Those with events, by `user`, if not all have any. Only they decide the groups.

    Raises:
        InputError: Two attributes have one name, or the users file has none of the log's users.
    """
    attributes: list[Attribute] = []
    table = users
    for source in sources:
        numbered = enumerate(source.names, len(attributes))
        own = [
            Attribute(name=printable(name), column=f"attribute_{n}", is_from_log=not source.address)
            for n, name in numbered
        ]
        # The users file's ids have lost any final .0, which pandas adds to a column with gaps.
        key = F.regexp_replace("id", FLOAT_ID, "$1") if source.address else F.col("id")
        firsts = _first_values(source.rows, [attribute.column for attribute in own])
        table = table.withColumn("key", key).join(never_broadcast(firsts), "key", "left")
        attributes += own
    _require_distinct_names(attributes)
    columns = [attribute.column for attribute in attributes]
    times = [_since_column(each.column) for each in attributes if each.is_from_log]
    table = store.keep(USER_ATTRIBUTES, table.select("user", *columns, *times))
    surveyed = table
    if active is not None:
        surveyed = table.join(never_broadcast(active.select("user")), "user", "left_semi")

    if not (totals := sum_blocks(surveyed, lambda block: _survey(block, columns))):
        return UserAttributes(table, attributes), []
    ids = users.select("id")
    if sources[0].address:
        ids = ids.union(sources[0].rows.select("id"))
    values, described = _commonest_values(surveyed, columns, ids, erased), []
    for position, attribute in enumerate(attributes):
        is_code = _CODE_ENDING.search(attribute.name)
        bounds = [] if is_code else range_bounds(totals["numbers", attribute.column])
        named = values.get(position, [])
        if bounds:
            # A number is in its range, however many users have it.
            named = [value for value in named if not re.match(PLAIN_NUMBER, value)]
        found = {"values": named, "bounds": bounds}
        described.append(attribute.model_copy(update=found))
    warnings = [*_match_warnings(sources[0], totals), *_decimal_warnings(attributes, totals)]
    return UserAttributes(table, described), warnings


def numbers_in(cells: pa.Array) -> Array:
    """Returns an attribute's cells as numbers, with NaN where a cell holds none."""
    numbers = as_numbers(null_unless(matches(cells, PLAIN_NUMBER), cells))
    return np.asarray(numbers.to_numpy(zero_copy_only=False))


def range_bounds(users_by_number: Mapping[float, int]) -> list[float]:
    """Returns round numbers that cut the users into ranges of about equal size, or else none.

    Example:
        >>> range_bounds({age: 10 for age in range(18, 80)})
        [30.0, 40.0, 55.0, 70.0]
        >>> range_bounds({children: 100 for children in range(4)})
        []
    """
    if len(users_by_number) <= FEW_NUMBERS:
        return []
    numbers = sorted(users_by_number)
    running = np.cumsum([users_by_number[number] for number in numbers])
    ranges, bounds = int(np.clip(running[-1] // USERS_PER_RANGE, 2, MAX_RANGES)), set()
    for cut in range(1, ranges):
        # A bound may move by a quarter of a range, to find a rounder number.
        low, high = np.searchsorted(running, running[-1] * (cut + np.array([-0.25, 0.25])) / ranges)
        low = min(low, len(numbers) - 2)
        bounds.add(_roundest(numbers[low], numbers[max(high, low + 1)]))
    return sorted(bounds)


def _roundest(above: float, up_to: float) -> float:
    """Returns the roundest number that is greater than one number, and at most another."""
    largest = math.ceil(math.log10(max(abs(above), abs(up_to))))
    units = (step * 10.0**power for power in count(largest, -1) for step in (1, 0.5))
    candidates = (float(f"{math.floor(round(up_to / unit, 6)) * unit:.10g}") for unit in units)
    return next(number for number in candidates if number > above)


def _first_values(rows: DataFrame, columns: Sequence[str]) -> DataFrame:
    """Returns each id as `key`, with its first value in each column, or else an empty one."""
    # A log repeats the same cells in each event of a user.
    distinct = rows.dropna(subset=["id", "cells"]).groupBy("id", "cells")
    split = distinct.agg(F.min("position").alias("position"))
    split = split.withColumn("cells", F.split("cells", SEPARATOR))
    firsts = []
    for at, name in enumerate(columns):
        cell = F.get("cells", at)
        first = F.min(F.when(cell != "", F.struct("position", cell.alias("cell"))))
        firsts.append(F.coalesce(first["cell"], F.lit("")).alias(name))
        firsts.append(first["position"].alias(_since_column(name)))
    return split.groupBy(F.col("id").alias("key")).agg(*firsts)


def _since_column(column: str) -> str:
    return f"{column}_since"


def _require_distinct_names(attributes: Sequence[Attribute]) -> None:
    names = [normalised_name(attribute.name) for attribute in attributes]
    for attribute, name in zip(attributes, names, strict=True):
        if names.count(name) > 1:
            raise InputError(
                f"Two of the users' attributes are called {attribute.name}. Keep one: take it out "
                "of source.columns.user_attributes, or list only the others in users.attributes."
            )


def _survey(block: Block, columns: Sequence[str]) -> Totals:
    """Counts the users, those who have a row, and each column's numbers and undecided numbers."""
    totals: Totals = {
        "users": len(block),
        "with_row": block.batch[columns[0]].is_valid().true_count,
    }
    for column in columns:
        numbers = numbers_in(block.batch[column])
        distinct, users = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        totals["numbers", column] = Counter()
        # Four digits tell years apart, and bound what reaches the driver.
        for number, times in zip(distinct.tolist(), users.tolist(), strict=True):
            totals["numbers", column][float(f"{number:.4g}")] += times
        totals["undecided", column] = matches(block.batch[column], UNDECIDED_NUMBER).true_count
    return totals


def _commonest_values(
    table: DataFrame, columns: Sequence[str], ids: DataFrame, erased: ErasedUsers
) -> dict[int, list[str]]:
    """Returns, by the column's position, the values that may name a group in a report."""
    cells = table.select(F.posexplode(F.array(*columns)).alias("position", "value"))
    is_fit = F.length("value").between(1, MAX_VALUE_CHARACTERS) & ~F.col("value").contains("@")
    spellings = cells.where(is_fit).groupBy("position", "value").agg(F.count("*").alias("users"))
    # A column such as `parent_account` holds users' ids.
    ids = ids.toDF("value").where(F.length("value") >= MIN_ID_CHARACTERS)
    values = (
        spellings.join(never_broadcast(ids), "value", "left_anti")
        .groupBy("position", F.lower("value"))
        .agg(F.max(F.struct("users", "value"))["value"].alias("name"), F.sum("users").alias("sum"))
        .where(F.col("sum") >= MIN_GROUP_USERS)
    )
    place = F.row_number().over(Window.partitionBy("position").orderBy(F.desc("sum"), "name"))
    ranked = values.select("position", place.alias("place"), "name")
    commonest: dict[int, list[str]] = {}
    for position, _, name in sorted(ranked.where(F.col("place") <= MAX_VALUES).collect()):
        if len(name) < MIN_ID_CHARACTERS or name not in erased:
            commonest.setdefault(position, []).append(name)
    return commonest


def _match_warnings(source: AttributeRows, totals: Totals) -> Iterator[str]:
    """Raises or warns if the ids of a users file seem not to be those of the log."""
    matched, users = totals["with_row"], totals["users"]
    if not source.address or 2 * matched >= users:
        return
    advice = "Check users.columns.user, and that both write ids alike: 007 and 7 are two users."
    if not matched:
        raise InputError(f"No user of the log is in {source.address}. {advice}")
    # A file may well describe only some users, or many people who have no events, but seldom both.
    if 2 * matched < (rows := source.rows.count()):
        yield (
            f"Only {matched:,} of the log's {users:,} users are among the {rows:,} rows of "
            f"{source.address}. {advice}"
        )


def _decimal_warnings(attributes: Sequence[Attribute], totals: Totals) -> Iterator[str]:
    for attribute in attributes:
        if users := totals["undecided", attribute.column]:
            yield (
                f"For {users:,} of the users, {attribute.name} is a number that could have "
                "thousands or decimals, so it is read as text. Set "
                f"{'source' if attribute.is_from_log else 'users'}.decimal to '.' or ','."
            )
