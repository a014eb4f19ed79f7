"""Checks the lists, and compares the run with the version before it."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd
from pyspark.sql import SparkSession

from evenhand.pipeline import trials
from evenhand.pipeline.items import used_item_ids
from evenhand.pipeline.results import GateResult, IngestResult, RunSummary
from evenhand.pipeline.run import Run
from evenhand.publish.files import MAIN
from evenhand.publish.stored_config import describe_changes
from evenhand.publish.versions import VersionStore
from evenhand.results import ListStats, StageResult
from evenhand.runs.checking import check_lists
from evenhand.runs.pinned import read_pinned_items
from evenhand.store.exposure import exposure_table
from evenhand.store.gate import FAULTS, decide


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
