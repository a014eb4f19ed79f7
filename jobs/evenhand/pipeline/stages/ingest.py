"""Reads what is new in the log, settles the run's date, and pins the parts that it will use."""

import contextlib
import datetime as dt
import hashlib
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand import limits
from evenhand.errors import InputError
from evenhand.home import evenhand_home
from evenhand.ingest.archive.commands import archive_folder, open_archive
from evenhand.ingest.archive.ledger import Archive, TrialCache
from evenhand.ingest.archive.update import entries_at, update
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import EPOCH_DAY, day_number
from evenhand.ingest.items import ItemsFile, read_items_file
from evenhand.ingest.parts import RowCounts
from evenhand.ingest.readers.files import day_in_name, list_files
from evenhand.ingest.sources.files import FileStats, IngestStats, notices
from evenhand.ingest.sources.snapshots import open_snapshot
from evenhand.pipeline.pinned import ITEMS, PIN, pin_table, pinned_settings, read_events
from evenhand.pipeline.results import IngestResult, StageResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.trials import is_trial
from evenhand.publish.versions import VersionStore
from evenhand.spark.tasks import Workers
from evenhand.storage import Location


def ingest(spark: SparkSession, run: Run) -> IngestResult:
    return ingest_with(Workers(spark), run, dt.datetime.now(dt.UTC))


def ingest_with(workers: Workers, run: Run, now: dt.datetime) -> IngestResult:
    """Does the work of `ingest`, with the workers and the clock given, so it needs no Spark."""
    pipeline = run.pipeline
    today = now.astimezone(pipeline.zone).date()
    date = run.requested_date or _date_of_first_try(run)
    if date and date > today:
        raise InputError(f"The date {date} is in the future: it is {today} in {pipeline.timezone}.")
    last_date = date or today - dt.timedelta(1)
    if pipeline.source.is_table:
        assert workers.spark
        stats = pin_table(workers.spark, run, date, last_date, now)
        note = _pin_events(run, stats, date, last_date)
    else:
        with open_archive(pipeline) as archive:
            # Sweeping first frees a disk that a killed run has filled.
            archive.sweep_leftovers(_pinned_by_any_run(run), now)
            try:
                note = _pin_files(workers, run, archive, date, last_date, now)
            finally:
                archive.sweep(_pinned_by_any_run(run), now)
    return pin_items(workers.spark, run, note)


def _pin_files(
    workers: Workers,
    run: Run,
    archive: Archive,
    date: dt.date | None,
    last_date: dt.date,
    now: dt.datetime,
) -> IngestResult:
    pipeline, source = run.pipeline, run.pipeline.source
    listing = list_files(source.address, leave_out=_not_the_log(run))
    erased = ErasedUsers.read(run.root)
    # With the history, these decide the result, so a run that has them all reuses a trial's work.
    inputs = source.model_dump_json(), pipeline.timezone, listing.stamps, erased.fingerprint
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if archive.ledger.trial.key != key:
        archive.discard_trial(now)
    ledger = archive.ledger
    known = ledger.trial.entries or entries_at(source.address, listing, ledger, archive.folder)
    done = update(source, pipeline.timezone, listing, known, archive.folder, erased, now, workers)
    stats = FileStats(done, last_date, archive.folder, pipeline.validation)

    live = VersionStore(run.root).live()
    is_backfill = bool(live and run.requested_date and run.requested_date < live.date)
    dated_run = replace(run, requested_date=date or _default_date(run, stats.everything, last_date))
    is_night = not (is_backfill or is_trial(dated_run))
    reads_otherwise = any(x.strip().startswith(("source", "timezone")) for x in run.overrides)
    warnings = list(notices(done, archive, listing, now, is_night))
    place = {"source": source.address, "folder": archive.folder.address}
    if is_night:
        archive.commit(done.entries_after_a_night(now), has_had_a_night=True, **place)
    elif live or ledger.has_had_a_night or reads_otherwise:
        archive.commit(ledger.entries, trial=TrialCache(key=key, entries=done.entries))
    else:
        # A pipeline that has only been tried so far must not lose the files that rotate meanwhile.
        archive.commit(done.entries, **place)

    note = _pin_events(run, stats, date, last_date)
    note.warnings[:0] = warnings
    note.files_read = done.files_read
    return note


def _default_date(run: Run, everything: RowCounts, last_date: dt.date) -> dt.date:
    """Returns the day of the newest event, or `last_date` if that is earlier."""
    if everything.newest is None or not run.pipeline.source.has_times:
        return last_date
    return min(_instant(everything.newest).astimezone(run.pipeline.zone).date(), last_date)


def _pin_events(
    run: Run,
    stats: IngestStats,
    date: dt.date | None,
    last_date: dt.date,
) -> IngestResult:
    source = run.pipeline.source
    stats.check()
    counted, everything = stats.counted, stats.everything
    if counted.newest is None or everything.newest is None:
        raise _no_events(run, everything, stats.counts()["later"], last_date)

    date = date or _default_date(run, everything, last_date)
    unknown_statuses = (part.unknown_statuses for part in stats.parts)
    stats.mapping.require_known_statuses(unknown_statuses, day_number(date))
    mapping = stats.mapping.with_event_roles((part.types for part in stats.parts), day_number(date))
    pin = {"date": date.isoformat(), "parts": stats.events_files, "events": counted.events}
    recognised = mapping.source.model_dump(mode="json", exclude_defaults=True)
    (run.work / PIN).write_json(pin | {"guests": stats.guests_files, "source": recognised})
    return IngestResult(
        counts=stats.counts(),
        warnings=stats.warnings(),
        date=date,
        newest_event=_instant(counted.newest) if source.has_times else None,
        columns=mapping.columns,
        recognised=list(mapping.recognised),
        rejected_rows=str(stats.rejected_rows) if counted.rejected else None,
        **stats.inputs(),
    )


