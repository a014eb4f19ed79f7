import numpy as np
import pytest

from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.models.base import Training
from evenhand.models.solvers import matrix
from evenhand.models.svd import Svd
from evenhand.spark.sizing import partitions
from tests.support import training_of

HISTORIES = [np.random.default_rng(user).integers(20, size=user % 9).tolist() for user in range(20)]


@pytest.mark.parametrize(
    ("settings", "blocks"), [(Als(factors=4, l2=1, iterations=2), 7), (Svd(iterations=1), 2)]
)
def test_blocks_on_spark_give_the_factors_of_one_task(spark, monkeypatch, settings, blocks):
    training = training_of(spark, HISTORIES, partitions=blocks)
    in_one_task = settings.fit(training)
    monkeypatch.setattr(matrix, "ONE_TASK_PAIRS_PER_THREAD", 0)
    monkeypatch.setattr(matrix, partitions.__name__, lambda spark: blocks)
    distributed = settings.fit(training)
    assert np.abs(in_one_task.user_factors).max() > 0.01
    np.testing.assert_allclose(distributed.user_factors, in_one_task.user_factors, atol=1e-5)
    np.testing.assert_allclose(distributed.item_factors, in_one_task.item_factors, atol=1e-5)


def test_many_iterations_grow_no_lineage(spark, monkeypatch):
    monkeypatch.setattr(matrix, "ONE_TASK_PAIRS_PER_THREAD", 0)
    monkeypatch.setattr(matrix, partitions.__name__, lambda spark: 1)
    model = Als(factors=2, l2=1, iterations=100).fit(training_of(spark, HISTORIES, 1))
    assert np.isfinite(model.user_factors).all()


def test_factor_tables_past_the_limit_are_refused(spark):
    small = training_of(spark, HISTORIES)
    with pytest.raises(InputError, match=r"model\.factors.*4 GiB"):
        Als(factors=1_000).fit(Training(small.histories, small.catalogue, 2_000_000))
