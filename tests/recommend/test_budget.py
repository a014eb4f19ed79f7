"""How a strength is chosen from a curve of losses."""

import numpy as np
import pytest

from evenhand.metrics.evaluation import Change, Evaluation, Interval
from evenhand.recommend.budget import chains_to_try, choose_strength
from evenhand.recommend.expected_gain import EXPECTED_GAIN, expected_gains
from evenhand.recommend.rerankers.base import Pool
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rerankers.prices import Prices
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.recommend.support import chain_of, reranked, world

LADDER = Prices.ladder
STEPS = chain_of([{"type": "prices", "max_ndcg_loss": 0.02}, {"type": "fair"}])
ALONE = STEPS[:1]
RISING = np.arange(len(LADDER) + 1) * 0.008


def measured(losses, users=5000, error=0, steps=STEPS, expected=None):
    """`losses` starts with that of the chain without its budgeted step."""
    labels = list(chains_to_try(steps))
    gains = 1 - np.append(0, losses if expected is None else expected)
    pairs = np.broadcast(losses, error)
    intervals = [Interval(-loss, -loss - 2 * own, -loss + 2 * own, own) for loss, own in pairs]
    return Evaluation(
        k=10,
        catalogue_items=100,
        head_items=20,
        counts={},
        users=users,
        metrics={
            label: {"hit_rate": 0.3, EXPECTED_GAIN: gain}
            for label, gain in zip(labels, gains, strict=True)
        },
        changes={
            label: {"ndcg": Change(absolute=interval, relative=interval)}
            for label, interval in zip(labels[1:], intervals, strict=True)
        },
    )


def test_every_trial_is_the_whole_chain_and_counts_from_the_base():
    base, off, *rungs = chains_to_try(STEPS).values()
    assert base == ()
    assert reranked(off, *world(0)) == reranked(STEPS[1:], *world(0))
    assert [(steps[0].eta, steps[1]) for steps in rungs] == [(eta, STEPS[1]) for eta in LADDER]


def test_the_strength_lies_where_the_curve_crosses_the_budget():
    budget = choose_strength(STEPS, measured(RISING))
    assert budget.strength == pytest.approx((LADDER[1] + LADDER[2]) / 2)
    assert budget.applied(STEPS) == (Prices(eta=budget.strength), STEPS[1])
    assert [point.strength for point in budget.curve] == [None, *LADDER]
    assert budget.warnings == []


@pytest.mark.parametrize(("rung", "loss"), [(8, 0.01), (1, 0.03)])
def test_one_lucky_or_unlucky_point_does_not_decide(rung, loss):
    losses = RISING * 0.7
    clean = choose_strength(STEPS, measured(losses)).strength
    losses[rung] = loss
    assert choose_strength(STEPS, measured(losses)).strength == pytest.approx(clean, rel=0.3)


def test_an_uncertain_curve_buys_less_of_a_step_whose_cost_may_take_any_shape():
    steps, losses = (EqNet(max_ndcg_loss=0.02),), np.arange(len(EqNet.ladder) + 1) * 0.008
    assert choose_strength(
        steps, measured(losses, error=0.004, steps=steps)
    ).strength == pytest.approx(EqNet.ladder[1])


def test_a_budget_tells_of_the_rule_by_which_it_chose():
    steps = (EqNet(max_ndcg_loss=0.02),)
    cautious = choose_strength(
        steps, measured(np.arange(len(EqNet.ladder) + 1) * 0.008, steps=steps)
    )
    assert "one standard error" in cautious.reasoning
    assert "either side" in choose_strength(STEPS, measured(RISING)).reasoning


def test_noisy_nights_spend_the_budget_on_average_and_seldom_stray_far():
    """As on real logs, a strength inherits the luck of the weaker ones, and adds its own."""
    truth = np.array([0, *LADDER])
    errors = 0.08 * np.sqrt(truth)
    steps = np.random.default_rng(0).normal(size=(200, len(truth)))
    nights = truth + np.cumsum(steps * np.sqrt(np.diff(errors**2, prepend=0)), axis=1)

    def costs(expected):
        evaluations = (measured(night, error=errors, expected=expected) for night in nights)
        return np.array([choose_strength(ALONE, each).strength for each in evaluations])

    of_hits_alone, steadied = costs(None), costs(1.2 * truth)
    assert steadied.mean() == pytest.approx(0.02, abs=0.003)
    assert steadied.std() < of_hits_alone.std() / 2


@pytest.mark.parametrize(("steps", "error"), [(ALONE, 0.0005), (STEPS, 0.004)])
def test_the_hits_decide_if_they_are_precise_or_the_chain_has_other_steps(steps, error):
    evaluation = measured(RISING, error=error, expected=RISING / 5)
    by_hits = choose_strength(steps, measured(RISING, error=error)).strength
    assert choose_strength(steps, evaluation).strength == pytest.approx(by_hits, rel=0.05)


def test_the_expected_gain_is_the_dcg_of_the_scaled_scores():
    items, scores = Ragged.from_rows([[7, 8, 9], []]), Ragged.from_rows([[5, 2, 1], []], float)
    block = Block.of({"items": items, "scores": scores, "depth": items.lengths})
    exchanged = Pool.of(block).selected(np.array([[1, 0, 2], [-1, -1, -1]]))
    assert expected_gains(block, 2)(exchanged) == pytest.approx([0.25 + 1 / np.log2(3), 0])


def test_fair_gets_a_strength_that_was_measured_since_its_table_moves_in_jumps():
    steps = (Fair(max_ndcg_loss=0.02),)
    assert choose_strength(steps, measured(RISING)).strength == Fair.ladder[1]


def test_the_step_stays_off_if_the_others_spend_the_budget():
    budget = choose_strength(STEPS, measured(RISING + 0.03))
    assert budget.strength is None
    assert "stays off" in budget.warnings[0]
    assert reranked(budget.applied(STEPS), *world(0)) == reranked(STEPS[1:], *world(0))


def test_a_budget_that_nothing_exhausts_buys_the_strongest_setting():
    assert choose_strength(STEPS, measured(RISING / 100)).strength == LADDER[-1]


@pytest.mark.parametrize("evaluation", [None, measured(RISING / 100, users=50)])
def test_too_few_users_get_a_gentle_strength_and_are_told(evaluation):
    budget = choose_strength(STEPS, evaluation)
    assert budget.strength == Prices().eta
    assert "Too few" in budget.warnings[0]
