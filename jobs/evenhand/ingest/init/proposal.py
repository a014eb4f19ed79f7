"""Proposes a pipeline for a log: what a run would recognise, and what a larger sample adds."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from evenhand import limits
from evenhand.errors import InputError
from evenhand.home import evenhand_home
from evenhand.ingest.init import sample
from evenhand.ingest.items import ItemsFile, read_items_file
from evenhand.ingest.readers.column_names import MEDIA_NOUNS, is_quantity, normalised_name
from evenhand.ingest.readers.files import File, list_files, plain_name
from evenhand.ingest.readers.tabular_file import open_log_file
from evenhand.ingest.readers.values import look_like_floats
from evenhand.ingest.recognition import meanings
from evenhand.ingest.recognition.columns import MAX_ROWS, usual_time_format, usual_titles
from evenhand.ingest.recognition.log import Recognition, recognise_log
from evenhand.ingest.recognition.meanings import Condition, sql_name
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import (
    NONE,
    EventRoles,
    ItemsSettings,
    Origin,
    SourceSettings,
    ValidationSettings,
)
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.ingest.sources.row_sources import Snapshot

# So much of an items file is read. With the sample, that keeps `init` within 1.5 GB of memory.
ITEMS_BYTES = 200 << 20
ITEMS_FILE_NAMES = (
    r"(items|products?|articles|books|venues|places|movies|movie_titles|catalog(ue)?)\.\w+|u\.item"
    r"|(products_export|wc-product-export).*\.csv"
)
# A short title that ends like this. A "carriage clock" is a product, and "carriage" is none.
NON_PRODUCT = (
    r"(?i)([\w&]+[ _/-]+){0,2}(postage|shipping|delivery|carriage|freight|(sur)?charges?"
    r"|handling|fees?|commission|discount|coupons?|deposits?|adjustment|bad debt|tax|vat)"
    r"|manual|samples?|tip|coupon\b.*|gift ?wrap(ping)?|shipping (protection|insurance)"
)
MOST_NON_PRODUCTS = 100
# Above the first share of repeats, users would find a shelf of their own items useful. Above the
# second, the main lists should be allowed to hold them.
SOME_REPEATS, MANY_REPEATS = 0.1, 0.5
# The time of a shelf for items grows with the square of their number.
MOST_ITEMS_FOR_SHELVES = 100_000


@dataclass
class Proposal:
    """All that `init` has decided about a log, and what it could not decide."""

    format: str
    source: SourceSettings
    questions: list[Question]
    # The parts of `source.filter` and `source.dislikes`, with their evidence.
    filters: list[Condition] = field(default_factory=list)
    dislikes: Condition | None = None
    items: ItemsFile | None = None
    # The ids of items that look like postage or fees, with their titles.
    non_products: dict[str, str] = field(default_factory=dict)
    # The number of test users of a split by time who also have training events.
    warm_users: int | None = None
    # For `split.days`, if some such window has enough of them.
    held_out_days: int | None = None
    repeat_share: float = 0.0
    shelves: dict[str, Any] = field(default_factory=dict)
    # Sentences for the user about what the sample showed.
    remarks: list[str] = field(default_factory=list)

    @property
    def columns(self) -> dict[str, str]:
        return dict(self.source.columns.pairs())

    @property
    def has_ratings(self) -> bool:
        return normalised_name(self.columns.get("value", "")).endswith(("rating", "stars"))

    @property
    def is_shop(self) -> bool:
        goals = self.source.events.goal if self.source.events else ()
        return not self.has_ratings and bool(
            "basket" in self.columns
            or is_quantity(self.columns.get("value"))
            or "purchase" in map(meanings.event_type_meaning, goals)
            or re.search("sku|product|stock", normalised_name(self.columns.get("item", "")))
        )

    @property
    def allows_repeats(self) -> bool:
        return self.repeat_share > MANY_REPEATS

    @property
    def split_method(self) -> str:
        has_few = self.warm_users is not None and self.warm_users < sample.ENOUGH_WARM_USERS
        return "time" if self.source.has_times and not has_few else "last_per_user"

    def update_source(self, **settings: Any) -> None:
        self.source = self.source.model_copy(update=settings)


def propose(
    source: SourceSettings,
    named_items: ItemsSettings | None,
    open_table: Callable[[Origin], "Snapshot"],
) -> Proposal:
    """Proposes a pipeline's settings.

    Args:
        source: Where the log is, and whatever the user has said about it.
        named_items: The items file that the user has named. Without one, it is looked for.
        open_table: Opens the log or the items if they are a table. Files need no Spark.

    Raises:
        Question: If a column of the items file is ambiguous. Questions about the log are returned.
        InputError: If the log or the named items cannot be read.
    """
    items = named_items or items_file_near(source)
    table = open_table(source) if source.is_table else None
    source, files = (source, [table.first_rows(MAX_ROWS)]) if table else _log_files(source, items)
    log = recognise_log(source, files, for_init=True, times_optional=True)
    format_ = (source.format or "table") if table else log.first.table.format
    proposal, schema = Proposal(format_, log.source, log.questions), _schema_for_sample(log)
    if schema.time_columns and not log.source.time_format:
        proposal.update_source(time_format=usual_time_format(log.first.table, schema.time_columns))

    rows = sample.take_sample(schema, [sample.fetch_some_users(table, schema)] if table else files)
    events = _propose_conditions(proposal, rows)
    goals = _propose_event_roles(proposal, events[~events["dislike"]])
    if items:
        fetched = open_table(items).first_rows(limits.MAX_ITEMS + 1) if items.is_table else None
        _propose_items(proposal, items, fetched, goals, is_named=bool(named_items))
    _propose_block(proposal, events)

    has_baskets = sample.has_baskets(goals)
    goals = goals.dropna(subset=["user", "item"])
    if schema.source.has_times and len(goals):
        goals = sample.without_stray_dates(goals)
        proposal.warm_users = sample.count_warm_users(goals)
        proposal.repeat_share = sample.repeat_share(goals)
        proposal.held_out_days = sample.held_out_days(goals, proposal.allows_repeats)
        # Nobody takes films together by rating them at one sitting.
        if not ("basket" in proposal.columns or proposal.has_ratings):
            has_baskets = sample.has_sessions(goals)
    _propose_shelves(proposal, events["item"].nunique(), has_baskets)
    return proposal


def items_file_near(source: SourceSettings) -> ItemsSettings | None:
    """Finds a file such as `products.csv` in the log's folder, if there is just one."""
    log = Location.of(source.address)
    if source.is_table or not log.is_local:
        return None
    folder = Path(log.address) if Path(log.address).is_dir() else Path(log.address).parent
    near = [
        file
        for file in folder.glob("*")
        if re.fullmatch(ITEMS_FILE_NAMES, plain_name(file.name))
        # RecBole keeps the items of `shop.inter` in `shop.item`.
        or file.name == f"{Path(source.address).stem}.item"
    ]
    is_clear = len(near) == 1 and str(near[0]) != log.address
    return ItemsSettings(path=str(near[0]), encoding=source.encoding) if is_clear else None


