"""One run for one date: what it was asked to do, and where its stages leave their work.

The work folder, `<home>/<pipeline>/work/<run id>/`, holds:

    notes/                       the result of each stage, as JSON
    users/, items.parquet        the ids behind the user numbers and the item numbers
    timelines/                   a row for each user, with that user's events in order
    final/, test/, validation/   a fold each: see `FoldFiles`
    artifacts/                   the report and the other files that are kept with the version
"""

import datetime as dt
import re
import uuid
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.catalogue import Catalogue
from evenhand.home import pipeline_folder
from evenhand.pipeline.results import RESULT_CLASSES, IngestResult, RunSummary, StageResult
from evenhand.publish.versions import VersionStore
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelves import MAIN, Shelf, with_main
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.dataset.folds import Fold


@dataclass(frozen=True)
class Run:
    """A pipeline's run for one date, and the paths of its work.

    Stages share nothing but the files under `work`, so each can run in a process of its own.
    """

    pipeline: Pipeline
    id: str
    # None lets ingest choose: the day of the newest event, or yesterday if that is earlier.
    requested_date: dt.date | None = None
    # False makes the run a trial, whose lists are measured and kept but do not go live.
    publish: bool = True
    # Whether the gate's comparisons with earlier versions are waived.
    force: bool = False
    # The `key=value` texts by which `--set` or a form changed the pipeline file's settings.
    overrides: tuple[str, ...] = ()
    # The pipeline file. A run from a changed copy of the usual file can be a trial.
    file: Path | None = None
    # Nobody said whether to publish, so changed settings make the run a trial: see `trials.py`.
    detect_trial: bool = False
    # Whether the run may take MLflow's alias and the delivery target from another home.
    take_over: bool = False
    # Who started the run, unless a schedule did, and the reason that they gave.
    by: str | None = None
    reason: str | None = None

    @cached_property
    def date(self) -> dt.date:
        """The day that was asked for, or else the one that ingest chose."""
        return self.requested_date or self.summary().get(IngestResult).date

    @property
    def shelves(self) -> dict[str, Shelf]:
        """Every shelf by name. The main list is the first, under `MAIN`."""
        return with_main(self.pipeline.shelves)

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The recipe of each of `shelves`, with the rules that are in force on the run's date."""
        date = self.date
        return {name: shelf.recipe(self.pipeline).on(date) for name, shelf in self.shelves.items()}

    @property
    def recipe(self) -> Recipe:
        """The recipe of the main list, with the rules that are in force on the run's date."""
        return self.pipeline.on(self.date)

    @property
    def root(self) -> Location:
        """The pipeline's folder in the home."""
        return pipeline_folder(self.pipeline.name)

    @property
    def store(self) -> VersionStore:
        """The pipeline's versions."""
        return VersionStore(self.root)

    @property
    def work(self) -> Location:
        return self.root / "work" / self.id

    @property
    def artifacts(self) -> Location:
        """Whatever is put here is kept with the version and attached to the MLflow run."""
        return self.work / "artifacts"

    @property
    def users_path(self) -> Location:
        return self.work / "users"

    @property
    def items_path(self) -> Location:
        return self.work / "items.parquet"

    @property
    def timelines_path(self) -> Location:
        return self.work / "timelines"

    @property
    def exposure_path(self) -> Location:
        """For each item, how many of the final lists hold it."""
        return self.work / "exposure.parquet"

    @property
    def final_fold(self) -> "FoldFiles":
        """The fold that trains on every event, for the lists that are published."""
        return FoldFiles(self.work / "final")

    @property
    def test_fold(self) -> "FoldFiles":
        """The fold that trains on the split's training events, for the metrics."""
        return FoldFiles(self.work / "test")

    @property
    def validation_fold(self) -> "FoldFiles":
        """The fold that splits those training events once more, for choosing settings."""
        return FoldFiles(self.work / "validation")

    def fold_files(self) -> list["FoldFiles"]:
        """Returns the files of each fold that `prepare` made, the smallest fold first."""
        return [
            fold
            for fold in (self.validation_fold, self.test_fold, self.final_fold)
            if fold.exists()
        ]

    def save_result(self, position: int, stage: str, result: StageResult) -> None:
        """Saves a stage's result for `summary`, which reads the results in order of `position`."""
        values = result.model_dump(include={*StageResult.model_fields}) | result.details
        stored = {"kind": stage, "fields": values}
        (self.work / "notes" / f"{position:02}-{stage}.json").write_json(stored)

    def summary(self) -> RunSummary:
        """Reads the results of the stages that have run so far."""
        results = []
        for file in (self.work / "notes").children():
            # The stage is told by the file's name. The results of release 0.1 have no `fields`.
            match = re.fullmatch(r"\d+-(\w+)\.json", file.name)
            if match and "fields" in (stored := file.read_json()):
                result_class = RESULT_CLASSES.get(match[1], StageResult)
                results.append(result_class.model_validate(stored["fields"]))
        return RunSummary.of(results)


