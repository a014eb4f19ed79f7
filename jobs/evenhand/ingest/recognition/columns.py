"""Chooses the log's column for each role, by its name and its first cells.

Each function that chooses takes the `names` that could have the role, and their first `cells`.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice, takewhile

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InputError
from evenhand.ingest.readers import times
from evenhand.ingest.readers.column_names import (
    MEDIA_NOUNS,
    columns_named_like,
    describe_header,
    is_quantity,
    names_in_sql,
    normalised_name,
)
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.json_files import normalised_field, parse_object
from evenhand.ingest.readers.tabular_file import TabularFile, open_log_file
from evenhand.ingest.readers.times import joined_time, stem_and_unit
from evenhand.ingest.readers.values import (
    as_numbers,
    as_prices,
    as_text,
    matches,
    without_placeholders,
)
from evenhand.ingest.recognition import meanings
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import NONE, SourceSettings

# A log is recognised from so many rows of its oldest files, so later nights change nothing.
MAX_ROWS, MAX_FILES = 10_000, 30
# Fewer rows than this say nothing about a share.
ENOUGH_ROWS = 50
# A column with no more values than this holds tills, shops or statuses, and no users.
FEW_VALUES = 20
# A column with more values than this, none of them known, holds no event types.
MANY_TYPES = 100
# Besides the usual names for a role, these may have it if their cells show that.
_VAGUE_NAMES = {
    "type": (
        r"(event|user|transaction|txn|order|line|record|entry|document|invoice|sale)?"
        r"(type|kind|action|activity|event|behaviou?r|verb)(type|name)?"
    ),
    "status": (
        r"(order|item|line|lineitem|transaction|purchase|sale|booking|invoice|post|return|bestell)?"
        rf"(status|state|statut|stato|estado)(name|label)?|{meanings.FLAG_NAMES}"
    ),
    # Beside `product_id`, `product` is a title.
    "title": "|".join(("item", "product", *MEDIA_NOUNS)),
}
# Lengths of time, and dates that describe a user or an item rather than an event.
_NOT_AN_EVENT_TIME = (
    r"duration|length|elapsed|spent|(run|play|watch|dwell|read|load|response)time"
    r"|birth|^dob$|signup|regist|joined|release|publi[cs]|expir|cancel|refund"
)
# Ids and amounts can be as large as epoch numbers, so a column of numbers needs such a name.
_NAME_OF_A_TIME = r"time|date|stamp|epoch|unix|when|creat|(ts|dt|dat|edat|edon)$"
_NAME_OF_A_CLOCK = r"time|clock|hour|zeit|heure|hora"
_TIME_OF_DAY = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?\s?(z|utc|[+-][\d:]+)?$"
# The day numbers that a spreadsheet gives to the years from 1982 to 2064.
_SPREADSHEET_DAYS = (30_000, 60_000)

# The columns chosen for a role, which is `()` if none fits, or else a question for the user.
Choice = tuple[str, ...] | Question


class FirstRows:
    """Reads the start of a log. The first of `files` has rows, and has that `header`."""

    def __init__(self, source: SourceSettings, files: Sequence[File], header: list[str]) -> None:
        self.source, self.files, self.header = source, files, header
        self._open = lru_cache(MAX_FILES)(partial(open_log_file, source=source, header=header))
        self.table: TabularFile = self._open(files[0])

    @staticmethod
    def of(source: SourceSettings, files: Sequence[File]) -> "FirstRows":
        """Starts at the first file that has rows, and the ids and time that `source` names.

        The files before it are reported by ingest, unless the run may do without them.
        """
        first_error = None
        for position, file in enumerate(files):
            try:
                table = open_log_file(file, source)
                if next(table.read(table.header[:1], sample=True), None):
                    for role, name in source.columns.pairs():
                        if role in ("user", "item", "time") and not table.find(name):
                            raise table.missing_column(name, f"source.columns.{role}")
                    return FirstRows(source, files[position:], table.header)
            except InputError as error:
                first_error = first_error or error
        raise first_error or InputError(f"{source.address} has no rows.")

    def tables(self) -> Iterator[TabularFile]:
        """Yields each file that can be opened."""
        for file in self.files:
            with contextlib.suppress(InputError):
                yield self._open(file)

    def blocks(
        self, names: Sequence[str], max_files: int | None = MAX_FILES
    ) -> Iterator[dict[str, pa.Array]]:
        """Yields these columns of the first rows, or of the whole log if `max_files` is None.

        A later file that lacks one of them is skipped.
        """
        is_sample, count = max_files is not None, 0
        for table in islice(self.tables(), max_files):
            try:
                spellings = {name: table.column(name, "source.columns") for name in names}
                for rows in table.read(list(spellings.values()), sample=is_sample):
                    end = MAX_ROWS - count if is_sample else None
                    yield {name: rows.columns[spellings[name]][:end] for name in names}
                    count += len(rows)
                    if is_sample and count >= MAX_ROWS:
                        return
            except InputError:
                if not count:
                    raise

    def text(self, names: Sequence[str], max_files: int = MAX_FILES) -> pd.DataFrame:
        """Returns these columns of the first rows, as text."""
        blocks = self.blocks(names, max_files) if names else [{}]
        texts = (pa.table({name: as_text(block[name]) for name in block}) for block in blocks)
        return pa.concat_tables(texts).to_pandas()


def possible_columns(table: TabularFile, role: str, taken: Collection[str]) -> list[list[str]]:
    """Returns the columns whose names fit the role, in groups from the likeliest to the least."""
    groups, used = [], list(taken)
    while group := table.columns_named_like(role, used):
        used += group
        if table.reader.is_schemaless:
            group = list({normalised_field(name): name for name in group}.values())
        groups.append(group)
    free = [name for name in table.header if name not in taken]
    if pattern := _VAGUE_NAMES.get(role):
        groups.append([name for name in free if re.fullmatch(pattern, normalised_name(name))])
    # Shopify's `Name` is the order's, such as #1001.
    if role == "basket" and "lineitemname" in map(normalised_name, table.header):
        groups.insert(0, [name for name in free if normalised_name(name) == "name"])
    return groups


# The user and the item


def possible_id_columns(table: TabularFile) -> list[str]:
    groups = [*possible_columns(table, "user", ()), *possible_columns(table, "item", ())]
    return [name for group in groups for name in group]


def id_column(role: str, first: FirstRows, cells: pd.DataFrame, taken: Collection[str]) -> Choice:
    """Chooses the user's or the item's column. `cells` has all the `possible_id_columns`.

    It asks if several fit equally, if the best is more than half empty, or if a name such as
    `Device ID` has so few values that they may be tills.
    """
    table = first.table
    if not (groups := possible_columns(table, role, taken)):
        return _question_about_missing_id(role, first, taken)
    names = [name for group in groups for name in group]
    # Rows about no item, such as page views, say nothing about the columns of the others.
    item_columns = [name for name in cells if columns_named_like([name], "item")]
    has_item = cells[item_columns].notna().any(axis=1)
    # `name` is left out, since it holds a title more often than a type.
    if has_item.any() and table.columns_named_like("type", taken=["name"]):
        cells = cells[has_item]
    ids = {name: _filled(cells[name]) for name in names}
    if role == "item" and table.columns_named_like("basket") and len(cells) >= ENOUGH_ROWS:
        # In an export of orders, an `item_id` that never comes twice numbers the lines.
        line_numbers = {name for name in names if len(ids[name]) and ids[name].is_unique}
        groups = [[name for name in group if name not in line_numbers] for group in groups]
    best = next(filter(None, groups), names[:1])

    name, problem = best[0], None
    is_in_filter = normalised_name(name) in names_in_sql(first.source.filter)
    if len(best) > 1:
        problem = f"it could be {' or '.join(best)}"
    elif len(cells) >= ENOUGH_ROWS and not is_in_filter:
        is_vague = re.search("device|client|account|profile|session", normalised_name(name))
        if len(ids[name]) * 2 < len(cells):
            problem = f"{name} is empty in {1 - len(ids[name]) / len(cells):.0%} of the first rows"
        elif is_vague and ids[name].nunique() <= min(FEW_VALUES, len(cells) / FEW_VALUES):
            problem = f"{name} has only {ids[name].nunique()} different values"
    if not problem:
        return (name,)
    fullest = sorted((name for name in names if len(ids[name])), key=lambda name: -len(ids[name]))
    if role == "item" and len(fullest) < 2:
        # A shop without SKUs can go by its products' names.
        fullest += table.columns_named_like("title", taken=["name"])
    answers = best if len(best) > 1 else fullest or best
    return Question(f"columns.{role}", f"The {role}'s column is unclear: {problem}.", answers)


def _question_about_missing_id(role: str, first: FirstRows, taken: Collection[str]) -> Question:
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
        fields = {key for text in texts if text[0] == "{" for key in parse_object(text) or ()}
        if id_fields := columns_named_like(sorted(fields), role):
            raise InputError(
                f"The {role}s of {path} are in the field {id_fields[0]} of the JSON in column "
                f"{name}, which is read as text. Export that field as a column, or the log as JSON "
                "Lines."
            )
    text = f"No column of {path} is named like the {role}'s: {describe_header(table.header)}."
    if orders := table.columns_named_like("basket", taken)[:1]:
        text += f" If the {role}s are in another file, first join the two by {orders[0]}."
    if orders and role == "user":
        text += " If there are none, each order can be a user, for the items' and visitors' lists."
    return Question(f"columns.{role}", text, ["NAME", *(orders if role == "user" else ())])


def item_separator(items: pd.Series, name: str) -> Question | None:
    """Asks whether cells such as `N1 N7 N9` hold several items, if their pieces recur."""
    distinct = items.dropna().unique()
    for mark in "|;, ":
        lists = [cell.split(mark) for cell in distinct if mark in cell]
        if len(lists) < 3:
            continue
        pieces = pd.Series(lists).explode().str.replace(r"^\W*(\d+ ?× ?)?|\W+$", "", regex=True)
        # The words of titles recur too, and each piece of an id such as `mug|red` keeps its place.
        are_ids = pieces.str.contains(r"\d" if mark == " " else r"\w").all()
        at_both_ends = {*pieces.groupby(level=0).first()} & {*pieces.groupby(level=0).last()}
        if are_ids and len(at_both_ends) > 2 and pieces.nunique() * 2 <= len(pieces):
            text = f"Column {name} seems to hold several items in a cell."
            return Question("item_separator", text, [mark, NONE])
    return None


# The time


def time_columns(first: FirstRows, taken: Collection[str]) -> Choice:
    """Chooses the time's column or its parts: by name and cells, else by cells, else by name."""
    table = first.table
    free = [
        name
        for name in table.header
        if name not in taken and not re.search(_NOT_AN_EVENT_TIME, normalised_name(name))
    ]
    not_dates = [*(name for name in table.header if name not in free), *_clocks(table, free)]
    by_name, date_parts = table.columns_named_like("time", not_dates), _date_parts(table, free)
    if date_parts and set(by_name) <= set(date_parts):
        return _with_time_of_day(table, date_parts, free)
    if not by_name:
        # With no other, a `watch_time` may yet be when something was watched.
        others = table.columns_named_like("time", taken)
        by_name = [name for name in others if normalised_name(name).endswith("time")]

    dates = [name for name, cells in table.first_cells(by_name) if _holds_times(cells)]
    if not dates and first.source.time_format:
        dates = by_name
    dates = dates or [
        name
        for name, cells in table.first_cells(free)
        # A name that is itself a time is the first row of a file without a header.
        if _holds_times(cells) and not _holds_times(pa.array([name]))
        if re.search(_NAME_OF_A_TIME, normalised_name(name))
        or not times.is_number(as_text(cells)).true_count
    ]
    dates = dates or [name for name, cells in table.first_cells(by_name) if not _are_small(cells)]
    choices = [_with_time_of_day(table, (name,), free) for name in dates]
    if len(choices) == 1:
        return choices[0]
    if choices:
        text = f"The time could be {' or '.join(' + '.join(names) for names in choices)}."
        return Question("columns.time", text, choices)
    evidence = f"{by_name[0]} has small numbers" if by_name else describe_header(table.header)
    text = (
        f"No column of {table.file.path} seems to hold times: {evidence}. Name it in "
        "source.columns.time, or for a log without times, set source.time_format to none."
    )
    return Question("time_format", text, [NONE])


