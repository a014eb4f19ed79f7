"""All that differs between the versions of Spark that Evenhand runs on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Literal

from evenhand.errors import EvenhandError

# What a run may need besides Spark itself. Each is a few jars.
Library = Literal["graphframes", "s3", "delta", "iceberg", "postgresql"]


@dataclass(frozen=True)
class SparkVersion:
    name: str
    javas: tuple[int, ...]
    newest_python: tuple[int, int]
    # Maven coordinates. The jars for S3 are those that this Spark's Hadoop was built with.
    jars: Mapping[Library, tuple[str, ...]]
    # The class with which that Hadoop makes AWS's usual search for keys.
    aws_search: str
    # Whether this Spark's GraphFrames must be told which columns of the edges a message reads.
    names_edge_columns: bool
    # Whether it quotes a time without a zone in a condition that it sends to a database.
    quotes_zoneless_times: bool


_POSTGRESQL = ("org.postgresql:postgresql:42.7.15",)

SPARK_4_1 = SparkVersion(
    "4.1",
    javas=(17, 21),
    newest_python=(3, 14),
    jars={
        "graphframes": (
            "io.graphframes:graphframes-spark4_2.13:0.12.3",
            "io.graphframes:graphframes-graphx-spark4_2.13:0.12.3",
        ),
        "s3": (
            "org.apache.hadoop:hadoop-aws:3.4.2",
            "software.amazon.awssdk:bundle:2.29.52",
            "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.2.1",
        ),
        "delta": (
            "io.delta:delta-spark_4.1_2.13:4.4.1",
            "io.delta:delta-storage:4.4.1",
            "io.delta:delta-kernel-api:4.4.1",
            "io.delta:delta-kernel-defaults:4.4.1",
        ),
        "iceberg": ("org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0",),
        "postgresql": _POSTGRESQL,
    },
    aws_search="software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider",
    names_edge_columns=True,
    quotes_zoneless_times=True,
)

SPARK_3_5 = SparkVersion(
    "3.5",
    javas=(8, 11, 17),
    # Its pickler overflows the stack on 3.14.
    newest_python=(3, 13),
    jars={
        "graphframes": (
            "io.graphframes:graphframes-spark3_2.12:0.11.0",
            "io.graphframes:graphframes-graphx-spark3_2.12:0.11.0",
        ),
        "s3": ("org.apache.hadoop:hadoop-aws:3.3.4", "com.amazonaws:aws-java-sdk-bundle:1.12.262"),
        "delta": ("io.delta:delta-spark_2.12:3.3.2", "io.delta:delta-storage:3.3.2"),
        "iceberg": ("org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.12.0",),
        "postgresql": _POSTGRESQL,
    },
    aws_search="com.amazonaws.auth.DefaultAWSCredentialsProviderChain",
    names_edge_columns=False,
    quotes_zoneless_times=False,
)


@cache
def spark_in_use() -> SparkVersion:
    """The Spark version of the installed PySpark. Raises if Evenhand does not run on it."""
    installed = version("pyspark")
    for known in (SPARK_4_1, SPARK_3_5):
        if installed.startswith(f"{known.name}."):
            return known
    raise EvenhandError(
        f"Evenhand runs on Spark 4.1 or 3.5, and PySpark is {installed}: install the one that your "
        "cluster has, as with `pip install 'pyspark==4.1.*'`."
    )
