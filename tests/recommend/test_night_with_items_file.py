"""One night of a shop whose pipeline file says nothing about the columns of its items file."""

import json

import pandas as pd
import pytest
import yaml

from tests.ingest.support import write
from tests.recommend.test_night_with_shelves import Night

PRODUCTS = [
    "ID,SKU,Name,Categories,stock_status,status",
    '1,red,Red wine,"Wine, Gifts",instock,publish',
    "2,white,White wine,Wine,instock,publish",
    '3,mug,Mug,"Kitchen, Gifts",instock,publish',
    "4,pan,Pan,Kitchen,instock,publish",
    "5,gone,Whisk,Kitchen,outofstock,publish",
    "6,draft,Ladle,Kitchen,instock,draft",
    "7,stale,Sieve,Kitchen,instock,publish",
    "8,revived,Bowl,Kitchen,instock,publish",
    "9,kite,Kite,Launch,instock,publish",
    "Total,,,,,",
]
SETTINGS = {
    "name": "shop",
    "source": {"path": "log.csv", "columns": {"basket": "order"}},
    "items": {"path": "items.csv"},
    "split": {"days": 5},
    "model": {"type": "item_knn"},
    "rerank": [],
    "rules": {"block": ["fee", {"where": {"category": "Wine"}}], "max_idle_days": 30},
    "shelves": {
        "by_category": {"for": "category"},
        "together": {"for": "item", "model": {"type": "together"}},
    },
}


def orders():
    """All sell in January. In March `stale` does not, and `revived` only once, to a guest."""
    selling = ["red", "white", "mug", "pan", "gone", "draft", "deleted"]
    old = [(f"old{n}", item, "01-10") for n in range(9) for item in ("stale", "revived", "red")]
    recent = [
        (f"u{n}", selling[(n + step) % 7], f"03-{n + 1:02}") for n in range(20) for step in (0, 1)
    ]
    guests = [(None, "revived", "03-19"), (None, "fee", "03-19")]
    log = pd.DataFrame([*old, *recent, *guests], columns=["user", "item", "day"])
    return log.assign(time="2024-" + log.pop("day"), order=log["user"].fillna("guest"))


@pytest.fixture(scope="module")
def night(spark, tmp_path_factory):
    night = Night(tmp_path_factory.mktemp("catalogue"), orders())
    night.log.to_csv(night.folder / "log.csv", index=False)
    write(night.folder / "items.csv", *PRODUCTS)
    (night.folder / "shop.yaml").write_text(yaml.safe_dump(SETTINGS))
    with pytest.MonkeyPatch.context() as patched:
        patched.delenv("MLFLOW_TRACKING_URI", raising=False)
        night.summary = json.loads(night.command("run", "--json"))
    return night


@pytest.mark.parametrize("asked", [("",), ("", "--visitors"), ("together",)])
def test_nothing_sold_out_drafted_deleted_blocked_or_idle_is_listed(night, asked):
    assert set(night.lists(*asked)["item"]) == {"mug", "pan", "revived"}


def test_a_block_warns_of_missing_rows_but_not_of_what_only_guests_bought(night):
    (warning,) = (text for text in night.summary["warnings"] if "rules.block" in text)
    assert "cannot be checked" in warning


def test_each_category_has_a_list_of_its_own_items(night):
    lists = night.lists("by_category").groupby("for_category")["item"].agg(set).to_dict()
    assert lists == {"Gifts": {"mug"}, "Kitchen": {"mug", "pan", "revived"}, "Launch": {"kite"}}


def test_the_measured_lists_judge_idleness_as_of_their_own_date(night):
    # When the test period began, `revived` was idle, so those lists held two items and not three.
    metrics = night.summary["metrics"]["popular"]
    assert metrics["coverage_at_10"] == pytest.approx(2 / night.summary["counts"]["training_items"])
