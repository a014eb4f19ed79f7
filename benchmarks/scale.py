"""Whole nightly runs on large synthetic logs: their time, their memory and each stage's share.

Each is one `evenhand run` from an empty home, so it ingests the whole log, and its chain reads
PageRank. `shelves` is `als` with three shelves and reasons. Name cases and nights to run only
those.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.checkouts import CHAIN, checkouts, ndcg_of
from benchmarks.harness import Measured
from evenhand.dataset.synthetic import FIRST_DAY, interactions

# Users, items and events.
CASES = {
    "tenth": (48_000, 17_800, 10_000_000),
    "netflix": (480_000, 17_800, 100_000_000),
    "wide": (1_000_000, 200_000, 20_000_000),
}
SHELVES = {
    "again": {"model": {"type": "repeat"}, "rules": {"repeats": True}, "rerank": []},
    "similar": {"for": "item"},
    "together": {"for": "item", "model": {"type": "together"}},
}
# Each night's own settings, and the cases that it is usually run on.
NIGHTS = {
    "als": ({}, tuple(CASES)),
    "auto": ({"model": {"type": "auto"}}, tuple(CASES)),
    "shelves": ({"shelves": SHELVES, "reasons": True}, ("tenth", "netflix")),
}
FILE_EVENTS, TASTES, DAYS = 5_000_000, 40, 365


def write_log(folder: Path, users: int, items: int, events: int) -> None:
    """Each file holds a year of some users' events, in order of time."""
    folder.mkdir()
    files = events // FILE_EVENTS
    for number in range(files):
        user, item = interactions(users // files, items, FILE_EVENTS, TASTES, seed=number)
        seconds = np.random.default_rng(number).integers(DAYS * 86_400, size=FILE_EVENTS)
        time = int(FIRST_DAY.timestamp()) + seconds
        table = pa.table({"user": user * files + number, "item": item, "time": time})
        pq.write_table(table.sort_by("time"), folder / f"part-{number}.parquet")


def column(run: Measured) -> dict[str, str]:
    counts, seconds = run.result["counts"], run.result["seconds"]
    return {
        **{name: f"{counts[name]:,}" for name in ("events", "users", "items", "training_edges")},
        "whole run, s": f"{run.seconds:,.0f}",
        "nDCG": f"{ndcg_of(run):.4f}",
        "peak GB, all processes": f"{run.peak_gb:.1f}",
        "peak GB, Python driver": f"{run.driver_gb:.2f}",
        **{stage: f"{s:,.0f} s, {s / run.seconds:.0%}" for stage, s in seconds.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--nights", nargs="+", choices=list(NIGHTS))
    parser.add_argument("--against", metavar="COMMIT", help="run each night with that commit first")
    given, runs = parser.parse_args(), {}
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    contenders = checkouts(given.against)
    for case in given.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write_log(log := Path(scratch, "log"), *CASES[case])
            for name in given.nights or [x for x, (_, cases) in NIGHTS.items() if case in cases]:
                config = {"name": "night", "source": {"path": str(log)}, "rerank": CHAIN}
                for checkout in contenders:
                    runs[case, name] = run = checkout.night(config | NIGHTS[name][0])
                    print(f"{case}, {name}, {checkout.name}: {column(run)}", file=sys.stderr)
    print(pd.DataFrame({name: column(run) for name, run in runs.items()}).to_string())
    for (case, name), run in runs.items():
        if name != "als" and (case, "als") in runs:
            print(f"{case}, {name} / als: {run.seconds / runs[case, 'als'].seconds:.2f}")
        if case == "netflix" and ("tenth", name) in runs:
            print(f"{name}, netflix / tenth: {run.seconds / runs['tenth', name].seconds:.1f}")


if __name__ == "__main__":
    main()
