"""Gathers what the run found, and writes its HTML report."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version as installed_version
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import titles_or_ids
from evenhand.ingest.validation.data_docs import FOLDER, RESULT, findings, update_counts
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import BASE, LAST_STEP
from evenhand.pipeline.folds import read_attributes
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
from evenhand.publish.files import REPORT_FILE
from evenhand.publish.guarantee_tables import write_guarantee_tables
from evenhand.publish.manifest import Manifest
from evenhand.publish.safe_text import redact_document
from evenhand.publish.stored_config import StoredConfig, redacted_config
from evenhand.publish.versions import Version
from evenhand.recommend.guarantees.enforce import Enforced
from evenhand.recommend.shelf_folds import row_keys
from evenhand.recommend.shelves import ITEM, MAIN, USER
from evenhand.report.content import DataQuality, Report, RunStatus, ShelfSummary
from evenhand.report.guarantees import ShelfGuarantees
from evenhand.report.items import (
    POOL_USERS,
    SHOWN_ITEMS,
    Example,
    Lookup,
    Sample,
    WhoGetsSeen,
    build_lookup,
    entries_of,
    pick_samples,
)
from evenhand.report.over_time import LIVE, RunFigures
from evenhand.report.page import opening_sentences, render_page
from evenhand.report.wording import long_tail_meaning, override_name, split_name, trending_meaning
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column
from evenhand.storage import Location

OVER_TIME_DATES = 60
# A shelf's example is picked among so many of its lists.
EXAMPLE_POOL = 50


def report(spark: SparkSession, run: Run) -> ReportResult:
    """Writes the run's page and tables. It takes `spark` as every stage does, and never uses it."""
    summary, catalogue = run.summary(), run.final_fold.read_catalogue()
    gate_result, reranked = summary.get(GateResult), summary.get(RerankResult)
    trained = summary.find(TrainResult)
    recipe, shelves = run.recipe.but(rerank=reranked.chain), shelf_summaries(run.pipeline, summary)
    user_shelves = [name for name, shelf in run.pipeline.shelves.items() if shelf.for_ == USER]
    exposure = run.exposure_path.read_table().to_pandas()

    verdict = gate_result.gate
    verdict = verdict.model_copy(update={"reasons": redact_document(verdict.reasons)})
    is_published = verdict.passed and not gate_result.trial
    config, release = redacted_config(run.pipeline), installed_version("evenhand")
    night = _figures(run.date, summary, config, release, is_published)
    live_night = _figures_of(live) if (live := run.store.live()) else None

    enforced = _export_guarantees(run, reranked)
    shelf_guarantees = [
        ShelfGuarantees.of(row.name, row.recipe, enforced[row.name], row.figures.metrics)
        for row in shelves
        if row.name in enforced
    ]

    content = common_report_content(run, read_evaluation(run))
    content = content.for_recipe(recipe, reranked.budget, summary, enforced.get(MAIN))
    trending = {"Trending": trending_meaning(catalogue.half_life_days)}
    content = replace(
        content,
        explanations=content.explanations | trending,
        status=RunStatus.of_run(night, live_night, gate_result.trial, verdict),
        live_score=summary.live_score,
        changes=summary.changes,
        auto=trained.auto if trained else None,
        shelves=shelves,
        guarantees=content.guarantees + shelf_guarantees,
        examples=_shelf_examples(run, catalogue, exposure),
        who_gets_seen=WhoGetsSeen.of(catalogue, exposure, run.pipeline.named_columns()),
        lookup=_lookup(run, summary, catalogue, exposure),
        samples=sample_users(run.final_fold, catalogue, "base", "items", user_shelves),
        over_time=[*_earlier_nights(run, is_published), night],
    )
    write_report(run, content)
    return ReportResult(opening=opening_sentences(content))


def common_report_content(run: Run, evaluation: Evaluation | None, after: str = BASE) -> Report:
    """Returns what the reports of runs and of comparisons have in common."""
    summary, validation_file = run.summary(), run.artifacts / FOLDER / RESULT
    counts = summary.counts | (evaluation.counts if evaluation else {})
    checks = findings(validation_file.read_json()) if validation_file.exists() else []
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
        quality=DataQuality(counts, checks),
    )


def write_report(run: Run, content: Report) -> Location:
    """Writes the page among the run's artifacts, and gives the Data Docs the same counts."""
    update_counts(run.artifacts, run.summary().counts)
    file = run.artifacts / REPORT_FILE
    file.write_bytes(render_page(content).encode())
    return file


def shelf_summaries(pipeline: Pipeline, summary: RunSummary) -> list[ShelfSummary]:
    """Returns the pipeline's shelves as they ran, with their statistics. It reads no file."""
    summaries = []
    for name, shelf in pipeline.shelves.items():
        recipe = shelf.recipe(pipeline).on(summary.get(IngestResult).date)
        budget = next((step.max_ndcg_loss for step in recipe.rerank if step.has_budget()), None)
        as_run = recipe.but(rerank=summary.get(RerankResult).shelf_chains[name])
        summaries.append(ShelfSummary(name, shelf, as_run, summary.shelves[name], budget))
    return summaries


