"""What a run and `init` recognise in a log's columns, and what they ask."""

import datetime as dt
import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.ingest.archive import conversion
from evenhand.ingest.readers import base
from evenhand.ingest.recognition.meanings import event_type_meaning
from evenhand.ingest.sources.base import FROZEN_INPUT_FILE
from tests.ingest.support import HEADER, ingested, leniently, utc, write


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def printed(*arguments):
        command = ["init", *map(str, arguments)]
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    return printed


def source():
    return load_pipeline(Path("log.yaml")).source


def recognised(result):
    return (result.run.work / FROZEN_INPUT_FILE).read_json()["source"]


def likes(result):
    """The users' and items' pairs that the lists would aim at."""
    goals = recognised(result).get("events", {}).get("goal")
    rows = result.column("user", "item", "type", "dislike")
    return {
        (user, item)
        for user, item, kind, is_dislike in rows
        if not is_dislike and (goals is None or kind.lower() in goals)
    }


def typed_log(path, *days):
    rows = [f"u,{kind},2024-01-{n:02},{kind}" for n, kinds in enumerate(days, 1) for kind in kinds]
    return write(path, f"{HEADER},event", *rows)


def suggested_line(error):
    return yaml.safe_load(re.search(r"add `(.*?)`(?= or| under)", str(error.value))[1])


def orders(count=60):
    """Each order's number, buyer, time, items and fate. A fifth are guests'."""
    draw = random.Random(1)
    for number in range(1001, 1001 + count):
        buyer = draw.randrange(1, 25) if number % 5 else None
        time = f"2024-03-{1 + (number - 1001) // 3:02} 10:{number % 60:02}:00"
        fate = draw.choice(["paid"] * 5 + ["refunded", "cancelled", "failed"])
        yield number, buyer, time, draw.sample(range(30), draw.randint(1, 3)), fate


def bought(user, item):
    return {
        (user.format(buyer), item.format(number))
        for _, buyer, _, items, fate in orders()
        for number in items
        if buyer and fate == "paid"
    }


def shopify():
    for number, buyer, time, items, fate in orders():
        for line, item in enumerate(items):
            of_order = {
                "Financial Status": {"cancelled": "pending", "failed": "voided"}.get(fate, fate),
                "Paid at": f"{time} -0500",
                "Fulfillment Status": "fulfilled",
                "Cancelled at": f"{time} -0500" if fate == "cancelled" else None,
                "Refunded Amount": "0.00",
                "Device ID": number % 2 + 1,
                "Id": 5_000_000 + number,
            }
            yield {
                "Name": f"#{number}",
                "Email": buyer and f"b{buyer}@example.test",
                "Created at": f"{time} -0500",
                "Lineitem quantity": 1,
                "Lineitem name": f"Thing {item}",
                "Lineitem sku": f"S{item}",
                "Lineitem fulfillment status": "fulfilled",
            } | (dict.fromkeys(of_order) if line else of_order)


def woo_order_export():
    for number, buyer, time, items, fate in orders():
        for line, item in enumerate(items, 1):
            yield {
                "Order Number": number,
                "Order Status": "Completed" if fate == "paid" else fate.title(),
                "Order Date": time[:16],
                "State Code (Billing)": "NY",
                "Email (Billing)": buyer and f"b{buyer}@example.test",
                "Order Refund Amount": 0,
                "SKU": f"S{item}",
                "Item #": line,
                "Item Name": f"Thing {item}",
                "Quantity (- Refund)": 1,
            }


def woo_row_for_each_item():
    for number, buyer, time, items, fate in orders():
        for item in items:
            yield {
                "order_id": number,
                "order_number": number,
                "order_date": time,
                "status": "wc-processing" if fate == "paid" else f"wc-{fate}",
                "customer_id": buyer,
                "item_id": number * 100 + item,
                "item_product_id": f"S{item}",
                "item_name": f"Thing {item}",
                "item_quantity": 2,
            }


