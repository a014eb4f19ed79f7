"""The start of a log, from which it is recognised. Rows that are added later do not change it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import pyarrow as pa

from evenhand.errors import InputError
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import TabularFile, open_log_file
from evenhand.ingest.readers.values import as_text
from evenhand.ingest.settings import SourceSettings

MAX_ROWS, MAX_FILES = 10_000, 30


@dataclass(frozen=True)
class FirstRows:
    """Reads the start of `files`, of which the first has rows and that `header`."""

    source: SourceSettings
    files: Sequence[File]
    header: Sequence[str]

    @staticmethod
    def of(source: SourceSettings, files: Sequence[File]) -> "FirstRows":
        """Starts at the first file that has rows and the columns that `source` names.

        Ingest reports the files that cannot be read, unless the run may do without them.
        """
        problem = None
        for position, file in enumerate(files):
            try:
                table = open_log_file(file, source)
                if next(table.read(table.header[:1], sample=True), None):
                    for role, name in source.columns.pairs():
                        if role in ("user", "item", "time") and not table.find(name):
                            raise table.lacks(name, f"source.columns.{role}")
                    return FirstRows(source, files[position:], table.header)
            except InputError as error:
                problem = problem or error
        raise problem or InputError(f"{source.address} has no rows.")

    @cached_property
    def table(self) -> TabularFile:
        return open_log_file(self.files[0], self.source, self.header)

    def tables(self) -> Iterator[TabularFile]:
        """Each file that can be opened."""
        yield self.table
        for file in self.files[1:]:
            with contextlib.suppress(InputError):
                yield open_log_file(file, self.source, self.header)

    def blocks(self, names: Sequence[str], whole: bool = False) -> Iterator[dict[str, pa.Array]]:
        """These columns for the first rows, or for the `whole` log, in the files that have them."""
        count = 0
        for _, table in zip(self.files if whole else range(MAX_FILES), self.tables(), strict=False):
            try:
                spelled = {name: table.column(name, "source.columns") for name in names}
                for rows in table.read(list(spelled.values()), sample=not whole):
                    end = None if whole else MAX_ROWS - count
                    yield {name: rows.columns[own][:end] for name, own in spelled.items()}
                    count += len(rows)
                    if count >= MAX_ROWS and not whole:
                        return
            except InputError:
                if not count:
                    raise

    def text(self, names: Sequence[str]) -> pd.DataFrame:
        """These columns as text, for the first rows."""
        blocks = self.blocks(names) if names else [{}]
        texts = (pa.table({name: as_text(own) for name, own in x.items()}) for x in blocks)
        return pa.concat_tables(texts).to_pandas()
