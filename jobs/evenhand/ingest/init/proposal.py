"""Proposes a pipeline for a log: what a run would recognise, and what a larger sample adds."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.init.sample import (
    ENOUGH_WARM_USERS,
    HIGH_REPEAT_SHARE,
    SAMPLE_ROWS,
    groups_items,
    has_sessions,
    held_out_days,
    repeat_share,
    suitable_shelves,
    take_sample,
    warm_test_users,
    without_outliers,
)
from evenhand.ingest.items import AmbiguousColumn, ItemsFile, read_items_file
from evenhand.ingest.readers.column_names import MEDIA_NOUNS, is_quantity, normalised_name
from evenhand.ingest.readers.files import File, list_files, plain_name
from evenhand.ingest.readers.tabular_file import open_log_file
from evenhand.ingest.recognition import conditions, first_rows
from evenhand.ingest.recognition.columns import usual_titles
from evenhand.ingest.recognition.conditions import Condition, quoted
from evenhand.ingest.recognition.event_types import event_roles, event_type_meaning
from evenhand.ingest.recognition.log import recognise_log
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.recognition.time_columns import usual_time_format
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

# So much of an items file is read. With the sample, that keeps `init` within 1.5 GB of memory.
ITEMS_BYTES = 200 << 20
# Gets up to so many rows of a table: its first, or with a mapping, those of some of its users.
Fetch = Callable[[Origin, int, SourceSchema | None], File]

ITEMS_FILE = (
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


@dataclass
class Proposal:
    format: str
    source: SourceSettings
    questions: list[Question]
    filters: list[Condition] = field(default_factory=list)
    dislikes: Condition | None = None
    items: ItemsFile | None = None
    # Items that look like postage or fees, with their titles.
    non_products: dict[str, str] = field(default_factory=dict)
    # Test users of a time split who also have training events.
    warm_users: int | None = None
    # For `split.days`, if some such window has enough of them.
    days: int | None = None
    repeat_share: float = 0.0
    shelves: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def names(self) -> dict[str, str]:
        return dict(self.source.columns.pairs())

    @property
    def is_of_ratings(self) -> bool:
        return normalised_name(self.names.get("value", "")).endswith(("rating", "stars"))

    @property
    def is_shop(self) -> bool:
        goals = self.source.events.goal if self.source.events else ()
        return not self.is_of_ratings and bool(
            "basket" in self.names
            or is_quantity(self.names.get("value"))
            or "purchase" in map(event_type_meaning, goals)
            or re.search("sku|product|stock", normalised_name(self.names.get("item", "")))
        )

    @property
    def repeats(self) -> bool:
        return self.repeat_share > HIGH_REPEAT_SHARE

    @property
    def split_method(self) -> str:
        has_few = self.warm_users is not None and self.warm_users < ENOUGH_WARM_USERS
        return "time" if self.source.has_times and not has_few else "last_per_user"

    def set(self, **settings: Any) -> None:
        self.source = self.source.model_copy(update=settings)


def proposal_for(
    source: SourceSettings, named: ItemsSettings | None, home: Location, fetch: Fetch
) -> Proposal:
    """Proposes settings for a log, and for the items file that is `named` or lies near it."""
    items = named or items_file_near(source)
    others = [home, *([Location.of(items.address)] if items else [])]
    if source.is_table:
        files = [fetch(source, first_rows.MAX_ROWS, None)]
    elif not (files := list_files(source.address, others).files()):
        raise InputError(f"There is no file at {source.address}.")
    if only := _only_log_among(files, source):
        source, files = source.model_copy(update={"path": only.path}), [only]
    found = recognise_log(source, files, is_draft=True)
    kind = (source.format or "table") if source.is_table else found.first.table.format
    proposal = Proposal(kind, found.source, found.questions)

    log = SourceSchema(found.source.model_copy(update={"whole_ids": ()}), "UTC")
    if [question.answers for question in found.questions] == [[NONE]] and not log.time_columns:
        proposal.set(time_format=NONE)
        proposal.questions = []
    if not log.time_columns or any(own.key == "time_format" for own in found.questions):
        untimed = {"columns": log.source.columns.model_copy(update={"time": None})}
        log = SourceSchema(log.source.model_copy(update=untimed | {"time_format": NONE}), "UTC")
    elif not log.source.time_format:
        proposal.set(time_format=usual_time_format(found.first.table, log.time_columns))
    sample = take_sample(log, [fetch(source, SAMPLE_ROWS, log)] if source.is_table else files)
    events = _study_rows(proposal, sample)
    goals = _study_types(proposal, events[~events["dislike"]])
    # A title on one row only may be a note on it, such as "adjustment".
    titles = usual_titles(events["item"], events["title"]).query("rows > 1")["title"]
    if items:
        fetched = fetch(items, limits.MAX_ITEMS + 1, None) if items.is_table else None
        _study_items(proposal, items, fetched, goals, is_named=bool(named))
    catalogue = proposal.items.items if proposal.items else pd.DataFrame({"id": []})
    if "title" in catalogue:
        titles = catalogue.set_index("id")["title"].combine_first(titles.rename(index=str))
    # Nobody rates postage, and a film may well be called "Special Delivery".
    is_media = normalised_name(proposal.names.get("item", "")).startswith(
        (*MEDIA_NOUNS, "movie", "venue")
    )
    if not (proposal.is_of_ratings or is_media):
        proposal.non_products = non_products(events["item"], titles.rename(index=str))

    has_baskets = groups_items(goals)
    likes = goals.dropna(subset=["user", "item"])
    if log.source.has_times and len(likes):
        likes = without_outliers(likes)
        proposal.warm_users = warm_test_users(likes)
        proposal.repeat_share = repeat_share(likes)
        proposal.days = held_out_days(likes, proposal.repeats)
        # Nobody takes films together by rating them at one sitting.
        if not ("basket" in proposal.names or proposal.is_of_ratings):
            has_baskets = has_sessions(likes)
    count = max(events["item"].nunique(), len(catalogue) if "title" in catalogue else 0)
    has_categories = "category" in catalogue
    proposal.shelves = suitable_shelves(count, has_baskets, proposal.repeat_share, has_categories)
    return proposal


def _only_log_among(files: list[File], source: SourceSettings) -> File | None:
    """In a data set's folder of several tables, the only one that has both users and items."""
    if len(files) == 1 or any(re.search(r"\d", file.stored.name) for file in files):
        return None
    tables = (open_log_file(file, source) for file in files)
    logs = [
        own.file
        for own in tables
        if own.columns_named_like("user") and own.columns_named_like("item")
    ]
    return logs[0] if len(logs) == 1 else None


