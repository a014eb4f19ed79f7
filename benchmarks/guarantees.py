"""The tables of guarantees.md: what guarantees cost, in accuracy and in time. Name parts to run.

FairDiverse takes part if `FAIRDIVERSE_PYTHON` names a Python that has `fairdiverse`.
"""

import argparse
import json
import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import svds

from benchmarks import accuracy, scale
from benchmarks.checkouts import CHAIN, this_checkout
from benchmarks.harness import measure, real_data
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import TEST_FOLD, Fold
from evenhand.metrics.evaluation import PairedSums
from evenhand.metrics.per_user import ndcg
from evenhand.recommend.candidates import Retriever, generate_candidates, retrieval_for
from evenhand.recommend.guarantees.proposals import Proposer
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.lists import ListMaker, make_lists
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.prices import Prices
from evenhand.spark.blocks import Block
from evenhand.spark.parquet import MemoryTableStore
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import list_column

K = 10
FLOORS = (0.5, 0.8)
COVERAGE_LOGS = ("retail", "movietweetings", "petaling-jaya", "films")
# FairRec's time grows with the users and the square of the items, so the dense scores are few.
DENSE_USERS, DENSE_ITEMS, DENSE_FACTORS = 600, 1_000, 32
FAIRDIVERSE_SCRIPT = Path(__file__).with_name("fairdiverse_rerankers.py")
# FairRec's share of an equal exposure, and P-MMF at its default rate of learning and at a higher.
RIVALS = (
    ("FairRec", {"para": 0.5}),
    ("FairRec", {"para": 1.0}),
    ("PMMF", {"lambda": 30.0, "gamma": 0.2, "learning_rate": 0.5}),
    ("PMMF", {"lambda": 30.0, "gamma": 0.2, "learning_rate": 0.005}),
)
SUPPLIERS = 10_000


def floor_of_sales(column: str, floor: float) -> dict:
    return {"exposure": [{"each": column, "at_least": floor, "of": "sales"}]}


def guaranteed_lists(recipe: Recipe, fold: Fold) -> tuple[pd.DataFrame, GuaranteeSummary]:
    """Every user's `items`, `base` and `truth`, from the recipe's own candidates, as in a run."""
    fold = replace(fold, tables=MemoryTableStore())
    generate_candidates([recipe], fold, keep_models_for=[recipe])
    made = make_lists(recipe, fold)
    lists = made.lists.join(fold.training.histories.select("user", "truth"), "user")
    return lists.select("items", "base", "truth").toPandas(), made.enforced.summary


def ndcg_change(lists: pd.DataFrame, before: str, after: str) -> np.ndarray:
    """The relative change between two columns of lists, and the ends of its 95% interval."""
    tested = lists[lists["truth"].map(len) > 0]
    truth = Ragged.from_rows(tested["truth"])
    scores = (ndcg(Ragged.from_rows(tested[column]), truth, K) for column in (before, after))
    return np.array(PairedSums.of(*scores).relative_change()[:3])


def describe(lists: pd.DataFrame, summary: GuaranteeSummary) -> str:
    change = "{:+.1%} ({:+.1%} to {:+.1%})".format(*ndcg_change(lists, "base", "items"))
    gap = "none" if summary.gap is None else f"{summary.gap:.3%}"
    return (
        f"nDCG {change}, score {-summary.score_loss:+.2%}, worst tenth "
        f"{-summary.worst_tenth_loss:+.1%}, gap {gap}, {summary.places_replaced:,} of "
        f"{summary.places:,} entries replaced, at most {summary.max_replaced} a list"
    )


def groceries() -> tuple[pd.DataFrame, pd.DataFrame]:
    """All purchases of Complete Journey, and each product's maker."""
    folder = real_data() / "complete-journey"
    lines = pd.read_parquet(folder / "transactions.parquet").query("quantity > 0")
    products = pd.read_parquet(folder / "products.parquet")
    events = accuracy.events_of(lines, "household_id", "product_id", "transaction_timestamp")
    events["time"] = events["time"].astype("datetime64[s]").astype(int)
    return events, pd.DataFrame(
        {"item": products["product_id"], "maker": products["manufacturer_id"]}
    )


