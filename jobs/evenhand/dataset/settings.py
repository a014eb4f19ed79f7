"""Which events a run learns from, how it holds some out, and what it may recommend."""

from __future__ import annotations

import datetime as dt
import re
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from evenhand.settings import Settings, Share


class Prepare(Settings):
    k_core: PositiveInt | None = None
    min_user_events: PositiveInt | None = None
    require_location: bool = False
    window_days: int | None = Field(None, ge=1, le=100_000)


class Split(Settings):
    method: Literal["time", "last_per_user", "random", "none"] = "time"
    at: dt.datetime | None = None
    days: int | None = Field(None, ge=1, le=10_000, strict=True)
    fraction: Share = 0.2
    seed: NonNegativeInt = 0

    @field_validator("at", mode="before")
    @classmethod
    def _is_a_date(cls, at: Any) -> Any:
        # Pydantic would read 2011 or "20111101" as seconds since 1970.
        if at is not None and not re.match(r"\d{4}-\d\d-\d\d", str(at)):
            raise ValueError("write a date such as 2011-11-01, or an ISO instant")
        return at

    @model_validator(mode="after")
    def _only_time_has_a_cutoff(self) -> Self:
        if self.at and self.method != "time":
            raise ValueError("`at` goes with method: time")
        return self


class PopCount(Settings):
    weight: Literal["none", "value", "type"] = "none"
    recency: Literal["none", "linear", "exponential"] = "none"
    half_life_days: PositiveFloat = 30


class PageRank(Settings):
    weighted: bool = False
    damping: Share = 0.85


class Popularity(Settings):
    head_share: Share = 0.2
    head_by: Literal["items", "events"] = "items"
    # The best sellers of so many last days belong to the head too.
    recent_head_days: int | None = Field(None, ge=1, le=10_000, strict=True)
    popcount: PopCount = PopCount()
    pagerank: PageRank = PageRank()


Fallback = Literal["popular", "trending", "none"]


Input = Literal["binary", "counts", "value"]
# What a fold's histories must hold, beside the items.
HistoryContent = Input | Literal["times"]


Signal = Literal["popcount", "pagerank"]
