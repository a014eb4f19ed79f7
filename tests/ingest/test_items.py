"""The items file: its rows, and what its columns are taken for in the forms that shops export."""

import datetime as dt
import json

import pandas as pd
import pytest

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.items import read_items_file
from evenhand.ingest.settings import ItemsSettings
from evenhand.pipeline.run_input import read_items_copy
from tests.ingest.support import HEADER, ingested, write

PLACES = {"item": "id", "lat": "lat", "lon": "lon"}


def items(tmp_path, columns, *lines):
    return read_items_file(
        ItemsSettings(path=str(write(tmp_path / "items.csv", *lines)), columns=columns)
    )


def test_columns_are_recognised_and_kept_as_attributes(tmp_path):
    result = items(
        tmp_path, {}, "ID,Name,Brand ", '007,"Nails, 2""",Acme', "7,Glue,", "7,Again,"
    ).items
    assert result[["id", "title", "attribute:brand"]].to_numpy().tolist() == [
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
    result = read_items_file(ItemsSettings(path=str(path))).items[["id", "title", "category"]]
    assert result.to_numpy().tolist() == [["007", "Léon, the Film", "Action|Crime"]]
    path.write_bytes(path.read_text().encode("latin-1"))
    with pytest.raises(InputError, match=r"movies\.dat has bytes .* items\.encoding"):
        read_items_file(ItemsSettings(path=str(path)))
    assert (
        read_items_file(ItemsSettings(path=str(path), encoding="latin-1")).items["title"][0]
        == "Léon, the Film"
    )


def test_bad_coordinates_are_rejected_and_the_place_stays(tmp_path):
    rows = ["a;35,675;139,7", "b;91;139", "c;35;181", "d;north;139", "e;;", "f;NaN;139", ";1;1"]
    result = items(tmp_path, PLACES, "id;lat;lon", *rows)
    assert result.items["id"].tolist() == list("abcdef")
    assert result.items[["lat", "lon"]].dropna(how="all").to_numpy().tolist() == [[35.675, 139.7]]
    assert dict(zip(result.rejected["content"], result.rejected["reason"], strict=True)) == {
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
    result = items(tmp_path, columns, "sku,stock", *rows).items
    assert result["id"][result["available"]].tolist() == list("aceg")
    with pytest.raises(InputError, match=r"items\.columns\.available\) has 'maybe'"):
        items(tmp_path, columns, "sku,stock", "a,maybe")


def test_mistakes_name_the_setting(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"no column kind \(items\.columns\.category\)"):
        items(tmp_path, {"category": "kind"}, "id,name", "a,b")
    with pytest.raises(InputError, match=r"{item: NAME}` under `items`"):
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
    result = ingested(log, items=places)
    assert result.note.counts["rejected_items"] == 1
    assert json.loads((home / "log/rejected-items.jsonl").read_text())["content"] == "b,999,2"

    write(tmp_path / "p.csv", "id,lat,lon", *(f"{n},999,2" for n in range(20)))
    assert read_items_copy(result.run)["id"].tolist() == ["a", "b"]
    with pytest.raises(InputError, match=r"20 of 20 rows .* latitude"):
        ingested(log, items=places)


SHOPIFY = [
    "Handle,Title,Body (HTML),Vendor,Product Category,Type,Tags,Published,Option1 Name,"
    "Option1 Value,Variant SKU,Variant Grams,Variant Inventory Tracker,Variant Inventory Qty,"
    "Variant Inventory Policy,Variant Price,Variant Barcode,Image Src,Image Position,Status",
    'shirt,Linen shirt,"<p>Soft,\nloose</p>",Acme,,Shirts,"summer, linen",true,Size,S,SH-S,250,'
    "shopify,4,deny,45.00,,https://example.com/a.jpg,1,active",
    "shirt,,,,,,,,,M,SH-M,260,shopify,0,deny,45.00,,,,",
    "shirt,,,,,,,,,L,SH-L,270,shopify,-2,continue,45.00,,,,",
    "shirt,,,,,,,,,,,,,,,,,https://example.com/b.jpg,2,",
    "card,Gift card,,Own,,Gifts,,true,Title,Default Title,'0071,0,,0,deny,10.00,,,,active",
    "hat,Straw hat,,Own,,Hats,,true,Size,S,HAT-S,90,shopify,8,deny,20.00,,,,draft",
    "hat,,,,,,,,,M,HAT-M,95,shopify,8,deny,20.00,,,,",
    "belt,Belt,,Own,,Belts,,false,Title,Default Title,BELT,90,shopify,8,deny,20.00,,,,active",
]
WOOCOMMERCE = [
    'ID,Type,SKU,"GTIN, UPC, EAN, or ISBN",Name,Published,"Is featured?","Visibility in catalog",'
    '"Short description",Description,"Tax status","In stock?",Stock,"Low stock amount",'
    '"Backorders allowed?","Regular price",Categories,Tags,Parent,Position',
    '11,variable,HOOD,,Hoodie,1,0,visible,Warm,,taxable,1,,,0,,"Clothing > Hoodies, Sale",,,0',
    '12,variation,HOOD-R,,"Hoodie - Red",1,0,visible,,,taxable,0,0,,0,40,,,HOOD,1',
    '13,variation,HOOD-B,,"Hoodie - Blue",1,0,visible,,,taxable,backorder,0,,notify,40,,,id:11,2',
    "14,simple,CAP,,Cap,'-1,0,visible,,,taxable,1,5,,0,15,Clothing,,,0",
    "15,simple,PIN,,Pin,1,0,hidden,,,taxable,1,5,,0,2,Sale,,,0",
    "16,simple,,,Poster,1,0,visible,,,taxable,1,,,0,9,Decor,,,0",
]


def read(tmp_path, *lines, log=None, **settings):
    path = write(tmp_path / "items.csv", *lines)
    log_items = None if log is None else pd.Series(log)
    return read_items_file(ItemsSettings(path=str(path), **settings), log_items=log_items)


def on_sale(result):
    return result.items["id"][result.items["available"]].tolist()


def pinned(tmp_path, ordered, *lines):
    """The items as a run pins them for a pipeline file that gives only the two paths."""
    log = write(tmp_path / "log.csv", HEADER, *(f"u,{item},2024-01-01" for item in ordered))
    result = ingested(log, items={"path": str(write(tmp_path / "products.csv", *lines))})
    return read_items_copy(result.run), result.note


@pytest.mark.parametrize(
    ("name", "yes", "no"),
    [
        ("available", "true", "false"),
        ("stock_status", "instock", "outofstock"),
        ("In stock?", "1", "0"),
        ("is_in_stock", "Y", "N"),
        ("stock", "1 200", "0"),
        ("Variant Inventory Qty", "3", "-1"),
        ("UnitsInStock", "39", "0"),
        ("availability", "https://schema.org/PreOrder", "https://schema.org/OutOfStock"),
        ("qty", "2", "0"),
        ("status", "publish", "draft"),
        ("is_active", "TRUE", "FALSE"),
        ("Discontinued", "0", "1"),
        ("warehouse_stock", "5", "0"),
        ("Lagerbestand", "5", "0"),
        ("Status", "aktiv", "inaktiv"),
        ("state", "active", "retired"),
        ("for_sale", "true", "false"),
        ("Product Visible?", "Y", "N"),
        ("deleted_at", "NULL", "2024-01-01 10:00"),
    ],
)
def test_a_run_heeds_stock_and_status_unasked_and_says_so(tmp_path, name, yes, no):
    items, note = pinned(tmp_path, "abc", f"item_id,{name}", f"a,{yes}", f"b,{no}", "c,")
    assert items["available"].tolist() == [True, False, True]
    assert any(name in phrase for phrase in note.recognised)


def test_the_id_is_the_column_that_holds_the_logs_items(tmp_path):
    lines = "ID,SKU,ref,Name,price", "7,P0,x,Mug,8", "8,P1,y,Jug,7"
    for ids in (["P0", "P1"], ["7", "8"], ["x", "y"]):
        assert pinned(tmp_path / ids[0], ids, *lines)[0]["id"].tolist() == ids


def test_an_item_with_a_row_for_each_category_is_in_each(tmp_path):
    items, _ = pinned(
        tmp_path, "a", "id,name,kind", "a,Port,Gifts", "a,Rum,Wine", "b,Mug,", "a,,Wine"
    )
    assert items[["title", "category"]].to_numpy().tolist() == [
        ["Port", "Gifts|Wine"],
        ["Mug", None],
    ]


def test_a_shopify_export(tmp_path):
    result = read(tmp_path, *SHOPIFY, log=["SH-M", "BELT"])
    assert on_sale(result) == ["SH-S", "SH-L", "0071"]
    variant = result.items.set_index("id").loc["SH-M", ["title", "category", "attribute:vendor"]]
    assert variant.tolist() == ["Linen shirt", "Shirts", "Acme"]
    assert result.rejected.empty
    assert on_sale(read(tmp_path, *SHOPIFY, log=["shirt"])) == ["shirt", "card"]


def test_a_woocommerce_export(tmp_path):
    result = read(tmp_path, *WOOCOMMERCE, log=["HOOD-R", "CAP"])
    assert on_sale(result) == ["HOOD", "HOOD-B"]
    assert result.items["category"][:3].tolist() == ["Clothing > Hoodies, Sale"] * 3
    assert result.items["title"][1] == "Hoodie - Red"
    assert on_sale(read(tmp_path, *WOOCOMMERCE, log=["12", "16"])) == ["11", "13", "16"]


@pytest.mark.parametrize("lines", [SHOPIFY, WOOCOMMERCE])
def test_the_completed_settings_read_the_same_items(tmp_path, lines):
    result = read(tmp_path, *lines, log=["SH-S", "CAP"])
    again = read_items_file(result.settings)
    pd.testing.assert_frame_equal(again.items, result.items)
    assert (result.has_stock, result.coverage, again.recognised) == (True, 0.5, [])


@pytest.mark.parametrize(
    ("lines", "role", "answer"),
    [
        (["ID,SKU", "1,2", "2,1"], "item", "SKU"),
        (["id,stock_uk,stock_de", "1,0,5", "2,1,1"], "available", "stock_de"),
        (["id,availability", "1,ships in 2 days", "2,ask us"], "available", "none"),
        (["id,status", "1,active", "2,seasonal"], "status", "none"),
    ],
)
def test_what_is_ambiguous_stops_with_a_line_that_settles_it(tmp_path, lines, role, answer):
    with pytest.raises(InputError, match=f"columns: {{{role}: {answer}}}"):
        read(tmp_path, *lines, log=["1", "2"])
    assert len(read(tmp_path, *lines, log=["1", "2"], columns={role: answer}).items) == 2


def test_numbers_that_equal_some_ids_by_chance_are_no_ids(tmp_path):
    log = list(map(str, range(1, 9)))
    rows = [f"{9 - n},{n},{n},P{n}" for n in range(1, 9)]
    result = read(tmp_path, "id,product_id,brand_id,sku", *rows, log=log)
    assert result.settings.columns.item == "product_id"
    result = read(tmp_path, "sku,price", *(f"P{n},{n % 6}" for n in range(12)), log=log)
    assert (result.settings.columns.item, result.coverage) == ("sku", 0)


def test_a_column_by_which_nothing_is_on_sale_is_not_taken_unasked(tmp_path):
    lines = ["id,qty", *(f"{n},0" for n in range(20))]
    with pytest.raises(InputError, match=r"{available: none}"):
        read(tmp_path, *lines)
    assert on_sale(read(tmp_path, *lines, columns={"available": "qty"})) == []


def test_a_name_alone_makes_no_stock_or_status(tmp_path):
    lines = "StockCode,status,published,quantity", "1,Released,1999,500 g", "2,Rumored,2004,1 l"
    result = read(tmp_path, *lines, "3,Released,2001,6")
    assert "available" not in result.items
    assert not result.has_stock


def test_the_newest_snapshot_up_to_the_runs_date_decides(tmp_path):
    write(tmp_path / "snap/2024-01-01.csv", "id,in_stock", "a,true", "b,false", "deleted,true")
    write(tmp_path / "snap/2024-01-02.csv", "id,in_stock", "a,false", "b,true")
    write(tmp_path / "snap/2024-01-03.csv", "id,in_stock", "a,true", "b,true", "later,true")
    log = write(tmp_path / "log.csv", HEADER, "u,a,2024-01-01", "u,b,2024-01-02")
    settings = {"path": str(tmp_path / "snap"), "columns": {"available": "in_stock"}}
    items = read_items_copy(ingested(log, items=settings).run)
    assert items[["id", "available"]].to_numpy().tolist() == [["a", False], ["b", True]]


def test_snapshots_in_parts_and_several_on_one_day(tmp_path):
    write(tmp_path / "snap/date=2024-01-01/part-0.csv", "id", "a")
    write(tmp_path / "snap/date=2024-01-01/part-1.csv", "id", "b")
    write(tmp_path / "snap/items-2024-01-02T06-00.csv", "id", "morning")
    write(tmp_path / "snap/items-2024-01-02T18-00.csv", "id", "evening")

    def ids(date):
        return (
            read_items_file(ItemsSettings(path=str(tmp_path / "snap")), date=date)
            .items["id"]
            .tolist()
        )

    assert ids(dt.date(2024, 1, 1)) == ids(dt.date(2023, 6, 1)) == ["a", "b"]
    assert ids(None) == ["evening"]


@pytest.mark.parametrize("last", ["Total,,7", "Grand total,,7"])
def test_a_row_of_totals_is_no_item(tmp_path, last):
    items, _ = pinned(tmp_path, "a", "id,name,stock", "a,Mug,3", "b,Jug,4", last)
    assert items["id"].tolist() == ["a", "b"]
    items, _ = pinned(tmp_path / "sold", ["Total"], "id,name", "a,Mug", "Total,Cereal")
    assert items["id"].tolist() == ["a", "Total"]