def _log_files(
    source: SourceSettings, items: ItemsSettings | None
) -> tuple[SourceSettings, list[File]]:
    """Lists the log. In a folder of several tables, it is the only one with users and items."""
    leave_out = [evenhand_home(), *([Location.of(items.address)] if items else [])]
    if not (files := list_files(source.address, leave_out).files()):
        raise InputError(f"There is no file at {source.address}.")
    # Files with digits in their names are the days or the parts of one table.
    if len(files) > 1 and not any(re.search(r"\d", file.stored.name) for file in files):
        logs = [
            table.file
            for table in (open_log_file(file, source) for file in files)
            if table.columns_named_like("user") and table.columns_named_like("item")
        ]
        if len(logs) == 1:
            return source.model_copy(update={"path": logs[0].path}), logs
    return source, files


def _schema_for_sample(log: Recognition) -> SourceSchema:
    """While the time or its format is undecided, the sample is read without times."""
    source = log.source
    if not source.columns.time or any(question.key == "time_format" for question in log.questions):
        columns = source.columns.model_copy(update={"time": None})
        source = source.model_copy(update={"columns": columns, "time_format": NONE})
    return SourceSchema(source, "UTC")


def _propose_conditions(proposal: Proposal, all_rows: pd.DataFrame) -> pd.DataFrame:
    """Sets `filter`, `dislikes` and `whole_ids`. Returns the events that they give."""
    columns, rows = proposal.columns, all_rows[~all_rows["malformed"] & ~all_rows["filtered"]]
    filters = [*_filters_for_empty_cells(rows, columns), *meanings.filter_conditions(rows, columns)]
    proposal.filters = [condition for condition in filters if condition.rows.any()]
    proposal.dislikes = meanings.dislike_condition(rows, columns)
    passes = np.ones(len(rows), bool)
    for condition in proposal.filters:
        passes &= ~condition.rows.to_numpy(bool)
    is_dislike = rows["dislike"] | (proposal.dislikes.rows if proposal.dislikes else False)
    events = rows.assign(dislike=is_dislike)[passes & rows["reason"].isna()]

    malformed = all_rows["reason"][all_rows["malformed"]]
    reasons = pd.concat([rows["reason"][passes], malformed]).dropna()
    for reason, count in reasons.astype(object).value_counts().head(3).items():
        proposal.remarks.append(f"{count:,} rows of the sample will be rejected: {reason}.")
    if len(reasons) > ValidationSettings().max_rejected * len(all_rows):
        proposal.remarks.append("That is over validation.max_rejected, so a run would stop.")
    guests = events["user"].isna().sum() if "user" in columns else 0
    for count, description in (
        (guests, "have a basket and no user. `together` reads them too"),
        (rows["dislike"].sum(), "are returns, cancellations or the like, and count as dislikes"),
        (
            all_rows["filtered"].sum(),
            "are of orders that failed or about no item, and are left out",
        ),
    ):
        if count:
            proposal.remarks.append(f"{count:,} rows of the sample {description}.")

    whole_ids = [
        role for role in ("user", "item") if look_like_floats(events[role].dropna().unique())
    ]
    proposal.update_source(
        filter=" and ".join(condition.sql for condition in proposal.filters) or None,
        dislikes=proposal.dislikes.sql if proposal.dislikes else None,
        whole_ids=tuple(whole_ids),
    )
    whole = {role: events[role].str.replace(r"\.0+$", "", regex=True) for role in whole_ids}
    return events.assign(**{role: ids.astype("category") for role, ids in whole.items()})


