"""What the roles of events (goal, interest, shown, dislike) do to a dataset.

- A goal is evidence for models, can be a hit, makes its item seen, and counts as a sale.
- An interest is only evidence, with less weight. It counts towards the `prepare` filters too.
- An event that was only shown is left out. A user or an item with no others is unknown to the run.
- A disliked item is in no history and is no hit. It stays off the list, even with `rules.repeats`.

`TypeRolesAndWeights` is applied as the events are read. The functions below it mark
events within timelines: each takes a mask `among` over a block's events, and narrows it.

A *like* is a goal or an interest that no later dislike cancels. A user's latest goal or dislike for
an item decides. So a return cancels the purchase, and buying the item again restores it, while
looking at it again does not. A dislike wins a tie in time. Each side of a split is judged by its
own events alone, so that a later return cannot change the training events.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from evenhand.deferred import njit
from evenhand.errors import InputError
from evenhand.ingest.settings import EventRoles
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array

# What an interest counts for beside a goal, where `source.type_weights` does not say. It is a fixed
# choice, and was not tuned.
INTEREST_WEIGHT = 0.25
# Models can tell so many types apart, since each is a bit of an integer.
MAX_TYPES_APART = 31


@dataclass(frozen=True)
class TypeRolesAndWeights:
    """Each type's role and weight, by its name in lower case.

    A type without a role is a goal, and one without a weight weighs 1.
    """

    roles: Mapping[str, str] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def of(
        roles: EventRoles | None, type_weights: Mapping[str, float] | None
    ) -> "TypeRolesAndWeights":
        """Combines `source.events` and `source.type_weights`.

        Raises:
            InputError: If a type that is only shown, or is a dislike, has a weight above 0.
        """
        by_type = roles.by_type() if roles else {}
        weights = {name.lower(): weight for name, weight in (type_weights or {}).items()}
        for name, weight in weights.items():
            if weight and by_type.get(name) in ("shown", "dislike"):
                raise InputError(
                    f"source.type_weights gives {name!r} a weight of {weight:g}, but that type has "
                    f"the role {by_type[name]}, so it is not trained on. Remove its weight, or "
                    "list it under source.events.interest."
                )
            # An interest is only evidence of taste, so with a weight of 0 it is left out.
            if not weight and by_type.get(name) == "interest":
                by_type[name] = "shown"
        return TypeRolesAndWeights(by_type, weights)

    def has_role(self, role: str) -> bool:
        return role in self.roles.values()

    def is_of_role(self, types: pa.Array, *roles: str) -> Array:
        """Marks the events whose type has one of these roles."""
        return _by_type(types, lambda name: self.roles.get(name) in roles)

    @property
    def trained_types(self) -> tuple[str, ...]:
        """The types of the goals and then of the interests, up to `MAX_TYPES_APART`."""
        roles = self.roles.items()
        names = [name for role in ("goal", "interest") for name, its in roles if its == role]
        return tuple(names[:MAX_TYPES_APART])

    def numbers_of(self, types: pa.Array) -> Array:
        """Returns the place of each event's type in `trained_types`, or -1."""
        numbers = {name: number for number, name in enumerate(self.trained_types)}
        return _by_type(types, lambda name: numbers.get(name, -1))

    def weights_of(self, types: pa.Array) -> Array:
        return _by_type(types, lambda name: float(self.weights.get(name, 1)))

    def relative_weights(self, types: pa.Array) -> Array:
        """Returns the events' weights on a scale on which the heaviest type has at most 1."""
        if self.weights:
            return self.weights_of(types) / max(1, *self.weights.values())
        return np.where(self.is_of_role(types, "interest"), INTEREST_WEIGHT, 1)

    def read(self, events: DataFrame, *columns: str, with_interests: bool = True) -> DataFrame:
        """Returns these columns of `tables.EVENTS`, without the events that were only shown.

        The column `dislike` marks the types of that role too. A kernel that follows runs in the
        task that reads the files, so the rows that are left out never reach Spark.
        """
        left_out = ("shown",) if with_interests else ("shown", "interest")
        marks_dislikes = "dislike" in columns and self.has_role("dislike")
        if not (marks_dislikes or any(map(self.has_role, left_out))):
            return select_keeping_fusion(events, *columns)

        def apply_roles(blocks: Iterator[Block]) -> Iterator[Columns]:
            for block in blocks:
                used = block.where(~self.is_of_role(block.batch["type"], *left_out))
                kept: dict[str, Array | pa.Array] = dict(used.columns)
                if marks_dislikes:
                    marked = used.batch["dislike"].fill_null(False).to_numpy(zero_copy_only=False)
                    kept["dislike"] = marked | self.is_of_role(used.batch["type"], "dislike")
                yield kept

        column_types = dict(events.dtypes)
        schema = ", ".join(f"{name} {column_types[name]}" for name in columns)
        return map_partitions(
            select_keeping_fusion(events, *dict.fromkeys([*columns, "type"])), apply_roles, schema
        )


# The types of a log that has none.
ALL_GOALS = TypeRolesAndWeights()


def _by_type(types: pa.Array, function: Callable[[str], bool | float]) -> Array:
    """Maps each event's type with `function`, called once a type. A null is the empty type."""
    distinct = types.fill_null("").dictionary_encode()
    names = [*distinct.dictionary.to_pylist(), ""]
    results = np.array([function(name.strip().lower()) for name in names])
    return np.asarray(results[distinct.indices.to_numpy()])


def without_interests(timelines: Block, among: Array) -> Array:
    """Marks the goals and the dislikes in `among`."""
    return among & ~timelines.ragged("interests").values if "interests" in timelines else among


def liked(timelines: Block, among: Array) -> Array:
    """Marks the events in `among` that are no dislike, and that no later dislike cancels."""
    if "dislikes" not in timelines:
        return among
    return among & ~timelines.ragged("dislikes").values & ~disliked(timelines, among)


def disliked(timelines: Block, among: Array) -> Array:
    """Marks the events in `among` whose user's last goal or dislike of the item is a dislike."""
    if "dislikes" not in timelines:
        return np.zeros_like(among)
    (offsets, items), dislikes = timelines.ragged("items"), timelines.ragged("dislikes").values
    return _ends_in_dislike(offsets, items, dislikes, among, without_interests(timelines, among))


@njit(cache=True)
def _ends_in_dislike(
    offsets: Array, items: Array, dislikes: Array, among: Array, deciding: Array
) -> Array:
    marked = np.zeros(len(items), np.bool_)
    # By item, the latest row that ended in a dislike of it.
    disliked_by = np.full(items.max() + 1 if len(items) else 0, -1, np.int32)
    for row in range(len(offsets) - 1):
        for event in range(offsets[row], offsets[row + 1]):
            if deciding[event]:
                disliked_by[items[event]] = row if dislikes[event] else -1
        for event in range(offsets[row], offsets[row + 1]):
            marked[event] = among[event] and disliked_by[items[event]] == row
    return marked
