"""Evenhand's metrics and report for anyone's lists."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from evenhand import limits
from evenhand.api.inputs import items_table
from evenhand.api.numbering import Numbered, mostly_tied, numbered
from evenhand.catalogue import Catalogue
from evenhand.config.load import validated
from evenhand.config.training import Popularity, Rules
from evenhand.data.reading.files import first_line
from evenhand.errors import InputError
from evenhand.metrics.accuracy import among
from evenhand.metrics.evaluate import Evaluator
from evenhand.metrics.evaluation import POPULAR, SKYLINE, Evaluation
from evenhand.models.rules import Rulebook
from evenhand.ragged import Ragged
from evenhand.report.content import Quality, Report
from evenhand.report.opening import opening
from evenhand.report.page import render
from evenhand.report.samples import POOL_USERS, Sample, pick_samples
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.storage import Location
from evenhand.tables import list_column

FLAWS = {
    "unserved": "Test users without a list in {}, who score zero",
    "short": "Lists in {} that are shorter than k, whose empty places are misses",
    "tied": "Lists in {} whose scores or ranks mostly tie, so that item ids decide their order",
    "seen": "Entries of {} that their user has in training, which are misses",
    "unknown": "Entries of {} that training lacks, which count as long tail",
}


@dataclass(frozen=True)
class Audit:
    evaluation: Evaluation
    report: Report

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each set of lists, and a column for each metric, such as `ndcg_at_10`."""
        rows = {name: self.evaluation.logged(name) for name in self.evaluation.metrics}
        return pd.DataFrame(list(rows.values()), index=list(rows))

    @property
    def warnings(self) -> list[str]:
        return self.report.warnings

    @property
    def summary(self) -> str:
        """The report's opening sentences."""
        return " ".join(opening(self.report))

    def write_report(self, path: str | Path) -> None:
        try:
            Location.of(path).write_bytes(render(self.report).encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {first_line(error)}.") from None


def audit(
    lists: DataFrame | Mapping[str, DataFrame],
    train: DataFrame,
    test: DataFrame,
    *,
    k: int = 10,
    items: DataFrame | pd.DataFrame | None = None,
    head_share: float = 0.2,
    repeats: bool = False,
) -> Audit:
    """Measures lists (`user`, `item`, and `rank` or `score`) against held-out events.

    Several sets of lists, by name, are compared with the first; a single one with `popular`.
    `train` and `test` have `user`, `item` and perhaps `time`. `items` has `item` and any of
    `title`, `category`, `lat` and `lon`. With `repeats`, an item that a user has can be a hit.
    """
    sets = dict(lists) if isinstance(lists, Mapping) else {"lists": lists}
    names = list(sets)
    if not names or {POPULAR, SKYLINE} & set(names):
        raise InputError(f"Give at least one set of lists, and call none {POPULAR} or {SKYLINE}.")
    if not 1 <= k <= limits.MAX_K:
        raise InputError(f"k is {k}, but must be from 1 to {limits.MAX_K:,}.")
    head = validated(Popularity, {"head_share": head_share}, "audit")
    # In Spark the sets go by number, since a name may hold any character.
    by_number = {str(number): frame for number, frame in enumerate(sets.values())}
    data = numbered(train, test, by_number, items_table(items), head, repeats)
    tops = (F.slice(list_column(number), 1, k).alias(list_column(number)) for number in by_number)
    ties = (mostly_tied(number, k).alias(f"tied_{number}") for number in by_number)
    test_users = data.users.where(F.size("truth") > 0)
    test_users = test_users.select("user", "history", "truth", *tops, *ties)
    auditor = _Auditor(names, data.catalogue, k, repeats)
    try:
        totals = sum_blocks(test_users.persist(), auditor.totals)
        pool = test_users.orderBy(F.length("user"), "user").limit(POOL_USERS).collect()
    finally:
        test_users.unpersist()
    if not pool:
        raise InputError("No user has a test item that is not in their training events.")
    evaluation = auditor.evaluator.result(totals)
    for name in names:
        if not evaluation.metrics[name]["users_served"]:
            raise InputError(
                f"No test user, such as {pool[0]['user']!r}, has a list in {name}; "
                "ids are compared as text."
            )
    report = Report(
        "Audit",
        evaluation,
        after=names[-1],
        before=auditor.baseline,
        names={name: name for name in names},
        warnings=_warnings(names, totals, data),
        samples=auditor.samples([row.asDict() for row in pool], data),
        quality=Quality(_counts(data) | evaluation.counts),
    )
    return Audit(evaluation, report)


class _Auditor:
    def __init__(self, names: list[str], catalogue: Catalogue, k: int, repeats: bool) -> None:
        self.names, self.k, self.repeats = names, k, repeats
        self.baseline = names[0] if len(names) > 1 else POPULAR
        yardstick = [] if catalogue.coordinates is None else [SKYLINE]
        baselines = dict.fromkeys([POPULAR, *names], self.baseline)
        self.evaluator = Evaluator([POPULAR, *names, *yardstick], catalogue, k, baselines)
        self.rulebook = Rulebook(Rules(repeats=repeats), catalogue)
        self.by_popularity = catalogue.by_popularity

    def totals(self, block: Block) -> Totals:
        lists = self._lists(block)
        named = {list_column(name): rows for name, rows in lists.items()}
        totals = self.evaluator.totals(Block.of({**block.columns, **named}))
        for number, name in enumerate(self.names):
            rows = lists[name]
            totals["tied", name] = block[f"tied_{number}"].sum()
            totals["unserved", name] = np.sum(rows.lengths == 0)
            totals["short", name] = np.sum((rows.lengths > 0) & (rows.lengths < self.k))
            totals["unknown", name] = np.sum(rows.values >= self.rulebook.size)
            if not self.repeats:
                totals["seen", name] = among(rows, block.ragged("history")).sum()
        return totals

    def samples(self, users: list[dict[str, object]], data: Numbered) -> list[Sample]:
        block = Block(pa.RecordBatch.from_pylist(users, to_arrow_schema(data.users.schema)))
        lists = self._lists(block)
        pair = {"before": lists[self.baseline], "after": lists[self.names[-1]]}
        pool = Block.of({**block.columns, "id": block["user"], **pair})
        return pick_samples(pool, data.catalogue, data.described)

    def _lists(self, block: Block) -> dict[str, Ragged]:
        history = block.ragged("history")
        rules = self.rulebook.exclusions(Block.of({"history": history, "also_seen": history}))
        own = {name: block.ragged(list_column(str(at))) for at, name in enumerate(self.names)}
        return own | {POPULAR: rules.first_allowed(self.by_popularity, self.k)}


def _warnings(names: list[str], totals: Totals, data: Numbered) -> list[str]:
    counts = {
        "Events without a user or an item, which are left out": data.events_without_ids,
        "Entries that only pad a list, which are left out": data.padding,
    }
    for name in names:
        counts |= {text.format(name): totals.get((flaw, name), 0) for flaw, text in FLAWS.items()}
    return [f"{text}: {count:,}." for text, count in counts.items() if count]


def _counts(data: Numbered) -> dict[str, int]:
    catalogue = data.catalogue
    return {
        "rejected": data.events_without_ids,
        "training_events": data.training_events,
        "training_users": catalogue.training_users,
        "training_items": catalogue.size,
    }
