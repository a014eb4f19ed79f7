"""Erases users from all that a pipeline wrote, one place after another, without Spark."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from evenhand.config.pipeline import Pipeline
from evenhand.deferred import mlflow
from evenhand.errors import EvenhandError
from evenhand.home import (
    create_home,
    is_owned_by_user,
    local_home,
    pipeline_folder,
    remove_abandoned_scratch,
    table_rejects_folder,
)
from evenhand.ingest.archive.commands import erase_from_archive
from evenhand.ingest.erased import ErasedUsers, spellings
from evenhand.publish.erasure.files import ErasedUserMatcher, Folder, FolderEraser, StorageFolder
from evenhand.publish.erasure.texts import (
    LogMasker,
    clean_message,
    compact_database,
    is_distinctive,
    settings_naming_users,
)
from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.backend import DATABASE, artifact_root, home_store_uri
from evenhand.publish.mlflow.client import ArtifactFolder, Tracker, open_tracker, tracker_at
from evenhand.publish.mlflow.registry import champion_of_other_home
from evenhand.publish.mlflow.runs import find_run
from evenhand.publish.stored_config import flatten_config
from evenhand.publish.targets.delivery import erase_from_target
from evenhand.publish.versions import VersionStore
from evenhand.spark.installation import site_defaults
from evenhand.storage import Location

# In a run's work folder: the fingerprint of the record of erased users when the run read the log.
STAMP_FILE = "erased.json"
# Where the Airflow of `evenhand up` keeps tasks' messages. Its API could change neither its audit
# log nor a task's earlier tries, and is not running between nights.
AIRFLOW_TABLES = (
    *("xcom", "log", "asset_event", "dag_run_note"),
    *("task_instance", "task_instance_history", "task_instance_note"),
)


@dataclass
class ErasureResult:
    """What `forget` did.

    Attributes:
        removed: For each place, how many of each kind of thing were removed.
        problems: A sentence for each place that could not be cleaned.
        found: The erased ids that a version or a model held, as it spelt them.
    """

    removed: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    problems: list[str] = field(default_factory=list)
    found: set[str] = field(default_factory=set)


def forget(pipeline: Pipeline, users: Sequence[str] = ()) -> ErasureResult:
    """Records `users` as erased, and then removes everybody in the record from every place.

    The record comes first, so that no later run takes the users in, and a repeat finishes after a
    crash. A place that cannot be cleaned becomes a problem in the result, and stops no other.
    """
    root, result = pipeline_folder(pipeline.name), ErasureResult()
    create_home()
    ErasedUsers.record(root, users)
    with _locked(local_home() / pipeline.name):
        done = None
        # Our rewriting of a file may have undone the work of a `forget` on another machine.
        while (erased := ErasedUsers.read(root)) != done:
            result.problems.clear()
            _Eraser(pipeline, erased, users, result).erase_everywhere()
            done = erased
    return result


def live_run_is_in_unnamed_store(pipeline: Pipeline) -> bool:
    """Whether the live version was logged to an MLflow store that the environment does not name."""
    live, home = VersionStore(pipeline_folder(pipeline.name)).live(), local_home()
    if live is None or os.environ.get("MLFLOW_TRACKING_URI"):
        return False
    if not (home / DATABASE).exists():
        return True
    with tracker_at(pipeline.name, home, home_store_uri(home)) as tracker:
        return find_run(tracker, live.manifest.mlflow_run) is None


def stamp_work_folder(work: Location, erased: ErasedUsers) -> None:
    """Notes in a run's work folder who had been erased when the run began to read the log."""
    (work / STAMP_FILE).write_json(erased.fingerprint)


