"""What a comparison found, and its record: a report, and an MLflow run for each point."""

from dataclasses import dataclass, replace
from typing import Any

from evenhand.config.recipe import Recipe
from evenhand.config.wording import describe
from evenhand.metrics.evaluation import POPULAR, Evaluation
from evenhand.publishing.record import mlflow_url, tracker_for
from evenhand.recipes.budget import MIN_USERS_WITH_HITS, users_with_hits
from evenhand.recipes.study import Pick, Point, by_method
from evenhand.report.content import Choice, Report
from evenhand.report.names import chain_name
from evenhand.report.picks import why_picked
from evenhand.report.status import Status
from evenhand.runs.run import Run
from evenhand.stages.report import live_day, run_report, samples, this_day, write_report
from evenhand.storage import Location
from evenhand.store.secrets import public_config, redacted


@dataclass(frozen=True)
class Comparison:
    """The points that were tried, each a model with a chain, and how they did.

    `best` is the best model without re-ranking. `picks` and `validation` are about that model.
    """

    points: list[Point]
    best: Point
    picks: list[Pick]
    max_ndcg_loss: float
    # By label, the nDCG of each model without re-ranking.
    validation_ndcg: dict[str, float]
    # By label, how many lists of a chain with FA*IR miss its table.
    missed: dict[str, int]
    # By label, the column of the test fold's lists.
    columns: dict[str, str]
    validation: Evaluation
    test: Evaluation
    warnings: list[str]
    report: Location | None = None
    mlflow_run: str | None = None
    mlflow_url: str | None = None

    @property
    def bases(self) -> list[Point]:
        return [point for point in self.points if not point.steps]

    @property
    def fairest(self) -> Point:
        """The pick within the budget that covers most of the catalogue on validation data."""
        within = [self.best, *(pick.point for pick in self.picks if pick.within_budget)]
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
            sentences.append(f"No chain widens coverage within {budget} on validation data.")
        if (hits := users_with_hits(self.validation, self.best.label)) < MIN_USERS_WITH_HITS:
            sentences.append(
                f"Only {hits} re-ranked validation users have a hit, so chance has a large say."
            )
        return sentences

    @property
    def picked(self) -> list[Point]:
        """Each method's setting within the budget, and the best model alone. `fairest` leads."""
        within = [pick.point for pick in self.picks if pick.within_budget]
        return sorted([*within, self.best], key=lambda point: point != self.fairest)

    def why(self, point: Point) -> str:
        """Why a point was picked, or why a method's weakest setting was not."""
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
            why += f" Of all picks, it covers most of the catalogue there: {coverage:.1%}."
        return why

    def lines(self, point: Point) -> str:
        return str(Recipe(model=point.model, rerank=point.steps))

    def name(self, point: Point) -> str:
        if len(self.bases) == 1:
            return point.chain
        return describe(point.model) + (f" + {point.chain}" if point.steps else "")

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


def keep(run: Run, comparison: Comparison) -> Comparison:
    """Stores the report and then logs to MLflow, so that a fault there leaves the report."""
    from evenhand.tracking.runs import Child, log_study

    report = write_report(run, _report(run, comparison))
    kept = run.root / "comparisons" / run.id
    run.artifacts.copy_to(kept)
    picked = comparison.picked
    popular = {"model": {"type": POPULAR}, "method": POPULAR}
    children = [Child("most popular items", comparison.test.logged(POPULAR), popular)] + [
        Child(
            comparison.name(point),
            comparison.metrics(point),
            comparison.settings(point),
            picked=comparison.why(point) if point in picked else None,
        )
        for point in comparison.points
    ]
    # Each child has its own settings, and the whole grid would be too long for a parameter.
    config = {key: value for key, value in public_config(run.pipeline).items() if key != "compare"}
    config["best_model"] = describe(comparison.best.model)
    with tracker_for(run.pipeline) as tracker:
        run_id = log_study(tracker, f"compare {run.date}", config, children, run.artifacts)
        link = mlflow_url(tracker.experiment, run_id)
    return replace(comparison, report=kept / report.name, mlflow_run=run_id, mlflow_url=link)


def _report(run: Run, comparison: Comparison) -> Report:
    best, fairest = comparison.best, comparison.fairest
    own = by_method(point for point in comparison.points if point.base == best.label)
    shared = run_report(run, comparison.test, after=fairest.label)
    methods = {
        chain_name(ladder[0].steps, ladder[0].swept): [best.label, *(x.label for x in ladder)]
        for ladder in own.values()
    }

    def name(point: Point) -> str:
        model = [describe(point.model)] if len(comparison.bases) > 1 else []
        return " + ".join(filter(None, [*model, chain_name(point.steps)])) or "Base"

    def choice(point: Point) -> Choice:
        called = chain_name(point.steps) or f"{describe(point.model)}, not re-ranked"
        why, lines = comparison.why(point), comparison.lines(point)
        return Choice(point.label, called, point in comparison.picked, why, lines)

    over_budget = [pick.point for pick in comparison.picks if not pick.within_budget]
    columns = comparison.columns[best.label], comparison.columns[fairest.label]
    return replace(
        shared,
        before=best.label,
        cause=f"Re-ranking with {chain_name(fairest.steps)}",
        facts=shared.facts
        | {"Model": describe(best.model), "Settings tried": str(len(comparison.points))},
        remarks=comparison.summary,
        warnings=redacted(comparison.warnings),
        status=Status("comparison", this_day(run), live_day(run)),
        choices=list(map(choice, [*comparison.picked, *over_budget])),
        validation=comparison.validation,
        models=comparison.validation_ndcg,
        names={point.label: name(point) for point in comparison.points},
        methods=methods,
        samples=samples(run.test, run.test.lists, *columns),
    )
