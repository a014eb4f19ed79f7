"""Each kernel against a worked example, or against its definition written out in plain Python."""

from collections import Counter
from itertools import combinations
from math import log, log2

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from evenhand.models.popular import Popular
from evenhand.recommend.rerankers.base import Candidates, Chains, Pool
from evenhand.recommend.rerankers.chain import fit_chains, guarantee_checks
from evenhand.recommend.rerankers.groups import bands
from evenhand.recommend.rerankers.price_solver import pick_at_prices, solve_prices
from tests.recommend.support import (
    block_of,
    catalogue_with,
    chain_of,
    pool_after,
    reranked,
    users_of,
    world,
)

seeds = st.integers(0, 999)
weights = st.sampled_from([0, 0.23, 0.61, 0.93])
PAGERANKS = [0.479730, 0.309347, 0.173423, 0.037500]


@pytest.mark.parametrize(
    ("signal", "lambda_", "expected"),
    [
        ("pagerank", 10, [0.9, 0.8359, 0.7750, 0.5161]),
        ("pagerank", 2, [0.9, 0.9962, 1.1642, 1.4307]),
        ("popcount", 2, [0.9, 0.9238, 0.9899, 0.8000]),
    ],
)
def test_eqnet_worked_example(signal, lambda_, expected):
    catalogue = catalogue_with([4, 3, 2, 1], pagerank=PAGERANKS)
    block = block_of([range(4)], [[0.9, 0.8, 0.7, 0.4]])
    pool = pool_after([{"type": "eqnet", "signal": signal, "lambda": lambda_}], block, catalogue, 4)
    assert pool.items.tolist() == [np.argsort(expected)[::-1].tolist()]
    assert pool.scores == pytest.approx(sorted(expected, reverse=True), abs=1e-4)


def test_eqnet_lifts_rare_items_among_negative_scores_but_not_above_positive_ones():
    block = block_of([range(3)], [[0.01, -0.1, -0.2]])
    steps = [{"type": "eqnet", "lambda": 1}]
    assert reranked(steps, block, catalogue_with([100, 100, 1])) == [[0, 2, 1]]


def test_eqnet_gives_an_item_without_popularity_the_least_positive_one():
    catalogue = catalogue_with([1] * 4, popcount=[8, 2, 0, -3])
    block = block_of([range(4)], [[1] * 4])
    pool = pool_after([{"type": "eqnet", "lambda": 1}], block, catalogue, 4)
    assert (pool.items.tolist(), pool.scores.tolist()) == ([[1, 2, 3, 0]], [4, 4, 4, 1])


@given(seeds, st.integers(1, 50))
def test_eqnet_in_tandem_multiplies_the_boosts_and_breaks_ties_by_id(seed, depth):
    block, catalogue = world(seed, depth=depth)
    steps = [{"type": "eqnet", "lambda": 3}, {"type": "eqnet", "signal": "pagerank", "lambda": 2}]
    share = catalogue.pop / catalogue.pop.max()
    boost = share ** (-1 / 3) * np.sqrt(share) ** (-1 / 2)
    assert reranked(steps, block, catalogue, depth) == [
        sorted(scores, key=lambda i: (-scores[i] * boost[i] ** np.sign(scores[i]), i))
        for scores, _ in users_of(block)
    ]


@pytest.mark.parametrize("kind", ["eqnet", "prices", "xquad", "calibrated"])
def test_only_fair_sees_reserves(kind):
    strong = {"eqnet": {"lambda": 1}, "prices": {"eta": 0.3}}.get(kind, {"weight": 0.95})
    steps = [{"type": kind} | strong]
    lists = reranked(steps, *world(0, depth=12))
    assert lists == reranked(steps, *world(0, depth=12, reserves=30))
    assert lists != reranked(steps, *world(0, depth=42))


