"""The DAGs' tasks, and how they report to the run's page and to notifiers.

A run is planned, submitted to Spark task by task, and announced. A rollback and a repeated delivery
need no Spark, and are one task each. DAG files import this module, so whatever reads or writes
versions is imported only when a task runs.
"""

from __future__ import annotations

import datetime as dt
import logging
import os
import pkgutil
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseNotifier, BaseOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException

from evenhand.airflow import forms
from evenhand.airflow.pipeline_files import remember_identity, without_folder
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.config.schedule import Notifier, ScheduleSettings
from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.home import create_home, pipeline_folder
from evenhand.publish.mlflow.backend import check_mlflow_server
from evenhand.publish.safe_text import redact
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.airflow.job import JobResult, Plan
    from evenhand.airflow.submit import Submission
    from evenhand.publish.versions import Action, Version

# The keys of the XComs in which tasks leave the run's links and its summary.
LINKS_XCOM, SUMMARY_XCOM = "evenhand_links", "summary"
JOB_SCRIPT = Path(__file__).with_name("job_script.py")
START_AFRESH = "To start afresh with the current settings and log, clear the whole DAG run."
# A run's page lists its tasks, and their `map_index_template` is the one cell that they can fill.
# Airflow heads that column "Map Index".
HEADLINE_TEMPLATE = "{{ headline | default('') }}"
MAX_HEADLINE_LENGTH = 250

log = logging.getLogger("airflow.task")


