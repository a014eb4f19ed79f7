"""Judges each file by itself, since one ruined day is a small share of a long log."""

import re
import statistics
from collections.abc import Iterator

from evenhand.data.ingesting.entries import Entry
from evenhand.data.ingesting.mapping import Mapping
from evenhand.data.ingesting.parts import Tally
from evenhand.data.reading.columns import loose

# So few rejected rows are a large share of a quiet day, and prove nothing.
FEW_ROWS = 10
# A day with less than this share of the usual rows is a quiet one.
QUIET_SHARE = 0.25
UNLIKELY = 1e-6

Files = list[tuple[Entry, Tally]]


def ruined_files(
    judged: Files, everything: Files, mapping: Mapping, max_rejected: float
) -> Iterator[tuple[Entry, str]]:
    """Each file of `judged` that is ruined, with a clause that says how."""
    fruitful = [tally for _, tally in everything if tally.events]
    for entry, whole in judged:
        for tally, rows in ((whole, "rows"), (_added(entry, whole), "new rows")):
            is_many = tally.rejected > FEW_ROWS or not tally.events
            if tally.rejected > max_rejected * tally.rows and is_many:
                yield (
                    entry,
                    f"{tally.rejected:,} of its {tally.rows:,} {rows} were rejected, more than "
                    f"the {max_rejected * 100:g}% that validation.max_rejected allows",
                )
                break
            if not tally.events and _should_have_events(tally, fruitful, mapping):
                yield entry, f"source.filter leaves no event of its {tally.rows:,} {rows}"
                break


def _added(entry: Entry, whole: Tally) -> Tally:
    """The rows by which the file last grew."""
    before = entry.before_growing
    if before is None:
        return Tally()
    counts = {n: getattr(whole, n) - getattr(before, n) for n in ("events", "filtered", "rejected")}
    return Tally(**counts) if min(counts.values()) >= 0 else Tally()


def _should_have_events(tally: Tally, fruitful: list[Tally], mapping: Mapping) -> bool:
    """Whether the filter has removed a whole ordinary day, though it passes others."""
    if not tally.filtered or not fruitful or _filters_by_time(mapping):
        return False
    total = Tally.sum(fruitful)
    if (1 - total.events / total.rows) ** tally.filtered > UNLIKELY:
        return False
    if tally.first_day is None or tally.last_day is None:
        days = 1 + (total.last_day or 0) - (total.first_day or 0)
        return tally.rows >= QUIET_SHARE * total.rows / days
    # A filter may well remove all of one country's file, or all from before a product's launch.
    has_company = any(
        (other.first_day or 0) <= tally.last_day <= (other.last_day or 0) for other in fruitful
    )
    if has_company or tally.last_day < (total.first_day or 0):
        return False
    return tally.rows >= QUIET_SHARE * statistics.median(other.rows for other in fruitful)


def _filters_by_time(mapping: Mapping) -> bool:
    words = re.findall(r"`([^`]+)`|(\w+)", mapping.source.filter or "")
    times = {"time", loose(str(mapping.columns.get("time")))}
    return any(loose(quoted or plain) in times for quoted, plain in words)
