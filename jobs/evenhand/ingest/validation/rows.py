"""The checks of a log's rejected rows, filtered rows and ids, which files and tables share.

No message here quotes a cell: in a malformed row, any column may hold a user's id or address.
"""

import datetime as dt
import math
import posixpath
import statistics
from collections.abc import Iterable, Iterator, Sequence

from evenhand.errors import InputError, shortened
from evenhand.ingest.archive.entries import is_named
from evenhand.ingest.events import EPOCH_DAY, UNDATED
from evenhand.ingest.parts import EXAMPLES, Part, RowCounts
from evenhand.ingest.readers.column_names import names_in_sql, normalised_name
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import ValidationSettings
from evenhand.storage import Location

# A part, after the path of the file or the name of the table that it came from.
NamedPart = tuple[str, Part]

NAMED_FILES = 3
# So few rows are a large share of a quiet day, and prove nothing.
FEW_ROWS = 10
# A day with less than this share of the usual rows is a quiet one.
QUIET_SHARE = 0.25
# Each of so many days up to the run's is judged by itself, against the `USUAL_DAYS` before it.
RECENT_DAYS, USUAL_DAYS = 7, 28
# A day is filtered far more than usual if a row's odds of being filtered have grown by this factor.
FAR_MORE = 20


def too_many_rejected(tally: RowCounts, max_rejected: float, rows: str = "rows") -> str | None:
    """Returns why the rows of one file or day fail validation, or None if they pass."""
    is_many = tally.rejected > FEW_ROWS or not tally.events
    if not (is_many and tally.rejected > max_rejected * tally.rows):
        return None
    return (
        f"{tally.rejected:,} of its {tally.rows:,} {rows} were rejected, more than "
        f"the {max_rejected * 100:g}% that validation.max_rejected allows"
    )


def too_many_filtered(
    day: int, tally: RowCounts, days: dict[int, RowCounts], mapping: SourceSchema
) -> str | None:
    """Returns how a day's rows were filtered far more than those of the `days` before, or None."""
    before = (days[earlier] for earlier in range(day - USUAL_DAYS, day) if earlier in days)
    sizes = [(x.events, x.events + x.filtered) for x in before if x.events + x.filtered]
    if tally.filtered <= FEW_ROWS or not sizes:
        return None
    # A filter on time removes whole days on purpose.
    times = {"time", *map(normalised_name, mapping.time_columns)}
    if not tally.events and times & names_in_sql(mapping.source.filter):
        return None
    usual_rows, rows = statistics.median(rows for _, rows in sizes), tally.events + tally.filtered
    # The share of rows that pass on a poor day, since what a filter passes may vary widely.
    shares = sorted(events / rows for events, rows in sizes if rows >= QUIET_SHARE * usual_rows)
    usual = shares[len(shares) // 4]
    # A flood of filtered rows, such as a crawler's, does no harm while the usual events arrive.
    share = tally.events / min(rows, usual_rows)
    is_far_more = share < usual / 2 and (1 - share) * usual > FAR_MORE * (1 - usual) * share
    is_beyond_chance = usual * rows - tally.events > 5 * math.sqrt(rows * usual * (1 - usual))
    if not (is_far_more and is_beyond_chance and rows >= QUIET_SHARE * usual_rows):
        return None
    cause = "by source.filter" if mapping.source.filter else "for having no user"
    return (
        f"{tally.filtered:,} of its {tally.rows:,} rows were filtered {cause}, "
        f"where most days lose at most {1 - usual:.0%}"
    )


def name_of_day(day: int) -> str:
    """Returns what messages and `validation.accept` call a day."""
    return "undated" if day == UNDATED else str(EPOCH_DAY + dt.timedelta(day))


def is_accepted(path_or_day: str, validation: ValidationSettings) -> bool:
    return any(is_named(f"/{path_or_day}", name) for name in validation.accept)


def require_few_rejected(
    rejected: int, rows: int, validation: ValidationSettings, reasons: str
) -> None:
    if rejected > validation.max_rejected * rows:
        raise InputError(
            f"{rejected:,} of {rows:,} rows were rejected, more than the "
            f"{validation.max_rejected * 100:g}% that validation.max_rejected allows.{reasons}"
        )


def about_rejects(count: int, folder: Location) -> list[str]:
    said = f"Rejected rows: {count:,}. They are in {folder}, each with its reason."
    return [said] if count else []


def reasons_for_rejecting(parts: Iterable[NamedPart], last_day: int, folder: Location) -> str:
    """Returns a sentence with a few of the reasons and a file for each, or nothing."""
    paths: dict[str, str] = {}
    for path, part in parts:
        for example in part.examples:
            if example.day <= last_day:
                paths.setdefault(example.reason, path)
    lines = [f"\n  {some([path])}: {reason}" for reason, path in paths.items()][:EXAMPLES]
    if empty := next((reason for reason in paths if reason.endswith(" is empty")), None):
        condition = f"`{empty.removesuffix(' is empty')}` is not null"
        lines.append(f"\nTo leave such rows out instead, add {condition} to source.filter.")
    return f" See the rows in {folder}. Their reasons include:{''.join(lines)}" if lines else ""


def about_id_forms(parts: Sequence[NamedPart], mapping: SourceSchema) -> Iterator[str]:
    def having(role: str, form: str) -> str:
        return some(path for path, part in parts if f"{role} {form}" in part.id_forms)

    for role in ("user", "item"):
        name = mapping.columns[role]
        if (pointed := having(role, "pointed")) and (whole := having(role, "whole")):
            yield (
                f"{name} is written like 17.0 in {pointed} and like 17 in {whole}. Ids are text, "
                f"so those count as two {role}s. Set source.whole_ids to [{role}] to make them one."
            )
        if rounded := having(role, "rounded"):
            yield (
                f"{name} has ids like 4.00638E+12 in {rounded}. A spreadsheet "
                f"rounds long ids so, which merges different {role}s: export them as text."
            )


def some(paths: Iterable[str]) -> str:
    """Returns the names of the first few files."""
    names = [shortened(posixpath.basename(path), 80) for path in dict.fromkeys(paths)]
    more = f" and {len(names) - NAMED_FILES:,} more" if len(names) > NAMED_FILES else ""
    return ", ".join(names[:NAMED_FILES]) + more
