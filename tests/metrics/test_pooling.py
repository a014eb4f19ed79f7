"""Revenue, and evaluations that are pooled over several cut-offs."""

import numpy as np
import pytest
from scipy import stats

from evenhand.metrics.evaluator import Evaluator
from evenhand.metrics.list_stats import METRIC_NAMES
from evenhand.metrics.pooling import Pooled
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.support.datasets import catalogue_of

EVALUATOR = Evaluator(["base", "new"], catalogue_of([range(3)], price=[4, np.nan, 9]), 1)


def pooled(*cutoffs):
    """Each cut-off has, for both labels, whether each user's one item is their hit, item 0."""
    totals = []
    for base, new in cutoffs:
        zeros = Ragged.from_rows([[0]] * len(base))
        lists = {"list_base": base, "list_new": new}
        columns = {
            name: zeros.with_values(np.where(x, 0, 2).astype("i")) for name, x in lists.items()
        }
        users = {"user": np.arange(len(base)), "history": zeros, "truth": zeros}
        totals.append(EVALUATOR.totals(Block.of(users | columns)))
    return Pooled(list(map(EVALUATOR.result, totals)), totals)


def test_revenue_adds_up_the_prices_of_hits_and_has_a_t_interval():
    evaluator = Evaluator(["base"], catalogue_of([range(3)], price=[4, np.nan, 9]), 3)
    lists, truth = [[0, 1, 2], [0, 2], [1], [], [2]] * 4, [[0, 1, 2], [2], [1], [0], [0]] * 4
    columns = {"list_base": lists, "truth": truth, "history": [[]] * 20}
    block = Block.of({name: Ragged.from_rows(rows) for name, rows in columns.items()})
    found = evaluator.result(evaluator.totals(block)).metrics["base"]
    expected = stats.ttest_1samp([13, 9, 0, 0, 0] * 4, 0).confidence_interval()
    assert found["revenue"] == pytest.approx(22 / 5)
    assert (found["revenue_low"], found["revenue_high"]) == pytest.approx(expected)


def test_the_same_users_with_the_same_hits_again_add_no_certainty():
    cutoff = np.random.default_rng(0).random((2, 300)) < [[0.3], [0.4]]
    once, thrice = pooled(cutoff).evaluation(), pooled(cutoff, cutoff, cutoff).evaluation()
    assert thrice.users == 3 * once.users
    recorded = {name.removesuffix("_at_1") for name in thrice.flat_metrics("new")}
    assert {x for x in recorded if "revenue" in x} == {x for x in METRIC_NAMES if "revenue" in x}
    for metric in ("ndcg", "revenue"):
        for kind in ("absolute", "relative"):
            one, three = (getattr(x.changes["new"][metric], kind) for x in (once, thrice))
            assert three == pytest.approx(one)


def test_new_evidence_narrows_an_interval_and_dates_that_disagree_widen_it():
    random = np.random.default_rng(0)

    def error(*chances):
        found = pooled(*(random.random((2, 2_000)) < [[0.3], [chance]] for chance in chances))
        change = found.evaluation().relative_change("new")
        assert change.estimate == pytest.approx(np.mean(chances) / 0.3 - 1, abs=0.12)
        assert change == pytest.approx(found.relative_change("new", "base"), abs=0.002)
        return change.standard_error

    assert error(*[0.3] * 8) < 0.6 * error(0.3) < 0.6 * error(*[0.1, 0.5] * 4)
