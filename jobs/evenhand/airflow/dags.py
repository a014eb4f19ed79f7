"""Makes each pipeline file's DAGs: the nightly one, and those that a person triggers."""

import datetime as dt
import json
import os
import textwrap
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Asset

from evenhand.airflow.forms import RUN_OPTIONS, DagKind, dag_id, form_for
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
    checks_log_age,
    last_budget_choice,
    last_day_of_stale_log,
    read_pipeline_files,
    stale_log_notice,
)
from evenhand.airflow.timetable import DayBefore, TrialDays
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.pipeline.stage_names import TASKS
from evenhand.publish.safe_text import escape_markdown

# Airflow's limit.
MAX_TAG_LENGTH = 100
DESCRIPTIONS: dict[DagKind, str] = {
    "nightly": "Trains, re-ranks and publishes {name}'s lists",
    "trial": "Tries other settings for {name}; publishes nothing",
    "force": "Publishes a day of {name} that the gate refused",
    "rollback": "Withdraws {name}'s live lists, and restores those before them",
    "deliver": "Delivers {name}'s live lists again, with no training",
    "compare": "Compares models and re-rankers for {name}; publishes nothing",
}


def pipeline_dags(folder: str | Path) -> dict[str, DAG]:
    """Makes the DAGs of every pipeline file in a folder.

    A DAG file needs only `globals().update(pipeline_dags(folder))`. A broken pipeline file keeps
    its DAGs, which are tagged `broken`, and whose runs fail with the reason.

    Args:
        folder: Holds the pipeline files, as `.yaml` or `.yml`. A relative `EVENHAND_HOME` counts
            from its parent.

    Returns:
        The DAGs, by their ids. A file gets a DAG for comparisons only if it has a `compare`.

    Raises:
        InputError: If there is no such folder.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as conf:
        ...     _ = Path(conf, "shop.yaml").write_text("{name: shop, source: {path: logs}}")
        ...     dags = pipeline_dags(conf)
        >>> list(dags)[:3]
        ['evenhand_shop', 'evenhand_shop.trial', 'evenhand_shop.force']
    """
    folder = Path(folder).absolute()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of pipeline files.")
    home = _absolute_home(folder)
    dags = (
        _dag(kind, file, home)
        for file in read_pipeline_files(folder, home)
        for kind in DESCRIPTIONS
        if kind != "compare" or file.pipeline.compare
    )
    return {dag.dag_id: dag for dag in dags}


def published_lists(name: str) -> Asset:
    """Returns the asset that is updated when a pipeline publishes, rolls back or delivers again.

    Args:
        name: The pipeline's name.

    Returns:
        The asset. Its events have the `date`, the folder of the `lists`, and whether they were
        `live`.

    Example:
        >>> dag = DAG("warm_the_cache", schedule=[published_lists("shop")])
        >>> published_lists("shop").name
        'evenhand_shop_lists'
    """
    return Asset(name=f"evenhand_{name}_lists", uri=f"evenhand://lists/{name}")


def _dag(kind: DagKind, file: PipelineFile, home: str) -> DAG:
    pipeline, schedule = file.pipeline, file.pipeline.schedule
    tags, timetable, stale_day, last_choice = {"evenhand"}, None, None, ""
    if kind == "nightly":
        timetable = DayBefore(schedule.cron, pipeline.timezone, schedule.start_date)
        stale_day = last_day_of_stale_log(pipeline, home) if schedule.cron else None
    elif kind == "trial":
        timetable = TrialDays(None, pipeline.timezone)
        last_choice = last_budget_choice(pipeline, home)

    page = _page(kind, pipeline, stale_day)
    # Tags are the only words that a DAG's page shows without a click.
    if problem := file.short_problem:
        tags |= {"broken", textwrap.shorten(f"mend {problem}", MAX_TAG_LENGTH, placeholder="…")}
        page = f"**Every run fails until the pipeline file is mended.** {escape_markdown(problem)}"
    elif stale_day:
        tags.add(f"old log? trigger {stale_day}")

    with DAG(
        dag_id(pipeline.name, kind),
        description=file.problem or DESCRIPTIONS[kind].format(name=pipeline.name),
        doc_md=page,
        tags=tags,
        schedule=timetable,
        catchup=False,
        params=form_for(kind, pipeline, last_choice),
        default_args=_task_defaults(pipeline, RUN_OPTIONS[kind]["publish"]),
        # The others run only when asked, and a paused one would leave that run waiting.
        is_paused_upon_creation=None if kind == "nightly" else False,
        auto_register=False,
    ) as dag:
        _add_tasks(kind, file, home)
    return dag


