import pytest

from tests.publish.conftest import client, database, empty_mlflow_store  # noqa: F401
from tests.support.postgres import postgres  # noqa: F401
from tests.support.redis import redis_server, site  # noqa: F401
from tests.support.warehouse import Warehouse


@pytest.fixture
def warehouse(spark, tmp_path, database, monkeypatch):  # noqa: F811
    monkeypatch.setenv("EVENHAND_JDBC_URL", database.url)
    return Warehouse(spark, tmp_path, database)


@pytest.fixture
def jvm_in_new_york(spark):
    """PostgreSQL's driver takes the JVM's zone, whatever Spark's session has."""
    zones = spark._jvm.java.util.TimeZone
    usual = zones.getDefault()
    zones.setDefault(zones.getTimeZone("America/New_York"))
    yield
    zones.setDefault(usual)
