import json

import pytest

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.items import read_items_file
from evenhand.ingest.settings import ItemsSettings
from evenhand.runs.pinned import read_pinned_items
from tests.ingest.support import HEADER, ingested, write

PLACES = {"item": "id", "lat": "lat", "lon": "lon"}


def items(tmp_path, columns, *lines):
    return read_items_file(
        ItemsSettings(path=str(write(tmp_path / "items.csv", *lines)), columns=columns)
    )


def test_columns_are_recognised_and_kept_as_attributes(tmp_path):
    found = items(
        tmp_path, {}, "ID,Name,Brand ", '007,"Nails, 2""",Acme', "7,Glue,", "7,Again,"
    ).items
    assert found[["id", "title", "attribute:brand"]].to_numpy().tolist() == [
        ["007", 'Nails, 2"', "Acme"],
        ["7", "Glue", None],
    ]


@pytest.mark.parametrize(
    ("name", "line", "category"),
    [
        ("u.item", "1|Léon, the Film|01-Jan-1994||url|0|1|0|0|0|0|1" + "|0" * 12, "Action|Crime"),
        ("movie_titles.csv", "1,1994,Léon, the Film", None),
    ],
)
def test_item_files_of_published_data_sets(tmp_path, name, line, category):
    (tmp_path / name).write_bytes(line.encode("latin-1"))
    (row,) = read_items_file(ItemsSettings(path=str(tmp_path / name))).items.to_dict("records")
    assert (row["id"], row["title"], row.get("category")) == ("1", "Léon, the Film", category)


def test_movies_dat_is_utf_8_unless_set_otherwise(tmp_path):
    path = write(tmp_path / "movies.dat", "007::Léon, the Film::Action|Crime")
    found = read_items_file(ItemsSettings(path=str(path))).items[["id", "title", "category"]]
    assert found.to_numpy().tolist() == [["007", "Léon, the Film", "Action|Crime"]]
    path.write_bytes(path.read_text().encode("latin-1"))
    with pytest.raises(InputError, match=r"movies\.dat has bytes .* items\.encoding"):
        read_items_file(ItemsSettings(path=str(path)))
    assert (
        read_items_file(ItemsSettings(path=str(path), encoding="latin-1")).items["title"][0]
        == "Léon, the Film"
    )


def test_bad_coordinates_are_rejected_and_the_place_stays(tmp_path):
    rows = ["a;35,675;139,7", "b;91;139", "c;35;181", "d;north;139", "e;;", "f;NaN;139", ";1;1"]
    found = items(tmp_path, PLACES, "id;lat;lon", *rows)
    assert found.items["id"].tolist() == list("abcdef")
    assert found.items[["lat", "lon"]].dropna(how="all").to_numpy().tolist() == [[35.675, 139.7]]
    assert dict(zip(found.rejected["content"], found.rejected["reason"], strict=True)) == {
        "b;91;139": "the latitude is not between -90 and 90",
        "c;35;181": "the longitude is not between -180 and 180",
        "d;north;139": "the latitude is not a number",
        ";1;1": "the item's id is empty",
    }


def test_coordinates_are_recognised_if_they_are_numbers(tmp_path):
    assert items(tmp_path, {}, "id,Latitude,lng", "a,1.5,2").items["lon"].tolist() == [2]
    assert "lat" not in items(tmp_path, {}, "id,lat,long", "a,1.5,yes").items


def test_swapped_coordinates_are_named(tmp_path):
    with pytest.raises(InputError, match=r"look swapped in .*items\.csv"):
        items(tmp_path, PLACES, "id,lat,lon", "a,139.7,35.6", "b,139.8,35.7", "paris,2.3,48.8")


def test_availability(tmp_path):
    columns = {"item": "sku", "available": "stock"}
    rows = ["a,Yes", "b,FALSE", "c,12", "d,0", "e,", "f,out of stock", "g,0", "g,3"]
    found = items(tmp_path, columns, "sku,stock", *rows).items
    assert found["id"][found["available"]].tolist() == list("aceg")
    with pytest.raises(InputError, match=r"items\.columns\.available\) has 'maybe'"):
        items(tmp_path, columns, "sku,stock", "a,maybe")


def test_mistakes_name_the_setting(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"no column kind \(items\.columns\.category\)"):
        items(tmp_path, {"category": "kind"}, "id,name", "a,b")
    with pytest.raises(InputError, match=r"`item: NAME` to items\.columns"):
        items(tmp_path, {}, "nummer,name", "a,b")
    monkeypatch.setattr(limits, "MAX_ITEMS", 2)
    with pytest.raises(InputError, match="more than the limit of 2 items"):
        items(tmp_path, {}, "id", "a", "b", "c")


def test_a_run_pins_the_file_and_keeps_its_rejects(tmp_path, home):
    log = write(tmp_path / "log.csv", HEADER, "u,a,2024-01-01")
    places = {
        "path": str(write(tmp_path / "p.csv", "id,lat,lon", "a,1,2", "b,999,2")),
        "columns": PLACES,
    }
    found = ingested(log, items=places)
    assert found.note.counts["rejected_items"] == 1
    assert json.loads((home / "log/rejected-items.jsonl").read_text())["content"] == "b,999,2"

    write(tmp_path / "p.csv", "id,lat,lon", *(f"{n},999,2" for n in range(20)))
    assert read_pinned_items(found.run)["id"].tolist() == ["a", "b"]
    with pytest.raises(InputError, match=r"20 of 20 rows .* latitude"):
        ingested(log, items=places)
