import pickle

import numpy as np
import pytest

from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.models.puresvd import PureSvd
from evenhand.models.solvers import factorisation, matrix
from evenhand.models.svd import Svd
from tests.support.datasets import training_of

HISTORIES = [np.random.default_rng(user).integers(20, size=user % 9).tolist() for user in range(20)]


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [(Als(factors=4, l2=1, iterations=2), 7), (Svd(iterations=1), 2), (PureSvd(factors=2), 1)],
)
def test_blocks_on_spark_give_the_factors_of_one_task(spark, monkeypatch, settings, blocks):
    training = training_of(spark, HISTORIES, partitions=3)
    in_one_task = settings.fit(training)
    monkeypatch.setattr(matrix, "ONE_TASK_PAIRS_PER_THREAD", 0)
    monkeypatch.setattr(factorisation, "partitions", lambda spark: blocks)
    distributed = settings.fit(training)
    assert np.abs(in_one_task.item_factors).max() > 0.01
    np.testing.assert_array_equal(distributed.item_factors, in_one_task.item_factors)


def test_a_fitted_model_holds_nothing_that_grows_with_the_users(spark):
    few, many = (Als(iterations=1).fit(training_of(spark, HISTORIES * n)) for n in (1, 50))
    # Pickle writes an equal dtype once or twice, so sizes differ by far less than a byte a user.
    assert len(pickle.dumps(many)) - len(pickle.dumps(few)) < 49 * len(HISTORIES) / 4


def test_an_items_table_past_the_limit_is_refused(spark):
    training = training_of(spark, HISTORIES)
    with pytest.raises(InputError, match=r"model\.factors.*4 GiB"):
        matrix.factorise(training, matrix.MatrixReader("binary", 2_000_000), 1_000, print)
