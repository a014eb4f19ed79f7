"""Finds the strength that `max_ndcg_loss` buys, from lists on a validation split."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from evenhand.config.rerank import Chain, adjustable, with_strength
from evenhand.deferred import optimize
from evenhand.metrics.evaluation import BASE, Evaluation
from evenhand.metrics.intervals import Interval
from evenhand.ragged import Array

# Only users with a hit can show a loss. With fewer, its interval is wider than any useful budget.
MIN_USERS_WITH_HITS = 100
OFF = "off"


class Rung(BaseModel):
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
    curve: list[Rung] = []

    def applied(self, chain: Chain) -> Chain:
        """The chain with the chosen strength in place of its budget, if one was chosen."""
        return chain if self.strength is None else with_strength(chain, self.strength)

    @property
    def warnings(self) -> list[str]:
        return [self.sentence()] if self.outcome in ("spent", "too_few_users") else []

    def sentence(self) -> str:
        budget = f"the budget of {self.max_ndcg_loss * 100:g}% of nDCG"
        setting = f"{self.setting} {self.strength:g}" if self.strength is not None else ""
        return {
            "chosen": f"For {self.type}, {budget} buys {setting}.",
            "strongest": f"{self.type} stays within {budget} even at its strongest, {setting}.",
            "spent": f"{self.type} stays off: the chain spends {budget} without it, or at its "
            "weakest setting.",
            "too_few_users": f"Too few re-ranked validation users have a hit to measure {budget} "
            f"({MIN_USERS_WITH_HITS} are needed), so {self.type} takes a gentle {setting}.",
        }[self.outcome]


def chains_to_try(chain: Chain) -> dict[str, Chain]:
    """The chains to measure, by label, from weak to strong.

    They are the empty one, this one with its budgeted step off, and one for each strength of that
    step's ladder.
    """
    ladder = enumerate(chain[adjustable(chain)].ladder)
    return {BASE: (), OFF: chain} | {f"rung_{n}": with_strength(chain, x) for n, x in ladder}


def choose(chain: Chain, measured: Evaluation | None) -> Budget:
    """Picks the strongest strength whose loss of nDCG stays within the chain's budget.

    `measured` holds the metrics of `chains_to_try(chain)`, or is None without a validation split.
    """
    position = adjustable(chain)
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
    )
    if measured is None or users_with_hits(measured) < MIN_USERS_WITH_HITS:
        return budget
    labels = list(chains_to_try(chain))[1:]
    changes = [change for label in labels if (change := measured.relative_change(label))]
    smooth = optimize.isotonic_regression(
        [change.estimate for change in changes], increasing=False
    ).x
    budget.curve = [
        Rung(strength=x, ndcg_change=change, smoothed_change=y, metrics=measured.metrics[label])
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
        else:
            rungs = slice(within - 1, within if step.moves_in_jumps else within + 1)
            strength = float(np.interp(step.max_ndcg_loss, losses[rungs], step.ladder[rungs]))
        budget.outcome, budget.strength = "chosen", float(f"{strength:.3g}")
    return budget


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
