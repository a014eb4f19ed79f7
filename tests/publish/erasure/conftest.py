from tests.publish.conftest import client, database, empty_mlflow_store, postgres  # noqa: F401
