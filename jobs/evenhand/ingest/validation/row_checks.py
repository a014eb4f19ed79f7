"""The checks on a log's rejected rows, filtered rows and ids, which files and tables share.

One bad day is a small share of a long log, so each file or day is also checked by itself. No
message here quotes a cell: in a malformed row, any column may hold a user's id or address.
"""

import math
import posixpath
import statistics
from collections.abc import Iterable, Iterator, Sequence

from evenhand.errors import InputError, shortened
from evenhand.ingest.archive.ledger import matches_name
from evenhand.ingest.events import UNDATED, date_of_day
from evenhand.ingest.parts import MAX_EXAMPLES, CountedPart, Part, RowCounts
from evenhand.ingest.readers.column_names import names_in_sql, normalised_name
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import ValidationSettings
from evenhand.storage import Location

# A message names so many files, and counts the others.
MAX_NAMED_FILES = 3
# So few bad rows are a large share of a quiet day, and prove nothing.
FEW_ROWS = 10
# A day with less than this share of the usual rows is a quiet one.
QUIET_SHARE = 0.25
# Each of the `RECENT_DAYS` up to the run's date is compared with the `BASELINE_DAYS` before it.
RECENT_DAYS, BASELINE_DAYS = 7, 28
# A day is filtered far more than usual if a row's odds of being filtered have grown by this factor.
MAX_ODDS_RATIO = 20


def too_many_rejected(counts: RowCounts, max_rejected: float, noun: str = "rows") -> str | None:
    """Returns why the rows of one file or day fail validation, or None if they pass."""
    is_many = counts.rejected > FEW_ROWS or not counts.events
    if not (is_many and counts.rejected > max_rejected * counts.rows):
        return None
    return (
        f"{counts.rejected:,} of its {counts.rows:,} {noun} were rejected, more than "
        f"the {max_rejected * 100:g}% that validation.max_rejected allows"
    )


def too_many_filtered(
    day: int, counts: RowCounts, days: dict[int, RowCounts], schema: SourceSchema
) -> str | None:
    """Returns how a day's rows were filtered far more than those of the `days` before, or None.

    That happens when an export renames a value that `source.filter` asks for or loses its users,
    or when payments fail.
    What a filter passes may vary widely, so the usual share of passing rows is that of a poor day:
    the lower quartile. The day fails if its share is under half of that, its odds of being
    filtered are `MAX_ODDS_RATIO` times as high, and the fall is over five standard deviations.
    So if 90% of the rows usually pass, it fails below 31%. A quiet day never fails.
    """
    before = (days[earlier] for earlier in range(day - BASELINE_DAYS, day) if earlier in days)
    sizes = [(past.events, rows) for past in before if (rows := past.events + past.filtered)]
    if counts.filtered <= FEW_ROWS or not sizes:
        return None
    # A filter on time removes whole days on purpose.
    time_names = {"time", *map(normalised_name, schema.time_columns)}
    if not counts.events and time_names & names_in_sql(schema.source.filter):
        return None
    usual_rows = statistics.median(rows for _, rows in sizes)
    shares = sorted(events / rows for events, rows in sizes if rows >= QUIET_SHARE * usual_rows)
    usual, rows = shares[len(shares) // 4], counts.events + counts.filtered
    # A flood of filtered rows, such as a crawler's, does no harm while the usual events arrive.
    share = counts.events / min(rows, usual_rows)
    is_far_more = share < usual / 2 and (1 - share) * usual > MAX_ODDS_RATIO * (1 - usual) * share
    is_beyond_chance = usual * rows - counts.events > 5 * math.sqrt(rows * usual * (1 - usual))
    if not (is_far_more and is_beyond_chance and rows >= QUIET_SHARE * usual_rows):
        return None
    return (
        f"{counts.filtered:,} of its {counts.rows:,} rows were filtered (by source.filter, as "
        f"failed orders, or for having no user or item), where most days lose "
        f"at most {1 - usual:.0%}"
    )


def require_few_rejected(
    rejected: int, rows: int, validation: ValidationSettings, reasons: str
) -> None:
    """Raises `InputError` if too many rows of the whole log were rejected."""
    if rejected > validation.max_rejected * rows:
        raise InputError(
            f"{rejected:,} of {rows:,} rows were rejected, more than the "
            f"{validation.max_rejected * 100:g}% that validation.max_rejected allows.{reasons}"
        )


def reasons_for_rejecting(
    parts: Iterable[tuple[str, Part]], last_day: int, rejected_folder: Location
) -> str:
    """Returns the end of an error message: a few reasons for rejecting rows, each with a file.

    Each of the `parts` comes with the path of its file or the name of its table.
    """
    paths: dict[str, str] = {}
    for path, part in parts:
        for example in part.examples:
            if example.day <= last_day:
                paths.setdefault(example.reason, path)
    lines = [f"\n  {file_names([path])}: {why}" for why, path in paths.items()][:MAX_EXAMPLES]
    if empty := next((reason for reason in paths if reason.endswith(" is empty")), None):
        condition = f"`{empty.removesuffix(' is empty')}` is not null"
        lines.append(f"\nTo leave such rows out instead, add {condition} to source.filter.")
    if not lines:
        return ""
    return f" See the rows in {rejected_folder}. Their reasons include:{''.join(lines)}"


def warnings(
    parts: Sequence[CountedPart], counts: RowCounts, schema: SourceSchema, rejected_folder: Location
) -> Iterator[str]:
    """Warns of rejected rows, and of ids that some tool has taken for numbers."""

    def files_with(id_form: str) -> str:
        return file_names(
            each.origin for each in parts if each.counts.events and id_form in each.part.id_forms
        )

    if rejected := counts.rejected:
        yield f"Rejected rows: {rejected:,}. They are in {rejected_folder}, each with its reason."
    for role in ("user", "item"):
        name = schema.columns[role]
        with_point_zero, without = files_with(f"{role} pointed"), files_with(f"{role} whole")
        if with_point_zero and without:
            yield (
                f"{name} is written like 17.0 in {with_point_zero} and like 17 in {without}. Ids "
                f"are text, so those count as two {role}s. Set source.whole_ids to [{role}] to "
                "make them one."
            )
        if rounded := files_with(f"{role} rounded"):
            yield (
                f"{name} has ids like 4.00638E+12 in {rounded}. A spreadsheet "
                f"rounds long ids so, which merges different {role}s: export them as text."
            )


def is_accepted(path_or_day: str, validation: ValidationSettings) -> bool:
    """Whether `validation.accept` lets that file or day fail."""
    return any(matches_name(f"/{path_or_day}", name) for name in validation.accept)


def name_of_day(day: int) -> str:
    """Returns what messages and `validation.accept` call the day with that number."""
    return "undated" if day == UNDATED else str(date_of_day(day))


def file_names(paths: Iterable[str]) -> str:
    """Lists the names of the first few files, for a message."""
    names = [shortened(posixpath.basename(path), 80) for path in dict.fromkeys(paths)]
    more = len(names) - MAX_NAMED_FILES
    return ", ".join(names[:MAX_NAMED_FILES]) + (f" and {more:,} more" if more > 0 else "")
