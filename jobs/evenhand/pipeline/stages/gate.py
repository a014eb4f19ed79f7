"""Checks the lists, and compares the run with the version before it.

Stops a run that could never go live as soon as ingest ends, before it has trained.

Runs the gate's checks on the main list and every shelf, and counts exposure, in one pass.
"""

import datetime as dt
import difflib
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.event_roles import without_interests
from evenhand.errors import GateError, InputError
from evenhand.metrics.accuracy import ACCURACY
from evenhand.metrics.exposure import ExposureCounter
from evenhand.metrics.list_stats import ListStats
from evenhand.pipeline import attempts, trials
from evenhand.pipeline.folds import open_log
from evenhand.pipeline.items import log_item_ids, used_item_ids
from evenhand.pipeline.pinned import items_fingerprint, read_pinned_items
from evenhand.pipeline.results import GateResult, IngestResult, RunSummary, StageResult
from evenhand.pipeline.run import Run
from evenhand.publish import live
from evenhand.publish.gate import FAULTS, decide, rolled_back_reason, stale_feed_reason
from evenhand.publish.list_checks import ListCheck
from evenhand.publish.manifest import Manifest
from evenhand.publish.status import what_was_live
from evenhand.publish.stored_config import changed_settings, describe_changes, redacted_config
from evenhand.publish.versions import VersionStore
from evenhand.publish.writing import exposure_table
from evenhand.recommend.shelves import ITEM, MAIN, USER
from evenhand.report.wording import METRIC_TERMS
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, Totals, as_bytes, map_blocks, sum_blocks
from evenhand.spark.parquet import read_parquet, select_columns
from evenhand.spark.ragged import Array, Ragged


def gate(spark: SparkSession, run: Run) -> GateResult:
    found = check_lists(spark, run)
    main = found[MAIN]
    note = StageResult(**dict(main.figures))
    note.counts = {x: main.counts.get(x, 0) for x in ("recommendations", "users_served")}
    faults = dict(main.counts)
    for name in run.pipeline.shelves:
        own = Counter(found[name].counts)
        counts = {"recommendations": own["recommendations"], "lists_served": own["users_served"]}
        note.shelves[name] = found[name].figures.joined(ListStats(counts=counts))
        faults |= {f"{name}/{fault}": own[fault] for fault in FAULTS}
    lists = {name: checked.lists_by_item for name, checked in found.items()}
    run.exposure.write_table(exposure_table(run.final.read_catalogue(), run.recipe.rules, lists))
    if (items_file := read_pinned_items(run)) is not None:
        note.counts["items_on_offer"] = items_on_offer(used_item_ids(run), items_file)
    judged = gate_result(run, RunSummary.of([*run.summary().results, note]), faults)
    return judged.model_copy(update=dict(note) | {"warnings": judged.warnings})


def gate_result(run: Run, summary: RunSummary, faults: Mapping[str, int]) -> GateResult:
    """The gate's verdict, and whether the run ends as a trial."""
    store = VersionStore(run.root)
    newest = summary.get(IngestResult).newest_event
    verdict = decide(store, run.pipeline, run.date, newest, summary, faults, run.force)
    if lost := trials.first_night_lost(run):
        verdict.reasons.append(
            f"A run with such settings left {lost} without lists too, as they make it an "
            f"experiment ({describe_changes(trials.trial_settings(run))}). If these runs are meant to go "
            "live, give them --publish; if not, --no-publish."
        )
    # On a date without lists, a scheduler must hear of an experiment that the gate refuses.
    is_harmless = verdict.passed or store.published_for(run.date) is not None
    is_trial = not run.publish or (is_harmless and bool(trials.trial_settings(run)))
    warnings = verdict.skipped + [f"Waived by --force: {text}" for text in verdict.waived]
    if is_trial:
        warnings += [f"The gate would refuse these lists: {text}" for text in verdict.reasons]
    return GateResult(warnings=warnings, gate=verdict, trial=is_trial)


