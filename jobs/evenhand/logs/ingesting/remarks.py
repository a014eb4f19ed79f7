"""What a run says about rejected rows and odd ids, whether they are a file's or a table's."""

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence

from evenhand.config.source import Validation
from evenhand.errors import InputError
from evenhand.logs.ingesting.events import day_number
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.ingesting.notices import some
from evenhand.logs.ingesting.parts import EXAMPLES, Part
from evenhand.storage import Location

# A part, after the path of the file or the name of the table that it came from.
NamedPart = tuple[str, Part]


def require_few_rejected(rejected: int, rows: int, validation: Validation, examples: str) -> None:
    if rejected > validation.max_rejected * rows:
        raise InputError(
            f"{rejected:,} of {rows:,} rows were rejected, more than the "
            f"{validation.max_rejected * 100:g}% that validation.max_rejected allows.{examples}"
        )


def about_rejects(count: int, folder: Location) -> list[str]:
    said = f"Rejected rows: {count:,}. They are in {folder}, each with its reason."
    return [said] if count else []


def such_as(parts: Iterable[NamedPart], last_date: dt.date, folder: Location) -> str:
    """A sentence that shows a rejected row for each of a few reasons, or nothing."""
    lines: dict[str, str] = {}
    for path, part in parts:
        for example in (own for own in part.examples if own.day <= day_number(last_date)):
            line = f"\n  {some([path])}: {example.reason}: {example.content}"
            lines.setdefault(example.reason, line)
    shown = "".join(list(lines.values())[:EXAMPLES])
    return shown and f" The rejected rows are in {folder}, such as:{shown}"


def about_id_forms(parts: Sequence[NamedPart], mapping: Mapping) -> Iterator[str]:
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
