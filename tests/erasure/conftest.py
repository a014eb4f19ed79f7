from tests.store.conftest import client, database, empty_mlflow_store, postgres  # noqa: F401
