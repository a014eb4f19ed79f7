import shutil

import pytest

from evenhand.publish.mlflow.backend import home_store_uri
from tests.support.postgres import postgres  # noqa: F401
from tests.support.redis import redis_server, site  # noqa: F401


@pytest.fixture(scope="session")
def empty_mlflow_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    home_store_uri(folder)
    return folder / "mlflow.db"


@pytest.fixture
def client(home, empty_mlflow_store):
    """Of the test's own default store, which is copied to save its migrations."""
    from mlflow import MlflowClient

    home.mkdir(exist_ok=True)
    shutil.copy(empty_mlflow_store, home)
    return MlflowClient(home_store_uri(home), home_store_uri(home))


@pytest.fixture
def database(postgres, monkeypatch):  # noqa: F811
    """An empty PostgreSQL, which delivery finds through the environment."""
    postgres.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    monkeypatch.setenv("EVENHAND_POSTGRES_URL", postgres.url)
    return postgres
