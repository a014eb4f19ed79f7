"""What may go live, how long versions stay, and where the live lists are sent."""

import re

from pydantic import Field, NonNegativeInt, field_validator

from evenhand.config.base import Settings, Share


class Gate(Settings):
    """Each check is off when null. The checks on the lists themselves have no setting."""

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


class Delivery(Settings):
    """A PostgreSQL table. Its address holds a password, so only the environment has it."""

    table: str
    url_env: str = "EVENHAND_POSTGRES_URL"

    @field_validator("table")
    @classmethod
    def _is_a_plain_table(cls, table: str) -> str:
        # PostgreSQL cuts names at 63 bytes, and the visitors' table adds nine.
        if not re.fullmatch(r"([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,53}", table):
            raise ValueError("write table or schema.table, in up to 54 small letters, digits or _")
        return table

    @field_validator("url_env")
    @classmethod
    def _is_a_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("name the environment variable that holds the address")
        return name
