"""One task's Spark job: the plan that it is given, its share of the night, and its result.

The task sees only an exit status and Spark's output, so the job writes its result to a file.
"""

import datetime as dt
import traceback
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ModelWrapValidatorHandler, model_validator

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, GateError, root_cause
from evenhand.metrics.list_stats import exposure_sentence
from evenhand.own_code import searching_folder
from evenhand.pipeline.attempts import attempt_file
from evenhand.pipeline.results import GateResult, IngestResult, PublishResult, RunSummary
from evenhand.pipeline.run import Run
from evenhand.pipeline.stage_names import TASKS
from evenhand.publish.files import REPORT_FILE
from evenhand.publish.gate import silence_reason
from evenhand.publish.manifest import Attempt, StoredDocument
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.safe_text import redact
from evenhand.publish.versions import Version, VersionStore
from evenhand.storage import Location

# The artifacts of a run that each task links to, by the link's name.
LINKED_PAGES = {"Data quality": "data_quality/index.html", "Report": REPORT_FILE}


class Plan(StoredDocument):
    """What a DAG run is to do. It is written once, so retries and edits cannot change a run.

    `run` shows what each field becomes. A `date` of None stands for the log's last whole day.
    """

    pipeline: Pipeline
    id: str
    date: dt.date | None
    publish: bool
    force: bool
    overrides: tuple[str, ...] = ()
    file: Path | None = None
    by: str | None = None
    reason: str | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _load_custom_classes(cls, stored: Any, parse: ModelWrapValidatorHandler[Self]) -> Self:
        """Looks for users' classes beside the pipeline file, as loading that file does."""
        if not (isinstance(stored, dict) and stored.get("file")):
            return parse(stored)
        with searching_folder(Path(stored["file"]).parent):
            return parse(stored)

    @property
    def run(self) -> Run:
        return Run(
            self.pipeline,
            self.id,
            requested_date=self.date,
            publish=self.publish,
            force=self.force,
            overrides=self.overrides,
            file=self.file,
            by=self.by,
            reason=self.reason,
        )


class JobResult(BaseModel):
    """How a task's job ended.

    Attributes:
        exit_status: That of the error, or 0.
        error: The error's message.
        headline: The task's line on the run's page. Airflow shows about 100 characters of it in
            the run's note, so it starts with what matters.
        summary: The text with which the task's log ends.
        links: The run's pages in MLflow, by name.
    """

    exit_status: int = 0
    error: str = ""
    headline: str = ""
    summary: str = ""
    links: dict[str, str] = {}


def main(plan_address: str, task: str, result_file: str) -> int:
    """Runs a task's job, writes its result, and returns its exit status."""
    plan = Plan.read(Location.of(plan_address))
    assert plan
    run = plan.run
    try:
        result = _compare(run) if task == "compare" else _run_stages(run, task)
    except EvenhandError as error:
        cause = in_airflow_terms(str(error), run.pipeline.name)
        result = _failure(run, error.exit_status, cause)
        if isinstance(error, GateError) and task == "publish":
            _explain_refusal(run, result)
    except Exception as error:
        print(redact(traceback.format_exc()))
        result = _failure(run, EvenhandError.exit_status, root_cause(error))
    Path(result_file).write_bytes(result.model_dump_json().encode())
    return result.exit_status


def plan_file(root: Location, run_id: str) -> Location:
    """Returns where a run's plan is. That is its work folder, which goes when the run is over."""
    return root / "work" / run_id / "plan.json"


def version_of_run(root: Location, run_id: str) -> Version | None:
    """Returns the version that a run made, if it has made one."""
    attempt = Attempt.read(attempt_file(root, run_id))
    versions = VersionStore(root).versions(attempt.date) if attempt else []
    return next((version for version in versions if version.manifest.run_id == run_id), None)


def in_airflow_terms(message: str, name: str) -> str:
    """Names the pipeline's DAG where a message for the shell names the command."""
    dag = f"the DAG evenhand_{name}"
    message = message.replace("`evenhand deliver`", f"{dag}.deliver")
    return message.replace("only --force revives", f"only {dag}.force revives")


