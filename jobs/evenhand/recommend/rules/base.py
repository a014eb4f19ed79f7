"""A merchandiser's rules about some items: which items, on which dates, and what to do."""

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from evenhand import limits
from evenhand.settings import Settings


def _as_written(id_: Any) -> Any:
    if isinstance(id_, bool | float):
        raise ValueError("put this id in quotes, or YAML will not keep it as written")
    return str(id_) if isinstance(id_, int) else id_


def _as_texts(given: Any) -> Any:
    values = given if isinstance(given, list | tuple) else [given]
    if not values or not all(isinstance(value, str | int) for value in values):
        raise ValueError("write a value or a list of values, with any decimal number in quotes")
    return [str(value) for value in values]


def _is_a_date(day: Any) -> Any:
    # Pydantic would read 20241124 as seconds since 1970.
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", str(day)):
        raise ValueError("write a date such as 2024-11-24")
    return day


ItemId = Annotated[str, BeforeValidator(_as_written)]
Values = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Day = Annotated[dt.date, BeforeValidator(_is_a_date)]


class ItemChoice(Settings):
    """Is about one `item`, or all that have one of the given values in each column of `where`.

    It is in force on the dates `from` and `until`, and on those between them.
    """

    item: ItemId | None = None
    where: dict[str, Values] | None = None
    from_: Day | None = Field(None, alias="from")
    until: Day | None = None

    @property
    def first_day(self) -> dt.date:
        return self.from_ or dt.date.min

    @property
    def last_day(self) -> dt.date:
        return self.until or dt.date.max

    @model_validator(mode="after")
    def _names_items_and_days(self) -> Self:
        if (self.item is None) == (not self.where):
            raise ValueError("give either `item`, or `where` as in where: {brand: own}")
        if self.first_day > self.last_day:
            raise ValueError(f"`from` is {self.from_}, which is after `until`")
        return self


class Pin(ItemChoice):
    """Gives one rank to the item, or to the best for each list of those that `where` picks."""

    rank: int = Field(1, ge=1, le=limits.MAX_K, strict=True)


class Boost(ItemChoice):
    """Multiplies the items' scores. A factor below 1 buries them."""

    by: float = Field(ge=1e-6, le=1e6)


def _id_or_rule(given: Any) -> Any:
    if isinstance(given, Mapping | ItemChoice):
        return ItemChoice.model_validate(given)
    if not isinstance(id_ := _as_written(given), str):
        raise ValueError("write an id, or a rule such as {item: A7, until: 2024-11-24}")
    return id_


Blocked = Annotated[str | ItemChoice, BeforeValidator(_id_or_rule)]


def is_in_force(rule: str | ItemChoice, date: dt.date) -> bool:
    return isinstance(rule, str) or rule.first_day <= date <= rule.last_day


def check_pins(pins: Sequence[Pin]) -> None:
    """Raises ValueError if, on some date, two pins want one rank or one item."""
    for (first, one), (second, other) in combinations(enumerate(pins), 2):
        if max(one.first_day, other.first_day) > min(one.last_day, other.last_day):
            continue
        both = f"pin.{first} and pin.{second} contradict each other: both"
        if one.rank == other.rank:
            raise ValueError(f"{both} take rank {one.rank}")
        if one.item is not None and one.item == other.item:
            raise ValueError(f"{both} place {one.item}")
