"""`evenhand compare`: measures a grid of models and re-ranking chains on one split.

A *point* of the grid is one model with one chain. A *method* is a set of chains that differ only in
one step's strength, and its *ladder* is those chains from weak to strong. The comparison picks the
best model, and a point on each ladder, by the validation fold. It reports them on the test fold.

The grid is measured without the file's guarantees, which would take a solve for each point. Their
cost is measured apart, on the file's own recipe.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

from evenhand.config.compare import CompareSettings, Method
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import Fold
from evenhand.errors import InputError
from evenhand.metrics.evaluation import Evaluation, Interval
from evenhand.metrics.list_stats import BASE, POPULAR, TRENDING
from evenhand.models.base import Model
from evenhand.pipeline.erasure_guard import guard_against_erasure, refuse_if_stale_after_erasure
from evenhand.pipeline.folds import open_folds
from evenhand.pipeline.night import run_stage
from evenhand.pipeline.run import Run
from evenhand.pipeline.stages.ingest import ingest
from evenhand.pipeline.stages.popularity import popularity
from evenhand.pipeline.stages.prepare import prepare
from evenhand.pipeline.stages.report import common_report_content, sample_users, write_report
from evenhand.pipeline.stages.validate import validate
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.runs import ChildRun, log_comparison
from evenhand.publish.safe_text import redact_document
from evenhand.publish.stored_config import redacted_config
from evenhand.recommend.budget import (
    MIN_USERS_WITH_HITS,
    RULES_DO_NOT_COUNT,
    cautious_losses,
    users_with_hits,
)
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.measuring import measure, measure_reranking, resolve
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Chain, chain_warnings
from evenhand.recommend.shelves import Shelf
from evenhand.report.content import MethodPick, Report, RunStatus
from evenhand.report.guarantees import GuaranteeCost
from evenhand.report.page import opening_sentences
from evenhand.report.wording import (
    METRIC_TERMS,
    MODEL_ALONE,
    RULES_TITLE,
    chain_name,
    explanations,
    format_change,
    what_changed_the_lists,
)
from evenhand.settings import Component, as_yaml_lines, describe, non_default_settings
from evenhand.spark.tasks import retry_on_lost_executor
from evenhand.storage import Location

# The methods of the points that the grid does not list: the rules alone, and the file's own chain.
RULES_ONLY, OWN_CHAIN = "rules", "own"
# The multiples of the file's guarantees whose cost is measured.
GUARANTEE_FACTORS = (0.5, 1, 1.5, 2)
WITHOUT_GUARANTEES = (
    "These settings, the file's own among them, were measured without its guarantees, whose cost "
    "is shown apart."
)
NOTHING_HELD_OUT = (
    "The split leaves no user with a new item to find in the test or the validation events, so "
    "there is nothing to compare; check `split`."
)


def for_comparison(pipeline: Pipeline) -> Pipeline:
    """Returns the pipeline with a `compare` section. If it had none, every method is tried."""
    if pipeline.split.method == "none":
        raise InputError("A comparison needs held-out events, but split.method is none.")
    return pipeline.model_copy(update={"compare": pipeline.compare or CompareSettings()})


def compare(
    spark: SparkSession, run: Run, on_start: Callable[[str], None] = lambda step: None
) -> "Comparison":
    """Runs a comparison from ingest to its report.

    Args:
        spark: The session, as `session.start_spark_for` starts it.
        run: A run whose pipeline comes from `for_comparison`.
        on_start: Called with each of `stage_names.COMPARISON_STEPS` as it starts.
    """
    pipeline = run.pipeline
    # Only the main list is compared, so no stage should prepare for the other shelves.
    run = replace(run, pipeline=pipeline.model_copy(update={"shelves": {}}))
    for stage in (ingest, validate, prepare, popularity):
        on_start(stage.__name__)
        run_stage(spark, run, stage)
        if stage is prepare:
            # Nothing is published, so the final fold goes before `popularity` works on it.
            run.final_fold.folder.delete()
    if not (run.validation_fold.exists() and run.test_fold.exists()):
        raise InputError(NOTHING_HELD_OUT)

    with guard_against_erasure(run):
        comparison = retry_on_lost_executor(partial(_measure_grid, spark, run, pipeline, on_start))
        on_start("record")
        refuse_if_stale_after_erasure(run)
        comparison = _record(run, comparison)
    run.work.delete()
    return comparison


def _measure_grid(
    spark: SparkSession, run: Run, pipeline: Pipeline, on_start: Callable[[str], None]
) -> "Comparison":
    grid, file_recipe = pipeline.compare, run.recipe.without_guarantees()
    assert grid is not None
    points_by_model = [
        points_of(number, model, grid.methods(), file_recipe.rules.has_merchandising)
        for number, model in enumerate(grid.models_with(file_recipe.model))
    ]

    def recipes(points: Iterable[Point]) -> dict[str, Recipe]:
        return {point.label: point.recipe(file_recipe) for point in points}

    def baselines(points: Iterable[Point]) -> dict[str, str]:
        return {point.label: point.base for point in points}

    on_start("choose")
    validation_fold, test_fold = open_folds(spark, run, [run.validation_fold, run.test_fold])
    every_recipe = [*recipes(p for points in points_by_model for p in points).values(), file_recipe]
    # The test fold comes first: `auto` fits its candidate models on the validation fold too.
    guaranteed = _with_scaled_guarantees(run.recipe)
    warnings = generate_candidates([*every_recipe, *guaranteed.values()], test_fold)
    generate_candidates(every_recipe, validation_fold)

    # The file's own recipe is always among the points, with the strength that its budget buys.
    resolved = resolve(file_recipe, validation_fold)
    file_points = next(
        points for points in points_by_model if points[0].model.key == file_recipe.model.key
    )
    if (current := point_for(resolved.recipe.rerank, file_points)) not in file_points:
        file_points.append(current)

    bases = [points[0] for points in points_by_model]
    of_bases = measure(recipes(bases), validation_fold, {}).evaluation
    if not of_bases.users:
        raise InputError(NOTHING_HELD_OUT)
    model_ndcg = {base.label: of_bases.metrics[base.label]["ndcg"] for base in bases}
    best_points = max(points_by_model, key=lambda points: model_ndcg[points[0].label])
    validation = measure_reranking(recipes(best_points), validation_fold, baselines(best_points))
    picks = pick_strengths(best_points, validation, grid.max_ndcg_loss)

    on_start("test")
    all_points = [point for points in points_by_model for point in points]
    test = measure(recipes(all_points), test_fold, baselines(all_points), keep_lists=True)
    if not test.evaluation.users:
        raise InputError(NOTHING_HELD_OUT)
    reranking = test.evaluation
    if file_recipe.rules.has_merchandising:
        shown = [best_points[0], *(pick.point for pick in picks)]
        shown += [current] if current in best_points else []
        reranking = measure_reranking(recipes(shown), test_fold, baselines(shown))

    for point in best_points:
        warnings += chain_warnings(point.steps, test_fold.catalogue, pipeline.k)
    return Comparison(
        pipeline=pipeline,
        points=all_points,
        best=best_points[0],
        current=current,
        picks=picks,
        max_ndcg_loss=grid.max_ndcg_loss,
        validation_ndcg=model_ndcg,
        validation=validation,
        test=test.evaluation,
        reranking_on_test=reranking.reranked_changes,
        lists_below_guarantee=test.missed,
        columns=test.columns,
        warnings=list(dict.fromkeys(run.summary().warnings + resolved.warnings + warnings)),
        guarantee_costs=_guarantee_costs(run.recipe.but(rerank=resolved.recipe.rerank), test_fold),
    )


def _with_scaled_guarantees(recipe: Recipe) -> dict[float, Recipe]:
    """Returns the recipe by each multiple of its guarantees that asks more than the one before."""
    recipes: dict[float, Recipe] = {}
    for factor in GUARANTEE_FACTORS if recipe.guarantees else ():
        guarantees = recipe.guarantees if factor == 1 else recipe.guarantees.scaled(factor)
        is_new = all(guarantees != each.guarantees for each in recipes.values())
        if is_new and not guarantees.has_floor_above_ceiling:
            recipes[factor] = recipe.but(guarantees=guarantees)
    return recipes


def _guarantee_costs(recipe: Recipe, test_fold: Fold) -> list[GuaranteeCost]:
    """Measures each multiple of a resolved recipe's guarantees against the recipe with none."""
    if not (by_factor := _with_scaled_guarantees(recipe)):
        return []
    labelled = {str(factor): scaled for factor, scaled in by_factor.items()}
    measured = measure({BASE: recipe.without_guarantees(), **labelled}, test_fold)
    return [
        GuaranteeCost(
            factor,
            scaled.guarantees,
            *measured.guarantees[str(factor)],
            measured.evaluation.relative_change(str(factor)),
            measured.evaluation.flat_metrics(str(factor)),
        )
        for factor, scaled in by_factor.items()
    ]


