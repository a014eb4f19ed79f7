"""Chooses the column for each role. A name makes a candidate, and its cells confirm it."""

import re
from collections.abc import Collection
from itertools import islice

import pandas as pd
import pyarrow as pa

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import (
    columns_named_like,
    describe_header,
    is_quantity,
    names_in_sql,
    normalised_name,
)
from evenhand.ingest.readers.json_files import fields_of, plain_field
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import as_numbers, as_text, matches, without_placeholders
from evenhand.ingest.recognition import statuses
from evenhand.ingest.recognition.event_types import event_type_meaning
from evenhand.ingest.recognition.first_rows import MAX_FILES, FirstRows
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import NONE, SourceSettings

# Fewer rows than this say nothing about a share.
ENOUGH_ROWS = 50
# A column with no more values than this holds tills or shops, and no users.
FEW_VALUES = 20
# A column with more values than this, none of them known, holds no event types.
MANY_TYPES = 100

Choice = tuple[str, ...] | Question


def named_like(table: TabularFile, role: str, taken: Collection[str]) -> list[list[str]]:
    """All columns whose names fit the role, in groups of equally likely ones, the best first."""
    group = table.columns_named_like(role, taken)
    distinct = {plain_field(name) if table.reader.is_schemaless else name: name for name in group}
    return [[*distinct.values()], *named_like(table, role, [*taken, *group])] if group else []


def id_column(role: str, first: FirstRows, cells: pd.DataFrame, taken: Collection[str]) -> Choice:
    """The user's or the item's column. `cells` has the candidates for both."""
    table = first.table
    if not (groups := named_like(table, role, taken)):
        return _lacking(role, first, taken)
    every = [name for group in groups for name in group]
    # Rows about no item, such as page views, say nothing about the columns of the others.
    has_item = cells[[x for x in cells if columns_named_like([x], "item")]].notna().any(axis=1)
    if has_item.any() and table.columns_named_like("type", ["name"]):
        cells = cells[has_item]
    ids = {name: _without_missing(cells[name]) for name in every}
    if role == "item" and table.columns_named_like("basket") and len(cells) >= ENOUGH_ROWS:
        # In an export of orders, an `item_id` that never comes twice numbers the lines.
        groups = [[x for x in group if not ids[x].is_unique or ids[x].empty] for group in groups]
    best = next(filter(None, groups), every[:1])
    name, doubt = best[0], None
    if len(best) > 1:
        doubt = f"it could be {' or '.join(best)}"
    elif len(cells) >= ENOUGH_ROWS and normalised_name(name) not in names_in_sql(
        first.source.filter
    ):
        is_vague = re.search("device|client|account|profile|session", normalised_name(name))
        if len(ids[name]) * 2 < len(cells):
            doubt = f"{name} is empty in {1 - len(ids[name]) / len(cells):.0%} of the first rows"
        elif is_vague and ids[name].nunique() <= min(FEW_VALUES, len(cells) / FEW_VALUES):
            doubt = f"{name} has only {ids[name].nunique()} different values"
    if not doubt:
        return (name,)
    fullest = sorted((x for x in every if len(ids[x])), key=lambda x: -len(ids[x]))
    titles = (
        table.columns_named_like("title", ["name"]) if role == "item" and len(fullest) < 2 else []
    )
    answers = best if len(best) > 1 else [*fullest, *titles] or best
    return Question(f"columns.{role}", f"The {role}'s column is unclear: {doubt}.", answers)


def _lacking(role: str, first: FirstRows, taken: Collection[str]) -> Question:
    """Asks for an id column that no name suggests. Raises where no column can be the answer."""
    table, path = first.table, first.table.file.path
    for other in islice(first.tables(), 1, MAX_FILES):
        if other.columns_named_like(role, taken if other.header == table.header else ()):
            raise InputError(
                f"{path} has no {role} column, but {other.file.path} has. Each row of a log needs "
                "the user and the item. Give only the files that have both, or join the two, such "
                "as orders and their lines, into one file or a database view."
            )
    for name, cells in table.first_cells(table.header):
        texts = as_text(cells).drop_null()[:100].to_pylist()
        fields = {key for text in texts if text[0] == "{" for key in fields_of(text) or ()}
        if found := columns_named_like(sorted(fields), role):
            raise InputError(
                f"The {role}s of {path} are in the field {found[0]} of the JSON in column {name}, "
                "which is read as text. Export that field as a column, or the log as JSON Lines."
            )
    doubt = f"No column of {path} is named like the {role}'s: {describe_header(table.header)}."
    if orders := table.columns_named_like("basket", taken)[:1]:
        doubt += f" If the {role}s are in another file, first join the two by {orders[0]}."
    if orders and role == "user":
        doubt += " If there are none, each order can be a user, for the items' and visitors' lists."
    return Question(f"columns.{role}", doubt, ["NAME", *(orders if role == "user" else ())])


def item_separator(items: pd.Series, name: str) -> Question | None:
    """Asks whether cells such as `N1 N7 N9` hold several items, if their pieces recur."""
    cells = pd.Series(items.dropna().unique(), dtype=object)
    for mark in "|;, ":
        lists = cells[cells.str.contains(mark, regex=False)].str.split(mark, regex=False)
        pieces = lists.explode().astype(str).str.replace(r"^\W*(\d+ ?× ?)?|\W+$", "", regex=True)
        # The words of titles recur too, and each piece of an id such as `mug|red` keeps its place.
        are_ids = pieces.str.contains(r"\d" if mark == " " else r"\w").all()
        moving = {*pieces.groupby(level=0).first()} & {*pieces.groupby(level=0).last()}
        if are_ids and len(moving) > 2 and pieces.nunique() * 2 <= len(pieces):
            doubt = f"Column {name} seems to hold several items in a cell."
            return Question("item_separator", doubt, [mark, NONE])
    return None


