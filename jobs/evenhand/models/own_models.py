"""Runs a user's own scorer, and checks its scores before anything else relies on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenhand import own_code
from evenhand.deferred import np
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from evenhand.models.base import Scorer


@dataclass(frozen=True)
class CheckedScorer:
    scorer: Scorer
    model: type
    items: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        with own_code.blaming(self.model):
            scores = self.scorer.score(users.without_truth(), exclude)
        if fault := _fault(scores, (len(users), self.items)):
            raise own_code.complaint(self.scorer.score, fault)
        # A copy, since the rules are written into it and it may be a view of the model's state.
        return np.array(scores, np.result_type(scores.dtype, np.float32), order="C")


def _fault(scores: object, shape: tuple[int, int]) -> str | None:
    if not isinstance(scores, np.ndarray) or scores.dtype.kind not in "fiub":
        return f"it returned {type(scores).__name__}, but must return a NumPy array of numbers"
    if scores.shape != shape:
        return f"its scores have the shape {scores.shape}, but must be users × items, {shape}"
    # NaN compares as false too. Lists store their scores in 32 bits.
    if not (scores <= np.finfo(np.float32).max).all():
        return "it returned scores that are NaN or infinite; only -inf may stand for no opinion"
    return None