def _study_rows(proposal: Proposal, sample: pd.DataFrame) -> pd.DataFrame:
    """Fills in the conditions and `whole_ids`. Returns the events, with their final ids."""
    names, rows = proposal.names, sample[~sample["malformed"] & ~sample["filtered"]]
    found = [*_gaps(rows, names), *conditions.filters(rows, names)]
    proposal.filters = [condition for condition in found if condition.rows.any()]
    proposal.dislikes = conditions.dislikes(rows, names)
    fails = np.any([np.zeros(len(rows), bool), *(own.rows for own in proposal.filters)], axis=0)
    reasons = pd.concat([rows["reason"][~fails], sample["reason"][sample["malformed"]]]).dropna()
    for reason, count in reasons.astype(object).value_counts().head(3).items():
        proposal.remarks.append(f"{count:,} rows of the sample will be rejected: {reason}.")
    if len(reasons) > ValidationSettings().max_rejected * len(sample):
        proposal.remarks.append("That is over validation.max_rejected, so a run would stop.")

    is_dislike = rows["dislike"] | (proposal.dislikes.rows if proposal.dislikes else False)
    events = rows.assign(dislike=is_dislike)[~fails & rows["reason"].isna()]
    guests = events["user"].isna().sum() if "user" in names else 0
    counts = {
        "have a basket and no user. `together` reads them too": guests,
        "are returns, cancellations or the like, and attract nothing": rows["dislike"].sum(),
        "are of orders that failed or about no item, and are left out": sample["filtered"].sum(),
    }
    proposal.remarks += [f"{n:,} rows of the sample {are}." for are, n in counts.items() if n]
    whole_ids = tuple(
        role for role in ("user", "item") if conditions.look_like_floats(events[role])
    )
    proposal.set(
        whole_ids=whole_ids,
        filter=" and ".join(own.sql for own in proposal.filters) or None,
        dislikes=proposal.dislikes.sql if proposal.dislikes else None,
    )
    whole = {role: events[role].str.replace(r"\.0+$", "", regex=True) for role in whole_ids}
    return events.assign(**{role: ids.astype("category") for role, ids in whole.items()})


