"""Airflow's connections, and the environment in which they reach a Spark job."""

import os
import sys
from pathlib import Path

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError


def require_connection(name: str) -> Connection:
    try:
        return Connection.get(name)
    except AirflowNotFoundException:
        raise InputError(f"Airflow has no connection {name}: add it, or edit `schedule`.") from None


def spark_master(name: str) -> str:
    """The master that `SparkSubmitHook` reads from a connection. Without one, it would try YARN."""
    connection = require_connection(name)
    host, port = connection.host or "", connection.port
    # A connection that was given as a URI has the master's scheme as its type.
    is_whole = connection.conn_type == "spark" and host and ("://" in host or not port)
    master = host if is_whole else f"{connection.conn_type}://{host}"
    return f"{master}:{port}" if port else master


def job_environment(pipeline: Pipeline, master: str, home: str, delivers: bool) -> dict[str, str]:
    """Only the job that `delivers` is given the database's address."""
    from evenhand.spark.sizing import is_local

    environment = {"PYSPARK_PYTHON": sys.executable, **os.environ, "EVENHAND_HOME": home}
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if is_local(master):
        environment["SPARK_LOCAL_IP"] = "127.0.0.1"
    connection = pipeline.schedule.delivery_connection
    if delivers and pipeline.delivery and connection:
        address = pipeline.delivery.address_of(require_connection(connection))
        environment[pipeline.delivery.url_env] = address
    return environment
