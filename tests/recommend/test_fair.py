"""FA*IR's table against exact arithmetic, and the lists that it makes."""

from fractions import Fraction
from itertools import accumulate, product
from math import comb, prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import attribute_column
from evenhand.recommend.rerankers.base import Reserves
from evenhand.recommend.rerankers.chain import (
    chain_warnings,
    guarantee_checks,
    protected_items,
    reserves,
)
from evenhand.recommend.rerankers.fair import failure_chance, fair_table, minimum_counts, prefix_cdf
from evenhand.recommend.rerankers.groups import bands
from tests.recommend.support import block_of, catalogue_with, chain_of, pool_after, reranked, world

HALF = {"type": "fair", "p": 0.5}


def rises(table):
    """Position, from 1, to the group, from 1, whose minimum rises there."""
    positions, groups = np.nonzero(np.diff(table, axis=0, prepend=0))
    return dict(zip((positions + 1).tolist(), (groups + 1).tolist(), strict=True))


def exact_failure(table, p):
    mass = {0: Fraction(1)}
    for least in table:
        counts = range(least, max(mass) + 2)
        mass = {n: mass.get(n, 0) * (1 - p) + mass.get(n - 1, 0) * p for n in counts}
    return 1 - sum(mass.values())


def exact_table(k, p, alpha):
    """Tries every level from alpha down, in rational arithmetic."""
    cdfs = [
        list(accumulate(comb(n, m) * p**m * (1 - p) ** (n - m) for m in range(n + 1)))
        for n in range(1, k + 1)
    ]
    for level in sorted({0, *(x for cdf in cdfs for x in cdf if x <= alpha)}, reverse=True):
        table = [next(m for m, x in enumerate(cdf) if x > level) for cdf in cdfs]
        if exact_failure(table, p) <= alpha:
            return table
    raise AssertionError("level 0 never fails")


@pytest.mark.parametrize(
    ("k", "p", "alpha", "plain", "plain_failure", "adjusted", "adjusted_failure"),
    [
        (10, 0.1, 0.1, [], 0, [], 0),
        (10, 0.3, 0.1, [7], 0.082354, [7], 0.082354),
        (10, 0.5, 0.1, [4, 7, 9], 0.128906, [5, 8, 10], 0.075195),
        (10, 0.5, 0.05, [5, 8], 0.050781, [5, 9], 0.041016),
        (10, 0.7, 0.1, [2, 4, 6, 8, 9], 0.183818, [3, 5, 7, 8, 10], 0.088916),
        (10, 0.9, 0.1, [1, 3, 4, 5, 7, 8, 9, 10], 0.173503, [2, 3, 4, 6, 7, 8, 9, 10], 0.096019),
        (20, 0.25, 0.1, [9, 15, 20], 0.146887, [10, 16], 0.089722),
        (20, 0.5, 0.1, [4, 7, 9, 12, 14, 17, 19], 0.189352, [5, 8, 11, 13, 16, 18], 0.098679),
    ],
)
def test_reference_tables(k, p, alpha, plain, plain_failure, adjusted, adjusted_failure):
    cdf, table = prefix_cdf(k, (p,)), fair_table(k, (p,), alpha)
    assert list(rises(minimum_counts(cdf, alpha))) == plain
    assert failure_chance(cdf, (p,), alpha) == pytest.approx(plain_failure, abs=1e-6)
    assert list(rises(table)) == adjusted
    assert exact_failure(table[:, 0], Fraction(str(p))) == pytest.approx(adjusted_failure, abs=1e-6)


def test_reference_table_of_a_hundred():
    table = fair_table(100, (0.3,), 0.1)[:, 0]
    assert table[-1] == 21
    assert exact_failure(table, Fraction(3, 10)) == pytest.approx(0.099826, abs=1e-6)