def _gaps(rows: pd.DataFrame, names: dict[str, str]) -> Iterator[Condition]:
    """Leaves out the rows that a run would otherwise reject for an empty cell."""
    if "user" in names and "basket" in names:
        sql = f"({quoted(names['user'])} is not null or {quoted(names['basket'])} is not null)"
        is_nobodys = rows["user"].isna() & rows["basket"].isna()
        yield Condition(sql, is_nobodys, "have neither a user nor a basket")
    elif "user" in names:
        yield Condition(f"{quoted(names['user'])} is not null", rows["user"].isna(), "have no user")
    for role in (role for role in ("item", "value") if role in names):
        is_empty = rows["reason"].astype(str).str.casefold() == f"{names[role]} is empty".casefold()
        yield Condition(f"{quoted(names[role])} is not null", is_empty, f"have no {role}")
    if "time" in names:
        yield Condition(f"{quoted(names['time'])} != 0", rows["lacks_time"], "have no time")


def _study_types(proposal: Proposal, events: pd.DataFrame) -> pd.DataFrame:
    """Fills in `source.events`, and returns the goals among `events`."""
    kinds = events["type"].astype(object).fillna("")
    names = {kind: kind.strip().lower() for kind in kinds.unique()}
    roles = event_roles(proposal.source, dict.fromkeys(names.values(), 0))
    if isinstance(roles, Question):
        proposal.questions.append(roles)
        roles = EventRoles(**roles.answers[0])
    else:
        proposal.set(events=roles)
    goals = [kind for kind, name in names.items() if not roles or name in roles.goal]
    return events[kinds.isin(goals)] if goals else events


def _study_items(
    proposal: Proposal,
    items: ItemsSettings,
    fetched: File | None,
    goals: pd.DataFrame,
    is_named: bool,
) -> None:
    """Reads the items file. One that was only found near the log may be another log's."""
    # What has long stopped selling may well have left the file.
    recent = goals["item"][goals["time"] >= goals["time"].quantile(0.8)].dropna().astype(object)
    try:
        has_titles = "title" in proposal.names
        found = read_items_file(
            items, fetched, log_items=recent, log_has_titles=has_titles, max_bytes=ITEMS_BYTES
        )
        if len(recent) and not found.coverage:
            raise InputError(f"{items.address} has none of the log's items.")
        if np.isnan(found.coverage):
            proposal.remarks.append(f"{items.address} is large, so only its start was looked at.")
        elif len(recent) and not found.is_complete:
            share = f"{found.coverage:.0%} of the newest events"
            proposal.remarks.append(f"{items.address} has the items of only {share}.")
        proposal.items = found
    except InputError as error:
        if is_named or isinstance(error, AmbiguousColumn):
            raise
        proposal.remarks.append(f"No items file is set. {error}")


def non_products(items: pd.Series, titles: pd.Series) -> dict[str, str]:
    """The commonest items whose title or id is like "postage", each with that title."""
    ids = items.value_counts().loc[lambda counts: counts > 0].index.astype(str).to_series()
    named = titles.reindex(ids.index).astype(object).fillna(ids).str.strip()
    return dict(named[named.str.fullmatch(NON_PRODUCT)].head(MOST_NON_PRODUCTS))


def items_file_near(source: SourceSettings) -> ItemsSettings | None:
    """A file with a telling name in the log's folder, or beside a log that is one file."""
    path, log = source.address, Location.of(source.address)
    if source.is_table or not log.is_local:
        return None
    folder = Path(log.address) if Path(log.address).is_dir() else Path(log.address).parent
    near = [
        file
        for file in folder.glob("*")
        # RecBole keeps the items of `shop.inter` in `shop.item`.
        if re.fullmatch(ITEMS_FILE, plain_name(file.name)) or file.name == f"{Path(path).stem}.item"
    ]
    is_clear = len(near) == 1 and str(near[0]) != log.address
    return ItemsSettings(path=str(near[0]), encoding=source.encoding) if is_clear else None