@dataclass(frozen=True)
class Point:
    """One model's lists after one chain and the rules. Its base lists have neither, as in a run."""

    label: str
    # The label of the same model's base lists.
    base: str
    model: Model
    method: str = "base"
    steps: Chain = ()
    # The step whose strength varies along the method's ladder.
    swept: Reranker | None = None

    @property
    def is_base(self) -> bool:
        return self.label == self.base

    def recipe(self, file_recipe: Recipe) -> Recipe:
        """Returns the recipe of its lists, with the other settings from the pipeline file."""
        recipe = file_recipe.but(model=self.model, rerank=self.steps).without_guarantees()
        return recipe.without_merchandising() if self.is_base else recipe

    @property
    def chain(self) -> str:
        return " + ".join(map(describe, self.steps)) or self.method

    @property
    def strength(self) -> float | None:
        return _numeric_strength(self.swept) if self.swept else None


@dataclass(frozen=True)
class Pick:
    """The point that a comparison picks for one method."""

    point: Point
    # If not, even the method's weakest setting loses too much, and `point` is that one.
    within_budget: bool


def points_of(
    number: int, model: Model, methods: Sequence[Method], has_rules: bool = False
) -> list[Point]:
    """Returns the points of the grid's model of that number: its base lists, then each ladder.

    If rules arrange the lists, a point with only those rules follows the base lists.
    """
    base = f"model_{number}"
    rules_only = [Point(f"{base}_{RULES_ONLY}", base, model, RULES_ONLY)] if has_rules else []
    return [Point(base, base, model), *rules_only] + [
        Point(f"{base}_{row}_{rung}", base, model, method.name, steps, steps[method.swept])
        for row, method in enumerate(methods)
        for rung, steps in enumerate(method.chains)
    ]