def woo_analytics():
    for number, buyer, time, items, fate in orders():
        yield {
            "Date": time,
            "Order #": number,
            "Status": "completed" if fate == "paid" else fate,
            "Customer": buyer and f"Buyer {buyer}",
            "Customer type": "returning",
            "Product(s)": ", ".join(f"1× Thing {item}" for item in items),
            "Items sold": len(items),
        }


def visits():
    """Each event's step, visitor, account, epoch time, order and items."""
    for number, buyer, time, items, fate in (order for order in orders() if order[1]):
        second, account = int(pd.Timestamp(time).timestamp()), "known" if buyer < 4 else None
        steps = [("page", []), ("list", [90, 91, 92]), *(("view", [item]) for item in items)]
        for step, shown in steps + [("buy", items)] * (fate == "paid"):
            yield step, f"v{buyer}", account, second, number if step == "buy" else None, shown


def ga4():
    names = {"page": "page_view", "list": "view_item_list", "view": "view_item", "buy": "purchase"}
    for step, visitor, account, second, order, items in visits():
        yield {
            "event_date": f"{pd.Timestamp(second, unit='s'):%Y%m%d}",
            "event_timestamp": str(second * 10**6),
            "event_name": names[step],
            "event_params": [{"key": "ga_session_id", "value": {"int_value": "1"}}],
            "user_id": account,
            "user_pseudo_id": visitor,
            "user_first_touch_timestamp": "1700000000000000",
            "ecommerce": {"transaction_id": order or "(not set)"},
            "items": [{"item_id": f"S{item}", "quantity": order and 1} for item in items],
        }


def mixpanel():
    names = {"page": "$mp_web_page_view", "list": "Impression", "view": "Product Viewed"}
    for step, visitor, account, second, _, items in visits():
        for item in items or [None]:
            properties = {
                "time": second,
                "distinct_id": visitor,
                "$user_id": account,
                "$insert_id": "x",
            }
            properties |= {"mp_processing_time_ms": second * 1000}
            properties |= {} if item is None else {"Product ID": f"S{item}"}
            yield {"event": names.get(step, "Purchase Completed"), "properties": properties}


def segment():
    names = {"list": "Product List Viewed", "view": "Product Viewed", "buy": "Order Completed"}
    for step, visitor, account, second, order, items in visits():
        products = [{"product_id": f"S{x}", "sku": f"K{x}", "name": f"Thing {x}"} for x in items]
        products = [product | {"quantity": 1} for product in products]
        properties = products[0] if step == "view" else {"order_id": order, "products": products}
        time = pd.Timestamp(second, unit="s", tz="UTC").isoformat()
        call = (
            {"type": "track", "event": names[step]} if items else {"type": "page", "name": "Home"}
        )
        ids = {"anonymousId": visitor, "userId": account}
        yield (
            ids
            | call
            | {"properties": properties, "timestamp": time, "receivedAt": time, "sentAt": time}
        )


@pytest.mark.parametrize(
    ("export", "user", "item", "answer"),
    [
        (shopify, "b{}@example.test", "S{}", None),
        (woo_order_export, "b{}@example.test", "S{}", None),
        (woo_row_for_each_item, "{}", "S{}", None),
        (woo_analytics, "Buyer {}", "Thing {}", {"item_separator": ","}),
        (ga4, "v{}", "S{}", {"columns": {"user": "user_pseudo_id"}}),
        (mixpanel, "v{}", "S{}", None),
        (segment, "v{}", "S{}", {"columns": {"user": "anonymousId"}}),
    ],
)
def test_an_export_gives_its_purchases_after_at_most_one_question(init, export, user, item, answer):
    if export in (ga4, mixpanel, segment):
        log = write(Path("log.json"), *map(json.dumps, export()))
    else:
        log = Path("log.csv")
        pd.DataFrame(export(), dtype=object).to_csv(log, index=False)
    if answer:
        with pytest.raises(InputError) as asked:
            ingested(log.absolute())
        assert suggested_line(asked) == answer
    bare = ingested(log.absolute(), answer)
    assert likes(bare) == bought(user, item)
    assert bare.note.counts["rejected"] == 0

    printed = init(log)
    assert printed.count("Could not decide") == bool(answer)
    assert not re.search(r"@|Buyer \d|\bv\d", printed + Path("log.yaml").read_text())
    if answer:
        flag, value = re.search(r"Answer with (\S+) (\S+)", printed).groups()
        assert "Next: " in init(log, "--force", flag, value)
    proposed = ingested("", source().model_dump(), name="proposed")
    assert recognised(proposed)["columns"] == recognised(bare)["columns"]
    assert recognised(proposed).get("events") == recognised(bare).get("events")
    if export in (ga4, segment):
        assert len(recognised(bare)["events"]) == 3


