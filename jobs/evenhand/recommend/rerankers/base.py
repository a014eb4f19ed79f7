"""What a re-ranker is: the base class `Reranker`, and all that it is given and returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from evenhand import own_code
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.settings import Signal
from evenhand.deferred import njit, np
from evenhand.models.base import Model
from evenhand.settings import Component, Share
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

RERANKERS = {
    "eqnet": "evenhand.recommend.rerankers.eqnet:EqNet",
    "fair": "evenhand.recommend.rerankers.fair:Fair",
    "prices": "evenhand.recommend.rerankers.prices:Prices",
    "xquad": "evenhand.recommend.rerankers.xquad:XQuad",
    "calibrated": "evenhand.recommend.rerankers.calibrated:Calibrated",
    "by_model": "evenhand.recommend.rerankers.by_model:ByModel",
}

Weight = Annotated[float, Field(ge=0, le=1)]


class Reranker(Component):
    """Reorders each user's candidates. A subclass's fields are its settings.

    Only `fit` is required. A step may reorder and drop candidates, but not add any. The order
    counts, not the scores, and after the last step each user's first k candidates are the list.

    Attributes:
        explanation: What it does, in plain words, for the readers of the report.
        strength_name: The setting that says how hard it pushes. Its default should be a gentle one.
        ladder: Values for that setting, from weak to strong. With these two, `max_ndcg_loss` may be
            given in place of the setting.
        moves_in_jumps: Whether a budget may choose only the ladder's own values, because one
            between two of them is not allowed, or may cost as much as the stronger.
        costs_in_proportion: Whether half the strength costs about half the accuracy, and that
            about as much as the model's scores lead one to expect. It steadies a budget's choice.
        only_once: Whether a chain may have only one step of this type.
        settings_in_title: The settings that its `title` includes, since they make it another
            method.

    Example:
        >>> class TailBonus(Reranker):
        ...     bonus: float = 0.5
        ...
        ...     def fit(self, catalogue, k):
        ...         bonuses = self.bonus * catalogue.tail
        ...
        ...         def rerank(pool):
        ...             scores = pool.scores + bonuses[pool.items.values]
        ...             return pool.with_scores(scores).by_score()
        ...
        ...         return rerank
        >>> import pandas as pd
        >>> catalogue = Catalogue(pd.DataFrame({"tail": [False, False, True]}), 1, 3)
        >>> items, scores = Ragged.from_rows([[0, 1, 2]]), Ragged.from_rows([[1, 0.6, 0.4]], float)
        >>> pool = Pool.of(Block.of({"items": items, "scores": scores, "depth": items.lengths}))
        >>> TailBonus().fit(catalogue, k=2)(pool).top(2).items.tolist()
        [[0, 2]]
    """

    built_in = RERANKERS

    strength_name: ClassVar[str] = ""
    ladder: ClassVar[tuple[float, ...]] = ()
    moves_in_jumps: ClassVar[bool] = False
    costs_in_proportion: ClassVar[bool] = False
    only_once: ClassVar[bool] = False
    settings_in_title: ClassVar[tuple[str, ...]] = ()

    max_ndcg_loss: Share | None = None
    """An accuracy budget in place of the step's strength, such as 0.02 for 2%. It is the share of
    nDCG that the whole chain may cost, against the model's own lists. Users who get only the
    fallback do not count, nor do the merchandising rules. Each run finds the strength anew on
    a validation split, which costs one more training. One step of a chain may have a budget."""

    # What a subclass implements

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        """Prepares the step on the driver.

        Args:
            catalogue: The fold's items, with the signals and columns that the step `needs`.
            k: The length of a finished list.

        Returns:
            The function that turns the `Pool` of a block of users into another. It is sent to the
            executors, so it may hold arrays but no DataFrame.
        """
        raise own_code.error_about(type(self), "it needs a method fit(self, catalogue, k)")

    @classmethod
    def fit_all(cls, steps: Sequence[Self], before: Chains, candidates: Candidates) -> list[Rerank]:
        """Prepares several steps of this class at once, such as the strengths that a budget tries.

        Override this in place of `fit` if the re-ranker must see all users' candidates first.

        Args:
            steps: The steps to fit.
            before: What comes before each step. On a block of `candidates.rows`, the nth pool of
                `before.pools(block)` is the input of `steps[n]`.
            candidates: All users' candidates.

        Returns:
            A function for each step, as `fit` returns it.
        """
        return [step.fit(candidates.catalogue, candidates.k) for step in steps]

    def needs(self) -> Needs:
        """Returns what the step reads besides the candidates. By default, that is nothing."""
        return Needs()

    def reserves(self, catalogue: Catalogue, k: int) -> Reserves:
        """Returns the groups of items of which it needs some among every user's candidates.

        They must not depend on the strength, since all strengths share one table of candidates.

        Args:
            catalogue: The fold's items.
            k: The length of a finished list.
        """
        return Reserves()

    def guarantee(self, catalogue: Catalogue, k: int) -> GuaranteeCheck | None:
        """Returns the test of what the step promises of every list, or None if it promises nothing.

        Args:
            catalogue: The fold's items.
            k: The length of a finished list.

        Returns:
            A function that takes finished lists, and flags each list that breaks the promise.
        """
        return None

    def warnings(self, catalogue: Catalogue, k: int, missed: int) -> list[str]:
        """Returns sentences for the run to show.

        Args:
            catalogue: The fold's items.
            k: The length of a finished list.
            missed: How many lists the chain's guarantees have flagged.
        """
        return []

    def check(self, k: int) -> None:
        """Refuses settings that cannot work, when the pipeline file is read.

        Args:
            k: The length of a finished list.

        Raises:
            ValueError: The step cannot make lists of k items.
        """

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """Returns its entries in the grid that `evenhand compare` tries if the file has none."""
        return [{cls.strength_name: cls.ladder}]

    @property
    def title(self) -> str:
        """What the report calls it."""
        return type(self).__name__

    # Its strength and its budget

    @property
    def strength(self) -> Any:
        """The value of its `strength_name`. None if it has none, or a budget is yet to choose."""
        return self.model_dump().get(self.strength_name)

    def has_budget(self) -> bool:
        """Whether it has a budget in place of a strength. It is off until it gets a strength."""
        return self.max_ndcg_loss is not None

    def with_strength(
        self, strength: float | None = None, max_ndcg_loss: float | None = None
    ) -> Self:
        """Returns a copy with that strength or that budget. With neither, it has its default."""
        if not self.strength_name:
            raise ValueError(f"{self.type} has no strength to set")
        changes = {self.strength_name: strength, "max_ndcg_loss": max_ndcg_loss}
        return self.model_validate(dict(self) | {f"{self.strength_name}_": None} | changes)

    @property
    def always_stated(self) -> tuple[str, ...]:
        return (
            "type",
            *self.settings_in_title,
            *(() if self.has_budget() else (self.strength_name,)),
        )

    @model_validator(mode="before")
    @classmethod
    def _has_a_strength_or_a_budget(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        # Python spells the setting `lambda` with an underscore.
        spellings = (cls.strength_name, f"{cls.strength_name}_")
        settings = {k: v for k, v in settings.items() if v is not None or k not in spellings}
        if settings.get("max_ndcg_loss") is not None:
            if not (cls.strength_name and cls.ladder):
                raise ValueError("max_ndcg_loss needs a class with a strength_name and a ladder")
            if settings.keys() & spellings:
                raise ValueError(
                    f"max_ndcg_loss finds {cls.strength_name}, so set only one of them"
                )
        return settings

    @model_serializer(mode="wrap")
    def _without_an_unchosen_strength(
        self, dump: SerializerFunctionWrapHandler, options: SerializationInfo
    ) -> Any:
        settings = dump(self)
        if self.has_budget():
            settings[self.strength_name] = None
        return {k: v for k, v in settings.items() if v is not None or not options.exclude_none}


@dataclass(frozen=True)
class Needs:
    """What a re-ranker reads besides the candidates, so that a run can have it ready.

    Attributes:
        signals: Measures of popularity, "popcount" or "pagerank". Each becomes a column of
            `catalogue.items`.
        models: Further models to fit. `pool.scores_by(model)` gives their scores of the candidates.
        columns: Columns of the items file, for `catalogue.column(name)`.
        histories: Whether it has nothing to go by for a user without training events.
    """

    signals: Sequence[Signal] = ()
    models: Sequence[Model] = ()
    columns: Sequence[str] = ()
    histories: bool = False


@dataclass(frozen=True)
class Reserves:
    """Asks for further candidates past `depth`, until each user has enough of some groups of items.

    Attributes:
        groups: For each group's name, a mask of the catalogue's items. `demographic_disparity`
            counts these as the protected items.
        each: How many items of every group a user's candidates should hold.
    """

    groups: Mapping[str, Array] = field(default_factory=dict)
    each: int = 0


@dataclass(frozen=True)
class Pool:
    """What passes down a chain: the candidates of a block of users, in their present order.

    A *place* is an index into `items.values`.

    Attributes:
        items: Each user's candidates, best first.
        scores: The score at each place.
        depth: How many of each user's candidates are in play. The rest are `Reserves`.
        origins: For each place, where its candidate is in the array columns of `block`.
        block: The users, with the columns `user` and `history`.

    Example:
        >>> items, scores = Ragged.from_rows([[7, 8, 9]]), Ragged.from_rows([[1, 5, 2]], float)
        >>> pool = Pool.of(Block.of({"items": items, "scores": scores, "depth": items.lengths}))
        >>> pool.by_score().items.tolist(), pool.by_score().relevance().tolist()
        ([[8, 9, 7]], [1.0, 0.25, 0.0])
        >>> pool.selected(np.array([[2, 0, -1]])).items.tolist()
        [[9, 7]]
    """

    items: Ragged
    scores: Array
    depth: Array
    origins: Array
    block: Block

    @staticmethod
    def of(block: Block) -> Pool:
        """Returns the pool with which a chain starts, from a block of `tables.CANDIDATES`."""
        items = block.ragged("items")
        return Pool(
            items=items.with_values(items.values.astype(np.int32)),
            scores=block.ragged("scores").values.astype(np.float64),
            depth=np.minimum(block["depth"], items.lengths),
            origins=np.arange(len(items.values)),
            block=block,
        )

    def with_scores(self, scores: Array) -> Pool:
        """Returns the pool with another score at each place, in the same order."""
        return replace(self, scores=scores)

    def boosted(self, factors: Array) -> Pool:
        """Returns the pool with each score raised by its item's factor, in the same order.

        A score that is not positive is divided by the factor, so that a boost always lifts an item.
        """
        scores, by_place = self.scores, factors[self.items.values]
        return self.with_scores(np.where(scores > 0, scores * by_place, scores / by_place))

    def by_score(self) -> Pool:
        """Sorts the candidates in play, best first and ties by id. Reserves keep their order."""
        places = _score_order(self.items, self.scores, self.depth)
        return self.arranged(self.items.with_values(places), self.depth)

    def top(self, k: int) -> Pool:
        """Returns the pool with only each user's first k candidates in play."""
        ranks = np.arange(k)
        places = self.items.offsets[:-1, None] + ranks
        return self.selected(np.where(ranks < self.depth[:, None], places, -1))

    def selected(self, places: Array) -> Pool:
        """Returns the pool with only some candidates, and no reserves.

        Args:
            places: A users × k matrix of places, in the new order. Short rows end in -1.
        """
        kept = Ragged.from_padded(places, places >= 0)
        return self.arranged(kept, kept.lengths)

    def arranged(self, places: Ragged, depth: Array) -> Pool:
        """Returns the pool with each user's candidates at `places`, and `depth` of them in play."""
        at = places.values
        items = places.with_values(self.items.values[at])
        return Pool(items, self.scores[at], depth, self.origins[at], self.block)

    def relevance(self) -> Array:
        """Returns the scores scaled for each user, from 1 for the best to 0 for the last in play.

        The pool must be sorted `by_score`.
        """
        has_any = self.depth > 0
        firsts, lengths = self.items.offsets[:-1][has_any], self.items.lengths[has_any]
        best, worst = self.scores[firsts], self.scores[firsts + self.depth[has_any] - 1]
        spread = np.where(best > worst, best - worst, 1)
        return (self.scores - np.repeat(worst, lengths)) / np.repeat(spread, lengths)

    def scores_by(self, model: Model) -> Array:
        """Returns the score at each place under a model that the step `needs`; -inf for none."""
        return self.block.ragged(f"scores_{model.key}").values[self.origins]


