"""Event roles and guests' sales, from a log's file to the folds and the published lists."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.dataset.synthetic import FIRST_DAY, synthetic_log
from evenhand.models.base import Model
from evenhand.pipeline.folds import open_fold
from evenhand.pipeline.stages.prepare import prepare
from evenhand.recommend.candidates import Retrieval, retrieve
from tests.ingest.support import ingested

DAYS = 28
CUT = FIRST_DAY + pd.Timedelta(days=DAYS - 7)
COLUMNS = {"user": "user", "item": "item", "time": "time", "type": "type", "basket": "order"}
# Everyone looks at the first and nobody buys it. The others are on a banner that nobody clicks.
WINDOW_PIECE, BANNER = "showpiece", ["banner1", "banner2", "i59"]


def shop(with_impressions=True):
    """Users view items and buy a third of them. Those whose id ends in 0 never buy."""
    views = synthetic_log(users=120, items=60, events=2_400, days=DAYS - 1).assign(type="view")
    bought = views[(views.index % 3 == 0) & ~views["user"].str.endswith("0")]
    purchases = bought.assign(type="purchase", time=bought["time"] + pd.Timedelta("1min"))
    purchases["order"] = purchases["user"] + "/" + ((purchases["time"] - CUT).dt.days // 7).map(str)
    parts = [views, purchases, bought.assign(item=WINDOW_PIECE, type="view")]
    if with_impressions:
        for item in BANNER:
            parts.append(views.assign(item=item, type="impression"))
        parts.append(views[:5].assign(user="passer-by", type="impression"))
    return pd.concat(parts, ignore_index=True)


def prepared(spark, folder, log, source=None, name="shop", **settings):
    log.to_parquet(path := folder / f"{name}.parquet")
    columns = {role: column for role, column in COLUMNS.items() if column in log}
    settings = {"name": name, "split": {"days": 7}, "date": "2024-01-28"} | settings
    run = ingested(path, {"columns": columns} | (source or {}), **settings).run
    return run, prepare(spark, run)


def pairs(rows, key="user"):
    return set(zip(rows[key], rows["item"], strict=True))


class Night:
    """One whole run, and the lists that it published."""

    def __init__(self, config, *arguments):
        self.config = config
        self.summary = json.loads(self.command("run", "--json", *arguments))

    def command(self, name, *arguments):
        home = {"EVENHAND_HOME": str(self.config.parent / "home"), "MLFLOW_TRACKING_URI": None}
        done = CliRunner(env=home).invoke(
            app, [name, str(self.config), *arguments], catch_exceptions=False
        )
        assert done.exit_code == 0, done.stderr
        return done.stdout

    def lists(self, shelf=None):
        file = self.config.parent / "lists.parquet"
        self.command("export", "--to", str(file), *(["--shelf", shelf] if shelf else []))
        return pd.read_parquet(file)


@pytest.fixture(scope="module")
def night(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    shop().to_parquet(folder / "log.parquet")
    settings = {
        "name": "shop",
        "source": {"path": "log.parquet", "columns": COLUMNS},
        "split": {"days": 7},
        "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 5},
        "rerank": [],
        "reasons": True,
        "shelves": {
            "again": {"model": {"type": "repeat"}, "rules": {"repeats": True}},
            "together": {"for": "item", "model": {"type": "together"}},
        },
    }
    (folder / "shop.yaml").write_text(yaml.safe_dump(settings))
    return Night(folder / "shop.yaml", "--date", "2024-01-28")


def test_buy_again_and_bought_together_hold_only_purchases(night):
    purchases = shop().query("type == 'purchase'")
    again, together = night.lists("again"), night.lists("together")
    assert pairs(again) <= pairs(purchases)
    assert set(again["user"]) == set(purchases["user"])
    assert set(together["item"]) <= set(purchases["item"])


def test_a_view_is_evidence_but_hides_nothing(night):
    log, lists = shop(), night.lists()
    purchases = log.query("type == 'purchase'")
    assert not pairs(lists) & pairs(purchases)
    assert pairs(lists) & pairs(log.query("type == 'view'"))
    of_lookers = lists[~lists["user"].isin(purchases["user"])]
    assert set(of_lookers["source"]) == {"model"}


def test_only_purchases_are_hits_and_each_role_is_counted(night):
    log, counts = shop().drop_duplicates(), night.summary["counts"]
    purchases = log.query("type == 'purchase'")
    truth = pairs(purchases[purchases["time"] >= CUT]) - pairs(purchases[purchases["time"] < CUT])
    assert (counts["truth_pairs"], counts["test_users"]) == (len(truth), len(dict(truth)))
    assert counts["goals"] == len(purchases)
    assert counts["interests"] == (log["type"] == "view").sum()
    assert counts["shown"] == (shop()["type"] == "impression").sum()
    assert counts["events"] + counts["duplicates"] == counts["rows"]


def test_impressions_change_nothing_that_is_learnt_or_measured(spark, tmp_path):
    settings = {"split": {"fraction": 0.25}, "model": {"type": "auto"}}
    runs = [
        prepared(spark, tmp_path, shop(shown), name=f"shop{shown:d}", **settings)[0]
        for shown in (True, False)
    ]
    for folds in zip(*(run.fold_files() for run in runs), strict=True):
        pd.testing.assert_frame_equal(*(x.read_catalogue().with_untrained.items for x in folds))
        histories = (pd.read_parquet(x.histories.address).set_index("user") for x in folds)
        pd.testing.assert_frame_equal(*(table.sort_index() for table in histories))
    # The fraction is one of purchases, however many views there are.
    cut = pd.Timestamp(runs[0].test_fold.selection.read_json()["now"], unit="us", tz="UTC")
    times = shop().query("type == 'purchase'")["time"]
    assert (times >= cut).mean() == pytest.approx(0.25, abs=1 / len(times))


def test_type_weights_change_the_scores_of_the_models_that_accept_them(spark, tmp_path):
    models = [{"type": name} for name in ("ease", "sequence", "item_knn", "popular", "trending")]
    models += [{"type": "trending", "half_life_days": 3}, {"type": "auto"}]
    scores = []
    for weight in (0.1, 1):
        run, _ = prepared(
            spark,
            tmp_path,
            shop(with_impressions=False),
            {"type_weights": {"view": weight, "purchase": 1}},
            f"shop{len(scores)}",
            model={"type": "auto"},
            # A log this short has no window, which keeps `auto` quick.
            split={"method": "none", "days": 1_000, "fraction": 0.999},
        )
        training = open_fold(spark, run, run.final_fold).training
        fitted = (training.fit(Model.parse(model)) for model in [{"type": "als"}, *models])
        tops = (retrieve(each, training, Retrieval(3, 3)).toPandas() for each in fitted)
        scores.append([np.concatenate(top.sort_values("user")["scores"].tolist()) for top in tops])
    assert [np.allclose(*both) for both in zip(*scores, strict=True)] == [False] * 8


def sales(item, day, buyers, guests=False):
    time = FIRST_DAY + pd.Timedelta(days=day)
    orders = [f"{item}/{day}/{number}" for number in range(buyers)]
    users = [None if guests else f"u{number}" for number in range(buyers)]
    return pd.DataFrame({"user": users, "item": item, "time": time, "order": orders})


def test_guests_sales_count_towards_an_items_age_idle_days_and_sales(spark, tmp_path):
    log = [sales("staple", day, 6) for day in (0, 26)]
    log += [sales("old", -200, 3, guests=True), sales("old", 25, 1), sales("fresh", 25, 1)]
    log += [sales("quiet", 1, 2), sales("quiet", 24, 4, guests=True)]
    log += [sales("postage", 2, 2, guests=True)]
    run, note = prepared(spark, tmp_path, pd.concat(log), rules={"block": ["postage"]})
    final, test = (
        x.read_catalogue().with_untrained.items.set_index("id")
        for x in (run.final_fold, run.test_fold)
    )
    assert final.loc[["old", "fresh"], "new"].tolist() == [False, True]
    assert not note.warnings
    assert final.loc[["old", "quiet", "postage"], "goal_events"].tolist() == [4, 6, 2]
    assert final.loc[["quiet", "postage"], "idle_days"].tolist() == [DAYS - 24, DAYS - 2]
    # The test fold ends on day 21, and knows nothing of later sales.
    np.testing.assert_equal(
        test.loc[["quiet", "old", "fresh"], "idle_days"].values, [20, 221, np.nan]
    )


@pytest.mark.parametrize(("days", "head"), [(None, {"classic"}), (7, {"classic", "hit"})])
def test_what_sells_well_now_is_not_long_tail(spark, tmp_path, days, head):
    log = [sales("classic", 0, 30), sales("hit", 25, 3), sales("hit", 26, 6, guests=True)]
    log += [sales(item, day, 4) for item in "abc" for day in (1, 25)]
    settings = {"split": {"method": "none"}, "popularity": {"recent_head_days": days}}
    run, _ = prepared(spark, tmp_path, pd.concat(log), **settings)
    assert set(run.final_fold.read_catalogue().items.query("not tail")["id"]) == head
