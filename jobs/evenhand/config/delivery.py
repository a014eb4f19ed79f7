"""What a delivery target is, and the table of those that are built in."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import field_validator

from evenhand.config.components import ByType, Component

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.config.shelves import Shelf
    from evenhand.store.versions import Store

TARGETS = {"postgres": "evenhand.delivery.postgres:Postgres"}


class Target(Component):
    """A place that is kept equal to the live lists. Its fields are its settings."""

    built_in = TARGETS
    takes_own_code = False
    title: ClassVar[str]

    # Its address holds a password, so only this environment variable has it.
    url_env: str

    @classmethod
    def parse(cls, given: Any) -> Self:
        return super().parse({"type": "postgres", **given} if isinstance(given, Mapping) else given)

    @abstractmethod
    def address_of(self, connection: Connection) -> str:
        """What `url_env` must hold to reach the place that an Airflow connection names."""

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        """Raises ValueError if the place cannot hold shelves of these names."""

    @abstractmethod
    def require_usable(
        self, store: Store, take_over: bool = False, shelves: Mapping[str, Shelf] | None = None
    ) -> None:
        """Raises, before anything goes live, if `deliver` would be refused with these shelves.

        An outage is no such case: lists go live without the target too.
        """

    @abstractmethod
    def deliver(self, store: Store, take_over: bool = False) -> None:
        """Makes the place hold `all_lists` of the live version, and no others.

        Readers see the old lists or the new.
        """

    @abstractmethod
    def erase(self, store: Store, users: Sequence[str]) -> int:
        """Deletes those users' lists, from every shelf, once the versions are clean.

        It returns the number of entries.
        """

    @field_validator("url_env")
    @classmethod
    def _is_a_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("name the environment variable that holds the address")
        return name


AnyTarget = Annotated[Target, ByType()]