def type_column(
    names: list[str], cells: pd.DataFrame, items: pd.Series, needs_known_type: bool
) -> Choice:
    """The first column that holds known event types, or else one that may hold unknown ones."""
    is_plain = {
        x: columns_named_like([x], "type") and normalised_name(x) not in ("type", "name")
        for x in names
    }
    for name in names:
        counts = cells[name].value_counts()
        known = sum(
            rows for kind, rows in counts[:MANY_TYPES].items() if event_type_meaning(str(kind))
        )
        # A type that never varies for an item, such as `book` or `watch`, may be the product's.
        is_mostly_known = known * 2 > counts.sum() and _varies(cells[name], items)
        if known and (is_plain[name] or is_mostly_known or known == counts.sum()):
            return (name,)
    for name in () if needs_known_type else names:
        is_likely = is_plain[name] or (
            normalised_name(name) == "type" and _varies(cells[name], items)
        )
        if is_likely and cells[name].nunique() <= MANY_TYPES:
            return (name,)
    return ()


def value_column(groups: list[list[str]], cells: pd.DataFrame) -> Choice:
    """The first column of numbers. Gaps do not count against it, since it may mark returns."""
    for group in groups:
        texts = {name: pa.array(_without_missing(cells[name]), pa.string()) for name in group}
        found = [
            name
            for name, text in texts.items()
            if as_numbers(text, ".").null_count * 2 < len(text)
            or (is_quantity(name) and not len(text))
        ]
        if len(found) == 1:
            return (found[0],)
        if found or any(map(is_quantity, group)):
            doubt = f"it could be {' or '.join(found)}" if found else f"{group[0]} has no numbers"
            return Question("columns.value", f"The value is unclear: {doubt}.", [*found, NONE])
    return ()


def status_columns(
    names: list[str], cells: pd.DataFrame, ids: pd.DataFrame, source: SourceSettings
) -> Choice:
    """The columns that say which orders were cancelled, refunded or never paid."""
    found = []
    for name in names:
        text = pa.array(_without_missing(cells[name]), pa.string())
        if statuses.is_flag(name):
            found += [] if matches(text, statuses.FLAG_CELLS).false_count else [name]
            continue
        is_known = statuses.says(text)
        is_plain = columns_named_like([name], "status") and normalised_name(name) not in (
            "status",
            "state",
        )
        # A `state` may be an address's, and a `status` a request's code or a customer's own.
        are_words = matches(text, r"\pL").true_count and len(text.unique()) <= FEW_VALUES
        is_likely = (
            "statu" in normalised_name(name) and are_words and _varies(cells[name], ids["user"])
        )
        if is_known.true_count * 2 > len(text) or is_plain or is_likely:
            found.append(name)
    texts = {name: pa.array(cells[name], pa.string()) for name in found}
    undone, _ = statuses.undone_and_failed(texts, len(cells))
    # In a library, nearly everything is returned.
    if len(cells) >= ENOUGH_ROWS and undone.true_count * 2 > len(cells):
        doubt = f"By {' or '.join(found)}, most rows would be cancelled or returned orders."
        return Question("columns.status", doubt, [tuple(found), NONE])
    unknown = statuses.unknown_statuses(texts, len(cells), source).drop_null().unique().to_pylist()
    return statuses.question_about(unknown, found) if unknown else tuple(found)


def basket_column(names: list[str], cells: pd.DataFrame, ids: pd.DataFrame) -> Choice:
    """The first column that holds a user's items together, and does not just number the rows."""
    for name in names:
        lines = ids.assign(basket=_without_missing(cells[name])).dropna(subset=["basket", "item"])
        if lines.drop_duplicates().duplicated(["user", "basket"]).any():
            return (name,)
    return ()


def title_column(names: list[str], cells: pd.DataFrame, ids: pd.DataFrame) -> Choice:
    """The first column that keeps to one text for each item, as customers' names do not."""
    for name in names:
        usual = usual_titles(ids["item"], cells[name])
        # An item's first row always has its usual title, so only the others are evidence.
        others = (ids["item"].notna() & cells[name].notna()).sum() - len(usual)
        is_steady = usual["rows"].sum() - len(usual) > 0.8 * others
        if is_steady and usual["title"].nunique() * 2 > ids["item"].nunique():
            return (name,)
    return ()


def usual_titles(items: pd.Series, titles: pd.Series) -> pd.DataFrame:
    """Each item's commonest `title` and the number of `rows` that have it, indexed by the item."""
    pairs = pd.DataFrame({"item": items, "title": titles}).groupby(["item", "title"], observed=True)
    counts = pairs.size().sort_values(ascending=False, kind="stable").rename("rows")
    return counts.reset_index().drop_duplicates("item").set_index("item")


def _without_missing(cells: pd.Series) -> pd.Series:
    """The cells that are neither empty nor a placeholder."""
    text = pa.array(cells, pa.string(), from_pandas=True)
    return cells[without_placeholders(text).is_valid().to_numpy(zero_copy_only=False)]


def _varies(cells: pd.Series, within: pd.Series) -> bool:
    return bool((cells.groupby(within).nunique() > 1).any())
