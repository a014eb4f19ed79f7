"""Erases users from MLflow through its own interfaces, so that any store will do."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

import pyarrow as pa
from mlflow.entities import Run, ViewType

from evenhand.publish.erasure.old_passages import clean_message
from evenhand.publish.mlflow.client import Tracker, artifacts_at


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
    own = (run.info.artifact_uri for run in all_runs(tracker))
    return [root, *(uri for uri in own if not uri.startswith(f"{root}/"))]


def clean_tags(tracker: Tracker) -> int:
    """Removes users' ids from the errors that runs are tagged with, and returns how many."""
    changed = 0
    for run in list(all_runs(tracker)):
        error = run.data.tags.get("error", "")
        if (cleaned := clean_message(error)) != error:
            with _out_of_the_bin(tracker, run):
                tracker.client.set_tag(run.info.run_id, "error", cleaned)
            changed += 1
    return changed


def all_runs(tracker: Tracker) -> Iterator[Run]:
    """Yields the pipeline's runs, the deleted ones too."""
    search = partial(tracker.client.search_runs, [tracker.experiment], run_view_type=ViewType.ALL)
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
