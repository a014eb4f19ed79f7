"""Finds the strength that `max_ndcg_loss` buys, from lists on a validation split."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from evenhand.deferred import optimize
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.intervals import Interval
from evenhand.metrics.list_stats import BASE
from evenhand.recommend.rerankers.chain import Chain, adjustable_position, with_strength
from evenhand.spark.ragged import Array

# Only users with a hit can show a loss. With fewer, its interval is wider than any useful budget.
MIN_USERS_WITH_HITS = 100
OFF = "off"
RULES_DO_NOT_COUNT = "What the merchandising rules cost does not count towards the budget."


class BudgetPoint(BaseModel):
    """What one strength scored on validation data. A strength of None means the step is off."""

    strength: float | None
    # Relative to the base lists, so -0.02 is a loss of 2%.
    ndcg_change: Interval
    smoothed_change: float
    metrics: dict[str, float]


class Budget(BaseModel):
    """What was asked, what was chosen, and the evidence."""

    position: int
    type: str
    setting: str
    max_ndcg_loss: float
    outcome: Literal["chosen", "strongest", "spent", "too_few_users"]
    strength: float | None
    validation_users: int
    curve: list[BudgetPoint] = []
    # What the report calls the step.
    title: str = ""
    # Whether rules arrange the lists after the chain. Their cost does not count towards the budget.
    has_rules: bool = False
    # How the strength was read from the curve, in words. It is empty where there is no curve.
    reasoning: str = ""

    def applied(self, chain: Chain) -> Chain:
        """The chain with the chosen strength in place of its budget, if one was chosen."""
        return chain if self.strength is None else with_strength(chain, self.strength)

    @property
    def warnings(self) -> list[str]:
        return [self.sentence()] if self.outcome in ("spent", "too_few_users") else []

    def sentence(self) -> str:
        budget, step = (
            f"the budget of {self.max_ndcg_loss * 100:g}% of nDCG",
            self.title or self.type,
        )
        setting = f"{self.setting} {self.strength:g}" if self.strength is not None else ""
        outcome = {
            "chosen": f"For {step}, {budget} buys {setting}.",
            "strongest": f"{step} stays within {budget} even at its strongest, {setting}.",
            "spent": f"{step} stays off: re-ranking spends {budget} without it, or at its "
            "weakest setting.",
            "too_few_users": f"Too few re-ranked validation users have a hit to measure {budget} "
            f"({MIN_USERS_WITH_HITS} are needed), so {step} takes a gentle {setting}.",
        }[self.outcome]
        return f"{outcome} {RULES_DO_NOT_COUNT}" if self.has_rules else outcome


def chains_to_try(chain: Chain) -> dict[str, Chain]:
    """The chains to measure, by label, from weak to strong.

    They are the empty one, this one with its budgeted step off, and one for each strength of that
    step's ladder.
    """
    ladder = enumerate(chain[adjustable_position(chain)].ladder)
    return {BASE: (), OFF: chain} | {f"rung_{n}": with_strength(chain, x) for n, x in ladder}


def choose_strength(chain: Chain, measured: Evaluation | None, has_rules: bool = False) -> Budget:
    """Picks the strength whose loss of nDCG meets the chain's budget.

    `measured` holds the metrics of `chains_to_try(chain)`, or is None without a validation split.
    """
    position = adjustable_position(chain)
    step = chain[position]
    assert step.max_ndcg_loss is not None
    budget = Budget(
        position=position,
        type=step.type,
        setting=step.strength_name,
        max_ndcg_loss=step.max_ndcg_loss,
        outcome="too_few_users",
        strength=step.at().strength,
        validation_users=measured.users if measured else 0,
        title=step.title,
        has_rules=has_rules,
    )
    if measured is None or users_with_hits(measured) < MIN_USERS_WITH_HITS:
        return budget
    labels = list(chains_to_try(chain))[1:]
    changes = [change for label in labels if (change := measured.relative_change(label))]
    smooth = optimize.isotonic_regression(
        [change.estimate for change in changes], increasing=False
    ).x
    budget.curve = [
        BudgetPoint(
            strength=x, ndcg_change=change, smoothed_change=y, metrics=measured.metrics[label]
        )
        for x, change, y, label in zip((None, *step.ladder), changes, smooth, labels, strict=True)
    ]
    losses = (-smooth if step.costs_in_proportion else cautious_losses(changes))[1:]
    within = np.count_nonzero(losses <= step.max_ndcg_loss)
    if not within or -changes[0].estimate >= step.max_ndcg_loss:
        budget.outcome, budget.strength = "spent", None
    elif within == len(step.ladder):
        budget.outcome, budget.strength = "strongest", step.ladder[-1]
    else:
        if step.costs_in_proportion:
            strength = _steady_strength(step.ladder, losses, changes, step.max_ndcg_loss)
            budget.reasoning = STEADY_REASONING
        else:
            budget.reasoning = CAUTIOUS_REASONING
            rungs = slice(within - 1, within if step.moves_in_jumps else within + 1)
            strength = float(np.interp(step.max_ndcg_loss, losses[rungs], step.ladder[rungs]))
        budget.outcome, budget.strength = "chosen", float(f"{strength:.3g}")
    return budget


STEADY_REASONING = (
    "A small loss is hard to measure, and this step costs about in proportion to its strength. So "
    "the curve is read at the budget and at three larger losses, and the strengths found there are "
    "scaled back to the budget and averaged. That meets the budget on average, and on any one date "
    "the choice can lie on either side of the line."
)


def _steady_strength(
    ladder: Sequence[float], losses: Array, changes: Sequence[Interval], budget: float
) -> float:
    """The strength that costs the budget, for a step whose cost is about in proportion to it.

    A small loss drowns in its noise, and a larger one stands out. So the curve is also read one,
    two and three standard errors past the budget, and those strengths are scaled back to it.
    """
    without_step, errors = -changes[0].estimate, [x.standard_error for x in changes[1:]]
    read_at = budget + np.interp(budget, losses, errors) * np.arange(4)
    scales = (budget - without_step) / (read_at - without_step)
    return float(np.mean(np.interp(read_at, losses, ladder) * scales))


CAUTIOUS_REASONING = (
    "The choice is the strongest setting whose loss is still within the budget after one standard "
    "error has been added to it, as a margin for chance."
)


def cautious_losses(changes: Sequence[Interval]) -> Array:
    """Estimates the loss of nDCG at each strength, from weak to strong, erring on the high side.

    Each loss gets its standard error added, and a curve that never falls is fitted to them. The fit
    keeps one lucky strength from passing for a cheap one. Neighbouring strengths share their users
    and so their luck, which no fit removes; the standard error allows for that.
    """
    return np.asarray(
        optimize.isotonic_regression([x.standard_error - x.estimate for x in changes]).x
    )


def users_with_hits(measured: Evaluation, label: str = BASE) -> int:
    return round(measured.users * measured.metrics.get(label, {}).get("hit_rate", 0))
