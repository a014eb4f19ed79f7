"""The installation's checks, the jars, Spark's settings and the class archive."""

import os
import shlex
import subprocess
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import functions as F

from evenhand.errors import EvenhandError
from evenhand.spark import installation, jars, jvm_startup_cache
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.conf import DELTA_EXTENSION, profile_credentials, spark_conf
from evenhand.spark.installation import check_installation, spark_in_use
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings
from tests.support.airflow import eventually
from tests.support.ports import free_port


@pytest.fixture
def java(monkeypatch, tmp_path):
    """Puts a script in Java's place."""

    def install(script):
        program = tmp_path / "bin" / "java"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    return install


def test_missing_java_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(EvenhandError, match="install Java 17"):
        check_installation()


def test_a_script_that_starts_too_new_a_java_is_found_out(java):
    java("""echo 'Picked up JAVA_TOOL_OPTIONS: -Xss1m\nopenjdk version "25.0.1" 2025-10-21' >&2""")
    with pytest.raises(EvenhandError, match="cannot run on Java 25"):
        check_installation()


def test_too_new_a_python_is_named(monkeypatch):
    monkeypatch.setattr(installation, "spark_in_use", lambda: installation.SPARK_3_5)
    monkeypatch.setattr(installation.sys, "version_info", (3, 14, 0))
    with pytest.raises(EvenhandError, match=r"Spark 3.5 cannot run on Python 3.14: use .* 3.13"):
        check_installation()


def test_a_spark_submit_of_another_version_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    with pytest.raises(EvenhandError, match="There is no Spark in"):
        check_installation()
    (tmp_path / "jars").mkdir()
    (tmp_path / "jars" / "spark-core_2.12-3.4.1.jar").touch()
    with pytest.raises(EvenhandError, match=f"is Spark 3.4.1, but PySpark is {version('pyspark')}"):
        check_installation()


def test_an_unreachable_jar_is_named_and_a_local_one_is_used(java, monkeypatch, tmp_path):
    java("exit 1")
    monkeypatch.setenv("EVENHAND_JARS", str(tmp_path))
    coordinates = spark_in_use().jars["graphframes"]
    with pytest.raises(EvenhandError, match=f"{coordinates[0]}.*EVENHAND_JARS"):
        jars.graphframes_jars()
    local = [tmp_path / f"{'-'.join(each.split(':')[1:])}.jar" for each in coordinates]
    for jar in local:
        jar.touch()
    assert jars.graphframes_jars() == local


def test_a_failed_fetch_gives_its_cause(monkeypatch, tmp_path):
    proxy = f"-Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={free_port()}"
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", proxy)
    monkeypatch.setenv("EVENHAND_JARS", str(tmp_path))
    with pytest.raises(EvenhandError, match=r"\(Connect to 127[^\n]*refused\).*EVENHAND_JARS"):
        jars.graphframes_jars()


def test_a_certificate_that_java_does_not_trust_is_named(java, monkeypatch, tmp_path):
    java("echo ':::: ERRORS\n\tHttpClientHandler: PKIX path building failed: x url=y'; exit 1")
    monkeypatch.setenv("EVENHAND_JARS", str(tmp_path))
    with pytest.raises(EvenhandError, match="does not trust the server's certificate"):
        jars.graphframes_jars()


def test_the_sites_defaults_are_read_as_java_reads_them(spark, monkeypatch, tmp_path):
    text = (
        "spark.jars /opt/a.jar,\\\n    /opt/b.jar,\\\r\n\t/opt/c.jar  \n"
        "# a comment does not go on \\\nspark.a=1\n! spark.b 2\n"
        "spark.c : C\\:\\\\temp\\\\\nspark.d \\u00e9\\tx=y\nspark.e\\\n  f 3\nspark.g\n"
    )
    (tmp_path / "spark-defaults.conf").write_bytes(text.encode())
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    by_java = spark._jvm.java.util.Properties()
    by_java.load(spark._jvm.java.io.StringReader(text))
    assert installation.site_defaults() == {key: by_java[key].strip() for key in by_java}
    assert installation.site_defaults()["spark.jars"] == "/opt/a.jar,/opt/b.jar,/opt/c.jar"


