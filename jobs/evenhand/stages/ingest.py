"""Reads what is new in the log, settles the run's date, and pins the parts that it will use."""

import contextlib
import datetime as dt
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand import limits
from evenhand.erased import Erased
from evenhand.errors import InputError
from evenhand.home import evenhand_home
from evenhand.logs.ingesting.accounts import Accounts
from evenhand.logs.ingesting.events import EPOCH_DAY, day_number
from evenhand.logs.ingesting.history import open_archive
from evenhand.logs.ingesting.ledger import Archive
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.ingesting.notices import notices
from evenhand.logs.ingesting.parts import Tally
from evenhand.logs.ingesting.update import update
from evenhand.logs.items import ItemsFile, read_items_file
from evenhand.logs.reading.columns import shortened
from evenhand.logs.reading.files import day_in_name, list_files
from evenhand.logs.warehouse.accounts import TableAccounts
from evenhand.logs.warehouse.snapshots import open_snapshot
from evenhand.results import Note
from evenhand.runs.pinned import ITEMS, PIN
from evenhand.runs.results import Ingested
from evenhand.runs.run import Run
from evenhand.runs.table_pin import pin_table
from evenhand.spark.workers import Workers
from evenhand.storage import Location

FEW_ITEMS = 10


def ingest(spark: SparkSession, run: Run) -> Ingested:
    return ingest_with(Workers(spark), run, dt.datetime.now(dt.UTC))


def ingest_with(workers: Workers, run: Run, now: dt.datetime) -> Ingested:
    """Does the work of `ingest`, with the workers and the clock given, so it needs no Spark."""
    pipeline = run.pipeline
    today = now.astimezone(pipeline.zone).date()
    date = run.requested_date or _date_of_first_try(run)
    if date and date > today:
        raise InputError(f"The date {date} is in the future: it is {today} in {pipeline.timezone}.")
    items, items_snapshot = _read_items(workers, run)
    last_date = date or today - dt.timedelta(1)
    if pipeline.source.is_table:
        assert workers.spark
        accounts = pin_table(workers.spark, run, date, last_date, now)
        note = _pin_events(run, accounts, accounts.log.mapping, date, last_date)
    else:
        with open_archive(pipeline) as archive:
            # Sweeping first frees a disk that a killed run has filled.
            archive.sweep_leftovers(_pinned_by_any_run(run), now)
            try:
                note = _pin_files(workers, run, archive, date, last_date, now)
            finally:
                archive.sweep(_pinned_by_any_run(run), now)
    note.input.items_snapshot = items_snapshot
    return note.model_copy(update=dict(note.merged(_pin_items(run, items))))


def _read_items(workers: Workers, run: Run) -> tuple[ItemsFile | None, str | None]:
    """The items, and the snapshot that they are of if they are in a table."""
    if not (settings := run.pipeline.items):
        return None, None
    if not settings.is_table:
        return read_items_file(settings), None
    assert workers.spark
    snapshot = open_snapshot(workers.spark, settings)
    return read_items_file(settings, snapshot.first_rows(limits.MAX_ITEMS + 1)), snapshot.id


def _pin_files(
    workers: Workers,
    run: Run,
    archive: Archive,
    date: dt.date | None,
    last_date: dt.date,
    now: dt.datetime,
) -> Ingested:
    pipeline, source = run.pipeline, run.pipeline.source
    listing = list_files(source.address, leave_out=_not_the_log(run))
    erased = Erased.read(run.root)
    done = update(source, pipeline.timezone, listing, archive, erased, now, workers)
    accounts = Accounts(done, last_date, archive.folder, pipeline.validation)
    note = _pin_events(run, accounts, done.mapping, date, last_date)
    note.warnings[:0] = notices(done, archive, listing, now)
    note.files_read = done.files_read
    return note


def _pin_events(
    run: Run,
    accounts: Accounts | TableAccounts,
    mapping: Mapping,
    date: dt.date | None,
    last_date: dt.date,
) -> Ingested:
    pipeline, source = run.pipeline, run.pipeline.source
    accounts.check()
    counted, everything = accounts.counted, accounts.everything
    if counted.newest is None or everything.newest is None:
        raise _no_events(run, everything, accounts.counts()["later"], last_date)

    newest_day = _instant(everything.newest).astimezone(pipeline.zone).date()
    date = date or (min(newest_day, last_date) if source.has_times else last_date)
    mapping = mapping.with_event_roles((part.types for part in accounts.parts), day_number(date))
    pin = {"date": date.isoformat(), "parts": accounts.events_files, "events": counted.events}
    recognised = mapping.source.model_dump(mode="json", exclude_defaults=True)
    (run.work / PIN).write_json(pin | {"guests": accounts.guests_files, "source": recognised})
    return Ingested(
        counts=accounts.counts(),
        warnings=accounts.warnings(),
        date=date,
        newest_event=_instant(counted.newest) if source.has_times else None,
        columns=mapping.columns,
        recognised=list(mapping.recognised),
        rejected_rows=str(accounts.rejected_rows) if counted.rejected else None,
        **accounts.inputs(),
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


def _pin_items(run: Run, found: ItemsFile | None) -> Note:
    if not (run.pipeline.items and found):
        return Note()
    (run.work / ITEMS).write_table(pa.Table.from_pandas(found.items, preserve_index=False))
    kept_in = run.root / "rejected-items.jsonl"
    if found.rejected.empty:
        kept_in.delete()
        return Note()
    kept_in.write_bytes(
        found.rejected.to_json(orient="records", lines=True, force_ascii=False).encode()
    )
    first = found.rejected.iloc[0]
    message = (
        f"{len(found.rejected):,} of {found.rows:,} rows of {run.pipeline.items.address} were "
        f"rejected; all are in {kept_in}, such as: "
        f"{first['reason']}: {shortened(first['content'], 120)}"
    )
    # One bad row is a large share of a small catalogue, and costs only that item's details.
    if len(found.rejected) > max(run.pipeline.validation.max_rejected * found.rows, FEW_ITEMS):
        raise InputError(message)
    return Note(counts={"rejected_items": len(found.rejected)}, warnings=[message])


def _no_events(run: Run, everything: Tally, later: int, last_date: dt.date) -> InputError:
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
