"""The table of reranking.md on how steady a budget is, beside one that reads the hits alone."""

import numpy as np

from benchmarks import accuracy
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.folds import TEST_FOLD, VALIDATION_FOLD, Fold
from evenhand.metrics.evaluation import Change, Evaluation, PairedSums
from evenhand.metrics.per_user import ndcg
from evenhand.recommend.budget import chains_to_try, choose_strength
from evenhand.recommend.candidates import candidates_of, generate_candidates
from evenhand.recommend.expected_gain import EXPECTED_GAIN, expected_gains
from evenhand.recommend.measuring import is_test_user
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Candidates
from evenhand.recommend.rerankers.chain import fit_chains
from evenhand.recommend.rerankers.prices import Prices
from evenhand.spark.blocks import in_one_task

CASES = (
    *((name, "als") for name in ("films", "retail", "movietweetings", "petaling-jaya", "journey")),
    *((name, "auto") for name in ("retail", "movietweetings")),
)
K, NIGHTS, CHAIN = 10, 200, (Prices(max_ndcg_loss=0.02),)


def by_user(recipe: Recipe, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """Each user's nDCG and expected gain, with a row for the base and one for each strength."""
    generate_candidates([recipe], fold)
    block = in_one_task(candidates_of(recipe, fold), lambda block: block)
    chains = [(), *((Prices(eta=eta),) for eta in Prices.ladder)]
    fitted = fit_chains(chains, Candidates(block, fold.catalogue, K, 0))
    users = block.where(is_test_user(block) & (block["depth"] > 0))
    pools, gains_of = list(fitted.pools(users)), expected_gains(users, K)
    accuracies = [ndcg(pool.top(K).items, users.ragged("truth"), K) for pool in pools]
    return np.array(accuracies), np.array([gains_of(pool) for pool in pools])


def measured(accuracies: np.ndarray, gains: np.ndarray, with_expected: bool) -> Evaluation:
    """What a run would measure on these users. A gain of 0 makes the budget read the hits alone."""
    # With `prices` off, the chain is the base.
    rows = dict(zip(chains_to_try(CHAIN), [0, *range(len(gains))], strict=True))
    hit_rate, means = np.mean(accuracies[0] > 0), gains.mean(axis=1) * with_expected
    sums = {label: PairedSums.of(accuracies[0], accuracies[row]) for label, row in rows.items()}
    return Evaluation(
        k=K,
        catalogue_items=0,
        head_items=0,
        counts={},
        users=gains.shape[1],
        metrics={
            label: {"hit_rate": hit_rate, EXPECTED_GAIN: means[n]} for label, n in rows.items()
        },
        changes={
            label: {"ndcg": Change(absolute=each.change(), relative=each.relative_change())}
            for label, each in sums.items()
        },
    )


def main() -> None:
    for name, model in CASES:
        log, wanted = accuracy.LOGS[name], (VALIDATION_FOLD, TEST_FOLD)
        recipe = log.recipe(model).but(rerank=CHAIN)
        folds = prepare_in_memory(log.events(0), [recipe], split=log.split, only=wanted).folds
        (accuracies, gains), test = (by_user(recipe, folds[fold]) for fold in wanted)
        on_test = choose_strength(CHAIN, measured(*test, with_expected=False)).curve
        costs = [-point.smoothed_change for point in on_test]
        nights = np.random.default_rng(0).integers(gains.shape[1], size=(NIGHTS, gains.shape[1]))
        for way, with_expected in (("hits alone", False), ("with the expected loss", True)):
            drawn = (measured(accuracies[:, x], gains[:, x], with_expected) for x in nights)
            strengths = [choose_strength(CHAIN, night).strength or 0 for night in drawn]
            low, median, high = np.quantile(strengths, [0.05, 0.5, 0.95])
            cost = np.interp([median, low, high], [0, *Prices.ladder], costs)
            print(
                f"{name}, {model}, {way}: eta {low:.4f} to {high:.4f},",
                "cost {:.1%} ({:.1%} to {:.1%})".format(*cost),
                flush=True,
            )


if __name__ == "__main__":
    main()
