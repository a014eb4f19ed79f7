"""Starts Spark for a run, with the jars and the settings that its log and its stages need."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from pyspark.sql import SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.home import evenhand_home, local_home
from evenhand.ingest.archive.ledger import Ledger, archive_folder
from evenhand.ingest.readers.files import list_files
from evenhand.ingest.sources.origins import libraries_of
from evenhand.pipeline.run import Run
from evenhand.pipeline.stage_names import STAGES
from evenhand.publish.mlflow.backend import check_mlflow_server, import_mlflow
from evenhand.publish.versions import VersionStore
from evenhand.spark.installation import Library
from evenhand.spark.session import start_spark, start_while_importing
from evenhand.storage import Location

# Below these sizes a night is so short that the JVM is tuned to start fast, and not to run long.
SMALL_LOG_BYTES = 50 << 20
SMALL_TABLE_ROWS = 1_000_000
# These stages often do without Spark's Python workers, so none is started ahead for them.
STAGES_WITHOUT_WORKERS = {"ingest", "popularity"}


def start_spark_for(run: Run, stages: Collection[str] = STAGES) -> SparkSession:
    """Starts the run's Spark session, and meanwhile imports what these stages will need."""

    def start() -> SparkSession:
        check_mlflow_server()
        pipeline = run.pipeline
        return start_spark(
            f"evenhand {pipeline.name}",
            pipeline.spark,
            spark_log(run),
            libraries_for(pipeline, run.root),
            is_small_log(pipeline, run.root),
        )

    start_workers = bool(set(stages) - STAGES_WITHOUT_WORKERS)
    return start_while_importing(start, partial(_import_libraries, stages), start_workers)


def _import_libraries(stages: Collection[str]) -> None:
    """Imports the stages, and the slow libraries that only some of them use."""
    import evenhand.pipeline.night

    if "validate" in stages:
        import evenhand.ingest.validation.expectations  # noqa: F401
    if "publish" in stages:
        import_mlflow()
        import mlflow.pyfunc  # noqa: F401


def spark_log(run: Run) -> Path:
    """The file that Spark logs to, on the driver's disk."""
    return local_home() / run.pipeline.name / "logs" / f"{run.id}.log"


def libraries_for(
    pipeline: Pipeline, root: Location, stages: Collection[str] = STAGES
) -> set[Library]:
    """Returns the JVM libraries that these stages use. `root` is the pipeline's folder."""
    libraries: set[Library] = {"s3"} if root.is_on_s3 else set()
    if "popularity" in stages and "pagerank" in pipeline.all_signals():
        libraries.add("graphframes")
    # `validate` reads a table of events again, but only `ingest` reads the items.
    origins_read = {"ingest": pipeline.origins, "validate": pipeline.origins[:1]}
    for origin in (origin for stage in stages for origin in origins_read.get(stage, ())):
        libraries |= libraries_of(origin, pipeline.spark.conf)
    return libraries


def is_small_log(pipeline: Pipeline, root: Location) -> bool:
    """Whether the log is small, as far as that can be told before Spark starts.

    Files are judged by the archive under `root`, or on the first night by their own size. A table
    is judged by the rows that the live version read.
    """
    if pipeline.source.is_table:
        live = VersionStore(root).live()
        return live is not None and live.manifest.counts.get("rows", 0) < SMALL_TABLE_ROWS
    ledger = Ledger.read(archive_folder(root)) or Ledger()
    size = sum(entry.size for entry in ledger.entries)
    size = size or list_files(pipeline.source.address, [evenhand_home()]).size
    return size < SMALL_LOG_BYTES