def makers(model: str) -> None:
    """Every maker at a part of its share of sales, with the last 14 days held out."""
    events, items = groceries()
    recipes = [
        Recipe(model={"type": model}, rerank=[], guarantees=floor_of_sales("maker", floor))
        for floor in FLOORS
    ]
    prepared = prepare_in_memory(events, recipes, items, {"days": 14}, only={TEST_FOLD})
    for floor, recipe in zip(FLOORS, recipes, strict=True):
        lists, summary = guaranteed_lists(recipe, prepared.folds[TEST_FOLD])
        (outcome,) = summary.outcomes
        print(
            f"  At {floor}: {outcome.bound:,} makers have a floor, {outcome.missed_before:,} were "
            f"short and {outcome.missed:,} are; {describe(lists, summary)}",
            flush=True,
        )


def coverage() -> None:
    """Twice the coverage of `als`, against `prices` read off its curve at the same coverage."""
    for name in COVERAGE_LOGS:
        log = accuracy.LOGS[name]
        plain = log.recipe("als")
        ladder = {
            str(rung): log.recipe("als", {"type": "prices", "eta": eta})
            for rung, eta in enumerate(Prices.ladder)
        }
        prepared = prepare_in_memory(log.events(0), [plain], split=log.split, only={TEST_FOLD})
        fold, recipes = prepared.folds[TEST_FOLD], {"base": plain} | ladder
        generate_candidates(recipes.values(), fold, keep_models_for=[plain])
        priced = ListMaker.of(plain, fold).labelled(recipes)[0].drop("history").toPandas()

        def covered(lists: pd.Series, size: int = fold.catalogue.size) -> float:
            return len(np.unique(np.concatenate(lists.tolist()))) / size

        columns = list(map(list_column, recipes))
        coverages = [covered(priced[column]) for column in columns]
        changes = [ndcg_change(priced, columns[0], column)[0] for column in columns]
        wanted = 2 * coverages[0]
        lists, summary = guaranteed_lists(plain.but(guarantees={"coverage": wanted}), fold)
        of_prices = np.interp(wanted, coverages, changes, right=np.nan)
        print(
            f"  {name}: {coverages[0]:.2%} became {covered(lists['items']):.2%}, for {wanted:.2%}; "
            f"{describe(lists, summary)}; nDCG with prices {of_prices:+.1%}",
            flush=True,
        )


class DenseScorer:
    def __init__(self, scores: np.ndarray) -> None:
        self.scores = scores

    def score(self, users: Block, exclude: object) -> np.ndarray:
        return self.scores[users["user"]]


def dense_scores() -> tuple[np.ndarray, np.ndarray]:
    """PureSVD's scores from 0 to 1, of the busiest households for the best sellers, and makers."""
    events, items = groceries()
    pairs = events[["user", "item"]].drop_duplicates().merge(items)
    for column, count in (("item", DENSE_ITEMS), ("user", DENSE_USERS)):
        pairs = pairs[pairs[column].isin(pairs[column].value_counts().index[:count])]
    (rows, _), (columns, products) = pd.factorize(pairs["user"]), pd.factorize(pairs["item"])
    bought = sparse.csr_array((np.ones(len(pairs)), (rows, columns)))
    left, values, right = svds(bought, DENSE_FACTORS, random_state=0)
    scores = left * values @ right
    scores = (scores - scores.min()) / np.ptp(scores)
    return scores.astype(np.float32), pd.factorize(items.set_index("item")["maker"][products])[0]


