"""What a model is given: a fold's training events, and the items that the rules forbid to users."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from evenhand import limits
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.settings import Input
from evenhand.deferred import njit, np, sparse
from evenhand.errors import InputError
from evenhand.spark.blocks import Block, in_one_task
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from evenhand.dataset.user_attributes import UserAttributes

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

    def fit_guarding_custom_code(self, training: Training) -> T_co: ...


@dataclass(frozen=True)
class Training:
    """What a model learns from: one fold's training events, with users and items as numbers from 0.

    Attributes:
        histories: A Spark DataFrame with a row for each `user`, whose `history` is their distinct
            items, ascending. It is empty for a user without training events. A model's `input` and
            `reads_times` add further columns: see `tables.HISTORIES`.
        catalogue: The items.
        users: The number of users.
        now: The instant at which the events end, in microseconds since 1970. None for a log without
            times.
        repeats: Whether the rules allow items that the user has seen.
        windows: Returns the earlier training windows of this fold, newest first.
        test_training: Returns the test fold's training, or None for the test fold itself and where
            there is none. A model that chooses between methods follows the choice that it made
            there, so that what is published is what was measured.
        horizon: How far ahead the lists are meant to predict, in microseconds: the time that the
            split holds out by `days` or `fraction`, or else 14 days. None for a split that is not
            by time, and on a shelf that is not for users.
        event_types: What the bits of the histories' `visit_types` stand for, the lowest first.
        user_attributes: What the users file and the log's columns say about each user, if anything.

    Example:
        >>> import pandas as pd
        >>> from pyspark.sql import SparkSession
        >>> histories = SparkSession.getActiveSession().createDataFrame(
        ...     [(0, [0, 1]), (1, [1])], "user int, history array<int>"
        ... )
        >>> items = pd.DataFrame({"id": ["mug", "pot"], "users": [1, 2]})
        >>> training = Training(histories, Catalogue(items, 2, 2), users=2)
        >>> training.matrix().toarray().tolist()
        [[1.0, 1.0], [0.0, 1.0]]
    """

    histories: DataFrame
    catalogue: Catalogue
    users: int
    now: int | None = None
    repeats: bool = False
    windows: Callable[[], Iterable[EarlierFold]] = tuple
    test_training: Callable[[], Training | None] = lambda: None
    horizon: int | None = None
    event_types: tuple[str, ...] = ()
    user_attributes: UserAttributes | None = None
    # These two are no arguments, so that a copy with other events starts with empty caches.
    _fitted: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def pairs(self) -> int:
        """The number of distinct user-item pairs."""
        return int(self.catalogue.pop.sum())

    def fit(self, model: Trainable[T]) -> T:
        """Fits another model on these events, unless an equal one has been fitted already.

        Args:
            model: A `Model`. `Model.parse({"type": "als"})` makes a built-in one.

        Returns:
            Its `Fitted`, which has its `scorer`.
        """
        if model.key not in self._fitted:
            self._fitted[model.key] = model.fit_guarding_custom_code(self)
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
        """Returns `compute()`, which must be small. It is computed only once for each `name`."""
        if name not in self._cache:
            self._cache[name] = compute()
        value: T = self._cache[name]
        return value

    def release_models(self, but: Collection[str] = ()) -> None:
        """Frees the fitted models, except those with these keys."""
        for key in self._fitted.keys() - but:
            del self._fitted[key]

    def matrix(self, input_: Input = "binary") -> sparse.csr_array:
        """Returns all training events as one users × items matrix on the driver.

        Args:
            input_: What a cell holds, as in `interaction_matrix`. Pass the model's `input`.

        Raises:
            InputError: If there are more than 100 million user-item pairs.
        """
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
        """Returns the columns that `interaction_matrix` reads, which have no held-out items."""
        numbers = input_columns(input_, self.histories.columns)
        return select_keeping_fusion(self.histories, "user", "history", *numbers)


@dataclass(frozen=True)
class EarlierFold:
    """An earlier fold, whose held-out events are among the training events of the later folds."""

    training: Training
    # Says what the rules forbid to a block of its users.
    exclusions: Callable[[Block], Exclusions]


def interaction_matrix(block: Block, input_: Input, items: int) -> sparse.csr_array:
    """Returns the histories of a block of users as a sparse users × items matrix.

    Args:
        block: The users, as a scorer gets them.
        input_: What a cell holds. With `binary` it is 1, or less for an event type that weighs
            less. With `counts` it is the number of events, and with `value` the latest value.
            Pass the model's `input`, since the block has only the columns for that.
        items: The number of items in the catalogue.

    Example:
        >>> users = Block.of({"history": Ragged.from_rows([[0, 2], [1]])})
        >>> interaction_matrix(users, "binary", 3).toarray().tolist()
        [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    history = block.ragged("history")
    columns = input_columns(input_, block)
    data = block.ragged(columns[0]).values if columns else np.ones(len(history.values), np.float32)
    offsets = history.offsets.astype(np.int32)
    return sparse.csr_array((data, history.values, offsets), shape=(len(block), items))


def input_columns(input_: Input, available: Block | Collection[str]) -> list[str]:
    """Returns the histories' column with an input's numbers, or no column if they are all 1."""
    column = INPUT_COLUMNS[input_]
    return [column] if input_ != "binary" or column in available else []


def goal_histories(users: Block) -> Block:
    """Returns the users' `history`, `visits` and `times` as they would be without interests."""
    if "goals" not in users:
        return users
    columns = {"history": "goals", "visits": "goal_visits", "times": "goal_times"}
    return Block.of({name: users.batch[column] for name, column in columns.items()})


@dataclass(frozen=True)
class Exclusions:
    """The items that the rules forbid to each user of one block.

    Attributes:
        forbidden: The items that are forbidden to all users.
        per_user: For each user, the items that a rule forbids to them, such as those they have had.
        out_of_area: Users × items, true where distance, region or a shelf's value rules the item
            out. It has no rows if none of those applies.
    """

    forbidden: Array
    per_user: Ragged
    out_of_area: Array

    @staticmethod
    def from_scores(scores: Array) -> Exclusions:
        """Returns the exclusions that a users × items matrix marks with -inf."""
        nothing = Ragged.from_rows([[]] * len(scores))
        return Exclusions(nothing.values, nothing, scores == -np.inf)

    def apply(self, scores: Array) -> None:
        """Sets the forbidden cells of a users × items matrix to -inf, in place."""
        scores[:, self.forbidden] = -np.inf
        scores[self.per_user.owners(), self.per_user.values] = -np.inf
        if len(self.out_of_area):
            scores[self.out_of_area] = -np.inf

    def apply_to_sparse(self, scores: sparse.csr_array) -> None:
        """Does the same for the stored cells of a sparse matrix."""
        rows = Ragged(scores.indptr.astype(np.int64), scores.indices)
        _exclude_stored(
            rows, scores.data, self._excluded_until_row(), self.per_user, self.out_of_area
        )

    def among(self, items: Array) -> Array:
        """Marks who may not have each of these items, which are ascending and not `forbidden`."""
        excluded = np.zeros((self.per_user.size, len(items)), bool)
        seen = self.per_user.where(np.isin(self.per_user.values, items))
        excluded[seen.owners(), np.searchsorted(items, seen.values)] = True
        return excluded | self.out_of_area[:, items] if len(self.out_of_area) else excluded

    def first_allowed(self, ranking: Array, k: int) -> Ragged:
        """Returns each user's first k allowed items of `ranking`."""
        picked = _first_allowed(
            ranking, k, self._excluded_until_row(), self.per_user, self.out_of_area
        )
        return Ragged.from_padded(picked, picked >= 0)

    def _excluded_until_row(self) -> Array:
        """Returns, for each item, the row before which it is excluded.

        A kernel goes through the users in order, and sets a user's excluded items to the next row.
        That spares it clearing a mask for each user.
        """
        first = np.zeros(self.out_of_area.shape[1], np.int32)
        first[self.forbidden] = self.per_user.size
        return first


@njit(cache=True, nogil=True)
def _exclude_for_user(user: int, seen: Ragged, excluded_until: Array) -> None:
    for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
        excluded_until[item] = max(excluded_until[item], user + 1)


@njit(cache=True, nogil=True)
def _exclude_stored(
    rows: Ragged, scores: Array, excluded_until: Array, seen: Ragged, outside: Array
) -> None:
    (offsets, items), has_areas = rows, len(outside) > 0
    for user in range(len(offsets) - 1):
        _exclude_for_user(user, seen, excluded_until)
        # Unsigned numbers spare each look-up the check for a negative index.
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            item = np.uint32(items[at])
            if user < excluded_until[item] or (has_areas and outside[user, item]):
                scores[at] = -np.inf


@njit(cache=True, nogil=True)
def _first_allowed(
    ranking: Array, k: int, excluded_until: Array, seen: Ragged, outside: Array
) -> Array:
    picked = np.full((len(seen.offsets) - 1, k), -1, np.int32)
    for user in range(len(picked)):
        _exclude_for_user(user, seen, excluded_until)
        count = 0
        for item in ranking:
            if count == k:
                break
            if user >= excluded_until[item] and not (len(outside) and outside[user, item]):
                picked[user, count] = item
                count += 1
    return picked
