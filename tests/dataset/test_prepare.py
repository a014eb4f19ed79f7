"""From a log's file to the folds, the signals and what the run says about them."""

import numpy as np
import pandas as pd
import pytest

from evenhand.dataset.synthetic import FIRST_DAY, synthetic_log
from evenhand.dataset.training import Training
from evenhand.models.svd import Svd
from evenhand.pipeline.items import item_titles
from evenhand.pipeline.stages.popularity import popularity
from evenhand.pipeline.stages.prepare import prepare
from evenhand.spark.parquet import read_in_jvm
from tests.ingest.support import ingested

DAYS, WINDOW = 30, 20
SHOP = synthetic_log(users=150, items=80, events=3_000, days=DAYS).assign(value=1)
# (user, item, day, value)
STORIES = [
    ("loyal", "i0", 0, 1),
    ("loyal", "i1", 15, 1),
    ("loyal", "i0", 29, 1),
    ("loyal", "i2", 29, 1),
    ("sender", "i3", 15, 1),
    ("sender", "i4", 15, 1),
    ("sender", "i4", 15, -1),
    ("sender", "i3", 29, -1),
    ("sender", "i5", 29, -1),
    ("sender", "i6", 29, 1),
    ("grump", "i0", 15, -1),
    ("grump", "dud", 15, -1),
]
TITLES = {"i0": ["Lamp", "Lamp", "damaged", "", "", ""], "i1": ["Mug"], "i2": ["Pot"]}


def prepared(spark, folder, log, source, **settings):
    log.to_csv(folder / "log.csv", index=False)
    run = ingested(folder / "log.csv", source, date="2024-01-30", **settings).run
    return run, prepare(spark, run)


def histories(run, fold):
    """By the user's id, with the ids of the catalogue's items."""
    ids = fold.read_catalogue().items["id"]
    users = pd.read_parquet(run.users_path.address).set_index("user")["id"]
    table = pd.read_parquet(fold.histories.address).set_index("user")
    items = table[["history", "truth", "also_seen"]].map(lambda row: set(ids.reindex(row)))
    return items.set_index(users[table.index])


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """Honest users, some short stories, and a bot that has the last day to itself."""
    stories = pd.DataFrame(STORIES, columns=["user", "item", "time", "value"])
    stories["time"] = FIRST_DAY + pd.to_timedelta(stories["time"] + 0.5, unit="D")
    seconds = pd.to_timedelta((DAYS - 1) * 86_400 + np.arange(2_000), unit="s")
    bot = pd.DataFrame({"user": "bot", "item": "i70", "time": FIRST_DAY + seconds, "value": 1})
    log = pd.concat([SHOP, stories, bot], ignore_index=True).assign(name="")
    for item, titles in TITLES.items():
        log.loc[log["item"] == item, "name"] = np.resize(titles, (log["item"] == item).sum())
    folder = tmp_path_factory.mktemp("shop")
    (folder / "items.csv").write_text("item,title\ni1,Big mug\ni2,\n")
    columns = {"user": "user", "item": "item", "time": "time", "value": "value", "title": "name"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENHAND_HOME", str(folder / "home"))
        return prepared(
            spark,
            folder,
            log,
            {"columns": columns},
            items={
                "path": str(folder / "items.csv"),
                "columns": {"item": "item", "title": "title"},
            },
            prepare={"window_days": WINDOW, "min_user_events": 1},
            popularity={"popcount": {"weight": "value"}},
            model={"type": "svd"},
        )


@pytest.fixture
def run(shop, monkeypatch):
    run = shop[0]
    monkeypatch.setenv("EVENHAND_HOME", run.pipeline.source.path.replace("log.csv", "home"))
    return run


def test_a_bot_does_not_move_the_cut_and_is_pointed_out(run, shop):
    cut = pd.Timestamp(
        run.test_fold.selection.read_json()["cuts"][0]["first"][0], unit="us", tz="UTC"
    )
    in_window = SHOP["time"][SHOP["time"] >= FIRST_DAY + pd.Timedelta(days=DAYS - WINDOW)]
    assert (in_window >= cut).mean() == pytest.approx(0.2, abs=0.01)
    (warning,) = [text for text in shop[1].warnings if "bot" in text]
    assert "50%" in warning
    assert "2,000" in warning


def test_neither_a_bot_nor_a_dislike_counts_towards_popularity(spark, run):
    popularity(spark, run)
    items = run.final_fold.read_catalogue().items.set_index("id")
    recent = SHOP[SHOP["time"] >= FIRST_DAY + pd.Timedelta(days=DAYS - WINDOW)]
    expected = pd.concat([recent["item"], pd.Series(["i0", "i1", "i2", "i6"])]).value_counts()
    assert items["popcount"].to_dict() == items["events"].to_dict() == expected.to_dict()


def test_what_is_measured_has_the_window_and_the_seen_items_of_what_is_published(run):
    loyal = histories(run, run.test_fold).loc["loyal"]
    assert loyal.to_dict() == {"history": {"i1"}, "truth": {"i2"}, "also_seen": {"i0"}}
    selection = run.test_fold.selection.read_json()
    assert selection["cuts"][0]["first"][0] - selection["since"] == WINDOW * 86_400 * 10**6


def test_the_run_says_which_filters_make_its_metrics_differ(shop):
    (warning,) = [text for text in shop[1].warnings if "as papers do" in text]
    assert "removed by prepare.min_user_events," in warning


def test_a_dislike_attracts_nothing_and_does_not_reach_back_across_the_split(run):
    test, final = histories(run, run.test_fold), histories(run, run.final_fold)
    assert test.loc["sender"].tolist() == [{"i3"}, {"i6"}, {"i4"}]
    assert final.loc["sender"].tolist() == [{"i6"}, set(), {"i3", "i4", "i5"}]
    assert final.loc["grump"].tolist() == [set(), set(), {"i0"}]


def test_svd_learns_from_negative_ratings(spark, run, shop):
    frame = read_in_jvm(spark, run.final_fold.histories)
    training = Training(frame, run.final_fold.read_catalogue(), shop[1].counts["users"])
    assert Svd(factors=2, iterations=1).fit(training).value_range == (-1, 1)


def test_titles_come_from_the_items_file_or_else_are_the_usual_ones_in_the_log(run):
    expected = {"i0": "Lamp", "i1": "Big mug", "i2": "Pot"}
    assert item_titles(run).dropna().to_dict() == expected
    assert (
        run.final_fold.read_catalogue().items.set_index("id")["title"].dropna().to_dict()
        == expected
    )


def test_a_log_without_times_is_split_by_lot_and_a_placeholder_item_is_named(spark, tmp_path):
    log = pd.DataFrame(
        [(user, item) for user in range(200) for item in ["none", *range(user % 30, 300, 30)]],
        columns=["user", "item"],
    )
    run, note = prepared(spark, tmp_path, log, {"time_format": "none"})
    truth = histories(run, run.test_fold)["truth"]
    assert note.counts["training_events"] == 9 * 200
    held_out = [int(item) for items in truth for item in items if item != "none"]
    assert np.mean(held_out) == pytest.approx(150, abs=20)
    about_the_item, about_times = note.warnings
    assert "“none”" in about_the_item
    assert "no times" in about_times
