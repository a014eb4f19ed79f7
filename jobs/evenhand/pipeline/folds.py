"""Opens the log and the folds that the `prepare` stage wrote, as each shelf sees them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import Fold, TrainingWindows
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.settings import HistoryContent
from evenhand.dataset.splits import Selection
from evenhand.dataset.training import Training
from evenhand.dataset.user_attributes import USER_ATTRIBUTES, Attribute, UserAttributes
from evenhand.errors import EvenhandError
from evenhand.pipeline.items import read_item_table
from evenhand.pipeline.run import FoldFiles, Run
from evenhand.recommend.rules.apply import exclusions_of
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelf_folds import shelf_folds
from evenhand.recommend.shelves import MAIN
from evenhand.spark.parquet import FileTableStore, TableStore
from evenhand.storage import Location

T = TypeVar("T")
SHELVES_AT_ONCE = 4
# In a run's work folder: an `Attribute` for each column of the table `USER_ATTRIBUTES`.
ATTRIBUTES_FILE = "user-attributes.json"
# Beside it: the `event_types` of the log, if it has any.
EVENT_TYPES_FILE = "event-types.json"


def open_log(spark: SparkSession, run: Run) -> NumberedLog:
    tables = FileTableStore(spark, run.work)
    users, timelines = _require_table(tables, "users"), _require_table(tables, "timelines")
    items, has_times = run.items_path.read_table().to_pandas(), run.pipeline.source.has_times
    attributes = None
    if (table := tables.find(USER_ATTRIBUTES)) is not None:
        attributes = UserAttributes(table, read_attributes(run))
    guests, types_file = tables.find("guests"), run.work / EVENT_TYPES_FILE
    event_types = tuple(types_file.read_json()) if types_file.exists() else ()
    return NumberedLog(users, timelines, items, has_times, guests, attributes, event_types)


def read_attributes(run: Run) -> list[Attribute]:
    """Returns the users' attributes, as the `prepare` stage found them."""
    file = run.work / ATTRIBUTES_FILE
    return list(map(Attribute.model_validate, file.read_json())) if file.exists() else []


def open_fold(spark: SparkSession, run: Run, files: FoldFiles) -> Fold:
    return open_folds(spark, run, [files])[0]


def open_folds(spark: SparkSession, run: Run, folds: Sequence[FoldFiles]) -> list[Fold]:
    """Opens several folds as each other's training windows, so that they share fitted models."""
    log = open_log(spark, run)
    windows = _windows_on_disk(spark, run, log, run.recipe.rules, run.work)
    return [windows.register_fold(_read_fold(spark, run, log, files)) for files in folds]


def open_backtest_folds(spark: SparkSession, run: Run, count: int) -> list[Fold]:
    """Opens the test and the validation fold, and makes earlier ones, up to `count` in all."""
    log, pipeline = open_log(spark, run), run.pipeline
    windows = _windows_on_disk(spark, run, log, run.recipe.rules, run.work)
    folds = [_read_fold(spark, run, log, files) for files in (run.test_fold, run.validation_fold)]
    for fold in windows.folds_before(folds[-1], count - len(folds)):
        folds.append(fold.with_signals(pipeline.all_signals(), pipeline.popularity))
    return [windows.register_fold(fold, follows_test_fold=False) for fold in folds]


def open_shelves(
    spark: SparkSession, run: Run, files: FoldFiles, fold: Fold | None = None
) -> dict[str, Fold]:
    """Returns a fold as each shelf sees it, by name. Pass `fold` if it is open already."""
    fold, recipes = fold or open_fold(spark, run, files), run.recipes
    folders = {name: files.shelf(name).folder for name in recipes}
    return shelf_folds(
        fold,
        run.shelves,
        recipes,
        lambda name: FileTableStore(spark, folders[name]),
        lambda name: _windows_on_disk(spark, run, fold.log, recipes[name].rules, folders[name]),
    )


def for_each_shelf(work: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    """Calls `work` with each shelf's name, several at a time, and returns the results by name.

    A shelf's Spark jobs are small, and one after another they would leave most cores idle.
    """
    if len(names) == 1:
        return {name: work(name) for name in names}
    with ThreadPoolExecutor(SHELVES_AT_ONCE) as pool:
        return dict(zip(names, pool.map(work, names), strict=True))


def shelf_warnings(name: str, warnings: Iterable[str]) -> list[str]:
    """Puts the shelf's name before each warning. The main list has no name."""
    return [text if name == MAIN else f"Shelf {name}: {text}" for text in warnings]


def training_windows(
    pipeline: Pipeline,
    log: NumberedLog,
    item_table: Callable[[], pd.DataFrame],
    rules: Rules,
    inputs: Collection[HistoryContent],
    tables_of: Callable[[str], TableStore],
) -> TrainingWindows:
    """Returns the log's earlier training windows, split as the pipeline says, under these rules."""
    return TrainingWindows(
        log,
        item_table,
        pipeline.prepare,
        pipeline.split,
        pipeline.zone,
        pipeline.popularity,
        partial(exclusions_of, rules),
        inputs,
        tables_of,
    )


def _windows_on_disk(
    spark: SparkSession, run: Run, log: NumberedLog, rules: Rules, folder: Location
) -> TrainingWindows:
    def tables_of(window: str) -> TableStore:
        return FileTableStore(spark, folder / "windows" / window)

    item_table = partial(read_item_table, run)
    return training_windows(run.pipeline, log, item_table, rules, run.pipeline.inputs(), tables_of)


def _read_fold(spark: SparkSession, run: Run, log: NumberedLog, files: FoldFiles) -> Fold:
    """Reads what `FoldFiles.write` wrote."""
    tables = FileTableStore(spark, files.folder)
    histories = _require_table(tables, "histories")
    if run.pipeline.spark.partitions:
        histories = histories.repartition(run.pipeline.spark.partitions, "user")
    stored = files.selection.read_json()
    users, mean_value = stored.pop("users"), stored.pop("usual_value")
    selection = Selection.from_json(stored, log.item_keys)
    training = Training(histories, files.read_catalogue(), users, selection.now)
    return Fold(log, selection, training, tables, mean_value)


def _require_table(tables: FileTableStore, name: str) -> DataFrame:
    if (table := tables.find(name)) is None:
        raise EvenhandError(f"Tables are missing from {tables.folder}; start the run again.")
    return table
