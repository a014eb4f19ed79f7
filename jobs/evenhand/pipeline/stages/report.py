"""Gathers what the run found, and writes its HTML report."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version as installed
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import titles_or_ids
from evenhand.ingest.validation.data_docs import FOLDER, RESULT, Finding, findings, update_counts
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import BASE, FINAL
from evenhand.models.auto.model import INTEREST, Auto
from evenhand.pipeline.results import (
    GateResult,
    IngestResult,
    ReportResult,
    RerankResult,
    RunSummary,
    TrainResult,
)
from evenhand.pipeline.run import FoldFiles, Run
from evenhand.pipeline.stages.evaluate import read_evaluation
from evenhand.publish.manifest import Manifest
from evenhand.publish.safe_text import redact_document
from evenhand.publish.stored_config import redacted_config
from evenhand.publish.versions import Version, VersionStore
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelf_folds import row_keys
from evenhand.recommend.shelves import ITEM, MAIN, USER
from evenhand.report.content import DataQuality, Report, RunStatus, ShelfSummary
from evenhand.report.items import (
    POOL_USERS,
    SHOWN_ITEMS,
    Example,
    Exposure,
    Lookup,
    Sample,
    build_lookup,
    entries_of,
    pick_samples,
)
from evenhand.report.page import render_page
from evenhand.report.summary import opening_sentences
from evenhand.report.trend import LIVE, Night
from evenhand.report.wording import long_tail_meaning, override_name, split_name, trending_meaning
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column
from evenhand.storage import Location

TREND_DATES = 60
# A shelf's example is picked among so many of its lists.
EXAMPLE_ROWS = 50


def report(spark: SparkSession, run: Run) -> ReportResult:
    summary, catalogue = run.summary(), run.final.read_catalogue()
    judged, chained, trained = (
        summary.get(GateResult),
        summary.get(RerankResult),
        summary.find(TrainResult),
    )
    gate = judged.gate.model_copy(update={"reasons": redact_document(judged.gate.reasons)})
    day = _this_day(run, is_published=gate.passed and not judged.trial)
    live = VersionStore(run.root).live()
    recipe, shelves = (
        run.recipe.but(rerank=chained.chain),
        shelf_summaries(run.pipeline, summary),
    )
    counts = run.exposure.read_table().to_pandas()
    user_shelves = [row.name for row in shelves if row.shelf.for_ == USER]
    shared = shared_report(run, read_evaluation(run), BASE).for_recipe(
        recipe, chained.budget, summary
    )
    content = replace(
        shared,
        explanations=shared.explanations | {"Trending": trending_meaning(catalogue.half_life_days)},
        status=RunStatus.of_run(day, _day_of(live) if live else None, judged.trial, gate),
        live=summary.live_score,
        auto=trained.auto if trained else None,
        sources=_sources(recipe),
        shelves=shelves,
        examples=_examples(run, catalogue, counts),
        exposure=Exposure.of(catalogue, counts, run.pipeline.item_columns()),
        lookup=_lookup(run, summary, catalogue, counts),
        samples=sample_users(run.final, catalogue, "base", "items", user_shelves),
        trend=_trend(run, day),
    )
    write_report(run, content)
    return ReportResult(opening=opening_sentences(content))


def shared_report(run: Run, evaluation: Evaluation | None, after: str) -> Report:
    """What the reports of runs and of comparisons have in common."""
    summary = run.summary()
    counts = summary.counts | (evaluation.counts if evaluation else {})
    facts = {"Held out": split_name(run.pipeline.split, run.pipeline.source.has_times)}
    if run.overrides:
        facts["Set for this run"] = ", ".join(map(override_name, run.overrides))
    return Report(
        run.pipeline.name,
        evaluation,
        after,
        facts=facts,
        long_tail=long_tail_meaning(run.pipeline.popularity),
        warnings=redact_document(summary.warnings),
        quality=DataQuality(counts, _checks(run)),
    )


def shelf_summaries(pipeline: Pipeline, summary: RunSummary) -> list[ShelfSummary]:
    """Returns the pipeline's shelves as they ran, with their statistics. It reads no file."""
    summaries = []
    for name, shelf in pipeline.shelves.items():
        recipe = shelf.recipe(pipeline).on(summary.get(IngestResult).date)
        budget = next((step.max_ndcg_loss for step in recipe.rerank if step.has_budget()), None)
        as_run = recipe.but(rerank=summary.get(RerankResult).shelf_chains[name])
        summaries.append(ShelfSummary(name, shelf, as_run, summary.shelves[name], budget))
    return summaries


def write_report(run: Run, content: Report) -> Location:
    update_counts(run.artifacts, run.summary().counts)
    target = run.artifacts / "report.html"
    target.write_bytes(render_page(content).encode())
    return target


