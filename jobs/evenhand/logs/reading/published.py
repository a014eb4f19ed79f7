"""The item files of MovieLens and the Netflix Prize, which have no header and do not quote."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from evenhand.config.origin import Dialect
from evenhand.config.source import Items
from evenhand.logs.reading.columns import Expected
from evenhand.logs.reading.files import File, plain_name
from evenhand.logs.reading.reader import Rows, Span, TextReader
from evenhand.logs.reading.table import Table

# The order of the flags in u.item.
GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)


def _genres_from_flags(line: str) -> list[str]:
    fields, genres = line.split("|"), GENRES.split()
    if len(fields) != 5 + len(genres):
        return []
    flagged = (genre for genre, flag in zip(genres, fields[5:], strict=True) if flag.strip() == "1")
    return [*fields[:3], "|".join(flagged)]


@dataclass(frozen=True)
class Layout:
    header: tuple[str, ...]
    split: Callable[[str], list[str]]
    encoding: str


_NETFLIX = Layout(("movieId", "year", "title"), lambda line: line.split(",", 2), "latin-1")
# Many data sets have a movies.dat. The other names each stand for one file, which is in Latin-1.
LAYOUTS = {
    "u.item": Layout(("movieId", "title", "released", "genres"), _genres_from_flags, "latin-1"),
    "movies.dat": Layout(("movieId", "title", "genres"), lambda line: line.split("::"), "utf-8"),
    "movie_titles.txt": _NETFLIX,
    "movie_titles.csv": _NETFLIX,
}


class LayoutReader(TextReader):
    def __init__(self, file: File, dialect: Dialect, layout: Layout) -> None:
        encoding = dialect.encoding or layout.encoding
        super().__init__(file, dialect.model_copy(update={"encoding": encoding}))
        self.header, self.split = list(layout.header), layout.split

    def can_start_at(self, lines: list[str]) -> bool:
        return True

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        fault = f"the line does not have the fields {', '.join(self.header)}"
        for block in self.lines(span, sample):
            lines = [line for line in block.to_pylist() if line.strip()]
            rows = [row if len(row) == len(self.header) else None for row in map(self.split, lines)]
            cells = {
                name: pa.array([row and row[position].strip() for row in rows], pa.string())
                for position, name in enumerate(self.header)
            }
            problem = pa.array([None if row else fault for row in rows], pa.string())
            yield Rows(cells, problem, pa.array(lines, pa.string()).filter)


def open_items(file: File, settings: Items) -> Table:
    layout = None if settings.header or settings.is_table else LAYOUTS.get(plain_name(file.path))
    if layout:
        table = Table(file, settings, "items", reader=lambda: LayoutReader(file, settings, layout))
        # A file of the same name that starts with a header is an ordinary table.
        first = next(table.read(table.header, sample=True), None)
        if first and re.match(r"\d", first.content(pa.repeat(True, len(first)))[0].as_py()):
            return table
    expected = [name for _, name in settings.columns if isinstance(name, str)]
    return Table(file, settings, "items", Expected(expected))
