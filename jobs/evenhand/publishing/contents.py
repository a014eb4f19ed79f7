"""The tables and pages that go into a version."""

from pyspark.sql import SparkSession

from evenhand import tables
from evenhand.runs.log_items import item_titles, log_item_ids, read_timelines
from evenhand.runs.run import Run
from evenhand.spark.files import read_frame
from evenhand.store.files import VersionFiles
from evenhand.store.writing import item_table, visitors_list, write_lists


def write_contents(spark: SparkSession, run: Run, files: VersionFiles) -> None:
    catalogue = run.final.read_catalogue()
    write_lists(
        files,
        read_frame(spark, run.final.lists, schema=tables.LISTS),
        read_frame(spark, run.users, schema=tables.USERS),
        read_timelines(spark, run),
        catalogue,
    )
    files.visitors.write_table(visitors_list(catalogue, run.recipe))
    files.items.write_table(item_table(log_item_ids(run), catalogue, item_titles(run)))
    for source, target in ((run.final.factors, files.factors), (run.artifacts, files.artifacts)):
        if source.exists():
            source.copy_to(target)
