"""The files of MovieLens and the Netflix Prize that are no CSV: Netflix's log, and the movies."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.readers.base import Rows, Span, TextReader
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import NULL_TEXT, matches, null_unless
from evenhand.ingest.settings import Dialect

RATING_COLUMNS = ("userId", "movieId", "rating", "timestamp")
_MOVIE_HEADING = r"^\s*(?P<movie>\d+):\s*$"
# In the order of their flags in u.item.
_GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)


class NetflixReader(TextReader):
    """Reads a heading `movie:`, then a line `user,rating,date` for each of its ratings."""

    def __init__(self, file: File, dialect: Dialect) -> None:
        super().__init__(file, dialect)
        self.header = list(RATING_COLUMNS)

    def can_start_at(self, lines: list[str]) -> bool:
        return bool(re.match(_MOVIE_HEADING, lines[0]))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        last_movie, problem = NULL_TEXT, "the line is neither `movie:` nor `user,rating,date`"
        for block in self.lines(span, sample):
            headings = pc.struct_field(pc.extract_regex(block, _MOVIE_HEADING), "movie")
            movies = pc.fill_null_forward(headings).fill_null(last_movie)
            last_movie = movies[-1]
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
                pc.if_else(is_rating, NULL_TEXT, problem),
                content=lines.filter,
                originals=partial(_with_headings, movies, lines),
            )


def _with_headings(movies: pa.Array, lines: pa.Array, mask: pa.Array) -> pa.Array:
    """Returns the lines under the mask, with each movie's heading above its first."""
    movies, lines = movies.filter(mask), lines.filter(mask)
    previous = pa.concat_arrays([pa.array([""]), movies.fill_null("")])[: len(movies)]
    headings = null_unless(pc.not_equal(movies, previous), movies)
    return pc.coalesce(pc.binary_join_element_wise(headings, lines, ":\n"), lines)


class MovieLayout(NamedTuple):
    """How a file of movies without a header is written."""

    header: tuple[str, ...]
    split_line: Callable[[str], list[str]]
    encoding: str


def _split_u_item(line: str) -> list[str]:
    """Splits a line of u.item, whose last fields are a flag for each genre."""
    fields, genres = line.split("|"), _GENRES.split()
    if len(fields) != 5 + len(genres):
        return []
    flagged = (genre for genre, flag in zip(genres, fields[5:], strict=True) if flag.strip() == "1")
    return [*fields[:3], "|".join(flagged)]


_MOVIES_DAT = MovieLayout(("movieId", "title", "genres"), lambda line: line.split("::"), "utf-8")
_NETFLIX = MovieLayout(("movieId", "year", "title"), lambda line: line.split(",", 2), "latin-1")
# Many data sets have a movies.dat. The other names each stand for one file, which is in Latin-1.
MOVIE_LAYOUTS = {
    "u.item": MovieLayout(("movieId", "title", "released", "genres"), _split_u_item, "latin-1"),
    "movies.dat": _MOVIES_DAT,
    "movie_titles.txt": _NETFLIX,
    "movie_titles.csv": _NETFLIX,
}


class MovieFileReader(TextReader):
    """Reads an items file that has one of the `MOVIE_LAYOUTS`."""

    def __init__(self, file: File, dialect: Dialect, layout: MovieLayout) -> None:
        super().__init__(file, dialect)
        self.encoding = dialect.encoding or layout.encoding
        self.header, self._split_line = list(layout.header), layout.split_line

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        problem = f"the line does not have the fields {', '.join(self.header)}"
        for block in self.lines(span, sample):
            lines = [line for line in block.to_pylist() if line.strip()]
            split = map(self._split_line, lines)
            rows = [row if len(row) == len(self.header) else None for row in split]
            cells = {
                name: pa.array([row and row[position].strip() for row in rows], pa.string())
                for position, name in enumerate(self.header)
            }
            problems = pa.array([None if row else problem for row in rows], pa.string())
            yield Rows(cells, problems, pa.array(lines, pa.string()).filter)
