"""The table of accuracy.md that sets `auto` beside published results, on the papers' own splits.

Name sets to measure only those. With --validation it leaves the test rows out altogether, and
measures on the last part of the others, which is where defaults are picked.
"""

import argparse
from dataclasses import dataclass

import pandas as pd

from benchmarks.harness import real_data
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.folds import FINAL_FOLD, TEST_FOLD
from evenhand.metrics.evaluation import PairedSums
from evenhand.metrics.per_user import Lists, hit_metrics
from evenhand.recommend.candidates import Retrieval, retrieve
from evenhand.recommend.recipe import Recipe
from evenhand.spark.ragged import Ragged

END, DAY_SECONDS = 1_500_000_000, 86_400


@dataclass(frozen=True)
class Board:
    """A published split, the best result that we found for it, and how `auto` is told the task."""

    k: int
    split: dict
    published: dict[str, float]
    source: str
    caveat: str
    repeats: bool = False


BOARDS = {
    "beauty": Board(
        10,
        {"events": 1},
        {"recall": 0.1008, "ndcg": 0.0611},
        "BSARec (Shin et al., 2024)",
        "auto reads the items' attributes and trains on the validation rows; BSARec does neither",
    ),
    "lastfm": Board(
        10,
        {"events": 1},
        {"recall": 0.0807, "ndcg": 0.0435},
        "BSARec (Shin et al., 2024)",
        "the same, and with 1,090 users the figures are noisy",
    ),
    "gowalla": Board(
        20,
        {"method": "last_per_user"},
        {"recall": 0.1920, "ndcg": 0.1597},
        "BSPM (Choi et al., 2023)",
        "BSPM was tuned for this set, and auto has its defaults",
    ),
    "tafeng": Board(
        10,
        {"days": 7},
        {"recall": 0.1526},
        "DNNTSP (Yu et al., 2020), as run by Li et al., 2023",
        "the published figure is second-hand, and for a fifth of the users",
        repeats=True,
    ),
}


def events_of(rows: pd.DataFrame, board: Board) -> pd.DataFrame:
    """Gives the rows made-up times that tell their order and no more, as the papers have it."""
    events = rows[["user", "item"]]
    if "order" not in rows:
        return events
    if days := board.split.get("days"):
        # Each user's baskets end together, so that holding out those days holds out one basket.
        back = rows.groupby("user")["order"].transform("max") - rows["order"]
        return events.assign(time=END - back * days * DAY_SECONDS)
    return events.assign(time=END + rows["order"] * DAY_SECONDS)


def measure(name: str, on_validation: bool, with_attributes: bool = True) -> dict[str, tuple]:
    """Returns recall and nDCG over all test users, each with the ends of its 95% interval."""
    board, folder = BOARDS[name], real_data() / "leaderboards"
    rows, items_file = pd.read_parquet(folder / f"{name}.parquet"), folder / f"{name}-items.parquet"
    items = pd.read_parquet(items_file) if with_attributes and items_file.exists() else None
    recipe = Recipe(model={"type": "auto"}, rerank=[], rules={"repeats": board.repeats})
    events, on = events_of(rows[rows["split"] != "test"], board), FINAL_FOLD
    if on_validation:
        on = TEST_FOLD
    fold = prepare_in_memory(events, [recipe], items, board.split, only={on}).folds[on]
    fitted = fold.training.fit(recipe.model)
    found = retrieve(fitted, fold.training, Retrieval(board.k, board.k, recipe.rules))
    lists = found.select("user", "items", "truth").join(fold.log.users, "user").toPandas()

    if not on_validation:
        test = rows[rows["split"] == "test"].astype(str).drop_duplicates(["user", "item"])
        # An item that only the test rows know gets a number that no list has.
        ids = pd.Index(pd.concat([fold.catalogue.items["id"], test["item"]]).unique())
        truth = (
            test.assign(number=ids.get_indexer(test["item"])).groupby("user")["number"].agg(list)
        )
        lists = lists.set_index("id").reindex(truth.index).assign(truth=truth)
    lists = lists[lists["truth"].map(len) > 0]
    top = Lists.top(Ragged.from_rows(lists["items"]), board.k)
    by_user = hit_metrics(top, Ragged.from_rows(lists["truth"]))
    return {x: PairedSums.of(0 * by_user[x], by_user[x]).change()[:3] for x in ("recall", "ndcg")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=", ".join(BOARDS))
    parser.add_argument("--validation", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.sets) - set(BOARDS):
        parser.error(f"no such set: {', '.join(unknown)}")
    for name in given.sets or BOARDS:
        board = BOARDS[name]
        print(f"{name}, at {board.k}. Published: {board.source}. Caveat: {board.caveat}.")
        runs = {"auto": True}
        if (real_data() / "leaderboards" / f"{name}-items.parquet").exists():
            runs["auto without attributes"] = False
        for label, with_attributes in runs.items():
            for metric, figures in measure(name, given.validation, with_attributes).items():
                published = None if given.validation else board.published.get(metric)
                beside = f", published {published:.4f}" if published else ""
                shown = "{:.4f} ({:.4f} to {:.4f})".format(*figures)
                print(f"  {label}: {metric} {shown}{beside}", flush=True)


if __name__ == "__main__":
    main()
