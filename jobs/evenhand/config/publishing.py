"""What may go live, and how long versions stay."""

from pydantic import Field, NonNegativeInt

from evenhand.config.base import Settings, Share


class Gate(Settings):
    """The checks that lists must pass to go live. Each is off when null.

    The checks on the lists themselves have no setting.
    """

    max_ndcg_drop: Share | None = 0.5
    max_users_drop: Share | None = 0.2
    max_events_drop: Share | None = 0.2
    max_items_drop: Share | None = 0.2
    min_test_users: NonNegativeInt = 200
    max_silent_days: NonNegativeInt | None = 14
    floors: dict[str, float] = Field(default_factory=dict)
    ceilings: dict[str, float] = Field(default_factory=dict)


class Retention(Settings):
    days: int = Field(30, ge=0, le=36_500)
