"""What `auto` makes of the items' columns."""

import numpy as np
import pytest
from scipy import sparse

from evenhand.ingest.readers.column_names import attribute_column
from evenhand.models.auto.candidates import unit_rows
from evenhand.models.auto.content import ContentScorer, coherence, useful_columns
from evenhand.models.auto.features import products_at
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.support.datasets import catalogue_of

ITEM = np.arange(120)
TASTE = ITEM % 3
FACTORS = unit_rows(np.eye(3)[TASTE] + np.random.default_rng(0).normal(0, 0.3, (120, 3)))


def catalogue_with(histories=(ITEM,) * 10, price=None, title=None, **columns):
    columns = {attribute_column(name): list(map(str, cells)) for name, cells in columns.items()}
    roles = {name: x for name, x in {"price": price, "title": title}.items() if x is not None}
    return catalogue_of(histories, **columns, **roles)


def test_columns_that_tell_taste_are_used_once_and_the_others_passed_over():
    random, words = np.random.default_rng(1), np.array(["mug", "pan", "rug"])[TASTE]
    catalogue = catalogue_with(
        price=10.0**TASTE + ITEM / 1000,
        title=[f"Big {word} no. {item}" for item, word in enumerate(words)],
        maker=TASTE,
        maker_again=TASTE,
        tags=[f"{word}|t{item}" for item, word in enumerate(words)],
        weight=np.round(8.0**TASTE + 0.001 + ITEM / 500, 3),
        colour=random.integers(4, size=120),
        link=[f"/p/{item}" for item in ITEM],
        shop=["ours"] * 120,
        empty=[""] * 120,
    )
    found = useful_columns(catalogue, FACTORS)
    assert found.keys() == {"price", "title", "maker_again", "tags", "weight"}
    assert {matrix.shape for matrix in found.values()} == {(120, 3)}


def test_coherence_of_random_values_is_as_far_from_zero_as_its_error_says():
    random = np.random.default_rng(0)
    factors = random.normal(size=(300, 8)) * random.lognormal(0, 0.3, 8)
    columns = (np.eye(20)[random.permutation(300) % 20] for _ in range(200))
    scores = [
        np.divide(*coherence(sparse.csr_array(x), factors - factors.mean(0))) for x in columns
    ]
    assert np.std(scores) == pytest.approx(1, abs=0.15)
    assert -0.6 < np.mean(scores) < 0.1


def test_an_item_with_one_event_is_offered_to_those_who_like_its_maker():
    rare = 117
    scorer = ContentScorer.of(
        catalogue_with([ITEM, *[ITEM[rare != ITEM]] * 9], maker=TASTE), FACTORS
    )
    visits = Ragged.from_rows([[0, 3, 6, 1], [1], []])
    users = Block.of({"visits": visits, "times": visits.with_values(0 * visits.values)})
    scores = scorer.sparse_scores(users).toarray()
    assert (scores[:, rare] > 0).tolist() == [True, False, False]
    features = scorer.features(users, Ragged.from_rows([[rare, 4, 5], [rare], [rare]]))
    # Three quarters of the first history are of a maker that has a third of all sales.
    assert features["items.maker/lift"] == pytest.approx([9 / 4, 3 / 4, 0, 0, 0], rel=0.03)
    assert features["content/like_recent"] == pytest.approx(np.array([3, 1, 0, 0, 0]) / 10**0.5)


def test_products_are_those_of_the_dense_matrices():
    random = np.random.default_rng(0)
    by_user, by_item = (
        sparse.random_array((n, 9), density=0.4, rng=random).tocsr() for n in (3, 6)
    )
    items = Ragged.from_rows([[5, 0], [], [1, 2, 5]])
    expected = (by_user @ by_item.T).toarray()[items.owners(), items.values]
    assert products_at(by_user, by_item, items) == pytest.approx(expected)
