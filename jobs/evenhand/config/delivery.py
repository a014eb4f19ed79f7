"""The section `delivery`: as much of a delivery target as checking a pipeline file needs."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Annotated, Any

from evenhand.recommend.shelves import Shelf
from evenhand.settings import ByType, Component

TARGETS = {
    "postgres": "evenhand.publish.targets.postgres:Postgres",
    "redis": "evenhand.publish.targets.redis:Redis",
    "delta": "evenhand.publish.targets.delta:Delta",
}
# Every target extends this class, which adds the methods that deliver.
_PROTOCOL = "evenhand.publish.targets.base:Target"


class TargetSettings(Component):
    """A place outside the home that is kept equal to the live lists.

    `type` is `postgres` (the default), `redis`, `delta`, or your own class as `module:Name`. Runs,
    `rollback`, `deliver` and `forget` all reach the target, and only one home may write to it.
    """

    built_in = TARGETS

    @classmethod
    def parse(cls, section: Any) -> Any:
        if isinstance(section, Mapping):
            section = {"type": "postgres", **section}
        # A user's class must extend the protocol, and not only these settings.
        return super(TargetSettings, resolve_name(_PROTOCOL)).parse(section)

    @property
    def title(self) -> str:
        """What messages call the target."""
        return type(self).__name__

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        """Raises ValueError if the target cannot hold these shelves, which are given by name."""


AnyTarget = Annotated[TargetSettings, ByType()]
