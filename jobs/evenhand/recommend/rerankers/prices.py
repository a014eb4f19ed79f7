"""The re-ranker `prices`. Its arithmetic is in `price_solver.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import PositiveFloat

from evenhand.recommend.rerankers.base import Candidates, Chains, Rerank, Reranker
from evenhand.recommend.rerankers.price_solver import pick_at_prices, solve_prices


class Prices(Reranker):
    """Exposure prices: the more lists an item is on, the more score it takes to get onto another.

    A re-ranker that sees one user at a time sends everybody to the same few long-tail items. This
    one looks across all users, and so spreads exposure furthest for the accuracy that it costs. It
    has nothing to do with what items cost, and the report calls it "Exposure balancing". A chain
    may have one. The next step sees its k items; only `fair` sees all candidates, those k first.

    It tends to put long-tail items low in a list, so read `aplt_discounted` beside `aplt`.
    """

    strength_name = "eta"
    ladder = (0.001, 0.002, 0.004, 0.007, 0.012, 0.02, 0.03, 0.045, 0.065, 0.1, 0.15, 0.25)
    only_once = costs_in_proportion = True
    explanation = (
        "Spreads recommendations over more of the catalogue: the more lists an item is on, the "
        "better it must suit a user to get onto another. A pipeline file calls it prices, but it "
        "has nothing to do with what items cost."
    )

    type: Literal["prices"] = "prices"
    eta: PositiveFloat = 0.005
    """The strength; larger is stronger. An item that is on e times as many lists as the average
    item costs `eta` × ln(1 + 10e), in units of the mean score of a listed item. No fixed value
    suits every log, so prefer `max_ndcg_loss`."""

    @classmethod
    def fit_all(cls, steps: Sequence[Self], before: Chains, candidates: Candidates) -> list[Rerank]:
        """Solves for the prices of all the steps in the same rounds over the users."""
        by_step = solve_prices([step.eta for step in steps], before, candidates)
        return [pick_at_prices(prices, candidates.k) for prices in by_step]

    @property
    def title(self) -> str:
        return "Exposure balancing"
