"""A chain is a recipe's re-rankers, in order. This checks chains, fits them and asks them things.

A custom re-ranker is called only from here, so that its mistakes name its file and line.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, TypeVar

from pydantic import AfterValidator

from evenhand import own_code
from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import (
    Candidates,
    Chains,
    GuaranteeCheck,
    Needs,
    Pool,
    Rerank,
    Reranker,
    Reserves,
    StepKeys,
)
from evenhand.settings import ByType
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

MAX_STEPS = 8

Chain = tuple[Reranker, ...]
T = TypeVar("T")


# Settings


def _is_a_chain(chain: Chain) -> Chain:
    if len(chain) > MAX_STEPS:
        raise ValueError(f"a chain has at most {MAX_STEPS} steps")
    if sum(step.has_budget() for step in chain) > 1:
        raise ValueError("only one step may take max_ndcg_loss, which covers the whole chain")
    for name, count in Counter(step.type for step in chain if step.only_once).items():
        if count > 1:
            raise ValueError(f"a chain has at most one {name} step")
    return chain


AnyChain = Annotated[tuple[Annotated[Reranker, ByType()], ...], AfterValidator(_is_a_chain)]


def check_steps(steps: Iterable[Reranker], k: int) -> None:
    """Raises ValueError if a step cannot make lists of k, and checks custom steps."""
    for step in steps:
        with own_code.locating_errors(type(step), but=ValueError):
            step.check(k)
        if step.is_own_code:
            _check_declarations(step)


def adjustable_position(chain: Chain) -> int:
    """Returns the position of the step that a strength is for: the budgeted one, or the first."""
    return next((position for position, step in enumerate(chain) if step.has_budget()), 0)


def with_strength(
    chain: Chain, strength: float | None = None, max_ndcg_loss: float | None = None
) -> Chain:
    """Gives the step at the chain's `adjustable_position` this strength or this budget.

    Raises:
        ValueError: The chain is empty, or that step cannot take the value.
    """
    if strength is None and max_ndcg_loss is None:
        return chain
    if not chain:
        raise ValueError("the pipeline has no re-ranker to set a strength for")
    at = adjustable_position(chain)
    return (*chain[:at], chain[at].with_strength(strength, max_ndcg_loss), *chain[at + 1 :])


def active_steps(chain: Chain) -> Chain:
    """Returns the steps that are on. One whose budget bought no strength keeps it, and is off."""
    return tuple(step for step in chain if not step.has_budget())


# Fitting


def fit_chains(chains: Iterable[Chain], candidates: Candidates) -> Chains:
    """Fits chains one position at a time, since a step may need to see its input.

    A step is fitted once, however many chains start with the same steps up to it. The steps of one
    class at one position are fitted together.
    """
    chains = [active_steps(chain) for chain in chains]
    paths = [tuple(step.key for step in chain) for chain in chains]
    fitted_steps: dict[StepKeys, Rerank] = {}
    for position in range(max(map(len, chains), default=0)):
        by_class: dict[type[Reranker], dict[StepKeys, Reranker]] = {}
        for chain, path in zip(chains, paths, strict=True):
            if position < len(chain):
                step = chain[position]
                by_class.setdefault(type(step), {})[path[: position + 1]] = step
        for steps in by_class.values():
            before = Chains([path[:-1] for path in steps], dict(fitted_steps))
            fitted = _fit_steps(list(steps.values()), before, candidates)
            fitted_steps |= dict(zip(steps, fitted, strict=True))
    return Chains(paths, fitted_steps)


def reserves(steps: Iterable[Reranker], catalogue: Catalogue, k: int) -> Reserves:
    """Returns the reserves that satisfy all these steps at once."""
    by_step = [_reserves_of(step, catalogue, k) for step in steps]
    distinct = {mask.tobytes(): mask for asked in by_step for mask in asked.groups.values()}
    groups = {str(number): mask for number, mask in enumerate(distinct.values())}
    return Reserves(groups, max((asked.each for asked in by_step), default=0))


def guarantee_checks(chain: Chain, catalogue: Catalogue, k: int) -> list[GuaranteeCheck]:
    """Returns, for each step that makes a promise, the function that flags lists that break it."""
    checks = (_guarantee_of(step, catalogue, k) for step in active_steps(chain))
    return [check for check in checks if check is not None]


def chain_warnings(chain: Chain, catalogue: Catalogue, k: int, missed: int = 0) -> list[str]:
    """Returns the steps' warnings, given that `missed` lists broke the chain's guarantees."""
    by_step = (_call(step, step.warnings, catalogue, k, missed) for step in active_steps(chain))
    return list(dict.fromkeys(text for texts in by_step for text in texts))


def protected_items(
    chains: Mapping[str, Chain], labels: Sequence[str], catalogue: Catalogue, k: int
) -> dict[str, Array]:
    """Returns, by label, a mask of the items that `demographic_disparity` is about.

    For a chain's lists, they are the groups of its last step that has `reserves`, or else the long
    tail. The other `labels`, and chains that only begin another, are there for comparison, so they
    get the same items if all whole chains agree.
    """

    def protected_by(chain: Chain) -> Array:
        for step in reversed(chain):
            if groups := _reserves_of(step, catalogue, k).groups:
                return np.asarray(np.logical_or.reduce(list(groups.values())))
        return catalogue.tail

    paths = {label: tuple(step.key for step in chain) for label, chain in chains.items() if chain}
    beginnings = {path[:end] for path in paths.values() for end in range(len(path))}
    masks = {label: protected_by(chains[label]) for label in paths}
    of_whole_chains = [masks[label] for label, path in paths.items() if path not in beginnings]
    if of_whole_chains and all(np.array_equal(of_whole_chains[0], x) for x in of_whole_chains):
        return dict.fromkeys(labels, of_whole_chains[0])
    return masks


# Calling steps, and checking the custom ones


def _call(step: Reranker, method: Callable[..., T], *arguments: object) -> T:
    """Calls a step's method. If the step is custom, an exception names its file and line."""
    if not step.is_own_code:
        return method(*arguments)
    own_code.send_with_its_code(type(step))
    with own_code.locating_errors(type(step)):
        return method(*arguments)


