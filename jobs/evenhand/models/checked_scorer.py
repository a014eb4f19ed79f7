"""Checks the scorers of custom models, before anything else relies on their scores."""

from __future__ import annotations

import io
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from evenhand import own_code
from evenhand.deferred import np
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


@dataclass(frozen=True)
class CheckedScorer:
    """Runs a custom scorer without the held-out items, and blames its code for any fault."""

    scorer: Any
    model_class: type
    item_count: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        with own_code.locating_errors(self.model_class):
            scores = self.scorer.score(users.without_truth(), exclude)
        if fault := _fault_of(scores, (len(users), self.item_count)):
            raise own_code.error_about(self.scorer.score, fault)
        # A copy, since the rules are written into it and it may be a view of the model's state.
        return np.array(scores, np.result_type(scores.dtype, np.float32), order="C")


def objects_held_by(scorer: object) -> Container[int]:
    """Returns the `id` of every object that Spark would send along with this scorer."""
    from pyspark import cloudpickle

    # Arrays go to the callback, so they are not copied.
    pickler = cloudpickle.CloudPickler(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
    pickler.dump(scorer)
    return pickler.memo.copy()


def _fault_of(scores: object, shape: tuple[int, int]) -> str | None:
    """Returns what is wrong with a scorer's result, or None if nothing is."""
    if not isinstance(scores, np.ndarray) or scores.dtype.kind not in "fiub":
        return f"it returned {type(scores).__name__}, but must return a NumPy array of numbers"
    if scores.shape != shape:
        return f"its scores have the shape {scores.shape}, but must be users × items, {shape}"
    # NaN compares as false too. Lists store their scores in 32 bits.
    if not (scores <= np.finfo(np.float32).max).all():
        return "it returned scores that are NaN or infinite; only -inf may stand for no score"
    return None
