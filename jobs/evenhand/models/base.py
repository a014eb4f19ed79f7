"""The interface of a model, and the table of the built-in models.

A `Model` holds settings. Its `fit` runs on the driver and returns a `Scorer`, which runs on the
executors. Models only score: the rules and the choice of the top items are applied by the caller.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, runtime_checkable

from pydantic import Field

from evenhand import limits, own_code
from evenhand.dataset.settings import Input
from evenhand.dataset.training import Training
from evenhand.deferred import np
from evenhand.models.checked_scorer import CheckedScorer, objects_held_by
from evenhand.settings import ByType, Component
from evenhand.spark.blocks import Block, never_broadcast
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MODELS = {
    "popular": "evenhand.models.popular:Popular",
    "trending": "evenhand.models.trending:Trending",
    "als": "evenhand.models.als:Als",
    "svd": "evenhand.models.svd:Svd",
    "puresvd": "evenhand.models.puresvd:PureSvd",
    "random": "evenhand.models.random:Random",
    "user_knn": "evenhand.models.user_knn:UserKnn",
    "item_knn": "evenhand.models.item_knn:ItemKnn",
    "ease": "evenhand.models.ease:Ease",
    "graph": "evenhand.models.graph:Graph",
    "sequence": "evenhand.models.sequence:Sequence",
    "repeat": "evenhand.models.repeat:Repeat",
    "together": "evenhand.models.together:Together",
    "popgeonn": "evenhand.models.places.popgeonn:PopGeoNn",
    "bpr": "evenhand.models.bpr:Bpr",
    "geobpr": "evenhand.models.places.geobpr:GeoBpr",
    "fmfmgm": "evenhand.models.places.fmfmgm:FmfMgm",
    "irenmf": "evenhand.models.places.irenmf:IrenMf",
    "hybrid": "evenhand.models.hybrid:Hybrid",
    "auto": "evenhand.models.auto.model:Auto",
}


class Model(Component):
    """Learns from training events to score every item for a user.

    A subclass implements `fit`, and its Pydantic fields are its settings in a pipeline file. The
    class variables under Attributes say what it needs and what it can do. It may also override
    `parts`, `title` and `fit_for_shelf`.

    A built-in model also declares `type: Literal["its_name"] = "its_name"` and an `explanation` for
    the report, and has a line in `MODELS` in this file. A custom one, as below, has no `type`.

    Attributes:
        explanation: What it does, in plain words, for the readers of the report.
        needs_coordinates: Whether a pipeline file must map the items' `lat` and `lon`.
        reads_times: Whether the histories must have the columns `visits` and `times`.
        reads_types: Whether they must also have `visit_types`, in a log with several event types.
        reads_user_attributes: Whether it can make a list from a user's attributes alone. If the
            main list's model can, the users file's users who have no events get lists too.
        reads_baskets: Whether it learns from baskets, which only a shelf for items has, and not
            from users.
        lists_for: What a shelf with this model may be for: "user", "item", or "value", which is a
            shelf for a column, such as category. By default it is all three, so narrow it.
        finds_similar_items: Whether a shelf for items lists those with similar
            `Fitted.item_factors`, not its scores.
        is_personal: Whether its scores depend on the user's history.
        gives_reasons: Whether its scorer can name the item of the history behind a score. See
            `reasons.py`.
        offers_only_repeats: Whether it scores only the items that the user has had before.
        default_chain: The re-rankers of a recipe that names none.

    Example:
        >>> from dataclasses import dataclass
        >>> from evenhand.testing import check_model
        >>> @dataclass
        ... class SameForEveryone:
        ...     item_scores: object
        ...     def score(self, users, exclude):
        ...         return np.tile(self.item_scores, (len(users), 1))
        >>> class MostUsers(Model):
        ...     power: float = 1
        ...     def fit(self, training):
        ...         return SameForEveryone(training.catalogue.pop**self.power)
        >>> check_model(MostUsers(power=0.5))
    """

    built_in = MODELS

    needs_coordinates: ClassVar[bool] = False
    reads_times: ClassVar[bool] = False
    reads_types: ClassVar[bool] = False
    reads_user_attributes: ClassVar[bool] = False
    reads_baskets: ClassVar[bool] = False
    lists_for: ClassVar[tuple[Literal["user", "item", "value"], ...]] = ("user", "item", "value")
    finds_similar_items: ClassVar[bool] = False
    is_personal: ClassVar[bool] = True
    gives_reasons: ClassVar[bool] = False
    offers_only_repeats: ClassVar[bool] = False
    default_chain: ClassVar[tuple[dict[str, Any], ...]] = ({"type": "eqnet"}, {"type": "fair"})

    input: Input = "binary"
    """The number that the model sees for each user-item pair. `binary` ignores how often: it
    is 1, or less for a pair that has only lighter events, such as 0.25 for a view. `counts` is the
    number of events, each weighted by `source.type_weights` if that is set. `value` is the value of
    the latest goal, or else of the latest interest, such as a rating."""

    @abstractmethod
    def fit(self, training: Training) -> Scorer | Fitted:
        """Learns from one fold. It runs on the driver, once for each fold.

        Args:
            training: The fold's training events and catalogue. `training.fit(other)` fits another
                model, unless an equal one has been fitted already.

        Returns:
            A scorer, or a `Fitted` if there is more to keep, such as factors.
        """

    def parts(self) -> list[Model]:
        """Returns this model and every model that it fits, so that their inputs get prepared."""
        return [self]

    @property
    def needs_repeats(self) -> bool:
        """Whether it is pointless unless the rules allow items that the user has seen."""
        return self.offers_only_repeats

    @property
    def reads_type_weights(self) -> bool:
        """Whether `source.type_weights` changes its own scores, apart from those of its parts."""
        return self.input != "value"

    @property
    def title(self) -> str:
        """What the report calls it."""
        factors = getattr(self, "factors", None)
        return self.type + (f", {factors} factors" if factors else "")

    def candidate_model_explanations(self, repeats: bool) -> dict[str, str]:
        """Returns what each of its candidate models does, by name, for the report."""
        return {}

    def fit_for_shelf(self, training: Training) -> Fitted:
        """Fits on the users' events, for a shelf whose lists are for items or values."""
        return training.fit(self)

    def fit_guarding_custom_code(self, training: Training) -> Fitted:
        """Calls `fit` on behalf of `Training.fit`.

        A custom class is fitted without the held-out items, and what it returns is checked.
        """
        if not self.is_own_code:
            return _as_fitted(self.fit(training))
        own_code.send_with_its_code(type(self))
        with own_code.locating_errors(type(self)):
            fitted = _as_fitted(self.fit(training.without_held_out()))
        if not isinstance(fitted.scorer, Scorer):
            raise own_code.error_about(self.fit, "it must return an object with a method `score`")
        scorer = CheckedScorer(fitted.scorer, type(self), training.catalogue.size)
        own_code.require_sendable(scorer, self.fit)
        # If it scores with other models' scorers, those need their states too.
        held = objects_held_by(scorer)
        others = [other for other in training.fitted_models() if id(other.scorer) in held]
        states = tuple(state for part in (fitted, *others) for state in part.per_user)
        return replace(fitted, scorer=scorer, per_user=states)


