"""Reaches one pipeline's experiment, and says plainly when that fails.

A folder of MLflow's artifacts, wherever it is kept.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError
from evenhand.home import create_home
from evenhand.publish.mlflow.backend import (
    DATABASE,
    artifact_root,
    bring_home,
    check_mlflow_server,
    home_store_uri,
    is_database,
    other_home,
)
from evenhand.publish.safe_text import HIDDEN, redact
from evenhand.spark.scratch import private_scratch
from evenhand.storage import Location


@dataclass(frozen=True)
class Tracker:
    """One pipeline in MLflow. Its experiment and its registered model both have its `name`."""

    client: MlflowClient
    name: str
    experiment: str
    home: Path

    @cached_property
    def details(self) -> str:
        """The experiment for steps and a comparison's settings, which would bury the nights."""
        return _experiment(self.client, f"{self.name} details", self.home)

    @property
    def is_private(self) -> bool:
        """Whether the store is the home's own file, of which a copy of the home has its own."""
        file, own = self.client.tracking_uri.removeprefix("sqlite:///"), self.home / DATABASE
        return Path(unquote(file)).resolve() == own.resolve()

    def may_touch(self, uri: str) -> bool:
        """False for files that a database, with no server before it, places in another home."""
        return not (is_database(self.client.tracking_uri) and other_home(uri, self.home))

    def repoint_artifacts(self) -> None:
        """Repoints an experiment that keeps its files in another home to this one.

        That covers its new files, and those that have moved with the home.
        """
        folder = self.client.get_experiment(self.experiment).artifact_location
        if not self.may_touch(folder):
            bring_home(self.client.tracking_uri, folder, self.home)


@contextmanager
def tracker_at(name: str, home: Path, uri: str | None = None) -> Iterator[Tracker]:
    """Opens the pipeline's experiment, and turns MLflow's errors in the block into sentences.

    The store is that of `uri`, or else the environment's, or else the home's own.
    """
    if uri is None:
        check_mlflow_server()
    registry = uri or os.environ.get("MLFLOW_REGISTRY_URI")
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or home_store_uri(home)
    try:
        client = MlflowClient(uri, registry or uri)
        yield Tracker(client, name, _experiment(client, name, home), home)
    except (MlflowException, RequestException, SQLAlchemyError) as error:
        raise EvenhandError(_explain(error, uri)) from None


@contextmanager
def ignoring_error(error_code: str) -> Iterator[None]:
    """Carries on after the one MLflow error that a race or a retry is expected to cause."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def retry_on_conflict(upsert: Callable[..., object], *arguments: object) -> None:
    """Makes a call, and once more if another run inserted its row after MLflow had looked."""
    with ignoring_error("BAD_REQUEST"):
        upsert(*arguments)
        return
    upsert(*arguments)


@contextmanager
def on_disk(location: Location) -> Iterator[str]:
    """A local path with the location's content, since MLflow uploads only from a disk."""
    if location.is_local:
        yield location.path
        return
    with tempfile.TemporaryDirectory(dir=private_scratch()) as folder:
        copy = Location.of(folder) / location.name
        location.copy_to(copy)
        yield copy.path


def _experiment(client: MlflowClient, name: str, home: Path) -> str:
    found = client.get_experiment_by_name(name)
    if found is None:
        # A server knows where its artifacts go; a bare database would use ./mlruns.
        folder = (artifact_root(home) / name).as_uri() if is_database(client.tracking_uri) else None
        with ignoring_error("RESOURCE_ALREADY_EXISTS"):
            return str(client.create_experiment(name, folder))
        return _experiment(client, name, home)
    if found.lifecycle_stage == "deleted":
        with suppress(MlflowException):
            client.restore_experiment(found.experiment_id)
    return str(found.experiment_id)


def _explain(error: Exception, uri: str) -> str:
    cause = str(error)
    if re.search(r"NewConnectionError|NameResolutionError|timed out|timeout", cause):
        return f"MLflow at {redact(uri)} does not answer; run this again when it is back."
    if password := re.search(r"://[^:/]*:(.+)@", uri):
        cause = cause.replace(password[1], HIDDEN).replace(unquote(password[1]), HIDDEN)
    return redact(f"MLflow at {uri} failed: {cause.partition(chr(10))[0][:500].rstrip('.')}.")


def artifacts_at(uri: str, tracking_uri: str) -> Any:
    """MLflow's `ArtifactRepository`: on a disk, on an object store, or behind its server."""
    return get_artifact_repository(uri, tracking_uri)


def open_tracker(pipeline: Pipeline) -> AbstractContextManager["Tracker"]:

    return tracker_at(pipeline.name, create_home())
