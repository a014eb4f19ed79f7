"""The stage `ingest`: reads the log, the items and the users, and freezes them for later stages."""

import datetime as dt
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import instant_of
from evenhand.ingest.items import ItemsFile, read_items_file
from evenhand.ingest.settings import ItemsSettings, UsersSettings
from evenhand.ingest.sources.base import FROZEN_INPUT_FILE, IngestRequest, Source
from evenhand.ingest.sources.row_sources import open_snapshot
from evenhand.ingest.users import read_users_file, read_users_table
from evenhand.pipeline.results import IngestResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import ITEMS, USERS_FILE_ATTRIBUTES, source_of
from evenhand.pipeline.trials import is_trial
from evenhand.spark.parquet import FileTableStore
from evenhand.spark.tasks import Workers

# One bad row is a large share of a small items file, so this many never stop a run.
FEW_REJECTED_ITEMS = 10


def ingest(spark: SparkSession, run: Run) -> IngestResult:
    return ingest_with(Workers(spark), run, dt.datetime.now(dt.UTC))


def ingest_with(workers: Workers, run: Run, now: dt.datetime) -> IngestResult:
    """Like `ingest`, with the workers and the clock given. Files without SQL need no Spark."""
    source = source_of(run)
    stats = source.ingest(_request(workers, run, now))
    newest = stats.counted.newest if run.pipeline.source.has_times else None
    result = IngestResult(
        counts=stats.counts(),
        warnings=stats.warnings,
        date=stats.date,
        newest_event=None if newest is None else instant_of(newest),
        columns=stats.schema.columns,
        recognised=list(stats.schema.recognised),
        rejected_rows=str(stats.rejected_folder) if stats.counted.rejected else None,
        **stats.inputs,
    )
    if run.pipeline.items:
        _copy_items(workers.spark, run, run.pipeline.items, source, result)
    if run.pipeline.users:
        _copy_users(workers.spark, run, run.pipeline.users, source, result)
    return result


def _request(workers: Workers, run: Run, now: dt.datetime) -> IngestRequest:
    date, frozen = run.requested_date, run.work / FROZEN_INPUT_FILE
    if not date and frozen.exists():
        # A retry keeps the date that the first try chose.
        date = dt.date.fromisoformat(frozen.read_json()["date"])
    live = run.store.live()
    is_backfill = bool(live and run.requested_date and run.requested_date < live.date)
    overrides_the_log = any(key.strip().startswith(("source", "timezone")) for key in run.overrides)
    return IngestRequest(
        workers,
        now,
        date,
        run.pipeline.validation,
        is_production=lambda day: not (is_backfill or is_trial(replace(run, requested_date=day))),
        may_start_archive=not (live or overrides_the_log),
    )


def _copy_items(
    spark: SparkSession | None,
    run: Run,
    settings: ItemsSettings,
    source: Source,
    result: IngestResult,
) -> None:
    """Reads the items file or table into the run's work folder, and adds to the `result`."""
    table_rows = None
    if settings.is_table:
        assert spark
        snapshot = open_snapshot(spark, settings)
        table_rows = snapshot.first_rows(limits.MAX_ITEMS + 1)
        result.input.items_snapshot = snapshot.id
    items = read_items_file(
        settings,
        table_rows,
        log_items=source.sample_ids(spark, "item"),
        log_has_titles=bool(source.frozen.source.columns.title),
        date=result.date,
    )
    (run.work / ITEMS).write_table(pa.Table.from_pandas(items.items, preserve_index=False))
    result.recognised += items.recognised
    if warning := _store_rejected_items(run, items):
        result.counts["rejected_items"] = len(items.rejected)
        result.warnings.append(warning)


def _copy_users(
    spark: SparkSession | None,
    run: Run,
    settings: UsersSettings,
    source: Source,
    result: IngestResult,
) -> None:
    """Reads the users file or table into the run's work folder, and adds to the `result`."""
    erased = ErasedUsers.read(run.root)
    if settings.is_table:
        assert spark
        snapshot, store = open_snapshot(spark, settings), FileTableStore(spark, run.work)
        users = read_users_table(settings, snapshot, source, erased, store)
    else:
        users = read_users_file(settings, source, spark, erased, run.work)
    (run.work / USERS_FILE_ATTRIBUTES).write_json(users.schema.attributes)
    result.recognised += users.schema.recognised
    result.warnings += users.warnings(run.pipeline.validation.max_rejected)


def _store_rejected_items(run: Run, items: ItemsFile) -> str | None:
    """Writes the rejected rows where the user can look at them, and returns a warning about them.

    Raises:
        InputError: They are more than `validation.max_rejected` allows.
    """
    file, rejected = run.root / "rejected-items.jsonl", items.rejected
    if rejected.empty:
        file.delete()
        return None
    file.write_bytes(rejected.to_json(orient="records", lines=True, force_ascii=False).encode())
    message = (
        f"{len(rejected):,} of {items.rows:,} rows of {items.settings.address} were rejected, the "
        f"first because {rejected['reason'].iloc[0]}. They are in {file}."
    )
    if len(rejected) > max(run.pipeline.validation.max_rejected * items.rows, FEW_REJECTED_ITEMS):
        raise InputError(message)
    return message
