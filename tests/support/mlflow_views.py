"""What a user would see in MLflow."""

import os
from unittest import mock

import mlflow
import pandas as pd

PARENT = "mlflow.parentRunId"


def all_runs(client, name="shop"):
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


def top_runs(client, name="shop"):
    """The name and status of each row of the pipeline's experiment."""
    return sorted((run.info.run_name, run.info.status) for run in all_runs(client, name))


def run_states(client):
    return {run.info.run_name: run.data.tags["state"] for run in all_runs(client)}


def nested(client, parent):
    return [run for run in all_runs(client, "shop details") if run.data.tags[PARENT] == parent]


def model_states(client):
    models = sorted(client.search_model_versions("name = 'shop'"), key=lambda m: int(m.version))
    return [model.tags["state"] for model in models]


def served_item(uri, model="models:/shop@champion"):
    """What the model offers user 007 first, when it is loaded as its page says."""
    # Setting MLflow's address also changes the environment.
    with mock.patch.dict(os.environ):
        mlflow.set_tracking_uri(uri)
        try:
            loaded = mlflow.pyfunc.load_model(model)
        finally:
            mlflow.set_tracking_uri(None)
    return loaded.predict(pd.DataFrame({"user": ["007"]}))["item"][0]


def model_dates(client, name="shop"):
    return sorted(model.tags["date"] for model in client.search_model_versions(f"name = '{name}'"))


def champion(client, name="shop"):
    return client.get_model_version_by_alias(name, "champion").tags["version"]
