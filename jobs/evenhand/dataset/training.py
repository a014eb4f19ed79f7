from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from evenhand import limits
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.exclusions import Exclusions
from evenhand.dataset.settings import Input
from evenhand.deferred import np, sparse
from evenhand.errors import InputError
from evenhand.spark.blocks import Block, in_one_task
from evenhand.spark.parquet import select_columns

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
INPUT_COLUMNS: dict[Input, str] = {
    "binary": "history_weights",
    "counts": "counts",
    "value": "values",
}


class Trainable(Protocol[T_co]):
    """What `Training.fit` needs of a model."""

    @property
    def key(self) -> str: ...

    def fit_checked(self, training: Training) -> T_co: ...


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
    _fitted: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _found: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def pairs(self) -> int:
        """The number of distinct user-item pairs."""
        return int(self.catalogue.pop.sum())

    def fit(self, model: Trainable[T]) -> T:
        """Fits the model on these events, unless an equal one has been fitted already."""
        if model.key not in self._fitted:
            self._fitted[model.key] = model.fit_checked(self)
        fitted: T = self._fitted[model.key]
        return fitted

    def fitted_models(self) -> list[Any]:
        """Returns what `fit` has returned so far, for the models that have not been released."""
        return list(self._fitted.values())

    def without_held_out(self) -> Training:
        """Returns this training without its held-out columns. The two share their fitted models."""
        held_out = [name for name in self.histories.columns if name.startswith("truth")]
        training = replace(self, histories=self.histories.drop(*held_out))
        object.__setattr__(training, "_fitted", self._fitted)
        return training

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
