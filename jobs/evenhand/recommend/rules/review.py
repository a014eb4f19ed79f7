"""Finds the rules that cannot do what they say, and names each as the pipeline file does."""

import datetime as dt
from collections.abc import Iterator

import pandas as pd

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_column, require_column
from evenhand.recommend.rules.arranging import list_for_visitors
from evenhand.recommend.rules.base import Boost, ItemChoice, Pin, is_in_force
from evenhand.recommend.rules.filters import blocked_items, matches
from evenhand.recommend.rules.rulebook import on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.tables import PINNED


def require_columns(rules: Rules, items: pd.DataFrame, section: str = "rules") -> None:
    """Raises if a rule names an unknown column, even one whose first date is yet to come."""
    for key, name in rules.columns():
        require_column(items, name, f"{section}.{key}")


def rule_warnings(
    rules: Rules, catalogue: Catalogue, k: int, date: dt.date, section: str = "rules"
) -> list[str]:
    """A warning for each rule that matches nothing, or that another rule overrules on `date`."""
    items = catalogue.with_untrained.items
    warnings = [*_unmatched(rules, items, date, section), *_blocked(rules, items, date, section)]
    block = rules.on(date).block
    unchecked = items["id"][
        blocked_items(block, items) & ~matches(block, items) & (items["users"] > 0)
    ]
    if len(unchecked):
        warnings.append(
            f"{section}.block cannot be checked against the items that the items file lacks, so "
            f"they are on no list: {len(unchecked):,}, such as {unchecked.iloc[0]!r}."
        )
    if rules.max_per or rules.max_twins:
        warnings += _capped(rules, catalogue, k, date, section)
    return warnings


def _unmatched(rules: Rules, items: pd.DataFrame, date: dt.date, section: str) -> Iterator[str]:
    if unknown := sorted({x for x in rules.block if isinstance(x, str)} - set(items["id"])):
        yield f"{section}.block names items that the log lacks: {', '.join(unknown[:5])}."
    for key, rule in rules.item_rules().items():
        if rule.last_day >= date and not matches(rule, items).any():
            yield f"{section}.{key} matches no item: {_subject(rule)}."
    for name in rules.max_per:
        if item_column(items, name).eq("").all():
            yield f"{section}.max_per.{name} caps nothing: no item has a value in that column."
    if rules.new_items and not (items["new"] & on_offer(rules.on(date), items)).any():
        yield f"{section}.new_items has no item to place: none on offer is new."
    if rules.max_twins and not ("title" in items and items["title"].fillna("").ne("").any()):
        yield f"{section}.max_twins caps nothing: the items have no titles."


def _blocked(rules: Rules, items: pd.DataFrame, date: dt.date, section: str) -> Iterator[str]:
    """The pins and boosts of which no item is on offer."""
    offered = on_offer(rules.on(date), items)
    for key, rule in rules.item_rules().items():
        if not (isinstance(rule, Pin | Boost) and is_in_force(rule, date)):
            continue
        wanted = matches(rule, items)
        if wanted.any() and not (wanted & offered).any():
            blocks = [
                f"{section}.block.{number}"
                for number, block in enumerate(rules.block)
                if is_in_force(block, date) and matches([block], items[wanted]).any()
            ]
            why = (
                f"it contradicts {blocks[0]}, which wins"
                if blocks
                else "it is blocked or unavailable" + (" or idle" if rules.max_idle_days else "")
            )
            yield f"{section}.{key} ({_subject(rule)}) has no effect: {why}."


def _capped(
    rules: Rules, catalogue: Catalogue, k: int, date: dt.date, section: str
) -> Iterator[str]:
    """What the caps keep out of even a visitor's list, which may hold any item."""
    caps = [f"{section}.max_per.{name}" for name in rules.max_per]
    names = " and ".join([*caps, f"{section}.max_twins"] if rules.max_twins else caps)
    uncapped = rules.on(date).model_copy(update={"max_per": {}, "max_twins": None})
    capped, free = (list_for_visitors(own, catalogue, k) for own in (rules.on(date), uncapped))
    if len(capped.sources) < len(free.sources):
        yield f"Under {names}, a list has room for only about {len(capped.sources)} items of {k}."
    placed, placeable = (
        catalogue.with_untrained.items.iloc[own.items.values[own.sources == PINNED]]
        for own in (capped, free)
    )
    for number, pin in enumerate(rules.pin):
        is_lost = matches(pin, placeable).any() and not matches(pin, placed).any()
        if is_lost and is_in_force(pin, date):
            yield (
                f"{section}.pin.{number} ({_subject(pin)}) has no effect: with the other pins it "
                f"contradicts {names}, and caps win."
            )


def _subject(rule: ItemChoice) -> str:
    if not rule.where:
        return f"item {rule.item}"
    return ", ".join(f"{name} {' or '.join(values)}" for name, values in rule.where.items())
