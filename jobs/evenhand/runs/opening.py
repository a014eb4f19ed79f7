"""Opens a fold that an earlier stage wrote."""

from pyspark.sql import SparkSession

from evenhand.errors import EvenhandError
from evenhand.folds.fold import Fold
from evenhand.folds.log import NumberedLog
from evenhand.folds.selection import Selection
from evenhand.folds.tables import FileTables
from evenhand.models.base import Training
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.run import Run


def open_fold(spark: SparkSession, run: Run, files: FoldFiles) -> Fold:
    pipeline = run.pipeline
    work, tables = FileTables(spark, run.work), FileTables(spark, files.folder)
    users, timelines, histories = (
        work.find("users"),
        work.find("timelines"),
        tables.find("histories"),
    )
    if users is None or timelines is None or histories is None:
        raise EvenhandError(f"Tables are missing from {work.folder}; start the run again.")
    items = run.items.read_table().to_pandas()
    log = NumberedLog(users, timelines, items, pipeline.source.has_times)
    if pipeline.spark.partitions:
        histories = histories.repartition(pipeline.spark.partitions, "user")
    fields = files.selection.read_json()
    count = fields.pop("users")
    selection = Selection.from_json(fields, log.item_keys)
    training = Training(histories, files.read_catalogue(), count, selection.now, selection.horizon)
    return Fold(log, selection, training, tables)
