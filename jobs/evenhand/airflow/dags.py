"""Each pipeline file's DAGs: the nightly one, and those that an operator triggers."""

import datetime as dt
import json
import os
import textwrap
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Asset

from evenhand.airflow import guide
from evenhand.airflow.forms import IMPLIED, DagKind, dag_id, form_for
from evenhand.airflow.operators import (
    HEADLINE_TEMPLATE,
    AnnounceOperator,
    DeliverOperator,
    FailureCallback,
    PlanOperator,
    RollbackOperator,
    StagesOperator,
)
from evenhand.airflow.pipeline_files import (
    PipelineFile,
    last_budget_choice,
    last_day_of_stale_log,
    read_pipeline_files,
)
from evenhand.airflow.timetable import DayBefore, TrialDays
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.pipeline.tasks import TASKS

# Airflow's limit.
TAG_LENGTH = 100


def pipeline_dags(folder: str | Path) -> dict[str, DAG]:
    """The DAGs of every pipeline file in the folder, by their ids.

    A broken file keeps its DAGs, tagged `broken` and with the reason, whose runs fail.
    """
    folder = Path(folder).absolute()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of pipeline files.")
    home = _absolute_home(folder)
    dags = []
    for file in read_pipeline_files(folder, home):
        dags += [_nightly(file, home), _trial(file, home), _force(file, home)]
        dags += [_rollback(file, home), _deliver(file, home)]
        if file.pipeline.compare:
            dags.append(_comparison(file, home))
    return {dag.dag_id: dag for dag in dags}


def published_lists(name: str) -> Asset:
    """The asset that is updated when that pipeline publishes, rolls back or delivers again."""
    return Asset(name=f"evenhand_{name}_lists", uri=f"evenhand://lists/{name}")


def _nightly(file: PipelineFile, home: str) -> DAG:
    pipeline, schedule = file.pipeline, file.pipeline.schedule
    newest = last_day_of_stale_log(pipeline, home) if schedule.cron and not file.problem else None
    dag = _dag(
        "nightly",
        file,
        home,
        f"Trains, re-ranks and publishes {pipeline.name}'s lists",
        schedule=DayBefore(schedule.cron, pipeline.timezone, schedule.start_date),
        doc_md=guide.nightly_page(pipeline, newest),
    )
    if newest:
        dag.tags.add(f"old log? trigger {newest}")
    return dag


def _trial(file: PipelineFile, home: str) -> DAG:
    return _dag(
        "trial",
        file,
        home,
        f"Tries other settings for {file.pipeline.name}; publishes nothing",
        schedule=TrialDays(None, file.pipeline.timezone),
        doc_md=guide.trial_page(file.pipeline),
    )


def _force(file: PipelineFile, home: str) -> DAG:
    description = f"Publishes a day of {file.pipeline.name} that the gate refused"
    return _dag("force", file, home, description, doc_md=guide.force_page(file.pipeline))


def _rollback(file: PipelineFile, home: str) -> DAG:
    description = f"Withdraws {file.pipeline.name}'s live lists, and restores those before them"
    return _dag("rollback", file, home, description, doc_md=guide.rollback_page(file.pipeline))


def _deliver(file: PipelineFile, home: str) -> DAG:
    description = f"Delivers {file.pipeline.name}'s live lists again, with no training"
    return _dag("deliver", file, home, description, doc_md=guide.deliver_page(file.pipeline))


def _comparison(file: PipelineFile, home: str) -> DAG:
    description = f"Compares models and re-rankers for {file.pipeline.name}; publishes nothing"
    return _dag("compare", file, home, description)


def _dag(purpose: DagKind, file: PipelineFile, home: str, description: str, **options: Any) -> DAG:
    pipeline, publishes = file.pipeline, IMPLIED[purpose]["publish"]
    tags = {"evenhand"}
    if problem := file.short_problem:
        # Tags are the only words that a DAG's page shows without a click.
        tags |= {"broken", textwrap.shorten(f"mend {problem}", TAG_LENGTH, placeholder="…")}
        options["doc_md"] = guide.broken_page(problem)
    last_choice = last_budget_choice(pipeline, home) if purpose == "trial" else ""
    with DAG(
        dag_id(pipeline.name, purpose),
        description=file.problem or description,
        catchup=False,
        params=form_for(purpose, pipeline, last_choice),
        default_args=_task_defaults(pipeline, publishes),
        tags=tags,
        # The others run only when asked, and a paused one would leave that run waiting.
        is_paused_upon_creation=None if purpose == "nightly" else False,
        auto_register=False,
        **options,
    ) as dag:
        about: dict[str, Any] = {
            "purpose": purpose,
            "path": str(file.path),
            "home": home,
            "problem": file.problem,
        }
        outlets = [published_lists(pipeline.name)]
        if purpose in ("rollback", "deliver"):
            operator = RollbackOperator if purpose == "rollback" else DeliverOperator
            operator(task_id=purpose, outlets=outlets, max_active_tis_per_dag=1, **about)
            return dag
        # The API server reads no pipeline files, so the page of live lists finds the home here.
        location = json.dumps({"home": home, "name": pipeline.name, "problem": problem})
        plan = PlanOperator(task_id="plan", doc_json=location, **about)
        if purpose == "compare":
            plan >> _stages("compare", pipeline)
            return dag
        task = {name: _stages(name, pipeline) for name in TASKS if name != "publish"}
        last = _stages("publish", pipeline, task_display_name=None if publishes else "report")
        plan >> task["ingest"] >> task["validate"] >> [task["train"], task["popularity"]]
        [task["train"], task["popularity"]] >> task["rerank"] >> last
        if publishes:
            last >> AnnounceOperator(task_id="announce", outlets=outlets)
    return dag


def _stages(task: str, pipeline: Pipeline, **options: Any) -> StagesOperator:
    # Backfills ignore the DAG's limit on runs, but not a task's limit on instances.
    return StagesOperator(
        task_id=task,
        pool=pipeline.schedule.pool,
        max_active_tis_per_dag=pipeline.schedule.parallel_days,
        **options,
    )


def _task_defaults(pipeline: Pipeline, publishes: bool) -> dict[str, Any]:
    schedule = pipeline.schedule
    notifies = publishes and (schedule.on_failure or schedule.on_refusal)
    return {
        "owner": "evenhand",
        "retries": schedule.retries,
        "retry_delay": dt.timedelta(minutes=schedule.retry_delay_minutes),
        "execution_timeout": dt.timedelta(minutes=schedule.timeout_minutes),
        "map_index_template": HEADLINE_TEMPLATE,
        "on_failure_callback": FailureCallback(pipeline.name, schedule) if notifies else None,
        # Where slots are few, a night's tasks go before an experiment's.
        "priority_weight": 1 if publishes else 0,
    }


def _absolute_home(folder: Path) -> str:
    """The home, from the parent of `folder`: Airflow's processes share no working directory."""
    home = os.environ.get("EVENHAND_HOME") or ".evenhand"
    return home if "://" in home else str(folder.parent / home)
