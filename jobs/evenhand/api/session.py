"""The Spark session that a call of the API works in."""

from collections.abc import Collection
from pathlib import Path

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from evenhand.config.pipeline import SparkSettings
from evenhand.errors import InputError
from evenhand.recommend.rerankers.base import Signal
from evenhand.spark.conf import REQUIRED_CONF
from evenhand.spark.scratch import private_scratch
from evenhand.spark.session import start_spark
from evenhand.spark.versions import Library


def active_or_local_session(signals: Collection[Signal]) -> SparkSession:
    """The caller's active Spark session, or else a new local one that can compute the signals."""
    if spark := SparkSession.getActiveSession():
        return spark
    libraries: list[Library] = ["graphframes"] if "pagerank" in signals else []
    log = Path(private_scratch(), "spark.log")
    return start_spark("evenhand", SparkSettings(master="local[*]"), log, libraries, short_job=True)


def require_usable(spark: SparkSession) -> None:
    """Raises if the caller's session has a setting under which the results would be wrong."""
    for setting in ("spark.sql.execution.arrow.useLargeVarTypes", "spark.sql.timestampType"):
        if str(spark.conf.get(setting)).lower() != REQUIRED_CONF[setting].lower():
            raise InputError(
                f"Evenhand cannot work with this session's {setting}. "
                f"Call spark.conf.set({setting!r}, {REQUIRED_CONF[setting]!r}) first."
            )


def require_signals(spark: SparkSession, signals: Collection[Signal], has_times: bool) -> None:
    """Raises if PageRank is wanted, and the session or the events cannot give it."""
    if "pagerank" not in signals:
        return
    if not has_times:
        raise InputError("PageRank links consecutive items, so the training events need a `time`.")
    from graphframes import GraphFrame

    try:
        GraphFrame(spark.range(0), spark.range(0).selectExpr("id as src", "id as dst"))
    except (Py4JError, TypeError):
        raise InputError(
            "PageRank needs the GraphFrames jars in this session's spark.jars; "
            "evenhand.spark.jars.graphframes_jars() fetches them and gives their paths."
        ) from None
