"""The tasks: one plans a run, several submit its stages to Spark, and one announces its lists."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException

from evenhand.airflow import form
from evenhand.airflow.files import remember
from evenhand.airflow.notify import check_notifiers
from evenhand.airflow.showing import explained, folded, show_headline
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.tracking.servers import check_server

if TYPE_CHECKING:
    from evenhand.airflow.plan import Outcome, Plan
    from evenhand.airflow.submitting import Submission
    from evenhand.storage import Location

LINKS, SUMMARY = "evenhand_links", "summary"
JOB = Path(__file__).with_name("submitted.py")
START_AFRESH = "To start afresh with the current settings and log, clear the whole DAG run."


class PlanOperator(BaseOperator):
    """Settles the date and the settings. Each time that it runs, a new attempt begins."""

    def __init__(
        self, *, purpose: form.Purpose, path: str, home: str, problem: str | None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.purpose, self.path, self.home, self.problem = purpose, path, home, problem

    def execute(self, context: Context) -> dict[str, str]:
        from evenhand.airflow.plan import plan_file
        from evenhand.home import create_home, pipeline_folder

        context["ti"].xcom_push(LINKS, {})
        with explained(context):
            if self.problem:
                raise InputError(self.problem)
            plan = self._plan(load_pipeline(Path(self.path)), context["dag_run"])
        pipeline = plan.pipeline
        # The task has a process of its own, whose working directory may be anywhere.
        os.environ["EVENHAND_HOME"] = self.home
        root = pipeline_folder(pipeline)
        if root.is_local:
            create_home()
            remember(Path(self.path), pipeline, self.home)
        plan.write(plan_file(root, plan.id))
        settings = ", ".join(plan.overrides) or "the file's settings"
        show_headline(context, f"{plan.date}, {'forced, ' if plan.force else ''}with {settings}")
        self.log.info(
            "Run %s is for %s in %s, with %s.", plan.id, plan.date, pipeline.timezone, settings
        )
        return {"home": self.home, "name": pipeline.name, "run": plan.id, "date": str(plan.date)}

    def _plan(self, pipeline: Pipeline, dag_run: Any) -> "Plan":
        from evenhand.airflow.plan import Plan
        from evenhand.runs.run import new_run_id

        check_notifiers(pipeline)
        check_server()
        # Read from the run itself, since a site can turn off the merging of conf into params.
        answers = form.accepted(self.purpose, pipeline, dag_run.conf)
        pipeline, overrides = form.as_asked(pipeline, answers)
        if self.purpose == "force":
            date = form.day_to_force(answers, dag_run.clear_number)
        else:
            date = form.day_of(dag_run.logical_date, dag_run.run_after, pipeline.zone)
        if self.purpose == "compare":
            from evenhand.workflows.compare import for_comparison

            pipeline = for_comparison(pipeline)
        else:
            pipeline = pipeline.model_copy(update={"compare": None})
        return Plan(
            pipeline=pipeline,
            id=new_run_id(),
            date=date,
            overrides=overrides,
            file=Path(self.path),
            **form.IMPLIED[self.purpose],
        )


class StagesOperator(BaseOperator):
    """Submits the stages that its task id stands for."""

    ui_color = "#ff9933"
    _submission: "Submission | None" = None

    def execute(self, context: Context) -> None:
        from evenhand.airflow.plan import Plan, plan_file, version_made

        with explained(context):
            home, root, run_id = _planned(context)
            plan = Plan.read(plan_file(root, run_id))
            if plan is None:
                if self.task_id == "publish" and (version := version_made(root, run_id)):
                    self.log.info("This run already made %s. %s", version.name, START_AFRESH)
                    return
                raise InputError(f"This run is over and its work is gone. {START_AFRESH}")
            outcome = self._submit(plan, plan_file(root, run_id), home)
            if outcome.links:
                context["ti"].xcom_push(LINKS, outcome.links)
            if outcome.summary:
                context["ti"].xcom_push(SUMMARY, outcome.summary)
                self.log.info("%s", outcome.summary)
            if outcome.exit_status:
                raise failure_of(outcome, plan)
            show_headline(context, outcome.headline)

    def on_kill(self) -> None:
        if self._submission:
            self._submission.kill()

    def _submit(self, plan: "Plan", address: "Location", home: str) -> "Outcome":
        from evenhand.airflow.plan import Outcome
        from evenhand.airflow.submitting import Submission

        with tempfile.TemporaryDirectory() as scratch, folded("Spark's output"):
            outcome = Path(scratch, "outcome.json")
            self._submission = Submission(plan, self.task_id, home, Path(scratch))
            self._submission.run([str(JOB), str(address), self.task_id, str(outcome)])
            if not outcome.exists():
                raise EvenhandError("Spark ended early; its output is in this log.")
            return Outcome.model_validate_json(outcome.read_bytes())


class AnnounceOperator(BaseOperator):
    """Updates its asset if the run published, and is skipped if not."""

    def execute(self, context: Context) -> None:
        from evenhand.airflow.plan import version_made
        from evenhand.store.versions import Store

        with explained(context):
            _, root, run_id = _planned(context)
        version = version_made(root, run_id)
        if version is None or version.state != "published":
            raise AirflowSkipException("This run published nothing.")
        # The last task's log is the one that people open first.
        self.log.info("%s", context["ti"].xcom_pull(task_ids="publish", key=SUMMARY) or "")
        context["outlet_events"][self.outlets[0]].extra = {
            "date": str(version.date),
            "lists": str(version.files.lists),
            "live": Store(root).require().name == version.name,
        }


def failure_of(outcome: "Outcome", plan: "Plan") -> EvenhandError:
    """The job's error, with the next step as someone who has only Airflow would take it."""
    if outcome.exit_status == GateError.exit_status:
        force = f" To publish it anyway, trigger {form.dag_id(plan.pipeline.name, 'force')}."
        return GateError(outcome.error + ("" if plan.force else force))
    if outcome.exit_status == InputError.exit_status:
        return InputError(outcome.error if plan.force else f"{outcome.error} {START_AFRESH}")
    return EvenhandError(outcome.error)


def _planned(context: Context) -> tuple[str, "Location", str]:
    """The home, the pipeline's folder and the run's id."""
    from evenhand.storage import Location

    planned = context["ti"].xcom_pull(task_ids="plan")
    if not planned:
        raise InputError(f"The plan task has not run. {START_AFRESH}")
    return planned["home"], Location.of(planned["home"]) / planned["name"], planned["run"]
