"""Opens the log or a fold that an earlier stage wrote.

Opens a run's shelves on one of its folds, and says whose list each of their rows is.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.baskets import build_baskets
from evenhand.dataset.folds import Fold
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.selection import Selection
from evenhand.dataset.table_store import FileTableStore
from evenhand.dataset.training import Training
from evenhand.dataset.windows import TrainingWindows
from evenhand.errors import EvenhandError
from evenhand.pipeline.items import describe_items
from evenhand.pipeline.run import FoldFiles, Run
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelf_folds import for_items, for_values, with_repeats
from evenhand.recommend.shelves import ITEM, MAIN, TOGETHER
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


T = TypeVar("T")
MOST_AT_ONCE = 4


def for_each_shelf(work: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    """Does the work for each of the names, several at a time.

    A shelf's Spark jobs are small, and one after another they would leave most cores idle.
    """
    if len(names) == 1:
        return {name: work(name) for name in names}
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        return dict(zip(names, pool.map(work, names), strict=True))


def open_all(spark: SparkSession, run: Run, files: FoldFiles) -> dict[str, Fold]:
    """The fold itself, under `MAIN`, and as each shelf sees it."""
    fold = open_fold(spark, run, files)
    return {MAIN: fold, **open_shelves(spark, run, files, fold)}


def open_shelves(spark: SparkSession, run: Run, files: FoldFiles, fold: Fold) -> dict[str, Fold]:
    """The opened fold as each shelf sees it, by name. Each keeps tables of its own."""
    folds, held_out = {}, None
    if run.pipeline.reads_baskets and fold.selection.cuts:
        # The shelves share these, and the first to need them has them computed.
        held_out = build_baskets(fold, held_out=True).localCheckpoint(eager=False)
    for name, recipe in run.shelves.items():
        shelf, own = run.pipeline.shelves[name], fold
        if shelf.column:
            own = for_values(fold, shelf.column, held_out)
        elif shelf.for_ == ITEM:
            own = for_items(fold, held_out)
            if recipe.model.type == TOGETHER:
                own = own.with_goal_popularity()
        elif recipe.rules.repeats != fold.selection.repeats:
            past = training_windows(spark, run, fold.log, recipe.rules, files.shelf(name).folder)
            own = past.adopt(with_repeats(fold, recipe.rules.repeats, recipe.inputs()))
        folds[name] = replace(own, tables=FileTableStore(spark, files.shelf(name).folder))
    return folds


def shelf_warnings(name: str, warnings: Iterable[str]) -> list[str]:
    return [f"Shelf {name}: {text}" for text in warnings]
