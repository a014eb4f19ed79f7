"""What a model learns from, and what it gives back."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from evenhand import limits, own_code
from evenhand.config.models import Input, Model
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.exclusions import Exclusions
from evenhand.deferred import np, sparse
from evenhand.errors import InputError
from evenhand.models.own_models import CheckedScorer
from evenhand.spark.blocks import Block, in_one_task, never_broadcast
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from evenhand.models.auto.account import Diagnostics

T = TypeVar("T")
INPUT_COLUMNS: dict[Input, str] = {
    "binary": "history_weights",
    "counts": "counts",
    "value": "values",
}


@runtime_checkable
class Scorer(Protocol):
    """Scores users on the executors. It is sent there, so it may hold arrays but no DataFrame."""

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        """A new users × items matrix of floats, with -inf where the model has no opinion.

        The caller applies the rules. A scorer whose formula ranges over the candidates can call
        `exclude` on such a matrix, which sets what the rules forbid to -inf.
        """
        ...


@dataclass(frozen=True)
class Fitted:
    """A scorer, and what else a model has learnt."""

    scorer: Scorer
    # State too large to broadcast, keyed by `user`. Its columns appear in the scorer's blocks.
    per_user: tuple[DataFrame, ...] = ()
    # Stored with the version. Row r of an array belongs to user or item number r, and a DataFrame
    # has `number` and `factors`. A `FactorScorer` needs no table of the users'.
    user_factors: Array | DataFrame | None = None
    item_factors: Array | None = None
    # Set where the product of the factors predicts a rating, which lies in this range.
    value_range: tuple[float, float] | None = None
    # Set by `auto`: what it did, and why.
    diagnostics: Diagnostics | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the DataFrames behind, since a user's scorer may take a `Fitted` along."""
        factors = self.user_factors if isinstance(self.user_factors, np.ndarray) else None
        return vars(self) | {"per_user": (), "user_factors": factors}


@dataclass(frozen=True)
class Window:
    """An earlier fold. Its `truth` is a stretch of the training events of the folds after it."""

    training: Training
    # Says what the rules forbid to a block of its users.
    exclusions: Callable[[Block], Exclusions]


@dataclass(frozen=True)
class Training:
    """What a model learns from: one fold's training events.

    `histories` follows `tables.HISTORIES`, and its users are numbered from 0 to `users` - 1.
    """

    histories: DataFrame
    catalogue: Catalogue
    users: int
    # The instant at which the events end, in microseconds. None for a log without times.
    now: int | None = None
    # Whether the rules allow items that the user has seen.
    repeats: bool = False
    # Goes back through these events, newest first, in the steps of the split.
    windows: Callable[[], Iterable[Window]] = tuple
    # Gives the test fold's training, whose choices between methods this one follows so that what
    # is published is what was measured. None for the test fold itself, and where there is none.
    test_training: Callable[[], Training | None] = lambda: None
    _fitted: dict[str, Fitted] = field(default_factory=dict, init=False, repr=False)
    _found: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def pairs(self) -> int:
        """The number of distinct user-item pairs."""
        return int(self.catalogue.pop.sum())

    def fit(self, model: Model) -> Fitted:
        """Fits the model on these events, unless an equal one has been fitted already."""
        if model.key not in self._fitted:
            found = self._fit_own(model) if model.is_own_code else model.fit(self)
            self._fitted[model.key] = found if isinstance(found, Fitted) else Fitted(found)
        return self._fitted[model.key]

    def cached(self, name: str, compute: Callable[[], T]) -> T:
        """Computes something small from these events, unless that has been done under this name."""
        if name not in self._found:
            self._found[name] = compute()
        found: T = self._found[name]
        return found

    def release_models(self, but: Collection[str] = ()) -> None:
        """Frees the fitted models, except those with these keys."""
        for key in self._fitted.keys() - but:
            del self._fitted[key]

    def matrix(self, input_: Input = "binary") -> sparse.csr_array:
        """All training events as one users × items matrix on the driver, for a log that fits."""
        if self.pairs > limits.MAX_MATRIX_PAIRS:
            raise InputError(
                f"training.matrix() holds at most {limits.MAX_MATRIX_PAIRS:,} user-item pairs, and "
                f"there are {self.pairs:,}; learn from training.histories on Spark."
            )
        shape = self.users, self.catalogue.size

        def whole(block: Block) -> sparse.csr_array:
            rows = interaction_matrix(block, input_, shape[1]).tocoo()
            return sparse.csr_array((rows.data, (block["user"][rows.row], rows.col)), shape)

        return in_one_task(self.interactions(input_), whole)

    def interactions(self, input_: Input) -> DataFrame:
        """The columns that `interaction_matrix` reads. Held-out items are not among them."""
        numbers = input_columns(input_, self.histories.columns)
        return select_columns(self.histories, "user", "history", *numbers)

    def _fit_own(self, model: Model) -> Fitted:
        """Fits a user's model without the held-out items, and has its scores checked."""
        held_out = [name for name in self.histories.columns if name.startswith("truth")]
        blind = replace(self, histories=self.histories.drop(*held_out))
        blind._fitted.update(self._fitted)
        own_code.ship(type(model))
        with own_code.blaming(type(model)):
            found = model.fit(blind)
        self._fitted.update(blind._fitted)
        fitted = found if isinstance(found, Fitted) else Fitted(found)
        if not isinstance(fitted.scorer, Scorer):
            raise own_code.complaint(model.fit, "it must return an object with a method `score`")
        scorer = CheckedScorer(fitted.scorer, type(model), self.catalogue.size)
        own_code.require_sendable(scorer, model.fit)
        borrowed = _states_read_by(scorer, self._fitted.values())
        return replace(fitted, scorer=scorer, per_user=(*fitted.per_user, *borrowed))


def _states_read_by(scorer: Scorer, models: Iterable[Fitted]) -> list[DataFrame]:
    """The `per_user` states of those models whose scorers this one holds, however deep inside."""
    from pyspark import cloudpickle

    pickler = cloudpickle.CloudPickler(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
    pickler.dump(scorer)
    held = pickler.memo.copy()
    return [state for model in models if id(model.scorer) in held for state in model.per_user]


def with_states(users: DataFrame, states: Iterable[DataFrame]) -> DataFrame:
    """The users' rows, with the columns of models' `per_user` states."""
    for state in states:
        if new_columns := [name for name in state.columns if name not in users.columns]:
            users = users.join(never_broadcast(state.select("user", *new_columns)), "user", "left")
    return users


def input_columns(input_: Input, available: Block | Collection[str]) -> list[str]:
    """The column of the histories that holds an input's numbers. There is none if all are 1."""
    column = INPUT_COLUMNS[input_]
    return [column] if input_ != "binary" or column in available else []


def goal_histories(users: Block) -> Block:
    """The `history`, `visits` and `times` that a block's users would have without interests."""
    if "goals" not in users:
        return users
    columns = {"history": "goals", "visits": "goal_visits", "times": "goal_times"}
    return Block.of({name: users.batch[column] for name, column in columns.items()})


def interaction_matrix(block: Block, input_: Input, items: int) -> sparse.csr_array:
    """A block's users × items: for each visited item, its weight, its count or its value."""
    history = block.ragged("history")
    columns = input_columns(input_, block)
    data = block.ragged(columns[0]).values if columns else np.ones(len(history.values), np.float32)
    offsets = history.offsets.astype(np.int32)
    return sparse.csr_array((data, history.values, offsets), shape=(len(block), items))
