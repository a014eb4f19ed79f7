"""Erases users from MLflow through its own interfaces, so that any store will do."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
from mlflow.entities import Run, ViewType

from evenhand.erasure.messages import masked
from evenhand.erasure.sought import Sought
from evenhand.tracking.artifacts import artifacts_at
from evenhand.tracking.client import Tracker


class ArtifactFolder:
    """A `Folder` of artifacts: on a disk, on an object store, or behind the tracking server."""

    def __init__(self, uri: str, tracking_uri: str) -> None:
        self._uri, self._artifacts = uri, artifacts_at(uri, tracking_uri)

    def __str__(self) -> str:
        return self._uri

    def files(self, folder: str | None = None) -> list[PurePosixPath]:
        return [
            name
            for entry in self._artifacts.list_artifacts(folder)
            for name in (self.files(entry.path) if entry.is_dir else [PurePosixPath(entry.path)])
        ]

    def open(self, name: PurePosixPath) -> pa.NativeFile:
        with tempfile.TemporaryDirectory() as scratch:
            # An open file outlives its name, so nothing is left behind.
            return pa.OSFile(self._artifacts.download_artifacts(str(name), scratch))

    def replace(self, name: PurePosixPath, content: bytes | pa.Buffer) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name.name).write_bytes(content)
            self._artifacts.log_artifact(f"{scratch}/{name.name}", "/".join(name.parent.parts))

    def delete(self, name: PurePosixPath) -> None:
        self._artifacts.delete_artifacts(str(name))


def artifact_roots(tracker: Tracker) -> list[str]:
    """The experiment's folder, which also holds what was deleted, and any run's outside it."""
    root = tracker.client.get_experiment(tracker.experiment).artifact_location.rstrip("/")
    own = (run.info.artifact_uri for run in _runs(tracker))
    return [root, *(uri for uri in own if not uri.startswith(f"{root}/"))]


def mask_tags(tracker: Tracker, sought: Sought) -> int:
    """Masks the tags and descriptions of runs and models, and returns how many it changed."""
    client, name, changed = tracker.client, tracker.name, 0

    def changes(texts: Mapping[str, str]) -> dict[str, str]:
        nonlocal changed
        found = {key: new for key, old in texts.items() if (new := masked(old, sought)) != old}
        changed += len(found)
        return found

    for run in list(_runs(tracker)):
        if tags := changes(run.data.tags):
            with _out_of_the_bin(tracker, run):
                for key, text in tags.items():
                    client.set_tag(run.info.run_id, key, text)
    for model in _pages(partial(client.search_logged_models, [tracker.experiment])):
        if tags := changes(model.tags):
            client.set_logged_model_tags(model.model_id, tags)
    for version in _pages(partial(client.search_model_versions, f"name = '{name}'")):
        for key, text in changes(version.tags).items():
            client.set_model_version_tag(name, version.version, key, text)
        for text in changes({"description": version.description or ""}).values():
            client.update_model_version(name, version.version, text)
    return changed


def _runs(tracker: Tracker) -> Iterator[Run]:
    search = tracker.client.search_runs
    return _pages(partial(search, [tracker.experiment], run_view_type=ViewType.ALL))


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


@contextmanager
def _out_of_the_bin(tracker: Tracker, run: Run) -> Iterator[None]:
    """Restores a deleted run for the block, since MLflow keeps its tags but lets none change."""
    if run.info.lifecycle_stage != "deleted":
        yield
        return
    tracker.client.restore_run(run.info.run_id)
    try:
        yield
    finally:
        tracker.client.delete_run(run.info.run_id)
