"""What a run knows about each item of the log, from the log itself and from the items file."""

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.item_columns import item_column, require_column
from evenhand.errors import InputError
from evenhand.pipeline.pinned import read_pinned_items
from evenhand.pipeline.run import Run
from evenhand.recommend.rules.filters import blocked_items
from evenhand.recommend.rules.review import require_columns
from evenhand.spark import tables
from evenhand.spark.parquet import read_folder


def item_titles(run: Run) -> pd.Series | None:
    """The title of each item of the log, trained on or not, indexed by id. None if none has one.

    The items file's title wins. Where it gives none, the usual one in the item's events stands.
    """
    items = _joined(run, read_pinned_items(run))
    return items.set_index("id")["title"] if "title" in items else None


def describe_items(run: Run) -> pd.DataFrame:
    """A row for each numbered item, with whether the rules allow it."""
    pipeline, items_file = run.pipeline, read_pinned_items(run)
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
            if item_column(described, shelf.column).eq("").all():
                raise InputError(f"shelves.{name}.for: no item has a value in {shelf.column!r}.")
    if pipeline.items and items_file is not None:
        described = with_availability(described, items_file, pipeline.items.only_listed)
    is_available = described.get("allowed", True)
    return described.assign(
        allowed=~blocked_items(run.recipe.rules.block, described) & is_available
    )


def with_availability(
    described: pd.DataFrame, items_file: pd.DataFrame, only_listed: bool | None = None
) -> pd.DataFrame:
    """Adds `listed` and `allowed` to the log's items, which have the items file's columns."""
    listed = described["id"].isin(items_file["id"])
    if only_listed is None:
        only_listed = "available" in described
    allowed = listed | (not only_listed)
    if "available" in described:
        allowed &= described["available"].ne(False)
    described = described.drop(columns="available", errors="ignore")
    return described.assign(listed=listed, allowed=allowed)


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
