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
# Targets are split in two classes only because `config` may not import `publish`. This one adds the
# methods that deliver, and is named as text for the same reason.
_TARGET_CLASS = "evenhand.publish.targets.base:Target"


class TargetSettings(Component):
    """A copy of the live lists outside the home, which is kept up to date.

    `type` is `postgres` (the default), `redis`, `delta`, or your own class as `module:Name`. Runs,
    `rollback`, `deliver` and `forget` all reach the target, and only one home may write to it.
    """

    built_in = TARGETS

    @classmethod
    def parse(cls, section: Any) -> Any:
        if isinstance(section, Mapping):
            section = {"type": "postgres", **section}
        if cls is TargetSettings:
            # A custom class must extend `Target`, and not only these settings.
            return resolve_name(_TARGET_CLASS).parse(section)
        return super().parse(section)

    @property
    def title(self) -> str:
        """What messages call the target."""
        return type(self).__name__

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        """Raises ValueError if the target cannot hold these shelves, which are given by name."""


AnyTarget = Annotated[TargetSettings, ByType()]
