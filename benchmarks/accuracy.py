"""The tables of accuracy.md: `auto` against `als` and its other sources, on the real logs.

Name logs to measure only those. With --validation it measures the window before the test window,
which is where defaults are picked. RecTools takes part if `RECTOOLS_PYTHON` names a Python that has
`rectools[catboost]`.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import real_data
from benchmarks.rivals import RecTools
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.folds import TEST_FOLD, VALIDATION_FOLD
from evenhand.metrics.evaluation import PairedSums
from evenhand.metrics.per_user import ndcg
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.measuring import is_test_user, measure, resolve
from evenhand.recommend.recipe import Recipe
from evenhand.spark.ragged import Ragged

SOURCES = ("als", "trending", "ease", "graph", "sequence", "repeat")
# By label: a model, and the share of its nDCG that exposure prices may cost.
BUDGETS = {"auto, 5%": ("auto", 0.05), "auto, 2%": ("auto", 0.02), "als, 2%": ("als", 0.02)}


def events_of(table: pd.DataFrame, user, item, time, unit: str | None = None) -> pd.DataFrame:
    times = pd.to_datetime(table[time], unit=unit)
    return pd.DataFrame({"user": table[user], "item": table[item], "time": times})


def retail(data: Path) -> pd.DataFrame:
    days = sorted((data / "online-retail").glob("*.csv"))
    lines = pd.concat(pd.read_csv(day, dtype={"StockCode": str}) for day in days)
    sales = lines[lines["CustomerID"].notna() & (lines["Quantity"] > 0)]
    return events_of(sales, "CustomerID", "StockCode", "InvoiceDate")


def tweets(data: Path) -> pd.DataFrame:
    ratings = pd.read_csv(data / "movietweetings/ratings.dat", sep=":", header=None)
    return events_of(ratings, 0, 2, 6, "s")


def checkins(data: Path) -> pd.DataFrame:
    visits = pd.read_csv(data / "petaling-jaya/checkins.csv")
    return events_of(visits, "user_id", "venue_id", "timestamp", "s")


def films(data: Path) -> pd.DataFrame:
    ratings = pd.read_csv(data / "ml-latest-small/ratings.csv")
    return events_of(ratings, "userId", "movieId", "timestamp", "s")


def groceries(data: Path) -> pd.DataFrame:
    """A third of the households, and the products that they bought five times or more."""
    lines = pd.read_parquet(data / "complete-journey/transactions.parquet")
    lines = lines[(lines["quantity"] > 0) & (lines["household_id"] % 3 == 0)]
    lines = lines[lines.groupby("product_id")["quantity"].transform("size") >= 5]
    events = events_of(lines, "household_id", "product_id", "transaction_timestamp")
    return events.assign(price=lines["sales_value"] / lines["quantity"])


@dataclass(frozen=True)
class Protocol:
    read: Callable[[Path], pd.DataFrame]
    split: dict
    # The log is ended this many days before its last day, for one measurement each.
    cut_offs: tuple[int, ...] = (0,)
    repeats: bool = False

    def recipe(self, model: str, *steps: dict) -> Recipe:
        return Recipe(model={"type": model}, rerank=steps, rules={"repeats": self.repeats})

    def events(self, cut_off: int, with_prices: bool = False) -> pd.DataFrame:
        events = self.read(real_data())
        events = events if with_prices else events[["user", "item", "time"]]
        end = events["time"].max().normalize() + pd.Timedelta(days=1 - cut_off)
        kept = events[events["time"] < end].reset_index(drop=True)
        return kept.assign(time=kept["time"].astype("datetime64[s]").astype(int))


LOGS = {
    "retail": Protocol(retail, {"days": 14}, (0, 90, 180)),
    "retail-repeats": Protocol(retail, {"days": 14}, (0, 90, 180), repeats=True),
    "movietweetings": Protocol(tweets, {"days": 7}, (0, 40)),
    "petaling-jaya": Protocol(checkins, {"days": 60}),
    "films": Protocol(films, {"method": "last_per_user"}),
    "journey": Protocol(groceries, {"days": 14}),
    "journey-repeats": Protocol(groceries, {"days": 14}, repeats=True),
}


def measure_once(
    log: Protocol, cut_off: int, on: str, rivals: RecTools
) -> tuple[pd.DataFrame, pd.Series]:
    """For each label, every user's part of the mean nDCG; and the coverage of their lists."""
    models = [name for name in ("auto", *SOURCES) if log.repeats or name != "repeat"]
    # The metrics have a baseline of their own that is called trending.
    plain = {name.upper(): log.recipe(name) for name in models}
    budgeted = {
        label: log.recipe(model, {"type": "prices", "max_ndcg_loss": loss})
        for label, (model, loss) in BUDGETS.items()
    }
    asked = [*plain.values(), *budgeted.values()]
    folds = prepare_in_memory(
        log.events(cut_off), asked, split=log.split, only={on, VALIDATION_FOLD}
    ).folds
    fold = folds[on]
    method = fold.training.fit(plain["AUTO"].model).diagnostics.method
    generate_candidates(asked, fold)
    generate_candidates(budgeted.values(), folds[VALIDATION_FOLD])
    resolved = {label: resolve(each, folds[VALIDATION_FOLD]) for label, each in budgeted.items()}
    recipes = plain | {label: each.recipe for label, each in resolved.items()}
    found = measure(
        recipes,
        fold,
        where=lambda x: is_test_user(x) & (x.ragged("history").lengths > 0),
        keep_lists=True,
    )

    ids = fold.log.users.toPandas().set_index("user")["id"]
    lists = found.lists.drop("history").toPandas()
    truth, k = Ragged.from_rows(lists["truth"]), asked[0].k
    offered = {x.lower(): Ragged.from_rows(lists[found.columns[x]]) for x in recipes}
    offered |= rivals.lists(fold, folds[VALIDATION_FOLD], lists["user"].tolist())
    scores = {label: ndcg(each, truth, k) for label, each in offered.items()}
    parts = pd.DataFrame(scores, ids[lists["user"]]) / len(lists)
    coverage = {x: len(np.unique(each.values)) / fold.catalogue.size for x, each in offered.items()}
    chosen = "; ".join(
        f"{label} buys {each.budget.strength} and costs {cost(parts, label)[0]:.1%}"
        for label, each in resolved.items()
    )
    print(f"  {cut_off} days back: {len(lists)} users, {method}; {chosen}", flush=True)
    return parts, pd.Series(coverage)


