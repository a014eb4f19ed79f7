"""What the report and a run's last words say of each shelf."""

from dataclasses import dataclass

from evenhand.metrics.evaluation import FINAL, POPULAR, TRENDING
from evenhand.recipes.steps import step_by_step
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelves import FACTOR_MODELS, ITEM, Shelf
from evenhand.report.wording import step_names
from evenhand.results import ListStats


@dataclass(frozen=True)
class ShelfSummary:
    name: str
    shelf: Shelf
    # With the chain as it ran.
    recipe: Recipe
    figures: ListStats
    # The chain's `max_ndcg_loss`, if it has one.
    budget: float | None = None

    @property
    def lists(self) -> int:
        return int(self.figures.exposure["lists"])

    @property
    def steps(self) -> list[str]:
        return step_names(self.recipe)

    @property
    def method(self) -> str:
        title = self.recipe.model.title
        return " → ".join([f"Similar by {title}" if self._is_by_factors else title, *self.steps])

    @property
    def explanation(self) -> str:
        if self._is_by_factors:
            return "Offers the items that users of the same tastes choose."
        return self.recipe.model.explanation

    @property
    def _is_by_factors(self) -> bool:
        return self.shelf.for_ == ITEM and self.recipe.model.type in FACTOR_MODELS

    @property
    def change(self) -> list[float]:
        """What all steps together did to nDCG, and the ends of its interval. Empty if unknown."""
        names = ("ndcg_change", "ndcg_change_low", "ndcg_change_high")
        return [value for name in names if (value := self.value(FINAL, name)) is not None]

    @property
    def reranking_change(self) -> float | None:
        """The change in nDCG that a budget limits. None without a re-ranker or without tests."""
        last_reranker = list(step_by_step(self.recipe))[len(self.recipe.rerank)]
        return self.value(last_reranker, "reranked_ndcg_change")

    @property
    def baseline(self) -> str:
        """The more accurate of the lists that take no notice of the user or the item."""
        return max((POPULAR, TRENDING), key=lambda label: self.value(label, "ndcg") or 0)

    def value(self, label: str, metric: str) -> float | None:
        return self.figures.metrics.get(label, {}).get(f"{metric}_at_{self.recipe.k}")