def test_a_shop_without_skus_is_offered_its_products_names(tmp_path):
    pd.DataFrame(shopify()).assign(**{"Lineitem sku": None}).to_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match="Lineitem sku is empty in 100%") as asked:
        ingested(tmp_path / "log.csv")
    result = ingested(tmp_path / "log.csv", suggested_line(asked))
    assert likes(result) == bought("b{}@example.test", "Thing {}")


def test_a_till_is_not_taken_for_the_user(tmp_path):
    rows = [f"{n % 2},S{n % 9},2024-01-01 10:{n:02}" for n in range(60)]
    with pytest.raises(InputError, match="Device ID has only 2 different values"):
        ingested(write(tmp_path / "log.csv", "Device ID,sku,time", *rows))


@pytest.mark.parametrize(
    ("types", "roles"),
    [
        (["View", "addtocart", "buy"], {"goal": ["buy"], "interest": ["addtocart", "view"]}),
        (["view", "cart"], {"goal": ["cart"], "interest": ["view"]}),
        (["view"], {"goal": ["view"]}),
        (["impression", "click", "read"], {"goal": ["click", "read"], "shown": ["impression"]}),
        (["play", "view", "skip"], {"goal": ["play"], "interest": ["view"], "dislike": ["skip"]}),
        (["kauf", "Refund"], {"goal": ["kauf"], "dislike": ["refund"]}),
    ],
)
def test_init_and_a_run_give_each_type_the_same_role(init, tmp_path, types, roles):
    log = typed_log(tmp_path / "log.csv", types)
    result = ingested(log)
    assert recognised(result).get("events") == roles
    assert f"goal: {', '.join(roles['goal'])}" in result.note.recognised
    init(log)
    assert source().events.model_dump(mode="json", exclude_defaults=True) == roles


@pytest.mark.parametrize(
    "settings", [None, {"events": {"goal": ["purchase"], "interest": ["view"]}}]
)
def test_an_unknown_type_stops_the_night_on_which_it_appears(tmp_path, settings):
    log = typed_log(tmp_path / "log.csv", ["view", "purchase"], ["refund"], ["zap: on"])
    assert recognised(ingested(log, settings, date="2024-01-02"))["events"]["dislike"] == ["refund"]
    with pytest.raises(InputError, match="meaning is unknown") as asked:
        ingested(log, settings)
    assert "zap: on" in recognised(ingested(log, suggested_line(asked)))["events"]["interest"]


@pytest.mark.parametrize("settings", [None, {"events": {"goal": ["view"]}}])
def test_the_first_purchase_does_not_change_the_goal_unasked(tmp_path, settings):
    log = typed_log(tmp_path / "log.csv", ["view"], ["view"], ["view"], ["view", "purchase"])
    assert recognised(ingested(log, settings, date="2024-01-03"))["events"] == {"goal": ["view"]}
    with pytest.raises(InputError, match=r"purchase.* Set source\.events"):
        ingested(log, settings)


def test_types_that_only_newer_files_have_are_heeded(tmp_path):
    write(tmp_path / "logs/2024-01-01.csv", HEADER, "u,A,2024-01-01")
    write(tmp_path / "logs/2024-01-02.csv", f"{HEADER},event", "u,B,2024-01-02,view")
    with pytest.raises(InputError, match=r"unknown: \[''\]"):
        ingested(tmp_path / "logs")
    result = ingested(tmp_path / "logs", {"events": {"goal": [""]}})
    assert recognised(result)["events"] == {"goal": [""], "interest": ["view"]}


