"""Looks at a sample of a log, and proposes how to read it and how to evaluate on it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from evenhand import limits
from evenhand.config.origin import Origin
from evenhand.config.source import Items, Source, Validation
from evenhand.config.training import Split
from evenhand.errors import InputError
from evenhand.logs.ingesting import mapping
from evenhand.logs.proposing import conditions, rhythm, shelves, titles
from evenhand.logs.proposing.conditions import Condition
from evenhand.logs.proposing.roles import NONE, Roles, choose_roles
from evenhand.logs.proposing.sample import SAMPLE_ROWS, is_partial, take_sample
from evenhand.logs.reading.columns import loose
from evenhand.logs.reading.files import File, list_files
from evenhand.logs.reading.table import Table
from evenhand.storage import Location


@dataclass
class Proposal:
    format: str
    roles: Roles
    filters: list[Condition] = field(default_factory=list)
    dislikes: list[Condition] = field(default_factory=list)
    whole_ids: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    items: Items | None = None
    # Items that look like postage or fees, with their titles.
    non_products: dict[str, str] = field(default_factory=dict)
    # Test users of a time split who also have training events.
    warm_users: int | None = None
    # For `split.days`, if some such window has enough of them.
    days: int | None = None
    repeat_share: float = 0.0
    # Whether users take several items close in time, in a log without a basket column.
    has_sessions: bool = False
    # In the sample, or with a title in the items file.
    item_count: int = 0
    remarks: list[str] = field(default_factory=list)

    @property
    def has_times(self) -> bool:
        return self.roles.time_format != NONE

    @property
    def has_titles(self) -> bool:
        return bool(self.roles.columns.get("title") or (self.items and self.items.columns.title))

    @property
    def shelves(self) -> dict[str, Any]:
        has_baskets = bool(self.roles.columns.get("basket")) or self.has_sessions
        has_categories = bool(self.items and self.items.columns.category)
        return shelves.suitable(self.item_count, has_baskets, self.repeat_share, has_categories)

    @property
    def is_of_ratings(self) -> bool:
        return loose(self.roles.settings.value or "").endswith(("rating", "stars"))

    @property
    def dislikes_sql(self) -> str:
        """The `dislikes` setting. It replaces the default, so it always covers negative values."""
        tests, value = [own.sql for own in self.dislikes], self.roles.settings.value
        if value and not any(test.startswith(f"{conditions.quoted(value)} <") for test in tests):
            tests.append(f"{conditions.quoted(value)} < 0")
        return " or ".join(tests)

    @property
    def repeats(self) -> bool:
        return self.repeat_share > rhythm.MOSTLY

    @property
    def split_method(self) -> str:
        has_few = self.warm_users is not None and self.warm_users < rhythm.ENOUGH_WARM_USERS
        return "time" if self.has_times and not has_few else "last_per_user"


@dataclass(frozen=True)
class Answers:
    """What the user has said: columns by their roles, in the log and in the items file."""

    columns: Mapping[str, str]
    items: Items | None
    item_columns: Mapping[str, str]


def proposal_for(
    source: Source, answers: Answers, home: Location, fetch: Callable[[Origin, int], File]
) -> Proposal:
    """Proposes settings for a log. An undecided role holds back only what depends on it.

    `fetch` gets up to so many rows of a table.
    """
    items = answers.items or titles.items_file_near(source)
    if answers.item_columns and not items:
        raise InputError("--column items.ROLE=NAME needs an items file; name it with --items.")
    if source.is_table:
        files = [fetch(source, SAMPLE_ROWS + 1)]
    else:
        files = _log_files(source, [home, *([Location.of(items.address)] if items else [])])
    first = next(mapping.tables_with_rows(mapping.Mapping(source, "UTC"), files), None)
    if first is None:
        raise InputError(f"{source.address} has no rows.")
    roles = choose_roles(source, answers.columns, first, files)
    kind = (source.format or "table") if source.is_table else first.format
    proposal = Proposal(kind, roles, remarks=_about_unused(first, roles))

    could_be_baskets = [] if "basket" in roles.columns else first.candidates("basket", roles.taken)
    if could_be_baskets:
        roles.columns["basket"] = (could_be_baskets[0],)
    free = [name for name in first.header if name not in roles.taken]
    flags = conditions.flag_columns(free)
    could_be_titles = [] if "title" in roles.columns else titles.title_columns(free)
    sample, further = take_sample(_log(source, roles), files, [*flags, *could_be_titles])
    if could_be_baskets and not shelves.groups_items(sample):
        del roles.columns["basket"]
    events = _study_rows(proposal, sample, further[flags])

    seen, named = events["item"] if "item" in roles.columns else None, None
    try:
        if items:
            fetched = fetch(items, limits.MAX_ITEMS + 1) if items.is_table else None
            proposal.items, named = titles.describe_items(
                items, fetched, answers.item_columns, seen
            )
    except InputError as error:
        if answers.items or answers.item_columns:
            raise
        proposal.remarks.append(f"No items file is set. {error}")
    if named is None and roles.columns.get("title"):
        named = titles.titles_of(events["item"], events["title"])
    for name in could_be_titles if named is None else ():
        if (named := titles.titles_of(events["item"], further[name][events.index])) is not None:
            roles.columns["title"] = (name,)
            break
    proposal.item_count = max(events["item"].nunique(), 0 if named is None else len(named))
    if is_partial(files, sample) and proposal.has_times and not proposal.repeats:
        proposal.remarks.append(
            "The sample is only part of the log, so it shows too few users returning. If most "
            "visits are repeats, set rules.repeats: true."
        )
    # Nobody rates postage, and a film may well be called "Special Delivery".
    if not proposal.is_of_ratings:
        proposal.non_products = titles.non_products(events["item"], named)
    return proposal


def _about_unused(table: Table, roles: Roles) -> list[str]:
    """Points out unused value and type columns, whose returns would otherwise pass for likes."""
    unused = {role: table.candidates(role, roles.taken) for role in ("value", "type")}
    return [
        f"No {role} is read. If {' or '.join(names)} holds one, add --column {role}=NAME."
        for role, names in unused.items()
        if names and role not in roles.columns
    ]


def _log_files(source: Source, leave_out: list[Location]) -> list[File]:
    if files := list_files(source.address, leave_out).files():
        return files
    raise InputError(f"There is no file at {source.address}.")


def _log(source: Source, roles: Roles) -> mapping.Mapping:
    """How to read the sample: without times, if it is undecided how they are written."""
    columns, time_format = roles.settings, roles.time_format
    if roles.asks_about_times:
        columns, time_format = columns.model_copy(update={"time": None}), NONE
    settled = source.model_copy(update={"columns": columns, "time_format": time_format})
    return mapping.Mapping(settled, "UTC")


def _study_rows(proposal: Proposal, sample: pd.DataFrame, flags: pd.DataFrame) -> pd.DataFrame:
    """Fills in what the rows show, and returns those that would be events, with their final ids."""

    def that_apply(found: Iterable[Condition]) -> list[Condition]:
        among = (Condition(own.sql, own.rows & ~sample["malformed"], own.because) for own in found)
        return [condition for condition in among if condition.rows.any()]

    def rows_of(found: list[Condition]) -> np.ndarray:
        return np.any([np.zeros(len(sample), bool), *(own.rows for own in found)], axis=0)

    names = {role: own[0] for role, own in proposal.roles.columns.items() if own}
    proposal.filters = that_apply(conditions.filters(sample, names))
    proposal.dislikes = that_apply(conditions.dislikes(sample, names, flags))
    kept = sample.assign(dislike=rows_of(proposal.dislikes))[~rows_of(proposal.filters)]
    proposal.remarks += _about_rejects(kept["reason"], len(sample))

    events = kept[kept["reason"].isna()]
    if "user" in names and (guests := events["user"].isna().sum()):
        proposal.remarks.append(
            f"{guests:,} rows of the sample have a basket and no user. `together` reads them too."
        )
    proposal.whole_ids = [role for role in ("user", "item") if titles.are_pointed(events[role])]
    events = events.assign(**{role: titles.made_whole(events[role]) for role in proposal.whole_ids})
    likes = events[~events["dislike"] & (events["user"].notna() | ("user" not in names))]
    common = (kind for kind, count in likes["type"].value_counts().head(8).items() if count)
    proposal.types = list(dict.fromkeys(kind.strip().lower() for kind in common))
    if proposal.has_times and not proposal.roles.questions:
        proposal.warm_users = _warm_test_users(likes.drop(columns="basket").drop_duplicates())
        proposal.repeat_share = rhythm.repeat_share(likes)
        # Nobody takes films together by rating them at one sitting.
        proposal.has_sessions = not proposal.is_of_ratings and shelves.has_sessions(likes)
        proposal.days = rhythm.held_out_days(likes, proposal.repeats)
    return events


def _about_rejects(reasons: pd.Series, rows: int) -> list[str]:
    commonest = islice(reasons.value_counts().items(), 3)
    found = [f"{n:,} rows of the sample will be rejected: {why}." for why, n in commonest if n]
    if reasons.count() > Validation().max_rejected * rows:
        found.append("That is more than validation.max_rejected allows, so a run would stop.")
    return found


def _warm_test_users(events: pd.DataFrame) -> int:
    ordered = events.sort_values("time")[["user", "item"]]
    is_test = np.arange(len(ordered)) >= len(ordered) * (1 - Split().fraction)
    with_truth = ordered["user"][is_test & ~ordered.duplicated()]
    return len(set(with_truth.unique()) & set(ordered["user"][~is_test].unique()))
