"""Gathers what the run found, and writes its HTML report."""

import datetime as dt
from dataclasses import replace
from importlib.metadata import version as installed
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from evenhand.logs.data_docs import FOLDER, RESULT
from evenhand.logs.findings import Finding, findings
from evenhand.metrics.evaluation import Evaluation
from evenhand.report.content import Quality, Report
from evenhand.report.exposure import Exposure
from evenhand.report.names import cause_name, override_name, split_name, step_names, trend_name
from evenhand.report.page import render
from evenhand.report.samples import POOL_USERS, Sample, pick_samples
from evenhand.report.status import Status
from evenhand.report.trend import LIVE, Day
from evenhand.results import Metrics, Note
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.results import Chained, Judged, Summary, Trained
from evenhand.runs.run import Run
from evenhand.spark.blocks import Block
from evenhand.stages.evaluate import read_evaluation
from evenhand.storage import Location
from evenhand.store.manifest import Manifest
from evenhand.store.secrets import public_config, redacted
from evenhand.store.versions import Store, Version

TREND_DATES = 60


def report(spark: SparkSession, run: Run) -> Note:
    summary = run.summary()
    judged, chained = summary.get(Judged), summary.get(Chained)
    is_trial, reasons = judged.trial, redacted(judged.gate.reasons)
    day = this_day(run, is_published=not (is_trial or reasons))
    _, *chain = chained.labels
    recipe = run.recipe.but(rerank=chained.chain)
    steps = step_names(recipe)
    names = steps[:1] + [f"+ {name}" for name in steps[1:]]
    facts = {"Model": run.pipeline.model.title, "Re-ranking": " → ".join(steps) or "none"}
    facts["Trending"] = trend_name(run.final.read_catalogue().half_life_days)
    trained = summary.find(Trained)
    shared = run_report(run, read_evaluation(run), after=chain[-1])
    content = replace(
        shared,
        cause=cause_name(recipe),
        chain=chain,
        facts=shared.facts | facts,
        names=dict(zip(chain[1:], names, strict=True)),
        status=Status.of_run(day, live_day(run), is_trial, reasons),
        budget=chained.budget,
        live=summary.live_score,
        auto=trained.auto if trained else None,
        shelves=summary.shelf_rows(run.pipeline, run.date),
        exposure=_exposure(run),
        samples=samples(run.final, run.final.lists, before="base", after="items"),
        trend=_trend(run, day),
    )
    write_report(run, content)
    return Note()


def run_report(run: Run, evaluation: Evaluation | None, after: str) -> Report:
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
        warnings=redacted(summary.warnings),
        quality=Quality(counts, _checks(run)),
    )


def write_report(run: Run, content: Report) -> Location:
    target = run.artifacts / "report.html"
    target.write_bytes(render(content).encode())
    return target


def samples(fold: FoldFiles, lists: Location, before: str, after: str) -> list[Sample]:
    """A few users' lists, from the columns `before` and `after` of `lists`.

    They are picked among the first users, whom Parquet's statistics find without Spark.
    """

    def first_users(folder: Location, *columns: str) -> pa.Table:
        wanted = list({"user", *columns})
        return folder.read_table(columns=wanted, filters=[("user", "<", POOL_USERS)])

    listed = first_users(lists, before, after).sort_by("user")
    pool = {"before": listed[before], "after": listed[after]}
    histories = first_users(fold.histories, "history")
    pool["history"] = histories["history"].take(pc.index_in(listed["user"], histories["user"]))
    block = Block.of({name: column.combine_chunks() for name, column in pool.items()})
    return pick_samples(block, fold.read_catalogue())


def this_day(run: Run, is_published: bool = False) -> Day:
    summary, config = run.summary(), public_config(run.pipeline)
    release = installed("evenhand")
    return Day(run.date, summary.counts, _metrics(summary), config, is_published, release)


def live_day(run: Run) -> Day | None:
    live = Store(run.root).live()
    return _day_of(live) if live else None


def _exposure(run: Run) -> Exposure | None:
    if not run.exposure.exists():
        return None
    items, counts = run.final.read_catalogue().widened.items, run.exposure.read_table().to_pandas()
    return Exposure.of(items, counts, run.pipeline.item_columns())


def _trend(run: Run, day: Day) -> list[Day]:
    """The published days up to this run, which replaces its date's version if it publishes."""
    end = run.date if day.is_published else run.date + dt.timedelta(1)
    earlier = islice(Store(run.root).published(before=end), TREND_DATES - 1)
    return [*reversed(list(map(_day_of, earlier))), day]


def _day_of(version: Version) -> Day:
    manifest = version.manifest
    return Day(
        version.date,
        manifest.counts,
        _metrics(manifest),
        manifest.config,
        release=manifest.code_version,
    )


def _metrics(night: Summary | Manifest) -> dict[str, Metrics]:
    return night.metrics | ({LIVE: night.live_score.metrics} if night.live_score else {})


def _checks(run: Run) -> list[Finding]:
    result = run.artifacts / FOLDER / RESULT
    return findings(result.read_json()) if result.exists() else []
