"""Runs a user's own re-ranker, and checks each result before anything else relies on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from evenhand import own_code
from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.pool import Pool, Rerank
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from evenhand.recommend.rerankers.chain import Candidates, Chains

T = TypeVar("T")


def supervised(step: Reranker, call: Callable[[Reranker], T]) -> T:
    """Calls a step's method. If the step is a user's, an exception names their file and line."""
    if not step.is_own_code:
        return call(step)
    own_code.ship(type(step))
    with own_code.blaming(type(step)):
        return call(step)


def fit_checked(steps: Sequence[Reranker], before: Chains, candidates: Candidates) -> list[Rerank]:
    """Fits steps that are all of one class. If it is a user's, each result will be checked."""
    first, rows = steps[0], candidates.rows
    if not first.is_own_code:
        return first.fit_all(steps, before, candidates)
    blind = rows.without_truth() if isinstance(rows, Block) else rows.drop("truth")
    fitted = supervised(first, lambda x: x.fit_all(steps, before, replace(candidates, rows=blind)))
    if not isinstance(fitted, Sequence) or len(fitted) != len(steps):
        raise own_code.complaint(first.fit_all, "it must return a function for each step")
    maker = first.fit_all if type(first).fit is Reranker.fit else first.fit
    if not all(map(callable, fitted)):
        raise own_code.complaint(maker, "it must return a function from a Pool to a Pool")
    checked: list[Rerank] = [_Checked(rerank, type(first)) for rerank in fitted]
    own_code.require_sendable(checked, maker)
    return checked


def guarantee_of(step: Reranker, catalogue: Catalogue, k: int) -> Callable[[Ragged], Array] | None:
    """The step's test of its promise. If it is a user's, an exception in it names their line."""
    falls_short, kind = supervised(step, lambda x: x.guarantee(catalogue, k)), type(step)
    if falls_short is None or not step.is_own_code:
        return falls_short

    def checked(lists: Ragged) -> Array:
        with own_code.blaming(kind):
            missed = np.asarray(falls_short(lists), bool)
        if missed.shape != (lists.size,):
            raise own_code.complaint(falls_short, "it must return a flag for each list")
        return missed

    return checked


@dataclass(frozen=True)
class _Checked:
    rerank: Rerank
    kind: type

    def __call__(self, pool: Pool) -> Pool:
        # Other chains share the pool, so the re-ranker gets arrays that it may change.
        items = pool.items.with_values(pool.items.values.copy())
        own = Pool(
            items,
            pool.scores.copy(),
            pool.depth.copy(),
            pool.origins.copy(),
            pool.block.without_truth(),
        )
        with own_code.blaming(self.kind):
            result = self.rerank(own)
        if fault := _fault(result, pool):
            raise own_code.complaint(self.rerank, fault)
        return replace(result, scores=result.scores.astype(np.float64), block=pool.block)


def _fault(result: object, given: Pool) -> str | None:
    if not isinstance(result, Pool):
        return f"it returned {type(result).__name__}, but must return a Pool"
    items, count = result.items, len(result.items.values)
    if items.size != given.items.size or np.shape(result.depth) != (items.size,):
        return f"it returned {items.size} users for {given.items.size}"
    if not isinstance(result.scores, np.ndarray) or result.scores.shape != (count,):
        return f"its scores have the shape {np.shape(result.scores)}, but must have {(count,)}"
    if not np.isfinite(result.scores).all():
        return "it returned scores that are NaN or infinite"
    pairs, offered = items.pair_keys(), given.items.pair_keys()
    if not np.isin(pairs, offered).all() or (result.depth > items.lengths).any():
        return "it gave a user an item that was not among their candidates"
    return "it gave a user an item twice" if len(np.unique(pairs)) < count else None
