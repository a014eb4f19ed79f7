"""Erases users from all that a pipeline wrote, one place after another, without Spark."""

import fcntl
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError
from evenhand.home import create_home, local_home, pipeline_folder, rejected_folder
from evenhand.ingest.archive.commands import erase_from_archive
from evenhand.ingest.erased import ErasedUsers, spellings
from evenhand.publish.erasure import sqlite, work
from evenhand.publish.erasure.folders import Folder, OwnFolder
from evenhand.publish.erasure.logs import LogMasker, is_distinctive, settings_naming_users
from evenhand.publish.erasure.outputs import Outputs
from evenhand.publish.erasure.tables import ErasedUserMatcher
from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.backend import DATABASE, artifact_root, home_store_uri
from evenhand.publish.retention import remove
from evenhand.publish.stored_config import flatten_config
from evenhand.publish.versions import VersionStore
from evenhand.spark.installation import site_defaults
from evenhand.spark.scratch import is_owned_by_user, remove_abandoned_scratch
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.publish.mlflow.client import Tracker

# Where Airflow keeps what tasks said.
AIRFLOW_TABLES = (
    *("xcom", "log", "asset_event", "dag_run_note"),
    *("task_instance", "task_instance_history", "task_instance_note"),
)


@dataclass
class ErasureResult:
    """What was removed from each place, and what kept a place from being cleaned."""

    removed: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    problems: list[str] = field(default_factory=list)
    # The erased ids that a version or a model held, as it spelt them.
    found: set[str] = field(default_factory=set)


def forget(pipeline: Pipeline, users: Sequence[str] = ()) -> ErasureResult:
    """Records `users` as erased, and then removes everybody in the record.

    The record comes first, so no later run takes them in, and a repeat finishes after a crash.
    """
    root, erasure = pipeline_folder(pipeline.name), ErasureResult()
    create_home()
    ErasedUsers.record(root, users)
    with _alone(local_home() / pipeline.name):
        swept = None
        # A `forget` on another machine may have had its work undone by our rewriting of a file.
        while (erased := ErasedUsers.read(root)) != swept:
            erasure.problems.clear()
            _Sweep(pipeline, erased, users, erasure).everywhere()
            swept = erased
    return erasure


def misses_mlflow_store(pipeline: Pipeline) -> bool:
    """Whether the live version's run went to a store that the environment does not name."""
    live, home = VersionStore(pipeline_folder(pipeline.name)).live(), local_home()
    if live is None or os.environ.get("MLFLOW_TRACKING_URI"):
        return False
    if not (home / DATABASE).exists():
        return True
    from evenhand.publish.mlflow.client import tracker_at
    from evenhand.publish.mlflow.runs import find_run

    with tracker_at(pipeline.name, home, home_store_uri(home)) as tracker:
        return find_run(tracker, live.manifest.mlflow_run) is None


