"""Erases users from all that a pipeline wrote, one place after another, without Spark."""

import fcntl
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from evenhand.config.pipeline import Pipeline
from evenhand.erased import Erased
from evenhand.erasure import sqlite, work
from evenhand.erasure.folders import Folder, OwnFolder
from evenhand.erasure.logs import LogMasker
from evenhand.erasure.outputs import Outputs
from evenhand.erasure.sought import Sought
from evenhand.errors import EvenhandError
from evenhand.home import create_home, local_home, pipeline_folder, rejected_folder
from evenhand.logs.ingesting.history import forget_events
from evenhand.storage import Location
from evenhand.store.files import VersionFiles
from evenhand.store.manifest import Attempt
from evenhand.store.retention import remove
from evenhand.store.versions import Store
from evenhand.tracking.database import artifact_root, default_store
from evenhand.tracking.moving import DATABASE

# Where Airflow keeps what tasks said.
AIRFLOW_TABLES = ("xcom", "log", "dag_run_note", "task_instance_note", "asset_event")


@dataclass
class Erasure:
    """What was removed from each place, and what kept a place from being cleaned."""

    removed: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    problems: list[str] = field(default_factory=list)
    # The erased ids that a version or a model held.
    met: set[str] = field(default_factory=set)


def forget(pipeline: Pipeline, users: Sequence[str] = ()) -> Erasure:
    """Records `users` as erased, and then removes everybody in the record.

    The record comes first, so no later run takes them in, and a repeat finishes after a crash.
    """
    root, erasure = pipeline_folder(pipeline), Erasure()
    if "user" in pipeline.source.whole_ids:
        users = _in_both_spellings(users)
    create_home()
    Erased.record(root, users)
    with _alone(local_home() / pipeline.name):
        swept = None
        # A `forget` on another machine may have had its work undone by our rewriting of a file.
        while (erased := Erased.read(root)) != swept:
            erasure.problems.clear()
            _Sweep(pipeline, Sought(erased, users), erasure).everywhere()
            swept = erased
    return erasure


def _in_both_spellings(users: Sequence[str]) -> list[str]:
    """Adds 17850.0 for 17850 and the reverse: versions from before `whole_ids` hold the first."""
    numbers = [found[1] for user in users if (found := re.fullmatch(r"(-?\d+)(\.0+)?", user))]
    return list(dict.fromkeys([*users, *numbers, *(f"{number}.0" for number in numbers)]))


@contextmanager
def _alone(folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    with (folder / ".forget.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Sweep:
    def __init__(self, pipeline: Pipeline, sought: Sought, erasure: Erasure) -> None:
        self.pipeline, self.sought, self.erasure = pipeline, sought, erasure
        self.root, self.home = pipeline_folder(pipeline), local_home()
        self._own_artifacts = artifact_root(self.home) / pipeline.name

    def everywhere(self) -> None:
        target = self.pipeline.delivery
        # What is served comes first. The target is filled from the versions, so it follows them.
        places: list[tuple[str, Callable[[], Counter[str]]]] = [
            ("Versions", self.versions),
            (target.title if target else "Delivery", self.delivered),
            ("MLflow", self.own_mlflow),
            ("MLflow", self.named_mlflow),
            ("Copies of the log", self.ingested),
            ("Comparisons", self.comparisons),
            ("Work folders", self.work_folders),
            ("Logs", self.logs),
        ]
        for place, erase in places:
            with self._carrying_on(place):
                self.erasure.removed[place] += erase()
        self.erasure.met |= self.sought.met

    def versions(self) -> Counter[str]:
        store, removed = Store(self.root), Counter[str]()
        for files in (files for date in store.dates() for files in store.folders(date)):
            with self._carrying_on("Versions"):
                if files.manifest.exists():
                    removed += self._outputs(OwnFolder(files.folder))
                elif not self._is_being_written_clean(files):
                    removed += self._outputs(OwnFolder(files.folder), is_abandoned=True)
        return removed

    def delivered(self) -> Counter[str]:
        if not (self.pipeline.delivery and self.sought.ids):
            return Counter()
        rows = self.pipeline.delivery.erase(Store(self.root), self.sought.ids)
        return Counter(recommendation=rows)

    def own_mlflow(self) -> Counter[str]:
        """The home's own store, which may date from before the runs went to a server."""
        removed = self._outputs(OwnFolder(Location.of(self._own_artifacts)))
        if (self.home / DATABASE).exists():
            from evenhand.erasure.tracked import mask_tags
            from evenhand.tracking.client import tracking

            with tracking(self.pipeline.name, self.home, default_store(self.home)) as tracker:
                removed["message"] += mask_tags(tracker, self.sought)
            sqlite.compact(self.home / DATABASE)
        return removed

    def named_mlflow(self) -> Counter[str]:
        """The store that MLFLOW_TRACKING_URI names."""
        removed = Counter[str]()
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            return removed
        from evenhand.erasure.tracked import ArtifactFolder, artifact_roots, mask_tags
        from evenhand.publishing.live import foreign_champion
        from evenhand.publishing.record import tracker_for

        with tracker_for(self.pipeline) as tracker:
            if foreign_champion(tracker, Store(self.root)):
                raise EvenhandError(
                    f"Its model {tracker.name} is another home's; erase from there."
                )
            for uri in filter(tracker.may_touch, artifact_roots(tracker)):
                if not f"{uri}/".startswith(f"{self._own_artifacts.as_uri()}/"):
                    removed += self._outputs(ArtifactFolder(uri, tracker.client.tracking_uri))
            removed["message"] += mask_tags(tracker, self.sought)
            if database := sqlite.file_of(tracker.client.tracking_uri):
                sqlite.compact(database)
        return removed

    def ingested(self) -> Counter[str]:
        # A table's rejected rows are written anew by every run.
        remove(rejected_folder(self.root))
        return Counter(forget_events(self.pipeline, self.sought.erased))

    def comparisons(self) -> Counter[str]:
        return self._outputs(OwnFolder(self.root / "comparisons"))

    def work_folders(self) -> Counter[str]:
        removed = Counter[str]()
        for folder in (self.root / "work").children():
            if work.is_overtaken(folder, self.sought.erased):
                removed["file"] += work.discard_tables(folder)
                removed += self._outputs(OwnFolder(folder), is_abandoned=True)
        return removed

    def logs(self) -> Counter[str]:
        masker, airflow, removed = LogMasker(self.sought), self.home / "_airflow", Counter[str]()
        own = self.home / self.pipeline.name / "logs"
        for log in [*self.home.glob("*.log"), *own.glob("*"), *airflow.rglob("*.log")]:
            with self._carrying_on("Logs"), suppress(FileNotFoundError):
                removed["mention"] += masker.file(log)
        if (database := airflow / "airflow.db").exists():
            removed["mention"] += sqlite.mask_cells(database, AIRFLOW_TABLES, masker)
            sqlite.compact(database)
        return removed

    def _is_being_written_clean(self, files: VersionFiles) -> bool:
        """Whether an unfinished version belongs to a run that began after the last erasure."""
        attempt = Attempt.read(files.attempt)
        folder = self.root / "work" / attempt.run_id if attempt else None
        return folder is not None and not work.is_overtaken(folder, self.sought.erased)

    def _outputs(self, folder: Folder, is_abandoned: bool = False) -> Counter[str]:
        outputs = Outputs(folder, self.sought, is_abandoned)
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
