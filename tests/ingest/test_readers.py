"""Each format gives the same events however a file is saved, and wherever it is cut into blocks."""

import csv
import gzip
import io
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.items import read_items_file
from evenhand.ingest.readers import base, parquet
from evenhand.ingest.readers.files import list_files, path_covers
from evenhand.ingest.settings import ItemsSettings
from tests.ingest.support import HEADER, ingested, leniently, utc, write

EVENTS = [
    ("007", "A", utc("2024-01-31 10:00"), 0.5),
    ("7", "Bé", utc("2024-02-01 11:30"), 1234.5),
]
CLEAN = "user,item,time,rating\n007,A,2024-01-31 10:00,0.5\n7,Bé,2024-02-01 11:30,1234.5\n"
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": CLEAN.replace("\n", "\n\n ,,,\n"),
    "title": "Sales by user, January\nExported:,2024-02-02,,\n\n" + CLEAN,
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header case and spaces": CLEAN.replace(HEADER, " User ID,ITEM ,Time"),
    "spaces after separators": CLEAN.replace(",", ", ").replace("Bé", '"Bé"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": CLEAN.replace("5\n", "5,\n"),
    "all quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "quoted line break": CLEAN.replace("g\n", "g,note\n").replace("5\n", '5,"a\n""b"",c\n"\n'),
    "spark's quoting": CLEAN.replace("g\n", "g,note\n").replace("5\n", '5,"12\\", red"\n'),
    "inch mark": CLEAN.replace("g\n", "g,note\n").replace("5\n", '5,12" red\n'),
    "pandas index": "," + CLEAN.replace("\n0", "\n0,0").replace("\n7", "\n1,7"),
    "day first": CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "01/02/2024"),
    "month first": CLEAN.replace("2024-01-31", "1/31/2024").replace("2024-02-01", "2/1/2024"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_differences_give_the_same_events(tmp_path, form):
    (tmp_path / "log.csv").write_bytes(FORMS[form].encode())
    result = ingested(tmp_path / "log.csv")
    assert result.events == EVENTS
    assert result.note.counts["rows"] == 2


@pytest.mark.parametrize(
    "name", ["_a.csv", "b [1].CSV", "10:30.tsv", "100%25 é.csv.gz", "log.csv.1", "log.txt", "log"]
)
@pytest.mark.parametrize("named_by", ["file", "folder", "glob", "uri"])
def test_odd_file_names(tmp_path, name, named_by):
    file = tmp_path / "logs [old]" / name
    write(file.with_name("_SUCCESS"))
    write(file.with_name(".hidden.csv"), "junk")
    write(file.with_name("README.txt"), "junk")
    file.write_bytes(gzip.compress(CLEAN.encode()) if name.endswith(".gz") else CLEAN.encode())
    paths = {
        "file": file,
        "folder": file.parent,
        "glob": file.parent / "*",
        "uri": f"file://{file}",
    }
    assert ingested(paths[named_by]).events == EVENTS


def test_files_may_differ_in_order_dialect_and_format(tmp_path):
    write(tmp_path / "logs/a.csv", "user,item,time,rating", "007,A,2024-01-31 10:00,0.5")
    write(tmp_path / "logs/b.csv", "Rating;Time;Item;User", "1234,5;1706787000000;Bé;7")
    write(tmp_path / "logs/c.jsonl")
    write(tmp_path / "logs/notes.docx", "?")
    result = ingested(tmp_path / "logs")
    assert result.events == EVENTS
    assert "notes.docx" in result.warnings


def test_a_header_in_another_language_or_none(tmp_path):
    rows = CLEAN.splitlines()[1:]
    german = write(tmp_path / "de.csv", "Bericht", "Kunde,Ware,Zeit,Menge", *rows)
    columns = {"user": "kunde", "item": "ware", "time": "zeit", "value": "menge"}
    assert ingested(german, {"columns": columns}).events == EVENTS
    bare = write(tmp_path / "bare.csv", *rows)
    with pytest.raises(InputError, match="no header"):
        ingested(bare)
    assert ingested(bare, {"header": ["user", "item", "time", "rating"]}).events == EVENTS


def test_json_lines_keep_ids_as_written(tmp_path):
    log = write(
        tmp_path / "log.json",
        '{"who": {"id": 12345678901234567890}, "item": 1.10, "time": 1706695200}',
        '{"time": "2024-02-01T11:30:00Z", "Item": "NULL", "who": {"id": " a"}}',
        '{"who": {"id": 1}, "item": "\\ud800", "time": 1706695200}',
        '{"who": {"id": 1}, "item"',
    )
    result = leniently(log, {"columns": {"user": "who.id"}})
    assert result.column("user", "item") == [("12345678901234567890", "1.10"), (" a", "NULL")]
    assert [row["reason"] for row in result.rejected] == ["the line is not a JSON object"] * 2


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_parquet_as_pandas_writes_it(tmp_path, zone):
    frame = pd.DataFrame(EVENTS, columns=["user", "item", "time", "rating"])
    frame["time"] = frame["time"].dt.tz_convert(zone) + pd.Timedelta(1, "ns")
    frame.astype({"item": "category"}).set_index("user").to_parquet(tmp_path / "log.parquet")
    assert ingested(tmp_path / "log.parquet").events == EVENTS


def test_parquet_as_spark_writes_it_holds_instants(tmp_path):
    table = pa.table({"user": [{"id": 1}], "item": [b"A"], "time": [EVENTS[0][2]]})
    pq.write_table(table, tmp_path / "log", use_deprecated_int96_timestamps=True)
    result = ingested(tmp_path / "log", timezone="Asia/Tokyo")
    assert result.events == [("1", "A", EVENTS[0][2], None)]


def test_partition_folders_are_columns(tmp_path):
    write(tmp_path / "logs/date=2024-01-31/event=add%20to%20cart/part-0.csv", "user,item", "u,A")
    write(tmp_path / "logs/_temporary/0/part-1.csv", "user,item", "half,written")
    result = ingested(tmp_path / "logs")
    assert result.column("user", "time", "type") == [("u", utc("2024-01-31"), "add to cart")]


def test_a_date_does_not_displace_a_more_exact_time(tmp_path):
    log = write(tmp_path / "dt=2024-01-31/a.csv", "user,item,viewed_at", "u,A,2024-01-31 10:00")
    assert ingested(log).column("time") == [utc("2024-01-31 10:00")]
    write(log, "user,item,date,viewed_at", "u,A,2024-01-31,2024-01-31 10:00")
    with pytest.raises(InputError, match="could be date or viewed_at"):
        ingested(log, name="other")


@pytest.mark.parametrize(
    ("files", "others"),
    [
        ({"u.data": "1\t10\t4\t1706659200\n2\t20\t3\t1706659200"}, ["u.item", "u1.base"]),
        ({"ratings.dat": "1::10::4::1706659200\n2::20::3::1706659200"}, ["movies.dat"]),
        (
            {
                "ratings.csv": "userId,movieId,rating,timestamp\n"
                "1,10,4,1706659200\n2,20,3,1706659200"
            },
            ["movies.csv", "tags.csv"],
        ),
        ({"combined_data_1.txt": "10:\n1,4,2024-01-31\n20:\n2,3,2024-01-31"}, ["movie_titles.csv"]),
        ({"mv_01.txt": "10:\n1,4,2024-01-31", "mv_02.txt": "20:\n2,3,2024-01-31"}, ["probe.txt"]),
    ],
)
def test_published_data_sets(tmp_path, files, others):
    for name, text in (files | dict.fromkeys(others, "something,else")).items():
        write(tmp_path / "set" / name, text)
    day = utc("2024-01-31")
    assert ingested(tmp_path / "set").events == [("1", "10", day, 4), ("2", "20", day, 3)]


def test_an_unclosed_quote_in_an_id_costs_one_row(tmp_path):
    rows = [f"2024-01-31,u{n},A" for n in range(5)]
    result = leniently(write(tmp_path / "log.csv", "time,user,item", '2024-01-31,x,"A', *rows))
    assert result.column("user") == [f"u{n}" for n in range(5)]
    assert [row["content"] for row in result.rejected] == ['2024-01-31,x,"A']


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("between", [0, 1, 800])
@pytest.mark.parametrize("position", [0, 2, 3])
def test_rows_between_two_stray_quotes_are_all_read(tmp_path, separator, between, position):
    titles = ["Intro", '"Open Road', *["Tune"] * between, 'Night Mix 12"', "Outro"]
    rows = [HEADER.split(","), *([f"u{n}", "A", "2024-01-31"] for n in range(len(titles)))]
    for row, title in zip(rows, ["song", *titles], strict=True):
        row.insert(position, title)
    log = write(tmp_path / "log.csv", *map(separator.join, rows))
    result = ingested(log, {"columns": {"title": "song"}})
    assert result.column("user", "title") == [(f"u{n}", title) for n, title in enumerate(titles)]


@pytest.mark.parametrize(
    "lines",
    [
        ["user,item,time,note", '1,2,2024-01-31,"Colours:', 'red, green, blue, 4 more"'],
        ["user,item,note,time", '1,2,"Hi, you', 'yes, no, maybe",2024-01-31'],
    ],
)
def test_a_quoted_text_whose_lines_are_as_wide_as_rows_is_one_cell(tmp_path, lines):
    result = ingested(write(tmp_path / "log.csv", *lines))
    assert (result.column("user", "item"), result.note.counts["rows"]) == ([("1", "2")], 1)


def test_another_encoding_needs_its_setting(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "log.csv").write_bytes(CLEAN.encode(encoding))
        with pytest.raises(InputError, match=r"log\.csv has bytes .* source\.encoding"):
            ingested(tmp_path / "log.csv", name=encoding)
        result = ingested(tmp_path / "log.csv", {"encoding": encoding}, name=encoding)
        assert result.events == EVENTS


def test_day_and_month_are_settled_by_the_whole_folder(tmp_path):
    write(tmp_path / "logs/a.csv", HEADER, "u,A,01/02/2024")
    with pytest.raises(InputError, match=r"Column time .* 01/02/2024.* source\.time_format"):
        ingested(tmp_path / "logs")
    write(tmp_path / "logs/b.csv", HEADER, "u,A,01/13/2024")
    assert ingested(tmp_path / "logs").column("time") == [utc("2024-01-02"), utc("2024-01-13")]


def test_a_file_with_day_and_month_the_other_way_round_is_not_half_read(tmp_path):
    write(tmp_path / "logs/a.csv", HEADER, "a,A,31/01/2024")
    write(tmp_path / "logs/b.csv", HEADER, "b,A,02/03/2024", "b,A,02/13/2024", "b,A,02/14/2024")
    write(tmp_path / "logs/typo.csv", HEADER, "c,A,02/03/2024", "c,A,02/13/2024")
    result = leniently(tmp_path / "logs")
    assert result.column("user", "time") == [("a", utc("2024-01-31")), ("c", utc("2024-03-02"))]
    assert "time is month_first in this file" in result.rejected[0]["reason"]


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ("17850", "17850.0", "user is written like 17.0 in b.csv and like 17 in a.csv"),
        ("17850", "4.00638E+12", "user has ids like 4.00638E+12 in b.csv"),
    ],
)
def test_ids_that_a_tool_took_for_numbers_stay_and_are_named(tmp_path, first, second, warning):
    write(tmp_path / "logs/a.csv", HEADER, f"{first},A,2024-01-31")
    write(tmp_path / "logs/b.csv", HEADER, f"{second},A,2024-01-31")
    result = ingested(tmp_path / "logs")
    assert result.column("user") == [first, second]
    assert result.warnings.startswith(warning)
    assert bool(result.warnings) == bool(warning)