@pytest.mark.parametrize(
    "place",
    ["spark.driver.extraJavaOptions", "spark.driver.defaultJavaOptions", "JAVA_TOOL_OPTIONS"],
)
def test_local_spark_takes_the_sites_garbage_collector(monkeypatch, tmp_path, place):
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if place.isupper():
        monkeypatch.setenv(place, "-XX:+UseG1GC")
    else:
        (tmp_path / "spark-defaults.conf").write_text(f"{place} -XX:+UseG1GC\n")
    conf = installation.site_defaults() | spark_conf(SparkSettings(), "local[1]")
    options = " ".join(conf.get(f"spark.driver.{x}JavaOptions", "") for x in ("default", "extra"))
    command = [installation.find_java(), *shlex.split(options), "-Xlog:gc", "-version"]
    assert "Using G1" in subprocess.run(command, capture_output=True, text=True).stdout
    assert "-Djava.io.tmpdir=" in options


def test_a_sites_large_arrow_types_do_not_garble_lists(spark, tmp_path):
    spark.conf.set("spark.sql.execution.arrow.useLargeVarTypes", "true")
    start_spark("tests", SparkSettings(), tmp_path / "spark.log")
    rows = spark.range(3, numPartitions=1).select(F.lit(bytes(8)).alias("packed"))
    found = sum_blocks(rows, lambda block: {"ends": block.unpacked("packed", np.int32).offsets})
    assert found["ends"].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("master", "conf", "overhead"),
    [
        ("yarn", {}, "1408m"),
        ("k8s://host", {"spark.executor.memory": "20G", "spark.executor.cores": 4}, "6144m"),
        ("yarn", {"spark.executor.memoryOverheadFactor": 0.5}, None),
        ("yarn", {"spark.executor.memoryOverhead": "9g"}, "9g"),
        ("spark://host:7077", {}, None),
    ],
)
def test_a_container_has_room_for_the_python_workers(master, conf, overhead):
    found = spark_conf(SparkSettings(conf=conf), master)
    assert found.get("spark.executor.memoryOverhead") == overhead


def test_a_sites_own_delta_and_extensions_stay(java, monkeypatch, tmp_path):
    java("exit 1")
    monkeypatch.setenv("EVENHAND_JARS", str(tmp_path))
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    (tmp_path / "spark-defaults.conf").write_text(
        "spark.jars /opt/delta-spark_2.13-4.0.0.jar\nspark.sql.extensions=site.Audit\n"
        "# spark.driver.memory 1g\nspark.driver.memory   40g\n"
    )
    conf = spark_conf(SparkSettings(), "yarn", ["delta"])
    assert "spark.jars" not in conf
    assert conf["spark.sql.extensions"] == f"site.Audit,{DELTA_EXTENSION}"
    assert conf["spark.driver.memory"] == "40g"


@pytest.mark.parametrize("master", ["local[2]", "spark://127.0.0.1:7077"])
def test_the_heap_is_a_quarter_of_a_containers_limit(master, monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limit").write_text(f"{6 << 30}\n")
    monkeypatch.setattr(
        "evenhand.spark.conf.MEMORY_LIMITS", [tmp_path / "unlimited", tmp_path / "limit"]
    )
    assert spark_conf(SparkSettings(), master)["spark.driver.memory"] == "1536m"


def test_a_profiles_keys_are_handed_to_hadoop(monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("[team]\naws_access_key_id=id\naws_secret_access_key=secret\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert profile_credentials() == {
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": "secret",
    }
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    with pytest.raises(EvenhandError, match=r"no keys for S3: .*\(nobody\)"):
        profile_credentials()


def test_classes_are_listed_by_one_session_and_archived_by_the_next(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jvm_startup_cache, "MIN_CLASSES", 1)
    (listing,) = jvm_startup_cache.startup_cache_options()
    file = Path(listing.strip('"').partition("=")[2])
    file.write_text("java/lang/Object\njava/lang/String\njava/lang/Thr")
    assert jvm_startup_cache.startup_cache_options() == [listing]

    unused, recent = (file.parents[1] / name for name in ("unused", "recent"))
    for folder in (unused, recent):
        folder.mkdir()
    os.utime(unused, (0, 0))
    ended = subprocess.Popen(["true"])
    ended.wait()
    file.rename(file.with_stem(str(ended.pid)))
    options = eventually(jvm_startup_cache.startup_cache_options, seconds=120)
    assert recent.exists()
    assert not unused.exists()
    archive = options[0].strip('"')
    command = [installation.find_java(), "-Xshare:on", archive, "-cp"]
    assert archive.startswith("-XX:SharedArchiveFile=")
    subprocess.run([*command, installation.spark_home() / "jars" / "*", "-version"], check=True)
