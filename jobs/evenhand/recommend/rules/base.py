"""What a rule is: the base class `Rule`, and what its hooks are given."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import has_value
from evenhand.dataset.training import Exclusions
from evenhand.deferred import np, pd
from evenhand.models.base import Model
from evenhand.recommend.rerankers.base import Candidates, Pool, Reranker
from evenhand.recommend.rules.draft import BlockLists, Caps, Draft
from evenhand.settings import Settings
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Rule(Generic[Setting]):
    """Applies one key of `rules`. Every hook does nothing by default, so override those you need.

    To add a rule, write a subclass and give `Rules` a field that is `AppliedBy` it; a pipeline file
    cannot name a custom rule. The rule is on when its key is not at its default. It then binds the
    candidates, the fallback, the measured lists and the visitors' list, and the gate checks its
    `forbidden_items`. Shelves inherit it, unless `Shelf._rules` says otherwise. Merchandising rules
    place their items in the order of the fields.

    A column of the items file is text, which `item_column` reads. Name it in `columns` too.

    Attributes:
        key: The rule's key under `rules`, such as "max_idle_days".
        setting: The value of that key.

    Example:
        >>> from evenhand.dataset.item_columns import attribute_column, item_column
        >>> class MinPrice(Rule[float]):
        ...     def columns(self):
        ...         return [(self.key, "price")]
        ...
        ...     def forbidden_items(self, items):
        ...         prices = pd.to_numeric(item_column(items, "price"), errors="coerce")
        ...         # A price that is missing or cannot be read is forbidden too.
        ...         return ~(prices.to_numpy() >= self.setting)
        >>> items = pd.DataFrame({attribute_column("price"): ["9.50", "2", "$2"]})
        >>> MinPrice("min_price", 5).forbidden_items(items).tolist()
        [False, True, True]

        Its field is `min_price: Annotated[float | None, AppliedBy(MinPrice)] = None`.
    """

    key: str
    setting: Setting

    # Whether it also applies while its key is at its default.
    is_always_on: ClassVar[bool] = False
    # What a merchandising rule does, for the report: a phrase such as "pin items to fixed places".
    effect: ClassVar[str] = ""
    # Whether it can put items on a list that have no training events.
    places_untrained_items: ClassVar[bool] = False
    # Whether a pin that names one of its `forbidden_items` shows that item all the same.
    gives_way_to_pins: ClassVar[bool] = False
    # A pipeline file is refused if its log or its items lack what a rule needs.
    needs_times: ClassVar[bool] = False
    needs_coordinates: ClassVar[bool] = False

    @property
    def is_merchandising(self) -> bool:
        """Whether it overrides a hook under "Merchandising", as caps, pins and boosts do.

        Such a rule leaves the candidates and the base lists alone, and is measured as a last step.
        """
        hooks = ("steps_before_chain", "fallback_multipliers", "add_caps", "placer")
        return any(getattr(type(self), hook) is not getattr(Rule, hook) for hook in hooks)

    def setting_on(self, date: dt.date) -> Setting:
        """Returns the part of the setting that is in force on the date."""
        return self.setting

    # Checking

    def check(self, model: Model, k: int) -> None:
        """Raises ValueError if the rule cannot work with this model, or in lists of k items."""

    def columns(self) -> Iterable[tuple[str, str]]:
        """Returns the columns of the items file that it reads, as (key that names it, column)."""
        return ()

    def warnings(self, context: WarningContext) -> Iterable[str]:
        """Returns a sentence for each way in which the rule cannot do what it says."""
        return ()

    # Forbidding items

    def forbidden_items(self, items: pd.DataFrame) -> Array | None:
        """Marks the rows of `items` that no list may hold. `Catalogue` describes its columns."""
        return None

    def forbidden_to_each(self, users: Block, catalogue_size: int) -> Ragged | None:
        """Returns, for each user of a block, the few items that this user may not get."""
        return None

    def per_user_mask(self, catalogue: Catalogue) -> Callable[[Block], Array] | None:
        """Returns a function that marks, as users × items, what each user of a block may not get.

        This is for rules that forbid much of the catalogue, and a different part to each user. It
        is the slowest way to forbid items, since the model then has to score every item.
        """
        return None

    # Merchandising

    def steps_before_chain(self) -> tuple[Reranker, ...]:
        """Returns the re-rankers that run before the recipe's own."""
        return ()

    def fallback_multipliers(self, catalogue: Catalogue) -> Array | float:
        """Returns what each item's score in the fallback is multiplied by."""
        return 1.0

    def add_caps(self, caps: Caps, catalogue: Catalogue) -> Caps:
        """Returns `caps` with this rule's limits on what one list may hold."""
        return caps

    def placer(self, context: PlacerContext) -> Placer | None:
        """Returns what puts this rule's items on the lists, before the chain's items fill them."""
        return None