def assert_greedy(items, scores, value, k):
    """Each item of the list is worth as much as any that was left, up to rounding."""
    assert len(items) == len(set(items)) == min(k, len(scores))
    low, high = min(scores.values(), default=0), max(scores.values(), default=0)
    relevance = {item: (score - low) / (high - low or 1) for item, score in scores.items()}
    for rank, item in enumerate(items):
        chosen = items[:rank]
        values = {i: value(relevance[i], i, chosen) for i in scores if i not in chosen}
        assert values[item] == pytest.approx(max(values.values()))


@given(seeds, weights)
def test_xquad_is_greedy_on_its_objective(seed, weight):
    block, catalogue = world(seed, users=10)
    lists, tail = reranked([{"type": "xquad", "weight": weight}], block, catalogue), catalogue.tail
    for items, (scores, history) in zip(lists, users_of(block), strict=True):

        def value(relevance, item, chosen, history=history):
            user_mix, listed = (
                sum(tail[i] == tail[item] for i in row) / max(len(row), 1)
                for row in (history, chosen)
            )
            return (1 - weight) * relevance + weight * user_mix * (1 - listed)

        assert_greedy(items, scores, value, 10)


@pytest.mark.parametrize("weight", [0, 0.23, 0.61, 0.93])
def test_calibrated_is_greedy_on_its_objective(weight):
    block, catalogue = world(1, users=15)
    lists = reranked([{"type": "calibrated", "weight": weight}], block, catalogue, 5)
    band = bands(catalogue)
    for items, (scores, history) in zip(lists, users_of(block), strict=True):

        def value(relevance, item, chosen, history=history):
            mixes = [np.bincount(band[row], minlength=3) for row in (history, [*chosen, item])]
            mismatch = jensenshannon(*mixes, base=2) ** 2 if history else 0
            return (1 - weight) * relevance / 5 - weight * mismatch

        assert_greedy(items, scores, value, 5)


@pytest.mark.parametrize(
    ("settings", "second", "expected"),
    [
        ({"lambda": 0}, [-np.inf, 0.1, 0.9], [2, 1, 0]),
        ({"lambda": 0.5}, [-np.inf, 0.1, 0.9], [0, 1, 2]),
        ({"lambda": 0}, [-0.5, -np.inf, 0, 7], [3, 1, 2]),
        ({"lambda": 0, "top": 3}, [1, 2, 3, 4], [2, 1, 0]),
        ({"lambda": 0, "top": 1}, [1, 2, 3, 4], [2, 1, 0]),
    ],
)
def test_by_model_blends_ranks_within_the_top_and_keeps_ties_in_order(settings, second, expected):
    rows = [range(len(second)), [], [1]]
    block = block_of(rows, **{f"scores_{Popular().key}": [second, [], [-1]]})
    step = {"type": "by_model", "model": {"type": "popular"}} | settings
    assert reranked([step], block, catalogue_with([1] * 4), 3) == [expected, [], [1]]


def test_by_model_finds_its_scores_after_another_step_has_reordered():
    block = block_of([range(4)], **{f"scores_{Popular().key}": [[9, 3, 1, 2]]})
    second = {"type": "by_model", "model": {"type": "popular"}, "lambda": 0, "top": 3}
    steps = [{"type": "eqnet", "lambda": 1}, second]
    assert reranked(steps, block, catalogue_with([64, 16, 4, 1]), 3) == [[1, 3, 2]]


def worth(items, scores, prices):
    return sum(scores[item] / log2(rank + 2) - prices[item] for rank, item in enumerate(items))


def best_subset(scores, prices, k):
    subsets = combinations(scores, min(k, len(scores)))
    return max(subsets, key=lambda items: worth(items, scores, prices))


@given(seeds, st.integers(1, 4), st.sampled_from([0, 0.05, 1]))
def test_under_prices_each_user_picks_the_best_of_all_subsets(seed, k, dearest):
    block, catalogue = world(seed, users=10, depth=10, reserves=2)
    prices = np.random.default_rng(seed).uniform(0, dearest, catalogue.size).astype(np.float32)
    lists = pick_at_prices(prices, k)(Pool.of(block)).top(k).items.tolist()
    for items, (scores, _) in zip(lists, users_of(block), strict=True):
        assert items == [item for item in scores if item in items]
        assert len(items) == min(k, len(scores))
        best = best_subset(scores, prices.tolist(), k)
        assert worth(items, scores, prices) == pytest.approx(worth(best, scores, prices), abs=1e-6)


