"""One run for one date: what it was asked to do, and where its stages leave their work.

The files of one fold: one choice of training events, and all that is computed from it.
"""

from __future__ import annotations

import datetime as dt
import uuid
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.catalogue import Catalogue
from evenhand.home import pipeline_folder
from evenhand.pipeline.results import KINDS, IngestResult, RunSummary, StageResult
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelves import MAIN
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.dataset.folds import Fold


def new_run_id() -> str:
    return f"{dt.datetime.now(dt.UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"


def end_of_day(date: dt.date, zone: dt.tzinfo) -> dt.datetime:
    """The first instant after that day."""
    return dt.datetime.combine(date + dt.timedelta(1), dt.time(), zone)


@dataclass(frozen=True)
class Run:
    """A pipeline's run for one date, and the paths of its work.

    Stages share nothing but the files under `work`, so each can run in a process of its own.
    """

    pipeline: Pipeline
    id: str
    requested_date: dt.date | None = None
    publish: bool = True
    force: bool = False
    # The `key=value` texts by which `--set` or a form changed the pipeline file's settings.
    overrides: tuple[str, ...] = ()
    # The pipeline file, by which a run from a copy of it is known for an experiment.
    file: Path | None = None
    # Nobody said whether to publish, so the run does so only if it is no experiment.
    detect_trial: bool = False
    # Whether it may take MLflow's alias and the delivery target from another home.
    take_over: bool = False
    # Who started the run, unless a schedule did, and the reason that they gave.
    by: str | None = None
    reason: str | None = None

    @property
    def root(self) -> Location:
        return pipeline_folder(self.pipeline.name)

    @property
    def work(self) -> Location:
        return self.root / "work" / self.id

    @property
    def artifacts(self) -> Location:
        """Whatever is put here is kept with the version and attached to the MLflow run."""
        return self.work / "artifacts"

    @property
    def table_pin(self) -> Location:
        """Where the log is a table that has snapshots: which one the run reads."""
        return self.work / "table.json"

    @property
    def table_parts(self) -> Location:
        """A table's rejected rows and, if it has no snapshots, the events that it gave."""
        return self.work / "table"

    @property
    def users(self) -> Location:
        return self.work / "users"

    @property
    def items(self) -> Location:
        """The ids of the item numbers in `timelines`."""
        return self.work / "items.parquet"

    @property
    def timelines(self) -> Location:
        return self.work / "timelines"

    @property
    def exposure(self) -> Location:
        return self.work / "exposure.parquet"

    @property
    def date(self) -> dt.date:
        """The day that was asked for, or else the one that ingest settled on."""
        return self.requested_date or self.summary().get(IngestResult).date

    @property
    def recipe(self) -> Recipe:
        """The pipeline's recipe, with the rules that are in force on the run's date."""
        return self.pipeline.on(self.date)

    @property
    def shelves(self) -> dict[str, Recipe]:
        """The recipe of each shelf, by name, with the rules that are in force."""
        shelves = self.pipeline.shelves.items()
        return {name: shelf.recipe(self.pipeline).on(self.date) for name, shelf in shelves}

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The main recipe, under `MAIN`, and then the shelves'."""
        return {MAIN: self.recipe, **self.shelves}

    @property
    def end(self) -> dt.datetime:
        """The first instant after the run's day."""
        return end_of_day(self.date, self.pipeline.zone)

    @property
    def final(self) -> FoldFiles:
        """The fold that trains on every event, for the lists that are published."""
        return FoldFiles(self.work / "final")

    @property
    def test(self) -> FoldFiles:
        """The fold that trains on the split's training events, for the metrics."""
        return FoldFiles(self.work / "test")

    @property
    def validation(self) -> FoldFiles:
        """The fold that splits those training events once more, for choosing settings."""
        return FoldFiles(self.work / "validation")

    def folds(self) -> list[FoldFiles]:
        """The folds that `prepare` made."""
        return [fold for fold in (self.validation, self.test, self.final) if fold.exists()]

    def save_result(self, position: int, stage: str, note: StageResult) -> None:
        fields = note.model_dump(include={*StageResult.model_fields}) | note.details
        stored = {"kind": type(note).__name__, "fields": fields}
        (self.work / "notes" / f"{position:02}-{stage}.json").write_json(stored)

    def summary(self) -> RunSummary:
        files = [file for file in (self.work / "notes").children() if file.name.endswith(".json")]
        notes = (file.read_json() for file in files)
        return RunSummary.of(
            KINDS[x["kind"]].model_validate(x["fields"]) for x in notes if "kind" in x
        )


@dataclass(frozen=True)
class FoldFiles:
    folder: Location

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def selection(self) -> Location:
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
    def factors(self) -> Location:
        """`users.parquet` and `items.parquet` (number, factors), if the model has factors."""
        return self.folder / "factors"

    @property
    def signals(self) -> Location:
        return self.folder / "signals.parquet"

    def shelf(self, name: str) -> FoldFiles:
        """Where a shelf keeps its `candidates` and its `lists`."""
        return FoldFiles(self.folder / "shelves" / name)

    def exists(self) -> bool:
        return (self.folder / "catalogue.json").exists()

    def write(self, fold: Fold) -> None:
        """Writes the fold's selection and catalogue. It has written its histories here itself."""
        catalogue = fold.catalogue
        further = {"users": fold.training.users, "usual_value": fold.usual_value}
        self.selection.write_json(fold.selection.to_json() | further)
        facts = {field.name: getattr(catalogue, field.name) for field in fields(catalogue)}
        (self.folder / "catalogue.parquet").write_table(pa.Table.from_pandas(facts.pop("items")))
        if (untrained := facts.pop("untrained")) is not None:
            self._untrained.write_table(pa.Table.from_pandas(untrained))
        (self.folder / "catalogue.json").write_json(facts)

    def read_catalogue(self) -> Catalogue:
        """The fold's catalogue, with the popularity signals once that stage has run."""
        items = (self.folder / "catalogue.parquet").read_table().to_pandas()
        if self.signals.exists():
            items = items.join(self.signals.read_table().to_pandas())
        untrained = self._untrained.read_table().to_pandas() if self._untrained.exists() else None
        return Catalogue(items, untrained=untrained, **(self.folder / "catalogue.json").read_json())

    @property
    def _untrained(self) -> Location:
        return self.folder / "untrained.parquet"