@pytest.mark.parametrize("usual", ["shoe", "watch"])
def test_a_products_type_is_no_type_of_event(tmp_path, usual):
    rows = [f"u,A,2024-01-01,{usual}", f"v,A,2024-01-01,{usual}", "v,B,2024-01-01,hat"]
    result = ingested(write(tmp_path / "log.csv", f"{HEADER},type", *rows))
    assert "type" not in result.note.columns


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("order_status", ["Completed", "partially_refunded", "Canceled", "failed"]),
        ("order_status", ["unfulfilled", "refund rejected", "Not paid", "Shipped - Returned"]),
        ("item_status", ["Shipped", "paid", "Customer cancelled", "unsuccessful"]),
        ("Return Status", ["Not Returned", "", "Returned", "Returned"]),
        ("estado", ["Completado", "Completado", "Anulado", "Reembolsado"]),
        ("is_return", ["false", "", "TRUE", "1"]),
        ("transaction_type", ["Sale", "Sale", "Return", "Cancelled Order"]),
        ("activity", ["purchase", "purchase", "view", "impression"]),
        ("quantity", ["1", "", "-1", "-2"]),
        ("Menge", ["1", "NULL", "-1", "-2"]),
        ("qty_ordered", ["1", "2", "-1", "-2"]),
    ],
)
@pytest.mark.parametrize("columns", [{}, {"user": "user", "item": "item", "time": "time"}])
def test_cancelled_orders_and_returns_are_no_purchases(tmp_path, column, cells, columns):
    rows = [f"u,{item},2024-01-0{n},{cells[n - 1]}" for n, item in enumerate("ABCD", 1)]
    log = write(tmp_path / "log.csv", f"{HEADER},{column}", *rows)
    assert likes(ingested(log, {"columns": columns})) == {("u", "A"), ("u", "B")}
    declined = columns | {"status": "none", "value": "none", "type": "none"}
    assert len(likes(ingested(log, {"columns": declined}))) == 4


@pytest.mark.parametrize("column", ["order_status", "Status"])
def test_statuses_in_another_language_are_asked_about(tmp_path, column):
    rows = "u,A,2024-01-01,valmis", "u,B,2024-01-01,peruttu"
    with pytest.raises(InputError, match="peruttu would count as purchases") as asked:
        ingested(write(tmp_path / "log.csv", f"{HEADER},{column}", *rows))
    assert suggested_line(asked) == {"columns": {"status": column}}


@pytest.mark.parametrize(
    "status",
    ["undeliverable", "not delivered", "disapproved", "unconfirmed", "payment not completed"],
)
def test_a_negated_status_is_asked_about(tmp_path, status):
    statuses = "dispatched", "in process", "unshipped", "shipped and notified", status
    rows = (f"u,A,2024-01-01,{each}" for each in statuses)
    with pytest.raises(InputError, match=f"status is {status} would"):
        ingested(write(tmp_path / "log.csv", f"{HEADER},order_status", *rows))


@pytest.mark.parametrize(
    ("name", "meaning"),
    [("song_skipped", "dislike"), ("item_sold", "purchase"), ("products_viewed", "browsing")],
)
def test_a_noun_does_not_hide_the_verb_after_it(name, meaning):
    assert event_type_meaning(name) == meaning


def test_a_failed_refund_leaves_the_purchase_and_a_failed_payment_is_none(tmp_path):
    statuses = ["Refund failed", "Cancellation declined", "Failed refund"]
    statuses += ["partial payment failed", "Cancelled: payment rejected"]
    rows = (f"u,{item},2024-01-01,{status}" for item, status in zip("ABCDE", statuses, strict=True))
    log = write(tmp_path / "log.csv", f"{HEADER},order_status", *rows)
    assert {item for _, item in likes(ingested(log))} == set("ABC")


def test_a_question_about_unreadable_times_dictates_no_pattern(tmp_path):
    log = write(tmp_path / "log.csv", HEADER, "u,A,2024-01-31 10:00 CET")
    with pytest.raises(InputError, match="`time_format: PATTERN`"):
        ingested(log)


