"""Which MLflow servers can be used. This imports no MLflow, so a run can ask before it starts."""

import os
import re

from evenhand.errors import InputError

_DATABRICKS = r"databricks|uc:|https?://[^/]*\.(databricks\.com|azuredatabricks\.net)"


def check_mlflow_server() -> None:
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if re.match(_DATABRICKS, os.environ.get(name, "")):
            raise InputError(
                f"{name} names Databricks or Unity Catalog, which take neither Evenhand's names "
                "for experiments nor its searches: name an open-source MLflow server, or unset it."
            )
