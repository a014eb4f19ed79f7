"""What Airflow's connections say about Spark, the source and the delivery target."""

import base64
from pathlib import Path

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.ingest.sources.jdbc import address_of

# The extras of a Spark connection, and the settings that they stand for.
SPARK_EXTRAS = {
    "queue": "spark.yarn.queue",
    "namespace": "spark.kubernetes.namespace",
    "principal": "spark.kerberos.principal",
}


def require_connection(name: str) -> Connection:
    try:
        return Connection.get(name)
    except AirflowNotFoundException:
        raise InputError(f"Airflow has no connection {name}: add it, or edit `schedule`.") from None


def spark_master(connection: Connection) -> str:
    host, port = connection.host or "", connection.port
    # A connection that was given as a URI has the master's scheme as its type.
    scheme = "spark" if connection.conn_type == "generic" else connection.conn_type
    is_whole = "://" in host or (scheme == "spark" and not port)
    master = host if is_whole else f"{scheme}://{host}"
    return f"{master}:{port}" if port else master


def spark_options(connection: Connection, scratch: Path) -> dict[str, str]:
    """The settings that its extras give. A keytab, which is in base 64, is written to `scratch`."""
    extras = connection.extra_dejson
    options = {key: str(extras[name]) for name, key in SPARK_EXTRAS.items() if extras.get(name)}
    if extras.get("keytab"):
        (scratch / "keytab").write_bytes(base64.b64decode(extras["keytab"]))
        options["spark.kerberos.keytab"] = str(scratch / "keytab")
    return options


def secrets_for(pipeline: Pipeline, ingests: bool, delivers: bool) -> dict[str, str]:
    """The variables that hold addresses. A job is given only those that it uses."""
    schedule, secrets = pipeline.schedule, dict[str, str]()
    if ingests and schedule.source_connection:
        address = address_of(require_connection(schedule.source_connection))
        # Items that name another variable than the log does are in another database.
        variables = [origin.url_variable for origin in pipeline.origins if origin.is_jdbc]
        secrets |= dict.fromkeys(variables[:1], address)
    if delivers and pipeline.delivery and schedule.delivery_connection:
        secrets |= pipeline.delivery.variables_for(require_connection(schedule.delivery_connection))
    return secrets
