"""What the API's calls return, and how a notebook shows it."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.folds import Fold
from evenhand.dataset.numbered_log import item_numbers
from evenhand.dataset.settings import Popularity
from evenhand.errors import InputError, error_reason
from evenhand.metrics.evaluation import Evaluation
from evenhand.recommend.measuring import Measurement
from evenhand.report.content import DataQuality, Report
from evenhand.report.items import POOL_USERS, pick_samples
from evenhand.report.page import opening_sentences, render_page
from evenhand.report.wording import (
    METRIC_TERMS,
    METRIC_TITLES,
    SUMMARY_EXPOSURE_METRICS,
    SUMMARY_TEST_METRICS,
    long_tail_meaning,
)
from evenhand.spark.blocks import Block, never_broadcast
from evenhand.spark.ragged import Ragged
from evenhand.storage import Location


@dataclass(frozen=True, repr=False)
class MetricsResult:
    """The metrics of several sets of lists, as `fit`, `compare` and `audit` return them.

    It prints as the report's opening sentences and a table of the headline metrics.

    Attributes:
        evaluation: The metrics in full, with groups of users, intervals and curves.
        report: The content of the page that `write_report` writes.
    """

    evaluation: Evaluation
    report: Report

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each set of lists, and a column for each metric, such as `ndcg_at_10`."""
        rows = {name: self.evaluation.flat_metrics(name) for name in self.evaluation.metrics}
        return pd.DataFrame(list(rows.values()), index=list(rows))

    @property
    def exposure(self) -> dict[str, float]:
        """`coverage`, `aplt` and so on, counted on all users' lists. Only `fit` makes those."""
        return self.report.all_users_stats.exposure if self.report.all_users_stats else {}

    @property
    def warnings(self) -> list[str]:
        """A sentence for each thing to know about the input or the metrics."""
        return self.report.warnings

    @property
    def summary(self) -> str:
        """The report's opening sentences."""
        return " ".join(opening_sentences(self.report))

    def write_report(self, path: str | Path) -> None:
        """Writes the report as one self-contained HTML page.

        Args:
            path: A file on a disk or in an object store.

        Raises:
            InputError: The file cannot be written.
        """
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
                METRIC_TITLES[name]: METRIC_TERMS[name].show(metrics[name])
                for name in (*SUMMARY_TEST_METRICS, *SUMMARY_EXPOSURE_METRICS)
                if name in metrics
            }
            for label, metrics in self.evaluation.metrics.items()
        }
        return pd.DataFrame(rows).fillna("").rename_axis(columns="Test users' lists")


def report_on(
    title: str,
    measurement: Measurement,
    fold: Fold,
    *,
    names: Sequence[str],
    baseline: str,
    popularity: Popularity,
    counts: dict[str, int],
    warnings: list[str],
) -> Report:
    """Returns the report on lists that were measured on a fold.

    It sets the last of the lists' `names` against those called `baseline`.
    """
    columns = {"before": measurement.columns[baseline], "after": measurement.columns[names[-1]]}
    columns["history"] = "history"
    first_users = measurement.lists.orderBy("user").limit(POOL_USERS)
    rows = first_users.select(*(F.col(name).alias(key) for key, name in columns.items())).collect()
    pool = Block.of({key: Ragged.from_rows(row[key] for row in rows) for key in columns})
    return Report(
        title,
        measurement.evaluation,
        after=names[-1],
        before=baseline,
        names={name: name for name in names},
        warnings=list(dict.fromkeys(warnings)),
        samples=pick_samples(pool, fold.catalogue),
        quality=DataQuality(counts | measurement.evaluation.counts),
        long_tail=long_tail_meaning(popularity),
    )


def lists_with_ids(lists: DataFrame, fold: Fold) -> DataFrame:
    """Turns `tables.LISTS` into rows of `user`, `item`, `rank` and `score`, with ids as text."""
    users = fold.log.users.withColumnRenamed("id", "user_id")
    entries = lists.join(never_broadcast(users), "user", "inner").select(
        "user_id", "scores", F.posexplode("items").alias("position", "item")
    )
    items = item_numbers(lists, fold.catalogue.with_untrained.items["id"])
    return entries.join(F.broadcast(items), "item", "inner").select(
        F.col("user_id").alias("user"),
        F.col("id").alias("item"),
        (F.col("position") + 1).alias("rank"),
        F.col("scores")[F.col("position")].alias("score"),
    )
