"""What a delivery target is, and the table of those that are built in."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from evenhand.errors import InputError
from evenhand.settings import ByType, Component

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.publish.versions import Version, VersionStore
    from evenhand.recommend.shelves import Shelf
    from evenhand.spark.tasks import Workers


TARGETS = {
    "postgres": "evenhand.publish.targets.postgres:Postgres",
    "redis": "evenhand.publish.targets.redis:Redis",
    "delta": "evenhand.publish.targets.delta:Delta",
}


class Target(Component):
    """A place that is kept equal to the live lists. Its fields are its settings."""

    built_in = TARGETS
    takes_own_code = False
    title: ClassVar[str]
    # The library that it needs, if that comes only with the extra named like its type.
    library: ClassVar[str | None] = None

    @classmethod
    def parse(cls, given: Any) -> Self:
        return super().parse({"type": "postgres", **given} if isinstance(given, Mapping) else given)

    def require_extra(self) -> None:
        if self.library and find_spec(self.library) is None:
            raise InputError(f"{self.title} needs an extra: `pip install 'evenhand[{self.type}]'`.")

    def variables_for(self, connection: Connection) -> dict[str, str]:
        """What the environment must hold to reach the place that an Airflow connection names."""
        raise InputError(f"{self.title} takes no connection: remove schedule.delivery_connection.")

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        """Raises ValueError if the place cannot hold shelves of these names."""

    @abstractmethod
    def require_usable(
        self,
        store: VersionStore,
        take_over: bool = False,
        shelves: Mapping[str, Shelf] | None = None,
        has_reasons: bool = False,
    ) -> None:
        """Raises, before anything goes live, if `deliver` would be refused lists of this shape.

        An outage is no such case: lists go live without the target too.
        """

    @abstractmethod
    def holds(self, store: VersionStore, version: Version) -> bool:
        """Whether the place has all the lists of this version, going by its name and by counts.

        It writes nothing. It raises `InputError` for a refusal and `EvenhandError` for an outage.
        """

    @abstractmethod
    def deliver(
        self, store: VersionStore, take_over: bool = False, workers: Workers | None = None
    ) -> None:
        """Makes the place hold `all_lists` of the live version, and no others.

        It writes them unless the place `holds` them already. Readers see the old lists or the
        new. `workers` may share the writing.
        """

    @abstractmethod
    def erase(self, store: VersionStore, users: Sequence[str]) -> int:
        """Deletes those users' lists, from every shelf, once the versions are clean.

        It returns the number of entries.
        """


AnyTarget = Annotated[Target, ByType()]
