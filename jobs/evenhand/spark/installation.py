"""The Spark and the Java that are installed: finding them, and checking that they fit.

All that differs between the supported versions of Spark is in `SparkVersion`.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Literal

from evenhand.errors import EvenhandError

INSTALL_JAVA = "install Java 17 and point JAVA_HOME at it"

# What a run may need besides Spark itself. Each is a few jars.
Library = Literal["graphframes", "s3", "delta", "iceberg", "postgresql"]


@dataclass(frozen=True)
class SparkVersion:
    """A supported version of Spark, and what it needs."""

    name: str
    javas: tuple[int, ...]
    newest_python: tuple[int, int]
    # Maven coordinates. The jars for S3 are those that this Spark's Hadoop was built with.
    jars: Mapping[Library, tuple[str, ...]]
    # The class with which that Hadoop searches AWS's default chain of credentials.
    aws_credentials_provider: str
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
    aws_credentials_provider="software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider",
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
    aws_credentials_provider="com.amazonaws.auth.DefaultAWSCredentialsProviderChain",
    names_edge_columns=False,
    quotes_zoneless_times=False,
)


@cache
def spark_in_use() -> SparkVersion:
    """Returns the version of the installed PySpark, or raises if Evenhand does not run on it."""
    installed = version("pyspark")
    for known in (SPARK_4_1, SPARK_3_5):
        if installed.startswith(f"{known.name}."):
            return known
    raise EvenhandError(
        f"Evenhand runs on Spark 4.1 or 3.5, and PySpark is {installed}: install the one that your "
        "cluster has, as with `pip install 'pyspark==4.1.*'`."
    )


def check_installation() -> None:
    """Raises unless Python, Java, PySpark and the Spark that it would start suit each other."""
    spark = spark_in_use()
    if sys.version_info[:2] > spark.newest_python:
        raise EvenhandError(
            "Spark {} cannot run on Python {}.{}: use Python {}.{}.".format(
                spark.name, *sys.version_info[:2], *spark.newest_python
            )
        )
    if (java := java_version(find_java())) not in spark.javas:
        raise EvenhandError(f"Spark {spark.name} cannot run on Java {java}: {INSTALL_JAVA}.")
    _check_pyspark_is_whole()
    _check_spark_home()


def spark_home() -> Path:
    """Returns the folder of the Spark that PySpark starts: SPARK_HOME, or else its own."""
    return Path(os.environ.get("SPARK_HOME") or str(distribution("pyspark").locate_file("pyspark")))


def site_defaults() -> dict[str, str]:
    """Returns the settings in spark-defaults.conf, so that ours can keep or extend them."""
    folder = Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf")
    with suppress(FileNotFoundError):
        text = (folder / "spark-defaults.conf").read_text("utf-8", "replace")
        return {key: value for key, value in _properties(text) if key.startswith("spark.")}
    return {}


def _properties(text: str) -> Iterator[tuple[str, str]]:
    """Reads Java's format for properties, where a backslash escapes a character or a line's end."""

    def unescaped(escape: re.Match[str]) -> str:
        controls = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
        return chr(int(escape[1], 16)) if escape[1] else controls.get(escape[2], escape[2])

    for line in re.findall(r"(?m)^[ \t]*(?:[#!].*|((?:\\[\s\S]|[^\\\n])+))", text):
        if entry := re.match(r"([^\s=:]+)\s*[=:]?(.*)", re.sub(r"\\\n[ \t]*", "", line)):
            yield entry[1], re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", unescaped, entry[2]).strip()


def find_java() -> str:
    """Returns the path of the Java that Spark starts: that in JAVA_HOME, or else on PATH."""
    home = os.environ.get("JAVA_HOME")
    if java := shutil.which("java", path=str(Path(home, "bin")) if home else None):
        return java
    where = f"in JAVA_HOME ({home})" if home else "on PATH"
    raise EvenhandError(f"There is no Java {where}: {INSTALL_JAVA}.")


@cache
def java_version(java: str) -> int:
    """Returns Java's major version. It runs the program, which may be a script that starts any."""
    output = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace")
    if major := re.search(r'version "(?:1\.)?(\d+)', output.stderr + output.stdout):
        return int(major[1])
    raise EvenhandError(f"{java} does not start: {INSTALL_JAVA}.")


def _check_pyspark_is_whole() -> None:
    """Raises if another package has overwritten PySpark's files.

    The package pyspark-client has files of the same names, and whichever came last wins.
    """
    with suppress(PackageNotFoundError):
        client, installed = version("pyspark-client"), version("pyspark")
        stamp = Path(str(distribution("pyspark").locate_file("pyspark/version.py")))
        if installed not in stamp.read_text():
            raise EvenhandError(
                f"pyspark-client {client} has overwritten PySpark's files: run "
                f"`pip install --force-reinstall --no-deps pyspark=={installed}`."
            )


def _check_spark_home() -> None:
    home = spark_home()
    versions = [jar.stem.rpartition("-")[2] for jar in (home / "jars").glob("spark-core_*.jar")]
    if not versions:
        raise EvenhandError(f"There is no Spark in {home}: correct SPARK_HOME, or unset it.")
    if not versions[0].startswith(f"{spark_in_use().name}."):
        raise EvenhandError(
            f"The spark-submit in SPARK_HOME ({home}) is Spark {versions[0]}, but PySpark is "
            f"{version('pyspark')}: install the same version of PySpark, or unset SPARK_HOME."
        )
