"""One whole night with every kind of shelf, and then the commands that read it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.dataset.synthetic import AISLES, synthetic_log
from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.publish.mlflow.backend import home_store_uri
from tests.support.datasets import count_fits
from tests.support.pages import Page

CUT, BLOCKED, PINNED = pd.Timestamp("2024-01-22T00:00Z"), "i0", "i77"
# Only guests take the first two together, and only guests take the third at all.
TORCH, BATTERY, GUESTS_OWN = "i150", "i101", "i160"
ITEMS = pd.DataFrame({"item": [f"i{number}" for number in range(168)]}).assign(
    aisle=lambda items: np.take(AISLES, items.index % 8),
    maker=lambda items: np.where(items.index % 3, "<b>Acme", "=own"),
    title=lambda items: items["aisle"] + " no. " + items.index.astype(str),
)
SETTINGS = {
    "name": "shop",
    "source": {"path": "log.parquet", "columns": {"basket": "order"}},
    "items": {"path": "items.csv", "columns": {"title": "title", "category": "aisle"}},
    "split": {"days": 7},
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 5},
    "rerank": [{"type": "eqnet", "lambda": 20}],
    "rules": {"block": [BLOCKED], "max_per": {"category": 4}, "new_items": 1},
    "reasons": True,
    "shelves": {
        "again": {"model": {"type": "repeat"}, "rules": {"repeats": True}, "k": 3},
        "similar": {"for": "item", "rules": {"pin": [{"item": PINNED, "rank": 10}]}},
        "together": {"for": "item", "model": {"type": "together"}, "rerank": []},
        "by_category": {"for": "category", "rerank": [], "k": 6, "rules": {"new_items": 0}},
    },
}


def orders():
    log = synthetic_log(users=300, items=160, events=7_000, days=28)
    log["order"] = log["user"] + "/" + ((log["time"] - CUT).dt.days // 7).astype(str)
    bundles = [[TORCH, BATTERY]] * 30 + [[GUESTS_OWN, "i3"]] * 3
    guests = pd.DataFrame({"item": bundles, "order": [f"g{n}" for n in range(len(bundles))]})
    return pd.concat([log, guests.explode("item").assign(time=CUT - pd.Timedelta("1h"))])


@dataclass
class Night:
    folder: Path
    log: pd.DataFrame

    def command(self, name, *arguments):
        cli = CliRunner(env={"EVENHAND_HOME": str(self.folder / "home"), "COLUMNS": "200"})
        config = str(self.folder / "shop.yaml")
        return cli.invoke(app, [name, config, *arguments], catch_exceptions=False).stdout

    def lists(self, shelf="", *options):
        file = self.folder / "lists.parquet"
        self.command("export", "--to", str(file), *(["--shelf", shelf] if shelf else []), *options)
        return pd.read_parquet(file)

    def champion(self):
        import mlflow

        store = home_store_uri(self.folder / "home")
        with patch.dict(os.environ, MLFLOW_TRACKING_URI=store):
            return mlflow.pyfunc.load_model("models:/shop@champion")


@pytest.fixture(scope="module")
def night(spark, tmp_path_factory):
    night = Night(tmp_path_factory.mktemp("shelves"), orders())
    night.log.to_parquet(night.folder / "log.parquet", index=False)
    ITEMS.to_csv(night.folder / "items.csv", index=False)
    (night.folder / "shop.yaml").write_text(yaml.safe_dump(SETTINGS))
    with pytest.MonkeyPatch.context() as patched:
        patched.delenv("MLFLOW_TRACKING_URI", raising=False)
        night.fits = count_fits(patched, Als)
        night.summary = json.loads(night.command("run", "--json"))
    return night


def test_shelves_share_their_fits_and_guests_are_no_users(night):
    counts, users = night.summary["counts"], night.log.dropna(subset="user")
    assert (night.summary["published"], night.fits) == (True, {"als": 2})
    assert (counts["events"], counts["rejected"]) == (len(users), 0)
    assert (counts["users"], counts["items"]) == (users["user"].nunique(), users["item"].nunique())


@pytest.mark.parametrize("shelf", ["", "again", "similar", "together"])
def test_the_rules_hold_on_every_shelf(night, shelf):
    lists = night.lists(shelf).merge(ITEMS)
    assert BLOCKED not in set(lists["item"])
    assert lists.groupby([lists.columns[0], "aisle"]).size().max() == (3 if shelf == "again" else 4)


def test_again_holds_only_what_the_user_has_had(night):
    lists = night.lists("again")
    assert len(lists.merge(night.log[["user", "item"]].drop_duplicates())) == len(lists) > 800
    assert night.lists("again", "--visitors").empty


def test_every_item_has_similar_ones_mostly_of_its_own_aisle(night):
    lists, aisle = night.lists("similar"), ITEMS.set_index("item")["aisle"]
    assert list(lists.columns) == ["for_item", "item", "rank", "score", "source"]
    assert lists.groupby("for_item").size().to_dict() == dict.fromkeys(ITEMS["item"], 10)
    assert (lists["item"] != lists["for_item"]).all()
    assert set(lists.query("rank == 10 and for_item != @PINNED")["item"]) == {PINNED}
    firsts = lists.query("rank == 1")
    assert (firsts["item"].map(aisle) == firsts["for_item"].map(aisle)).mean() > 0.5


def test_items_that_nobody_has_had_get_places_and_similar_items(night):
    unsold = set(ITEMS["item"]) - set(night.log["item"])
    lists = night.lists().merge(ITEMS)
    picks = lists[lists["rank"] == 10]
    assert set(picks["source"]) == {"new"}
    assert unsold < set(picks["item"])
    had = night.log.merge(ITEMS).groupby(["user", "aisle"]).size()
    assert had.reindex(picks[["user", "aisle"]], fill_value=0).mean() > 2 * had.sum() / 300 / 8
    similar = night.lists("similar").query("for_item == 'i167' and rank <= 3").merge(ITEMS)
    assert similar[["aisle", "source"]].to_numpy().tolist() == [["Crafts", "model"]] * 3


def test_a_reason_is_an_item_of_the_history_and_mostly_of_the_same_aisle(night):
    lists, aisle = night.lists(), ITEMS.set_index("item")["aisle"]
    given = lists.dropna(subset="because")
    had = night.log[["user", "item"]].drop_duplicates().rename(columns={"item": "because"})
    assert len(given.merge(had)) == len(given) > 0.9 * len(lists)
    assert (given["item"].map(aisle) == given["because"].map(aisle)).mean() > 0.5
    assert night.lists("again").eval("item == because").all()
    night.command("export", "--to", str(night.folder / "lists.jsonl"))
    exported = pd.read_json(night.folder / "lists.jsonl", lines=True)
    assert exported["because"].tolist() == lists["because"].tolist()


def test_exposure_is_that_of_the_published_lists(night):
    lists, page = night.lists().merge(ITEMS), Path(night.summary["details"]["report"]).read_text()
    on_offer = ITEMS[ITEMS["item"] != BLOCKED]
    sales, sold = (
        night.log.merge(on_offer),
        on_offer[on_offer["item"].isin(night.log.dropna()["item"])],
    )
    shares = [f"{table['maker'].eq('<b>Acme').mean():.1%}" for table in (lists, sales, sold)]
    assert " ".join(["<b>Acme", *shares]) in Page(page).text
    assert "<b>Acme" not in page
    holding, users = lists[lists["item"] == "i8"], lists["user"].nunique()
    sentence = f"on {len(holding)} of the {users} main lists, at rank {holding['rank'].mean():.1f}"
    assert sentence in night.command("show", "--item", "i8")


def test_together_learns_from_guests(night):
    firsts = night.lists("together").query("rank == 1").set_index("for_item")["item"]
    assert firsts[[TORCH, BATTERY, GUESTS_OWN]].tolist() == [BATTERY, TORCH, "i3"]


def test_a_categorys_shelf_holds_its_best_sellers(night):
    lists = night.lists("by_category").merge(ITEMS)
    assert (lists["for_category"] == lists["aisle"]).all()
    assert lists.groupby("for_category").size().to_dict() == dict.fromkeys(AISLES, 6)
    buyers = night.log.groupby("item")["user"].nunique()
    assert lists["item"].map(buyers).mean() > 1.5 * buyers.mean()


def test_an_item_shelfs_metric_is_that_of_the_rest_of_each_held_out_basket(night):
    before, after = (x for _, x in night.log.groupby(night.log["time"] >= CUT))
    buyers = before.dropna().groupby("item")["user"].nunique().drop(BLOCKED)
    ranking = sorted(buyers.index, key=lambda item: (-buyers[item], len(item), item))
    gains, scores = 1 / np.log2(np.arange(2, 12)), []
    for basket in after.groupby("order")["item"].agg(set):
        if len(basket) > 1:
            hits = [[other in basket for other in ranking if other != item][:10] for item in basket]
            scores.append(hits @ gains / gains[: len(basket) - 1].sum())
    # Which item of a basket is tested is drawn by lot.
    error = np.sqrt(sum(map(np.var, scores))) / len(scores)
    expected = pytest.approx(np.mean(list(map(np.mean, scores))), abs=3 * error)
    shelf = night.summary["shelves"]["together"]
    assert shelf["counts"]["test_cases"] == len(scores)
    assert shelf["metrics"]["popular"]["ndcg_at_10"] == expected
    assert shelf["metrics"]["final"]["ndcg_at_10"] > shelf["metrics"]["popular"]["ndcg_at_10"]


def test_the_report_and_mlflow_have_each_shelfs_figures(night):
    from mlflow import MlflowClient

    details, shelves = night.summary["details"], night.summary["shelves"]
    page = Page(Path(details["report"]).read_text())
    client = MlflowClient(home_store_uri(night.folder / "home"))
    logged = client.get_run(details["mlflow_run"]).data.metrics
    for name, k in {"again": 3, "similar": 10, "together": 10, "by_category": 6}.items():
        final, trending = (
            shelves[name]["metrics"][x][f"ndcg_at_{k}"] for x in ("final", "trending")
        )
        assert f"{final:.4f}" in page.part("shelves")
        assert logged[f"shelves/{name}/ndcg_at_{k}"] == final
        assert logged[f"shelves/{name}/trending/ndcg_at_{k}"] == trending


def test_show_gives_any_shelf(night):
    main, _, again = night.command("show", "u1").partition("Shelf again")
    assert ("because of" in main, again.count("had before")) == (True, 3)
    shown = " ".join(night.command("show", "--item", TORCH).split())
    assert f"Shelf together 1 Books no. 101 ({BATTERY})" in shown
    assert night.command("show", "Toys", "--shelf", "by_category").count("Toys no.") == 6
    with pytest.raises(InputError, match="no shelf pairs; they have again, by_category"):
        night.lists("pairs")
    with pytest.raises(InputError, match="Item i999 is unknown"):
        night.command("show", "--item", "i999")


def test_the_model_serves_each_shelf_until_a_user_is_forgotten(night):
    model = night.champion()
    for shelf, key in {"": "u2", "again": "u2", "similar": TORCH, "by_category": "Toys"}.items():
        lists = night.lists(shelf)
        served = model.predict(pd.DataFrame({lists.columns[0]: [key]}), params={"shelf": shelf})
        pd.testing.assert_frame_equal(served, lists[lists.iloc[:, 0] == key].reset_index(drop=True))
    night.command("forget", "u2")
    assert "u2" not in set(night.lists("again")["user"])
    asked = pd.DataFrame({"user": ["u2"]})
    assert night.champion().predict(asked, params={"shelf": "again"}).empty