def point_for(chain: Chain, points: Sequence[Point]) -> Point:
    """Returns the one of a model's points that has this chain and the rules, or else a new one."""
    base = points[0]
    new = Point(f"{base.label}_{OWN_CHAIN}", base.label, base.model, OWN_CHAIN, chain)
    return next((point for point in reversed(points) if point.steps == chain), new)


def ladders(points: Iterable[Point]) -> dict[str, list[Point]]:
    """Groups one model's re-ranked points by their method."""
    by_method: dict[str, list[Point]] = {}
    for point in points:
        if point.steps:
            by_method.setdefault(point.method, []).append(point)
    return by_method


def pick_strengths(
    points: Sequence[Point], validation: Evaluation, max_ndcg_loss: float
) -> list[Pick]:
    """Picks each method's strongest point whose loss, plus one standard error, is within budget."""

    def pick(ladder: list[Point]) -> Pick:
        # If the base scores zero there are no changes, and nothing shows that a strength is safe.
        changes = list(filter(None, (validation.relative_change(point.label) for point in ladder)))
        within = np.count_nonzero(cautious_losses(changes) <= max_ndcg_loss) if changes else 0
        return Pick(ladder[max(within - 1, 0)], bool(within))

    return [pick(ladder) for ladder in ladders(points).values()]