def _add_tasks(kind: DagKind, file: PipelineFile, home: str) -> None:
    pipeline, publishes = file.pipeline, RUN_OPTIONS[kind]["publish"]
    outlets = [published_lists(pipeline.name)]
    from_file: dict[str, Any] = {
        "kind": kind,
        "path": str(file.path),
        "home": home,
        "problem": file.problem,
    }
    if kind in ("rollback", "deliver"):
        operator = RollbackOperator if kind == "rollback" else DeliverOperator
        operator(task_id=kind, outlets=outlets, max_active_tis_per_dag=1, **from_file)
        return

    # The API server reads no pipeline files, so the page of live lists finds the home here.
    location = json.dumps({"home": home, "name": pipeline.name, "problem": file.short_problem})
    plan = PlanOperator(task_id="plan", doc_json=location, **from_file)
    if kind == "compare":
        plan >> _spark_task("compare", pipeline)
        return

    task = {name: _spark_task(name, pipeline) for name in TASKS if name != "publish"}
    publish = _spark_task("publish", pipeline, task_display_name=None if publishes else "report")
    plan >> task["ingest"] >> task["validate"] >> [task["train"], task["popularity"]]
    [task["train"], task["popularity"]] >> task["rerank"] >> publish
    if publishes:
        publish >> AnnounceOperator(task_id="announce", outlets=outlets)


def _spark_task(task: str, pipeline: Pipeline, **options: Any) -> StagesOperator:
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
        # Where slots are few, a night's tasks go before a trial's.
        "priority_weight": 1 if publishes else 0,
    }


def _absolute_home(folder: Path) -> str:
    """Resolves the home from the folder's parent: Airflow's processes share no directory."""
    home = os.environ.get("EVENHAND_HOME") or ".evenhand"
    return home if "://" in home else str(folder.parent / home)


def _page(kind: DagKind, pipeline: Pipeline, stale_day: dt.date | None) -> str | None:
    """Returns the Markdown that a DAG's page shows as its documentation."""
    name, nightly = pipeline.name, dag_id(pipeline.name, "nightly")
    days = f"""\
A run reads the events up to the end of its day in {pipeline.timezone}, and is named for that day.

- **Backfill:** the dates that you pick, both included, whatever your browser's time zone.
- **Single run:** the day on which the logical date falls in {pipeline.timezone}."""
    return {
        "nightly": f"""\
Trains, re-ranks and **publishes** the lists of `{name}`, as its pipeline file says.

{stale_log_notice(pipeline, stale_day) if checks_log_age(pipeline) else ""}

| To | Use |
|---|---|
| See what is live | *Live lists*, in the menu on the left |
| Try another strength, budget or list length | `{nightly}.trial` |
| Publish a day that the gate refused | `{nightly}.force` |
| Withdraw the live lists | `{nightly}.rollback` |
| Refill a delivery target that has lost them | `{nightly}.deliver` |

{days}
- **Scheduled:** the day before. Switching the DAG on runs the latest such day.
""",
        "trial": f"""\
Measures `{name}` with other settings, and **never publishes**. Each trial is a row in
MLflow. To publish what you found, put it in the pipeline file.

In a backfill, tick *Override parameters on existing runs*, or the runs fail at once.

{days} If that is today, as
  the form suggests, it is the log's last whole day.
""",
        "force": f"""\
Runs one day of `{name}` as its pipeline file says, and **publishes it although the gate
objects**, or although it was rolled back. Read the refusal in the nightly run first.

Lists that are empty or break the rules are still refused, and so is a day long after the log's
newest event. `{nightly}.rollback` undoes it.
""",
        "rollback": f"""\
**Withdraws the live lists** of `{name}`, so that the lists before them are live again: in
the store, in MLflow and in the delivery target. It trains nothing, and updates the asset.

*Live lists*, in the menu on the left, shows what is live. Each run goes one step further back.
""",
        "deliver": f"""\
Brings the delivery target and MLflow in line with the live lists of `{name}`, and updates
the asset. It trains nothing, and does not change what is live.

Use it when a target has lost its lists, or after a rollback that failed or was made in a shell.
""",
    }.get(kind)
