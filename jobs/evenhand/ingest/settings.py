"""The sections `source`, `items`, `users` and `validation` of a pipeline file.

Each check of a pipeline file imports this module, so it imports no heavy library.
"""

import codecs
import contextlib
import datetime as dt
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, field_validator, model_validator

from evenhand.settings import EnvVarName, Settings

# In place of a column's name, this says that no column has the role.
NONE = "none"
JDBC_VARIABLE = "EVENHAND_JDBC_URL"
MAX_USER_ATTRIBUTES = 30

Format = Literal["csv", "parquet", "jsonl", "json", "movielens", "netflix"]
# The `RowSource` for each other value of `format`. A new source of events is one more line here.
SOURCES = {
    "delta": "evenhand.ingest.sources.row_sources:SparkTable",
    "iceberg": "evenhand.ingest.sources.row_sources:SparkTable",
    "jdbc": "evenhand.ingest.sources.row_sources:DatabaseTable",
}
# Files can be read at URIs with these schemes.
FILE_SCHEMES = ("s3", "s3a", "gs", "gcs", "hdfs", "file")
NAMED_TIME_FORMATS = (
    *("iso", "seconds", "milliseconds", "microseconds", "nanoseconds"),
    *("day_first", "month_first", "spreadsheet", NONE),
)


def _holds_no_password(path: str) -> str:
    if re.match(r"\w+://[^/@:]*:[^@]*@", path):
        raise ValueError(
            "give credentials in the environment, since the address is stored and shown"
        )
    return path


Address = Annotated[str, Field(min_length=1), AfterValidator(_holds_no_password)]


class Dialect(Settings):
    """How a file is written. What is unset is worked out for each file, except the encoding."""

    format: str | None = None
    """`csv`, `parquet`, `jsonl`, `json`, `movielens` or `netflix` for files, and `delta`, `iceberg`
    or `jdbc` for a table. Unset, a file's name decides, or else its first bytes. Text files may end
    in `.gz`, `.bz2` or `.zst`."""
    encoding: str | None = None
    """The encoding of text files, by any name that Python knows, such as `cp1252`. Unset, it is
    UTF-8, or Latin-1 for MovieLens's `u.item` and Netflix's `movie_titles`. It is never guessed."""
    delimiter: str | None = None
    """What separates the cells of a CSV file: one ASCII character, `tab` or `::`. Unset, each file
    may use a comma, a semicolon, a tab, a vertical bar or `::`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. It decides only text such as `1,234` and `1.234`, and never the typed
    numbers of JSON and Parquet. Unset, the file's other numbers show it."""
    header: tuple[str, ...] | None = Field(None, min_length=1)
    """Column names for CSV files that have none, such as `[user, item, time]`. Unset, the header is
    the row that looks most like one, and title lines above it are skipped."""

    @field_validator("format")
    @classmethod
    def _is_a_format(cls, name: str | None) -> str | None:
        if name not in (None, *(formats := [*get_args(Format), *SOURCES])):
            raise ValueError(f"write one of {', '.join(formats)}")
        return name

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is not an encoding such as utf-8 or cp1252") from None
        return name and codecs.lookup(name).name

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, text: str | None) -> str | None:
        if text in ("tab", r"\t"):
            return "\t"
        if text is None or text == "::" or re.fullmatch(r'(?!["\r\n])[\x00-\x7e]', text):
            return text
        raise ValueError("write one ASCII character such as ';', or tab")