@dataclass(frozen=True)
class AppliedBy:
    """Marks a field of `Rules` with the class that applies it."""

    rule: type[Rule[Any]]


class Placer:
    """Puts a rule's items on lists. It is sent to the executors, so it may hold no DataFrame."""

    def place(self, draft: Draft, pools: Sequence[Pool]) -> None:
        """Adds items to a block's lists.

        Args:
            draft: The lists so far. It lets an item join only if all the rules allow that.
            pools: The users' candidates before the chain, and after each of its steps.
        """
        raise NotImplementedError

    def give_reasons(self, users: Block, lists: BlockLists, because: Array) -> None:
        """Writes a reason into `because` for each entry of the lists that it placed, if any."""


@dataclass(frozen=True)
class PlacerContext:
    """What the rules leave for a `Placer` to choose from. Arrays are indexed by item number."""

    # With the untrained items.
    catalogue: Catalogue
    # The items that no rule forbids to everybody.
    allowed: Array
    # The items that `rules.block` names, which must not even be given as a reason.
    blocked: Array
    exclusions: Callable[[Block], Exclusions]
    fallback_scores: Array
    # The items that are allowed or pinned by id, from the highest fallback score down.
    ranking: Array
    # All users' candidates. None for the visitors' list.
    candidates: Candidates | None


@dataclass(frozen=True)
class WarningContext:
    """What a rule looks at to find its `warnings`."""

    # Where the rules are in the pipeline file: "rules", or such as "shelves.similar.rules".
    section: str
    date: dt.date
    k: int
    # The catalogue's table, with the untrained items.
    items: pd.DataFrame
    # Marks the items that some list may hold on that date.
    on_offer: Array
    # The entries of `block` that are in force on that date, by their full keys.
    blocks: Mapping[str, str | ItemChoice]
    # The full keys of the caps, joined by "and". It is empty if there are none.
    cap_keys: str
    # Returns the visitors' list, with or without the caps. It may hold any item, so what the caps
    # keep out of it they keep out of every list.
    visitors_list: Callable[[bool], BlockLists]


def id_as_written(id_: Any) -> Any:
    """Turns a whole number into text, and refuses what YAML has changed in reading it."""
    if isinstance(id_, bool | float):
        raise ValueError("put this id in quotes, or YAML will not keep it as written")
    return str(id_) if isinstance(id_, int) else id_


def _as_texts(written: Any) -> Any:
    values = written if isinstance(written, list | tuple) else [written]
    if not values or not all(isinstance(value, str | int) for value in values):
        raise ValueError("write a value or a list of values, with any decimal number in quotes")
    return [str(value) for value in values]


def _is_a_date(day: Any) -> Any:
    # Pydantic would read 20241124 as seconds since 1970.
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", str(day)):
        raise ValueError("write a date such as 2024-11-24")
    return day


ItemId = Annotated[str, BeforeValidator(id_as_written)]
Values = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Day = Annotated[dt.date, BeforeValidator(_is_a_date)]


