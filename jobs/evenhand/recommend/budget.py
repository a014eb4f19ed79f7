"""Chooses the strength that `max_ndcg_loss` buys, from what was measured on a validation fold.

The whole chain is run at each strength of the budgeted step's ladder. A curve that never falls
(isotonic regression) is fitted to their losses of nDCG, and the strength is read from that curve.
Where it can, the curve draws on the loss that the model's scores predict, beside the hits.
This needs no Spark, so that reports and stored results can import `Budget`.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from evenhand.deferred import optimize
from evenhand.metrics.evaluation import Evaluation, Interval
from evenhand.metrics.list_stats import BASE
from evenhand.recommend.expected_gain import EXPECTED_GAIN
from evenhand.recommend.rerankers.chain import Chain, adjustable_position, with_strength
from evenhand.spark.ragged import Array

# Only users with a hit can show a loss. With fewer, its interval is wider than any useful budget.
MIN_USERS_WITH_HITS = 100
# The standard error of an expected loss, as a share of the loss, as found on validation data.
EXPECTED_LOSS_ERROR = 0.3
# The label of the chain without its budgeted step.
OFF = "off"

RULES_DO_NOT_COUNT = "What the merchandising rules cost does not count towards the budget."
EXPECTED_REASONING = (
    "Each measured loss is averaged with the loss that the model's own scores lead one to expect, "
    "and counts for more the more precise it is. "
)
PROPORTIONAL_REASONING = (
    "A small loss is hard to measure, and this step costs about in proportion to its strength. So "
    "the curve is read at the budget and at three larger losses, and the strengths found there are "
    "scaled back to the budget and averaged. That meets the budget on average, and on any one date "
    "the choice can lie on either side of the line."
)
CAUTIOUS_REASONING = (
    "The choice is the strongest setting whose loss is still within the budget after one standard "
    "error has been added to it, as a margin for chance."
)


class BudgetPoint(BaseModel):
    """What one strength scored on validation data. A strength of None means the step is off."""

    strength: float | None
    # Relative to the base lists, so -0.02 is a loss of 2%.
    ndcg_change: Interval
    smoothed_change: float
    metrics: dict[str, float]


class Budget(BaseModel):
    """An accuracy budget, the strength that it bought, and the evidence for that.

    Attributes:
        position: The budgeted step's place in the chain, from 0.
        type: That step's type.
        setting: The name of its strength, such as "eta".
        max_ndcg_loss: The budget.
        outcome: "chosen" where the curve crosses the budget. "strongest" where even the strongest
            setting is within it. "spent" where the chain is over it without the step, or at the
            weakest setting, so the step stays off. "too_few_users" where it takes its default.
        strength: The strength that the step gets, or None if it stays off.
        validation_users: The validation users whom the chain re-ranked.
        curve: What each strength scored, from weak to strong.
        title: What the report calls the step.
        has_rules: Whether merchandising rules apply after the chain, at a cost of their own.
        reasoning: How the strength was read from the curve, in words, if it was.
    """

    position: int
    type: str
    setting: str
    max_ndcg_loss: float
    outcome: Literal["chosen", "strongest", "spent", "too_few_users"]
    strength: float | None
    validation_users: int
    curve: list[BudgetPoint] = []
    title: str = ""
    has_rules: bool = False
    reasoning: str = ""

    def applied(self, chain: Chain) -> Chain:
        """Returns the chain with the chosen strength in place of its budget, if one was chosen."""
        return chain if self.strength is None else with_strength(chain, self.strength)

    @property
    def warnings(self) -> list[str]:
        return [self.sentence()] if self.outcome in ("spent", "too_few_users") else []

    def sentence(self) -> str:
        """Returns the outcome in words."""
        budget = f"the budget of {self.max_ndcg_loss * 100:g}% of nDCG"
        step = self.title or self.type
        setting = f"{self.setting} {self.strength:g}" if self.strength is not None else ""
        outcome = {
            "chosen": f"For {step}, {budget} buys {setting}.",
            "strongest": f"{step} stays within {budget} even at its strongest, {setting}.",
            "spent": f"{step} stays off: even with its weakest setting, the re-rankers would "
            f"exceed {budget}.",
            "too_few_users": f"Too few re-ranked validation users have a hit to measure {budget} "
            f"({MIN_USERS_WITH_HITS} are needed), so {step} takes a gentle {setting}.",
        }[self.outcome]
        return f"{outcome} {RULES_DO_NOT_COUNT}" if self.has_rules else outcome


def chains_to_try(chain: Chain) -> dict[str, Chain]:
    """Returns the chains to measure for this one's budget, by label, from weak to strong.

    They are the empty chain, this one with its budgeted step off, and one for each strength of that
    step's ladder.
    """
    ladder = enumerate(chain[adjustable_position(chain)].ladder)
    rungs = {f"rung_{number}": with_strength(chain, strength) for number, strength in ladder}
    return {BASE: (), OFF: chain} | rungs


def reads_expected_loss(chain: Chain) -> bool:
    """Whether the chain's budget wants `EXPECTED_GAIN` among the metrics.

    Other steps can cost far more than the model's scores say, as EQNet does, or far less, as a
    second model does. So the budgeted step must be the only one.
    """
    return len(chain) == 1 and chain[0].costs_in_proportion


def choose_strength(chain: Chain, measured: Evaluation | None, has_rules: bool = False) -> Budget:
    """Picks the strength whose loss of nDCG meets the chain's budget.

    Args:
        chain: A chain of which one step has a budget.
        measured: The metrics of `chains_to_try(chain)`, or None without a validation fold.
        has_rules: Whether merchandising rules apply after the chain.
    """
    position = adjustable_position(chain)
    step = chain[position]
    max_loss = step.max_ndcg_loss
    assert max_loss is not None
    budget = Budget(
        position=position,
        type=step.type,
        setting=step.strength_name,
        max_ndcg_loss=max_loss,
        outcome="too_few_users",
        strength=step.with_strength().strength,
        validation_users=measured.users if measured else 0,
        title=step.title,
        has_rules=has_rules,
    )
    if measured is None or users_with_hits(measured) < MIN_USERS_WITH_HITS:
        return budget

    # The first of these is the chain with the step off.
    labels, strengths = list(chains_to_try(chain))[1:], (None, *step.ladder)
    changes = [change for label in labels if (change := measured.relative_change(label))]
    smoothed = optimize.isotonic_regression([-change.estimate for change in changes]).x
    errors = np.array([change.standard_error for change in changes])
    gains = np.array([measured.metrics[x].get(EXPECTED_GAIN, 0) for x in (BASE, *labels)])
    # A model whose scores are all equal expects nothing, and leaves it to the hits.
    if has_expected := reads_expected_loss(chain) and gains[0] > 0:
        smoothed, errors = _combined_losses(smoothed, errors, 1 - gains[1:] / gains[0])
    budget.curve = [
        BudgetPoint(
            strength=strength,
            ndcg_change=change,
            smoothed_change=-loss,
            metrics=measured.metrics[label],
        )
        for strength, change, loss, label in zip(strengths, changes, smoothed, labels, strict=True)
    ]

    losses = smoothed if step.costs_in_proportion else cautious_losses(changes)
    affordable = np.count_nonzero(losses[1:] <= max_loss)
    loss_when_off = -changes[0].estimate
    if not affordable or loss_when_off >= max_loss:
        budget.outcome, budget.strength = "spent", None
    elif affordable == len(step.ladder):
        budget.outcome, budget.strength = "strongest", step.ladder[-1]
    else:
        if step.costs_in_proportion:
            budget.reasoning = (EXPECTED_REASONING if has_expected else "") + PROPORTIONAL_REASONING
            curve = step.ladder, losses[1:], errors[1:]
            strength = _proportional_strength(*curve, loss_when_off, max_loss)
        else:
            budget.reasoning = CAUTIOUS_REASONING
            # The last affordable strength and, to interpolate towards, the first that is not.
            rungs = slice(affordable - 1, affordable if step.moves_in_jumps else affordable + 1)
            strength = float(np.interp(max_loss, losses[1:][rungs], step.ladder[rungs]))
        budget.outcome, budget.strength = "chosen", float(f"{strength:.3g}")
    return budget


def _combined_losses(measured: Array, errors: Array, expected: Array) -> tuple[Array, Array]:
    """Averages the `measured` and the `expected` losses, and returns that with its standard errors.

    Each is weighted by the inverse of its variance. So with few users the expected loss steadies
    the estimate, and with many the hits overrule it.
    """
    variances = errors**2 + (EXPECTED_LOSS_ERROR * np.maximum(expected, measured)) ** 2
    weights = errors**2 / np.maximum(variances, np.finfo(float).tiny)
    losses = optimize.isotonic_regression(measured + weights * (expected - measured)).x
    return losses, errors * np.sqrt(1 - weights)


def cautious_losses(changes: Sequence[Interval]) -> Array:
    """Estimates the loss of nDCG at each strength, from weak to strong, erring on the high side.

    Each loss gets its standard error added, and a curve that never falls is fitted to them. The fit
    keeps one lucky strength from passing for a cheap one. Neighbouring strengths share their users
    and so their luck, which no fit removes; the standard error allows for that.
    """
    high = [change.standard_error - change.estimate for change in changes]
    return np.asarray(optimize.isotonic_regression(high).x)


def users_with_hits(measured: Evaluation, label: str = BASE) -> int:
    """Returns how many users have a held-out item on their list of that label."""
    return round(measured.users * measured.metrics.get(label, {}).get("hit_rate", 0))


def _proportional_strength(
    ladder: Sequence[float], losses: Array, errors: Array, loss_when_off: float, max_loss: float
) -> float:
    """Returns the strength that costs `max_loss`, for a step whose cost is in proportion to it.

    A small loss drowns in its noise, and a larger one stands out. So the curve is also read one,
    two and three standard errors past the budget, and those strengths are scaled back to it.
    """
    read_at = max_loss + np.interp(max_loss, losses, errors) * np.arange(4)
    scales = (max_loss - loss_when_off) / (read_at - loss_when_off)
    return float(np.mean(np.interp(read_at, losses, ladder) * scales))
