"""Orders that hold their items in an array."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.errors import InputError
from evenhand.ingest.items import read_items_file
from evenhand.ingest.settings import ItemsSettings
from tests.ingest.support import ingested, leniently
from tests.ingest.test_pieces import in_small_pieces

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
        path.write_bytes(encoded([{"time": 1700000000} | own for own in records], request.param))
        return path

    return save


def test_each_id_is_an_event_and_an_empty_array_is_counted(saved):
    log = saved(
        {"user": "u", "sku": ["A", "B"], "qty": [1, 2], "tags": ["x", "y", "z"]},
        {"user": "v", "sku": [], "qty": [], "tags": []},
        {"user": "w", "sku": ["C", None], "qty": [3, 4], "tags": None},
        {"user": "x", "sku": ["D", "E"], "qty": [5], "tags": None},
    )
    found = leniently(log, {"columns": {"value": "qty"}})
    assert found.column("user", "item", "value") == [("u", "A", 1), ("u", "B", 2), ("w", "C", 3)]
    reasons = ["sku is empty"] * 2 + ["the record's arrays are of different lengths"] * 2
    assert [row["reason"] for row in found.rejected] == reasons
    assert [json.loads(row["content"])["user"] for row in found.rejected] == list("vwxx")
    assert found.note.counts["rows"] == 7


def test_the_fields_of_an_arrays_objects_are_columns(saved):
    items = [{"item_id": "A", "quantity": 2}, {"item_id": "B", "quantity": -1}]
    log = saved({"user_id": "u", "items": items}, {"user_id": "v", "items": None})
    found = leniently(log)
    assert found.column("item", "value", "dislike") == [("A", 2, False), ("B", -1, True)]
    assert [row["reason"] for row in found.rejected] == ["items.item_id is empty"]
    with pytest.raises(InputError, match=r"no column items .* items\.item_id"):
        ingested(log, {"columns": {"item": "items"}})


def test_arrays_within_arrays(saved):
    orders = [{"at": 1700000000, "skus": ["A", "B"]}, {"at": 1700000060, "skus": ["C"]}]
    columns = {"item": "orders.skus", "time": "orders.at"}
    found = ingested(saved({"user": "u", "orders": orders}), {"columns": columns})
    minutes = [(item, time.minute) for item, time in found.column("item", "time")]
    assert minutes == [("A", 13), ("B", 13), ("C", 14)]


def test_an_items_genres_stay_one_category(saved):
    found = read_items_file(
        ItemsSettings(path=str(saved({"id": 1, "genres": ["Crime", "Drama"]})))
    ).items
    assert found[["id", "category"]].to_numpy().tolist() == [["1", "Crime|Drama"]]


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
    found = leniently(tmp_path / "log.json")
    assert (found.note.counts["events"], found.rejected[0]["content"]) == (25, "7")
