"""Judges each file by itself, since one ruined day is a small share of a long log."""

import re
import statistics
from collections.abc import Iterator

import numpy as np

from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.ingesting.parts import Tally
from evenhand.logs.reading.columns import loose

# So few rejected rows are a large share of a quiet day, and prove nothing.
FEW_ROWS = 10
# A day with less than this share of the usual rows is a quiet one.
QUIET_SHARE = 0.25
UNLIKELY = 1e-6

Files = list[tuple[Entry, Tally]]


class Usual:
    """What the files that do have events are like."""

    def __init__(self, fruitful: list[Tally]) -> None:
        self._total = Tally.sum(fruitful)
        self.rows = statistics.median([tally.rows for tally in fruitful] or [0])
        self._first_days = np.array([tally.first_day for tally in fruitful], float)
        self._last_days = np.array([tally.last_day for tally in fruitful], float)

    def would_have_events(self, tally: Tally) -> bool:
        """Whether rows that the filter has all removed were a whole, ordinary day."""
        total, day = self._total, tally.last_day
        if not total.rows or (1 - total.events / total.rows) ** tally.filtered > UNLIKELY:
            return False
        if day is None:
            days = 1 + self._last_days.max() - self._first_days.min()
            return bool(tally.rows >= QUIET_SHARE * total.rows / days)
        # A filter may well remove all of one country's file, or all before a product's launch.
        has_company = np.any((self._first_days <= day) & (day <= self._last_days))
        is_before_all = day < self._first_days.min()
        return not (has_company or is_before_all) and tally.rows >= QUIET_SHARE * self.rows


def ruined_files(
    judged: Files, everything: Files, mapping: Mapping, max_rejected: float
) -> Iterator[tuple[Entry, str]]:
    """Each file of `judged` that is ruined, with a clause that says how."""
    usual = Usual([tally for _, tally in everything if tally.events])
    for entry, whole in judged:
        how = ruin_of(whole, "rows", usual, mapping, max_rejected)
        if how := how or ruin_of(_added(entry, whole), "new rows", usual, mapping, max_rejected):
            yield entry, how


def ruin_of(
    tally: Tally, rows: str, usual: Usual, mapping: Mapping, max_rejected: float
) -> str | None:
    """How some rows, which the clause calls `rows`, are ruined, if they are."""
    is_many = tally.rejected > FEW_ROWS or not tally.events
    if tally.rejected > max_rejected * tally.rows and is_many:
        return (
            f"{tally.rejected:,} of its {tally.rows:,} {rows} were rejected, more than "
            f"the {max_rejected * 100:g}% that validation.max_rejected allows"
        )
    # A filter on time removes whole days on purpose.
    if not tally.events and usual.would_have_events(tally) and not _filters_by_time(mapping):
        return f"source.filter leaves no event of its {tally.rows:,} {rows}"
    return None


def _added(entry: Entry, whole: Tally) -> Tally:
    """The rows by which the file last grew."""
    before = entry.before_growing
    if before is None:
        return Tally()
    counts = {n: getattr(whole, n) - getattr(before, n) for n in ("events", "filtered", "rejected")}
    return Tally(**counts) if min(counts.values()) >= 0 else Tally()


def _filters_by_time(mapping: Mapping) -> bool:
    words = re.findall(r"`([^`]+)`|(\w+)", mapping.source.filter or "")
    times = {"time", loose(str(mapping.columns.get("time")))}
    return any(loose(quoted or plain) in times for quoted, plain in words)
