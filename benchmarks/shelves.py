"""The figures of accuracy.md: item shelves, new items, and what shelves add to a night.

Name parts to run only those. With --validation, `baskets` and `new` measure on other weeks, which
is where the defaults are picked.
"""

import argparse
import datetime as dt
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.checkouts import this_checkout
from benchmarks.harness import real_data
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.stats import NEW_BELOW_USERS
from evenhand.pipeline.night import ingest, prepare, rerank, run_stage, train
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.session import start_spark_for
from evenhand.pipeline.stages.publish import write_contents
from evenhand.publish.files import VersionFiles

# A test period ends so many days before the log does.
CUT_OFFS, VALIDATION_CUT_OFFS = (0, 90, 180), (45, 135, 225)
BASKET_DAYS, NEW_ITEM_DAYS, K = 14, 42, 10
ITEM_SHELVES = {
    "similar": {"for": "item"},
    "together": {"for": "item", "model": {"type": "together"}},
}
FOUR_SHELVES = ITEM_SHELVES | {
    "again": {"model": {"type": "repeat"}, "rules": {"repeats": True}, "k": 5},
    "by_category": {"for": "category"},
}
BUDGET = [{"type": "prices", "max_ndcg_loss": 0.02}]


@cache
def retail() -> pd.DataFrame:
    days = sorted((real_data() / "online-retail").glob("*.csv"))
    lines = pd.concat(pd.read_csv(day, dtype=str) for day in days)
    names = {"CustomerID": "user", "StockCode": "item", "InvoiceNo": "basket"}
    sales = lines[lines["Quantity"].astype(int) > 0].rename(columns=names)
    return sales.assign(day=pd.to_datetime(sales["InvoiceDate"]).dt.date)


def retail_pipeline(folder: Path, until: dt.date = dt.date.max) -> dict:
    """Its items file lists what is sold by `until`. A title's last word stands in as a category."""
    sales = retail()[retail()["day"] <= until]
    titles = sales.value_counts(["item", "Description"]).reset_index().drop_duplicates("item")
    items = titles.rename(columns={"Description": "title"})[["item", "title"]].sort_values("item")
    items.assign(category=items["title"].str.split().str[-1]).to_csv(
        folder / "items.csv", index=False
    )
    columns = {"user": "CustomerID", "item": "StockCode", "time": "InvoiceDate"}
    return {
        "name": "retail",
        "source": {
            "path": str(real_data() / "online-retail"),
            "columns": columns | {"basket": "InvoiceNo"},
            "filter": "Quantity > 0",
        },
        "items": {"path": str(folder / "items.csv")},
    }


def periods(cut_offs: tuple[int, ...], days: int) -> Iterator[tuple[dt.date, pd.DataFrame]]:
    """For each cut-off, the last day to learn from, and the customers' sales after it."""
    for cut_off in cut_offs:
        last = retail()["day"].max() - dt.timedelta(cut_off)
        date = last - dt.timedelta(days)
        yield (
            date,
            retail()[(retail()["day"] > date) & (retail()["day"] <= last)].dropna(subset="user"),
        )


def published(folder: Path, date: dt.date, config: dict) -> VersionFiles:
    """The tables of a version for that date, with no re-ranker and nothing held out."""
    os.environ["EVENHAND_HOME"] = str(folder / "home")
    pipeline = Pipeline.model_validate(config | {"rerank": [], "split": {"method": "none"}})
    run = Run(pipeline, new_run_id(), date)
    spark, files = start_spark_for(run), VersionFiles(run.work / "version")
    for stage in (ingest, prepare, train, rerank):
        run_stage(spark, run, stage)
    write_contents(spark, run, files)
    return files


def rest_of_basket(lists: pd.DataFrame, sales: pd.DataFrame) -> float:
    """The mean over baskets of the mean over their items of nDCG, with the others as the truth."""
    lines = sales[["basket", "item"]].drop_duplicates()
    lines = lines.assign(others=lines.groupby("basket")["item"].transform("size") - 1)
    asked = lines[lines["others"] > 0].rename(columns={"item": "for_item"})
    hits = asked.merge(lists).merge(lines[["basket", "item"]])
    ideal = np.cumsum(1 / np.log2(np.arange(K) + 2))[np.minimum(hits["others"], K) - 1]
    gains = 1 / np.log2(hits["rank"] + 1) / ideal / (hits["others"] + 1)
    return float(gains.sum() / asked["basket"].nunique())


def baskets(folder: Path, cut_offs: tuple[int, ...]) -> None:
    shelves = ITEM_SHELVES | {"trending": {"for": "item", "model": {"type": "trending"}}}
    found = {}
    for date, sales in periods(cut_offs, BASKET_DAYS):
        files = published(folder, date, retail_pipeline(folder, date) | {"shelves": shelves})
        lists = {name: files.shelf(name).lists.read_table().to_pandas() for name in shelves}
        found[date] = {name: rest_of_basket(own, sales) for name, own in lists.items()}
    table = pd.DataFrame(found)
    print(f"nDCG at {K} for the rest of a basket, by the last day of training:")
    print(table.assign(mean=table.mean(axis=1)).round(3), flush=True)


