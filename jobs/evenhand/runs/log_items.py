"""What a run knows about each item of the log, from the log itself and from the items file."""

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand import tables
from evenhand.catalogue import column_of, require_column
from evenhand.errors import InputError
from evenhand.recipes.merchandising.review import require_columns
from evenhand.recipes.rules import matches
from evenhand.runs.pinned import read_catalogue_file
from evenhand.runs.run import Run
from evenhand.spark.parts import read_folder


def item_titles(run: Run) -> pd.Series | None:
    """The title of each item of the log, trained on or not, indexed by id. None if none has one.

    The items file's title wins. Where it gives none, the usual one in the item's events stands.
    """
    items = _joined(run, read_catalogue_file(run))
    return items.set_index("id")["title"] if "title" in items else None


def describe_items(run: Run) -> pd.DataFrame:
    """A row for each numbered item, with whether the rules allow it."""
    pipeline, items_file = run.pipeline, read_catalogue_file(run)
    described, ids = _joined(run, items_file), used_item_ids(run)
    if pipeline.items and items_file is not None and not ids.isin(items_file["id"]).any():
        raise InputError(
            f"No item of the log, such as {ids.iloc[0]!r}, is in {pipeline.items.address}; "
            "check items.columns.item."
        )
    require_columns(pipeline.rules, described)
    for name, shelf in pipeline.shelves.items():
        require_columns(shelf.rules, described, f"shelves.{name}.rules")
        if shelf.column:
            require_column(described, shelf.column, f"shelves.{name}.for")
            if column_of(described, shelf.column).eq("").all():
                raise InputError(f"shelves.{name}.for: no item has a value in {shelf.column!r}.")
    allowed = ~matches(run.recipe.rules.block, described)
    if "available" in described:
        # An item that the file does not list is no longer on offer.
        allowed &= described.pop("available").eq(True).fillna(False).to_numpy(bool)
    if items_file is not None:
        described["listed"] = described["id"].isin(items_file["id"])
    return described.assign(allowed=allowed)


def _joined(run: Run, items_file: pd.DataFrame | None) -> pd.DataFrame:
    in_log = run.items.read_table().to_pandas().filter(["id", "title", "first_seen"])
    if items_file is None:
        return in_log
    joined = in_log.merge(
        items_file, on="id", how="left", suffixes=("_in_log", ""), validate="one_to_one"
    )
    if "title_in_log" in joined:
        has_own = joined["title"].notna() & (joined["title"] != "")
        joined["title"] = joined["title"].where(has_own, joined.pop("title_in_log"))
    return joined


def read_timelines(spark: SparkSession, run: Run) -> DataFrame:
    return read_folder(spark, run.timelines, tables.TIMELINES)


def used_item_ids(run: Run) -> pd.Series:
    """The ids of the items that some user has an event for."""
    items = run.items.read_table(columns=["id", "has_users"])
    return items["id"].filter(items["has_users"]).to_pandas()


def log_item_ids(run: Run) -> pd.Series:
    """The ids of all numbered items, in the order of the timelines' numbers."""
    return run.items.read_table(columns=["id"])["id"].to_pandas()
