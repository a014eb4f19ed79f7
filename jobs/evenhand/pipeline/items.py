"""What a run knows about each item of the log, from the log itself and from the items file."""

from collections.abc import Sequence

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.errors import InputError
from evenhand.ingest.settings import ItemsSettings
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import read_items_copy
from evenhand.recommend.rules.base import ItemChoice
from evenhand.recommend.rules.filters import blocked_items
from evenhand.spark import tables
from evenhand.spark.parquet import read_folder_in_python


def build_item_table(
    log_items: pd.DataFrame, items_file: pd.DataFrame | None, settings: ItemsSettings | None
) -> pd.DataFrame:
    """Returns a row for each numbered item, with the columns of the items file.

    `listed` says whether the file has the item, and `allowed` whether it is available.

    Args:
        log_items: The `items` of a `NumberedLog`.
        items_file: The `items` of an `ItemsFile`, if there is one.
        settings: That file's settings.
    """
    items = _join_items(log_items, items_file)
    if items_file is None or settings is None:
        return items.assign(allowed=True)
    listed = items["id"].isin(items_file["id"])
    if not listed[log_items["has_users"]].any():
        example = items["id"][log_items["has_users"]].iloc[0]
        raise InputError(
            f"No item of the log, such as {example!r}, is in {settings.address}; check which "
            "column holds the ids (items.columns.item)."
        )
    # A file that says what is in stock is taken to list all that is on sale.
    only_listed = "available" in items if settings.only_listed is None else settings.only_listed
    allowed = listed | (not only_listed)
    if "available" in items:
        allowed &= items.pop("available").ne(False)
    return items.assign(listed=listed, allowed=allowed)


def without_blocked(items: pd.DataFrame, blocklist: Sequence[str | ItemChoice]) -> pd.DataFrame:
    """Returns the result of `build_item_table`, in which blocked items are no longer `allowed`."""
    return items.assign(allowed=items["allowed"] & ~blocked_items(blocklist, items))


def read_item_table(run: Run) -> pd.DataFrame:
    """Returns the table of items from which the `prepare` stage built the run's folds."""
    items = build_item_table(_read_log_items(run), read_items_copy(run), run.pipeline.items)
    return without_blocked(items, run.recipe.rules.block)


def item_titles(run: Run) -> pd.Series | None:
    """Returns each item's title by id, also for items that no fold trains on. None without any."""
    items = _join_items(_read_log_items(run), read_items_copy(run))
    return items.set_index("id")["title"] if "title" in items else None


def log_item_ids(run: Run) -> pd.Series:
    """Returns the ids of all numbered items, in the order of the timelines' numbers."""
    return run.items_path.read_table(columns=["id"])["id"].to_pandas()


def used_item_ids(run: Run) -> pd.Series:
    """Returns the ids of the items that some user has an event for."""
    items = run.items_path.read_table(columns=["id", "has_users"])
    return items["id"].filter(items["has_users"]).to_pandas()


def read_timelines(spark: SparkSession, run: Run) -> DataFrame:
    return read_folder_in_python(spark, run.timelines_path, tables.TIMELINES)


def _read_log_items(run: Run) -> pd.DataFrame:
    return run.items_path.read_table().to_pandas()


def _join_items(log_items: pd.DataFrame, items_file: pd.DataFrame | None) -> pd.DataFrame:
    """Joins the two tables. Where the items file gives no title, the log's usual one stands."""
    items = log_items.filter(["id", "title", "first_seen"])
    if items_file is None:
        return items
    items = items.merge(
        items_file, on="id", how="left", suffixes=("_in_log", ""), validate="one_to_one"
    )
    if "title_in_log" in items:
        has_title = items["title"].notna() & (items["title"] != "")
        items["title"] = items["title"].where(has_title, items.pop("title_in_log"))
    return items
