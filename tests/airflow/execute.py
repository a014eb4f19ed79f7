"""Executes DAG runs in a process of their own: `python -m tests.airflow.execute RUNS RESULTS`."""

import json
import runpy
import sys
from pathlib import Path

import pendulum
from airflow.models.asset import AssetEvent
from airflow.models.xcom import XComModel
from airflow.utils import db
from airflow.utils.session import create_session
from sqlalchemy import select

from evenhand.airflow.plugin import EvenhandPlugin
from tests.support.airflow import CHECKOUT


def execute(second, dag, date=None, conf=None, spoil_file=False):
    dag = runpy.run_path(str(CHECKOUT / "dags" / "evenhand_dags.py"))[dag]
    plan, errors = dag.get_task("plan"), []
    for task in dag.tasks:
        task.on_failure_callback.append(lambda context: errors.append(str(context["exception"])))
    if spoil_file:
        plan.on_success_callback = [lambda _: Path(plan.path).write_text("name shop\nk: [")]
    run = dag.test(
        logical_date=date and pendulum.parse(date),
        # A run's id comes from this, so each needs its own.
        run_after=pendulum.parse("2024-01-10T16:00Z").add(seconds=second),
        run_conf=conf,
    )
    tasks = run.get_task_instances()
    with create_session() as session:
        of_run = {"dag_id": dag.dag_id, "run_id": run.run_id}
        planned = select(XComModel.value).filter_by(**of_run, task_id="plan", key="return_value")
        summary = select(XComModel.value).filter_by(**of_run, task_id="publish", key="summary")
        events = select(AssetEvent.extra).filter_by(
            source_dag_id=dag.dag_id, source_run_id=run.run_id
        )
        return {
            "state": run.state,
            "tasks": {task.task_id: [task.state, task.try_number] for task in tasks},
            "headlines": {task.task_id: task.rendered_map_index for task in tasks},
            "errors": errors,
            "summary": session.scalar(summary),
            "plan": session.scalar(planned),
            "asset_events": list(session.scalars(events)),
            "links": {
                link.name: link.get_link(None, ti_key=tasks[0].key)
                for link in EvenhandPlugin.operator_extra_links
            },
        }


if __name__ == "__main__":
    db.upgradedb()
    runs = enumerate(json.loads(sys.argv[1]).items())
    results = {name: execute(second, **run) for second, (name, run) in runs}
    Path(sys.argv[2]).write_text(json.dumps(results))
