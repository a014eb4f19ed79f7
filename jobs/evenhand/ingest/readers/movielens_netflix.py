"""The Netflix Prize's blocks of ratings, and the item files of that and of MovieLens."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.readers.base import Rows, Span, TextReader
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import NULL_TEXT, matches, null_unless
from evenhand.ingest.settings import Dialect

RATING_COLUMNS = ("userId", "movieId", "rating", "timestamp")
HEADING = r"^\s*(?P<movie>\d+):\s*$"

# The order of the flags in u.item.
GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)


class NetflixReader(TextReader):
    """A line `movie:`, then a line `user,rating,date` for each of its ratings."""

    def __init__(self, file: File, dialect: Dialect) -> None:
        super().__init__(file, dialect)
        self.header = list(RATING_COLUMNS)

    def can_start_at(self, lines: list[str]) -> bool:
        return bool(re.match(HEADING, lines[0]))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        movie = NULL_TEXT
        for block in self.lines(span, sample):
            headings = pc.struct_field(pc.extract_regex(block, HEADING), "movie")
            movies = pc.fill_null_forward(headings).fill_null(movie)
            movie = movies[-1]
            is_row = pc.and_(headings.is_null(), matches(block, r"\S"))
            lines, movies = block.filter(is_row), movies.filter(is_row)
            is_rating = pc.equal(pc.count_substring(lines, ","), 2)
            fields = pc.split_pattern(null_unless(is_rating, lines), ",")
            user, rating, date = (
                pc.utf8_trim_whitespace(pc.list_element(fields, n)) for n in range(3)
            )
            cells = dict(zip(self.header, (user, movies, rating, date), strict=True))
            yield Rows(
                {name: cells[name] for name in columns},
                pc.if_else(
                    is_rating, NULL_TEXT, "the line is neither `movie:` nor `user,rating,date`"
                ),
                lines.filter,
                originals=partial(_under_headings, movies, lines),
            )


def _under_headings(movies: pa.Array, lines: pa.Array, where: pa.Array) -> pa.Array:
    """The lines under the mask, where the first of each movie has its heading above it."""
    movies, lines = movies.filter(where), lines.filter(where)
    before = pa.concat_arrays([pa.array([""]), movies.fill_null("")])[: len(movies)]
    headings = null_unless(pc.not_equal(movies, before), movies)
    return pc.coalesce(pc.binary_join_element_wise(headings, lines, ":\n"), lines)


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