def time_format(first: FirstRows, names: Sequence[str]) -> str | Question | None:
    """Returns how the times in these columns are written, or None if each is readable by itself.

    The first date in the whole log that fits only one way round decides the order of day and month.
    """

    def blocks(max_files: int | None = MAX_FILES) -> Iterator[pa.Array]:
        for cells in first.blocks(names, max_files):
            text = as_text(joined_time(cells)).drop_null()
            yield text.filter(pc.invert(matches(text, times.ZERO_TIME)))

    if (cells := next(filter(len, blocks()), None)) is None:
        return None
    # The column may be the wrong one, and hold anything, so only the shape of a cell is shown.
    shape = re.sub(r"\d", "9", re.sub(r"[^\d /.:,+-]", "x", cells[0].as_py()[:40]))
    evidence = f"Column {' + '.join(names)} has times of the form {shape}"
    if len(dates := cells.filter(times.is_numbered_date(cells))) * 2 > len(cells):
        evidence = f"Column {' + '.join(names)} has times such as {dates[0]}"
        orders = next(filter(None, map(times.day_orders, blocks(max_files=None))), set())
        if len(orders) != 1:
            text = f"{evidence}, where day and month could be either way round."
            return Question("time_format", text, ["day_first", "month_first"])
        if orders == {"day_first"} and matches(cells, r"^\d\d-\d\d-\d\d(\D|$)").true_count:
            fields = iter("ymdHMSf")
            year_first = re.sub(r"9+", lambda _: f"%{next(fields, 'f')}", shape).replace("x", "T")
            text = f"{evidence}, where the year could be first or last."
            return Question("time_format", text, ["day_first", year_first])
        return orders.pop()
    if any(len(times.read_times(block, None, "UTC").drop_null()) for block in blocks()):
        return None
    if _are_small(cells):
        raise InputError(
            f"Column {names[0]} has small numbers, which are no times: set source.columns.time to "
            "another column. If the log has no times, set source.time_format to none."
        )
    if times.is_number(pc.replace_substring(cells, ",", ".")).true_count:
        text = f"{evidence}, which could be a spreadsheet's day numbers."
        return Question("time_format", text, ["spreadsheet", NONE])
    example = "such as '%d/%m/%Y %H:%M' for 31/01/2024 10:00"
    text = f"{evidence}, which need a strptime pattern, {example}."
    return Question("time_format", text, ["PATTERN"])


