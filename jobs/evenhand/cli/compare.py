"""`evenhand compare`: a grid of models and re-ranking chains on one split."""

import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Column, Table

from evenhand.cli.common import (
    ConfigArgument,
    DateOption,
    SetOption,
    check_writable,
    output,
    parse_date,
    print_notes,
    stage_progress,
)
from evenhand.config.load import load_pipeline
from evenhand.report.wording import METRIC_TERMS
from evenhand.settings import describe

if TYPE_CHECKING:
    from evenhand.pipeline.comparison import Comparison

PRINTED = ("arp", "aplt", "aclt", "coverage", "ndcg")


def compare(
    config: ConfigArgument,
    date: DateOption = None,
    overrides: SetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every point as JSON.")] = False,
) -> None:
    """Try a grid of models and re-rankers on one split. Nothing is published."""
    pipeline, day = load_pipeline(config, overrides or []), parse_date(date)
    from evenhand.pipeline import compare as stage
    from evenhand.pipeline.attempts import discard_work
    from evenhand.pipeline.run import Run, new_run_id
    from evenhand.pipeline.session import spark_log, start_spark_for

    grid = stage.for_comparison(pipeline)
    run = Run(grid, new_run_id(), day, publish=False, overrides=tuple(overrides or ()))
    check_writable(spark_log(run).parent)
    with redirect_stdout(sys.stderr), stage_progress(["start Spark", *stage.PHASES]) as advance:
        advance("start Spark")
        try:
            found = stage.compare(start_spark_for(run), run, advance)
        finally:
            discard_work(run)
    if as_json:
        print(json.dumps(_as_json(found), indent=2))
    else:
        print_comparison(found)


def print_comparison(found: "Comparison") -> None:
    output.print(" ".join(found.opening), end="\n\n")
    output.print(_models_table(found))
    if found.picks:
        output.print(_methods_table(found))
    for sentence in found.summary:
        output.print(sentence, style="bold")
    if found.fairest != found.own:
        output.print("To use it, put these lines in the pipeline file, in place of its own:")
        output.print(found.lines(found.fairest))
    print_notes(found.warnings)
    output.print(f"Report: {found.report}\nMLflow run: {found.mlflow_url or found.mlflow_run}")


def _table(title: str, first: str, *others: str) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in others)
    names = Column(first, overflow="fold")
    return Table(names, *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=0)


def _models_table(found: "Comparison") -> Table:
    title = f"Each model alone: the top {found.test.k} of {found.test.users:,} test users"
    table = _table(title, "Model", *(METRIC_TERMS[name].name for name in PRINTED), "Validation")
    for base in sorted(found.bases, key=lambda base: -found.validation_ndcg[base.label]):
        figures = (
            METRIC_TERMS[name].show(found.test.metrics[base.label].get(name)) for name in PRINTED
        )
        on_validation = METRIC_TERMS["ndcg"].show(found.validation_ndcg[base.label])
        table.add_row(describe(base.model), *figures, on_validation)
    return table


def _methods_table(found: "Comparison") -> Table:
    title = (
        f"Change for the test users, in % of the model alone, at each method's strongest setting "
        f"within {found.max_ndcg_loss * 100:g}% of nDCG on validation data"
    )
    table = _table(title, "Chain", *(METRIC_TERMS[name].name for name in PRINTED), "95% interval")
    before = found.test.metrics[found.best.label]
    for pick in found.picks:
        after = found.test.metrics[pick.point.label]
        changes = [
            f"{100 * (after[name] / before[name] - 1):+,.1f}" if before.get(name) else "n/a"
            for name in PRINTED
        ]
        ndcg = found.test.relative_change(pick.point.label)
        interval = f"{100 * ndcg.low:+.1f} to {100 * ndcg.high:+.1f}" if ndcg else ""
        table.add_row(pick.point.chain + ("" if pick.within_budget else " *"), *changes, interval)
    if not all(pick.within_budget for pick in found.picks):
        table.caption = "* Over the budget even at this, its weakest setting."
    return table


def _as_json(found: "Comparison") -> dict[str, object]:
    picked = {pick.point.label for pick in found.picks if pick.within_budget}
    chosen = [*found.picked, found.own]
    return {
        "best_model": found.best.model.model_dump(mode="json"),
        "points": [
            found.settings(point)
            | {"picked": point.label in picked, "own": point == found.own}
            | {"metrics": found.metrics(point)}
            | ({"why": found.why(point), "lines": found.lines(point)} if point in chosen else {})
            for point in found.points
        ],
        "warnings": found.warnings,
        "report": str(found.report),
        "mlflow_run": found.mlflow_run,
    }