def _reserves_of(step: Reranker, catalogue: Catalogue, k: int) -> Reserves:
    return _call(step, step.reserves, catalogue, k)


def _guarantee_of(step: Reranker, catalogue: Catalogue, k: int) -> GuaranteeCheck | None:
    check, step_class = _call(step, step.guarantee, catalogue, k), type(step)
    if check is None or not step.is_own_code:
        return check

    def checked(lists: Ragged) -> Array:
        with own_code.locating_errors(step_class):
            missed = np.asarray(check(lists), bool)
        if missed.shape != (lists.size,):
            raise own_code.error_about(check, "it must return a flag for each list")
        return missed

    return checked


def _fit_steps(steps: Sequence[Reranker], before: Chains, candidates: Candidates) -> list[Rerank]:
    """Fits steps of one class. A custom class gets no held-out items, and has its pools checked."""
    first, rows = steps[0], candidates.rows
    if not first.is_own_code:
        return first.fit_all(steps, before, candidates)
    rows = rows.without_truth() if isinstance(rows, Block) else rows.drop("truth")
    fitted = _call(first, first.fit_all, steps, before, replace(candidates, rows=rows))
    if not isinstance(fitted, Sequence) or len(fitted) != len(steps):
        raise own_code.error_about(first.fit_all, "it must return a function for each step")
    overridden = first.fit_all if type(first).fit is Reranker.fit else first.fit
    if not all(map(callable, fitted)):
        raise own_code.error_about(overridden, "it must return a function from a Pool to a Pool")
    checked: list[Rerank] = [_CheckedRerank(rerank, type(first)) for rerank in fitted]
    own_code.require_sendable(checked, overridden)
    return checked


@dataclass(frozen=True)
class _CheckedRerank:
    """Runs a fitted custom step, and checks its result before anything else relies on it."""

    rerank: Rerank
    step_class: type

    def __call__(self, pool: Pool) -> Pool:
        # Other chains share the pool, so the step gets arrays that it may change.
        copy = Pool(
            pool.items.with_values(pool.items.values.copy()),
            pool.scores.copy(),
            pool.depth.copy(),
            pool.origins.copy(),
            pool.block.without_truth(),
        )
        with own_code.locating_errors(self.step_class):
            result = self.rerank(copy)
        if fault := _fault_in(result, pool):
            raise own_code.error_about(self.rerank, fault)
        return replace(result, scores=result.scores.astype(np.float64), block=pool.block)


def _fault_in(result: object, before: Pool) -> str | None:
    """Returns what is wrong with a step's result, or None if nothing is."""
    if not isinstance(result, Pool):
        return f"it returned {type(result).__name__}, but must return a Pool"
    items, count = result.items, len(result.items.values)
    if items.size != before.items.size or np.shape(result.depth) != (items.size,):
        return f"it returned {items.size} users for {before.items.size}"
    if not isinstance(result.scores, np.ndarray) or result.scores.shape != (count,):
        return f"its scores have the shape {np.shape(result.scores)}, but must have {(count,)}"
    if not np.isfinite(result.scores).all():
        return "it returned scores that are NaN or infinite"
    pairs = items.pair_keys()
    if not np.isin(pairs, before.items.pair_keys()).all() or (result.depth > items.lengths).any():
        return "it gave a user an item that was not among their candidates"
    return "it gave a user an item twice" if len(np.unique(pairs)) < count else None


def _check_declarations(step: Reranker) -> None:
    """Checks a custom step's `needs`, and that it accepts any strength that a budget may choose."""
    with own_code.locating_errors(type(step)):
        needs = step.needs()
    if not isinstance(needs, Needs):
        raise own_code.error_about(step.needs, "it must return a Needs")
    if not step.has_budget():
        return
    between = [] if step.moves_in_jumps else [(a + b) / 2 for a, b in pairwise(step.ladder)]
    for strength in (*step.ladder, *between):
        try:
            step.with_strength(strength)
        except ValueError:
            fault = f"a budget may choose {step.strength_name}={strength:g}, which it refuses"
            advice = "; set moves_in_jumps = True" if strength in between else ""
            raise own_code.error_about(type(step), fault + advice) from None
