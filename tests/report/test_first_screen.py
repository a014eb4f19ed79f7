"""Works out the report's figures again, with plain pandas, from exported lists and the log.

A second pipeline, which ends where the first one's held-out events begin, exports the lists that
were tested. Its shelves export the model's own lists and those of the baselines.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.dataset.synthetic import AISLES, synthetic_log
from evenhand.errors import InputError
from tests.support.pages import Page, figures_in

CUT, K = pd.Timestamp("2024-01-22T00:00Z"), 10
ITEMS = pd.DataFrame({"item": [f"i{number}" for number in range(400)]}).assign(
    category=lambda items: np.take(AISLES, items.index % 8),
    title=lambda items: items["category"] + " set no. " + items.index.astype(str),
)
BEST_SELLER_BLOCKED = "i0"
MODEL_ALONE = {"rerank": [], "rules": {"max_per": {}}}
SETTINGS = {
    "source": {"path": "log.parquet"},
    "items": {"path": "items.csv", "columns": {"title": "title", "category": "category"}},
    "split": {"at": CUT.date()},
    "depth": 50,
    "model": {"type": "als", "factors": 8, "iterations": 5},
    "rerank": [{"type": "prices", "max_ndcg_loss": 0.04}],
    "rules": {"block": [BEST_SELLER_BLOCKED], "max_per": {"category": 5}},
    "shelves": {"alone": MODEL_ALONE, "similar": {"for": "item"}},
    "compare": {"models": [{"type": "random"}], "rerank": [{"type": "xquad", "weight": [0.1]}]},
}


def shop_log():
    """Has newcomers among the test users, and items that have only lately begun to sell."""
    log = synthetic_log(users=900, items=392, events=20_000, days=28)
    number = log["user"].str[1:].astype(int)
    log.loc[(number % 5 == 0) & (log["time"] >= CUT), "user"] += "-new"
    is_late = log["time"] >= CUT - pd.Timedelta("3D")
    log.loc[is_late, "item"] = log["item"].replace({f"i{n}": f"i{n + 392}" for n in range(1, 8)})
    log.loc[(log["item"] == "i8") & (log["time"] >= CUT), "item"] = "i392"
    return log


@dataclass
class Shop:
    folder: Path
    name: str
    settings: dict

    def command(self, name, *arguments):
        file = self.folder / f"{self.name}.yaml"
        file.write_text(yaml.safe_dump({"name": self.name, **self.settings}))
        variables = {"EVENHAND_HOME": str(self.folder / "home"), "MLFLOW_TRACKING_URI": None}
        cli = CliRunner(env=variables | {"COLUMNS": "200"})
        return cli.invoke(app, [name, str(file), *arguments], catch_exceptions=False).stdout

    def export(self, shelf=None, *options):
        file = self.folder / "lists.parquet"
        self.command("export", "--to", str(file), *(["--shelf", shelf] if shelf else []), *options)
        return pd.read_parquet(file)

    @cached_property
    def page(self):
        return Page(Path(self.result["details"]["report"]).read_text())


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("first_screen"), "shop", SETTINGS)
    shop.log = shop_log()
    shop.log.to_parquet(shop.folder / "log.parquet", index=False)
    ITEMS.to_csv(shop.folder / "items.csv", index=False)
    shop.result = json.loads(shop.command("run", "--json"))
    return shop


@pytest.fixture(scope="module")
def scores(shop):
    """Each test user's nDCG, for the lists of the day before the held-out events."""
    baselines = {
        name: {"model": {"type": name}, "rerank": [], "rules": {"max_per": {}, "fallback": name}}
        for name in ("popular", "trending")
    }
    settings = {
        "split": {"method": "none"},
        "rerank": shop.result["details"]["chain"],
        "shelves": {"alone": MODEL_ALONE, "reranked": {"rules": {"max_per": {}}}, **baselines},
    }
    earlier = Shop(shop.folder, "earlier", SETTINGS | settings)
    earlier.command("run", "--date", str((CUT - pd.Timedelta("1D")).date()))

    before, after = (
        part[["user", "item"]] for _, part in shop.log.groupby(shop.log["time"] >= CUT)
    )
    pairs = after.drop_duplicates().merge(before.drop_duplicates(), how="left", indicator=True)
    truth = pairs.query("_merge == 'left_only'")[["user", "item"]]
    sizes = truth.groupby("user").size()
    newcomers = pd.DataFrame({"user": sizes.index.difference(before["user"])})
    discounts = 1 / np.log2(np.arange(2, K + 2))

    def ndcg(shelf):
        visitors = earlier.export(shelf, "--visitors")
        lists = pd.concat([earlier.export(shelf), newcomers.merge(visitors, how="cross")])
        hits = lists.merge(truth)
        gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum()
        ideal = sizes.map(lambda size: discounts[:size].sum())
        return gains.reindex(sizes.index, fill_value=0) / ideal

    found = {shelf or "final": ndcg(shelf) for shelf in (None, *settings["shelves"])}
    return pd.DataFrame(found).assign(is_new=sizes.index.isin(newcomers["user"]))


