"""The start of a table's columns."""

from collections.abc import Sequence

import pyarrow as pa

from evenhand.logs.reading.table import Table


def first_cells(table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    return dict(table.first_cells(names))
