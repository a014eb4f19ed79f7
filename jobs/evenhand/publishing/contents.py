"""The tables and pages that go into a version."""

from pyspark.sql import SparkSession

from evenhand.pipeline.folds import for_each_shelf, row_keys
from evenhand.pipeline.items import item_titles, log_item_ids, read_timelines
from evenhand.pipeline.run import Run
from evenhand.publish.files import VersionFiles
from evenhand.publish.writing import (
    item_table,
    visitors_list,
    write_keyed_shelf,
    write_lists,
    write_user_shelf,
)
from evenhand.recommend.shelves import USER
from evenhand.spark import tables
from evenhand.spark.files import read_parquet


def write_contents(spark: SparkSession, run: Run, files: VersionFiles) -> None:
    catalogue, recipes = run.final.read_catalogue(), run.recipes
    users = read_parquet(spark, run.users, schema=tables.USERS)

    def write(name: str) -> None:
        shelf, target = run.pipeline.shelves.get(name), files.shelf(name)
        source = run.final.shelf(name).lists if shelf else run.final.lists
        if shelf and shelf.for_ != USER:
            lists, keys = (
                read_parquet(spark, source, schema=tables.LISTS),
                row_keys(shelf, catalogue),
            )
            write_keyed_shelf(target, lists, shelf.key_column, keys, catalogue)
            return
        lists = read_parquet(spark, source, schema=_user_lists(run))
        if shelf:
            write_user_shelf(target, lists, users, catalogue)
        else:
            write_lists(files, lists, users, read_timelines(spark, run), catalogue)
        target.visitors.write_table(visitors_list(catalogue, recipes[name]))

    for_each_shelf(write, recipes)
    files.items.write_table(item_table(log_item_ids(run), catalogue, item_titles(run)))
    copies = {run.final.factors: files.factors, run.exposure: files.exposure}
    for source, target in (copies | {run.artifacts: files.artifacts}).items():
        if source.exists():
            source.copy_to(target)


def _user_lists(run: Run) -> str:
    """The schema of the run's lists for users."""
    return f"{tables.LISTS}, {tables.BECAUSE}" if run.pipeline.reasons else tables.LISTS