def sample_users(
    fold: FoldFiles, catalogue: Catalogue, before: str, after: str, shelves: Sequence[str] = ()
) -> list[Sample]:
    """A few users' lists, from the columns `before` and `after` of the fold's lists.

    They are picked among the first users, whom Parquet's statistics find without Spark.
    """

    def first_users(folder: Location, *columns: str) -> pa.Table:
        wanted = list({"user", *columns})
        return folder.read_table(columns=wanted, filters=[("user", "<", POOL_USERS)])

    listed = first_users(fold.lists, before, after).sort_by("user")
    pool = {"before": listed[before], "after": listed[after]}
    further = {list_column(name): (fold.shelf(name).lists, "items") for name in shelves}
    for name, (folder, column) in ({"history": (fold.histories, "history")} | further).items():
        table = first_users(folder, column)
        pool[name] = table[column].take(pc.index_in(listed["user"], table["user"]))
    block = Block.of({name: column.combine_chunks() for name, column in pool.items()})
    return pick_samples(block, catalogue, shelves)


def _shelf_lists(run: Run, name: str, rows: Array) -> dict[int, list[int]]:
    """Reads the lists that a shelf has for these rows: the numbers of items, or of values."""
    wanted = pc.field("user").isin(pa.array(rows, pa.int32()))
    table = run.final.shelf(name).lists.read_table(columns=["user", "items"], filters=wanted)
    tops = pc.list_slice(table["items"], 0, SHOWN_ITEMS)
    return dict(zip(table["user"].to_pylist(), tops.to_pylist(), strict=True))


def _examples(run: Run, catalogue: Catalogue, counts: pd.DataFrame) -> dict[str, Example]:
    """Of each shelf for items, a best seller's list; of each for a column, its longest list."""
    items, examples = catalogue.with_untrained.items, {}
    for name, shelf in run.pipeline.shelves.items():
        if shelf.for_ == USER:
            continue
        subjects = row_keys(shelf, catalogue)
        rows = np.arange(min(len(subjects), EXAMPLE_ROWS))
        if shelf.for_ == ITEM:
            rows = counts["events"][counts["on_offer"]].nlargest(EXAMPLE_ROWS).index.to_numpy()
        lists = _shelf_lists(run, name, rows)
        lengths = [len(lists.get(row, ())) for row in rows.tolist()]
        if any(lengths):
            row = rows[np.argmax(lengths)]
            subject = subjects[row]
            if shelf.for_ == ITEM and (title := titles_or_ids(items)[row]) != subject:
                subject = f"{title} ({subject})"
            examples[name] = Example(subject, entries_of(catalogue, np.array(lists[row])))
    return examples


def _lookup(run: Run, summary: RunSummary, catalogue: Catalogue, counts: pd.DataFrame) -> Lookup:
    figures = {MAIN: summary, **{name: summary.shelves[name] for name in run.pipeline.shelves}}
    lists = {name: int(own.exposure["lists"]) for name, own in figures.items()}
    for_items = [name for name, shelf in run.pipeline.shelves.items() if shelf.for_ == ITEM]
    readers = {name: partial(_shelf_lists, run, name) for name in for_items}
    return build_lookup(catalogue, counts, lists, readers)


def _sources(recipe: Recipe) -> dict[str, str]:
    """What each source of `auto` does, by name."""
    if not isinstance(recipe.model, Auto):
        return {}
    sources = recipe.model.sources(recipe.rules.repeats)
    explained = {name: model.explanation for name, model in sources.items() if model.explanation}
    return explained | {INTEREST: "Offers what the user has lately shown interest in."}


def _this_day(run: Run, is_published: bool) -> Night:
    summary, config = run.summary(), redacted_config(run.pipeline)
    return _day(run.date, summary, config, installed("evenhand"), is_published)


def _trend(run: Run, day: Night) -> list[Night]:
    """The published days up to this run, which replaces its date's version if it publishes."""
    end = run.date if day.is_published else run.date + dt.timedelta(1)
    earlier = islice(VersionStore(run.root).published(before=end), TREND_DATES - 1)
    return [*reversed(list(map(_day_of, earlier))), day]


def _day_of(version: Version) -> Night:
    manifest = version.manifest
    return _day(version.date, manifest, manifest.config, manifest.code_version, is_published=True)


def _day(
    date: dt.date,
    night: RunSummary | Manifest,
    config: dict[str, Any],
    release: str,
    is_published: bool,
) -> Night:
    metrics = night.metrics | ({LIVE: night.live_score.metrics} if night.live_score else {})
    exposure = {BASE: night.base_exposure, FINAL: night.exposure}
    return Night(date, night.counts, metrics, config, is_published, release, exposure)


def _checks(run: Run) -> list[Finding]:
    result = run.artifacts / FOLDER / RESULT
    return findings(result.read_json()) if result.exists() else []
