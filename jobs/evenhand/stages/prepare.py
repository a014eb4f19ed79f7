"""Numbers the ids, groups the events by user, and writes each fold's histories and catalogue."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand import tables
from evenhand.config.pipeline import Pipeline
from evenhand.config.training import Split
from evenhand.data import splits
from evenhand.data.census import Census, build_catalogue, fold_numbers, take_census
from evenhand.data.histories import histories
from evenhand.data.ids import number_items, number_users
from evenhand.data.selection import Selection
from evenhand.data.timelines import numbered_events, timelines
from evenhand.errors import InputError
from evenhand.popularity.tail import long_tail
from evenhand.results import Note
from evenhand.spark.files import read_frame, write_frame
from evenhand.stages.caveats import outsized_caveats, protocol_caveats
from evenhand.stages.folds import FoldFiles
from evenhand.stages.ingest import read_events
from evenhand.stages.log_items import describe_items, item_keys
from evenhand.stages.run import Run


def prepare(spark: SparkSession, run: Run) -> Note:
    pipeline = run.pipeline
    grouped = _write_timelines(spark, run)
    described, warnings = describe_items(run)
    selections = _selections(run, grouped, described)
    counts, censuses = take_census(grouped, selections, len(described))
    _check(pipeline, counts, censuses["final"])
    counts["items"] = len(described)
    warnings += outsized_caveats(spark, run, censuses["final"], described)
    warnings += protocol_caveats(pipeline)
    for name, census in censuses.items():
        fold = FoldFiles(run.work / name)
        fold.folder.delete()
        if not census.training_users or (name != "final" and not census.test_events.any()):
            warnings.append(
                f"The split leaves one side of the {name} fold empty, so it is skipped."
            )
            continue
        _write_fold(fold, pipeline, grouped, selections[name], census, described)
        if name == "test":
            counts["training_events"] = int(census.events.sum())
            counts["training_users"] = census.training_users
            counts["training_items"] = int(np.count_nonzero(census.users))
    counts["prepared_events"] = int(censuses["final"].events.sum())
    return Note(counts=counts, warnings=warnings)


def _reads_values(pipeline: Pipeline) -> bool:
    by_model = any(model.input == "value" for model in pipeline.all_models())
    return by_model or pipeline.popularity.popcount.weight == "value"


def _write_timelines(spark: SparkSession, run: Run) -> DataFrame:
    events = read_events(spark, run)
    items = number_items(events, with_titles=bool(run.pipeline.source.columns.title))
    run.items.write_table(items)
    write_frame(number_users(events), run.users)
    grouped = timelines(
        numbered_events(
            events,
            read_frame(spark, run.users, schema=tables.USERS),
            read_frame(spark, run.items, schema=tables.ITEMS),
            _reads_values(run.pipeline),
            run.pipeline.source.type_weights,
            with_dislikes=items["has_dislikes"].to_numpy().any(),
        )
    )
    write_frame(grouped, run.timelines)
    return read_frame(spark, run.timelines)


def _selections(run: Run, grouped: DataFrame, described: pd.DataFrame) -> dict[str, Selection]:
    pipeline, split = run.pipeline, run.pipeline.split
    usable = np.ones(len(described), bool)
    if pipeline.prepare.require_location:
        usable = described["lat"].notna().to_numpy()

    def divided(selection: Selection, by: Split) -> Selection:
        return splits.split(grouped, selection, by, pipeline.zone, pipeline.prepare.window_days)

    final = splits.prepared(grouped, pipeline.prepare, run.end, usable)
    final = replace(final, repeats=pipeline.rules.repeats, item_keys=item_keys(run))
    selections = {"final": final}
    if split.method != "none":
        selections["test"] = divided(final, split)
    if pipeline.compare or any(step.tunes() for step in pipeline.rerank):
        inner = split.model_copy(update={"at": None})
        if split.method == "none":
            inner = Split(method="time" if pipeline.source.has_times else "last_per_user")
        selections["validation"] = divided(selections.get("test", final), inner)
    return selections


def _check(pipeline: Pipeline, counts: dict[str, int], census: Census) -> None:
    if not census.training_users and counts.get("dislikes"):
        raise InputError(
            f"No liked item is left: {counts['dislikes']:,} of {counts['events']:,} events are "
            "dislikes. Check source.dislikes, and the `prepare` filters."
        )
    if not census.training_users:
        raise InputError("No events are left after the `prepare` filters; loosen them.")
    if _reads_values(pipeline) and not census.value_count:
        raise InputError(
            "The model or PopCount is set to read values, but the events have none; "
            "set source.columns.value, or model.input: binary."
        )


def _write_fold(
    fold: FoldFiles,
    pipeline: Pipeline,
    grouped: DataFrame,
    selection: Selection,
    census: Census,
    described: pd.DataFrame,
) -> None:
    catalogue = build_catalogue(census, described)
    head = pipeline.popularity
    catalogue.items["tail"] = long_tail(catalogue.pop, head.head_share, head.head_by)
    inputs = {model.input for model in pipeline.all_models()}
    mean_value = census.value_sum / max(census.value_count, 1)
    frame = histories(grouped, selection, fold_numbers(census), catalogue.size, inputs, mean_value)
    write_frame(frame, fold.histories)
    fold.selection.write_json(selection.to_json())
    fold.write_catalogue(catalogue)