def items_on_offer(log_ids: pd.Series, items_file: pd.DataFrame) -> int:
    """How many of the log's items the file lists, and does not mark as unavailable."""
    if "available" in items_file:
        items_file = items_file[items_file["available"].eq(True).fillna(False).astype(bool)]
    return int(log_ids.isin(items_file["id"]).sum())


# Every metric that a run can have. Some need coordinates, ratings or a step that changes the lists.
METRICS = (
    *METRIC_TERMS,
    *(f"{metric}_change{end}" for metric in ACCURACY for end in ("", "_low", "_high")),
    *("reranked_ndcg_change", "user_coverage", "rmse", "mae", "nmae"),
)


def check_before_training(run: Run, now: dt.datetime) -> None:
    """Raises for whatever would refuse the run however good its lists were.

    A trial publishes nothing, so only a mistake in its settings stops it.
    """
    if attempts.has_begun(run):
        return
    _require_known_metrics(run.pipeline)
    if trials.is_trial(run):
        return
    store = VersionStore(run.root)
    if run.requested_date is None and not run.force:
        _require_news(run, now.astimezone(run.pipeline.zone).date())
    _require_recent_events(run)
    if not run.force and (refusal := rolled_back_reason(store, run.date)):
        raise GateError(f"{refusal} {what_was_live(store)}")
    live.require_ownership(run.pipeline, run.take_over)