def ratio(parts: pd.DataFrame, label: str, to: str) -> np.ndarray:
    """One label's nDCG over another's, and the ends of its paired 95% interval."""
    change = PairedSums.of(parts[to].to_numpy(), parts[label].to_numpy()).relative_change()
    return 1 + np.array(change[:3])


def cost(parts: pd.DataFrame, budget: str) -> np.ndarray:
    """The share of its model's nDCG that a budget took, and the ends of its interval."""
    return 1 - ratio(parts, budget, BUDGETS[budget][0])[[0, 2, 1]]


def report(name: str, on: str) -> pd.Series:
    """Prints one log's figures, and returns those that are averaged over the logs."""
    print(name, flush=True)
    log = LOGS[name]
    rivals = RecTools(log.split.get("days"), log.repeats)
    measured = [measure_once(log, cut_off, on, rivals) for cut_off in log.cut_offs]
    each_parts, coverages = zip(*measured, strict=True)
    # A user who is tested at several cut-offs is still one observation.
    parts = pd.concat(each_parts).groupby(level=0).sum() / len(log.cut_offs)
    coverage = sum(coverages)
    best = parts.filter(SOURCES).sum().idxmax()

    def shown(label: str, to: str) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(*ratio(parts, label, to))

    print(f"  als has nDCG {parts['als'].sum():.4f}. As multiples of its nDCG and coverage:")
    for label in parts.columns.drop("als"):
        print(f"    {label:<22}{shown(label, 'als')}  {coverage[label] / coverage['als']:5.1f}")
    print(f"  auto over its best source, {best}: {shown('auto', best)}")
    others = parts.filter(like="RecTools").columns
    for label in others:
        print(f"  auto over {label}: {shown('auto', label)}")
    for label in BUDGETS:
        print("  {} costs {:.1%} ({:.1%} to {:.1%})".format(label, *cost(parts, label)), flush=True)
    leads = {f"auto over {label}": ratio(parts, "auto", label)[0] for label in others}
    return pd.Series(leads | {f"{label} costs": cost(parts, label)[0] for label in BUDGETS})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", metavar="LOG", help=", ".join(LOGS))
    parser.add_argument("--validation", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.logs) - set(LOGS):
        parser.error(f"no such log: {', '.join(unknown)}")
    on = VALIDATION_FOLD if given.validation else TEST_FOLD
    means = pd.DataFrame([report(name, on) for name in given.logs or LOGS]).mean()
    print(f"On average over the logs\n{means.to_string(float_format='{:.3f}'.format)}")


if __name__ == "__main__":
    main()