def usual_time_format(table: TabularFile, names: Sequence[str]) -> str | None:
    """Returns `iso` or the unit of epoch numbers, if the first times are of that kind."""
    cells = _first_times(table, [table.column(name, "source.columns.time") for name in names])
    text = as_text(cells).drop_null()
    if pa.types.is_temporal(cells.type) or not len(text):
        return None
    if matches(text, r"^\d{4}-\d\d-\d\d").true_count * 2 > len(text):
        return "iso"
    if times.is_number(text).false_count:
        return None
    units = {
        unit
        for number in map(float, text.to_pylist())
        for unit, per_second in times.PER_SECOND.items()
        if times.EARLIEST_EPOCH <= number / per_second < times.LATEST_EPOCH
    }
    return units.pop() if len(units) == 1 else None


def _date_parts(table: TabularFile, free: list[str]) -> tuple[str, ...]:
    """Returns the columns of a year, a month and a day, if there are such."""
    parts = {stem_and_unit(name): name for name in free}
    for stem, _ in parts:
        date = tuple(filter(None, (parts.get((stem, unit)) for unit in ("year", "month", "day"))))
        if len(date) == 3 and _holds_times(_first_times(table, date)):
            return date
    return ()


def _with_time_of_day(
    table: TabularFile, date: tuple[str, ...], free: list[str]
) -> tuple[str, ...]:
    """Returns the columns of `date`, and then those of its time of day if it has none itself."""
    cells = _first_times(table, date)
    text = as_text(cells)
    has_time_of_day = pc.or_(matches(text, r"\d:\d*[1-9]|[1-9]\d?:\d"), times.is_number(text))
    if has_time_of_day.true_count or not _holds_times(cells):
        return date
    others = [name for name in free if name not in date]
    parts, clocks = {stem_and_unit(name): name for name in others}, _clocks(table, others)
    # `order_time` belongs to `order_date`, and a plain `time` to any date.
    for stem in (stem_and_unit(date[0])[0], ""):
        if (clock := parts.get((stem, "time"), "")) in clocks:
            return (*date, clock)
        units = (parts.get((stem, unit), "") for unit in ("hour", "minute", "second"))
        clock_parts = tuple(takewhile(bool, units))
        if clock_parts and _holds_times(_first_times(table, date + clock_parts)):
            return date + clock_parts
    return (*date, *clocks) if len(clocks) == 1 else date