def stale_after_erasure(work: Location, erased: ErasedUsers) -> bool:
    """Whether a user was erased since the work folder was stamped, so that it may hold them."""
    try:
        return bool(erased) and (work / STAMP_FILE).read_json() != erased.fingerprint
    except (FileNotFoundError, ValueError):
        return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    with (folder / ".forget.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Eraser:
    """One pass over every place. It adds what it removes, and any problem, to `result`."""

    def __init__(
        self, pipeline: Pipeline, erased: ErasedUsers, users: Sequence[str], result: ErasureResult
    ) -> None:
        self.pipeline, self.erased, self.result = pipeline, erased, result
        self.store, self.home = VersionStore(pipeline_folder(pipeline.name)), local_home()
        self.home_artifacts = artifact_root(self.home) / pipeline.name
        self.matcher = ErasedUserMatcher(erased)
        # The record has only digests, which find an id that stands alone in a cell. To search a
        # text, the ids themselves are needed.
        self.ids = {spelling for user in users for spelling in spellings(user)}
        self.distinctive_ids = list(filter(is_distinctive, self.ids))

    def erase_everywhere(self) -> None:
        target = self.pipeline.delivery
        # What is served comes first. The target is filled from the versions, so it follows them.
        places: list[tuple[str, Callable[[], Counter[str]]]] = [
            ("Versions", self._versions),
            (target.title if target else "Delivery", self._delivery_target),
            ("Versions", self._recorded_settings),
            ("MLflow", self._home_mlflow_store),
            ("MLflow", self._named_mlflow_store),
            ("Copies of the log", self._archive),
            ("Comparisons", self._comparisons),
            ("Work folders", self._work_folders),
            ("Spark's scratch files", self._scratch_files),
            ("Logs", self._logs),
        ]
        for place, erase in places:
            with self._noting_problems(place):
                self.result.removed[place] += erase()
        self.result.found |= self.matcher.found

    def _versions(self) -> Counter[str]:
        removed = Counter[str]()
        for files in (files for date in self.store.dates() for files in self.store.folders(date)):
            with self._noting_problems("Versions"):
                if files.manifest.exists():
                    removed += self._erase_from(StorageFolder(files.folder))
                elif not self._is_being_written_after_erasure(files):
                    removed += self._erase_from(StorageFolder(files.folder), is_abandoned=True)
        return removed

    def _is_being_written_after_erasure(self, files: VersionFiles) -> bool:
        """Whether an unfinished version belongs to a run that began after the last erasure."""
        attempt = Attempt.read(files.attempt)
        work = self.store.root / "work" / attempt.run_id if attempt else None
        return work is not None and not stale_after_erasure(work, self.erased)

    def _delivery_target(self) -> Counter[str]:
        ids = sorted(self.ids | self.matcher.found)
        if not (self.pipeline.delivery and ids):
            return Counter()
        return Counter(recommendation=erase_from_target(self.pipeline.delivery, self.store, ids))

    def _recorded_settings(self) -> Counter[str]:
        """Only reports ids, since what a run was asked to do cannot be changed afterwards."""
        for version in self.store.all_versions():
            if settings_naming_users(self.distinctive_ids, flatten_config(version.manifest.config)):
                raise EvenhandError(
                    "Some have a user's id in the source.filter or validation.checks that they "
                    "recorded. Take it out of the pipeline file. It goes when retention removes "
                    "those versions."
                )
        return Counter()

    def _home_mlflow_store(self) -> Counter[str]:
        """Cleans the home's own store, which may date from before the runs went to a server."""
        removed = self._erase_from(StorageFolder(Location.of(self.home_artifacts)))
        if (self.home / DATABASE).exists():
            with tracker_at(self.pipeline.name, self.home, home_store_uri(self.home)) as tracker:
                removed += self._mlflow_runs(tracker)
            compact_database(self.home / DATABASE)
        return removed

    def _named_mlflow_store(self) -> Counter[str]:
        """Cleans the store that MLFLOW_TRACKING_URI names."""
        removed, uri = Counter[str](), os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            return removed
        with open_tracker(self.pipeline) as tracker:
            if champion_of_other_home(tracker, self.store):
                raise EvenhandError(
                    f"Its model {tracker.name} is another home's; erase from there."
                )
            for folder in _artifact_folders(tracker):
                is_clean = f"{folder}/".startswith(f"{self.home_artifacts.as_uri()}/")
                if not (is_clean or tracker.is_in_other_home(folder)):
                    removed += self._erase_from(ArtifactFolder(folder, uri))
            removed += self._mlflow_runs(tracker)
        if uri.startswith("sqlite"):
            from sqlalchemy import make_url

            compact_database(Path(make_url(uri).database or ""))
        return removed

    def _mlflow_runs(self, tracker: Tracker) -> Counter[str]:
        """Cleans the runs' `error` tags, and reports ids in their parameters."""
        runs = _all_runs(tracker)
        parameters = (run.data.params.items() for run in runs)
        if count := sum(bool(settings_naming_users(self.distinctive_ids, x)) for x in parameters):
            self.result.problems.append(
                f"MLflow: {count:,} of the runs have a user's id in source.filter or "
                "validation.checks, and parameters cannot be changed. Take it out of the pipeline "
                "file, delete those runs, and purge them with `mlflow gc`."
            )
        return Counter(message=sum(_clean_error_tag(tracker, run) for run in runs))

    def _archive(self) -> Counter[str]:
        # Every run writes a table's rejected rows anew.
        table_rejects_folder(self.store.root).delete()
        source, timezone = self.pipeline.source, self.pipeline.timezone
        return Counter(erase_from_archive(self.store.root, source, timezone, self.erased))

    def _comparisons(self) -> Counter[str]:
        return self._erase_from(StorageFolder(self.store.root / "comparisons"))

    def _work_folders(self) -> Counter[str]:
        """Deletes stale runs' tables. Their results and pages stay, to say why they stopped."""
        removed = Counter[str]()
        for work in (self.store.root / "work").children():
            if stale_after_erasure(work, self.erased):
                folder = StorageFolder(work)
                for name in folder.files():
                    # In release 0.1, the result of `validate` held the values that checks found.
                    is_old_result = name.match("notes/*validate.json")
                    if is_old_result or name.suffix not in (".json", ".html", ""):
                        folder.delete(name)
                        removed["file"] += 1
                removed += self._erase_from(folder, is_abandoned=True)
        return removed

    def _scratch_files(self) -> Counter[str]:
        configured = (site_defaults() | self.pipeline.spark.conf).get("spark.local.dir", "")
        local_dirs = f"{configured},{os.environ.get('SPARK_LOCAL_DIRS', '')}"
        return Counter(file=remove_abandoned_scratch(local_dirs))

    def _logs(self) -> Counter[str]:
        masker, airflow, removed = LogMasker(self.ids), self.home / "_airflow", Counter[str]()
        spark_logs = (self.home / self.pipeline.name / "logs").glob("*")
        crash_traces = filter(is_owned_by_user, Path(tempfile.gettempdir()).glob("evenhand-*.log"))
        for log in [*self.home.glob("*.log"), *spark_logs, *airflow.rglob("*.log"), *crash_traces]:
            with self._noting_problems("Logs"), suppress(FileNotFoundError):
                removed["mention"] += masker.mask_file(log)
        if (database := airflow / "airflow.db").exists():
            removed["mention"] += masker.mask_database(database, AIRFLOW_TABLES)
            compact_database(database)
        return removed

    def _erase_from(self, folder: Folder, is_abandoned: bool = False) -> Counter[str]:
        eraser = FolderEraser(folder, self.matcher, is_abandoned)
        eraser.erase()
        self.result.problems += [
            f"{folder}/{name} cannot be read. Unless a run is writing it, delete it."
            for name in eraser.unreadable
        ]
        return eraser.removed

    @contextmanager
    def _noting_problems(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each artifact store's client has errors of its own, and none may stop the rest.
            cause = str(error).partition("\n")[0] or type(error).__name__
            self.result.problems.append(f"{place}: {cause}")


def _all_runs(tracker: Tracker) -> list[mlflow.entities.Run]:
    """Returns the pipeline's MLflow runs, the deleted ones too."""
    everything = mlflow.entities.ViewType.ALL
    search = partial(tracker.client.search_runs, [tracker.experiment], run_view_type=everything)
    runs = list(page := search())
    while page.token:
        runs += (page := search(page_token=page.token))
    return runs


def _artifact_folders(tracker: Tracker) -> list[str]:
    """Returns the experiment's folder, which also has what was deleted, and any run's outside."""
    root = tracker.client.get_experiment(tracker.experiment).artifact_location.rstrip("/")
    run_folders = (run.info.artifact_uri for run in _all_runs(tracker))
    return [root, *(uri for uri in run_folders if not uri.startswith(f"{root}/"))]


def _clean_error_tag(tracker: Tracker, run: mlflow.entities.Run) -> bool:
    """Cuts old releases' passages from a run's `error`, and says whether there were any."""
    error, run_id = run.data.tags.get("error", ""), run.info.run_id
    if (cleaned := clean_message(error)) == error:
        return False
    # MLflow keeps the tags of a deleted run, but lets none be changed.
    if is_deleted := run.info.lifecycle_stage == "deleted":
        tracker.client.restore_run(run_id)
    try:
        tracker.client.set_tag(run_id, "error", cleaned)
    finally:
        if is_deleted:
            tracker.client.delete_run(run_id)
    return True
