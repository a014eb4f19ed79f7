"""The Netflix Prize's blocks of ratings."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.origin import Dialect
from evenhand.logs.reading.files import File
from evenhand.logs.reading.reader import Rows, Span, TextReader
from evenhand.logs.reading.values import NO_TEXT, matches, only

RATING_COLUMNS = ("userId", "movieId", "rating", "timestamp")
HEADING = r"^\s*(?P<movie>\d+):\s*$"


class NetflixReader(TextReader):
    """A line `movie:`, then a line `user,rating,date` for each of its ratings."""

    def __init__(self, file: File, dialect: Dialect) -> None:
        super().__init__(file, dialect)
        self.header = list(RATING_COLUMNS)

    def can_start_at(self, lines: list[str]) -> bool:
        return bool(re.match(HEADING, lines[0]))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        movie = NO_TEXT
        for block in self.lines(span, sample):
            headings = pc.struct_field(pc.extract_regex(block, HEADING), "movie")
            movies = pc.fill_null_forward(headings).fill_null(movie)
            movie = movies[-1]
            is_row = pc.and_(headings.is_null(), matches(block, r"\S"))
            lines, movies = block.filter(is_row), movies.filter(is_row)
            is_rating = pc.equal(pc.count_substring(lines, ","), 2)
            fields = pc.split_pattern(only(is_rating, lines), ",")
            user, rating, date = (
                pc.utf8_trim_whitespace(pc.list_element(fields, n)) for n in range(3)
            )
            cells = dict(zip(self.header, (user, movies, rating, date), strict=True))
            yield Rows(
                {name: cells[name] for name in columns},
                pc.if_else(
                    is_rating, NO_TEXT, "the line is neither `movie:` nor `user,rating,date`"
                ),
                lines.filter,
                originals=partial(_under_headings, movies, lines),
            )


def _under_headings(movies: pa.Array, lines: pa.Array, where: pa.Array) -> pa.Array:
    """The lines under the mask, where the first of each movie has its heading above it."""
    movies, lines = movies.filter(where), lines.filter(where)
    before = pa.concat_arrays([pa.array([""]), movies.fill_null("")])[: len(movies)]
    headings = only(pc.not_equal(movies, before), movies)
    return pc.coalesce(pc.binary_join_element_wise(headings, lines, ":\n"), lines)
