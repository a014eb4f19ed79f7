"""Runs and models in MLflow, and the settings that MLflow must find when it is imported."""

import logging
import os

for _name, _value in {
    # By default a server that is down is tried for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    # MLflow would print the server's address, password and all, into the output of --json.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # Otherwise a model takes along the pyproject.toml of whatever folder we run in.
    "MLFLOW_UV_AUTO_DETECT": "false",
}.items():
    os.environ.setdefault(_name, _value)

# MLflow logs the stack trace of each error of its database, such as a full disk, and then raises
# it. This is a filter, because MLflow resets its loggers' levels when it is imported.
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: not record.exc_info)
