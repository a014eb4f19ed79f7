"""Gives the metrics of Sánchez, Bellogín and Boratto for locals and for travellers, as Markdown."""

from statistics import fmean

import numpy as np
import pandas as pd

from benchmarks.harness import real_data
from benchmarks.place_tables import MODELS, alone, blended, markdown
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import TEST_FOLD
from evenhand.metrics.evaluator import Evaluator
from evenhand.metrics.list_stats import SKYLINE, Metrics
from evenhand.metrics.per_user import in_same_row
from evenhand.metrics.user_groups import Travel
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe
from evenhand.spark.blocks import Block, in_one_task
from evenhand.spark.tables import list_column

K = 5
# These grow with the number of lists, so the larger group's are means over samples of it.
SPREAD, SAMPLES = ("gini_diversity", "popi", "expp", "expr"), 20


def metrics_of(users: Block, labels: list[str], catalogue: Catalogue) -> dict[str, Metrics]:
    evaluator = Evaluator(labels, catalogue, K, with_user_groups=False)
    return evaluator.result(evaluator.totals(users)).metrics


def main() -> None:
    folder = real_data() / "foursquare-cities"
    checkins = pd.read_parquet(folder / "checkins.parquet")
    venues = pd.read_parquet(folder / "venues.parquet").rename(columns={"area": "region"})
    rows = {name: (MODELS[name], ()) for name in ("Rnd", "Pop", "UB", "IB", "HKV")}
    rows |= alone("PopGeoNN") | blended("PopGeoNN", 0.2)
    recipes = {
        name: Recipe(model=model, rerank=(), k=K, depth=20, rules={"fallback": "none"})
        for name, (model, _) in rows.items()
    }
    protocol = {"require_location": True, "k_core": 5}
    prepared = prepare_in_memory(
        checkins, [*recipes.values()], venues, prepare=protocol, only=[TEST_FOLD]
    )
    fold = prepared.folds[TEST_FOLD]
    catalogue, measured = fold.catalogue, measure(recipes, fold, keep_lists=True)
    print(f"{prepared.counts}, {catalogue.items['region'].nunique()} regions\n")

    labels, lists = [*recipes, SKYLINE], in_one_task(measured.lists, lambda block: block).columns
    by_label = {list_column(label): lists[measured.columns[label]] for label in recipes}
    users = Block.of({"history": lists["history"], "truth": lists["truth"], **by_label})
    kinds = Travel(catalogue).strata(users)
    local, away = users.where(kinds == Travel.LOCAL), users.where(kinds == Travel.TRAVELLER)
    of_locals, random = metrics_of(local, labels, catalogue), np.random.default_rng(0)
    samples = [
        metrics_of(local.where(random.permutation(len(local)) < len(away)), labels, catalogue)
        for _ in range(SAMPLES)
    ]
    for label in labels:
        of_locals[label] |= {name: fmean(each[label][name] for each in samples) for name in SPREAD}

    regions = pd.factorize(catalogue.with_untrained.items["region"])[0]
    tables = {"locals": of_locals, "travellers": metrics_of(away, labels, catalogue)}
    for (name, metrics), group in zip(tables.items(), (local, away), strict=True):
        history, truth = group.ragged("history"), group.ragged("truth")
        visited, went = (side.with_values(regions[side.values]) for side in (history, truth))
        print(
            f"{len(group):,} {name}, with {history.lengths.mean():.1f} training places and "
            f"{truth.lengths.mean():.1f} held-out ones each. Of the latter, "
            f"{1 - in_same_row(went, visited).mean():.0%} lie in a region that is new to them.\n"
        )
        print(markdown(metrics | {"Skyline": metrics[SKYLINE]}, [*recipes, "Skyline"]), end="\n\n")
        figures = measured.evaluation.user_groups["travel"][name].figures
        for label in recipes:
            shown = ("ndcg", "ndcg_low", "ndcg_high", "distu_low", "distu_high", "served_worse")
            print(f"{label}:", ", ".join(f"{key} {figures(label)[key]:.4f}" for key in shown))
        print()
        # No list can hit a place in a new region, so this is the part that a model can serve.
        stayed = np.bincount(went.owners(), ~in_same_row(went, visited), went.size) == 0
        known = metrics_of(group.where(stayed), labels, catalogue)
        print(f"nDCG of the {stayed.sum():,} who went to no new region:")
        print(", ".join(f"{label} {known[label]['ndcg']:.4f}" for label in recipes), end="\n\n")


if __name__ == "__main__":
    main()
