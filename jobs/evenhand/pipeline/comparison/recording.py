"""Writes a comparison's report, and logs its points to MLflow."""

from dataclasses import replace

from evenhand.metrics.list_stats import POPULAR, TRENDING
from evenhand.pipeline.comparison.findings import Comparison
from evenhand.pipeline.comparison.points import (
    RULES_ONLY,
    Point,
    ladders,
)
from evenhand.pipeline.run import Run
from evenhand.pipeline.stages.report import common_report_content, sample_users, write_report
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.runs import ChildRun, log_comparison
from evenhand.publish.safe_text import redact_document
from evenhand.publish.stored_config import redacted_config
from evenhand.report.content import MethodPick, Report, RunStatus
from evenhand.report.page import opening_sentences
from evenhand.report.wording import (
    MODEL_ALONE,
    RULES_TITLE,
    chain_name,
    explanations,
    what_changed_the_lists,
)
from evenhand.settings import describe


def record(run: Run, comparison: Comparison) -> Comparison:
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
    children += [
        ChildRun(
            f"money {point.money:g}",
            point.metrics,
            {
                "model": {"type": "auto", "money": point.money},
                "method": "money",
                "strength": point.money,
            },
        )
        for point in comparison.money_curve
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
        money_curve=comparison.money_curve,
        backtest=comparison.backtest,
        names={point.label: title(point) for point in comparison.points},
        methods=methods,
        samples=sample_users(run.test_fold, run.test_fold.read_catalogue(), *columns),
    )
