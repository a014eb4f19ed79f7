"""The tables and pages that go into a version."""

from pyspark.sql import SparkSession

from evenhand import tables
from evenhand.catalogue import Catalogue
from evenhand.config.shelves import USER
from evenhand.runs.log_items import item_titles, log_item_ids, read_timelines
from evenhand.runs.run import Run
from evenhand.runs.shelves import row_keys
from evenhand.spark.files import read_frame
from evenhand.store.files import VersionFiles
from evenhand.store.writing import (
    item_table,
    visitors_list,
    write_keyed_shelf,
    write_lists,
    write_user_shelf,
)


def write_contents(spark: SparkSession, run: Run, files: VersionFiles) -> None:
    catalogue = run.final.read_catalogue()
    write_lists(
        files,
        read_frame(spark, run.final.lists, schema=_user_lists(run)),
        read_frame(spark, run.users, schema=tables.USERS),
        read_timelines(spark, run),
        catalogue,
    )
    files.visitors.write_table(visitors_list(catalogue, run.recipe))
    _write_shelves(spark, run, files, catalogue)
    files.items.write_table(item_table(log_item_ids(run), catalogue, item_titles(run)))
    copies = {run.final.factors: files.factors, run.exposure: files.exposure}
    for source, target in (copies | {run.artifacts: files.artifacts}).items():
        if source.exists():
            source.copy_to(target)


def _write_shelves(
    spark: SparkSession, run: Run, files: VersionFiles, catalogue: Catalogue
) -> None:
    for name, recipe in run.shelves.items():
        shelf, target = run.pipeline.shelves[name], files.shelf(name)
        schema = _user_lists(run) if shelf.for_ == USER else tables.LISTS
        lists = read_frame(spark, run.final.shelf(name).lists, schema=schema)
        if shelf.for_ == USER:
            users = read_frame(spark, run.users, schema=tables.USERS)
            write_user_shelf(target, lists, users, catalogue)
            target.visitors.write_table(visitors_list(catalogue, recipe))
        else:
            keys = row_keys(shelf, catalogue)
            write_keyed_shelf(target, lists, shelf.key_column, keys, catalogue)


def _user_lists(run: Run) -> str:
    """The schema of the run's lists for users."""
    return f"{tables.LISTS}, {tables.BECAUSE}" if run.pipeline.reasons else tables.LISTS
