"""Where rows come from: files, with the way that they are written, or a table.

The log and the items file: their columns, and what to check.
"""

import codecs
import contextlib
import datetime as dt
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, field_validator, model_validator

from evenhand.settings import Settings, Variable

Format = Literal["csv", "parquet", "jsonl", "json", "movielens", "netflix"]
TableFormat = Literal["delta", "iceberg", "jdbc"]
JDBC_VARIABLE = "EVENHAND_JDBC_URL"


def _holds_no_password(path: str) -> str:
    if re.match(r"\w+://[^/@:]*:[^@]*@", path):
        raise ValueError(
            "give credentials in the environment, since the address is stored and shown"
        )
    return path


Address = Annotated[str, Field(min_length=1), AfterValidator(_holds_no_password)]


class Dialect(Settings):
    """How a file is written. What is unset is worked out for each file, except the encoding."""

    format: Literal[Format, TableFormat] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: tuple[str, ...] | None = Field(None, min_length=1)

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
        if text in (None, "::") or (
            text and len(text) == 1 and text < "\x7f" and text not in '"\r\n'
        ):
            return text
        raise ValueError("write one ASCII character such as ';', or tab")


class Origin(Dialect):
    """Files or a table at a `path`, or else a `table` in a catalogue or a database."""

    path: Address | None = None
    table: str | None = None
    # For `format: jdbc`: the variable that holds the database's address, and the driver's class.
    url_env: Variable | None = None
    driver: str | None = None

    @property
    def address(self) -> str:
        """The path or the table's name."""
        return str(self.path or self.table)

    @property
    def is_table(self) -> bool:
        return bool(self.table) or self.format in get_args(TableFormat)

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
        return self


# In place of a column's name, this says that no column has the role.
NONE = "none"
NamedTimeFormat = Literal[
    "iso",
    "seconds",
    "milliseconds",
    "microseconds",
    "nanoseconds",
    "day_first",
    "month_first",
    "spreadsheet",
    "none",
]


def shared_column(pairs: Sequence[tuple[str, str]]) -> str | None:
    """Says which two roles have one column, if any do. `pairs` are roles with their columns."""
    for (role, name), (other, other_name) in combinations(pairs, 2):
        # A rating may well serve as the type too, to give each rating a weight.
        if name == other_name and role != "value":
            return f"{role} and {other} are both {name}"
    return None


class EventColumns(Settings):
    """Each role's column. An unset role is recognised, and `none` says that no column has it."""

    user: str | None = None
    item: str | None = None
    # Several columns are the parts of one time, such as a date and a time of day.
    time: str | tuple[str, ...] | None = None
    value: str | None = None
    type: str | None = None
    title: str | None = None
    basket: str | None = None
    # Columns that mark the orders that were cancelled, refunded or never paid.
    status: str | tuple[str, ...] | None = None

    def pairs(self) -> list[tuple[str, str]]:
        """Each role with its column. A time in parts gives a pair for each part."""
        return [
            (role, name)
            for role, names in self.model_dump(exclude_none=True).items()
            for name in ([names] if isinstance(names, str) else names)
            if name != NONE or role in ("user", "item", "time")
        ]

    def names_of(self, role: str) -> list[str]:
        """The columns that have this role. A time or a status may have several."""
        return [name for own, name in self.pairs() if own == role]

    @field_validator("time", mode="before")
    @classmethod
    def _is_one_column_or_a_few(cls, time: Any) -> Any:
        names = time if isinstance(time, list | tuple) else [time]
        if time is not None and not (0 < len(names) <= 6 and all(type(n) is str for n in names)):
            raise ValueError("write a column's name, or a list such as [year, month, day]")
        return names[0] if len(names) == 1 else time

    @model_validator(mode="after")
    def _one_column_has_one_role(self) -> Self:
        if clash := shared_column(self.pairs()):
            raise ValueError(clash)
        return self


class EventRoles(Settings):
    """What each event type means. Case does not matter, and "" stands for an empty cell."""

    # What the lists aim at, such as purchases.
    goal: tuple[str, ...] = ()
    # Evidence of taste and no more, such as views.
    interest: tuple[str, ...] = ()
    # What was only on the screen, such as impressions.
    shown: tuple[str, ...] = ()
    dislike: tuple[str, ...] = ()

    def by_type(self) -> dict[str, str]:
        """The role of each type, keyed by the type in lower case."""
        return {name.lower(): role for role, names in self for name in names}

    @field_validator("*", mode="before")
    @classmethod
    def _types_are_text(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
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
    columns: EventColumns = EventColumns()
    events: EventRoles | None = None
    time_format: str | None = None
    # What stands between the items, where one cell holds several. `none` says that none does.
    item_separator: str | None = Field(None, min_length=1)
    filter: str | None = None
    # A condition like `filter`. Unset, an event with a negative value is a dislike.
    dislikes: str | None = None
    # The roles whose ids lose a final ".0", which pandas adds to a column that has gaps.
    whole_ids: tuple[Literal["user", "item"], ...] | None = None
    type_weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    missing_files: Literal["keep", "drop"] = "keep"
    changed_files: Literal["auto", "keep", "replace"] = "auto"

    @property
    def has_times(self) -> bool:
        """False for a log without a time column, whose events all get the same time."""
        return self.time_format != "none"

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
        names = get_args(NamedTimeFormat)
        if text is None or text in names:
            return text
        with contextlib.suppress(ValueError, re.error):
            example = dt.datetime(2001, 2, 3, tzinfo=dt.UTC)
            if dt.datetime.strptime(example.strftime(text), text).date() == example.date():
                return text
        raise ValueError(f"write {', '.join(names)}, or a pattern such as '%d/%m/%Y %H:%M'")

    @field_validator("type_weights")
    @classmethod
    def _each_type_has_one_weight(cls, weights: dict[str, float]) -> dict[str, float]:
        names = [name.lower() for name in weights]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} is there twice, since the case of a type does not matter")
        return weights

    @field_validator("type_weights", mode="before")
    @classmethod
    def _types_are_text(cls, weights: Any) -> Any:
        if isinstance(weights, dict):
            return {str(name): weight for name, weight in weights.items()}
        return weights


class ItemColumns(Settings):
    """Each role's column. An unset role is recognised, and `none` says that no column has it."""

    item: str | None = None
    title: str | None = None
    category: str | None = None
    lat: str | None = None
    lon: str | None = None
    region: str | None = None
    available: str | None = None
    # Columns that say whether an item is published, or is a draft, archived or the like.
    status: str | tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _coordinates_are_a_pair(self) -> Self:
        if bool(self.lat) != bool(self.lon):
            raise ValueError("set both lat and lon, or neither")
        return self


class ItemsSettings(Origin):
    columns: ItemColumns = ItemColumns()
    whole_ids: tuple[Literal["item"], ...] = ()
    # Whether items that the file lacks stay off the lists. Unset, they do if it tells availability.
    only_listed: bool | None = None


class CheckSettings(Settings):
    """One expectation, as Great Expectations writes it in a suite."""

    type: str
    kwargs: dict[str, Any] = Field(default_factory=dict)
    severity: Literal["critical", "warning"] = "critical"


class ValidationSettings(Settings):
    max_rejected: float = Field(0.05, ge=0, le=1)
    # The share of events whose item the items file may lack. Unset, any share only warns.
    max_unknown_items: float | None = Field(None, ge=0, le=1)
    checks: tuple[CheckSettings, ...] = ()
    # Names or patterns of files that may be ruined without stopping the run.
    accept: tuple[str, ...] = ()