@runtime_checkable
class Scorer(Protocol):
    """Scores users on the executors. Spark sends it there, so it may hold arrays but no DataFrame.

    A built-in scorer may also have `explain`, to give reasons (see `reasons.py`), and `search`, to
    find the top items without scoring all (see `search.py`).
    """

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        """Scores every item for a block of users.

        Args:
            users: A row for each user, with `user`, `history` and the columns that the model reads.
                `spark/tables.py` describes them, under `HISTORIES`.
            exclude: Sets the cells that the rules forbid to -inf, in place, in a users × items
                matrix. The caller applies the rules anyway, so only a formula that must know what
                is allowed needs it.

        Returns:
            A new users × items matrix of floats. Higher is better, and -inf means no score.
        """
        ...


@dataclass(frozen=True)
class Fitted:
    """A scorer, and whatever else a model has learnt.

    Args:
        scorer: Scores the users.
        per_user: State that is too large to broadcast. Each DataFrame has a row for each `user`,
            and its other columns appear in the scorer's blocks. A shelf for items or values has no
            users, so it refuses a model with such state.
        user_factors: Factors to store with the version: an array with a row for each user number,
            or a DataFrame of `number` and `factors`.
        item_factors: Factors to store with the version: an array with a row for each item number.
        value_range: The lowest and highest rating, if the product of the factors predicts one.
        diagnostics: What the model chose and measured while it learnt. `auto` sets it.
        warnings: Sentences to show to the user.
    """

    scorer: Scorer
    per_user: tuple[DataFrame, ...] = ()
    user_factors: Array | DataFrame | None = None
    item_factors: Array | None = None
    value_range: tuple[float, float] | None = None
    diagnostics: Any = None
    warnings: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        """Pickles it without its DataFrames, since a custom scorer may hold a `Fitted`."""
        factors = self.user_factors if isinstance(self.user_factors, np.ndarray) else None
        return vars(self) | {"per_user": (), "user_factors": factors}


# The types of two common settings: any model, as its `type` says, and a number of factors.
AnyModel = Annotated[Model, ByType()]
FactorCount = Annotated[int, Field(ge=1, le=limits.MAX_FACTORS, strict=True)]


def built_in_types(condition: Callable[[type[Model]], bool]) -> list[str]:
    """Returns the `type` of each built-in model whose class meets the condition, for a message."""
    classes = zip(MODELS, Model.built_in_classes(), strict=True)
    return [name for name, model_class in classes if condition(model_class)]


def with_states(users: DataFrame, states: Iterable[DataFrame]) -> DataFrame:
    """Returns the users' rows, joined with the columns of models' `per_user` states."""
    for state in states:
        if new_columns := [name for name in state.columns if name not in users.columns]:
            users = users.join(never_broadcast(state.select("user", *new_columns)), "user", "left")
    return users


def _as_fitted(result: Scorer | Fitted) -> Fitted:
    return result if isinstance(result, Fitted) else Fitted(result)