@contextmanager
def _alone(folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    with (folder / ".forget.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Sweep:
    """One pass over every place. It adds what it removes, and any problem, to `erasure`."""

    def __init__(
        self, pipeline: Pipeline, erased: ErasedUsers, users: Sequence[str], erasure: ErasureResult
    ) -> None:
        self.pipeline, self.erased, self.erasure = pipeline, erased, erasure
        self.matcher = ErasedUserMatcher(erased)
        # The record finds an id that stands alone in a cell. Only these can be found in free text.
        self.ids = {spelling for user in users for spelling in spellings(user)}
        self._distinctive_ids = list(filter(is_distinctive, self.ids))
        self.root, self.home = pipeline_folder(pipeline.name), local_home()
        self._own_artifacts = artifact_root(self.home) / pipeline.name

    def everywhere(self) -> None:
        target = self.pipeline.delivery
        # What is served comes first. The target is filled from the versions, so it follows them.
        places: list[tuple[str, Callable[[], Counter[str]]]] = [
            ("Versions", self.versions),
            (target.title if target else "Delivery", self.delivered),
            ("Versions", self.recorded_settings),
            ("MLflow", self.own_mlflow),
            ("MLflow", self.named_mlflow),
            ("Copies of the log", self.ingested),
            ("Comparisons", self.comparisons),
            ("Work folders", self.work_folders),
            ("Spark's scratch files", self.scratch_files),
            ("Logs", self.logs),
        ]
        for place, erase in places:
            with self._carrying_on(place):
                self.erasure.removed[place] += erase()
        self.erasure.found |= self.matcher.found

    def versions(self) -> Counter[str]:
        store, removed = VersionStore(self.root), Counter[str]()
        for files in (files for date in store.dates() for files in store.folders(date)):
            with self._carrying_on("Versions"):
                if files.manifest.exists():
                    removed += self._outputs(OwnFolder(files.folder))
                elif not self._is_being_written_clean(files):
                    removed += self._outputs(OwnFolder(files.folder), is_abandoned=True)
        return removed

    def recorded_settings(self) -> Counter[str]:
        """Removes nothing: what a run was asked to do cannot be changed afterwards."""
        configs = (version.manifest.config for version in VersionStore(self.root).all_versions())
        if any(
            settings_naming_users(self._distinctive_ids, flatten_config(config))
            for config in configs
        ):
            raise EvenhandError(
                "Some have a user's id in the source.filter or validation.checks that they "
                "recorded. Take it out of the pipeline file. It goes when retention removes those "
                "versions."
            )
        return Counter()

    def delivered(self) -> Counter[str]:
        ids = sorted(self.ids | self.matcher.found)
        if not (self.pipeline.delivery and ids):
            return Counter()
        rows = self.pipeline.delivery.erase(VersionStore(self.root), ids)
        return Counter(recommendation=rows)

    def own_mlflow(self) -> Counter[str]:
        """The home's own store, which may date from before the runs went to a server."""
        removed = self._outputs(OwnFolder(Location.of(self._own_artifacts)))
        if (self.home / DATABASE).exists():
            from evenhand.publish.mlflow.client import tracker_at

            with tracker_at(self.pipeline.name, self.home, home_store_uri(self.home)) as tracker:
                removed += self._mlflow_runs(tracker)
            sqlite.compact(self.home / DATABASE)
        return removed

    def named_mlflow(self) -> Counter[str]:
        """The store that MLFLOW_TRACKING_URI names."""
        removed = Counter[str]()
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            return removed
        from evenhand.publish.erasure.tracked import ArtifactFolder, artifact_roots
        from evenhand.publish.mlflow.client import open_tracker
        from evenhand.publish.mlflow.registry import champion_of_other_home

        with open_tracker(self.pipeline) as tracker:
            if champion_of_other_home(tracker, VersionStore(self.root)):
                raise EvenhandError(
                    f"Its model {tracker.name} is another home's; erase from there."
                )
            for uri in filter(tracker.may_touch, artifact_roots(tracker)):
                if not f"{uri}/".startswith(f"{self._own_artifacts.as_uri()}/"):
                    removed += self._outputs(ArtifactFolder(uri, tracker.client.tracking_uri))
            removed += self._mlflow_runs(tracker)
            if database := sqlite.file_of(tracker.client.tracking_uri):
                sqlite.compact(database)
        return removed

    def ingested(self) -> Counter[str]:
        # A table's rejected rows are written anew by every run.
        remove(rejected_folder(self.root))
        return Counter(erase_from_archive(self.pipeline, self.erased))

    def comparisons(self) -> Counter[str]:
        return self._outputs(OwnFolder(self.root / "comparisons"))

    def work_folders(self) -> Counter[str]:
        removed = Counter[str]()
        for folder in (self.root / "work").children():
            if work.stale_after_erasure(folder, self.erased):
                removed["file"] += work.discard_tables(folder)
                removed += self._outputs(OwnFolder(folder), is_abandoned=True)
        return removed

    def scratch_files(self) -> Counter[str]:
        configured = (site_defaults() | self.pipeline.spark.conf).get("spark.local.dir", "")
        local_dirs = f"{configured},{os.environ.get('SPARK_LOCAL_DIRS', '')}"
        return Counter(file=remove_abandoned_scratch(local_dirs))

    def logs(self) -> Counter[str]:
        masker, airflow, removed = LogMasker(self.ids), self.home / "_airflow", Counter[str]()
        spark_logs = (self.home / self.pipeline.name / "logs").glob("*")
        crash_traces = filter(is_owned_by_user, Path(tempfile.gettempdir()).glob("evenhand-*.log"))
        for log in [*self.home.glob("*.log"), *spark_logs, *airflow.rglob("*.log"), *crash_traces]:
            with self._carrying_on("Logs"), suppress(FileNotFoundError):
                removed["mention"] += masker.mask_file(log)
        if (database := airflow / "airflow.db").exists():
            removed["mention"] += sqlite.mask_cells(database, AIRFLOW_TABLES, masker)
            sqlite.compact(database)
        return removed

    def _mlflow_runs(self, tracker: "Tracker") -> Counter[str]:
        from evenhand.publish.erasure.tracked import all_runs, clean_tags

        parameters = (run.data.params.items() for run in all_runs(tracker))
        if count := sum(bool(settings_naming_users(self._distinctive_ids, x)) for x in parameters):
            self.erasure.problems.append(
                f"MLflow: {count:,} of the runs have a user's id in source.filter or "
                "validation.checks, and parameters cannot be changed. Take it out of the pipeline "
                "file, delete those runs, and purge them with `mlflow gc`."
            )
        return Counter(message=clean_tags(tracker))

    def _is_being_written_clean(self, files: VersionFiles) -> bool:
        """Whether an unfinished version belongs to a run that began after the last erasure."""
        attempt = Attempt.read(files.attempt)
        folder = self.root / "work" / attempt.run_id if attempt else None
        return folder is not None and not work.stale_after_erasure(folder, self.erased)

    def _outputs(self, folder: Folder, is_abandoned: bool = False) -> Counter[str]:
        outputs = Outputs(folder, self.matcher, is_abandoned)
        outputs.erase()
        self.erasure.problems += [
            f"{folder}/{name} cannot be read. Unless a run is writing it, delete it."
            for name in outputs.unreadable
        ]
        return outputs.removed

    @contextmanager
    def _carrying_on(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each artifact store's client has errors of its own, and none may stop the rest.
            cause = str(error).partition("\n")[0] or type(error).__name__
            self.erasure.problems.append(f"{place}: {cause}")