def test_prices_settle_as_defined_and_a_sweep_equals_its_single_runs():
    random, users, size, k = np.random.default_rng(0), 12, 9, 2
    liking = random.random((users, size)) + 1 / np.arange(1, size + 1)
    rows = np.argsort(-liking)[:, :6]
    block = block_of(rows, np.take_along_axis(liking, rows, axis=1).tolist())
    offers = [scores for scores, _ in users_of(block)]
    scale = np.mean([list(scores.values())[:k] for scores in offers])
    etas = [0.05, 0.2]
    nothing_before = Chains([()] * len(etas), {})
    settled = solve_prices(etas, nothing_before, Candidates(block, catalogue_with([1] * size), k))
    for eta, found in zip(etas, settled, strict=True):
        prices, exposure = [0.0] * size, [0.0] * size
        for turn in range(30):
            picks = Counter(item for scores in offers for item in best_subset(scores, prices, k))
            for item in range(size):
                exposure[item] += (
                    (picks[item] * size / (users * k) - exposure[item]) * 2 / (turn + 2)
                )
            prices = [eta * scale * log(1 + 10 * each) for each in exposure]
        assert found == pytest.approx(prices, rel=1e-4)


@pytest.mark.parametrize("wild", [[1, 0.9, -1e9], [1e6, 1e5, 1e4]])
def test_one_users_scores_do_not_set_the_prices_of_the_others(wild):
    scores = -np.sort(-np.random.default_rng(0).random((40, 12)))
    rows, steps = [range(12)] * 40 + [range(3)], [{"type": "prices", "eta": 0.05}]
    tame, found = (
        reranked(steps, block_of(rows, [*scores.tolist(), own]), catalogue_with([1] * 12), 3)
        for own in ([1, 0.9, 0.8], wild)
    )
    assert found == tame
    assert len({tuple(row) for row in found}) > 1


def test_prices_spread_exposure_even_if_every_score_is_negative():
    block = block_of(
        [range(20)] * 30,
        list(-1 - np.random.default_rng(0).random((30, 20)) / 99 - np.arange(20) / 20),
    )
    lists = reranked([{"type": "prices", "eta": 0.2}], block, catalogue_with([1] * 20), 3)
    assert len({item for row in lists for item in row} - {0, 1, 2}) > 0


def test_fair_gets_all_candidates_after_prices_but_only_k_after_another_selection():
    catalogue = catalogue_with([1] * 30, tail=[0] * 25 + [1] * 5)
    block, fair = block_of([range(30)], depth=[26]), {"type": "fair", "p": 0.5}
    (falls_short,) = guarantee_checks(chain_of([fair]), catalogue, 10)
    prices = {"type": "prices", "eta": 0.02}
    (picked,) = reranked([prices], block, catalogue)
    after_prices = pool_after([prices, fair], block, catalogue, 10).items
    after_xquad = pool_after([{"type": "xquad"}, fair], block, catalogue, 10).items
    assert [item for item in after_prices.values if item < 25] == picked[:7]
    assert not falls_short(after_prices).any()
    assert falls_short(after_xquad).all()


def test_chains_that_share_steps_give_what_each_gives_alone():
    block, catalogue = world(3, reserves=10)
    weak, strong, fair = (
        {"type": "eqnet"},
        {"type": "eqnet", "lambda": 1},
        {"type": "fair", "p": 0.9},
    )
    chains = [[weak, fair], [weak], [], [strong, fair], [fair, strong], [weak, strong], [weak]]
    pools = fit_chains(map(chain_of, chains), Candidates(block, catalogue, 10)).pools(block)
    assert [pool.top(10).items.tolist() for pool in pools] == [
        reranked(steps, block, catalogue) for steps in chains
    ]
