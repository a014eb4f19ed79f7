"""`evenhand audit` and its Python function."""

import datetime as dt
import json
import re

import pandas as pd
import pytest
from typer.testing import CliRunner

from evenhand.api import audit
from evenhand.api.inputs import read_items
from evenhand.cli.app import app
from evenhand.cli.external_inputs import ExternalInputs
from evenhand.errors import InputError
from tests.metrics import oracle
from tests.metrics.worlds import CITY, CITY_LISTS

TRAIN, TEST = CITY.history, {"1": "CAD", "2": "D", "3": "C", "4": "BE"}
# Out of order, with an item twice, one that user 1 has seen, and one that nobody knows.
UNTIDY = [("1", "A", 0.5), ("1", "new", 0.9), ("1", "new", 0.8), ("1", "C", 0.1), ("2", "D", 1.0)]
PADDING = [("2", "-1", -3.4e38), ("3", "A", -3.4e38)]


def events(rows_by_user):
    start = dt.datetime(2024, 1, 13)
    return [
        (user, item, start + dt.timedelta(days))
        for user, items in rows_by_user.items()
        for days, item in enumerate(items)
    ]


def ranked(lists):
    return [(user, x, rank) for user, items in lists.items() for rank, x in enumerate(items, 1)]


def venues():
    rows = [(item, f"<b>{item}", CITY.categories[item], *CITY.places[item]) for item in CITY.places]
    return pd.DataFrame(rows, columns=["item", "title", "category", "lat", "lon"])