class ItemChoice(Settings):
    """The items that a block, a pin or a boost is about, and the dates on which it is in force."""

    item: ItemId | None = None
    """The id of one item. Give either this or `where`."""
    where: dict[str, Values] | None = None
    """A value or a list of values for each column, all of which must match, as in
    `{brand: [own, acme], sale: yes}`. A column is named by its header in the items file, or as
    `category`, `title` or `region`. Values are compared as text, whatever their case, and a cell
    may hold several."""
    from_: Day | None = Field(None, alias="from")
    """The date of the first run that applies it. The run for a date is usually served on the day
    after. In a notebook, the date is that of the newest event."""
    until: Day | None = None
    """The date of the last run that applies it."""

    @property
    def first_day(self) -> dt.date:
        return self.from_ or dt.date.min

    @property
    def last_day(self) -> dt.date:
        return self.until or dt.date.max

    @property
    def subject(self) -> str:
        """The chosen items in words, such as "item A7" or "brand own or acme"."""
        if not self.where:
            return f"item {self.item}"
        return ", ".join(f"{name} {' or '.join(values)}" for name, values in self.where.items())

    @model_validator(mode="after")
    def _names_items_and_days(self) -> Self:
        if (self.item is None) == (not self.where):
            raise ValueError("give either `item`, or `where` as in where: {brand: own}")
        if self.first_day > self.last_day:
            raise ValueError(f"`from` is {self.from_}, which is after `until`")
        return self


def is_in_force(choice: str | ItemChoice, date: dt.date) -> bool:
    """Whether a choice applies on the date. A plain id always does."""
    return isinstance(choice, str) or choice.first_day <= date <= choice.last_day


def matches(choices: ItemChoice | Sequence[str | ItemChoice], items: pd.DataFrame) -> Array:
    """Marks the items that a choice is about, or that any of several choices and ids is about."""
    choices = [choices] if isinstance(choices, ItemChoice) else choices
    ids = [choice if isinstance(choice, str) else choice.item for choice in choices]
    matched = items["id"].isin(ids).to_numpy(bool, copy=True)
    for where in conditions(choices):
        matched |= np.all([has_value(items, *condition) for condition in where.items()], axis=0)
    return np.asarray(matched)


def conditions(choices: Sequence[str | ItemChoice]) -> list[dict[str, tuple[str, ...]]]:
    """Returns the `where` of each choice that has one."""
    return [choice.where for choice in choices if isinstance(choice, ItemChoice) and choice.where]


Choice = TypeVar("Choice", bound=str | ItemChoice)


class ChoiceRule(Rule[tuple[Choice, ...]]):
    """A rule whose setting is a list of dated choices of items: `block`, `pin` or `boost`."""

    def choices(self) -> dict[str, ItemChoice]:
        """Returns the entries that are more than a plain id, by keys such as "pin.0"."""
        entries = enumerate(self.setting)
        return {f"{self.key}.{n}": entry for n, entry in entries if isinstance(entry, ItemChoice)}

    def setting_on(self, date: dt.date) -> tuple[Choice, ...]:
        return tuple(choice for choice in self.setting if is_in_force(choice, date))

    def columns(self) -> Iterator[tuple[str, str]]:
        for key, choice in self.choices().items():
            yield from ((f"{key}.where", column) for column in choice.where or ())

    def unmatched_warnings(self, context: WarningContext) -> Iterator[str]:
        """Names the choices that match no item, unless their last date has passed."""
        for key, choice in self.choices().items():
            if choice.last_day >= context.date and not matches(choice, context.items).any():
                yield f"{context.section}.{key} matches no item: {choice.subject}."

    def forbidden_warnings(self, context: WarningContext) -> Iterator[str]:
        """Names the choices in force of whose items none is on offer."""
        for key, choice in self.choices().items():
            chosen = matches(choice, context.items)
            if not is_in_force(choice, context.date) or not chosen.any():
                continue
            if (chosen & context.on_offer).any():
                continue
            why = "it is blocked, unavailable or idle"
            for block_key, block in context.blocks.items():
                if matches([block], context.items[chosen]).any():
                    why = f"it contradicts {block_key}, which wins"
                    break
            yield f"{context.section}.{key} ({choice.subject}) has no effect: {why}."
