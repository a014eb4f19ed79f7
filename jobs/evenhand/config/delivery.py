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

    @abstractmethod
    def require_usable(self, store: Store, take_over: bool = False) -> None:
        """Raises, before anything goes live, if `deliver` would be refused.

        An outage is no such case: lists go live without the target too.
        """

    @abstractmethod
    def deliver(self, store: Store, take_over: bool = False) -> None:
        """Makes the place hold what is live. Readers see the old lists or the new."""

    @abstractmethod
    def erase(self, store: Store, users: Sequence[str]) -> int:
        """Deletes those users' lists once the versions are clean, and counts the entries."""

    @field_validator("url_env")
    @classmethod
    def _is_a_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("name the environment variable that holds the address")
        return name


AnyTarget = Annotated[Target, ByType()]
