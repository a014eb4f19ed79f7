"""Opens the log or a fold that an earlier stage wrote."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.selection import Selection
from evenhand.dataset.settings import Rules
from evenhand.dataset.table_store import FileTableStore
from evenhand.dataset.windows import TrainingWindows
from evenhand.errors import EvenhandError
from evenhand.folds.fold import Fold
from evenhand.folds.log import NumberedLog
from evenhand.models.base import Training
from evenhand.pipeline.items import describe_items
from evenhand.pipeline.run import Run
from evenhand.runs.fold_files import FoldFiles
from evenhand.storage import Location


def open_log(spark: SparkSession, run: Run) -> NumberedLog:
    work = FileTableStore(spark, run.work)
    users, timelines = _table(work, "users"), _table(work, "timelines")
    items = run.items.read_table().to_pandas()
    return NumberedLog(users, timelines, items, run.pipeline.source.has_times, work.find("guests"))


def open_fold(spark: SparkSession, run: Run, files: FoldFiles) -> Fold:
    return open_folds(spark, run, [files])[0]


def open_folds(spark: SparkSession, run: Run, folds: Sequence[FoldFiles]) -> list[Fold]:
    """Folds that are opened together are each other's windows, and so share fitted models."""
    past = training_windows(spark, run, open_log(spark, run), run.recipe.rules, run.work)
    return [past.adopt(_fold(spark, run, past.log, files)) for files in folds]


def training_windows(
    spark: SparkSession, run: Run, log: NumberedLog, rules: Rules, folder: Location
) -> TrainingWindows:
    """The way back through the log under these rules. Its folds keep their tables in `folder`."""
    pipeline = run.pipeline
    return TrainingWindows(
        log,
        lambda: describe_items(run),
        pipeline.prepare,
        pipeline.split,
        pipeline.zone,
        pipeline.popularity,
        rules,
        pipeline.inputs(),
        lambda name: FileTableStore(spark, folder / "windows" / name),
    )


def _fold(spark: SparkSession, run: Run, log: NumberedLog, files: FoldFiles) -> Fold:
    tables = FileTableStore(spark, files.folder)
    histories = _table(tables, "histories")
    if run.pipeline.spark.partitions:
        histories = histories.repartition(run.pipeline.spark.partitions, "user")
    fields = files.selection.read_json()
    count, usual_value = fields.pop("users"), fields.pop("usual_value")
    selection = Selection.from_json(fields, log.item_keys)
    training = Training(histories, files.read_catalogue(), count, selection.now)
    return Fold(log, selection, training, tables, usual_value)


def _table(tables: FileTableStore, name: str) -> DataFrame:
    if (table := tables.find(name)) is None:
        raise EvenhandError(f"Tables are missing from {tables.folder}; start the run again.")
    return table
