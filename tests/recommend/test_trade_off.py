"""What benchmarks/reranking.md claims for exposure prices and budgets, on real data."""

from functools import cache

import pytest

from benchmarks.trade_off import at_equal_loss, budget_for, measure, pipelines, trained
from evenhand.recommend.rerankers.prices import Prices

BUDGETS = {"two": 0.02, "five": 0.05}


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """One for the whole file, so that each data set is trained on once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENHAND_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def run_on(spark, real_data):
    return cache(lambda name: trained(spark, pipelines(real_data)[name]))


@pytest.mark.parametrize("name", ["films", "retail"])
def test_at_equal_accuracy_prices_spread_exposure_further_than_eqnet(spark, run_on, name):
    found = at_equal_loss(spark, run_on(name))
    for signal in ("popcount", "pagerank"):
        assert found["prices"]["coverage"] >= 1.25 * found[signal]["coverage"]
        assert found["prices"]["gini"] < found[signal]["gini"]


@pytest.mark.parametrize("name", ["films", "retail", "petaling-jaya"])
def test_a_budget_chosen_on_validation_data_holds_on_test(spark, run_on, name):
    run, chains = run_on(name), {}
    for label, loss in BUDGETS.items():
        steps = (Prices(max_ndcg_loss=loss),)
        chains[label] = budget_for(spark, run, steps).applied(steps)
    found = measure(spark, run, run.test_fold, chains)
    for label, loss in BUDGETS.items():
        assert found.relative_change(label).high >= -loss
    coverage = {label: metrics["coverage"] for label, metrics in found.metrics.items()}
    assert coverage["five"] > coverage["two"] > coverage["base"]
    if name == "retail":
        assert coverage["five"] >= 2 * coverage["base"]
