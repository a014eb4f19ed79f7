"""What a run needs of Spark, as far as that can be told before Spark starts."""

from collections.abc import Collection
from pathlib import Path

from pyspark.sql import SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.home import evenhand_home, local_home
from evenhand.ingest.archive.ledger import Ledger
from evenhand.ingest.readers.files import list_files
from evenhand.ingest.sources.table_names import libraries_of
from evenhand.pipeline.run import Run
from evenhand.pipeline.tasks import STAGES
from evenhand.publish.mlflow.backend import check_mlflow_server
from evenhand.publish.versions import VersionStore
from evenhand.spark.session import start_spark
from evenhand.spark.versions import Library
from evenhand.storage import Location


def spark_log(run: Run) -> Path:
    return local_home() / run.pipeline.name / "logs" / f"{run.id}.log"


def start_spark_for(run: Run) -> SparkSession:
    check_mlflow_server()
    pipeline = run.pipeline
    return start_spark(
        f"evenhand {pipeline.name}",
        pipeline.spark,
        spark_log(run),
        libraries_for(pipeline, run.root),
        is_small_log(pipeline, run.root),
    )


SMALL_LOG_BYTES = 50 << 20
SMALL_TABLE_ROWS = 1_000_000


def libraries_for(
    pipeline: Pipeline, root: Location, stages: Collection[str] = STAGES
) -> set[Library]:
    """The libraries that these stages use. `root` is the pipeline's folder."""
    libraries: set[Library] = {"s3"} if root.is_on_s3 else set()
    if "popularity" in stages and "pagerank" in pipeline.all_signals():
        libraries.add("graphframes")
    readers = {"ingest": pipeline.origins, "validate": pipeline.origins[:1]}
    for origin in (origin for stage in stages for origin in readers.get(stage, ())):
        libraries |= libraries_of(origin, pipeline.spark.conf)
    return libraries


def is_small_log(pipeline: Pipeline, root: Location) -> bool:
    """Whether the log is small, by the ledger under `root` or else by the files themselves.

    A table is judged by the last run that read it.
    """
    if pipeline.source.is_table:
        live = VersionStore(root).live()
        return live is not None and live.manifest.counts.get("rows", 0) < SMALL_TABLE_ROWS
    ledger = Ledger.read(root / "ingest") or Ledger()
    ingested = sum(entry.size for entry in ledger.entries)
    return (
        ingested or list_files(pipeline.source.address, [evenhand_home()]).size
    ) < SMALL_LOG_BYTES