def test_a_removal_from_a_wishlist_takes_no_purchase_back(tmp_path):
    types = ["purchase", "add_to_wishlist", "remove_from_wishlist", "remove_from_cart"]
    assert recognised(ingested(typed_log(tmp_path / "log.csv", types)))["events"] == {
        "goal": ["purchase"],
        "interest": ["add_to_wishlist"],
        "shown": ["remove_from_wishlist"],
        "dislike": ["remove_from_cart"],
    }


def test_an_unknown_status_after_the_first_rows_is_asked_about_from_its_day_on(tmp_path):
    rows = [f"u{n},A,2024-01-01,paid" for n in range(10_050)]
    log = write(tmp_path / "log.csv", f"{HEADER},order_status", *rows, "v,B,2024-01-02,Quote")
    with pytest.raises(InputError, match="quote") as asked:
        ingested(log)
    assert ingested(log, date="2024-01-01").note.counts["events"] == 10_050
    assert ("v", "B") in likes(ingested(log, suggested_line(asked)))


def test_an_order_keeps_the_status_of_its_first_line_across_blocks_and_spans(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(base, "SPAN_BYTES", 1_000)
    monkeypatch.setattr(conversion, "SMALL_BYTES", 100)
    rows = [
        f"u{order},item{line},2024-01-01,#{order},{'' if line else status}"
        for order, status in enumerate(["paid", "refunded"] * 10)
        for line in range(7)
    ]
    log = write(tmp_path / "log.csv", f"{HEADER},order_id,financial_status", *rows)
    bought = {(f"u{order}", f"item{line}") for order in range(0, 20, 2) for line in range(7)}
    assert likes(ingested(log)) == bought


@pytest.mark.parametrize(
    ("column", "cells"),
    [("status", ["gold", "gold", "silver"]), ("state", "CNT"), ("status", [200, 304, 200])],
)
def test_a_customers_status_or_a_requests_is_no_orders(tmp_path, column, cells):
    rows = [f"{user},A,2024-01-01,{cell}" for user, cell in zip("uuv", cells, strict=True)]
    result = ingested(write(tmp_path / "log.csv", f"{HEADER},{column}", *rows))
    assert "status" not in result.note.columns


@pytest.mark.parametrize(
    "rest", [("returned", "yes", ""), ("status,returned", "paid,yes", "paid,")]
)
def test_a_flag_on_a_days_first_row_marks_only_that_row(tmp_path, rest):
    header, first, others = rest
    rows = f"u,A,2024-01-01,{first}", f"u,B,2024-01-01,{others}", f"v,C,2024-01-01,{others}"
    result = ingested(write(tmp_path / "log.csv", f"{HEADER},{header}", *rows))
    assert likes(result) == {("u", "B"), ("v", "C")}


@pytest.mark.parametrize(("column", "usual"), [("order_status", "paid"), ("event", "view")])
def test_a_question_quotes_no_address(tmp_path, column, usual):
    rows = [f"u,A,2024-01-01,{cell}" for cell in (usual, "ann@example.test")]
    with pytest.raises(InputError, match="not shown") as asked:
        ingested(write(tmp_path / "log.csv", f"{HEADER},{column}", *rows))
    assert "@" not in str(asked.value)


def test_a_librarys_returns_are_not_taken_for_dislikes_unasked(tmp_path):
    rows = [f"u{n},A,2024-01-01,{n % 9 > 0}" for n in range(60)]
    with pytest.raises(InputError, match="most rows would be"):
        ingested(write(tmp_path / "log.csv", f"{HEADER},returned", *rows))


def test_an_id_of_several_parts_is_one_item(tmp_path):
    rows = [f"u,shop{n % 3}|mug{n % 7}|size{n % 4},2024-01-01" for n in range(60)]
    assert len(likes(ingested(write(tmp_path / "log.csv", HEADER, *rows)))) == 60


def test_settings_that_name_the_columns_keep_their_ids_and_gain_no_rating(tmp_path):
    rows = ["7.0,A,2024-01-01,-1,1", "7.0,B,2024-01-01,5,1"]
    log = write(tmp_path / "log.csv", f"{HEADER},rating,order_id", *rows)
    columns = {"user": "user", "item": "item", "time": "time"}
    result = ingested(log, {"columns": columns})
    assert (result.note.columns, likes(result)) == (columns, {("7.0", "A"), ("7.0", "B")})
    assert likes(ingested(log)) == {("7", "B")}
    assert likes(ingested(log, {"whole_ids": []})) == {("7.0", "B")}


def test_a_run_leaves_out_placeholders_and_keeps_statuses_under_its_sql(spark, tmp_path):
    rows = ["u,A,paid,1", "NULL,B,paid,1", "u,C,refunded,1", "u,D,failed,1", "u,E,paid,0"]
    rows = [f"{row},2024-01-01" for row in [*rows, "u,F,paid,", "u,G,paid,9"]]
    log = write(tmp_path / "log.csv", "user,item,status,qty,time", *rows)
    result = ingested(log, {"dislikes": "qty > 5"}, spark=spark)
    assert likes(result) == {("u", "A"), ("u", "F")}
    assert (result.note.counts["events"], result.note.counts["filtered"]) == (4, 3)


@pytest.mark.parametrize("form", ["{} {} {}", "{}|{}|{}", "\"['{}', '{}', '{}']\""])
def test_several_ids_in_a_cell_are_asked_about_and_split(tmp_path, form):
    draw = random.Random(0)
    held = {f"u{n}": [f"N{x}" for x in draw.sample(range(8), 3)] for n in range(20)}
    rows = [f"{user},{form.format(*items)},2024-01-01" for user, items in held.items()]
    log = write(tmp_path / "log.csv", HEADER, *rows)
    with pytest.raises(InputError, match="several items in a cell") as asked:
        ingested(log)
    result = ingested(log, suggested_line(asked))
    assert likes(result) == {(user, item) for user, items in held.items() for item in items}


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (
            {"lines": ["order_id,product_id", "1,A"], "orders": ["order_id,customer_id", "1,c"]},
            r"orders\.csv has\. .* join the two",
        ),
        (
            {"events": ["distinct_id,time,properties", 'd,2024-01-01,"{""video_id"": 1}"']},
            "field video_id of the JSON in column properties",
        ),
        (
            {"orders": ["order_id,date,product_id", "1,2024-01-01,A"]},
            "each order can be a user.*user: order_id",
        ),
    ],
)
def test_a_log_of_another_shape_is_told_what_to_do(tmp_path, files, advice):
    for name, lines in files.items():
        write(tmp_path / f"logs/{name}.csv", *lines)
    with pytest.raises(InputError, match=advice):
        ingested(tmp_path / "logs")


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("day,month,year", "3,2,2024", "2024-02-03"),
        ("Month,Day,Year,Hour", "Feb,3.0,24,9", "2024-02-03 09:00"),
        ("year,month,day,time", "2024,2,3,9:05 PM", "2024-02-03 21:05"),
        ("at_day,at_month,at_year,at_hour,at_minute", "3,2,2024,9,5", "2024-02-03 09:05"),
        ("time,date", "09:05:07,13/02/2024", "2024-02-13 09:05:07"),
        ("order_date,order_time", "20240203,09:05", "2024-02-03 09:05"),
        ("date,time", "2024-02-03 00:00:00,09:05", "2024-02-03 09:05"),
        ("date,play_time", "2024-02-03,3:45", "2024-02-03"),
        ("year,month,day,timestamp", "2024,2,3,2024-02-03 09:05", "2024-02-03 09:05"),
        ("year,month,day", "2024,2,2024-02-03", "2024-02-03"),
    ],
)
def test_a_time_is_built_from_its_parts(tmp_path, header, cells, expected):
    log = write(tmp_path / "log.csv", f"user,item,{header}", f"u,A,{cells}")
    assert ingested(log).column("time") == [utc(expected)]