def test_netflix_blocks_with_carriage_returns(tmp_path):
    (tmp_path / "mv_1.txt").write_bytes(b"7:\r3,5,2005-09-06\r")
    assert ingested(tmp_path / "mv_1.txt").events == [("3", "7", utc("2005-09-06"), 5)]


def test_a_parquet_column_twice(tmp_path):
    pq.write_table(pa.table([["u"], ["v"]], ["user", "user"]), tmp_path / "log.parquet")
    with pytest.raises(InputError, match="several columns called user"):
        ingested(tmp_path / "log.parquet")


def test_a_point_between_semicolons_could_group_thousands(tmp_path):
    log = write(tmp_path / "log.csv", "user;item;time;qty", "u;A;31.01.2024;1.234")
    with pytest.raises(InputError, match=r"qty could have thousands .*source\.decimal"):
        ingested(log)
    assert ingested(log, {"decimal": ","}).column("value") == [1234]


def test_epoch_units(tmp_path):
    seconds = write(tmp_path / "s.csv", HEADER, "u,A,1700000000")
    millis = write(tmp_path / "ms.csv", HEADER, "u,A,1700000000000")
    for log, unit in [(seconds, "seconds"), (millis, "milliseconds")]:
        for declared in (None, unit):
            result = ingested(log, {"time_format": declared})
            assert result.column("time") == [utc("2023-11-14 22:13:20")]
    with pytest.raises(InputError, match="time looks like milliseconds"):
        ingested(millis, {"time_format": "seconds"})
    with pytest.raises(InputError, match="time looks like seconds"):
        ingested(seconds, {"time_format": "milliseconds"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", b"", "has no rows"),
        ("log.csv", b"user,item,time\n", "has no rows"),
        ("log.csv.gz", b"", "has no rows"),
        ("log.csv", b"a,b,c\n1,2,3", "its columns are a, b, c. Set source.columns.user"),
        ("log.csv", b"user,user,item,time\n1,2,3,2024-01-01", "user"),
        ("log.csv", b"user,item,time\nu,A,45323.5", "spreadsheet"),
        ("log.csv", b"user,item,time\nu,A," + b"9" * limits.MAX_LINE_BYTES, "line longer than"),
        ("log.csv", b"user,item,time\nu,A,24-01-15", "the year could be first or last"),
        ("log.xlsx", b"PK\x03\x04", "workbook"),
        ("log.csv", gzip.compress(CLEAN.encode()), r"must end in \.gz"),
        ("log.csv.gz", gzip.compress(CLEAN.encode() * 99)[:-30], "Cannot read"),
        ("log.csv.gz", CLEAN.encode(), "Cannot read"),
        ("log.parquet", CLEAN.encode(), "Cannot read"),
        ("log.json", b'{\n "user": 1,\n "item": 2\n}', "not JSON Lines"),
        ("log.json", b'[\n {"user": 1, "item": 2},\n {"user"', "cut short .* from line 3"),
        ("log.json", b'[\n {"user": 1, "item": 2},\n', "cut short"),
        ("log.json", b'// Orders\n[\n {"user": 1},\n]', "not JSON Lines"),
        ("log.parquet.gz", gzip.compress(b"PAR1"), "inside an archive: unpack it"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_sentence(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        ingested(tmp_path / name)
    assert "\n" not in str(caught.value)
    assert "copies" not in str(caught.value)


def test_a_table_with_a_transaction_log_is_refused(tmp_path):
    write(tmp_path / "table/_delta_log/0.json", "{}")
    with pytest.raises(InputError, match="Delta"):
        ingested(tmp_path / "table")


def test_a_file_may_lack_the_titles_but_not_every_file(tmp_path):
    write(tmp_path / "logs/a.csv", HEADER, "u,A,2024-01-31")
    with pytest.raises(InputError, match=r"no column name \(source\.columns\.title\)"):
        ingested(tmp_path / "logs", {"columns": {"title": "name"}})
    write(tmp_path / "logs/b.csv", f"{HEADER},name", "u,A,2024-02-01,Apple")
    result = ingested(tmp_path / "logs", {"columns": {"title": "name"}})
    assert result.column("title") == [None, "Apple"]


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
        result = leniently(Path(folder, name))
        return result.column("user", "item"), result.note.counts, result.rejected, len(result.parts)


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
    assert sorted(row["content"] for row in rejected) == sorted(
        line for line in lines if "A" not in line
    )


def test_a_large_file_is_read_in_several_pieces():
    frame = pd.DataFrame({"user": map(str, range(100)), "item": "A", "time": 1700000000})
    groups = frame.to_parquet(row_group_size=10)
    for name, content in [("log.csv", frame.to_csv().encode()), ("log.parquet", groups)]:
        pairs, _, _, parts = in_small_pieces(name, content)
        assert pairs == [(str(user), "A") for user in range(100)]
        assert parts > 2


FORMATS = ["jsonl", "json", "parquet"]


def encoded(records, kind):
    if kind == "parquet":
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(records), buffer, row_group_size=10)
        return buffer.getvalue().to_pybytes()
    return (json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records))).encode()


@pytest.fixture(params=FORMATS)
def saved(request, tmp_path):
    def save(*records):
        path = tmp_path / f"log.{request.param}"
        path.write_bytes(
            encoded([{"time": 1700000000} | record for record in records], request.param)
        )
        return path

    return save


def test_each_id_is_an_event_and_an_empty_array_is_counted(saved):
    log = saved(
        {"user": "u", "sku": ["A", "B"], "qty": [1, 2], "tags": ["x", "y", "z"]},
        {"user": "v", "sku": [], "qty": [], "tags": []},
        {"user": "w", "sku": ["C", None], "qty": [3, 4], "tags": None},
        {"user": "x", "sku": ["D", "E"], "qty": [5], "tags": None},
    )
    result = leniently(log, {"columns": {"value": "qty"}})
    assert result.column("user", "item", "value") == [("u", "A", 1), ("u", "B", 2), ("w", "C", 3)]
    reasons = ["sku is empty"] * 2 + ["the record's arrays are of different lengths"] * 2
    assert [row["reason"] for row in result.rejected] == reasons
    assert [json.loads(row["content"])["user"] for row in result.rejected] == list("vwxx")
    assert result.note.counts["rows"] == 7


def test_the_fields_of_an_arrays_objects_are_columns(saved):
    items = [{"item_id": "A", "quantity": 2}, {"item_id": "B", "quantity": -1}]
    log = saved({"user_id": "u", "items": items}, {"user_id": "v", "items": None})
    result = leniently(log)
    assert result.column("item", "value", "dislike") == [("A", 2, False), ("B", -1, True)]
    assert [row["reason"] for row in result.rejected] == ["items.item_id is empty"]
    with pytest.raises(InputError, match=r"no column items .* items\.item_id"):
        ingested(log, {"columns": {"item": "items"}})


def test_arrays_within_arrays(saved):
    orders = [{"at": 1700000000, "skus": ["A", "B"]}, {"at": 1700000060, "skus": ["C"]}]
    columns = {"item": "orders.skus", "time": "orders.at"}
    result = ingested(saved({"user": "u", "orders": orders}), {"columns": columns})
    minutes = [(item, time.minute) for item, time in result.column("item", "time")]
    assert minutes == [("A", 13), ("B", 13), ("C", 14)]


def test_an_items_genres_stay_one_category(saved):
    result = read_items_file(
        ItemsSettings(path=str(saved({"id": 1, "genres": ["Crime", "Drama"]})))
    ).items
    assert result[["id", "category"]].to_numpy().tolist() == [["1", "Crime|Drama"]]


@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=12)
@given(st.lists(st.lists(st.text('a],"\n', min_size=1, max_size=3), max_size=3), max_size=25))
def test_every_element_is_a_row(kind, baskets):
    baskets = [["first"], *baskets]
    orders = [
        {"user": str(user), "time": 1700000000, "items": [{"id": item} for item in basket]}
        for user, basket in enumerate(baskets)
    ]
    pairs, counts, _, _ = in_small_pieces(f"log.{kind}", encoded(orders, kind))
    assert pairs == [(str(user), item) for user, basket in enumerate(baskets) for item in basket]
    assert counts["rows"] == len(pairs) + baskets.count([])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_may_be_longer_than_a_line_may(tmp_path, indent):
    event = {"user": "u", "item": "A", "time": 1700000000, "note": "x" * 100_000}
    (tmp_path / "log.json").write_text(json.dumps([*[event] * 25, 7], indent=indent))
    result = leniently(tmp_path / "log.json")
    assert (result.note.counts["events"], result.rejected[0]["content"]) == (25, "7")


