"""Runs a task's job with the `spark-submit` of the installed PySpark, and reads connections.

Airflow's Spark provider is not used: it takes any `spark-submit` on PATH, and its current
versions install pyspark-client over PySpark's files.
"""

import base64
import logging
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from evenhand import own_code
from evenhand.airflow.job import Plan
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.ingest.sources.jdbc import address_of
from evenhand.pipeline.session import is_small_log, libraries_for
from evenhand.pipeline.stage_names import STAGES, TASKS
from evenhand.publish.targets.base import Target
from evenhand.spark.conf import launch_environment, spark_conf
from evenhand.spark.installation import check_installation, spark_home
from evenhand.storage import Location

# The extras of a Spark connection, and the settings that they stand for.
SPARK_EXTRAS = {
    "queue": "spark.yarn.queue",
    "namespace": "spark.kubernetes.namespace",
    "principal": "spark.kerberos.principal",
}

log = logging.getLogger("airflow.task")


class Submission:
    """One task's call of `spark-submit`. `scratch` is a private folder that outlasts the job."""

    def __init__(self, plan: Plan, task: str, home: str, scratch: Path) -> None:
        check_installation()
        pipeline, root = plan.pipeline, Location.of(home) / plan.pipeline.name
        # The task `compare` needs what all stages but `publish` do.
        stages = TASKS.get(task, [stage for stage in STAGES if stage != "publish"])
        conf = {"spark.log.level": "WARN", "spark.app.name": f"evenhand {pipeline.name} {task}"}
        if (master := pipeline.spark.master) is None:
            connection = require_connection(pipeline.schedule.spark_connection)
            master = spark_master(connection)
            conf |= _spark_conf_from(connection, scratch)
        libraries = libraries_for(pipeline, root, stages)
        conf |= spark_conf(pipeline.spark, master, libraries, is_small_log(pipeline, root))
        self._command = [
            str(spark_home() / "bin" / "spark-submit"),
            *("--master", master, "--deploy-mode", "client"),
            *(word for key, value in conf.items() for word in ("--conf", f"{key}={value}")),
        ]
        # `validate` is the first to ask whether the run could go live, so that it stops early.
        reaches_target = plan.publish and task in ("validate", "publish")
        self._environment = {
            **os.environ,
            **launch_environment(master, libraries),
            **secrets_for(pipeline, "ingest" in stages, reaches_target),
            "EVENHAND_HOME": home,
        }
        self._process: psutil.Popen | None = None

    def run(self, arguments: list[str]) -> None:
        """Runs a Python file with its arguments, and logs all that it prints."""
        with psutil.Popen(
            [*self._command, *arguments],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as self._process:
            try:
                for line in self._process.stdout:
                    log.info("%s", line.rstrip())
            except BaseException:
                self.kill()
                raise

    def kill(self) -> None:
        """Kills the Python driver too, which would otherwise go on to publish."""
        with suppress(psutil.NoSuchProcess):
            family = [*self._process.children(True), self._process] if self._process else []
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def require_connection(name: str) -> Connection:
    try:
        return Connection.get(name)
    except AirflowNotFoundException:
        raise InputError(f"Airflow has no connection {name}: add it, or edit `schedule`.") from None


def spark_master(connection: Connection) -> str:
    host, port = connection.host or "", connection.port
    # A connection that was given as a URI has the master's scheme as its type.
    scheme = "spark" if connection.conn_type == "generic" else connection.conn_type
    is_complete = "://" in host or (scheme == "spark" and not port)
    master = host if is_complete else f"{scheme}://{host}"
    return f"{master}:{port}" if port else master


def _spark_conf_from(connection: Connection, scratch: Path) -> dict[str, str]:
    """Returns the Spark settings in a connection's extras. A keytab is written to `scratch`."""
    extras = connection.extra_dejson
    options = {key: str(extras[name]) for name, key in SPARK_EXTRAS.items() if extras.get(name)}
    if extras.get("keytab"):
        (scratch / "keytab").write_bytes(base64.b64decode(extras["keytab"]))
        options["spark.kerberos.keytab"] = str(scratch / "keytab")
    return options


def secrets_for(pipeline: Pipeline, ingests: bool, delivers: bool) -> dict[str, str]:
    """Returns the variables with the source's and the target's addresses, if a job uses them."""
    schedule, secrets = pipeline.schedule, dict[str, str]()
    if ingests and schedule.source_connection:
        address = address_of(require_connection(schedule.source_connection))
        # Items that name another variable than the log does are in another database.
        variables = [origin.url_variable for origin in pipeline.origins if origin.is_jdbc]
        secrets |= dict.fromkeys(variables[:1], address)
    if delivers and isinstance(pipeline.delivery, Target) and schedule.delivery_connection:
        connection = require_connection(schedule.delivery_connection)
        with own_code.locating_errors(type(pipeline.delivery)):
            secrets |= pipeline.delivery.variables_for(connection)
    return secrets
