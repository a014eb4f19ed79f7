"""Opens a pipeline's experiment and its artifacts, and turns MLflow's errors into messages."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from evenhand.config.pipeline import Pipeline
from evenhand.deferred import mlflow
from evenhand.errors import EvenhandError
from evenhand.home import create_home, private_scratch
from evenhand.publish.mlflow.backend import (
    DATABASE,
    artifact_root,
    check_mlflow_server,
    home_store_uri,
    import_mlflow,
    is_database,
    other_home,
    repoint_experiment,
)
from evenhand.publish.safe_text import HIDDEN, redact
from evenhand.storage import Location


@dataclass(frozen=True)
class Tracker:
    """One pipeline in MLflow.

    Attributes:
        client: MLflow's client, for both tracking and the registry.
        name: The pipeline's name, which its experiment and its registered model share.
        experiment: The id of that experiment.
        home: The local home, which holds the artifacts if no server does.
    """

    client: mlflow.MlflowClient
    name: str
    experiment: str
    home: Path

    @cached_property
    def details_experiment(self) -> str:
        """The id of the experiment for child runs, which would bury the nights in the main one."""
        return _experiment_id(self.client, f"{self.name} details", self.home)

    @property
    def uses_home_store(self) -> bool:
        """Whether the store is the home's own file, so that no other home shares it."""
        file = unquote(self.client.tracking_uri.removeprefix("sqlite:///"))
        return Path(file).resolve() == (self.home / DATABASE).resolve()

    def is_in_other_home(self, artifact_uri: str) -> bool:
        """Whether these artifacts lie in another home, where this one must not write."""
        return is_database(self.client.tracking_uri) and bool(other_home(artifact_uri, self.home))

    def repoint_artifacts(self) -> None:
        """Moves the experiment's artifact folder into this home, if it lies in another."""
        folder = self.client.get_experiment(self.experiment).artifact_location
        if self.is_in_other_home(folder):
            repoint_experiment(self.client.tracking_uri, folder, self.home)


def open_tracker(pipeline: Pipeline) -> AbstractContextManager[Tracker]:
    """Opens the pipeline's experiment, in the environment's store or else in the home's own."""
    check_mlflow_server()
    home = create_home()
    uri = os.environ.get("MLFLOW_TRACKING_URI") or home_store_uri(home)
    return tracker_at(pipeline.name, home, uri, os.environ.get("MLFLOW_REGISTRY_URI"))


@contextmanager
def tracker_at(
    name: str, home: Path, uri: str, registry_uri: str | None = None
) -> Iterator[Tracker]:
    """Opens an experiment in the store at `uri`. MLflow's errors in the block become messages."""
    import_mlflow()
    from requests import RequestException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        client = mlflow.MlflowClient(uri, registry_uri or uri)
        yield Tracker(client, name, _experiment_id(client, name, home), home)
    except (mlflow.MlflowException, RequestException, SQLAlchemyError) as error:
        raise EvenhandError(_explain(error, uri)) from None


@contextmanager
def ignoring_error(error_code: str) -> Iterator[None]:
    """Ignores the one MLflow error that a concurrent run or a retry is expected to cause."""
    try:
        yield
    except mlflow.MlflowException as error:
        if error.error_code != error_code:
            raise


def retry_on_conflict(upsert: Callable[..., object], *arguments: object) -> None:
    """Makes a call, and repeats it if another run inserted the same row at the same moment."""
    with ignoring_error("BAD_REQUEST"):
        upsert(*arguments)
        return
    upsert(*arguments)


@contextmanager
def on_disk(location: Location) -> Iterator[str]:
    """Gives a local path with the location's content, since MLflow uploads only from a disk."""
    if location.is_local:
        yield location.path
        return
    with tempfile.TemporaryDirectory(dir=private_scratch()) as folder:
        copy = Location.of(folder) / location.name
        location.copy_to(copy)
        yield copy.path


@dataclass(frozen=True)
class ArtifactFolder:
    """A folder of artifacts, which may be on a disk, on an object store or behind the server."""

    uri: str
    tracking_uri: str

    def __str__(self) -> str:
        return self.uri

    def files(self) -> list[PurePosixPath]:
        """Returns the paths of all files within the folder, at any depth."""
        files = []
        for entry in mlflow.artifacts.list_artifacts(self.uri, tracking_uri=self.tracking_uri):
            name = PurePosixPath(PurePosixPath(entry.path).name)
            subfolder = ArtifactFolder(f"{self.uri}/{name}", self.tracking_uri)
            files += [name / file for file in subfolder.files()] if entry.is_dir else [name]
        return files

    def open(self, name: PurePosixPath) -> pa.NativeFile:
        with tempfile.TemporaryDirectory() as scratch:
            downloaded = mlflow.artifacts.download_artifacts(
                f"{self.uri}/{name}", dst_path=scratch, tracking_uri=self.tracking_uri
            )
            # An open file outlives its name, so nothing is left behind.
            return pa.OSFile(downloaded)

    def replace(self, name: PurePosixPath, content: bytes | pa.Buffer) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name.name).write_bytes(content)
            self._repository().log_artifact(f"{scratch}/{name.name}", "/".join(name.parent.parts))

    def delete(self, name: PurePosixPath) -> None:
        """Deletes a file, or a folder with all that it holds."""
        self._repository().delete_artifacts(str(name))

    def _repository(self) -> Any:
        # MLflow has no public call that deletes an artifact, or that overwrites one of a deleted
        # model. It does promise to keep the class that this returns stable, for its plugins.
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(self.uri, self.tracking_uri)


def _experiment_id(client: mlflow.MlflowClient, name: str, home: Path) -> str:
    """Finds, creates or restores the experiment."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # A server knows where its artifacts go, but a bare database would use ./mlruns.
        folder = (artifact_root(home) / name).as_uri() if is_database(client.tracking_uri) else None
        with ignoring_error("RESOURCE_ALREADY_EXISTS"):
            return str(client.create_experiment(name, folder))
        return _experiment_id(client, name, home)
    if experiment.lifecycle_stage == "deleted":
        with suppress(mlflow.MlflowException):
            client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _explain(error: Exception, uri: str) -> str:
    """Returns the error as one line, without the password that `uri` may hold."""
    cause = str(error)
    if re.search(r"NewConnectionError|NameResolutionError|timed out|timeout", cause):
        return f"MLflow at {redact(uri)} does not answer; run this again when it is back."
    if password := re.search(r"://[^:/]*:(.+)@", uri):
        cause = cause.replace(password[1], HIDDEN).replace(unquote(password[1]), HIDDEN)
    first_line = cause.partition("\n")[0][:500].rstrip(".")
    return redact(f"MLflow at {uri} failed: {first_line}.")
