"""Puts a run before the gate of `publish/gate.py`: once after ingest, and once with its lists."""

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from pyspark.sql import SparkSession

from evenhand.pipeline import trials
from evenhand.pipeline.attempts import has_open_attempt
from evenhand.pipeline.folds import open_log
from evenhand.pipeline.items import log_item_ids, used_item_ids
from evenhand.pipeline.results import (
    GateResult,
    IngestResult,
    RerankResult,
    RunSummary,
    StageResult,
)
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import items_fingerprint, read_items_copy
from evenhand.publish.gate import (
    RunInput,
    decide,
    require_known_metrics,
    require_new_input,
    require_publishable_date,
)
from evenhand.publish.list_checks import CheckedLists, check_lists, count_items_in_stock
from evenhand.publish.stored_config import describe_changes
from evenhand.publish.sync import prepare_to_sync
from evenhand.publish.writing import ShelfLists, exposure_table
from evenhand.recommend.shelves import USER, guarantees_section
from evenhand.spark import tables
from evenhand.spark.parquet import read_in_jvm


def check_before_training(run: Run, now: dt.datetime) -> None:
    """Raises for whatever would refuse the run however good its lists were.

    A trial publishes nothing, so only a mistake in its settings stops it. A run that has opened
    its attempt has passed these checks already.
    """
    if has_open_attempt(run):
        return
    pipeline = run.pipeline
    require_known_metrics(pipeline)
    if trials.is_trial(run):
        return
    ingested = run.summary().get(IngestResult)
    if run.requested_date is None and not run.force:
        run_input = RunInput(
            ingested.newest_event,
            ingested.counts,
            ingested.input.fingerprint,
            partial(items_fingerprint, run),
        )
        today = now.astimezone(pipeline.zone).date()
        require_new_input(run.store, pipeline, run.date, today, run_input)
    require_publishable_date(run.store, pipeline, run.date, ingested.newest_event, run.force)
    prepare_to_sync(pipeline, run.take_over)


def gate(spark: SparkSession, run: Run) -> GateResult:
    """Checks the finished lists and counts their exposure, and then has the gate decide."""
    catalogue, timelines = run.final_fold.read_catalogue(), open_log(spark, run).timelines
    checked = check_lists(finished_lists(spark, run), catalogue, timelines, log_item_ids(run))
    lists_by_item = {name: shelf.lists_by_item for name, shelf in checked.items()}
    run.exposure_path.write_table(exposure_table(catalogue, run.recipe.rules, lists_by_item))

    counted = StageResult.from_shelves({name: shelf.stats for name, shelf in checked.items()})
    if (items_file := read_items_copy(run)) is not None:
        counted.counts["items_on_offer"] = count_items_in_stock(used_item_ids(run), items_file)
    summary = RunSummary.of([*run.summary().results, counted])
    faults = {name: shelf.faults for name, shelf in checked.items()}
    result = gate_result(run, summary, faults, list(_broken_guarantees(summary, checked)))
    counted.warnings = result.warnings
    return GateResult(**dict(counted), gate=result.gate, trial=result.trial)


def _broken_guarantees(summary: RunSummary, checked: Mapping[str, CheckedLists]) -> Iterator[str]:
    """Names each guarantee that the gate's own count finds broken, with what the solver said."""
    for name, shelf in checked.items():
        for key, missed in shelf.broken_guarantees.items():
            outcomes = summary.get(RerankResult).all_guarantees[name].outcomes
            unmet = next(outcome.unmet for outcome in outcomes if outcome.key == key)
            unmet = unmet or f"does not hold on the finished lists: {missed:,} miss it."
            yield f"{guarantees_section(name)}.{key} {unmet}"


def finished_lists(spark: SparkSession, run: Run, reasons: bool = False) -> dict[str, ShelfLists]:
    """Opens each shelf's lists. With `reasons`, those for users have the column `because`."""
    shelves = {}
    for name, recipe in run.recipes.items():
        shelf = run.shelves[name]
        has_reasons = reasons and shelf.for_ == USER
        schema = f"{tables.LISTS}, {tables.BECAUSE}" if has_reasons else tables.LISTS
        lists = read_in_jvm(spark, run.final_fold.shelf(name).lists, schema=schema)
        shelves[name] = ShelfLists(shelf, recipe, lists)
    return shelves


def gate_result(
    run: Run,
    summary: RunSummary,
    faults: Mapping[str, Mapping[str, int]],
    broken_guarantees: Sequence[str] = (),
) -> GateResult:
    """Returns the gate's verdict on a run with these results, and whether it ends as a trial."""
    newest_event = summary.get(IngestResult).newest_event
    verdict = decide(
        run.store,
        run.pipeline,
        run.date,
        newest_event,
        summary.figures,
        faults,
        run.force,
        broken_guarantees,
    )
    trial_settings = trials.trial_settings(run)
    if unpublished_date := trials.earlier_date_left_unpublished(run):
        verdict.reasons.append(
            f"{unpublished_date} was not published either, because these settings make the run a "
            f"trial ({describe_changes(trial_settings)}). Add --publish if these runs are meant to "
            "go live, and --no-publish if they are not."
        )
    # If the gate refuses the lists of a date that has none, a scheduler must hear of it. So such a
    # run ends as a refusal, even if it began as a trial.
    scheduler_must_hear = not verdict.passed and run.store.published_for(run.date) is None
    ends_as_trial = not run.publish or (bool(trial_settings) and not scheduler_must_hear)

    warnings = verdict.skipped + [f"Waived by --force: {text}" for text in verdict.waived]
    if ends_as_trial:
        warnings += [f"The gate would refuse these lists: {text}" for text in verdict.reasons]
    return GateResult(warnings=warnings, gate=verdict, trial=ends_as_trial)