def why_picked(
    ladder: Sequence[Point], point: Point, is_within: bool, validation: Evaluation, budget: float
) -> str:
    """Says why `point` is its method's pick, or why the method has none within the budget."""
    allowed = f"{budget * 100:g}% of nDCG on validation data"

    def cost(point: Point) -> str:
        change = validation.relative_change(point.label)
        return f"{format_change(change.estimate)} ± {change.standard_error:.1%}" if change else ""

    if not cost(point):
        return "The model has no hit on validation data, so no setting can be shown to be safe."
    if not is_within:
        return f"Even the weakest setting tried is not safely within {allowed}: {cost(point)}."
    if len(ladder) == 1:
        return f"It is the only setting tried, and stays within {allowed}."
    if point == ladder[-1]:
        return f"It is the strongest of the {len(ladder)} settings tried, and is within {allowed}."
    stronger = ladder[ladder.index(point) + 1]
    return (
        f"Of {len(ladder)} settings, it is the strongest within {allowed}. The next, "
        f"{chain_name(stronger.steps)}, is not safely within that: {cost(stronger)}."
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
            strength = _numeric_strength(step)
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


def _numeric_strength(step: Reranker) -> float | None:
    """Returns the step's strength, unless that is no single number, as FA*IR's shares by group."""
    return step.strength if isinstance(step.strength, int | float) else None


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


def _record(run: Run, comparison: Comparison) -> Comparison:
    """Stores the report and then logs to MLflow, so that a fault in MLflow leaves the report."""
    content = _report(run, comparison)
    report = write_report(run, content)
    folder = run.root / "comparisons" / run.id
    run.artifacts.copy_to(folder)

    picked = comparison.picked
    children = [
        ChildRun(
            name, comparison.test.flat_metrics(label), {"model": {"type": label}, "method": label}
        )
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
    children += [
        ChildRun(
            cost.name,
            cost.metrics
            | {"guarantees/score_loss": cost.score_loss, "guarantees/unmet": len(cost.broken)},
            comparison.settings(comparison.current)
            | {"method": "guarantees", "strength": cost.factor}
            | {"guarantees": cost.guarantees.model_dump(mode="json")},
        )
        for cost in comparison.guarantee_costs
    ]
    # Each child has its own settings, and the whole grid would be too long for a parameter.
    config = redacted_config(run.pipeline) | {"best_model": describe(comparison.best.model)}
    config.pop("compare", None)
    with open_tracker(run.pipeline) as tracker:
        run_id = log_comparison(tracker, f"compare {run.date}", config, children, run.artifacts)
        url = mlflow_url(tracker.experiment, run_id)
    return replace(
        comparison,
        opening=opening_sentences(content),
        report=folder / report.name,
        mlflow_run=run_id,
        mlflow_url=url,
    )


def _report(run: Run, comparison: Comparison) -> Report:
    best, recommended = comparison.best, comparison.recommended

    def title(point: Point) -> str:
        model = describe(point.model) if len(comparison.bases) > 1 else ""
        steps = RULES_TITLE if point.method == RULES_ONLY else chain_name(point.steps)
        return " + ".join(filter(None, [model, steps])) or MODEL_ALONE

    def method_pick(point: Point) -> MethodPick:
        model = describe(point.model)
        name = chain_name(point.steps) or f"{model}, not re-ranked"
        return MethodPick(
            point.label,
            name if point.base == best.label or not point.steps else f"{model} + {name}",
            point in comparison.picked,
            comparison.why(point),
            comparison.lines(point),
            is_from_file=point == comparison.current,
            reranking_on_test=comparison.reranking_on_test.get(point.label),
        )

    over_budget = [pick.point for pick in comparison.picks if not pick.within_budget]
    in_order = (recommended, comparison.current, *comparison.picked, *over_budget)
    shown = {point.label: point for point in in_order}.values()
    methods = {
        chain_name(ladder[0].steps, ladder[0].swept): [point.label for point in (best, *ladder)]
        for ladder in ladders(comparison.best_points).values()
    }
    columns = comparison.columns[best.label], comparison.columns[recommended.label]
    shared = common_report_content(run, comparison.test, after=recommended.label)
    facts = {"Model": describe(best.model), "Settings tried": str(len(comparison.points))}
    return replace(
        shared,
        before=best.label,
        cause=what_changed_the_lists(recommended.recipe(run.recipe), with_steps=True),
        facts=shared.facts | facts,
        explanations=explanations(point.recipe(run.recipe) for point in shown),
        remarks=comparison.summary,
        warnings=redact_document(comparison.warnings),
        status=RunStatus("comparison", run.date),
        picks=list(map(method_pick, shown)),
        validation=comparison.validation,
        ndcg_by_model=comparison.validation_ndcg,
        guarantee_costs=comparison.guarantee_costs,
        names={point.label: title(point) for point in comparison.points},
        methods=methods,
        samples=sample_users(run.test_fold, run.test_fold.read_catalogue(), *columns),
    )
