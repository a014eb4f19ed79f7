"""The table of accuracy.md on how much lists change: overnight, and on another processor."""

import json
import sys

import numpy as np
import pandas as pd
import threadpoolctl

from benchmarks.accuracy import LOGS
from benchmarks.harness import measure
from evenhand.api.fitting import prepare_in_memory
from evenhand.api.results import lists_with_ids
from evenhand.dataset.folds import FINAL_FOLD, TEST_FOLD
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.lists import make_lists

LOG, MODELS, NIGHTS = LOGS["retail"], ("als", "auto"), 10
# OpenBLAS then takes its kernels for an x86 processor from 2011, which has no fused multiply-add.
OTHER_PROCESSOR = {"OPENBLAS_CORETYPE": "Sandybridge"}

Lists = dict[str, list[str]]


def lists_from(events: pd.DataFrame) -> dict[str, Lists]:
    """Each model's own lists by user, as a night would publish them."""
    recipes = {model: LOG.recipe(model) for model in MODELS}
    prepared = prepare_in_memory(
        events, [*recipes.values()], split=LOG.split, only={FINAL_FOLD, TEST_FOLD}
    )
    fold, lists = prepared.folds[FINAL_FOLD], {}
    generate_candidates(recipes.values(), fold)
    for model, recipe in recipes.items():
        rows = lists_with_ids(make_lists(recipe, fold).lists, fold).toPandas()
        lists[model] = rows.sort_values("rank").groupby("user")["item"].agg(list).to_dict()
    return lists


def changes(before: Lists, after: Lists, users: set[str]) -> dict[str, float]:
    return {
        "first pick": np.mean([before[user][0] != after[user][0] for user in users]),
        "picks": np.mean([item not in before[user] for user in users for item in after[user]]),
    }


def blas_kernel() -> str:
    return next(x["architecture"] for x in threadpoolctl.threadpool_info() if "architecture" in x)


def main() -> None:
    events = LOG.events(0).astype({"user": int}).astype({"user": str})
    if sys.argv[1:] == ["last-night"]:
        print(json.dumps(lists_from(events) | {"kernel": blas_kernel()}))
        return
    days = pd.to_datetime(events["time"], unit="s").dt.date
    # The shop is closed on Saturdays, and those nights would flatter.
    first, *later = sorted(set(days))[-NIGHTS - 1 :]
    before, overnight = lists_from(events[days <= first]), {}
    for day in later:
        after, active = lists_from(events[days <= day]), set(events["user"][days == day])
        for model in MODELS:
            idle = before[model].keys() - active
            overnight[model, day] = changes(before[model], after[model], idle)
        before = after
    table = pd.DataFrame(overnight).T.sort_index()
    print(f"Overnight, for idle customers\n{table.to_string(float_format='{:.1%}'.format)}")
    print(table.groupby(level=0).mean().to_string(float_format="{:.1%}".format), flush=True)

    other = measure("-m", "benchmarks.steadiness", "last-night", **OTHER_PROCESSOR).result
    assert other["kernel"] != blas_kernel(), "OpenBLAS did not take another kernel."
    table = pd.DataFrame({x: changes(before[x], other[x], set(before[x])) for x in MODELS}).T
    print(f"On the BLAS kernel {other['kernel']}, in place of {blas_kernel()}")
    print(table.to_string(float_format="{:.2%}".format))


if __name__ == "__main__":
    main()
