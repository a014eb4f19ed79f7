"""What a run knows about each item of the log, from the log itself and from the items file."""

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand import limits
from evenhand.dataset.catalogue import item_column, require_column
from evenhand.errors import InputError
from evenhand.ingest.archive.commands import archive_folder
from evenhand.ingest.items import ItemsFile, read_items_file
from evenhand.ingest.sources.snapshots import open_snapshot
from evenhand.pipeline.results import IngestResult
from evenhand.pipeline.run import Run
from evenhand.recommend.rules.review import require_columns
from evenhand.recommend.rules.rulebook import blocked_items
from evenhand.results import StageResult
from evenhand.runs.pinned import ITEMS, PIN, pinned_settings, read_events, read_pinned_items
from evenhand.spark import tables
from evenhand.spark.parquet import read_folder

# So many events show which column of the items file holds the log's ids.
SAMPLE_EVENTS = 20_000
# One bad row is a large share of a small catalogue, so this many never stop a run.
FEW_REJECTED = 10


def pin_items(spark: SparkSession | None, run: Run, ingested: IngestResult) -> IngestResult:
    """Reads the items file into the run's work folder, and adds what it found to ingest's result.

    The events must be pinned already. Only a table needs `spark`.
    """
    if not (settings := run.pipeline.items):
        return ingested
    fetched = None
    if settings.is_table:
        assert spark
        snapshot = open_snapshot(spark, settings)
        fetched = snapshot.first_rows(limits.MAX_ITEMS + 1)
        ingested.input.items_snapshot = snapshot.id
    found = read_items_file(
        settings,
        fetched,
        log_items=_sampled_items(spark, run),
        log_has_titles=bool(pinned_settings(run).columns.title),
        date=ingested.date,
    )
    (run.work / ITEMS).write_table(pa.Table.from_pandas(found.items, preserve_index=False))
    added = dict(ingested.merged(_keep_rejected(run, found)))
    return ingested.model_copy(
        update=added | {"recognised": [*ingested.recognised, *found.recognised]}
    )


def first_item_ids(events: DataFrame) -> pd.Series:
    """The item ids of the first events, by which the items file's id column is recognised."""
    rows = events.select("item").limit(SAMPLE_EVENTS).collect()
    return pd.Series([row["item"] for row in rows], dtype=object)


def _sampled_items(spark: SparkSession | None, run: Run) -> pd.Series:
    """The item ids of some of the pinned events."""
    if run.pipeline.source.is_table:
        assert spark
        return first_item_ids(read_events(spark, run))
    ids: list[str] = []
    for part in reversed((run.work / PIN).read_json()["parts"]):
        items = (archive_folder(run.pipeline) / part).read_table(columns=["item"])["item"]
        ids += items[:SAMPLE_EVENTS].to_pylist()
        if len(ids) >= SAMPLE_EVENTS:
            break
    return pd.Series(ids, dtype=object)


def _keep_rejected(run: Run, found: ItemsFile) -> StageResult:
    """Writes the rejected rows where the user can look at them. Raises if they are too many."""
    kept_in, rejected = run.root / "rejected-items.jsonl", found.rejected
    if rejected.empty:
        kept_in.delete()
        return StageResult()
    kept_in.write_bytes(rejected.to_json(orient="records", lines=True, force_ascii=False).encode())
    message = (
        f"{len(rejected):,} of {found.rows:,} rows of {found.settings.address} were rejected, the "
        f"first because {rejected['reason'].iloc[0]}. They are in {kept_in}."
    )
    if len(rejected) > max(run.pipeline.validation.max_rejected * found.rows, FEW_REJECTED):
        raise InputError(message)
    return StageResult(counts={"rejected_items": len(rejected)}, warnings=[message])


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