def _require_known_metrics(pipeline: Pipeline) -> None:
    """Raises if a floor or a ceiling of the gate names a metric that no run measures."""
    lengths = {"": pipeline.k} | {
        f"{x}/": own.k or pipeline.k for x, own in pipeline.shelves.items()
    }
    known = [
        f"{shelf}{metric}{suffix}"
        for shelf, k in lengths.items()
        for metric in METRICS
        for suffix in ("", f"_at_{k}")
    ]
    for kind, bounds in (("floors", pipeline.gate.floors), ("ceilings", pipeline.gate.ceilings)):
        for name in bounds:
            if name not in known:
                (closest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
                raise InputError(f"gate.{kind}: {name} is not a metric (did you mean {closest}?).")


def _require_recent_events(run: Run) -> None:
    """Raises if the run's date lies so long after the newest event that not even forcing helps."""
    newest = run.summary().get(IngestResult).newest_event
    if newest and (silence := stale_feed_reason(run.pipeline, run.date, newest, force=True)):
        raise GateError(
            f"{run.date} cannot be published, because its lists would keep the days before it "
            f"from going live. {silence} Mend the feed, give --date "
            f"{newest.astimezone(run.pipeline.zone).date()}, or raise that setting."
        )


def _require_news(run: Run, today: dt.date) -> None:
    """Raises if the log has long been silent, and the run would only repeat published lists.

    A run without a date takes that of the newest event, so the gate cannot see its feed stop.
    """
    store, ingested = VersionStore(run.root), run.summary().get(IngestResult)
    version = store.published_for(run.date)
    if version is None or store.is_sync_pending():
        return
    if (silence := stale_feed_reason(run.pipeline, today, ingested.newest_event)) and not (
        _has_news(ingested, version.manifest)
        or _has_new_items_for_an_old_log(run, ingested, version.manifest)
        or changed_settings(version.manifest.config, redacted_config(run.pipeline))
    ):
        raise GateError(
            f"No event has come since {run.date} was published. {silence} {what_was_live(store)} "
            f"To make that day's lists again, give --date {run.date}."
        )


def _has_news(ingested: IngestResult, published: Manifest) -> bool:
    """Whether the log has other events, or has had its rows corrected."""
    if _usable_rows(ingested.counts) != _usable_rows(published.counts):
        return True
    before, now = published.input.get("fingerprint"), ingested.input.fingerprint
    return before != now and ingested.counts["rows"] == published.counts.get("rows")


def _has_new_items_for_an_old_log(run: Run, ingested: IngestResult, published: Manifest) -> bool:
    """Whether the items file has changed, and the log was old already when its date first ran.

    Beside a feed that has stopped, a catalogue that is still exported each night is no news.
    """
    first_run = VersionStore(run.root).versions(run.date)[-1].manifest.started
    first_day = first_run.astimezone(run.pipeline.zone).date()
    was_old = stale_feed_reason(run.pipeline, first_day, ingested.newest_event)
    return bool(was_old) and items_fingerprint(run) != published.items_fingerprint


def _usable_rows(counts: Mapping[str, int]) -> int:
    unused = sum(counts.get(kind, 0) for kind in ("filtered", "rejected", "later"))
    return counts.get("rows", 0) - unused


class CheckedLists(NamedTuple):
    # What `ListCheck` counts.
    counts: Totals
    figures: ListStats
    # For each numbered item, how many of the lists hold it.
    lists_by_item: Array


def check_lists(spark: SparkSession, run: Run) -> dict[str, CheckedLists]:
    """Checks and counts each shelf's lists, by name, and the main ones under `MAIN`."""
    catalogue, log_ids = run.final.read_catalogue(), log_item_ids(run)
    seen = _seen_items(open_log(spark, run).timelines)
    recipes, checks, frames = run.recipes, [], []
    counter = ExposureCounter.of(catalogue)
    for number, (name, recipe) in enumerate(recipes.items()):
        files = run.final if name == MAIN else run.final.shelf(name)
        for_ = USER if name == MAIN else run.pipeline.shelves[name].for_
        rows = read_parquet(spark, files.lists, schema=tables.LISTS)
        rows = rows.withColumn("rows", F.count("*").over(Window.partitionBy("user")))
        if for_ == USER:
            rows, seen_ids = seen.join(rows.hint("shuffle_hash"), "user", "right"), log_ids
        else:
            nothing = F.lit(None).cast("binary")
            rows, seen_ids = rows.withColumn("seen", nothing), catalogue.with_untrained.items["id"]
        rows = rows.withColumn("is_item", F.lit(for_ == ITEM))
        frames.append(rows.withColumn("shelf", F.lit(number)))
        checks.append(ListCheck.of(catalogue, seen_ids, recipe.rules, recipe.k))

    def count(block: Block) -> Totals:
        # An item has "seen" only itself, under the catalogue's own number.
        own = Ragged.from_lengths(block["is_item"], block["user"][block["is_item"]])
        block = Block.of(block.columns | {"seen": block.unpacked("seen", np.int32).joined(own)})
        totals: Totals = {}
        for number in np.unique(block["shelf"]).tolist():
            rows = block.where(block["shelf"] == number)
            totals |= {(number, "check", key): x for key, x in checks[number](rows).items()}
            totals |= {(number, "exposure", key): x for key, x in counter.totals(rows).items()}
        return totals

    found = sum_blocks(reduce(DataFrame.unionByName, frames), count)

    def checked(number: int) -> CheckedLists:
        counts, exposure = (
            {key[2]: amount for key, amount in found.items() if key[:2] == (number, kind)}
            for kind in ("check", "exposure")
        )
        return CheckedLists(counts, counter.figures(exposure), counter.lists_by_item(exposure))

    return {name: checked(number) for number, name in enumerate(recipes)}


def _seen_items(timelines: DataFrame) -> DataFrame:
    """Each `user` with the items of their goals and dislikes, packed as the column `seen`."""

    def packed(block: Block) -> Columns:
        items = block.ragged("items")
        is_seen = without_interests(block, np.ones(len(items.values), bool))
        return {"seen": as_bytes(items.where(is_seen))}

    read = (name for name in ("user", "items", "interests") if name in timelines.columns)
    return map_blocks(select_columns(timelines, *read), packed, "user int, seen binary")