# A fitted step.
Rerank = Callable[[Pool], Pool]
# Takes finished lists, and flags each that breaks a step's promise.
GuaranteeCheck = Callable[[Ragged], Array]
# The keys of a chain's steps, from the first.
StepKeys = tuple[str, ...]


@dataclass(frozen=True)
class Candidates:
    """All users' candidates, for a re-ranker that overrides `fit_all`.

    Attributes:
        rows: A row of `tables.CANDIDATES` for each user, on Spark or in one block.
        catalogue: The fold's items.
        k: The length of a finished list.
        size: About how many candidates the users have together.
    """

    rows: DataFrame | Block
    catalogue: Catalogue
    k: int
    size: int = 0


@dataclass(frozen=True)
class Chains:
    """Several chains that `chain.fit_chains` has fitted, ready to be sent to the executors.

    Attributes:
        paths: The keys of each chain's steps.
        fitted_steps: For each path, and each beginning of one, its last step.
    """

    paths: Sequence[StepKeys]
    fitted_steps: Mapping[StepKeys, Rerank]

    def pools(self, block: Block) -> Iterator[Pool]:
        """Runs each chain on a block of candidates, and yields the pool that it leaves.

        A chain reuses the results of the first steps that it shares with the chain before it.
        """
        results: dict[StepKeys, Pool] = {(): Pool.of(block)}
        for path in self.paths:
            results = {done: pool for done, pool in results.items() if path[: len(done)] == done}
            for end in range(len(results), len(path) + 1):
                results[path[:end]] = self.fitted_steps[path[:end]](results[path[: end - 1]])
            yield results[path]


