"""What a comparison found, and its record: a report, and an MLflow run for each point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evenhand.config.pipeline import Pipeline
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.intervals import Interval
from evenhand.metrics.list_stats import POPULAR, TRENDING
from evenhand.models.base import Model
from evenhand.pipeline.comparison_grid import RULES_ONLY, Pick, Point, by_method, point_for
from evenhand.pipeline.run import Run
from evenhand.pipeline.stages.report import sample_users, shared_report, write_report
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.safe_text import redact_document
from evenhand.publish.stored_config import redacted_config
from evenhand.recommend.budget import MIN_USERS_WITH_HITS, RULES_DO_NOT_COUNT, users_with_hits
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Chain
from evenhand.recommend.shelves import Shelf
from evenhand.report.content import MethodPick, Report, RunStatus
from evenhand.report.summary import opening_sentences, why_picked
from evenhand.report.wording import (
    METRIC_TERMS,
    MODEL_ALONE,
    RULES_TITLE,
    cause_name,
    chain_name,
    explanations,
)
from evenhand.settings import Component, as_lines, describe, stated
from evenhand.storage import Location


@dataclass(frozen=True)
class Comparison:
    """The points that were tried, each a model with a chain, and how they did.

    `best` is the base lists of the best model. `picks` and `validation` are about that model.
    """

    pipeline: Pipeline
    points: list[Point]
    best: Point
    # The pipeline file's recipe, with the strength that its budget buys.
    own: Point
    picks: list[Pick]
    max_ndcg_loss: float
    # By label, the nDCG of each model without re-ranking.
    validation_ndcg: dict[str, float]
    # By label, how many lists of a chain with FA*IR miss its table.
    missed: dict[str, int]
    # By label, the column of the test fold's lists.
    columns: dict[str, str]
    # Of the re-rankers alone, which is what `max_ndcg_loss` limits.
    validation: Evaluation
    # By label, the same change in nDCG on test data. It has at least the picks.
    reranking_on_test: dict[str, Interval]
    # Of the whole recipes, as a run measures them.
    test: Evaluation
    warnings: list[str]
    # These follow once the comparison is recorded.
    opening: Sequence[str] = ()
    report: Location | None = None
    mlflow_run: str | None = None
    mlflow_url: str | None = None

    @property
    def bases(self) -> list[Point]:
        return [point for point in self.points if point.is_base]

    @property
    def without_reranking(self) -> Point:
        """The best model with no re-ranker, and with the rules if there are any."""
        return point_for((), [point for point in self.points if point.base == self.best.label])

    @property
    def fairest(self) -> Point:
        """The pick within the budget that has the widest coverage on validation data."""
        within = [self.without_reranking, *(x.point for x in self.picks if x.within_budget)]
        found = self.validation.metrics
        return max(within, key=lambda point: found.get(point.label, {}).get("coverage", 0))

    @property
    def summary(self) -> list[str]:
        sentences, budget = [], f"{self.max_ndcg_loss * 100:g}% of nDCG"
        if len(self.bases) > 1:
            sentences.append(
                f"The best of {len(self.bases)} models by validation nDCG is "
                f"{describe(self.best.model)}, with {self.validation_ndcg[self.best.label]:.4f}."
            )
        if self.fairest.steps:
            sentences.append(
                f"Within {budget} on validation data, {chain_name(self.fairest.steps)} gives "
                "the widest coverage."
            )
        elif self.picks:
            sentences.append(f"No re-ranker widens coverage within {budget} on validation data.")
        if self.picks and any(point.method == RULES_ONLY for point in self.points):
            sentences.append(RULES_DO_NOT_COUNT)
        if (hits := users_with_hits(self.validation, self.best.label)) < MIN_USERS_WITH_HITS:
            sentences.append(
                f"Only {hits} re-ranked validation users have a hit, so chance has a large say."
            )
        return [*sentences, self._against_own_recipe()]

    def _against_own_recipe(self) -> str:
        if self.fairest == self.own:
            return "The pipeline file's own recipe is the recommended one."
        own, pick = (self.test.metrics[point.label] for point in (self.own, self.fairest))
        ndcg, coverage = METRIC_TERMS["ndcg"].show, METRIC_TERMS["coverage"].show
        return (
            f"For the test users, the pipeline file's own recipe has an nDCG of "
            f"{ndcg(own['ndcg'])} and a coverage of {coverage(own['coverage'])}, and the "
            f"recommended one {ndcg(pick['ndcg'])} and {coverage(pick['coverage'])}."
        )

    @property
    def picked(self) -> list[Point]:
        """Each method's setting within the budget, and the best model alone. `fairest` leads."""
        within = [pick.point for pick in self.picks if pick.within_budget]
        return sorted([*within, self.without_reranking], key=lambda point: point != self.fairest)

    def why(self, point: Point) -> str:
        """Why a point was picked, or why a method's weakest setting was not."""
        if point == self.own and point not in [*self.picked, *(x.point for x in self.picks)]:
            return "It is what the pipeline file asks for, and is shown for reference."
        if not point.steps:
            rivals = len(self.bases)
            return (
                f"It has the highest nDCG of the {rivals} models on validation data."
                if rivals > 1
                else "It is the only model that was tried."
            )
        ladder = by_method(x for x in self.points if x.base == point.base)[point.method]
        why = why_picked(ladder, point, point in self.picked, self.validation, self.max_ndcg_loss)
        if point == self.fairest:
            coverage = self.validation.metrics[point.label]["coverage"]
            why += f" Of all picks, it has the widest coverage there: {coverage:.1%}."
        return why

    def lines(self, point: Point) -> str:
        """The YAML that selects the point, with a comment on the shelves that it changes too."""
        # The file's own chain keeps its budget, in place of the strength that it bought.
        steps = self.pipeline.rerank if point == self.own else point.steps
        # These two settings alone may not be valid, as the model `repeat` is not without its rule.
        pasted = Recipe.model_construct(model=point.model, rerank=steps)
        lines = as_lines(pasted, always=("model", "rerank"))
        if changed := _changed_shelves(self.pipeline, point.model, steps):
            lines += (
                f"\n# These lines also change shelves that were not compared: {', '.join(changed)}."
                "\n# To keep a shelf as it is, give it a model and a rerank of its own."
            )
        return lines

    def name(self, point: Point) -> str:
        if len(self.bases) == 1:
            return point.chain
        return describe(point.model) + ("" if point.is_base else f" + {point.chain}")

    def short_name(self, point: Point) -> str:
        """A name that starts with what sets the point apart, for tables that cut names short."""

        def step_values(step: Reranker) -> str:
            values = [step.strength] if isinstance(step.strength, float) else []
            others = {key: x for key, x in stated(step).items() if key != step.strength_name}
            return _in_few_words(step, [*values, *(x for k, x in others.items() if k != "type")])

        parts = [" + ".join(map(step_values, point.steps)) or point.method]
        if len(self.bases) > 1:
            rivals = [dict(x.model) for x in self.bases if x.model.type == point.model.type]
            own = [x for key, x in point.model if any(rival[key] != x for rival in rivals)]
            parts = [_in_few_words(point.model, own), *([] if point.is_base else parts)]
        return ", ".join(parts)

    def settings(self, point: Point) -> dict[str, Any]:
        return {
            "model": point.model.model_dump(mode="json"),
            "method": point.method,
            "strength": point.strength,
            "rerank": [step.model_dump(mode="json") for step in point.steps] or None,
        }

    def metrics(self, point: Point) -> dict[str, float]:
        change = self.validation.relative_change(point.label)
        further = {
            f"validation_ndcg_change_at_{self.test.k}": change.estimate if change else None,
            f"validation_ndcg_at_{self.test.k}": self.validation_ndcg.get(point.label),
            "lists_missing_fair_table": self.missed.get(point.label),
        }
        known = {name: value for name, value in further.items() if value is not None}
        return self.test.logged(point.label) | known


