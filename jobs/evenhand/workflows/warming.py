"""Starts Spark and imports the stages' libraries at the same time. Each takes seconds."""

import gc
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module

from pyspark.sql import SparkSession

from evenhand.spark.blocks import sum_blocks

# Each call to the JVM waits this long for the importing thread, in place of Python's 5 ms.
SWITCH_SECONDS = 0.0002
# These often need no Python workers, and wait for them when they do.
LIGHT_STAGES = {"ingest", "popularity"}


def warmed_up(start: Callable[[], SparkSession], stages: Collection[str]) -> SparkSession:
    """The session that `start` gives, with the stages imported and its Python workers starting."""

    def load() -> None:
        # Whatever fails here fails again, and is explained, in the stage that needs it.
        with suppress(Exception):
            for name in stages:
                import_module(f"evenhand.pipeline.stages.{name}")

    loading, usual = threading.Thread(target=load, daemon=True), sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    # Imports make millions of objects that all stay. Looking for garbage among them takes seconds,
    # now and again at the exit.
    gc.disable()
    loading.start()
    try:
        spark = start()
        if set(stages) - LIGHT_STAGES:
            threading.Thread(target=_start_workers, args=(spark,), daemon=True).start()
        return spark
    finally:
        loading.join()
        sys.setswitchinterval(usual)
        gc.freeze()
        gc.enable()


def _start_workers(spark: SparkSession) -> None:
    """Runs an empty Python task. It has one core, and the first stages go ahead on the others."""
    with suppress(Exception):
        sum_blocks(spark.range(1, numPartitions=1), lambda block: {})