class PipelineFileOperator(BaseOperator):
    """A DAG's first task, which reads the pipeline file as it is when the task runs.

    Args:
        kind: Which of the pipeline's DAGs this is.
        path: The pipeline file.
        home: The home, as an absolute path or a URI.
        problem: What was wrong with the file when the DAG was parsed, if anything was.
    """

    def __init__(
        self, *, kind: forms.DagKind, path: str, home: str, problem: str | None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.kind, self.path, self.home, self.problem = kind, path, home, problem

    def read_pipeline(self, context: Context) -> Pipeline:
        # The task has a process of its own, whose working directory may be anywhere.
        os.environ["EVENHAND_HOME"] = self.home
        try:
            if self.problem:
                raise InputError(self.problem)
            return load_pipeline(Path(self.path))
        except InputError as error:
            show_headline(context, f"Mend {without_folder(str(error), Path(self.path))}")
            raise


class PlanOperator(PipelineFileOperator):
    """Fixes the run's date and settings. Each time that it runs, a new attempt begins."""

    def execute(self, context: Context) -> dict[str, str]:
        from evenhand.airflow.job import plan_file

        context["ti"].xcom_push(LINKS_XCOM, {})
        with reporting_failures(context):
            plan = self._plan(self.read_pipeline(context), context["dag_run"])
        pipeline = plan.pipeline
        root = pipeline_folder(pipeline.name)
        if root.is_local:
            create_home()
            remember_identity(Path(self.path), pipeline, self.home)
        plan.write(plan_file(root, plan.id))
        day = str(plan.date or "The log's last whole day")
        settings = ", ".join(plan.overrides) or "the file's settings"
        headline = f"{day}, {'forced, ' if plan.force else ''}with {settings}"
        show_headline(context, headline)
        self.log.info("Run %s, in the time zone %s: %s.", plan.id, pipeline.timezone, headline)
        location = {"home": self.home, "name": pipeline.name, "run": plan.id}
        return location | ({"date": day} if plan.date else {})

    def _plan(self, pipeline: Pipeline, dag_run: Any) -> Plan:
        from evenhand.airflow.job import Plan
        from evenhand.pipeline.run import new_run_id

        check_notifiers(pipeline)
        check_mlflow_server()
        # Read from the run itself, since a site can turn off the merging of conf into params.
        answers = forms.filled_in_parameters(self.kind, pipeline, dag_run.conf)
        pipeline, overrides = forms.apply_parameters(pipeline, answers)
        times, reason = (dag_run.logical_date, dag_run.run_after, pipeline.zone), None
        date: dt.date | None
        if self.kind == "force":
            reason = forms.require_reason(self.kind, answers, dag_run.clear_number)
            date = forms.day_to_force(answers)
        else:
            date = forms.day_of(*times) if self.kind == "nightly" else forms.day_to_try(*times)
        if self.kind == "compare":
            from evenhand.pipeline.comparison.running import for_comparison

            pipeline = for_comparison(pipeline)
        else:
            pipeline = pipeline.model_copy(update={"compare": None})
        return Plan(
            pipeline=pipeline,
            id=new_run_id(),
            date=date,
            overrides=overrides,
            file=Path(self.path),
            by=dag_run.triggering_user_name,
            reason=reason,
            **forms.RUN_OPTIONS[self.kind],
        )


class StagesOperator(BaseOperator):
    """Submits the stages that its task id stands for to Spark, and reports their result."""

    ui_color = "#ff9933"
    _submission: Submission | None = None

    def execute(self, context: Context) -> None:
        from evenhand.airflow.job import Plan, plan_file, version_of_run

        with reporting_failures(context):
            home, root, run_id = _planned_run(context)
            plan = Plan.read(plan_file(root, run_id))
            if plan is None:
                if self.task_id == "publish" and (version := version_of_run(root, run_id)):
                    self.log.info("This run already made %s. %s", version.name, START_AFRESH)
                    return
                raise InputError(f"This run is over and its work is gone. {START_AFRESH}")
            result = self._submit(plan, plan_file(root, run_id), home)
            if result.links:
                context["ti"].xcom_push(LINKS_XCOM, result.links)
            if result.summary:
                context["ti"].xcom_push(SUMMARY_XCOM, result.summary)
                self.log.info("%s", result.summary)
            # A run that ends without delivering still says if the target has lost its lists.
            is_last = self.task_id == "publish" or result.exit_status
            has_delivered = plan.publish and not result.exit_status
            if is_last and not has_delivered and (warning := _target_warning(plan, home)):
                self.log.warning("%s", warning)
                result.headline = f"{warning} {result.headline or result.error}"
                result.error = f"{warning} {result.error}"
            show_headline(context, result.headline or result.error)
            if result.exit_status:
                raise job_error(result, plan)

    def on_kill(self) -> None:
        if self._submission:
            self._submission.kill()

    def _submit(self, plan: Plan, address: Location, home: str) -> JobResult:
        from evenhand.airflow.job import JobResult
        from evenhand.airflow.submit import Submission

        with tempfile.TemporaryDirectory() as scratch, _folded_log("Spark's output"):
            result = Path(scratch, "result.json")
            self._submission = Submission(plan, self.task_id, home, Path(scratch))
            self._submission.run([str(JOB_SCRIPT), str(address), self.task_id, str(result)])
            if not result.exists():
                raise EvenhandError("Spark ended early; its output is in this log.")
            return JobResult.model_validate_json(result.read_bytes())


class AnnounceOperator(BaseOperator):
    """Updates its asset if the run published, and is skipped if not."""

    def execute(self, context: Context) -> None:
        from evenhand.airflow.job import version_of_run
        from evenhand.publish.versions import VersionStore

        with reporting_failures(context):
            _, root, run_id = _planned_run(context)
        version = version_of_run(root, run_id)
        if version is None or version.state != "published":
            raise AirflowSkipException("This run published nothing.")
        # The last task's log is the one that people open first.
        self.log.info("%s", context["ti"].xcom_pull(task_ids="publish", key=SUMMARY_XCOM) or "")
        is_live = VersionStore(root).require_published().name == version.name
        forcing = version.actions()[0] if version.manifest.force else None
        context["outlet_events"][self.outlets[0]].extra = _asset_event(version, is_live, forcing)


class LiveListsOperator(PipelineFileOperator):
    """Acts on the live lists for a person who gives a reason, and updates its asset."""

    def execute(self, context: Context) -> None:
        from evenhand.airflow.job import in_airflow_terms
        from evenhand.publish.versions import VersionStore

        dag_run: Any = context["dag_run"]
        with reporting_failures(context):
            pipeline = self.read_pipeline(context)
            answers = forms.filled_in_parameters(self.kind, pipeline, dag_run.conf)
            reason = forms.require_reason(self.kind, answers, dag_run.clear_number)
            _export_target_address(pipeline)
            try:
                action, sentences = self.act(pipeline, dag_run, reason)
            except EvenhandError as error:
                error.args = (in_airflow_terms(str(error), pipeline.name),)
                raise
            live = VersionStore(pipeline_folder(pipeline.name)).require_published()
        show_headline(context, " ".join(sentences))
        self.log.info("%s", "\n".join(sentences))
        context["outlet_events"][self.outlets[0]].extra = _asset_event(live, True, action)

    def act(self, pipeline: Pipeline, dag_run: Any, reason: str) -> tuple[Action, list[str]]:
        """Acts, and returns the action that was recorded and the sentences for the run's page."""
        raise NotImplementedError


class RollbackOperator(LiveListsOperator):
    """Withdraws the lists that were live when the DAG run started."""

    def act(self, pipeline: Pipeline, dag_run: Any, reason: str) -> tuple[Action, list[str]]:
        from evenhand.publish.rollback import roll_back, rollback_warnings
        from evenhand.publish.versions import VersionStore

        withdrawn = roll_back(pipeline, dag_run.triggering_user_name, reason, dag_run.start_date)
        action = next(x for x in reversed(withdrawn.actions()) if x.kind == "rollback")
        live = VersionStore(pipeline_folder(pipeline.name)).require_published()
        if live.manifest.written > action.at:
            # The task was retried, and a run published in between.
            return action, [action.sentence, f"{live.date} was published after that."]
        restored = "an earlier run of " if live.date == withdrawn.date else ""
        sentence = f"Rolled back to {restored}{live.date}."
        return action, [sentence, *rollback_warnings(pipeline), action.sentence]


class DeliverOperator(LiveListsOperator):
    """Brings the delivery target and MLflow in line with the live lists."""

    def act(self, pipeline: Pipeline, dag_run: Any, reason: str) -> tuple[Action, list[str]]:
        from evenhand.publish.sync import deliver_again

        delivery = deliver_again(pipeline, dag_run.triggering_user_name, reason)
        return delivery.action, [delivery.sentence, delivery.action.sentence]


def job_error(result: JobResult, plan: Plan) -> EvenhandError:
    """Returns the job's error, with the next step for someone who has only Airflow."""
    if result.exit_status == GateError.exit_status:
        return GateError(result.error)
    if result.exit_status == InputError.exit_status:
        return InputError(result.error if plan.force else f"{result.error} {START_AFRESH}")
    return EvenhandError(result.error)


def _planned_run(context: Context) -> tuple[str, Location, str]:
    """Returns the home, the pipeline's folder and the run's id, as the task `plan` left them."""
    planned = context["ti"].xcom_pull(task_ids="plan")
    if not planned:
        raise InputError(f"The plan task has not run. {START_AFRESH}")
    return planned["home"], Location.of(planned["home"]) / planned["name"], planned["run"]


def _asset_event(version: Version, is_live: bool, action: Action | None) -> dict[str, Any]:
    """Returns what the DAGs that follow the asset are told: which lists, and who acted on them."""
    event = {"date": str(version.date), "lists": str(version.files.lists), "live": is_live}
    if action is None:
        return event
    withdrawn = {"withdrawn": str(action.date)} if action.kind == "rollback" else {}
    return event | withdrawn | {"action": action.kind, "by": action.by, "reason": action.reason}


def _export_target_address(pipeline: Pipeline) -> None:
    """Gives this task's own process the target's address, if an Airflow connection holds it."""
    from evenhand.airflow.submit import secrets_for

    os.environ.update(secrets_for(pipeline, ingests=False, delivers=True))


def _target_warning(plan: Plan, home: str) -> str | None:
    """Returns a warning if the delivery target lacks the live lists."""
    if plan.pipeline.delivery is None:
        return None
    from evenhand.airflow.job import in_airflow_terms
    from evenhand.publish.sync import target_warning

    os.environ["EVENHAND_HOME"] = home
    # A missing connection stops any run that needs it, with its own message.
    with suppress(InputError):
        _export_target_address(plan.pipeline)
    warning = target_warning(plan.pipeline)
    return warning and in_airflow_terms(warning, plan.pipeline.name)


# What a run's page and a task's log show


def show_headline(context: Any, text: str) -> None:
    """Puts a line on the run's page. A long one loses its middle, as a remedy comes at the end."""
    # A long path keeps only its last two parts. The log has the whole of it.
    line = re.sub(r"(?<!\S)/(?:[^\s/]+/){2,}(?=[^\s/]+/[^\s/])", "…/", " ".join(text.split()))
    if len(line) > MAX_HEADLINE_LENGTH:
        half = MAX_HEADLINE_LENGTH // 2 - 1
        line = f"{line[:half].rsplit(' ', 1)[0]} … {line[-half:].split(' ', 1)[-1]}"
    context["headline"] = line[:MAX_HEADLINE_LENGTH]


@contextmanager
def reporting_failures(context: Any) -> Iterator[None]:
    """Shows a failure's cause. Bad input and refusals are not retried; all else is."""
    try:
        yield
    except EvenhandError as error:
        message = redact(str(error))
        if "headline" not in context:
            show_headline(context, message)
        # The DAG's overview quotes a failed task's error lines, and Airflow's own is a stack trace.
        # Airflow does not wrap lines, so each sentence gets one.
        log.error("%s", re.sub(r"(?<=\.) (?=[A-Z])", "\n", message))
        if isinstance(error, GateError):
            raise GateRefusal(message) from None
        if isinstance(error, InputError):
            raise AirflowFailException(message) from None
        raise AirflowException(message) from None


@contextmanager
def _folded_log(title: str) -> Iterator[None]:
    """Shows what is logged in the block as one line, which opens on a click."""
    log.info("::group::%s", title)
    try:
        yield
    finally:
        log.info("::endgroup::")


# Notifiers


class GateRefusal(AirflowFailException):
    """The gate has refused the run's day."""


@dataclass(frozen=True)
class FailureCallback:
    """Calls the pipeline's notifier. Airflow calls this after a task's last try has failed."""

    name: str
    schedule: ScheduleSettings

    def __call__(self, context: Any) -> None:
        error = context.get("exception")
        refused = isinstance(error, GateRefusal)
        if settings := (refused and self.schedule.on_refusal) or self.schedule.on_failure:
            cause = str(error or "The task ended without a word, as when its process is killed.")
            _build_notifier(settings)({**context, "pipeline": self.name, "cause": cause})


def check_notifiers(pipeline: Pipeline) -> None:
    """Raises if a notifier cannot be made, so that this shows before the night that needs it."""
    for settings in filter(None, (pipeline.schedule.on_failure, pipeline.schedule.on_refusal)):
        _build_notifier(settings)


def _build_notifier(settings: Notifier) -> BaseNotifier:
    try:
        notifier_class = pkgutil.resolve_name(settings.type)
        if isinstance(notifier_class, type) and issubclass(notifier_class, BaseNotifier):
            return notifier_class(**settings.model_dump()["arguments"])
        reason = "it is not an Airflow notifier"
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        reason = str(error)
    raise InputError(f"schedule: the notifier {settings.type} cannot be used ({reason}).")
