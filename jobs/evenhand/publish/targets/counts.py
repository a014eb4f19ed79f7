"""How much of a version a target must have, if it has lost nothing."""

import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.publish.files import ListFiles


def count_rows(files: ListFiles) -> list[int]:
    """The rows of the lists and, if these are for users, those of the visitors' list.

    Only the files' footers are read.
    """
    tables = [files.parts(), [files.visitors]] if files.is_for_users() else [files.parts()]
    return [
        sum(pq.read_metadata(file.path, filesystem=file.file_system).num_rows for file in table)
        for table in tables
    ]


def count_lists(files: ListFiles) -> int:
    """How many users, items or values have a list. Only the column of ranks is read."""
    ranks = (part.read_table(columns=["rank"])["rank"] for part in files.parts())
    return sum(pc.sum(pc.equal(column, 1), min_count=0).as_py() for column in ranks)