def _not_the_log(run: Run) -> list[Location]:
    """What to skip in the log's folder: the home, and an items file that is no daily file."""
    items = run.pipeline.items
    is_apart = items and items.path and not day_in_name(Location.of(items.address).name)
    return [evenhand_home(), *([Location.of(items.address)] if items and is_apart else [])]


def _instant(microseconds: int) -> dt.datetime:
    return dt.datetime.combine(EPOCH_DAY, dt.time(), dt.UTC) + dt.timedelta(
        microseconds=microseconds
    )


def _date_of_first_try(run: Run) -> dt.date | None:
    pin = run.work / PIN
    return dt.date.fromisoformat(pin.read_json()["date"]) if pin.exists() else None


def _pinned_by_any_run(run: Run) -> Iterator[str]:
    for work in run.work.parent.children():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            pin = (work / PIN).read_json()
            yield from (*pin["parts"], *pin.get("guests", ()))


def _no_events(run: Run, everything: RowCounts, later: int, last_date: dt.date) -> InputError:
    path = run.pipeline.source.address
    if everything.oldest is not None:
        first = _instant(everything.oldest).astimezone(run.pipeline.zone).date()
        return InputError(
            f"{path} has no events up to {last_date}: its first is on {first}, "
            "so give that day or a later one as --date."
        )
    if run.pipeline.source.is_table and (later or not everything.rows):
        # A table has skipped the rows that would tell more.
        passing = " that pass source.filter" if run.pipeline.source.filter else ""
        return InputError(f"{path} has no events up to {last_date}{passing}.")
    if everything.filtered:
        return InputError(
            f"source.filter leaves no event of the {everything.rows:,} rows in {path}."
        )
    return InputError(f"{path} has no usable rows.")


# So many events show which column of the items file holds the log's ids.
SAMPLE_EVENTS = 20_000
# One bad row is a large share of a small catalogue, so this many never stop a run.
FEW_REJECTED = 10


def pin_items(spark: SparkSession | None, run: Run, ingested: IngestResult) -> IngestResult:
    """Reads the items file into the run's work folder, and adds what it found to ingest's result.

    The events must be pinned already. Only a table needs `spark`.
    """
    if not (settings := run.pipeline.items):
        return ingested
    fetched = None
    if settings.is_table:
        assert spark
        snapshot = open_snapshot(spark, settings)
        fetched = snapshot.first_rows(limits.MAX_ITEMS + 1)
        ingested.input.items_snapshot = snapshot.id
    found = read_items_file(
        settings,
        fetched,
        log_items=_sampled_items(spark, run),
        log_has_titles=bool(pinned_settings(run).columns.title),
        date=ingested.date,
    )
    (run.work / ITEMS).write_table(pa.Table.from_pandas(found.items, preserve_index=False))
    added = dict(ingested.merged(_keep_rejected(run, found)))
    return ingested.model_copy(
        update=added | {"recognised": [*ingested.recognised, *found.recognised]}
    )


def first_item_ids(events: DataFrame) -> pd.Series:
    """The item ids of the first events, by which the items file's id column is recognised."""
    rows = events.select("item").limit(SAMPLE_EVENTS).collect()
    return pd.Series([row["item"] for row in rows], dtype=object)


def _sampled_items(spark: SparkSession | None, run: Run) -> pd.Series:
    """The item ids of some of the pinned events."""
    if run.pipeline.source.is_table:
        assert spark
        return first_item_ids(read_events(spark, run))
    ids: list[str] = []
    for part in reversed((run.work / PIN).read_json()["parts"]):
        items = (archive_folder(run.pipeline) / part).read_table(columns=["item"])["item"]
        ids += items[:SAMPLE_EVENTS].to_pylist()
        if len(ids) >= SAMPLE_EVENTS:
            break
    return pd.Series(ids, dtype=object)


def _keep_rejected(run: Run, found: ItemsFile) -> StageResult:
    """Writes the rejected rows where the user can look at them. Raises if they are too many."""
    kept_in, rejected = run.root / "rejected-items.jsonl", found.rejected
    if rejected.empty:
        kept_in.delete()
        return StageResult()
    kept_in.write_bytes(rejected.to_json(orient="records", lines=True, force_ascii=False).encode())
    message = (
        f"{len(rejected):,} of {found.rows:,} rows of {found.settings.address} were rejected, the "
        f"first because {rejected['reason'].iloc[0]}. They are in {kept_in}."
    )
    if len(rejected) > max(run.pipeline.validation.max_rejected * found.rows, FEW_REJECTED):
        raise InputError(message)
    return StageResult(counts={"rejected_items": len(rejected)}, warnings=[message])
