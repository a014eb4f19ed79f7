"""The table of accuracy.md on attributes and money: `auto` on Complete Journey, without repeats.

It is trained with and without the products' columns, the prices and the households' attributes.
"""

import pandas as pd

from benchmarks.accuracy import LOGS
from benchmarks.harness import real_data
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.folds import TEST_FOLD
from evenhand.recommend.measuring import measure, pooled

LOG, CUT_OFFS, MONEY = LOGS["journey"], (0, 60, 120), (0, 0.5, 1)


def measure_once(cut_off: int, with_attributes: bool):
    events, folder = LOG.events(cut_off, with_attributes), real_data() / "complete-journey"
    plain, items, users = LOG.recipe("auto"), None, None
    recipes = {"auto alone": plain}
    if with_attributes:
        items = pd.read_parquet(folder / "products.parquet")
        users = pd.read_parquet(folder / "households.parquet")
        users = users[users["household_id"].isin(events["user"])]
        recipes = {f"money {x}": plain.but(model=plain.model.with_money(x)) for x in MONEY}
    prepared = prepare_in_memory(events, [plain], items, LOG.split, users=users, only={TEST_FOLD})
    fold = prepared.folds[TEST_FOLD]
    importance = pd.Series(fold.training.fit(plain.model).diagnostics.feature_importance)
    print(f"{cut_off} days back, it relied on {importance.nlargest(6).round(2).to_dict()}")
    return measure(recipes, fold, {}, where=lambda users: users.ragged("history").lengths > 0)


def main() -> None:
    for with_attributes in (False, True):
        measurements = [measure_once(cut_off, with_attributes) for cut_off in CUT_OFFS]
        tests = pooled(measurements)
        for label in sorted(measurements[0].columns.keys() - {"popular", "trending"}):
            for metric in ("ndcg", "revenue") if with_attributes else ("ndcg",):
                figures = "{:.4f} ({:.4f} to {:.4f})".format(*tests.mean(label, metric))
                print(f"  {label}: {metric} {figures}", flush=True)


if __name__ == "__main__":
    main()
