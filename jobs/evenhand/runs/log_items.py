"""What a run knows about each item of the log, from the log itself and from the items file."""

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand import tables
from evenhand.errors import InputError
from evenhand.runs.pinned import read_catalogue_file
from evenhand.runs.run import Run
from evenhand.spark.files import read_frame


def item_titles(run: Run) -> pd.Series | None:
    """The title of each item of the log, trained on or not, indexed by id. None if none has one.

    The items file's title wins. Where it gives none, the usual one in the item's events stands.
    """
    items = _joined(run, read_catalogue_file(run))
    return items.set_index("id")["title"] if "title" in items else None


def describe_items(run: Run) -> tuple[pd.DataFrame, list[str]]:
    """A row for each item of the timelines, with whether the rules allow it; and any warnings."""
    pipeline, items_file, warnings = run.pipeline, read_catalogue_file(run), []
    described = _joined(run, items_file)
    ids = described["id"]
    if pipeline.items and items_file is not None and not ids.isin(items_file["id"]).any():
        raise InputError(
            f"No item of the log, such as {ids[0]!r}, is in {pipeline.items.path}; "
            "check items.columns.item."
        )
    allowed = ~ids.isin(pipeline.rules.block)
    if "available" in described:
        # An item that the file does not list is no longer on offer.
        allowed &= described.pop("available").eq(True).fillna(False).astype(bool)
    if unknown := sorted(set(pipeline.rules.block) - set(ids)):
        warnings.append(f"rules.block names items that the log lacks: {', '.join(unknown[:5])}.")
    return described.assign(allowed=allowed), warnings


def _joined(run: Run, items_file: pd.DataFrame | None) -> pd.DataFrame:
    in_log = run.items.read_table().to_pandas().filter(["id", "title"])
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
    return read_frame(spark, run.timelines, schema=tables.TIMELINES)


def log_item_ids(run: Run) -> pd.Series:
    return run.items.read_table(columns=["id"])["id"].to_pandas()
