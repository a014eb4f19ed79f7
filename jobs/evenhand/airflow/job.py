"""Does one Airflow task's share of a planned run, under `spark-submit`.

The submitter sees only an exit status and Spark's noise, so the outcome goes to a file.
"""

import traceback
from pathlib import Path

from evenhand.airflow.guide import in_airflow_terms
from evenhand.airflow.plan import Outcome, Plan, version_made
from evenhand.errors import EvenhandError, GateError, root_cause
from evenhand.metrics.list_stats import exposure_sentence
from evenhand.pipeline.attempts import attempt_file
from evenhand.pipeline.night import run_night
from evenhand.pipeline.printing import counts_line, metrics_line, summary_text
from evenhand.pipeline.results import GateResult, IngestResult, PublishResult, RunSummary
from evenhand.pipeline.run import Run
from evenhand.pipeline.session import start_spark_for
from evenhand.pipeline.tasks import TASKS
from evenhand.publish.gate import stale_feed_reason
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.safe_text import redact
from evenhand.spark.session import warmed_up
from evenhand.storage import Location

PAGES = {"Data quality": "data_quality/index.html", "Report": "report.html"}


def main(plan_address: str, task: str, outcome_file: str) -> int:
    plan = Plan.read(Location.of(plan_address))
    assert plan
    outcome = outcome_of(plan.run, task)
    Path(outcome_file).write_bytes(outcome.model_dump_json().encode())
    return outcome.exit_status


def outcome_of(run: Run, task: str) -> Outcome:
    try:
        return _compare(run) if task == "compare" else _do_share(run, task)
    except EvenhandError as error:
        exit_status, cause = error.exit_status, in_airflow_terms(str(error), run.pipeline.name)
    except Exception as error:
        print(redact(traceback.format_exc()))
        exit_status, cause = EvenhandError.exit_status, root_cause(error)
    outcome = Outcome(
        exit_status=exit_status, error=redact(cause), links=_links(run, run.artifacts)
    )
    if exit_status == GateError.exit_status and task == "publish":
        _explain_refusal(run, outcome)
    return outcome


def _explain_refusal(run: Run, outcome: Outcome) -> None:
    """Adds the run's figures, and points to forcing only where that would publish the lists."""
    summary = run.summary()
    gate = summary.get(GateResult).gate
    outcome.summary = _whole_summary(run, summary)
    reasons = redact(" ".join(gate.reasons)) or outcome.error
    if gate.can_be_forced:
        outcome.headline = f"Refused, unless you trigger .force: {reasons}"
        outcome.error += f" To publish it anyway, trigger evenhand_{run.pipeline.name}.force."
    else:
        outcome.headline = f"Refused: {reasons}"


def _do_share(run: Run, task: str) -> Outcome:
    summary = run_night(
        warmed_up(lambda: start_spark_for(run), TASKS[task]),
        run,
        TASKS[task],
        _say_stage,
        _say_progress,
    )
    if task == "ingest" and run.publish:
        _stop_at_a_dead_feed(run, summary)
    notes = redact("\n".join(f"Note: {warning}" for warning in summary.warnings))
    version = version_made(run.root, run.id)
    return Outcome(
        headline=redact(_headline(run, task, summary)),
        summary=_whole_summary(run, summary) if task == "publish" else notes,
        links=_links(run, version.files.artifacts if version else None),
    )


def _stop_at_a_dead_feed(run: Run, summary: RunSummary) -> None:
    """Raises if the newest event is too old. The gate would too, but only after training."""
    newest = summary.get(IngestResult).newest_event
    if newest and (silence := stale_feed_reason(run.pipeline, run.date, newest, run.force)):
        last_day = newest.astimezone(run.pipeline.zone).date()
        remedy = f"force {last_day}" if run.force else f"trigger the logical date {last_day} 12:00"
        raise GateError(f"No event since {last_day}: mend the feed, or {remedy}. {silence}")


def _headline(run: Run, task: str, summary: RunSummary) -> str:
    match task:
        case "validate":
            return counts_line(summary)
        case "rerank":
            return metrics_line(summary, run.pipeline.k)
        case "publish":
            return f"{_verdict(run, summary)} {exposure_sentence(summary.exposure)}"
    return ""


def _verdict(run: Run, summary: RunSummary) -> str:
    if run.publish:
        published = summary.get(PublishResult)
        return " ".join([published.verdict, *published.warnings])
    if reasons := summary.get(GateResult).gate.reasons:
        return f"The gate would refuse this trial: {' '.join(reasons)}"
    return f"The gate would pass this trial of {run.date}."


def _whole_summary(run: Run, summary: RunSummary) -> str:
    return redact(summary_text(summary, run.pipeline, run.file or Path("CONFIG")))


def _compare(run: Run) -> Outcome:
    from evenhand.pipeline.compare import compare

    found = compare(warmed_up(lambda: start_spark_for(run), ()), run, _say_stage)
    url = found.mlflow_url
    pages = {name: f"{url}/artifacts/{page}" for name, page in PAGES.items()}
    return Outcome(
        headline=" ".join(found.summary),
        summary="\n".join([*found.summary, f"Report: {found.report}"]),
        links={"MLflow run": url, **pages} if url else {},
    )


def _links(run: Run, attached: Location | None) -> dict[str, str]:
    """The run's pages in MLflow, by name. `attached` is the folder that MLflow has a copy of."""
    attempt = Attempt.read(attempt_file(run.root, run.id))
    if attempt is None:
        return {}
    pages = {name: page for name, page in PAGES.items() if attached and (attached / page).exists()}
    return {
        name: url
        for name, page in {"MLflow run": None, **pages}.items()
        if (url := mlflow_url(attempt.mlflow_experiment, attempt.mlflow_run, page))
    }


def _say_progress(text: str) -> None:
    print(f"  {text}", flush=True)


def _say_stage(name: str) -> None:
    print(f"Stage: {name}", flush=True)
