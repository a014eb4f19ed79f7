"""Waits for a cluster's executors, and checks that they can run Evenhand."""

import time
from importlib.metadata import version

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from evenhand.errors import EvenhandError, root_cause
from evenhand.spark.tasks import cores_asked_for

# Executors that were granted together register within moments of each other.
QUIET_SECONDS = 2.0


def await_executors(spark: SparkSession) -> None:
    """Checks the executors' Python, and waits for them unless the settings give their cores.

    Until one has registered, Spark claims to have two cores, whatever the cluster has.
    """
    context = spark.sparkContext
    _check_python(spark)
    seen = 0
    while not cores_asked_for(spark) and context.defaultParallelism > seen:
        seen = context.defaultParallelism
        time.sleep(QUIET_SECONDS)


def _check_python(spark: SparkSession) -> None:
    context, own = spark.sparkContext, version("evenhand")
    try:
        (theirs,) = context.parallelize(["evenhand"], 1).map(version).collect()
    except (Py4JJavaError, PySparkException) as error:
        problem = root_cause(error).rstrip(".")
    else:
        problem = "" if theirs == own else f"It has Evenhand {theirs}"
    if problem:
        raise EvenhandError(
            f"The executors cannot use the Python {context.pythonExec}. {problem}. Install "
            f"Evenhand {own} on them, under the driver's version of Python, and name that Python "
            "in PYSPARK_PYTHON."
        )