@pytest.mark.parametrize(
    ("separator", "cell"),
    [(" and ", "apple and bread"), (", ", "[apple, bread, ]"), ("||", "||apple||bread||")],
)
def test_a_separator_takes_no_character_of_an_id(tmp_path, separator, cell):
    log = write(tmp_path / "log.csv", HEADER, f'u,"{cell}",2024-01-01')
    assert ingested(log, {"item_separator": separator}).column("item") == ["apple", "bread"]


@pytest.mark.parametrize(
    ("log", "others", "skipped"),
    [
        ("ratings.csv", ["movies.csv", "tags.csv", "README.txt"], "ratings_2025.csv"),
        ("log.csv", [], "log.json"),
    ],
)
def test_a_skipped_file_is_named_with_the_remedy(tmp_path, log, others, skipped):
    for name in (log, skipped, *others):
        write(tmp_path / "logs" / name, HEADER, "u,A,2024-01-01")
    (warning,) = ingested(tmp_path / "logs").note.warnings
    assert f": {skipped}. " in warning
    assert "source.path" in warning


@pytest.mark.parametrize("path", ["", "*.csv", "**/*.csv", "*/b.csv", "old", "a.csv", "ol?"])
def test_a_path_covers_the_files_that_it_lists(tmp_path, path):
    files = [str(write(tmp_path / name, HEADER)) for name in ("B.CSV", "a.csv", "old/b.csv")]
    covered = [file for file in files if path_covers(str(tmp_path / path), file)]
    assert covered == list(list_files(str(tmp_path / path)).stamps)