class Origin(Dialect):
    """Where rows come from: files or a table at a `path`, or a `table` that has a name."""

    path: Address | None = None
    """A file, folder or glob (`**` too), relative to the pipeline file, or on `s3://`, `gs://` or
    `hdfs://`. A folder is read with all its subfolders, and one such as `date=2024-01-31` adds a
    column. Credentials go in the environment. Give either this or `table`."""
    table: str | None = None
    """The name of a table in a Spark catalog, such as `lake.shop.events`, or with `format: jdbc`
    in a database, such as `public.events`."""
    url_env: EnvVarName | None = None
    """For `format: jdbc`, the environment variable that holds the database's address, as
    `postgresql://user:password@host/database` or a JDBC URL. Unset, it is `EVENHAND_JDBC_URL`."""
    driver: str | None = None
    """For `format: jdbc`, the class of the JDBC driver, if the database is not PostgreSQL. Add its
    jar to `spark.jars`."""

    @property
    def address(self) -> str:
        """The path or the table's name."""
        return str(self.path or self.table)

    @property
    def is_table(self) -> bool:
        """Whether a `RowSource` supplies the rows, which are then not archived as files are."""
        return bool(self.table) or self.format in SOURCES

    @property
    def is_jdbc(self) -> bool:
        return self.format == "jdbc"

    @property
    def url_variable(self) -> str:
        return self.url_env or JDBC_VARIABLE

    @field_validator("table")
    @classmethod
    def _is_a_name(cls, table: str | None) -> str | None:
        # Each part is quoted in queries, so none may hold a quotation mark.
        part = r"[^\x00-\x1f\"`\\.:/@]+"
        if table is not None and not re.fullmatch(rf"{part}(\.{part})*", table):
            raise ValueError("write a table's name, such as shop.events, without quotation marks")
        return table

    @model_validator(mode="after")
    def _is_one_place(self) -> Self:
        if bool(self.path) == bool(self.table):
            raise ValueError("give a path or a table" + (", not both" if self.path else ""))
        if self.is_jdbc and self.path:
            raise ValueError(f"jdbc takes a table, and its address from {self.url_variable}")
        if self.table and self.format in get_args(Format):
            raise ValueError(f"format {self.format} is for files, so give a path")
        if (self.url_env or self.driver) and not self.is_jdbc:
            raise ValueError("url_env and driver need format: jdbc")
        scheme, is_uri, _ = self.address.partition("://")
        if is_uri and not self.is_table and scheme not in FILE_SCHEMES:
            raise ValueError(
                f"files at {scheme}:// cannot be read; download them to a folder, or give a path "
                "that starts with s3://, gs:// or hdfs://"
            )
        return self


class EventColumns(Settings):
    """The log's column for each role. An unset role is recognised, and `none` leaves an optional
    one empty. Case, spaces, `_`, `-` and `.` do not matter in a name, and a nested field is
    `outer.inner`. If the user, the item and the time are all named, only a type, a status and a
    quantity are still recognised."""

    user: str | None = None
    """The user's id. Ids are text, so `007` and `7` differ."""
    item: str | None = None
    """The item's id. In JSON and Parquet, an array of ids gives an event for each element."""
    time: str | tuple[str, ...] | None = None
    """The event's time, or a list of its parts, such as `[date, time]` or `[year, month, day]`.
    List parts with other names from the largest to the smallest."""
    value: str | None = None
    """A rating or a quantity. By default a negative one marks a dislike, such as a return."""
    price: str | None = None
    """The price of one unit, in one currency for the whole log. With it, runs measure revenue, and
    `auto` can rank by `money`. A cell that holds no price above 0 is passed over."""
    type: str | None = None
    """The event's type, such as `view` or `purchase`. `source.events` says what each means. Some of
    the log's files may lack this column, as they may the title, the basket and the status."""
    title: str | None = None
    """The item's title, for `evenhand show` and the report."""
    basket: str | None = None
    """The order or visit that the row is part of, for shelves of what is bought together. A row
    with a basket and no user is a guest's."""
    status: str | tuple[str, ...] | None = None
    """One or several columns with an order's status, or with a flag such as `is_return`. Cancelled,
    refunded and returned orders are dislikes, and failed or unpaid ones are left out. Naming the
    column accepts statuses of unknown meaning as purchases."""
    user_attributes: str | tuple[str, ...] | None = None
    """One or several columns that describe the user, such as `Country`, by which
    [groups of users](../guides/groups.md) are measured, and from which `auto` learns. They are
    never recognised. A user's value is that of their first event that has one."""

    def pairs(self) -> list[tuple[str, str]]:
        """Returns (role, column) for each named column. Some roles, such as time, take several."""
        return [
            (role, name)
            for role, names in self.model_dump(exclude_none=True).items()
            for name in ([names] if isinstance(names, str) else names)
            if name != NONE or role in ("user", "item", "time")
        ]

    def names_of(self, role: str) -> list[str]:
        """Returns the columns that have this role."""
        return [name for its_role, name in self.pairs() if its_role == role]

    @field_validator("time", mode="before")
    @classmethod
    def _is_one_column_or_a_few(cls, time: Any) -> Any:
        names = time if isinstance(time, list | tuple) else [time]
        if time is not None and not (0 < len(names) <= 6 and all(type(n) is str for n in names)):
            raise ValueError("write a column's name, or a list such as [year, month, day]")
        return names[0] if len(names) == 1 else time

    @model_validator(mode="after")
    def _one_column_has_one_role(self) -> Self:
        if clash := role_clash(self.pairs()):
            raise ValueError(clash)
        return self


