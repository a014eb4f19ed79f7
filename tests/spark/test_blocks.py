"""Rows that stay in Python between kernels are the rows that Spark would have handed on."""

import datetime as dt
import threading

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from evenhand.spark import session
from evenhand.spark.blocks import Block, as_bytes, map_blocks, sum_blocks
from evenhand.spark.parquet import (
    read_files_in_python,
    read_folder_in_python,
    select_keeping_fusion,
    write_in_python,
)
from evenhand.spark.ragged import Ragged
from evenhand.storage import Location

SCHEMA = "id long, items array<int>"


def seen_by_a_kernel(frame):
    found = sum_blocks(frame, lambda block: {"rows": block.batch.to_pylist()})
    return sorted(found.get("rows", []), key=str)


def seen_by_spark(frame):
    return sorted((row.asDict() for row in frame.collect()), key=str)


def test_a_written_table_is_the_same_to_kernels_and_to_sql(spark, tmp_path):
    def counting(block):
        return {"items": Ragged.from_rows(range(number) for number in block["id"])}

    folder = Location.of(tmp_path / "table [1]")
    for rows in (5, 3, 0):
        write_in_python(map_blocks(spark.range(rows, numPartitions=4), counting, SCHEMA), folder)
        table = read_folder_in_python(spark, folder, SCHEMA)
        expected = [{"id": number, "items": list(range(number))} for number in range(rows)]
        assert seen_by_a_kernel(table) == seen_by_spark(table) == expected
        assert seen_by_a_kernel(select_keeping_fusion(table, "id")) == [
            {"id": number} for number in range(rows)
        ]
        assert seen_by_a_kernel(table.where("id > 1")) == expected[2:]


def test_later_events_are_left_out_whichever_columns_are_read(spark, tmp_path):
    end, file = dt.datetime(2024, 1, 2, tzinfo=dt.UTC), Location.of(tmp_path / "part.parquet")
    file.write_table(pa.table({"id": [1, 2], "time": [end - dt.timedelta(microseconds=1), end]}))
    ids = select_keeping_fusion(
        read_files_in_python(spark, [file], "id long, time timestamp", before=end), "id"
    )
    assert seen_by_a_kernel(ids) == seen_by_spark(ids) == [{"id": 1}]


@given(st.lists(st.lists(st.integers(-5, 5), max_size=4), min_size=1), st.integers(0, 3))
def test_rows_come_back_from_bytes_also_in_a_slice(rows, start):
    column = pa.concat_arrays([as_bytes(Ragged.from_rows(rows)), pa.nulls(1, pa.binary())])
    start = min(start, len(rows))
    assert Block.of({"x": column[start:]}).unpacked("x", np.int32).tolist() == [*rows[start:], []]


def test_long_work_shows_how_many_tasks_are_done(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "PROGRESS_SECONDS", 0.05)
    lines = []

    def note(text):
        lines.append(text)
        if "1 of 2 tasks done" in text:
            (tmp_path / "seen").touch()

    def second_waits(number):
        for _ in range(1_200 * number):
            if not (tmp_path / "seen").exists():
                threading.Event().wait(0.05)

    with session.report_progress(spark, note):
        spark.sparkContext.parallelize([0, 1], 2).foreach(second_waits)
    assert any(text.endswith("1 of 2 tasks done") for text in lines)


def test_only_the_attempt_that_spark_counts_is_kept(spark, tmp_path):
    folder = Location.of(tmp_path / "table")

    def beside_a_killed_attempt(block):
        (folder / "_attempts" / "0.parquet").write_table(pa.table({"id": [7]}))
        return {}

    spark.range(1).count()
    write_in_python(
        map_blocks(spark.range(3, numPartitions=1), beside_a_killed_attempt, "id long"), folder
    )
    assert [file.name for file in folder.children()] == ["_SUCCESS", "part-00000.parquet"]
    assert folder.read_table()["id"].to_pylist() == [0, 1, 2]