def lists_from_scores(scores: np.ndarray, suppliers: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """All of Evenhand's work from the scores on, without Spark, for these floors by supplier."""
    users, items = scores.shape
    table = pd.DataFrame(
        {"id": np.arange(items).astype(str), "attribute:supplier": suppliers.astype(str)}
    )
    table = table.assign(users=1, events=1, tail=False, new=False, allowed=True)
    catalogue, scorer = Catalogue(table, users, items), DenseScorer(scores)
    floors = {"each": "supplier", "shares": {str(n): share for n, share in enumerate(shares)}}
    recipe = Recipe(rerank=[], k=K, rules={"repeats": True}, guarantees={"exposure": [floors]})
    nothing = dict.fromkeys(["history", "also_seen"], Ragged.from_rows([[]] * users))
    block = Block.of({"user": np.arange(users, dtype=np.int32), **nothing})
    proposer = Proposer.of([recipe], scorer, catalogue, block, users)
    retriever = Retriever(scorer, catalogue, retrieval_for([recipe], catalogue), {}, proposer)
    maker = ListMaker(Block.of(block.columns | retriever(block)), catalogue, users)
    lists, _ = maker.enforcer(recipe, maker.final_kernel(recipe)).lists_with_summary()
    return lists.ragged("items").padded(-1, K)


def fairdiverse() -> None:
    """Each rival runs first, and Evenhand is then asked for the worst exposure that it reached.

    To FairRec each item is a supplier. A supplier's exposure is its share of the places over its
    share of the items, which is the figure whose minimum P-MMF raises.
    """
    if not (python := os.environ.get("FAIRDIVERSE_PYTHON")):
        print("  It is left out, since FAIRDIVERSE_PYTHON is not set.")
        return
    scores, makers = dense_scores()
    print(f"  {scores.shape[0]:,} users, {scores.shape[1]:,} items, {makers.max() + 1} makers")
    # The first call compiles.
    lists_from_scores(scores, makers, np.bincount(makers) / len(makers) / 2)

    def figures(lists: np.ndarray, suppliers: np.ndarray) -> tuple[float, float]:
        """The loss of score against each user's own top, and the worst supplier's exposure."""
        total = np.take_along_axis(scores, lists, axis=1).sum(dtype=float)
        places = np.bincount(suppliers[lists.ravel()], minlength=suppliers.max() + 1)
        exposure = places / lists.size / (np.bincount(suppliers) / len(suppliers))
        return 1 - total / np.sort(scores)[:, -K:].sum(dtype=float), exposure.min()

    for name, settings in RIVALS:
        suppliers = np.arange(len(makers)) if name == "FairRec" else makers
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "input.npz"), scores=scores, suppliers=suppliers)
            arguments = folder, name, str(K), json.dumps(settings)
            theirs = measure(str(FAIRDIVERSE_SCRIPT), *arguments, python=python).result
        their_loss, their_worst = figures(np.array(theirs["lists"]), suppliers)
        # Even if the rival leaves a supplier out, ours must give each a place.
        shares = np.maximum(their_worst * np.bincount(suppliers) / len(suppliers), 1e-6)
        started = time.perf_counter()
        lists = lists_from_scores(scores, suppliers, shares)
        seconds = time.perf_counter() - started
        loss, worst = figures(lists, suppliers)
        print(
            f"  {name} {settings}: worst {their_worst:.3f}, score {-their_loss:+.2%}, "
            f"{theirs['seconds']:.1f} s. Evenhand: worst {worst:.3f}, score {-loss:+.2%}, "
            f"{seconds:.2f} s, {theirs['seconds'] / seconds:.0f} times as fast",
            flush=True,
        )


def night() -> None:
    """The wide night of `scale`, without and with a floor for each of many suppliers."""
    users, items, events = scale.CASES["wide"]
    # A few suppliers have many items, and most have a handful.
    sizes = 1 / (np.arange(SUPPLIERS) + 100)
    suppliers = np.random.default_rng(0).choice(SUPPLIERS, items, p=sizes / sizes.sum())
    with tempfile.TemporaryDirectory() as scratch:
        log, items_file = Path(scratch, "log"), Path(scratch, "items.csv")
        pd.DataFrame({"item": range(items), "supplier": suppliers}).to_csv(items_file, index=False)
        config = {"name": "night", "source": {"path": str(log)}, "rerank": CHAIN}
        config["items"] = {"path": str(items_file), "columns": {"item": "item"}}
        guaranteed = config | {"guarantees": floor_of_sales("supplier", FLOORS[0])}
        # A small night compiles the guarantees' kernels.
        scale.write_log(small := Path(scratch, "small"), 20_000, items, scale.FILE_EVENTS)
        this_checkout().night(
            guaranteed | {"source": {"path": str(small)}, "split": {"method": "none"}}
        )
        scale.write_log(log, users, items, events)
        runs = {"without": this_checkout().night(config), "with": this_checkout().night(guaranteed)}
    print(pd.DataFrame({name: scale.column(run) for name, run in runs.items()}).to_string())
    print(f"  {runs['with'].result['details']['guarantees']}")
    print(f"  {runs['with'].seconds / runs['without'].seconds:.2f} times as long")


PARTS = {
    "makers-als": partial(makers, "als"),
    "makers-auto": partial(makers, "auto"),
    "coverage": coverage,
    "fairdiverse": fairdiverse,
    "night": night,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in given.parts or PARTS:
        print(name, flush=True)
        PARTS[name]()


if __name__ == "__main__":
    main()
