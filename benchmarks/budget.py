"""The table of reranking.md on how steady a budget is, beside one that reads the hits alone."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import accuracy
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.folds import TEST_FOLD, VALIDATION_FOLD, Fold
from evenhand.metrics.evaluation import Interval, PairedSums
from evenhand.metrics.per_user import ndcg
from evenhand.recommend.budget import cautious_losses, combined_losses, rising_losses
from evenhand.recommend.candidates import candidates_of, generate_candidates
from evenhand.recommend.expected_gain import expected_gains
from evenhand.recommend.measuring import is_test_user
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Candidates, Reranker
from evenhand.recommend.rerankers.chain import fit_chains
from evenhand.recommend.rerankers.prices import Prices
from evenhand.recommend.rerankers.xquad import XQuad
from evenhand.spark.blocks import in_one_task

LOGS = ("films", "retail", "movietweetings", "petaling-jaya")
K, BUDGET, NIGHTS = 10, 0.02, 200


def by_user(recipe: Recipe, fold: Fold, step: Reranker) -> tuple[np.ndarray, np.ndarray]:
    """Each user's nDCG and expected gain, with a row for the base and one for each strength."""
    generate_candidates([recipe], fold)
    block = in_one_task(candidates_of(recipe, fold), lambda block: block)
    chains = [(), *((step.with_strength(strength),) for strength in step.ladder)]
    fitted = fit_chains(chains, Candidates(block, fold.catalogue, K, 0))
    users = block.where(is_test_user(block) & (block["depth"] > 0))
    pools, gains_of = list(fitted.pools(users)), expected_gains(users, K)
    accuracies = [ndcg(pool.top(K).items, users.ragged("truth"), K) for pool in pools]
    return np.array(accuracies), np.array([gains_of(pool) for pool in pools])


def changes_of(accuracies: np.ndarray) -> list[Interval]:
    return [PairedSums.of(accuracies[0], after).relative_change() for after in accuracies[1:]]


def nights(accuracies: np.ndarray, gains: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Draws the users anew for each night, and estimates the losses in each way."""
    random, users = np.random.default_rng(0), accuracies.shape[1]
    for _ in range(NIGHTS):
        drawn = random.integers(users, size=users)
        changes, summed = changes_of(accuracies[:, drawn]), gains[:, drawn].sum(axis=1)
        yield {
            "with the expected loss": combined_losses(changes, 1 - summed[1:] / summed[0]),
            "hits alone": rising_losses(changes),
            "hits, with a margin": cautious_losses(changes),
        }


def main() -> None:
    for name in LOGS:
        log, wanted = accuracy.LOGS[name], (VALIDATION_FOLD, TEST_FOLD)
        recipe = log.recipe("als", {"type": "prices", "max_ndcg_loss": BUDGET})
        folds = prepare_in_memory(log.events(0), [recipe], split=log.split, only=wanted).folds
        for step in (Prices(), XQuad()):
            validation, test = (by_user(recipe, folds[fold], step) for fold in wanted)
            strengths = pd.DataFrame(
                {way: np.interp(BUDGET, losses, step.ladder) for way, losses in night.items()}
                for night in nights(*validation)
            )
            on_test = rising_losses(changes_of(test[0]))
            for way, chosen in strengths.items():
                low, median, high = np.interp(
                    chosen.quantile([0.05, 0.5, 0.95]), step.ladder, on_test
                )
                print(
                    f"{name}, {step.type}, {way}: {median:.1%} ({low:.1%} to {high:.1%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
