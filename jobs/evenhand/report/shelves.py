"""What the report and a run's last words say of each shelf."""

from dataclasses import dataclass

from evenhand.config.recipe import Recipe
from evenhand.config.shelves import FACTOR_MODELS, ITEM, Shelf
from evenhand.metrics.evaluation import POPULAR, TRENDING
from evenhand.report.names import step_names
from evenhand.results import Figures


@dataclass(frozen=True)
class ShelfRow:
    name: str
    shelf: Shelf
    # With the chain as it ran.
    recipe: Recipe
    figures: Figures

    @property
    def method(self) -> str:
        model = self.recipe.model
        by_factors = self.shelf.for_ == ITEM and model.type in FACTOR_MODELS
        first = f"Similar by {model.title}" if by_factors else model.title
        return " → ".join([first, *step_names(self.recipe)])

    @property
    def baseline(self) -> str:
        """The more accurate of the lists that take no notice of the user or the item."""
        return max((TRENDING, POPULAR), key=lambda label: self.value(label, "ndcg") or 0)

    def value(self, label: str, metric: str) -> float | None:
        return self.figures.metrics.get(label, {}).get(f"{metric}_at_{self.recipe.k}")