def _clocks(table: TabularFile, free: list[str]) -> list[str]:
    """Returns the columns that hold a time of day and no date."""
    names = [name for name in free if re.search(_NAME_OF_A_CLOCK, normalised_name(name))]
    texts = ((name, as_text(cells).drop_null()) for name, cells in table.first_cells(names))
    return [name for name, text in texts if matches(text, _TIME_OF_DAY).true_count * 2 > len(text)]


def _first_times(table: TabularFile, names: Sequence[str]) -> pa.Array:
    return joined_time(dict(table.first_cells(names)))


def _holds_times(cells: pa.Array) -> bool:
    """Whether most of the cells that hold anything could be the times of events."""
    text = as_text(cells)
    is_filled = pc.and_not(text.is_valid(), matches(text, times.ZERO_TIME))
    instants = times.null_if_implausible(times.read_times(cells, "day_first", "UTC"), None)
    is_time = pc.or_(instants.is_valid(), times.is_numbered_date(text))
    return bool(is_time.true_count * 2 > is_filled.true_count)


def _are_small(cells: pa.Array) -> bool:
    """Whether these are numbers such as durations, which not even a spreadsheet calls days."""
    numbers = as_numbers(cells, ",").drop_null().to_numpy()
    lowest, highest = _SPREADSHEET_DAYS
    are_numbers = len(numbers) * 2 > len(as_text(cells).drop_null())
    return are_numbers and not ((numbers >= lowest) & (numbers <= highest)).all()


