"""A log with numbers in place of its ids, and one row for each user."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from evenhand.dataset.event_roles import EventTypes
from evenhand.dataset.numbered_log import number_items, number_users
from evenhand.dataset.table_store import TableStore
from evenhand.dataset.timelines import build_timelines, guest_timelines
from evenhand.folds.numbering import numbered_events
from evenhand.ingest.settings import EventRoles
from evenhand.spark.files import from_pandas
from evenhand.spark.ragged import Array
from evenhand.spark.tables import ITEMS


@dataclass(frozen=True)
class NumberedLog:
    # `tables.USERS` and `tables.TIMELINES`.
    users: DataFrame
    timelines: DataFrame
    # Row i is item i of the timelines, as `number_items` describes it.
    items: pd.DataFrame
    has_times: bool = True
    # The timelines of guests' baskets, without their interests, where the log has any.
    guests: DataFrame | None = None

    @staticmethod
    def of(
        events: DataFrame,
        tables: TableStore,
        *,
        has_times: bool = True,
        with_titles: bool = False,
        with_values: bool = False,
        with_baskets: bool = False,
        roles: EventRoles | None = None,
        type_weights: Mapping[str, float] | None = None,
        guests: DataFrame | None = None,
        extra_ids: DataFrame | None = None,
    ) -> "NumberedLog":
        """Numbers the ids of a table of `tables.EVENTS`, and groups its events by user.

        The `further_ids` (`item`, and perhaps `user`) get numbers too, though they have no events.
        So do the items of `guests`, which are rows of the same form as the events. Events that
        the `roles` say were only shown are left out, and so are ids that have no others.
        """
        types = EventTypes.of(roles, type_weights)
        # Each ends in a single task, which would leave the other cores idle.
        with ThreadPoolExecutor(1) as beside:
            user_numbers = number_users(events, extra_ids, types)
            numbering = beside.submit(tables.keep, "users", user_numbers)
            numbers = number_items(events, with_titles, guests, extra_ids, types)
        users = numbering.result()
        ids, items = numbers["id"].combine_chunks(), numbers.to_pandas()
        with_dislikes = bool(items["has_dislikes"].any())
        numbered = numbered_events(events, ids, with_values, types, with_dislikes, with_baskets)
        of_users = tables.keep("timelines", build_timelines(numbered, users))
        if guests is not None:
            rows = types.read(guests, "basket", "item", "time", "dislike", with_interests=False)
            guests = tables.keep("guests", guest_timelines(rows, item_numbers(events, items["id"])))
        return NumberedLog(users, of_users, items, has_times, guests)

    @property
    def item_keys(self) -> Array:
        """A hash of each item's id."""
        return np.asarray(self.items["key"])


def item_numbers(beside: DataFrame, ids: pd.Series) -> DataFrame:
    """A Spark table of `tables.ITEMS` that numbers each id by its place in `ids`.

    It belongs to the same session as `beside`.
    """
    table = pd.DataFrame({"item": np.arange(len(ids), dtype=np.int32), "id": ids.to_numpy(object)})
    return from_pandas(beside.sparkSession, table, ITEMS)
