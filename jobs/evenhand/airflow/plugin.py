"""The Airflow plugin: the timetables, runs' notes, tasks' links and the page of live lists."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin
from airflow.sdk import BaseOperatorLink

from evenhand.airflow.operators import LINKS_XCOM, AnnounceOperator, PlanOperator, StagesOperator
from evenhand.airflow.timetable import DayBefore, TrialDays
from evenhand.publish.safe_text import escape_markdown

NOTE_PREFIX = "Evenhand: "
# Airflow's limit.
MAX_NOTE_LENGTH = 1_000
TASKS_WITH_A_VERDICT = ("publish", "compare", "rollback", "deliver")
LIVE_LISTS_MENU_ENTRY = {
    "name": "Live lists",
    "href": "evenhand/live",
    "destination": "nav",
    "url_route": "live-lists",
    "nav_top_level": True,
}


class NoteWriter:
    """Copies a run's verdict, or the cause of its failure, into the note at the top of its page.

    Tasks cannot write a note, so this listens in Airflow's scheduler.
    """

    @hookimpl
    def on_dag_run_running(self, dag_run: Any) -> None:
        self._write(dag_run, None)

    @hookimpl
    def on_dag_run_success(self, dag_run: Any) -> None:
        self._write(
            dag_run, lambda task: task.state == "success" and task.task_id in TASKS_WITH_A_VERDICT
        )

    @hookimpl
    def on_dag_run_failed(self, dag_run: Any) -> None:
        self._write(dag_run, lambda task: task.state == "failed")

    def _write(self, dag_run: Any, has_verdict: Callable[[Any], bool] | None) -> None:
        """Puts the headline of the first such task in the note. With None, it removes ours."""
        if not dag_run.dag_id.startswith("evenhand_"):
            return
        tasks = filter(has_verdict, dag_run.task_instances) if has_verdict else ()
        verdict = next(filter(None, (task.rendered_map_index for task in tasks)), None)
        if (note := with_verdict(dag_run.note, verdict)) != (dag_run.note or ""):
            dag_run.note = note


def with_verdict(note: str | None, verdict: str | None) -> str:
    """Returns the note with this verdict in place of any earlier one. What people wrote stays."""
    by_people = re.sub(rf"(?m)^{NOTE_PREFIX}.*\n*", "", note or "")
    by_evenhand = NOTE_PREFIX + escape_markdown(verdict) if verdict else ""
    both = "\n\n".join(filter(None, (by_evenhand, by_people)))
    return both if len(both) <= MAX_NOTE_LENGTH else by_people


class RunLink(BaseOperatorLink):
    """A task's link to MLflow. It is read when shown, so it includes what later tasks made."""

    operators: ClassVar = [PlanOperator, StagesOperator, AnnounceOperator]

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        # Internal names: Airflow's public XCom calls work only in a task, not in the API server.
        from airflow.models.xcom import XComModel
        from airflow.utils.session import create_session

        query = XComModel.get_many(run_id=ti_key.run_id, dag_ids=ti_key.dag_id, key=LINKS_XCOM)
        with create_session() as session:
            newest = session.scalars(query.order_by(None).order_by(XComModel.timestamp.desc()))
            links: Any = newest.first()
            return str(links.value.get(self.name, "")) if links else ""


async def live_page(*call: Any) -> None:
    """Serves the page. Its app is imported on request, as every Airflow process loads plugins."""
    from evenhand.airflow.live_page import app

    await app(*call)


class EvenhandPlugin(AirflowPlugin):
    """Import this in a file of Airflow's plugins folder. The DAGs do not load without it."""

    name = "evenhand"
    listeners = [NoteWriter()]  # noqa: RUF012
    timetables = [DayBefore, TrialDays]  # noqa: RUF012
    fastapi_apps = [{"name": "Evenhand", "app": live_page, "url_prefix": "/evenhand"}]  # noqa: RUF012
    external_views = [LIVE_LISTS_MENU_ENTRY]  # noqa: RUF012
    operator_extra_links = list(map(RunLink, ("MLflow run", "Data quality", "Report")))  # noqa: RUF012