def test_parts_with_other_names_go_from_the_largest_to_the_smallest(tmp_path):
    rows = ["u,A,3,2,2024,9:05", "v,A,3,2,2024,", "w,A,30,2,2024,9:05", "x,A,,2,2024,9:05"]
    log = write(tmp_path / "log.csv", "user,item,Tag,Monat,Jahr,Zeit", *rows)
    columns = {"time": ["Jahr", "Monat", "Tag", "Zeit"]}
    result = leniently(log, {"columns": columns}, timezone="Europe/Berlin")
    assert result.column("time") == [utc("2024-02-03 08:05"), utc("2024-02-02 23:00")]
    assert [row["content"][0] for row in result.rejected] == ["w", "x"]


def test_a_typed_date_beside_a_typed_time_of_day(tmp_path):
    columns = {"user": ["u"], "item": "A", "date": pd.Timestamp("2024-02-03"), "time": dt.time(9)}
    pd.DataFrame(columns).to_parquet(tmp_path / "log.parquet")
    assert ingested(tmp_path / "log.parquet").column("time") == [utc("2024-02-03 09:00")]


def test_folders_may_hold_the_parts(tmp_path):
    write(tmp_path / "logs/year=2024/month=2/day=3/a.csv", "user,item", "u,A")
    assert ingested(tmp_path / "logs").column("time") == [utc("2024-02-03")]


