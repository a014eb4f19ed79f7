"""Tells the user what an ingest found about the files, what it assumed, and what it left out."""

import datetime as dt
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.ledger import Archive
from evenhand.logs.ingesting.update import Update
from evenhand.logs.reading.columns import shortened
from evenhand.logs.reading.files import Listing

# A loss is repeated for this long, since the run that found it may have failed before it spoke.
NEWS = dt.timedelta(hours=20)
NAMED_FILES = 3


def notices(update: Update, archive: Archive, listing: Listing, now: dt.datetime) -> Iterator[str]:
    if archive.was_rebuilt:
        yield f"The ledger in {archive.folder} was lost, and has been rebuilt from the copies."
    yield from _about_losses(update, archive, listing, now)

    def kept(fate: str) -> list[str]:
        return [entry.path for entry in update.kept if entry.fate == fate]

    is_assumed = update.mapping.source.changed_files == "auto"
    about_files = {
        "Gone, with their events kept: {}. Set source.missing_files to drop to forget them.": (
            kept("gone")
        ),
        "Cut short or damaged, with their earlier events kept: {}. If that was meant, set "
        "source.changed_files to replace.": kept("damaged"),
        "Overwritten, which is taken for rotation, so their earlier events are kept: {}. Set "
        "source.changed_files to keep to confirm that, or to replace if they were corrected.": (
            kept("rotated") if is_assumed else []
        ),
        "Empty: {}.": [entry.path for entry in update.present if not entry.size],
        "The last line is half written, and left for the next run, in {}.": [
            entry.path for entry in update.present if entry.is_unfinished
        ],
        "Skipped, because their format is unknown: {}.": listing.skipped,
    }
    yield from (text.format(some(paths)) for text, paths in about_files.items() if paths)


def _about_losses(
    update: Update, archive: Archive, listing: Listing, now: dt.datetime
) -> Iterator[str]:
    news = [e for e in update.set_aside if e.set_aside and e.set_aside.at > now - NEWS]
    for is_dropped, what in (
        (False, "Taken for corrections (source.changed_files), so earlier events are left out"),
        (True, "Gone, with their events dropped"),
    ):
        entries = [e for e in news if (e.fate == "dropped") == is_dropped and e.events]
        if entries:
            until = min(entry.restorable_until or now for entry in entries)
            yield (
                f"{what}: {_counted(_by_file(entries))}. `evenhand restore` brings them back "
                f"until {until:%Y-%m-%d %H:%M} UTC."
            )
    if update.losses:
        yield (
            f"The changed settings leave fewer events in {_counted(update.losses)}. "
            "The earlier settings bring them back."
        )
    if left_out := _by_file(entry for entry in update.left_out if not entry.set_aside):
        yield f"Left out, because source.path no longer names them: {_counted(left_out)}."
    if lost := _by_file(e for e in archive.lost if e.fate or e.path not in listing.stamps):
        yield f"Lost, because their copies were deleted from {archive.folder}: {_counted(lost)}."


def _by_file(entries: Iterable[Entry]) -> Counter[str]:
    events: Counter[str] = Counter()
    for entry in entries:
        events[entry.path] += entry.events
    return events


def _counted(events: Mapping[str, int]) -> str:
    """The files that lost most, each with its count."""
    most = Counter(events).most_common()
    named = [f"{some([path])} ({count:,})" for path, count in most[:NAMED_FILES]]
    rest = [count for _, count in most[NAMED_FILES:]]
    return ", ".join(named) + (f" and {len(rest):,} more ({sum(rest):,})" if rest else "")


def some(paths: Iterable[str]) -> str:
    """The names of the first few files."""
    names = [shortened(posixpath.basename(path), 80) for path in dict.fromkeys(paths)]
    more = f" and {len(names) - NAMED_FILES:,} more" if len(names) > NAMED_FILES else ""
    return ", ".join(names[:NAMED_FILES]) + more