def _filters_for_empty_cells(rows: pd.DataFrame, columns: dict[str, str]) -> Iterator[Condition]:
    """Yields filters for the rows that a run would otherwise reject for an empty cell."""
    has = {role: f"{sql_name(name)} is not null" for role, name in columns.items()}
    if "user" in columns and "basket" in columns:
        has_neither = rows["user"].isna() & rows["basket"].isna()
        sql = f"({has['user']} or {has['basket']})"
        yield Condition(sql, has_neither, "have neither a user nor a basket")
    elif "user" in columns:
        yield Condition(has["user"], rows["user"].isna(), "have no user")
    reasons = rows["reason"].astype(str).str.casefold()
    for role in (role for role in ("item", "value") if role in columns):
        is_empty = reasons == f"{columns[role]} is empty".casefold()
        yield Condition(has[role], is_empty, f"have no {role}")
    if "time" in columns:
        yield Condition(f"{sql_name(columns['time'])} != 0", rows["lacks_time"], "have no time")


def _propose_event_roles(proposal: Proposal, events: pd.DataFrame) -> pd.DataFrame:
    """Sets `source.events`. Returns the goals among `events`."""
    types = events["type"].astype(object).fillna("")
    lower_case = {type_: type_.strip().lower() for type_ in types.unique()}
    roles = meanings.event_roles(proposal.source, dict.fromkeys(lower_case.values(), 0))
    if isinstance(roles, Question):
        proposal.questions.append(roles)
        roles = EventRoles(**roles.answers[0])
    else:
        proposal.update_source(events=roles)
    goal_types = [type_ for type_, name in lower_case.items() if not roles or name in roles.goal]
    return events[types.isin(goal_types)] if goal_types else events


def _propose_items(
    proposal: Proposal,
    settings: ItemsSettings,
    fetched: File | None,
    goals: pd.DataFrame,
    is_named: bool,
) -> None:
    """Reads the items file. One that was only found near the log may be another log's."""
    # What has long stopped selling may well have left the file.
    recent = goals["item"][goals["time"] >= goals["time"].quantile(0.8)].dropna().astype(object)
    try:
        items = read_items_file(
            settings,
            fetched,
            log_items=recent,
            log_has_titles="title" in proposal.columns,
            max_bytes=ITEMS_BYTES,
        )
        if len(recent) and not items.coverage:
            raise InputError(f"{settings.address} has none of the log's items.")
    except InputError as error:
        if is_named or isinstance(error, Question):
            raise
        proposal.remarks.append(f"No items file is set. {error}")
        return
    proposal.items = items
    if np.isnan(items.coverage):
        proposal.remarks.append(f"{settings.address} is large, so only its start was looked at.")
    elif len(recent) and not items.is_complete:
        share = f"{items.coverage:.0%} of the newest events"
        proposal.remarks.append(f"{settings.address} has the items of only {share}.")


def _propose_block(proposal: Proposal, events: pd.DataFrame) -> None:
    """Finds the commonest items whose title, or else id, is like "postage"."""
    # Nobody rates postage, and a film may well be called "Special Delivery".
    item_column = normalised_name(proposal.columns.get("item", ""))
    if proposal.has_ratings or item_column.startswith((*MEDIA_NOUNS, "movie", "venue")):
        return
    # A title on one row only may be a note on it, such as "adjustment".
    titles = usual_titles(events["item"], events["title"]).query("rows > 1")["title"]
    titles = titles.rename(index=str)
    if proposal.items and "title" in proposal.items.items:
        titles = proposal.items.items.set_index("id")["title"].combine_first(titles)
    ids = events["item"].value_counts().loc[lambda counts: counts > 0].index.astype(str)
    labels = titles.reindex(ids).astype(object).fillna(ids.to_series()).str.strip()
    proposal.non_products = dict(labels[labels.str.fullmatch(NON_PRODUCT)].head(MOST_NON_PRODUCTS))


def _propose_shelves(proposal: Proposal, items_in_log: int, has_baskets: bool) -> None:
    shelves = proposal.shelves
    listed = proposal.items.items if proposal.items else pd.DataFrame()
    # An item without events gets a list of similar ones only by its title.
    if max(items_in_log, len(listed) if "title" in listed else 0) <= MOST_ITEMS_FOR_SHELVES:
        shelves["similar"] = {"for": "item"}
        if has_baskets:
            shelves["together"] = {"for": "item", "model": {"type": "together"}}
    # These two promise the user's own favourites and the best sellers, so nothing re-ranks them.
    if proposal.repeat_share > SOME_REPEATS:
        shelves["again"] = {"model": {"type": "repeat"}, "rules": {"repeats": True}, "rerank": []}
    if "category" in listed:
        shelves["by_category"] = {"for": "category", "rerank": []}