def invoke(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def frame(spark):
    def build(rows, schema="user string, item string, time timestamp"):
        return spark.createDataFrame(pd.DataFrame(rows[::-1], dtype=object), schema).coalesce(1)

    return build


@pytest.fixture
def city_files(tmp_path):
    """As a European spreadsheet, a data frame and a service would each save them."""
    train = pd.DataFrame(events(TRAIN), columns=["Kunde", "Venue ID", "Date"])
    train.to_csv(
        tmp_path / "train.csv", sep=";", index=False, encoding="utf-8-sig", date_format="%d/%m/%Y"
    )
    test = pd.DataFrame(events(TEST), columns=["user_id", "item_id", "timestamp"])
    test.astype({"user_id": float}).to_parquet(tmp_path / "test.parquet")
    lists = pd.DataFrame(ranked(CITY_LISTS["ib"]), columns=["user", "item", "position"])
    lists.to_json(tmp_path / "ib.jsonl", orient="records", lines=True)
    venues().rename(columns={"lat": "Latitude"}).to_csv(tmp_path / "venues.csv", index=False)
    return [
        *(tmp_path / "ib.jsonl", "--train", tmp_path / "train.csv"),
        *("--test", tmp_path / "test.parquet", "--items", tmp_path / "venues.csv"),
        *("--column", "user=Kunde", "--k", 2, "--report", tmp_path / "audit.html"),
    ]


def test_the_api_agrees_with_the_oracle_and_counts_what_is_odd(frame):
    train = [*events(TRAIN), events(TRAIN)[0], (None, "F", dt.datetime(2024, 1, 1))]
    lists = {
        "ib v1.0": frame(ranked(CITY_LISTS["ib"]), "user string, item string, rank int"),
        "untidy": frame(UNTIDY + PADDING, "user string, item string, score double"),
    }
    # A region is no rule here: in regions of their own, the items would leave `popular` empty.
    items = venues().assign(region=lambda table: table["item"])
    result = audit(lists, frame(train), frame(events(TEST)), k=2, items=items)

    expected = {
        "popular": CITY_LISTS["pop"],
        "ib v1.0": CITY_LISTS["ib"],
        "untidy": {"1": ["new", "A"], "2": ["D"]},
        "skyline": CITY.skyline(),
    }
    assert list(result.metrics.index) == list(expected)
    for name, rows in expected.items():
        assert result.evaluation.metrics[name] == pytest.approx(oracle.metrics(CITY, rows, 2))
    assert result.metrics.loc["untidy", "precision_change_at_2"] == pytest.approx(1 / 4 - 1)
    assert result.summary.startswith("Against ib v1.0, untidy")
    flaws = [
        "without a user or an item.*: 1",
        "pad.*: 2",
        "without a list in ib v1.0.*: 1",
        "without a list in untidy.*: 2",
        "untidy.* shorter than k.*: 1",
        "untidy.* has in training.*: 1",
        "untidy.* training lacks.*: 1",
    ]
    for flaw, warning in zip(flaws, result.warnings, strict=True):
        assert re.search(rf"{flaw}\.$", warning)
    assert [entry.title for entry in result.report.samples[-1].after] == ["new", "<b>A"]


def test_lists_whose_scores_are_all_equal_get_a_warning(frame):
    rows = [(user, item, 0.0) for user in TEST for item in "CDE"]
    lists = frame(rows, "user string, item string, score double")
    result = audit(lists, frame(events(TRAIN)), frame(events(TEST)), k=2)
    assert re.search(r"tie.*: 4\.$", result.warnings[0])


def test_with_repeats_a_seen_item_is_a_hit_and_ids_may_be_numbers(frame):
    pairs = "user int, item long"
    lists = frame([(1, 7, 1)], f"{pairs}, rank int")
    result = audit(lists, frame([(1, 7)], pairs), frame([(1, 7)], pairs), k=1, repeats=True)
    assert result.metrics["ndcg_at_1"].to_dict() == {"popular": 1, "lists": 1}
    assert result.warnings == []


def test_a_float_id_is_the_same_in_spark_and_in_pandas(frame):
    events = frame([(1.0, 12_345_678.0)], "user double, item double")
    lists = frame([(1, 12_345_678.0, 1)], "user int, item double, rank int")
    items = pd.DataFrame({"item": [12_345_678.0], "title": ["Teapot"]})
    result = audit(lists, events, events, k=1, items=items, repeats=True)
    assert result.metrics["ndcg_at_1"]["lists"] == 1


def test_the_command_reads_files_as_people_save_them(spark, city_files, tmp_path):
    printed = json.loads(invoke(*city_files, "--json").stdout)
    for name, value in oracle.metrics(CITY, CITY_LISTS["ib"], 2).items():
        assert printed["metrics"]["ib.jsonl"][f"{name}_at_2"] == pytest.approx(value)
    assert printed["counts"]["cold_users"] == 1
    page = (tmp_path / "audit.html").read_text()
    assert "Against Popular, ib.jsonl" in page
    assert "&lt;b&gt;C" in page


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        ([("1", "C")], "user string, item string", "need a column `rank` or `score`"),
        ([("1", 1)], "user string, rank int", "no column `item`: user, rank"),
        ([("1", "C", None)], "user string, item string, rank int", "missing from 1 list rows"),
        ([("1", "c", 1)], "user string, item string, rank int", "such as 'c', is among .* 'A'"),
        ([("1.0", "C", 1)], "user string, item string, rank int", "No test user has a list"),
    ],
)
def test_lists_that_cannot_be_measured_are_refused(frame, rows, columns, message):
    with pytest.raises(InputError, match=message):
        audit(frame(rows, columns), frame(events(TRAIN)), frame(events(TEST)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("who,item,rank\n1,A,1\n", "its columns are who, item, rank.*--column user=NAME"),
        ("user,item\n1,A\n", "has no rank or score"),
        ("user,item,score\n1,A,0.5\n1,B,high\n", "score is not a number"),
        (f"user,item,score\n1,{'A' * 5_000},0.5\n", "item is longer than the limit"),
    ],
)
def test_a_bad_lists_file_is_named_with_its_fault(spark, tmp_path, content, message):
    (tmp_path / "lists.csv").write_text(content)
    with pytest.raises(InputError, match=message) as error:
        ExternalInputs(lambda: spark, {}).lists(str(tmp_path / "lists.csv"))
    assert "lists.csv" in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train", "nowhere.csv"], "There is no file at nowhere.csv"),
        (["--column", "customer=Kunde"], "is not ROLE=NAME"),
        (["--column", "score=Points"], "none of the files has such a column"),
        (["--head-share", "20"], "less than 1"),
        (["--report", "train.csv"], "must end in .html"),
    ],
)
def test_bad_arguments_are_refused(city_files, arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*city_files, *arguments)


def test_a_bad_items_table_is_refused():
    with pytest.raises(InputError, match="latitude is not between"):
        read_items(venues().assign(lat=139.7, lon=100))
