"""The files of one fold: one choice of training events, and all that is computed from it."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import pyarrow as pa

from evenhand.dataset.catalogue import Catalogue
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.folds.fold import Fold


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

    def shelf(self, name: str) -> "FoldFiles":
        """Where a shelf keeps its `candidates` and its `lists`."""
        return FoldFiles(self.folder / "shelves" / name)

    def exists(self) -> bool:
        return (self.folder / "catalogue.json").exists()

    def write(self, fold: "Fold") -> None:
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
