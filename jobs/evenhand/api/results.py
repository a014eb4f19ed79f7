"""What the API's calls give back, and how a notebook shows it."""

import html
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.folds import Fold
from evenhand.dataset.numbered_log import item_numbers
from evenhand.errors import InputError, error_reason
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.exposure import ExposureCounter
from evenhand.metrics.list_stats import ListStats
from evenhand.recommend.measuring import Measurement
from evenhand.report.content import Report
from evenhand.report.items import POOL_USERS, Sample, pick_samples
from evenhand.report.page import render_page
from evenhand.report.summary import opening_sentences
from evenhand.report.wording import EXPOSURE, HEADLINES, METRIC_TERMS, TESTED
from evenhand.spark.blocks import Block, never_broadcast, sum_blocks
from evenhand.spark.ragged import Ragged
from evenhand.storage import Location


@dataclass(frozen=True, repr=False)
class Measured:
    """The metrics of several sets of lists."""

    evaluation: Evaluation
    report: Report

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each set of lists, and a column for each metric, such as `ndcg_at_10`."""
        rows = {name: self.evaluation.logged(name) for name in self.evaluation.metrics}
        return pd.DataFrame(list(rows.values()), index=list(rows))

    @property
    def exposure(self) -> dict[str, float]:
        """`coverage`, `aplt` and so on, counted on all users' lists. Only `fit` makes those."""
        return self.report.published.exposure if self.report.published else {}

    @property
    def warnings(self) -> list[str]:
        return self.report.warnings

    @property
    def summary(self) -> str:
        """The report's opening sentences."""
        return " ".join(opening_sentences(self.report))

    def write_report(self, path: str | Path) -> None:
        try:
            Location.of(path).write_bytes(render_page(self.report).encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error_reason(error)}.") from None

    def __repr__(self) -> str:
        return "\n".join([self.summary, self._headlines().to_string(), *self.warnings])

    def _repr_html_(self) -> str:
        summary, *notes = (f"<p>{html.escape(text)}</p>" for text in (self.summary, *self.warnings))
        return "".join([summary, self._headlines().to_html(), *notes])

    def _headlines(self) -> pd.DataFrame:
        rows = {
            label: {
                HEADLINES[name]: METRIC_TERMS[name].show(metrics[name])
                for name in (*TESTED, *EXPOSURE)
                if name in metrics
            }
            for label, metrics in self.evaluation.metrics.items()
        }
        return pd.DataFrame(rows).fillna("").rename_axis(columns="Test users' lists")


def samples(
    measured: Measurement,
    fold: Fold,
    before: str,
    after: str,
) -> list[Sample]:
    """A few users' lists under two labels, for the report."""
    sides = {"before": before, "after": after}
    lists = (F.col(measured.columns[label]).alias(side) for side, label in sides.items())
    first = measured.lists.orderBy("user").limit(POOL_USERS).select("history", *lists)
    rows = first.collect()
    pool = {name: Ragged.from_rows(row[name] for row in rows) for name in ("history", *sides)}
    return pick_samples(Block.of(pool), fold.catalogue)


def count_exposure(lists: DataFrame, fold: Fold) -> ListStats:
    """Counts the exposure of `tables.LISTS`, as a run does for the lists that it publishes."""
    counter = ExposureCounter.of(fold.catalogue)
    return counter.figures(sum_blocks(lists, counter.totals))


def with_ids(lists: DataFrame, fold: Fold, like: DataFrame) -> DataFrame:
    """Turns `tables.LISTS` into rows of `user`, `item`, `rank` and `score`.

    The ids get the types that they have in `like`.
    """
    user_type, item_type = (field.dataType for field in like.select("user", "item").schema)
    users = fold.log.users.withColumnRenamed("id", "user_id")
    entries = lists.join(never_broadcast(users), "user", "inner").select(
        "user_id", "scores", F.posexplode("items").alias("position", "item")
    )
    items = item_numbers(lists, fold.catalogue.with_untrained.items["id"])
    return entries.join(F.broadcast(items), "item", "inner").select(
        F.col("user_id").cast(user_type).alias("user"),
        F.col("id").cast(item_type).alias("item"),
        (F.col("position") + 1).alias("rank"),
        F.col("scores")[F.col("position")].alias("score"),
    )