# The optional roles. `ids` has the same rows as `cells`, with the columns `user` and `item`.


def type_column(
    names: list[str], cells: pd.DataFrame, items: pd.Series, only_known: bool
) -> Choice:
    """Chooses the first column with known event types, or else one that may hold unknown ones."""
    has_clear_name = {
        name: columns_named_like([name], "type") and normalised_name(name) not in ("type", "name")
        for name in names
    }
    for name in names:
        counts = cells[name].value_counts()
        commonest = counts[:MANY_TYPES].items()
        known = sum(rows for type_, rows in commonest if meanings.event_type_meaning(str(type_)))
        # A type that never varies for an item, such as `book` or `watch`, may be the product's.
        is_mostly_known = known * 2 > counts.sum() and _varies_within(cells[name], items)
        if known and (has_clear_name[name] or is_mostly_known or known == counts.sum()):
            return (name,)
    for name in () if only_known else names:
        is_varying_type = normalised_name(name) == "type" and _varies_within(cells[name], items)
        if (has_clear_name[name] or is_varying_type) and cells[name].nunique() <= MANY_TYPES:
            return (name,)
    return ()


def value_column(groups: list[list[str]], cells: pd.DataFrame) -> Choice:
    """Chooses the first column of numbers. Gaps do not count against it, as it may mark returns."""
    for group in groups:
        texts = {name: pa.array(_filled(cells[name]), pa.string()) for name in group}
        numeric = [
            name
            for name, text in texts.items()
            if as_numbers(text, ".").null_count * 2 < len(text)
            or (is_quantity(name) and not len(text))
        ]
        if len(numeric) == 1:
            return (numeric[0],)
        if numeric or any(map(is_quantity, group)):
            why = f"it could be {' or '.join(numeric)}" if numeric else f"{group[0]} has no numbers"
            return Question("columns.value", f"The value is unclear: {why}.", [*numeric, NONE])
    return ()


