"""Tells the user what an ingest found about the files, what it kept, and what it left out."""

import datetime as dt
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

from evenhand.ingest.archive.entries import Entry, base_of
from evenhand.ingest.archive.ledger import Archive
from evenhand.ingest.archive.update import Update
from evenhand.ingest.readers.column_names import shortened
from evenhand.ingest.readers.files import Listing
from evenhand.ingest.validation.rows import NAMED_FILES, some

# A loss is repeated for this long, since the run that found it may have failed before it spoke.
NEWS = dt.timedelta(hours=20)
LEFT_OUT = {
    "replaced": "Overwritten, with their earlier events replaced (source.changed_files)",
    "missing": "Gone, with their events dropped",
    "tried": "Left out unless the log has them anyway, because only a trial or a backfill read "
    "them before they changed",
}


def notices(
    update: Update, archive: Archive, listing: Listing, now: dt.datetime, is_night: bool
) -> Iterator[str]:
    if archive.was_rebuilt:
        yield f"The ledger in {archive.folder} was lost, and has been rebuilt from the copies."
    yield from _about_left_out(update, now, is_night)
    if losses := _counted(update.losses):
        yield f"The changed settings leave fewer events in {losses}, until they are changed back."
    source, last_source = update.mapping.source, archive.ledger.source
    if undecided := [entry for entry in update.other_logs if entry.events and not entry.set_aside]:
        path = undecided[0].source
        events = _counted(_by_file(entry for entry in undecided if entry.source == path))
        yield (
            f"Left out, because source.path no longer names them: {events}. Run `evenhand restore "
            f"CONFIG {shlex.quote(path)}` to add them to this log, or `drop` in place of `restore`."
        )
    if update.kept and last_source and base_of(last_source) != base_of(source.address):
        yield f"source.path was {last_source}, and the events that were kept there still count."
    if lost := _by_file(
        e for e in archive.lost if e.status != "present" or e.path not in listing.stamps
    ):
        yield f"Lost, because their copies were deleted from {archive.folder}: {_counted(lost)}."

    kept = [entry for entry in update.kept if not entry.is_restored]
    if gone := _by_file(entry for entry in kept if entry.status == "gone"):
        yield (
            f"Gone, with their events kept: {_counted(gone)}. To drop those events, run "
            f"{_drop_command(gone)}, or set source.missing_files to drop."
        )
    overwritten = _by_file(entry for entry in kept if entry.status == "overwritten")
    if overwritten and source.changed_files == "auto":
        yield (
            f"Overwritten, with their earlier events kept: {_counted(overwritten)}. To drop those "
            f"events, run {_drop_command(overwritten)}. To decide for all files and end this "
            "warning, set source.changed_files to keep or to replace."
        )
    about_files = {
        "Empty: {}.": [entry.path for entry in update.present if not entry.size],
        "The last line is half written, and left for the next run, in {}.": [
            entry.path for entry in update.present if entry.is_unfinished
        ],
        "Skipped, because their format is unknown: {}.": listing.skipped,
    }
    yield from (text.format(some(paths)) for text, paths in about_files.items() if paths)


def _about_left_out(update: Update, now: dt.datetime, is_night: bool) -> Iterator[str]:
    left_out = [(entry, entry.set_aside) for entry in update.left_out if entry.set_aside]
    for reason, what in LEFT_OUT.items():
        news = [
            (e, aside) for e, aside in left_out if aside.reason == reason and aside.at > now - NEWS
        ]
        if events := _by_file(entry for entry, _ in news):
            until = min(aside.until or now for _, aside in news)
            remedy = f"`evenhand restore` brings them back until {until:%Y-%m-%d %H:%M} UTC."
            if not is_night and reason != "tried":
                remedy = "A trial, a backfill or a comparison does not change what other runs read."
            yield f"{what}: {_counted(events)}. {remedy}"
    if guessed := _by_file(entry for entry, aside in left_out if aside.reason == "guessed"):
        yield (
            "An earlier release took these files for corrected, and left out their earlier events: "
            f"{_counted(guessed)}. `evenhand restore CONFIG FILE` brings them back, and "
            f"{_drop_command(guessed)} confirms that they should go."
        )


def _by_file(entries: Iterable[Entry]) -> Counter[str]:
    """The events of each file that has any."""
    events: Counter[str] = Counter()
    for entry in entries:
        events[entry.name] += entry.events
    return +events


def _counted(events: Counter[str]) -> str:
    """The files with the most events, each with its count."""
    most = events.most_common()
    named = [f"{shortened(name, 80)} ({count:,})" for name, count in most[:NAMED_FILES]]
    rest = [count for _, count in most[NAMED_FILES:]]
    return ", ".join(named) + (f" and {len(rest):,} more ({sum(rest):,})" if rest else "")


def _drop_command(events: Counter[str]) -> str:
    name = shlex.quote(shortened(next(iter(events)), 200)) if len(events) == 1 else "FILE"
    return f"`evenhand drop CONFIG {name}`"
