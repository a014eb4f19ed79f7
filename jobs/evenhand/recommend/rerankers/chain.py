"""Fits chains of re-rankers, and runs them on blocks of candidates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import Chain, Reranker, Reserves
from evenhand.recommend.rerankers.checked import fit_checked, guarantee_of, supervised
from evenhand.recommend.rerankers.pool import Pool, Rerank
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