@pytest.mark.parametrize("k", [1, 2, 3, 5, 10, 16])
def test_tables_equal_those_of_rational_arithmetic(k):
    # Tenths and powers of a half make probabilities land exactly on alpha and on each other.
    shares = ["0.1", "0.25", "0.3", "0.5", "0.6", "0.75", "0.8", "0.9"]
    for p, alpha in product(shares, ["0.01", "0.04", "0.0625", "0.1", "0.125", "0.19"]):
        table = fair_table(k, (float(p),), float(alpha))[:, 0].tolist()
        assert table == exact_table(k, Fraction(p), Fraction(alpha)), (p, alpha)


@pytest.mark.parametrize(("k", "p"), [(10, (0.5,)), (10, (0.9,)), (7, (0.3, 0.4)), (5, (0.3,) * 3)])
def test_failure_equals_that_of_enumerating_every_ranking(k, p):
    chances = (*p, 1 - sum(p))
    rankings = np.array(list(product(range(len(chances)), repeat=k)))
    weights = np.array([prod(chances[group] for group in ranking) for ranking in rankings])
    counts = np.cumsum(rankings[..., None] == np.arange(len(p)), axis=1)
    fails = np.zeros(len(rankings), bool)
    for prefix in counts.swapaxes(0, 1):
        for seen in np.unique(prefix, axis=0):
            if weights[(prefix <= seen).all(axis=1)].sum() <= 0.061:
                fails |= (prefix == seen).all(axis=1)
    assert fails.any()
    assert failure_chance(prefix_cdf(k, p), p, 0.061) == pytest.approx(weights[fails].sum())


@pytest.mark.parametrize(
    ("p", "plain_failure", "level", "adjusted_failure", "increments"),
    [
        ((1 / 3, 1 / 3), 0.412183, 0.024, 0.095328, {4: 1, 6: 2, 8: 1, 9: 2}),
        ((0.3, 0.2), 0.327766, 0.0315, 0.089706, {5: 1, 8: 2}),
        ((0.2, 0.4), 0.334270, 0.029, 0.094516, {4: 2, 6: 1, 8: 2}),
    ],
)
def test_reference_tables_of_two_groups(p, plain_failure, level, adjusted_failure, increments):
    cdf = prefix_cdf(10, p)
    assert failure_chance(cdf, p, 0.1) == pytest.approx(plain_failure, abs=1e-6)
    assert failure_chance(cdf, p, level) == pytest.approx(adjusted_failure, abs=1e-6)
    assert rises(fair_table(10, p, 0.1)) == increments


def test_protected_items_rise_just_as_far_as_the_table_asks():
    catalogue = catalogue_with([1] * 20, tail=[0] * 15 + [1] * 5)
    assert reranked([HALF], block_of([range(20)]), catalogue) == [[0, 1, 2, 3, 15, 4, 5, 16, 6, 17]]


def test_protected_items_are_never_demoted():
    catalogue = catalogue_with([1] * 10, tail=[1] * 5 + [0] * 5)
    assert reranked([HALF], block_of([range(10)]), catalogue) == [list(range(10))]


def test_a_setting_that_constrains_nothing_is_reported():
    catalogue = catalogue_with([1] * 10)
    (warning,) = chain_warnings(chain_of([HALF | {"p": 0.1, "alpha": 0.05}]), catalogue, 10)
    assert "constrains nothing" in warning
    assert chain_warnings(chain_of([HALF]), catalogue, 10) == []


def test_without_protected_candidates_the_list_is_full_and_misses_the_table():
    catalogue = catalogue_with([1] * 15, tail=[0] * 12 + [1] * 3)
    lists = pool_after([HALF], block_of([range(12), range(15)]), catalogue, 10).items
    (falls_short,) = guarantee_checks(chain_of([HALF]), catalogue, 10)
    assert lists.tolist()[0] == list(range(10))
    assert falls_short(lists).tolist() == [True, False]