def new(folder: Path, cut_offs: tuple[int, ...]) -> None:
    """Products with few events are blocked, so that picks and random ones are all brand-new."""
    found = {}
    for date, sales in periods(cut_offs, NEW_ITEM_DAYS):
        config, past = (
            retail_pipeline(folder, sales["day"].max()),
            retail()[retail()["day"] <= date],
        )
        unsold = set(pd.read_csv(folder / "items.csv", dtype=str)["item"]) - set(past["item"])
        customers = past.groupby("item")["user"].nunique()
        rules = {"new_items": 1, "block": list(customers.index[customers < NEW_BELOW_USERS])}
        lists = published(folder, date, config | {"rules": rules}).lists.read_table().to_pandas()
        picks = lists[lists["source"] == "new"]
        bought = sales[sales["item"].isin(unsold) & sales["user"].isin(lists["user"])]
        bought = bought[["user", "item"]].drop_duplicates()
        buyers = bought["user"].nunique()
        found[date] = {
            "products": len(unsold),
            "buyers": buyers,
            "pick hits": len(picks.merge(bought)) / buyers,
            "random hits": len(bought) / buyers / len(unsold),
            "shown": len(unsold & set(picks["item"])) / len(unsold),
        }
    table = pd.DataFrame(found).T
    table.loc["mean"] = table.mean()
    print(table.assign(ratio=table["pick hits"] / table["random hits"]).round(3), flush=True)


def night(folder: Path, model: str, repeats: int) -> None:
    """Whole runs in turn, each in a new home, as `init` would set them up."""
    plain = retail_pipeline(folder) | {"model": {"type": model}, "rerank": BUDGET}
    plain |= {"split": {"days": BASKET_DAYS}, "rules": {"fallback": "trending"}}
    configs = {"plain": plain, "shelves": plain | {"shelves": FOUR_SHELVES, "reasons": True}}
    seconds: dict[str, list[float]] = {name: [] for name in configs}
    for _ in range(repeats):
        for name, config in configs.items():
            run = this_checkout().night(config)
            seconds[name].append(run.seconds)
            print(f"  {name}: {run.seconds:.1f} s, {run.result['seconds']}", flush=True)
    without, with_shelves = map(statistics.median, seconds.values())
    ratio = with_shelves / without
    print(f"With {model}: {without:.1f} s and {with_shelves:.1f} s, or {ratio:.2f} times as long")


def journey(folder: Path) -> None:
    """One whole run on all of Complete Journey, with a cap by category."""
    data = real_data() / "complete-journey"
    columns = {"user": "household_id", "item": "product_id", "time": "transaction_timestamp"}
    described = {"item": "product_id", "title": "product_type", "category": "product_category"}
    config = {
        "name": "journey",
        "source": {
            "path": str(data / "transactions.parquet"),
            "columns": columns | {"basket": "basket_id"},
        },
        "items": {"path": str(data / "products.parquet"), "columns": described},
        "split": {"days": BASKET_DAYS},
        "rules": {"max_per": {"category": 3}, "fallback": "trending"},
        "shelves": FOUR_SHELVES,
        "reasons": True,
    }
    run = this_checkout().run(folder, config)
    print(f"{run.seconds:.0f} s and {run.peak_gb:.1f} GB: {run.result['seconds']}")
    version = Path(run.result["details"]["lists"]).parent
    products = pd.read_parquet(data / "products.parquet").astype({"product_id": str})
    categories = products.set_index("product_id")["product_category"]
    for name, figures in {"main": run.result, **run.result["shelves"]}.items():
        lists = pd.read_parquet(version / ("lists" if name == "main" else f"shelves/{name}/lists"))
        most = lists.groupby([lists.iloc[:, 0], lists["item"].map(categories)]).size().max()
        ndcg = {
            label: round(value, 4)
            for label, metrics in figures["metrics"].items()
            for metric, value in metrics.items()
            if metric.startswith("ndcg_at_")
        }
        print(f"{name}: {len(lists):,} entries, at most {most} of a category, nDCG {ndcg}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="baskets, new, night, journey")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--model", default="auto", help="of the timed nights")
    parser.add_argument("--repeats", type=int, default=3, help="of the timed nights")
    given = parser.parse_args()
    cut_offs = VALIDATION_CUT_OFFS if given.validation else CUT_OFFS
    parts = {
        "night": lambda folder: night(folder, given.model, given.repeats),
        "journey": journey,
        "baskets": lambda folder: baskets(folder, cut_offs),
        "new": lambda folder: new(folder, cut_offs),
    }
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