def exposure(lists, log):
    buyers = log.groupby("item")["user"].nunique()
    ranking = sorted(buyers.index, key=lambda item: (-buyers[item], len(item), item))
    is_tail = ~lists["item"].isin(ranking[: -(-len(ranking) // 5)])
    counts = np.sort(lists["item"].value_counts().reindex(buyers.index, fill_value=0))
    return {
        "lists": lists.iloc[:, 0].nunique(),
        "items_listed": lists["item"].nunique(),
        "catalogue_items": len(buyers),
        "coverage": lists["item"].nunique() / len(buyers),
        "aplt": is_tail.groupby(lists.iloc[:, 0]).mean().mean(),
        "arp": lists["item"].map(buyers).groupby(lists.iloc[:, 0]).mean().mean(),
        "gini": np.abs(counts[:, None] - counts).mean() / (2 * counts.mean()),
    }


def relative_change(before, after):
    """The change as a share of the mean before, and its 95% interval by the delta method."""
    estimate = after.mean() / before.mean() - 1
    error = (after - (1 + estimate) * before).sem() / before.mean()
    margin = stats.t.ppf(0.975, len(before) - 1) * error
    return [
        f"{x:+z.1%}".replace("-", "−") for x in (estimate, estimate - margin, estimate + margin)
    ]


def test_every_figure_on_the_first_screen_follows_from_the_lists_and_the_log(shop, scores):
    old, new = (exposure(shop.export(shelf), shop.log) for shelf in ("alone", None))
    coverage, tail = ([f"{x[name]:.1%}" for x in (old, new)] for name in ("coverage", "aplt"))
    points = float(tail[1][:-1]) - float(tail[0][:-1])
    change, low, high = relative_change(scores["alone"], scores["final"])
    means, hit_rates = scores.mean(), scores.gt(0).mean()
    assert means["trending"] > means["popular"]
    ratio = f"{means['final'] / means['trending']:.2f}"

    opening = [*coverage, *tail, f"{new['lists']:,}", change[1:]]
    tiles = [
        *(*coverage, str(new["items_listed"]), str(new["catalogue_items"])),
        *(*tail, f"{points:+.1f}".replace("-", "−")),
        *(f"{means['alone']:.4f}", f"{means['final']:.4f}", change, low, high),
        *(ratio, f"{hit_rates['final']:.0%}", f"{hit_rates['trending']:.0%}"),
    ]
    remarks = [f"{len(scores):,}", "95%", low, high, ratio]
    assert figures_in(shop.page.part("opening")) == opening
    assert figures_in(shop.page.part("tiles")) == tiles
    assert figures_in(shop.page.part("remarks")) == remarks
    assert ("at a cost of" in shop.page.part("opening")) == change.startswith("−")
    assert "held-out" in shop.page.part("opening")


@pytest.mark.parametrize("shelf", [None, "similar"])
def test_a_runs_exposure_is_that_of_its_exported_lists(shop, shelf):
    found = shop.result["shelves"][shelf] if shelf else shop.result
    for name, value in exposure(shop.export(shelf), shop.log).items():
        assert found["exposure"][name] == pytest.approx(value), name
    # The metrics of the test keep their meaning.
    assert found["metrics"]["final"]["coverage_at_10"] != found["exposure"]["coverage"]


def test_the_page_has_one_size_of_catalogue(shop):
    sizes = {shop.log[when]["item"].nunique() for when in (shop.log["time"] < CUT, slice(None))}
    assert len(sizes) == 2
    text = " ".join(shop.page.part(x) for x in ("tiles", "seen", "exposure", "quality"))
    assert set(re.findall(r"(\d{3}) items", text)) == {str(max(sizes))}
    assert str(min(sizes)) not in figures_in(shop.page.part("quality"))


def test_the_budget_is_set_beside_the_same_quantity_in_the_test(shop, scores):
    reranked = scores[~scores["is_new"]]
    budgeted = relative_change(reranked["alone"], reranked["reranked"])
    assert budgeted[0] != relative_change(scores["alone"], scores["final"])[0]
    text = shop.page.part("budget")
    assert "{} ({} to {})".format(*budgeted) in text
    assert "rules cost does not count" in text
    assert "scores lead one to expect" in text
    # Exposure balancing aims at the budget itself, and keeps no margin.
    assert "standard error" not in text


def test_each_shelf_shows_its_cost_and_an_example(shop):
    metrics, text = shop.result["shelves"]["similar"]["metrics"], shop.page.part("shelves")
    cost = metrics["final"]["ndcg_at_10"] / metrics["base"]["ndcg_at_10"] - 1
    assert f"{cost:+z.1%}".replace("-", "−") in text
    assert "budget is 4%, and the rules do not count" in text
    sales = shop.log["item"].value_counts().drop(BEST_SELLER_BLOCKED)
    subject, *shown = re.findall(r"\bi\d+", text)
    # Two items tie for the most sales.
    assert sales[subject] == sales.max()
    assert shown == shop.export("similar").query("for_item == @subject")["item"].tolist()


def test_the_search_knows_each_items_exposure_and_shelves(shop):
    rows = shop.page.lookup["rows"]
    holding, similar = shop.export()["item"].value_counts(), shop.export("similar")
    assert {row[0]: row[1] for row in rows} == ITEMS.set_index("item")["title"].to_dict()
    assert {row[0]: row[5][0] for row in rows if row[5][0]} == holding.to_dict()
    shelves = {row[0]: [rows[at][0] for at in row[6][0]] for row in rows if row[6][0]}
    assert shelves == similar.groupby("for_item")["item"].agg(list).to_dict()


def test_the_page_names_no_user_and_does_not_say_what_is_live(shop):
    assert not re.search(r"(?<!\\)\bu\d+\b", shop.page.html)
    assert not re.search(r"(?i)\blive\b", shop.page.text)


def test_show_finds_an_item_by_its_title(shop):
    by_id = shop.command("show", "--item", "i3")
    assert shop.command("show", "--item", "travel  SET no. 3") == by_id
    assert "Item Travel set no. 123 (i123)" in shop.command("show", "--item", "123 travel")
    with pytest.raises(InputError, match=r"50 titles match toys.*Toys set no. 4 \(i4\)"):
        shop.command("show", "--item", "toys")


def test_a_comparison_holds_the_files_recipe_with_the_runs_own_figures(shop):
    found = json.loads(shop.command("compare", "--json"))
    assert found["best_model"]["type"] == "als"
    of_model = [point for point in found["points"] if point["model"]["type"] == "als"]
    (own,) = (point for point in of_model if point["own"])
    for point, label in ((of_model[0], "base"), (own, "final")):
        of_run = shop.result["metrics"][label]
        assert {name: point["metrics"][name] for name in of_run} == pytest.approx(of_run)
    page = Page(Path(found["report"]).read_text())
    assert "what is trending" in page.part("remarks")
    assert f"{shop.result['metrics']['final']['ndcg_at_10']:.4f}" in page.part("picks")
    assert "shelves" not in own["lines"]
    others = [point["lines"] for point in of_model if "lines" in point and not point["own"]]
    assert others
    assert all("were not compared: similar." in lines for lines in others)
