"""What a comparison found, and how it says so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evenhand.config.pipeline import Pipeline
from evenhand.metrics.evaluation import Evaluation, Interval
from evenhand.models.base import Model
from evenhand.pipeline.comparison.points import (
    RULES_ONLY,
    Pick,
    Point,
    ladders,
    numeric_strength,
    point_for,
    why_picked,
)
from evenhand.recommend.budget import (
    MIN_USERS_WITH_HITS,
    RULES_DO_NOT_COUNT,
    users_with_hits,
)
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Chain
from evenhand.recommend.shelves import Shelf
from evenhand.report.comparisons import Backtest, MoneyPoint
from evenhand.report.guarantees import GuaranteeCost
from evenhand.report.wording import (
    METRIC_TERMS,
    chain_name,
)
from evenhand.settings import Component, as_yaml_lines, describe, non_default_settings
from evenhand.storage import Location

WITHOUT_GUARANTEES = (
    "These settings, the file's own among them, were measured without its guarantees, whose cost "
    "is shown apart."
)


@dataclass(frozen=True)
class Comparison:
    """The points that were tried, how they did, and which were picked."""

    pipeline: Pipeline
    points: list[Point]
    # The base lists of the best model. `picks` and `validation` are about that model.
    best: Point
    # The pipeline file's recipe, with the strength that its budget buys.
    current: Point
    picks: list[Pick]
    max_ndcg_loss: float
    # By label, the nDCG of each model without re-ranking.
    validation_ndcg: dict[str, float]
    # By label, how many lists break the chain's guarantee, such as FA*IR's minimum of tail items.
    lists_below_guarantee: dict[str, int]
    # By label, the column of the test fold's lists.
    columns: dict[str, str]
    # Of the re-rankers alone, which is what `max_ndcg_loss` limits.
    validation: Evaluation
    # By label, the same change in nDCG on test data. It has at least the picks.
    reranking_on_test: dict[str, Interval]
    # Of the whole recipes, as a run measures them.
    test: Evaluation
    warnings: list[str]
    guarantee_costs: Sequence[GuaranteeCost] = ()
    money_curve: Sequence[MoneyPoint] = ()
    backtest: Backtest | None = None
    # These are set once the comparison is recorded.
    opening: Sequence[str] = ()
    report: Location | None = None
    mlflow_run: str | None = None
    mlflow_url: str | None = None

    @property
    def bases(self) -> list[Point]:
        return [point for point in self.points if point.is_base]

    @property
    def best_points(self) -> list[Point]:
        return [point for point in self.points if point.base == self.best.label]

    @property
    def without_reranking(self) -> Point:
        """The best model with no re-ranker, and with the rules if there are any."""
        return point_for((), self.best_points)

    @property
    def recommended(self) -> Point:
        """The pick within the budget that has the widest coverage on validation data."""
        metrics = self.validation.metrics
        return max(
            [self.without_reranking, *(pick.point for pick in self.picks if pick.within_budget)],
            key=lambda point: metrics.get(point.label, {}).get("coverage", 0),
        )

    @property
    def picked(self) -> list[Point]:
        """Each method's pick within the budget and the best model alone, `recommended` first."""
        points = [pick.point for pick in self.picks if pick.within_budget]
        points.append(self.without_reranking)
        return sorted(points, key=lambda point: point != self.recommended)

    @property
    def summary(self) -> list[str]:
        """The comparison's findings, in a few sentences."""
        sentences, budget = [], f"{self.max_ndcg_loss * 100:g}% of nDCG"
        if self.backtest:
            sentences.append(self.backtest.sentence)
        if len(self.bases) > 1:
            sentences.append(
                f"The best of {len(self.bases)} models by validation nDCG is "
                f"{describe(self.best.model)}, with {self.validation_ndcg[self.best.label]:.4f}."
            )
        if self.recommended.steps:
            sentences.append(
                f"Within {budget} on validation data, {chain_name(self.recommended.steps)} gives "
                "the widest coverage."
            )
        elif self.picks:
            sentences.append(f"No re-ranker widens coverage within {budget} on validation data.")
        if self.picks and any(point.method == RULES_ONLY for point in self.points):
            sentences.append(RULES_DO_NOT_COUNT)
        if (hits := users_with_hits(self.validation, self.best.label)) < MIN_USERS_WITH_HITS:
            sentences.append(
                f"Only {hits} re-ranked validation users have a hit, so the picks are largely "
                "down to chance."
            )
        sentences.append(self._current_against_recommended())
        return [*sentences, WITHOUT_GUARANTEES] if self.guarantee_costs else sentences

    def _current_against_recommended(self) -> str:
        if self.recommended == self.current:
            return "The pipeline file's own recipe is the recommended one."
        current, pick = (self.test.metrics[each.label] for each in (self.current, self.recommended))
        ndcg, coverage = METRIC_TERMS["ndcg"].show, METRIC_TERMS["coverage"].show
        return (
            f"For the test users, the pipeline file's own recipe has an nDCG of "
            f"{ndcg(current['ndcg'])} and a coverage of {coverage(current['coverage'])}, and the "
            f"recommended one {ndcg(pick['ndcg'])} and {coverage(pick['coverage'])}."
        )

    def why(self, point: Point) -> str:
        """Says why a point was picked, or why a method's weakest setting was not."""
        is_pick = point in self.picked or any(point == pick.point for pick in self.picks)
        if point == self.current and not is_pick:
            return "It is what the pipeline file asks for, and is shown for reference."
        if not point.steps and len(self.bases) > 1:
            return f"It has the highest nDCG of the {len(self.bases)} models on validation data."
        if not point.steps:
            return "It is the only model that was tried."
        ladder = ladders(self.best_points)[point.method]
        why = why_picked(ladder, point, point in self.picked, self.validation, self.max_ndcg_loss)
        if point == self.recommended:
            coverage = self.validation.metrics[point.label]["coverage"]
            why += f" Of all picks, it has the widest coverage there: {coverage:.1%}."
        return why

    def lines(self, point: Point) -> str:
        """Returns the YAML that selects the point, with a comment on shelves that change too."""
        # The file's own chain keeps its budget, in place of the strength that it bought.
        steps = self.pipeline.rerank if point == self.current else point.steps
        # These two settings alone may not be valid, as the model `repeat` is not without its rule.
        pasted = Recipe.model_construct(model=point.model, rerank=steps)
        lines = as_yaml_lines(pasted, always=("model", "rerank"))
        if changed := _changed_shelves(self.pipeline, point.model, steps):
            lines += (
                f"\n# These lines also change shelves that were not compared: {', '.join(changed)}."
                "\n# To keep a shelf as it is, give it a model and a rerank of its own."
            )
        return lines

    def name(self, point: Point) -> str:
        """Returns the point's full name, with its model if several were tried."""
        if len(self.bases) == 1:
            return point.chain
        return describe(point.model) + ("" if point.is_base else f" + {point.chain}")

    def short_name(self, point: Point) -> str:
        """Returns a name with only what sets the point apart, for tables that cut names short."""

        def step_name(step: Reranker) -> str:
            strength = numeric_strength(step)
            values: list[Any] = [] if strength is None else [strength]
            unnamed = ("type", step.strength_name)
            values += [
                value for key, value in non_default_settings(step).items() if key not in unnamed
            ]
            return _name_and_values(step, values)

        chain = " + ".join(map(step_name, point.steps)) or point.method
        if len(self.bases) == 1:
            return chain
        same_type = [dict(base.model) for base in self.bases if base.model.type == point.model.type]
        differing = [
            value for key, value in point.model if any(other[key] != value for other in same_type)
        ]
        model = _name_and_values(point.model, differing)
        return model if point.is_base else f"{model}, {chain}"

    def settings(self, point: Point) -> dict[str, Any]:
        """Returns the point's settings, as MLflow's parameters and `--json` have them."""
        return {
            "model": point.model.model_dump(mode="json"),
            "method": point.method,
            "strength": point.strength,
            "rerank": [step.model_dump(mode="json") for step in point.steps] or None,
        }

    def metrics(self, point: Point) -> dict[str, float]:
        """Returns the point's test metrics, and its validation figures where it has any."""
        change = self.validation.relative_change(point.label)
        optional = {
            f"validation_ndcg_change_at_{self.test.k}": change.estimate if change else None,
            f"validation_ndcg_at_{self.test.k}": self.validation_ndcg.get(point.label),
            "lists_missing_fair_table": self.lists_below_guarantee.get(point.label),
        }
        known = {name: value for name, value in optional.items() if value is not None}
        return self.test.flat_metrics(point.label) | known


def _name_and_values(component: Component, values: Sequence[Any]) -> str:
    words = (f"{value:g}" if isinstance(value, float) else str(value) for value in values)
    return " ".join([component.short_name, *words])


def _changed_shelves(pipeline: Pipeline, model: Model, steps: Chain) -> list[str]:
    """Returns the shelves that inherit the file's model or chain, and would change with these."""
    changed = pipeline.but(model=model, rerank=steps)

    def is_changed(shelf: Shelf) -> bool:
        try:
            return shelf.recipe(changed) != shelf.recipe(pipeline)
        except ValueError:
            return True

    return [name for name, shelf in pipeline.shelves.items() if is_changed(shelf)]
