"""Opens the log or a fold that an earlier stage wrote."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession

from evenhand.errors import EvenhandError
from evenhand.folds.fold import Fold
from evenhand.folds.log import NumberedLog
from evenhand.folds.selection import Selection
from evenhand.folds.tables import FileTables
from evenhand.models.base import Training
from evenhand.recipes.windows import Past
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.log_items import describe_items
from evenhand.runs.run import Run


def open_log(spark: SparkSession, run: Run) -> NumberedLog:
    work = FileTables(spark, run.work)
    users, timelines = _table(work, "users"), _table(work, "timelines")
    items = run.items.read_table().to_pandas()
    return NumberedLog(users, timelines, items, run.pipeline.source.has_times)


def open_fold(spark: SparkSession, run: Run, files: FoldFiles) -> Fold:
    return open_folds(spark, run, [files])[0]


def open_folds(spark: SparkSession, run: Run, folds: Sequence[FoldFiles]) -> list[Fold]:
    """Folds that are opened together are each other's windows, and so share fitted models."""
    pipeline = run.pipeline
    past = Past(
        open_log(spark, run),
        lambda: describe_items(run)[0],
        pipeline.prepare,
        pipeline.split,
        pipeline.zone,
        pipeline.popularity,
        pipeline.rules,
        pipeline.inputs(),
        lambda name: FileTables(spark, run.work / "windows" / name),
    )
    return [past.adopt(_fold(spark, run, past.log, files)) for files in folds]


def _fold(spark: SparkSession, run: Run, log: NumberedLog, files: FoldFiles) -> Fold:
    tables = FileTables(spark, files.folder)
    histories = _table(tables, "histories")
    if run.pipeline.spark.partitions:
        histories = histories.repartition(run.pipeline.spark.partitions, "user")
    fields = files.selection.read_json()
    count = fields.pop("users")
    selection = Selection.from_json(fields, log.item_keys)
    training = Training(histories, files.read_catalogue(), count, selection.now)
    return Fold(log, selection, training, tables)


def _table(tables: FileTables, name: str) -> DataFrame:
    if (table := tables.find(name)) is None:
        raise EvenhandError(f"Tables are missing from {tables.folder}; start the run again.")
    return table
