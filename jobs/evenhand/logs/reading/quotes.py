"""Tells a quoted cell of several lines from a stray quote that would swallow the rows below it.

A writer that never quotes leaves titles such as `"Open Road` and `Mix 12"` as they are. To a CSV
parser, all that lies between two of those is one cell.
"""

import re
from collections.abc import Sequence

# No text has so many lines with just the number of separators that a row has.
SURELY_ROWS = 5
_TIME = r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}.*|\d{8,19}(\.\d+)?|.*\d:\d\d.*"


def split_literally(line: str, separator: str) -> tuple[list[str], list[int]]:
    """The cells of one line, and the positions of those that open a quote and do not close it."""
    mark = re.escape(separator)
    found = re.findall(rf'(?: *"((?:[^"]|"")*)" *|([^{mark}]*)){mark}', line + separator)
    cells = [bare or quoted.replace('""', '"') for quoted, bare in found]
    return cells, [at for at, (_, bare) in enumerate(found) if bare.lstrip().startswith('"')]


def are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether most of the lines, taken one by one, are whole rows that resemble each other."""
    split = [split_literally(line, separator)[0] for line in lines if line.strip()]
    rows = [cells for cells in split if len(cells) >= width and not any(cells[width:])]
    if 1 < len(rows) < SURELY_ROWS:
        kinds = [[_kind(cell) for cell in cells] for cells in rows]
        rows = [own for own in kinds if _are_alike(own, kinds[0])]
    return len(rows) > max(1, len(split) / 2)


def _kind(cell: str) -> str:
    if re.fullmatch(_TIME, cell.strip()):
        return "time"
    if re.match(r"\s*\S*\d", cell):
        return "code"
    # In a sentence, a comma has a space after it.
    return "prose" if cell.startswith(" ") else "word"


def _are_alike(kinds: list[str], others: list[str]) -> bool:
    shared = [kind for kind, other in zip(kinds, others, strict=False) if kind == other]
    telling = next((kind for kind in ("time", "code") if kind in kinds + others), "word")
    return telling in shared and len(shared) * 2 >= len(kinds)
