"""The sections `prepare`, `split` and `popularity` of a pipeline file."""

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

# What a model reads for each item of a history: 1, the number of events, or the latest value.
Input = Literal["binary", "counts", "value"]
# What a fold's histories must hold for its models, besides the items.
HistoryContent = Input | Literal["times", "types"]
# A measure of popularity that re-rankers can read.
Signal = Literal["popcount", "pagerank"]
# The order of the items that fill empty and short lists.
Fallback = Literal["popular", "trending", "none"]


class Prepare(Settings):
    """Filters that narrow the events that models learn from. All are off by default.

    In the published lists, an item stays seen even if its event was removed, and a user who loses
    every event gets the fallback. With `window_days` the measured lists are made in the same way;
    the other filters apply before the split, as in research papers, so the metrics leave out the
    events and users that they remove.
    """

    k_core: PositiveInt | None = None
    """Keeps the users and the items that have at least this many events, repeated until both
    hold."""
    min_user_events: PositiveInt | None = None
    """Keeps the users who have at least this many events."""
    require_location: bool = False
    """Keeps the events at items that have coordinates."""
    window_days: int | None = Field(None, ge=1, le=100_000)
    """Keeps the events of this many days, ending with the run's date. With a time split, the
    measured fold's window ends where its held-out events begin."""


class Split(Settings):
    """Which events are held out to measure the lists.

    A run measures on those, and then trains again on all events for the lists that it publishes.
    In a log with event roles, `fraction` and `events` count goals, and only goals are hits.
    """

    method: Literal["time", "last_per_user", "random", "none"] = "time"
    """`time` holds out the newest events of all users: see `at`, `days` and `fraction`.
    `last_per_user` holds out each user's last `events`, or else their last `fraction`, rounded
    down; it suits logs in which few users return, and is the default for a log without times. Its
    metrics are optimistic: it trains on the view just before a held-out purchase, and without times
    it measures how well a history is filled in. `random` holds out that `fraction` of the user-item
    pairs; it leaks the future, so it is only for reproducing papers. `none` saves a training, but
    gives no metrics, so the gate cannot check accuracy."""
    at: dt.datetime | None = None
    """With `method: time`, holds out every event from this date or instant on. It suits a one-off
    study: from night to night, the held-out period would grow without end."""
    days: int | None = Field(None, ge=1, le=10_000, strict=True)
    """With `method: time`, holds out this many calendar days, ending with the run's date. It suits
    a nightly pipeline, because every night is measured over a period of one length. A budget is
    tuned on as many days before those. It gives way to `at` and to the other methods, with a
    warning."""
    events: int | None = Field(None, ge=1, le=10_000, strict=True)
    """Holds out this many of each user's last events, but never their first. It goes with
    `method: last_per_user`, which is then the default. With 1, the metrics are of the very next
    item, and `auto` learns to predict that."""
    fraction: Share = 0.2
    """The share of the events to hold out, if none of `at`, `days` and `events` applies. With
    `method: time`, the events of an outlier user, such as a bot, do not count towards it."""
    seed: NonNegativeInt = 0
    """Seeds the hash of the user's and the item's id that draws the `random` split, and that
    breaks ties in time."""

    @field_validator("at", mode="before")
    @classmethod
    def _is_a_date(cls, at: Any) -> Any:
        # Pydantic would read 2011 or "20111101" as seconds since 1970.
        if at is not None and not re.match(r"\d{4}-\d\d-\d\d", str(at)):
            raise ValueError("write a date such as 2011-11-01, or an ISO instant")
        return at

    @model_validator(mode="after")
    def _settings_fit_the_method(self) -> Self:
        if self.at and self.method != "time":
            raise ValueError("`at` goes with method: time")
        if self.events and self.method != "last_per_user":
            raise ValueError("`events` needs method: last_per_user")
        if self.events and self.fraction != Split.model_fields["fraction"].default:
            raise ValueError("give `events` or `fraction`, not both")
        return self


class PopCount(Settings):
    """The signal `popcount`: the sum of weight × recency over an item's training events.

    An outlier user's events do not count, nor more than 100 of one user for one item.
    """

    weight: Literal["none", "value", "type"] = "none"
    """What an event weighs: 1 with `none`, its value with `value`, and its entry in
    `source.type_weights` with `type`. Above 10, a weight grows only with its logarithm."""
    recency: Literal["none", "linear", "exponential"] = "none"
    """How age discounts an event. `linear` runs from 0 at the oldest event to 1 at the newest, and
    `exponential` halves every `half_life_days`."""
    half_life_days: PositiveFloat = 30
    """With `recency: exponential`, the days in which an event loses half its weight."""


class PageRank(Settings):
    """The signal `pagerank`, on the graph that links each user's consecutive items.

    It is computed only if a re-ranker reads it. Items of one instant, such as a basket's, are
    linked in id order, so on such a log the ranks depend on how the items are named.
    """

    weighted: bool = False
    """Whether an edge weighs as much as the number of times that users went along it."""
    damping: Share = 0.85
    """The chance of following an edge, and not jumping to a random item."""


class Popularity(Settings):
    """Which items are the head and which the long tail, and the signals that re-rankers read.

    An item's popularity is its number of distinct training users, with a goal or an interest.
    """

    head_share: Share = 0.2
    """The size of the head, which is the most popular items. All others are the long tail."""
    head_by: Literal["items", "events"] = "items"
    """With `items`, the head is `head_share` of the items. With `events`, it is the fewest items
    that hold that share of all user-item pairs."""
    recent_head_days: int | None = Field(None, ge=1, le=10_000, strict=True)
    """The best sellers of this many last days join the head, so that a recent hit is not boosted as
    long tail. They are the top `head_share` of the items with a goal in those days, by users and
    guests, less any that only tie with the rest. `init` writes 30. Leave it out for the definition
    that research papers use."""
    popcount: PopCount = PopCount()
    """How the signal `popcount` is computed."""
    pagerank: PageRank = PageRank()
    """How the signal `pagerank` is computed."""