def prices_of_item(names: list[str], item: str, source: SourceSettings) -> list[str]:
    """Returns those of the columns that can be the price of what the column `item` holds.

    The price beside a list of items is the order's, and that in another field may be the postage's.
    """
    if source.item_separator not in (None, NONE) or normalised_name(item).endswith("s"):
        return []
    return [name for name in names if name.rpartition(".")[0] == item.rpartition(".")[0]]


def price_column(names: list[str], cells: pd.DataFrame) -> tuple[str, ...]:
    """Chooses the first column in which most of the cells that are filled hold a price."""
    for name in names:
        text = pa.array(_filled(cells[name]), pa.string())
        if as_prices(text, ".").null_count * 2 < len(text):
            return (name,)
    return ()


def status_columns(
    names: list[str], cells: pd.DataFrame, ids: pd.DataFrame, source: SourceSettings
) -> Choice:
    """Chooses all the columns that say which orders were cancelled, refunded or never paid."""
    chosen = tuple(name for name in names if _holds_statuses(name, cells[name], ids["user"]))
    statuses = {name: pa.array(cells[name], pa.string()) for name in chosen}
    undone, _ = meanings.undone_and_failed(statuses, len(cells))
    # In a library, nearly everything is returned.
    if len(cells) >= ENOUGH_ROWS and undone.true_count * 2 > len(cells):
        text = f"By {' or '.join(chosen)}, most rows would be cancelled or returned orders."
        return Question("columns.status", text, [chosen, NONE])
    if unknown := meanings.unknown_statuses(statuses, len(cells), source).drop_null().unique():
        return meanings.question_about_statuses(unknown.to_pylist(), chosen)
    return chosen


def _holds_statuses(name: str, cells: pd.Series, users: pd.Series) -> bool:
    text = pa.array(_filled(cells), pa.string())
    if meanings.is_flag(name):
        return not matches(text, meanings.FLAG_CELLS).false_count
    if columns_named_like([name], "status") and normalised_name(name) not in ("status", "state"):
        return True
    if meanings.has_status_meaning(text).true_count * 2 > len(text):
        return True
    # A `state` may be an address's, and a `status` a request's code or a customer's own.
    are_words = bool(matches(text, r"\pL").true_count) and len(text.unique()) <= FEW_VALUES
    return "statu" in normalised_name(name) and are_words and _varies_within(cells, users)


def basket_column(names: list[str], cells: pd.DataFrame, ids: pd.DataFrame) -> Choice:
    """Chooses the first column that holds a user's items together, and is no row number."""
    for name in names:
        lines = ids.assign(basket=_filled(cells[name])).dropna(subset=["basket", "item"])
        if lines.drop_duplicates().duplicated(["user", "basket"]).any():
            return (name,)
    return ()


def title_column(names: list[str], cells: pd.DataFrame, ids: pd.DataFrame) -> Choice:
    """Chooses the first column that keeps to one text for each item, as customers' names do not."""
    for name in names:
        usual = usual_titles(ids["item"], cells[name])
        # An item's first row always has its usual title, so only its later rows are evidence.
        later_rows = (ids["item"].notna() & cells[name].notna()).sum() - len(usual)
        is_steady = usual["rows"].sum() - len(usual) > 0.8 * later_rows
        if is_steady and usual["title"].nunique() * 2 > ids["item"].nunique():
            return (name,)
    return ()


def usual_titles(items: pd.Series, titles: pd.Series) -> pd.DataFrame:
    """Returns each item's commonest `title` and the number of `rows` with it, indexed by item."""
    pairs = pd.DataFrame({"item": items, "title": titles}).groupby(["item", "title"], observed=True)
    counts = pairs.size().sort_values(ascending=False, kind="stable").rename("rows")
    return counts.reset_index().drop_duplicates("item").set_index("item")


def _filled(cells: pd.Series) -> pd.Series:
    """Returns the cells that are neither empty nor a placeholder such as `NULL`."""
    text = pa.array(cells, pa.string(), from_pandas=True)
    return cells[without_placeholders(text).is_valid().to_numpy(zero_copy_only=False)]


def _varies_within(cells: pd.Series, ids: pd.Series) -> bool:
    """Whether the rows of some id differ in these cells."""
    return bool((cells.groupby(ids).nunique() > 1).any())