@dataclass(frozen=True)
class FoldFiles:
    """The files of one fold, or of one shelf on that fold."""

    folder: Location

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def selection(self) -> Location:
        """Which events the fold trains on, and which it holds out."""
        return self.folder / "selection.json"

    @property
    def histories(self) -> Location:
        return self.folder / "histories"

    @property
    def candidates(self) -> Location:
        return self.folder / "candidates"

    @property
    def lists(self) -> Location:
        return self.folder / "lists"

    @property
    def guarantees(self) -> Location:
        """Each value's bounds, exposure and cost, if the recipe has guarantees."""
        return self.folder / "guarantees.parquet"

    @property
    def factors(self) -> Location:
        """`users.parquet` and `items.parquet` (number, factors), if the model has factors."""
        return self.folder / "factors"

    @property
    def signals(self) -> Location:
        """Each item's popularity signals, such as PopCount and PageRank."""
        return self.folder / "signals.parquet"

    def shelf(self, name: str) -> "FoldFiles":
        """Where a shelf keeps its candidates and lists. The main list's are in the fold itself."""
        return self if name == MAIN else FoldFiles(self.folder / "shelves" / name)

    def exists(self) -> bool:
        return self._catalogue_fields.exists()

    def write(self, fold: "Fold") -> None:
        """Writes a fold's selection and catalogue. Its histories are here already."""
        totals = {"users": fold.training.users, "usual_value": fold.mean_value}
        self.selection.write_json(fold.selection.to_json() | totals)
        catalogue = {field.name: getattr(fold.catalogue, field.name) for field in fields(Catalogue)}
        self._catalogue_items.write_table(pa.Table.from_pandas(catalogue.pop("items")))
        if (untrained := catalogue.pop("untrained")) is not None:
            self._untrained_items.write_table(pa.Table.from_pandas(untrained))
        # Written last, since it says that the fold exists.
        self._catalogue_fields.write_json(catalogue)

    def read_catalogue(self) -> Catalogue:
        """Reads the fold's catalogue, with the popularity signals once that stage has run."""
        items, untrained = self._catalogue_items.read_table().to_pandas(), None
        if self.signals.exists():
            items = items.join(self.signals.read_table().to_pandas())
        if self._untrained_items.exists():
            untrained = self._untrained_items.read_table().to_pandas()
        return Catalogue(items, untrained=untrained, **self._catalogue_fields.read_json())

    @property
    def _catalogue_items(self) -> Location:
        return self.folder / "catalogue.parquet"

    @property
    def _untrained_items(self) -> Location:
        return self.folder / "untrained.parquet"

    @property
    def _catalogue_fields(self) -> Location:
        return self.folder / "catalogue.json"


def new_run_id() -> str:
    return f"{dt.datetime.now(dt.UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"
