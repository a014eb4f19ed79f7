"""Finds Spark and Java, and names whatever does not fit before any work starts."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path

from evenhand.errors import EvenhandError
from evenhand.spark.versions import spark_in_use

INSTALL_JAVA = "install Java 17 and point JAVA_HOME at it"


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
    """The Spark that PySpark starts: that in SPARK_HOME, or else its own."""
    return Path(os.environ.get("SPARK_HOME") or str(distribution("pyspark").locate_file("pyspark")))


def site_defaults() -> dict[str, str]:
    """The settings in spark-defaults.conf. One that Evenhand gives would replace them."""
    folder = Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf")
    with suppress(FileNotFoundError):
        text = (folder / "spark-defaults.conf").read_text("utf-8", "replace")
        return {key: value for key, value in _properties(text) if key.startswith("spark.")}
    return {}


def _properties(text: str) -> Iterator[tuple[str, str]]:
    """Reads Java's format for properties, where a backslash escapes a character or a line's end."""

    def unescaped(found: re.Match[str]) -> str:
        controls = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
        return chr(int(found[1], 16)) if found[1] else controls.get(found[2], found[2])

    for line in re.findall(r"(?m)^[ \t]*(?:[#!].*|((?:\\[\s\S]|[^\\\n])+))", text):
        if entry := re.match(r"([^\s=:]+)\s*[=:]?(.*)", re.sub(r"\\\n[ \t]*", "", line)):
            yield entry[1], re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", unescaped, entry[2]).strip()


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    if java := shutil.which("java", path=str(Path(home, "bin")) if home else None):
        return java
    where = f"in JAVA_HOME ({home})" if home else "on PATH"
    raise EvenhandError(f"There is no Java {where}: {INSTALL_JAVA}.")


@cache
def java_version(java: str) -> int:
    # It is asked, because it may be a script that starts any other.
    said = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace")
    if found := re.search(r'version "(?:1\.)?(\d+)', said.stderr + said.stdout):
        return int(found[1])
    raise EvenhandError(f"{java} does not start: {INSTALL_JAVA}.")


def _check_pyspark_is_whole() -> None:
    """Raises if another package has overwritten PySpark's files.

    The package pyspark-client has files of the same names, and whichever came last wins.
    """
    with suppress(PackageNotFoundError):
        client, own = version("pyspark-client"), version("pyspark")
        stamp = Path(str(distribution("pyspark").locate_file("pyspark/version.py")))
        if own not in stamp.read_text():
            raise EvenhandError(
                f"pyspark-client {client} has overwritten PySpark's files: run "
                f"`pip install --force-reinstall --no-deps pyspark=={own}`."
            )


def _check_spark_home() -> None:
    home = spark_home()
    found = [jar.stem.rpartition("-")[2] for jar in (home / "jars").glob("spark-core_*.jar")]
    if not found:
        raise EvenhandError(f"There is no Spark in {home}: correct SPARK_HOME, or unset it.")
    if not found[0].startswith(f"{spark_in_use().name}."):
        raise EvenhandError(
            f"The spark-submit in SPARK_HOME ({home}) is Spark {found[0]}, but PySpark is "
            f"{version('pyspark')}: install the same version of PySpark, or unset SPARK_HOME."
        )