def role_clash(pairs: Sequence[tuple[str, str]]) -> str | None:
    """Says which two of these (role, column) pairs have the same column, if any do."""
    for (role, name), (other_role, other_name) in combinations(pairs, 2):
        # A rating may serve as the type too, to give each a weight, and a price as the value.
        if name == other_name and role != "value":
            return f"{role} and {other_role} are both {name}"
    return None


class EventRoles(Settings):
    """What each event type means. Case does not matter, and `""` stands for an empty cell. A type
    that is not listed gets its role from its name, and the run stops if the name does not tell."""

    goal: tuple[str, ...] = ()
    """The types that the lists aim at, such as purchases. Only these are hits in the metrics."""
    interest: tuple[str, ...] = ()
    """The types that are evidence of taste and no more, such as views."""
    shown: tuple[str, ...] = ()
    """The types that only say that an item was on the screen. They are not trained on."""
    dislike: tuple[str, ...] = ()
    """The types that are not trained on, and keep the item off that user's list: refunds, say."""

    def by_type(self) -> dict[str, str]:
        """Returns the role of each type, keyed by the type in lower case."""
        return {name.lower(): role for role, names in self for name in names}

    @field_validator("*", mode="before")
    @classmethod
    def _types_are_text(cls, types: Any) -> Any:
        names = types if isinstance(types, list | tuple) else [types]
        if not all(type(name) in (str, int) for name in names):
            raise ValueError("write a list of types, with quotes around such as 'yes' or '1.5'")
        return [str(name).strip() for name in names]

    @model_validator(mode="after")
    def _each_type_has_one_role(self) -> Self:
        roles = self.by_type()
        if twice := [name for role, names in self for name in names if roles[name.lower()] != role]:
            raise ValueError(f"{twice[0]} has two roles; keep it under one")
        return self


