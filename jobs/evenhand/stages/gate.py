"""Checks the lists, and compares the run with the version before it."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd
from pyspark.sql import SparkSession

from evenhand.publishing import intent
from evenhand.results import Figures, Note
from evenhand.runs.checking import check_lists
from evenhand.runs.log_items import used_item_ids
from evenhand.runs.pinned import read_catalogue_file
from evenhand.runs.results import Ingested, Judged, Summary
from evenhand.runs.run import Run
from evenhand.store.exposure import exposure_table
from evenhand.store.files import MAIN
from evenhand.store.gate import FAULTS, decide
from evenhand.store.settings import in_brief
from evenhand.store.versions import Store


def gate(spark: SparkSession, run: Run) -> Judged:
    found = check_lists(spark, run)
    main = found[MAIN]
    note = Note(**dict(main.figures))
    note.counts = {x: main.counts.get(x, 0) for x in ("recommendations", "users_served")}
    faults = dict(main.counts)
    for name in run.pipeline.shelves:
        own = Counter(found[name].counts)
        counts = {"recommendations": own["recommendations"], "lists_served": own["users_served"]}
        note.shelves[name] = found[name].figures.joined(Figures(counts=counts))
        faults |= {f"{name}/{fault}": own[fault] for fault in FAULTS}
    lists = {name: checked.lists_by_item for name, checked in found.items()}
    run.exposure.write_table(exposure_table(run.final.read_catalogue(), run.recipe.rules, lists))
    if (items_file := read_catalogue_file(run)) is not None:
        note.counts["items_on_offer"] = items_on_offer(used_item_ids(run), items_file)
    judged = judge(run, Summary.of([*run.summary().results, note]), faults)
    return judged.model_copy(update=dict(note) | {"warnings": judged.warnings})


def judge(run: Run, summary: Summary, faults: Mapping[str, int]) -> Judged:
    """The gate's verdict, and whether the run ends as a trial."""
    store = Store(run.root)
    newest = summary.get(Ingested).newest_event
    verdict = decide(store, run.pipeline, run.date, newest, summary, faults, run.force)
    if lost := intent.first_night_lost(run):
        verdict.reasons.append(
            f"A run with such settings left {lost} without lists too, as they make it an "
            f"experiment ({in_brief(intent.experiment(run))}). If these runs are meant to go "
            "live, give them --publish; if not, --no-publish."
        )
    # On a date without lists, a scheduler must hear of an experiment that the gate refuses.
    is_harmless = verdict.passed or store.standing(run.date) is not None
    is_trial = not run.publish or (is_harmless and bool(intent.experiment(run)))
    warnings = verdict.skipped + [f"Waived by --force: {text}" for text in verdict.waived]
    if is_trial:
        warnings += [f"The gate would refuse these lists: {text}" for text in verdict.reasons]
    return Judged(warnings=warnings, gate=verdict, trial=is_trial)


def items_on_offer(log_ids: pd.Series, items_file: pd.DataFrame) -> int:
    """How many of the log's items the file lists, and does not mark as unavailable."""
    if "available" in items_file:
        items_file = items_file[items_file["available"].eq(True).fillna(False).astype(bool)]
    return int(log_ids.isin(items_file["id"]).sum())
