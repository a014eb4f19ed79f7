import datetime as dt
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from evenhand import limits
from evenhand.dataset.settings import Fallback
from evenhand.models.base import Model
from evenhand.recommend.rules.base import Blocked, Boost, ItemChoice, Pin, check_pins, is_in_force
from evenhand.settings import Settings

Cap = Annotated[int, Field(ge=1, le=limits.MAX_K, strict=True)]
# The rules that arrange a list from its candidates. The others say which items may be candidates.
ARRANGING = ("max_per", "max_twins", "pin", "boost", "new_items")


class Rules(Settings):
    """What a list may hold. Code that applies rules ignores their dates: give it `on(date)`."""

    block: tuple[Blocked, ...] = ()
    repeats: bool = False
    fallback: Fallback = "popular"
    max_distance_km: PositiveFloat | None = None
    max_idle_days: int | None = Field(None, ge=1, le=100_000, strict=True)
    max_per: dict[str, Cap] = Field({})
    max_twins: Cap | None = None
    pin: tuple[Pin, ...] = ()
    boost: tuple[Boost, ...] = ()
    new_items: int = Field(0, ge=0, strict=True)

    @property
    def arranges_lists(self) -> bool:
        return any(getattr(self, name) for name in ARRANGING)

    @property
    def places_untrained_items(self) -> bool:
        """Whether a list may get items of the items file that have no events."""
        return bool(self.pin or self.new_items)

    def on(self, date: dt.date) -> "Rules":
        """The rules that are in force on that date."""
        dated = {"block": self.block, "pin": self.pin, "boost": self.boost}
        return self.model_copy(
            update={
                name: tuple(rule for rule in rules if is_in_force(rule, date))
                for name, rules in dated.items()
            }
        )

    def item_rules(self) -> dict[str, ItemChoice]:
        """The pins, the boosts and the blocks that are more than an id, by keys such as `pin.0`."""
        return {
            f"{name}.{number}": rule
            for name in ("block", "pin", "boost")
            for number, rule in enumerate(getattr(self, name))
            if isinstance(rule, ItemChoice)
        }

    def columns(self) -> list[tuple[str, str]]:
        """Each column of the items file that the rules read, after the key that names it."""
        picked = self.item_rules().items()
        of_rules = [(f"{key}.where", name) for key, rule in picked for name in rule.where or ()]
        return [*(("max_per", name) for name in self.max_per), *of_rules]

    def check(self, model: Model) -> None:
        """Raises ValueError if these rules forbid all that the model, or a member of it, offers."""
        if model.needs_repeats and not self.repeats:
            raise ValueError(
                "the model repeat offers only items that the user has had: set rules.repeats: true"
            )

    def check_length(self, k: int) -> None:
        """Raises ValueError if they ask for places that a list of k items does not have."""
        for number, pin in enumerate(self.pin):
            if pin.rank > k:
                raise ValueError(f"rules.pin.{number} takes rank {pin.rank}, but k is {k}")
        if self.new_items > k:
            raise ValueError(f"rules.new_items takes {self.new_items} places, but k is {k}")

    @model_validator(mode="after")
    def _pins_agree(self) -> Self:
        check_pins(self.pin)
        return self