def sample_users(
    fold: FoldFiles, catalogue: Catalogue, before: str, after: str, shelves: Sequence[str] = ()
) -> list[Sample]:
    """Returns a few users' lists, from among the first users, whom Parquet's statistics find.

    Args:
        fold: Has the histories and the lists.
        catalogue: The fold's catalogue.
        before: The column of the fold's lists that has them before re-ranking.
        after: The column that has them afterwards.
        shelves: The names of the shelves for users, whose lists are shown too.
    """

    def first_users(folder: Location, *columns: str) -> pa.Table:
        names = list({"user", *columns})
        return folder.read_table(columns=names, filters=[("user", "<", POOL_USERS)])

    lists = first_users(fold.lists, before, after).sort_by("user")

    def joined(folder: Location, column: str) -> pa.ChunkedArray:
        table = first_users(folder, column)
        return table[column].take(pc.index_in(lists["user"], table["user"]))

    pool = {
        "before": lists[before],
        "after": lists[after],
        "history": joined(fold.histories, "history"),
        **{list_column(name): joined(fold.shelf(name).lists, "items") for name in shelves},
    }
    block = Block.of({name: column.combine_chunks() for name, column in pool.items()})
    return pick_samples(block, catalogue, shelves)


def _export_guarantees(run: Run, reranked: RerankResult) -> dict[str, Enforced]:
    """Puts the guarantees' tables among the artifacts, and returns each shelf's outcome by name."""
    enforced = {
        name: Enforced(summary, run.final_fold.shelf(name).guarantees.read_table().to_pandas())
        for name, summary in reranked.all_guarantees.items()
    }
    tables = {name: (run.recipes[name].guarantees, each.table) for name, each in enforced.items()}
    write_guarantee_tables(run.artifacts, run.date, tables, run.store.published(before=run.date))
    return enforced


def _shelf_examples(run: Run, catalogue: Catalogue, exposure: pd.DataFrame) -> dict[str, Example]:
    """Returns a list of each shelf that is not for users: the longest among a few.

    On a shelf for items, those few are the best sellers.
    """
    items, examples = catalogue.with_untrained.items, {}
    for name, shelf in run.pipeline.shelves.items():
        if shelf.for_ == USER:
            continue
        keys = row_keys(shelf, catalogue, read_attributes(run))
        if shelf.for_ == ITEM:
            rows = exposure["events"][exposure["on_offer"]].nlargest(EXAMPLE_POOL).index.to_numpy()
        else:
            rows = np.arange(min(len(keys), EXAMPLE_POOL))
        lists = _read_shelf_lists(run, name, rows)
        lengths = [len(lists.get(row, ())) for row in rows.tolist()]
        if any(lengths):
            row = rows[np.argmax(lengths)]
            subject = keys[row]
            if shelf.for_ == ITEM and (title := titles_or_ids(items)[row]) != subject:
                subject = f"{title} ({subject})"
            examples[name] = Example(subject, entries_of(catalogue, np.array(lists[row])))
    return examples


def _lookup(run: Run, summary: RunSummary, catalogue: Catalogue, exposure: pd.DataFrame) -> Lookup:
    list_counts = {name: int(summary.figures[name].exposure["lists"]) for name in run.shelves}
    item_shelves = {
        name: partial(_read_shelf_lists, run, name)
        for name, shelf in run.shelves.items()
        if shelf.for_ == ITEM
    }
    return build_lookup(catalogue, exposure, list_counts, item_shelves)


def _read_shelf_lists(run: Run, shelf: str, rows: Array) -> dict[int, list[int]]:
    """Reads the top of a shelf's lists for these rows, which number items or a column's values."""
    is_wanted = pc.field("user").isin(pa.array(rows, pa.int32()))
    table = run.final_fold.shelf(shelf).lists.read_table(
        columns=["user", "items"], filters=is_wanted
    )
    tops = pc.list_slice(table["items"], 0, SHOWN_ITEMS)
    return dict(zip(table["user"].to_pylist(), tops.to_pylist(), strict=True))


def _earlier_nights(run: Run, is_published: bool) -> list[RunFigures]:
    """Returns the published nights, oldest first. A run that publishes replaces its own date's."""
    end = run.date if is_published else run.date + dt.timedelta(1)
    versions = list(islice(run.store.published(before=end), OVER_TIME_DATES - 1))
    return [_figures_of(version) for version in reversed(versions)]


def _figures_of(version: Version) -> RunFigures:
    manifest = version.manifest
    return _figures(
        version.date, manifest, manifest.config, manifest.code_version, is_published=True
    )


def _figures(
    date: dt.date,
    results: RunSummary | Manifest,
    config: StoredConfig,
    release: str,
    is_published: bool,
) -> RunFigures:
    metrics = results.metrics | ({LIVE: results.live_score.metrics} if results.live_score else {})
    exposure = {BASE: results.base_exposure, LAST_STEP: results.exposure}
    return RunFigures(date, results.counts, metrics, config, is_published, release, exposure)