def test_reserves_are_drawn_on_only_when_the_table_asks():
    catalogue = catalogue_with([100] * 10 + [1] * 10, tail=[0] * 10 + [1] * 10)
    steps = [{"type": "eqnet", "lambda": 1}, HALF | {"p": 0.3}]
    assert reranked(steps, block_of([range(20)], depth=[10]), catalogue) == [
        [0, 1, 2, 3, 4, 5, 10, 6, 7, 8]
    ]
    asked = reserves(chain_of(steps), catalogue, 10)
    assert [mask.tolist() for mask in asked.groups.values()] == [catalogue.tail.tolist()]
    assert asked.each == 10
    assert reserves(chain_of(steps[:1]), catalogue, 10) == Reserves()


def test_eqnet_after_fair_changes_the_items_only_if_more_are_kept():
    catalogue = catalogue_with(np.arange(40, 0, -1), tail=[0] * 30 + [1] * 10)
    block, eqnet = block_of([range(40)]), {"type": "eqnet", "lambda": 1}
    (alone,) = reranked([HALF], block, catalogue)
    (reordered,) = reranked([HALF, eqnet], block, catalogue)
    (widened,) = reranked([HALF | {"keep": 20}, eqnet], block, catalogue)
    assert reordered != alone
    assert set(reordered) == set(alone) != set(widened)


def test_groups_come_from_a_column_of_the_items_file():
    sellers = {attribute_column("Seller"): [None] * 10 + ["7", "7 ", "acme", "acme"]}
    catalogue = catalogue_with([1] * 14, **sellers)
    step = {"type": "fair", "column": "seller", "p": {"acme": 1 / 3, 7: 1 / 3}}
    assert reranked([step], block_of([range(14)]), catalogue) == [
        [0, 1, 2, 12, 3, 10, 4, 13, 11, 5]
    ]
    (warning,) = chain_warnings(chain_of([step | {"p": {"acne": 0.5}}]), catalogue, 10)
    assert "'acne' has no item" in warning
    with pytest.raises(InputError, match="'brand', which is no column"):
        reserves(chain_of([step | {"column": "brand"}]), catalogue, 10)


def test_bands_hold_20_60_and_20_percent_of_events():
    assert bands(catalogue_with([10, 20, 20, 15, 15, 10, 10])).tolist() == [1, 0, 1, 1, 1, 2, 2]


@given(st.integers(0, 999), st.sampled_from([0.3, 0.5, 0.9, {"middle": 0.4, "niche": 0.4}]))
def test_with_enough_candidates_every_list_meets_the_table(seed, p):
    block, catalogue = world(seed, reserves=40)
    steps = [{"type": "eqnet"}, {"type": "fair", "p": p}]
    fair = chain_of(steps)[1]
    members, table = fair.members(catalogue), fair.table(10)
    for items, depth in zip(reranked(steps, block, catalogue), block["depth"], strict=True):
        assert len(items) == len(set(items)) == min(depth, 10)
        if depth >= 10:
            counts = np.cumsum(members.T[items], axis=0)
            assert (counts >= table).all()


def test_a_chain_protects_the_same_items_alone_and_in_a_comparison():
    catalogue = catalogue_with([50, 20, 20, 10])
    hits, niche, tail = (
        chain_of([{"type": "fair", "p": p}]) for p in ({"hits": 0.5}, {"niche": 0.5}, 0.5)
    )

    def protected(**chains):
        found = protected_items({"base": (), **chains}, ["base", *chains], catalogue, 10)
        return {label: np.flatnonzero(mask).tolist() for label, mask in found.items()}

    in_tail = np.flatnonzero(catalogue.tail).tolist()
    assert protected(a=niche + hits, b=hits) == {"base": [0], "a": [0], "b": [0]}
    assert protected(a=hits, b=niche, c=hits + tail) == {"a": [0], "b": [3], "c": in_tail}
    assert protected(a=tail) == {"base": in_tail, "a": in_tail}
    assert protected(first=niche, whole=niche + hits) == {"base": [0], "first": [0], "whole": [0]}
