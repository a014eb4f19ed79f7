import pytest

from tests.store.conftest import client, database, empty_mlflow_store  # noqa: F401
from tests.store.postgres import postgres  # noqa: F401
from tests.warehouse.support import Warehouse


@pytest.fixture
def warehouse(spark, tmp_path, database, monkeypatch):  # noqa: F811
    monkeypatch.setenv("EVENHAND_JDBC_URL", database.url)
    return Warehouse(spark, tmp_path, database)
