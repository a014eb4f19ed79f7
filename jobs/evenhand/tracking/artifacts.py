"""A folder of MLflow's artifacts, wherever it is kept."""

from typing import Any

# An internal name: MLflow has no public call that deletes an artifact, or that writes one to a
# folder which belongs to no live run or model.
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository


def artifacts_at(uri: str, tracking_uri: str) -> Any:
    """MLflow's `ArtifactRepository`: on a disk, on an object store, or behind its server."""
    return get_artifact_repository(uri, tracking_uri)
