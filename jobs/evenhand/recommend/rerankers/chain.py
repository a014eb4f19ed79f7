"""Fits chains of re-rankers, and runs them on blocks of candidates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from evenhand import own_code
from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import Needs, Reranker, Reserves
from evenhand.recommend.rerankers.checked import fit_checked, guarantee_of, supervised
from evenhand.recommend.rerankers.pool import Pool, Rerank
from evenhand.settings import ByType
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


# The keys of a chain's steps, from the first.
Path = tuple[str, ...]


@dataclass(frozen=True)
class Candidates:
    """All users' rows of `tables.CANDIDATES`, on Spark or in one block."""

    rows: DataFrame | Block
    catalogue: Catalogue
    k: int
    # About how many candidates the users have together.
    size: int = 0


@dataclass(frozen=True)
class Chains:
    """Several chains, fitted and ready to be sent to the executors."""

    paths: Sequence[Path]
    # The last step of each path, and of each beginning of one.
    reranks: Mapping[Path, Rerank]

    @staticmethod
    def fit(chains: Iterable[Chain], candidates: Candidates) -> Chains:
        """Fits the chains one position at a time, since a step may need its input to be fitted.

        A step is fitted once, however many chains start with the same steps up to it.
        """
        chains = [active(chain) for chain in chains]
        paths = [tuple(step.key for step in chain) for chain in chains]
        reranks: dict[Path, Rerank] = {}
        for position in range(max(map(len, chains), default=0)):
            by_class: dict[type[Reranker], dict[Path, Reranker]] = {}
            for chain, path in zip(chains, paths, strict=True):
                for step in chain[position : position + 1]:
                    by_class.setdefault(type(step), {})[path[: position + 1]] = step
            for steps in by_class.values():
                before = Chains([path[:-1] for path in steps], dict(reranks))
                fitted = fit_checked(list(steps.values()), before, candidates)
                reranks |= dict(zip(steps, fitted, strict=True))
        return Chains(paths, reranks)

    def pools(self, block: Block) -> Iterator[Pool]:
        """Runs each chain on a block. Each reuses the steps that it shares with the one before."""
        trail: dict[Path, Pool] = {(): Pool.of(block)}
        for path in self.paths:
            trail = {done: pool for done, pool in trail.items() if path[: len(done)] == done}
            for end in range(len(trail), len(path) + 1):
                trail[path[:end]] = self.reranks[path[:end]](trail[path[: end - 1]])
            yield trail[path]


def active(chain: Chain) -> Chain:
    """The steps that are on. One that still has its budget was given no strength, so it is off."""
    return tuple(step for step in chain if not step.has_budget())


def reserves(steps: Iterable[Reranker], catalogue: Catalogue, k: int) -> Reserves:
    """The reserves that satisfy all these steps at once."""
    asked = [_reserves_of(step, catalogue, k) for step in steps]
    distinct = {mask.tobytes(): mask for own in asked for mask in own.groups.values()}
    groups = {str(number): mask for number, mask in enumerate(distinct.values())}
    return Reserves(groups, max((own.each for own in asked), default=0))


def guarantee_checks(chain: Chain, catalogue: Catalogue, k: int) -> list[Callable[[Ragged], Array]]:
    """For each step that makes a promise, a function that marks the lists that break it."""
    return list(filter(None, (guarantee_of(step, catalogue, k) for step in active(chain))))


def chain_warnings(chain: Chain, catalogue: Catalogue, k: int, missed: int = 0) -> list[str]:
    found = (supervised(step, lambda x: x.warnings(catalogue, k, missed)) for step in active(chain))
    return list(dict.fromkeys(text for texts in found for text in texts))


def protected_items(
    chains: Mapping[str, Chain], labels: Sequence[str], catalogue: Catalogue, k: int
) -> dict[str, Array]:
    """The items that `demographic_disparity` is about, by label. Elsewhere they are the tail.

    For the lists of a chain, they are those of its last step that protects any. Other labels, and
    chains that only begin another, are there for comparison, so they follow the rest if all agree.
    """

    def protected_by(chain: Chain) -> Array:
        for step in reversed(chain):
            if groups := _reserves_of(step, catalogue, k).groups:
                return np.asarray(np.logical_or.reduce(list(groups.values())))
        return catalogue.tail

    paths = {label: tuple(step.key for step in chain) for label, chain in chains.items() if chain}
    beginnings = {path[:end] for path in paths.values() for end in range(len(path))}
    masks = {label: protected_by(chains[label]) for label in paths}
    whole = [masks[label] for label, path in paths.items() if path not in beginnings]
    if whole and all(np.array_equal(whole[0], mask) for mask in whole):
        return dict.fromkeys(labels, whole[0])
    return masks


def _reserves_of(step: Reranker, catalogue: Catalogue, k: int) -> Reserves:
    return supervised(step, lambda x: x.reserves(catalogue, k))


MAX_STEPS = 8


Chain = tuple[Reranker, ...]


def _is_a_chain(chain: Chain) -> Chain:
    if len(chain) > MAX_STEPS:
        raise ValueError(f"a chain has at most {MAX_STEPS} steps")
    if sum(step.has_budget() for step in chain) > 1:
        raise ValueError("only one step may take max_ndcg_loss, which covers the whole chain")
    for name, count in Counter(step.type for step in chain if step.only_once).items():
        if count > 1:
            raise ValueError(f"a chain has at most one {name} step")
    return chain


def check_steps(steps: Iterable[Reranker], k: int) -> None:
    """Raises ValueError if a step cannot make lists of k, and finds a user's mistakes early."""
    for step in steps:
        with own_code.blaming(type(step), but=ValueError):
            step.check(k)
        if step.is_own_code:
            _check_declarations(step)


def _check_declarations(step: Reranker) -> None:
    with own_code.blaming(type(step)):
        needs = step.needs()
    if not isinstance(needs, Needs):
        raise own_code.complaint(step.needs, "it must return a Needs")
    if not step.has_budget():
        return
    between = [] if step.moves_in_jumps else [(a + b) / 2 for a, b in pairwise(step.ladder)]
    for strength in (*step.ladder, *between):
        try:
            step.at(strength)
        except ValueError:
            fault = f"a budget may choose {step.strength_name}={strength:g}, which it refuses"
            advice = "; set moves_in_jumps = True" if strength in between else ""
            raise own_code.complaint(type(step), fault + advice) from None


AnyChain = Annotated[tuple[Annotated[Reranker, ByType()], ...], AfterValidator(_is_a_chain)]


def adjustable_position(chain: Chain) -> int:
    """The position of the step that a strength is meant for: the budgeted one, or the first."""
    return next((at for at, step in enumerate(chain) if step.has_budget()), 0)


def with_strength(
    chain: Chain, strength: float | None = None, max_ndcg_loss: float | None = None
) -> Chain:
    """Gives the chain's `adjustable` step this strength or this budget.

    Raises ValueError, as pydantic does, if the chain cannot take it.
    """
    if strength is None and max_ndcg_loss is None:
        return chain
    if not chain:
        raise ValueError("the pipeline has no re-ranker to set a strength for")
    at = adjustable_position(chain)
    return (*chain[:at], chain[at].at(strength, max_ndcg_loss), *chain[at + 1 :])