def _run_stages(run: Run, task: str) -> JobResult:
    from evenhand.pipeline.session import start_spark_for

    spark = start_spark_for(run, TASKS[task])
    # These are imported only now, because `start_spark_for` imports them while Spark starts.
    from evenhand.pipeline.night import run_night
    from evenhand.pipeline.printing import counts_line, metrics_line

    summary = run_night(spark, run, TASKS[task], _print_stage, _print_progress)
    headline, text = "", "\n".join(f"Note: {warning}" for warning in summary.warnings)
    match task:
        case "ingest" if run.publish:
            _refuse_stale_feed(run, summary)
        case "validate":
            headline = counts_line(summary)
        case "rerank":
            headline = metrics_line(summary, run.pipeline.k)
        case "publish":
            headline = f"{_verdict(run, summary)} {exposure_sentence(summary.exposure)}"
            text = _summary_text(run, summary)
    version = version_of_run(run.root, run.id)
    links = _links(run, version.files.artifacts if version else None)
    return JobResult(headline=redact(headline), summary=redact(text), links=links)


def _compare(run: Run) -> JobResult:
    from evenhand.pipeline.session import start_spark_for

    spark = start_spark_for(run)
    from evenhand.pipeline.comparison.running import compare

    comparison = compare(spark, run, _print_stage)
    url = comparison.mlflow_url
    pages = {name: f"{url}/artifacts/{page}" for name, page in LINKED_PAGES.items()}
    return JobResult(
        headline=" ".join(comparison.summary),
        summary="\n".join([*comparison.summary, f"Report: {comparison.report}"]),
        links={"MLflow run": url, **pages} if url else {},
    )


def _refuse_stale_feed(run: Run, summary: RunSummary) -> None:
    """Stops at `ingest` if the newest event is too old, with a remedy that needs no shell."""
    newest = summary.get(IngestResult).newest_event
    if newest and (reason := silence_reason(run.pipeline, run.date, newest, run.force)):
        last_day = newest.astimezone(run.pipeline.zone).date()
        remedy = f"force {last_day}" if run.force else f"trigger the logical date {last_day} 12:00"
        raise GateError(f"No event since {last_day}: mend the feed, or {remedy}. {reason}")


def _verdict(run: Run, summary: RunSummary) -> str:
    if run.publish:
        published = summary.get(PublishResult)
        return " ".join([published.verdict, *published.warnings])
    if reasons := summary.get(GateResult).gate.reasons:
        return f"The gate would refuse this trial: {' '.join(reasons)}"
    return f"The gate would pass this trial of {run.date}."


def _failure(run: Run, exit_status: int, cause: str) -> JobResult:
    return JobResult(exit_status=exit_status, error=redact(cause), links=_links(run, run.artifacts))


def _explain_refusal(run: Run, result: JobResult) -> None:
    """Adds the run's figures, and points to forcing only where that would publish the lists."""
    summary = run.summary()
    gate = summary.get(GateResult).gate
    result.summary = redact(_summary_text(run, summary))
    reasons = redact(" ".join(gate.reasons)) or result.error
    if gate.can_be_forced:
        result.headline = f"Refused, unless you trigger .force: {reasons}"
        result.error += f" To publish it anyway, trigger evenhand_{run.pipeline.name}.force."
    else:
        result.headline = f"Refused: {reasons}"


def _summary_text(run: Run, summary: RunSummary) -> str:
    from evenhand.pipeline.printing import summary_text

    return summary_text(summary, run.pipeline, run.file or Path("CONFIG"))


def _links(run: Run, artifacts: Location | None) -> dict[str, str]:
    """Returns the run's pages in MLflow, by name. MLflow has a copy of the folder `artifacts`."""
    attempt = Attempt.read(attempt_file(run.root, run.id))
    if attempt is None:
        return {}
    pages = {
        name: page
        for name, page in LINKED_PAGES.items()
        if artifacts and (artifacts / page).exists()
    }
    return {
        name: url
        for name, page in {"MLflow run": None, **pages}.items()
        if (url := mlflow_url(attempt.mlflow_experiment, attempt.mlflow_run, page))
    }


def _print_stage(name: str) -> None:
    print(f"Stage: {name}", flush=True)


def _print_progress(text: str) -> None:
    print(f"  {text}", flush=True)