@njit(cache=True)
def _score_order(items: Ragged, scores: Array, depth: Array) -> Array:
    places = np.arange(len(scores))
    spare = np.empty(len(scores), np.int64)
    for user in range(len(depth)):
        first = items.offsets[user]
        _sort(places, spare, first, first + depth[user], scores, items.values)
    return places


@njit(cache=True)
def _sort(places: Array, spare: Array, first: int, end: int, scores: Array, ids: Array) -> None:
    """A bottom-up merge sort, which has little to do on rows that are nearly in order."""
    width = 1
    while first + width < end:
        for start in range(first, end - width, 2 * width):
            middle, stop = start + width, min(start + 2 * width, end)
            if not _precedes(places[middle], places[middle - 1], scores, ids):
                continue
            for at in range(start, middle):
                spare[at] = places[at]
            left, right = start, middle
            while left < middle and right < stop:
                from_right = _precedes(places[right], spare[left], scores, ids)
                places[left + right - middle] = places[right] if from_right else spare[left]
                right += from_right
                left += not from_right
            for at in range(left, middle):
                places[at + right - middle] = spare[at]
        width *= 2


@njit(cache=True, inline="always")
def _precedes(one: int, other: int, scores: Array, ids: Array) -> bool:
    if scores[one] == scores[other]:
        return ids[one] < ids[other]
    return scores[one] > scores[other]
