"""A file gives the same rows wherever it is cut into pieces for reading."""

import csv
import io
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from evenhand.ingest.readers import base, parquet
from tests.ingest.support import HEADER, leniently


def in_small_pieces(name, content):
    """Ingests with blocks and spans so small that every boundary is met."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, EVENHAND_HOME=folder),
        mock.patch.multiple(base, BLOCK_CHARACTERS=150, SPAN_BYTES=500, LINES_TO_JUDGE_A_CUT=4),
        mock.patch.multiple(parquet, BLOCK_ROWS=7, SPAN_ROWS=20),
        mock.patch("evenhand.ingest.archive.conversion.SMALL_BYTES", 0),
    ):
        Path(folder, name).write_bytes(content)
        found = leniently(Path(folder, name))
        return found.column("user", "item"), found.note.counts, found.rejected, len(found.parts)


ids = st.text("ab7 ,;|\t\"'\\\né{", min_size=1, max_size=8).filter(
    lambda text: text == text.strip()
)
pairs = st.lists(st.tuples(ids, ids), min_size=1, max_size=40)


@given(pairs, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_what_a_csv_writer_wrote_comes_back(pairs, delimiter, line_end, quote_all):
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    writer.writerows([HEADER.split(","), *((*pair, 1700000000) for pair in pairs)])
    assert in_small_pieces("log.csv", text.getvalue().encode())[0] == pairs


@given(pairs)
def test_what_a_json_writer_wrote_comes_back(pairs):
    lines = (json.dumps({"user": user, "item": item, "time": 1700000000}) for user, item in pairs)
    assert in_small_pieces("log.jsonl", "\n".join(lines).encode())[0] == pairs


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=9), min_size=1, max_size=12))
def test_netflix_ratings_stay_with_their_movie(movies):
    text = "".join(
        f"{movie}:\n" + "".join(f"{user},3,2005-09-06\n" for user in users)
        for movie, users in enumerate(movies)
    )
    expected = [(str(user), str(movie)) for movie, users in enumerate(movies) for user in users]
    assert in_small_pieces("log.txt", text.encode())[0] == expected


@given(
    st.lists(st.just("u,A,2024-01-31") | st.text('u,"\\ 1', min_size=1, max_size=9), max_size=50)
)
def test_every_line_of_a_damaged_file_is_accounted_for(lines):
    # Lines that end in a quote can rightly close a field that an earlier line opened.
    lines = ["u,A,2024-01-31", *(f"x{line}x" if "A" not in line else line for line in lines)]
    lines = [line for line in lines if '",' not in line]
    pairs, counts, rejected, _ = in_small_pieces("log.csv", "\n".join([HEADER, *lines]).encode())
    assert counts["rows"] == len(lines) == counts["events"] + counts["rejected"]
    assert len(pairs) == sum("A" in line for line in lines)
    assert sorted(row["content"] for row in rejected) == sorted(x for x in lines if "A" not in x)


def test_a_large_file_is_read_in_several_pieces():
    frame = pd.DataFrame({"user": map(str, range(100)), "item": "A", "time": 1700000000})
    groups = frame.to_parquet(row_group_size=10)
    for name, content in [("log.csv", frame.to_csv().encode()), ("log.parquet", groups)]:
        pairs, _, _, parts = in_small_pieces(name, content)
        assert pairs == [(str(user), "A") for user in range(100)]
        assert parts > 2