class SourceSettings(Origin):
    """The log, which has a row for each event: where it is, and what its columns and rows mean. A
    path is usually enough. The rest is recognised from the first rows, and what is ambiguous stops
    the run with the line to add."""

    columns: EventColumns = EventColumns()
    """Which column holds the user, the item, the time and the optional roles."""
    events: EventRoles | None = None
    """What each event type means. In a log without types, every event is a goal."""
    time_format: str | None = None
    """How times are written. Unset or `iso` reads ISO 8601, dates with the month's name, `20240131`
    and epoch numbers in any unit; unset, the log's dates also decide the order of day and month.
    `seconds`, `milliseconds`, `microseconds` and `nanoseconds` reject numbers in another unit.
    `day_first` and `month_first` also read `01/02/2024`, and `spreadsheet` day numbers such as
    `45322.5`. A `strptime` pattern such as `'%d/%m/%Y %H.%M'` reads only that. `none` is for a log
    without times. A time without an offset is in the pipeline's `timezone`."""
    item_separator: str | None = Field(None, min_length=1)
    """What stands between several items in one cell, such as `' '` or `','`. Brackets, quotes and a
    count such as `2×` are removed. `none` says that each cell is one id."""
    filter: str | None = None
    """A Spark SQL condition on the log's columns, which keeps the rows for which it is true. Mapped
    columns also go by their role. Unset, placeholder ids such as `NULL` and quantities of 0 are
    left out, unless the user, the item and the time are all named. `true` keeps every row."""
    dislikes: str | None = None
    """A condition like `filter` that marks dislikes, such as `rating <= 2`. Unset, they are the
    events with a negative value; the zeros of a value that is always 0 or 1 are recognised as
    `filter` is. `false` turns both off. Types and statuses that are dislikes stay so."""
    whole_ids: tuple[Literal["user", "item"], ...] | None = None
    """The roles whose ids lose a final `.0`, which pandas adds to a column that has gaps, so that
    `17850.0` is `17850`. Unset, this is recognised as `filter` is. `[]` turns it off."""
    type_weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How much each event type counts for the models, such as `{view: 1, cart: 3, purchase: 5}`.
    Without it, a goal weighs 1 and an interest 0.25. Case does not matter."""
    missing_files: Literal["keep", "drop"] = "keep"
    """What happens to the rows of a file that is gone. With `keep` they go on counting, and each
    run warns. With `drop` they are left out, and can be restored for one day."""
    changed_files: Literal["auto", "keep", "replace"] = "auto"
    """What happens to the rows that an overwritten file no longer holds. With `auto` they go on
    counting, and each run warns. `keep` does the same without a warning. With `replace` they are
    left out, and can be restored for 30 days."""

    @property
    def has_times(self) -> bool:
        """False for a log without a time column, whose events all get the same time."""
        return self.time_format != NONE

    @model_validator(mode="after")
    def _has_a_time_column_only_with_times(self) -> Self:
        if self.columns.time and not self.has_times:
            raise ValueError("time_format: none is for a log without times; remove columns.time")
        return self

    @field_validator("filter", "dislikes", mode="before")
    @classmethod
    def _true_and_false_are_conditions(cls, condition: Any) -> Any:
        return str(condition).lower() if isinstance(condition, bool) else condition

    @field_validator("time_format")
    @classmethod
    def _is_a_time_format(cls, text: str | None) -> str | None:
        if text is None or text in NAMED_TIME_FORMATS:
            return text
        with contextlib.suppress(ValueError, re.error):
            example = dt.datetime(2001, 2, 3, tzinfo=dt.UTC)
            if dt.datetime.strptime(example.strftime(text), text).date() == example.date():
                return text
        names = ", ".join(NAMED_TIME_FORMATS)
        raise ValueError(f"write {names}, or a pattern such as '%d/%m/%Y %H:%M'")

    @field_validator("type_weights", mode="before")
    @classmethod
    def _types_are_distinct_texts(cls, weights: Any) -> Any:
        if not isinstance(weights, dict):
            return weights
        names = [str(name).lower() for name in weights]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} is there twice, since the case of a type does not matter")
        return {str(name): weight for name, weight in weights.items()}


class ItemColumns(Settings):
    """The items file's column for each role. An unset role is recognised, and `none` leaves it
    empty. Rules and shelves can name any other column too."""

    item: str | None = None
    """The item's id. Unset, it is the column that holds the log's items."""
    title: str | None = None
    """The item's title. It goes before a title in the log."""
    category: str | None = None
    """The item's category. A cell may hold several, as in `Wine, Gifts`."""
    price: str | None = None
    """The item's price. It counts for the items that have no price in the log."""
    lat: str | None = None
    """A place's latitude, in degrees. Set it together with `lon`."""
    lon: str | None = None
    """A place's longitude, in degrees."""
    region: str | None = None
    """A place's region, such as its city. It is never recognised, since it restricts the lists."""
    available: str | None = None
    """The stock: a count, or words such as `yes` and `out of stock`. An item is recommended only if
    it is in stock, or the cell is empty."""
    status: str | tuple[str, ...] | None = None
    """One or several columns that say whether an item is published, with words such as `active`,
    `draft` or `archived`. Under a name such as `discontinued`, a yes takes the item off sale, and
    under one such as `deleted_at`, a date does."""

    @model_validator(mode="after")
    def _coordinates_are_a_pair(self) -> Self:
        if bool(self.lat) != bool(self.lon):
            raise ValueError("set both lat and lon, or neither")
        return self