def test_small_numbers_are_refused_as_times(tmp_path):
    log = write(tmp_path / "log.csv", HEADER, "u,A,35", "u,B,210")
    with pytest.raises(InputError, match=r"time has small numbers.* source\.time_format to none"):
        ingested(log)
    with pytest.raises(InputError, match="time is too early to be the time of an event"):
        ingested(log, {"time_format": "seconds"})


@pytest.mark.parametrize("time_format", [None, "seconds"])
def test_zero_is_a_missing_time_however_it_is_written(tmp_path, time_format):
    times = ["0", "1970-01-01T00:00:00Z", "1969-12-31 16:00", "1700000000", "1965-03-01"]
    log = write(tmp_path / "log.csv", HEADER, *(f"u,A,{time}" for time in times))
    result = leniently(log, {"time_format": time_format})
    assert [time.year for time in result.column("time")] == [2023, 1965]
    assert result.rejected[0]["reason"] == "time is 0, which is a missing time"


def test_a_column_has_one_role_however_it_is_spelled(tmp_path):
    log = write(tmp_path / "log.csv", "user,Article ID", "u,0663713020")
    with pytest.raises(InputError, match="item and time are both Article ID"):
        ingested(log, {"columns": {"item": "article_id", "time": "articleid"}})
    with pytest.raises(InputError, match=r"Set source\.columns\.item"):
        ingested(log, {"columns": {"time": "article_id"}})


def test_a_log_without_times_says_so_and_is_read(tmp_path):
    log = write(tmp_path / "log.csv", "user,item,rating", "u,A,5", ",A,5")
    with pytest.raises(InputError, match=r"without times, set source\.time_format to none"):
        ingested(log)
    result = leniently(log, {"time_format": "none"})
    assert result.events == [("u", "A", utc("1970-01-01"), 5)]
    assert result.note.counts["rejected"] == 1


@pytest.mark.parametrize(
    ("fields", "price"),
    [
        ({"sku": "a", "price": 30, "unit_price": "$10"}, "unit_price"),
        ({"sku": "a", "price": "ask us"}, None),
        ({"skus": ["a", "b"], "price": 110}, None),
        ({"shipping": {"price": 5}, "items": [{"sku": "a", "price": 9}]}, "items.price"),
        ({"items": [{"sku": "a"}, {"sku": "b"}], "shipping_lines": [{"price": 5}]}, None),
    ],
)
def test_only_the_price_of_one_unit_of_the_item_is_recognised(init, fields, price):
    rows = ({"user": f"u{n}", "time": f"2024-01-0{n}", **fields} for n in range(1, 9))
    write(Path("log.jsonl"), *map(json.dumps, rows))
    init("log.jsonl")
    assert source().columns.price == price