def _in_few_words(component: Component, values: Sequence[Any]) -> str:
    words = (f"{x:g}" if isinstance(x, float) else str(x) for x in values)
    return " ".join([component.short_name, *words])


def _changed_shelves(pipeline: Pipeline, model: Model, steps: Chain) -> list[str]:
    """The shelves that take over the main list's model or chain, and would change with these."""
    changed = pipeline.but(model=model, rerank=steps)

    def is_changed(shelf: Shelf) -> bool:
        try:
            return shelf.recipe(changed) != shelf.recipe(pipeline)
        except ValueError:
            return True

    return [name for name, shelf in pipeline.shelves.items() if is_changed(shelf)]


def record_comparison(run: Run, comparison: Comparison) -> Comparison:
    """Stores the report and then logs to MLflow, so that a fault there leaves the report."""
    from evenhand.publish.mlflow.runs import ChildRun, log_comparison

    content = _report(run, comparison)
    report = write_report(run, content)
    kept = run.root / "comparisons" / run.id
    run.artifacts.copy_to(kept)
    picked = comparison.picked
    children = [
        ChildRun(name, comparison.test.logged(label), {"model": {"type": label}, "method": label})
        for label, name in {POPULAR: "most popular items", TRENDING: "trending items"}.items()
    ] + [
        ChildRun(
            comparison.name(point),
            comparison.metrics(point),
            comparison.settings(point),
            picked=comparison.why(point) if point in picked else None,
            name=comparison.short_name(point),
        )
        for point in comparison.points
    ]
    # Each child has its own settings, and the whole grid would be too long for a parameter.
    config = {
        key: value for key, value in redacted_config(run.pipeline).items() if key != "compare"
    }
    config["best_model"] = describe(comparison.best.model)
    with open_tracker(run.pipeline) as tracker:
        run_id = log_comparison(tracker, f"compare {run.date}", config, children, run.artifacts)
        link = mlflow_url(tracker.experiment, run_id)
    return replace(
        comparison,
        opening=opening_sentences(content),
        report=kept / report.name,
        mlflow_run=run_id,
        mlflow_url=link,
    )


