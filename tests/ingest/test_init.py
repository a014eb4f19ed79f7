"""What `evenhand init` proposes, asks and writes."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evenhand.cli.app import main
from evenhand.config.load import load_pipeline
from evenhand.ingest.init import sample
from evenhand.ingest.items import read_items_file
from tests.ingest.support import HEADER, ingested, utc, write


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evenhand", "init", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def source():
    return load_pipeline(Path("log.yaml")).source


def events(*columns):
    """What the written file ingests, before its SQL conditions."""
    return ingested("", source().model_dump()).column(*columns)


def test_a_dirty_export_gets_its_mapping_and_filter(init, tmp_path):
    write(
        tmp_path / "My Shop.csv",
        "Customer ID;SKU;Order Date;Qty;Note: #1",
        "1;A;31.01.2024;2;",
        ";A;31.01.2024;1;",
        "NULL;A;31.01.2024;1;",
        "2;B;01.02.2024;-1;",
    )
    write(tmp_path / "products.csv", "sku,name,in stock", "A,Apple,yes")
    status, printed = init("My Shop.csv")
    pipeline = load_pipeline(Path("My-Shop.yaml"))
    assert status == 0
    assert pipeline.source.columns.model_dump(exclude_none=True) == {
        "user": "Customer ID",
        "item": "SKU",
        "time": "Order Date",
        "value": "Qty",
    }
    assert pipeline.source.time_format == "day_first"
    assert (
        pipeline.source.filter
        == "`Customer ID` is not null and coalesce(`Customer ID`, '') != 'NULL'"
    )
    assert pipeline.items.columns.available == "in stock"
    assert "1 of 4 rows have no user" in printed
    assert "1 rows of the sample are returns" in printed
    assert "Next: evenhand run My-Shop.yaml" in printed


@pytest.mark.parametrize(("warm_users", "method"), [(199, "last_per_user"), (200, "time")])
def test_the_split_follows_the_warm_test_users(init, tmp_path, warm_users, method):
    early = [f"u{n},{item},2024-01-01" for n in range(warm_users) for item in "ABCD"]
    late = [f"u{n},E,2024-02-01" for n in range(warm_users)]
    init(write(tmp_path / "log.csv", HEADER, *early, *late))
    assert load_pipeline(Path("log.yaml")).split.method == method


@pytest.mark.parametrize(
    ("returns_on", "to", "days", "repeats"),
    [("2024-06-30", "B", 7, False), ("2024-06-20", "B", 14, False), ("2024-06-30", "A", 7, True)],
)
def test_the_days_and_repeats_follow_how_users_return(
    init, tmp_path, returns_on, to, days, repeats
):
    visits = [f"u{n},{x}" for n in range(250) for x in ("A,2024-01-01", f"{to},{returns_on}")]
    init(write(tmp_path / "log.csv", HEADER, *visits, "last,A,2024-06-30"))
    pipeline = load_pipeline(Path("log.yaml"))
    assert (pipeline.split.days, pipeline.rules.repeats) == (days, repeats)
    assert (pipeline.model.type, pipeline.rules.fallback) == ("auto", "trending")


def test_it_names_what_it_could_not_decide(init, tmp_path):
    write(tmp_path / "log.csv", "customer_id,visitor_id,ware,am", "1,2,A,01/02/2024")
    _, printed = init("log.csv")
    for text in (printed, " ".join(Path("log.yaml").read_text().replace("#", "").split())):
        assert "could be customer_id or visitor_id" in text
        assert "source.columns.item" in text
        assert re.search("day_first.* or .*month_first", text)
    assert load_pipeline(Path("log.yaml")).source.columns.time == "am"


def test_the_file_runs_from_wherever_it_is_written(init, tmp_path):
    (tmp_path / "yes.csv").write_bytes(
        "user,item,time,event\né,A,1700000000000,a: b".encode("cp1252")
    )
    status, printed = init("yes.csv")
    assert (status, "add --encoding" in printed) == (2, True)
    init("yes.csv", "--encoding", "cp1252", "--to", "conf/shop.yaml", "--name", "007")
    pipeline = load_pipeline(Path("conf/shop.yaml"))
    assert (pipeline.name, pipeline.source.time_format) == ("007", "milliseconds")
    assert ingested("", pipeline.source.model_dump()).column("user", "type") == [("é", "a: b")]


def test_an_unrelated_items_file_is_left_out(init, tmp_path):
    write(tmp_path / "movies.csv", "movieId,title", "1,Heat")
    _, printed = init(write(tmp_path / "log.csv", HEADER, "u,A,2024-01-01"))
    assert load_pipeline(Path("log.yaml")).items is None
    assert "none of the log's items" in printed


def test_it_never_overwrites_unasked(init, tmp_path):
    write(tmp_path / "log.csv", HEADER, "u,A,2024-01-01")
    mine = write(tmp_path / "log.yaml", "mine")
    assert init("log.csv")[0] == 2
    assert mine.read_text() == "mine\n"
    assert init("log.csv", "--force")[0] == 0
    assert load_pipeline(mine).name == "log"


def test_a_missing_log_writes_nothing(init, tmp_path):
    assert init("nothing.csv") == (2, "There is no file at nothing.csv.\n")
    assert not list(tmp_path.iterdir())


def test_a_glob_that_the_shell_expanded_is_a_glob_again(init, tmp_path):
    days = [
        write(tmp_path / f"logs/sales-2024-01-0{n}.csv", HEADER, "u,A,2024-01-01") for n in (1, 2)
    ]
    init(*days)
    assert load_pipeline(Path("sales.yaml")).source.path == str(tmp_path / "logs/sales-*.csv")


def test_it_never_overwrites_the_log(init, tmp_path):
    log = write(tmp_path / "log.csv", HEADER, "u,A,2024-01-31")
    assert init("log.csv", "--to", log, "--force")[0] == 2
    assert log.read_text().startswith(HEADER)


def test_a_first_row_of_data_is_not_taken_for_names(init, tmp_path):
    write(tmp_path / "log.csv", "u,A,2024-01-31", "v,B,2024-02-01")
    assert "name the columns with --header" in init("log.csv")[1]
    assert source().columns.time is None
    init("log.csv", "--force", "--header", "user,item,time")
    assert events("user") == ["u", "v"]


def test_it_checks_what_it_can_and_takes_the_answer_that_it_asks_for(init, tmp_path):
    rows = ["NULL,1,1", "7,2,-1", "7,3,0", "8,3,2"]
    header = "user_id,product_id,quantity,sent_at,seen_at"
    write(tmp_path / "log.csv", header, *(f"{row},01/02/2024,03/04/2024" for row in rows))
    _, printed = init("log.csv")
    assert "--column time=sent_at or --column time=seen_at" in printed
    assert source().filter == "coalesce(user_id, '') != 'NULL' and coalesce(quantity, 1) != 0"

    _, printed = init("log.csv", "--force", "--column", "time=Seen At")
    assert "--time-format day_first or --time-format month_first" in printed
    assert source().columns.value == "quantity"
    answers = ["--column", "time=seen_at", "--time-format", "day_first", "--column", "value=none"]
    assert "Next: " in init("log.csv", "--force", *answers)[1]
    assert set(events("time", "value")) == {(utc("2024-04-03"), None)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--column who=user", "is not ROLE=NAME"),
        ("--column user=kunde", "no column kunde (--column user)"),
        ("--column user=item --column item=ITEM", "user and item are both item"),
        ("--column time=seconds", "has small numbers, which are no times"),
        ("--column time=none --time-format iso", "contradicts"),
        ("--column items.title=name", "needs an items file"),
    ],
)
def test_a_wrong_answer_is_refused(init, tmp_path, arguments, message):
    write(tmp_path / "log.csv", f"{HEADER},seconds", "u,A,2024-01-31,35")
    status, printed = init("log.csv", *arguments.split())
    assert (status, message in printed, Path("log.yaml").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("header", "row", "time"),
    [
        ("household_id,product_id,bought_at", "1,2,2024-01-31 10:00", "2024-01-31 10:00"),
        ("t_dat,customer_id,article_id", "2024-01-31,1,0663713020", "2024-01-31"),
        ("user_id:token,item_id:token,timestamp:float", "1,2,1706695200", "2024-01-31 10:00"),
        ("user,item,time,started", "1,2,35,2024-01-31 10:00", "2024-01-31 10:00"),
        ("user,item,order_id,datum", "1,2,1600000000,31.01.2024", "2024-01-31"),
        ("user,item,birth_date,epoch", "1,2,1990-05-05,1706695200", "2024-01-31 10:00"),
        ("user,item,day,month,year", "1,2,31,1,2024", "2024-01-31"),
        ("user,item,Date,Time", "1,2,31/01/2024,10:00", "2024-01-31 10:00"),
        ("user,item,datum,uhrzeit", "1,2,31.01.2024,10:00", "2024-01-31 10:00"),
    ],
)
def test_it_finds_the_time_by_itself(init, tmp_path, header, row, time):
    assert "Next: " in init(write(tmp_path / "log.csv", header, row))[1]
    assert events("user", "time") == [("1", utc(time))]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("user_id,book_id,rating", "1,2,5"),
        ("customer_id,article_id", "1,0663713020"),
        ("user,item,time", "1,2,35"),
        ("user,item,order_id,release_date", "1,2,1600000000,1999-03-31"),
    ],
)
def test_a_log_without_times_is_set_up_as_one(init, tmp_path, header, row):
    _, printed = init(write(tmp_path / "log.csv", header, row))
    assert "Without times, the metrics come from a random part" in printed
    assert "Next: " in printed
    assert (source().time_format, source().columns.time) == ("none", None)
    assert load_pipeline(Path("log.yaml")).split.method == "last_per_user"


def test_placeholders_are_filtered_in_both_id_columns(init, tmp_path):
    real = [f"{n},{n},2024-01-31" for n in range(12)]
    missing = ["NA,1,2024-01-31", "guest,1,2024-01-31", r"1,\N,2024-01-31", "1,1,0"]
    init(write(tmp_path / "log.csv", HEADER, *real, *missing))
    assert set(source().filter.split(" and ")) == {
        "coalesce(user, '') != 'NA'",
        "coalesce(user, '') != 'guest'",
        r"coalesce(item, '') != '\\N'",
        "time != 0",
    }
    init(write(tmp_path / "log.csv", HEADER, *real, *["0,1,2024-01-31"] * 9), "--force")
    assert source().filter == "coalesce(user, '') != '0'"


@pytest.mark.parametrize(
    ("columns", "cells", "condition"),
    [
        ("rating", ["1", "-1"], None),
        ("rating", ["1", "0"], "rating <= 0"),
        ("rating", ["0", "1", "10"], None),
        ("clicked", ["1", "0"], "clicked <= 0"),
    ],
)
def test_it_proposes_dislikes(init, tmp_path, columns, cells, condition):
    rows = (f"u,A,2024-01-31,{cell}" for cell in cells)
    init(write(tmp_path / "log.csv", f"{HEADER},{columns}", *rows))
    assert (source().dislikes, source().filter) == (condition, None)


def test_it_asks_which_of_two_columns_is_the_value(init, tmp_path):
    _, printed = init(write(tmp_path / "log.csv", f"{HEADER},plays,count", "u,A,2024-01-31,1,2"))
    assert "--column value=plays or --column value=count or --column value=none" in printed


def test_an_export_of_orders_gives_an_event_for_each_product(init, tmp_path):
    products = [{"product_id": name, "quantity": n} for n, name in enumerate("AB", 1)]
    order = {"userId": "u", "timestamp": "2024-01-31", "properties": {"products": products}}
    init(write(tmp_path / "log.json", json.dumps([order])))
    assert events("item", "value") == [("A", 1), ("B", 2)]


def test_titles_come_from_the_log_and_postage_is_blocked(init, tmp_path):
    titles = {"007": "POSTAGE", "B": "CARRIAGE CLOCK", "C": "MUG"}
    rows = [f"{n},{item},2024-01-31,Ann {n},{titles[item]}" for n in range(3) for item in titles]
    init(write(tmp_path / "log.csv", f"{HEADER},Name,Description", *rows))
    assert dict(events("item", "title")) == titles
    assert load_pipeline(Path("log.yaml")).rules.block == ("007",)


def test_ids_that_pandas_gave_a_point_are_published_whole(init, tmp_path):
    write(tmp_path / "log.csv", HEADER, "17850.0,1.0,2024-01-31", "17851.0,1.5,2024-01-31")
    init("log.csv")
    assert events("user", "item") == [("17850", "1.0"), ("17851", "1.5")]


def test_an_items_file_with_pointed_ids_still_describes_the_log(init, tmp_path):
    write(tmp_path / "items.csv", "Nr,Ware", "5.0,Tasse")
    write(tmp_path / "log.csv", HEADER, "u,5,2024-01-31")
    init("log.csv")
    found = read_items_file(load_pipeline(Path("log.yaml")).items).items
    assert found[["id", "title"]].to_numpy().tolist() == [["5", "Tasse"]]


@pytest.mark.parametrize(
    ("name", "user", "item", "title"),
    [
        ("complete-journey", "household_id", "25671", "ICE - CRUSHED/CUBED"),
        ("movietweetings", "userId", "0002844", "Fantômas - À l'ombre de la guillotine (1913)"),
    ],
)
def test_real_data_sets_need_no_edits(init, real_data, monkeypatch, name, user, item, title):
    monkeypatch.setattr(sample, "READ_ROWS", 1)
    assert "Next: " in init(real_data / name, "--name", "log")[1]
    assert source().columns.user == user
    found = read_items_file(load_pipeline(Path("log.yaml")).items).items
    assert found.set_index("id")["title"][item] == title


@pytest.mark.parametrize(
    ("order", "basket", "shelves"),
    [
        ("{n}/{day}", "order_id", ["similar", "together", "again", "by_category"]),
        ("{n}/{day}/{item}", None, ["similar", "again", "by_category"]),
    ],
)
def test_baskets_are_found_and_shelves_proposed(init, tmp_path, order, basket, shelves):
    rows = [
        f"{f'u{n}' if n else ''},{item},2024-01-0{day} {hour}:00,"
        + order.format(n=n, day=day, item=item)
        for n in range(9)
        for day in (1, 2)
        for item, hour in (("A", 10), ("B", 14))
    ]
    write(tmp_path / "products.csv", "item,title,category", "A,Red mug,Mugs", "B,Tea,Teas")
    init(write(tmp_path / "log.csv", f"{HEADER},order_id", *rows))
    pipeline = load_pipeline(Path("log.yaml"))
    assert (pipeline.source.columns.basket, list(pipeline.shelves)) == (basket, shelves)
    assert pipeline.source.filter == (None if basket else "user is not null")
    assert pipeline.rules.max_twins == 2


@pytest.mark.parametrize("outlier", ["1926-01-15", "2023-11-20", "2024-12-01"])
def test_one_stray_date_changes_no_proposal(init, outlier):
    rows = [f"u{n % 300},{n},2024-01-{1 + n // 50:02}" for n in range(1500)]
    init(write(Path("log.csv"), HEADER, *rows))
    usual = Path("log.yaml").read_text()
    init(write(Path("log.csv"), HEADER, *rows, f"u1,1,{outlier}"), "--force")
    assert Path("log.yaml").read_text() == usual


def test_the_sample_is_bounded_and_shows_how_users_return(init, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 2_000)
    Path("log").mkdir()
    for day in range(1, 11):
        users = np.random.default_rng(day).permutation(4_000)[:1_000]
        ids = np.where(np.arange(1_000) % 10, users.astype(str), "NULL")
        rows = pd.DataFrame({"user": ids, "item": users % 50, "time": f"2024-01-{day:02}"})
        rows.to_parquet(f"log/{day:02}.parquet")
    _, printed = init("log")
    nobodys, size = re.search(r"(\d+) of ([\d,]+) rows have the user NULL", printed).groups()
    assert 1_000 < int(size.replace(",", "")) <= 2_000
    assert 100 < int(nobodys) < 300
    assert load_pipeline(Path("log.yaml")).rules.repeats


def test_a_table_is_sampled_by_user_too(init, spark, monkeypatch):
    monkeypatch.setattr("evenhand.cli.common.spark_for_command", lambda *_: spark)
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 500)
    user, time = "named_struct('id', id % 400, 'row', id) user", "1704100000 + id * 200 time"
    spark.range(4_000).selectExpr(user, "id % 400 % 30 item", time).createTempView("visits")
    init("table:visits", "--name", "log")
    spark.catalog.dropTempView("visits")
    assert "100% of the newest visits are repeats" in Path("log.yaml").read_text()


@pytest.mark.parametrize(("stock", "idle_days"), [("in_stock", None), ("colour", 90)])
def test_a_shop_gets_the_rules_that_are_safe(init, stock, idle_days):
    titles = ["P,POSTAGE,1", "A,adjustment,1", "A,Mug,1", "A,Mug,1", "D,Discount,-1"]
    rows = [f"u{n},2024-01-01,{line}" for n in range(3) for line in [*titles, *["A,Mug,2"] * 9]]
    write(Path("products.csv"), f"sku,{stock}", "A,yes")
    init(write(Path("log.csv"), "user,time,sku,description,qty", *rows))
    pipeline = load_pipeline(Path("log.yaml"))
    assert set(pipeline.rules.block) == {"P", "D"}
    assert pipeline.rules.max_idle_days == idle_days
    assert pipeline.popularity.recent_head_days == 30


def test_postage_is_blocked_although_the_items_file_lacks_it(init):
    rows = [f"u{n},2024-01-01,{line}" for n in range(3) for line in ("P,POSTAGE", "A,Mug")]
    write(Path("products.csv"), "sku,name,stock", "A,Mug,3")
    init(write(Path("log.csv"), "user,time,sku,description", *rows))
    pipeline = load_pipeline(Path("log.yaml"))
    assert (pipeline.rules.block, pipeline.items.only_listed) == (("P",), True)


def test_init_reads_only_the_start_of_a_large_items_file(init, monkeypatch):
    monkeypatch.setattr("evenhand.ingest.init.proposal.ITEMS_BYTES", 1)
    write(Path("items/a.csv"), "sku,stock", "A,3")
    write(Path("items/b.csv"), "sku,stock", "B,unreadable")
    _, printed = init(write(Path("log.csv"), HEADER, "u,B,2024-01-01"), "--items=items")
    assert "only its start" in printed
    assert load_pipeline(Path("log.yaml")).items.columns.available == "stock"


def test_all_that_init_suggests_is_accepted(init):
    init(write(Path("log.csv"), f"{HEADER},event", "u,A,2024-01-01,view", "u,B,2024-01-01,buy"))
    file = Path("log.yaml")
    text = file.read_text()
    assert "model.input" not in text
    file.write_text(re.sub(r"# (?=\w+: |- \{)", "", text))
    assert load_pipeline(file).model.type == "auto"


@pytest.mark.parametrize(
    ("name", "goal", "shown"),
    [("tmall", ("purchase",), ()), ("ebnerd", ("click", "read"), ("impression",))],
)
def test_real_logs_get_their_roles(init, real_data, name, goal, shown):
    init(real_data / name, "--name", "log")
    assert (source().events.goal, source().events.shown) == (goal, shown)


def test_an_ambiguous_items_column_is_asked_about_with_its_option(init):
    write(Path("products.csv"), "id,stock_uk,stock_de", "A,0,5", "B,1,1")
    log = write(Path("log.csv"), HEADER, "u,A,2024-01-01")
    status, printed = init(log)
    assert (status, "--column items.available=stock_de" in printed) == (2, True)
    init(log, "--column", "items.available=stock_de")
    assert load_pipeline(Path("log.yaml")).items.columns.available == "stock_de"


def test_the_items_file_is_printed_like_the_log(init, tmp_path):
    write(tmp_path / "shop/log.csv", HEADER, "u,A,2024-01-01")
    write(tmp_path / "shop/products.csv", "item,title", "A,Apple")
    assert re.search(
        r"log +shop/log\.csv.*items +shop/products\.csv", init("shop/log.csv")[1], re.S
    )