class ItemsSettings(Origin):
    """The items file or table, which gives titles, categories, stock and coordinates. A path is
    usually enough, also for the product exports of Shopify and WooCommerce. Of a folder of dated
    files, only those of the newest date up to the run's are read, or the oldest if all are
    later."""

    columns: ItemColumns = ItemColumns()
    """Which column holds the id, the title and the other roles."""
    whole_ids: tuple[Literal["item"], ...] = ()
    """`[item]` reads the id `17850.0` as `17850`. That also happens unasked if the file's ids are
    written so and the log's are not."""
    only_listed: bool | None = None
    """Whether items that the file lacks stay off the lists. Unset, they do if the file has a stock
    or a status column."""


class UserColumns(Settings):
    """The users file's column of ids."""

    user: str | None = None
    """The user's id. Unset, it is the column with the same name as in the log, or else one with a
    name such as `customer_id`, `email` or `id` that holds the log's users."""


class UsersSettings(Origin):
    """The users file or table, which gives attributes such as a country, a segment or an age. The
    lists are then [measured for each group of users](../guides/groups.md). `auto` learns from the
    attributes too, and gives a list to the file's users who have no events. A path is usually
    enough, and a folder of dated files is read as for `items`. For a column of the log, set
    `source.columns.user_attributes` instead."""

    columns: UserColumns = UserColumns()
    """Which column holds the id."""
    attributes: tuple[str, ...] | None = Field(None, min_length=1, max_length=MAX_USER_ATTRIBUTES)
    """Up to 30 columns to read, such as `[country, age]`. Unset, they are all but those that are
    named like ids, names, addresses, phone numbers, notes or passwords."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_place(cls, section: Any) -> Any:
        if isinstance(section, dict) and not (section.get("path") or section.get("table")):
            raise ValueError(
                "give a path or a table; for a column of the log, set "
                "source.columns.user_attributes instead"
            )
        return section


class CheckSettings(Settings):
    """One expectation, as Great Expectations writes it in a suite."""

    type: str
    """The expectation's name, such as `expect_column_values_to_be_between`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its arguments, such as `{column: value, min_value: 1}`. The columns are `user`, `item`,
    `time`, `value`, `type`, `dislike`, `title` and `basket`."""
    severity: Literal["critical", "warning"] = "critical"
    """If it fails, `critical` stops the run, and `warning` is only reported."""


class ValidationSettings(Settings):
    """How faulty the log may be. A run that fails validation stops with exit status 2, and
    publishes nothing."""

    max_rejected: float = Field(0.05, ge=0, le=1)
    """The share of rows that may be rejected: of the whole log, of each of its files, and of the
    items file and the users file."""
    max_unknown_items: float | None = Field(None, ge=0, le=1)
    """The share of events whose item the items file may lack. Unset, any share only warns."""
    checks: tuple[CheckSettings, ...] = ()
    """Your own expectations about the events, which Great Expectations checks."""
    accept: tuple[str, ...] = ()
    """Names or patterns of files, or days such as `2024-01-31`, that may fail validation without
    stopping the run. For a table, `undated` stands for the rows without a usable time."""