def _report(run: Run, comparison: Comparison) -> Report:
    best, fairest = comparison.best, comparison.fairest
    own = by_method(point for point in comparison.points if point.base == best.label)
    shared = shared_report(run, comparison.test, after=fairest.label)
    methods = {
        chain_name(ladder[0].steps, ladder[0].swept): [best.label, *(x.label for x in ladder)]
        for ladder in own.values()
    }

    def name(point: Point) -> str:
        model = [describe(point.model)] if len(comparison.bases) > 1 else []
        steps = RULES_TITLE if point.method == RULES_ONLY else chain_name(point.steps)
        return " + ".join(filter(None, [*model, steps])) or MODEL_ALONE

    def choice(point: Point) -> MethodPick:
        model, is_picked = describe(point.model), point in comparison.picked
        called = chain_name(point.steps) or f"{model}, not re-ranked"
        return MethodPick(
            point.label,
            called if point.base == best.label or not point.steps else f"{model} + {called}",
            is_picked,
            comparison.why(point),
            comparison.lines(point),
            is_own=point == comparison.own,
            reranking_on_test=comparison.reranking_on_test.get(point.label),
        )

    over_budget = [pick.point for pick in comparison.picks if not pick.within_budget]
    shown = {x.label: x for x in (fairest, comparison.own, *comparison.picked, *over_budget)}
    columns = comparison.columns[best.label], comparison.columns[fairest.label]
    return replace(
        shared,
        before=best.label,
        cause=cause_name(fairest.recipe(run.recipe), with_steps=True),
        facts=shared.facts
        | {"Model": describe(best.model), "Settings tried": str(len(comparison.points))},
        explanations=explanations(point.recipe(run.recipe) for point in shown.values()),
        remarks=comparison.summary,
        warnings=redact_document(comparison.warnings),
        status=RunStatus("comparison", run.date),
        choices=list(map(choice, shown.values())),
        validation=comparison.validation,
        models=comparison.validation_ndcg,
        names={point.label: name(point) for point in comparison.points},
        methods=methods,
        samples=sample_users(run.test, run.test.read_catalogue(), *columns),
    )
