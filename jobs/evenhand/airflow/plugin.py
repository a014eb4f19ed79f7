"""Registers the timetables, the notes, the page of live lists, and the tasks' links to MLflow."""

from typing import Any, ClassVar

from airflow.plugins_manager import AirflowPlugin
from airflow.sdk import BaseOperatorLink

from evenhand.airflow import notes
from evenhand.airflow.operators import LINKS, AnnounceOperator, PlanOperator, StagesOperator
from evenhand.airflow.timetable import DayBefore, TrialDays

# The entry in Airflow's menu.
LIVE_LISTS = {
    "name": "Live lists",
    "href": "evenhand/live",
    "destination": "nav",
    "url_route": "live-lists",
    "nav_top_level": True,
}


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

        query = XComModel.get_many(run_id=ti_key.run_id, dag_ids=ti_key.dag_id, key=LINKS)
        with create_session() as session:
            newest = session.scalars(query.order_by(None).order_by(XComModel.timestamp.desc()))
            links: Any = newest.first()
            return str(links.value.get(self.name, "")) if links else ""


async def live_page(*call: Any) -> None:
    """The page's ASGI app. It is imported on request, as every Airflow process loads plugins."""
    from evenhand.airflow.live_page import app

    await app(*call)


class EvenhandPlugin(AirflowPlugin):
    name = "evenhand"
    listeners = [notes]  # noqa: RUF012
    timetables = [DayBefore, TrialDays]  # noqa: RUF012
    fastapi_apps = [{"name": "Evenhand", "app": live_page, "url_prefix": "/evenhand"}]  # noqa: RUF012
    external_views = [LIVE_LISTS]  # noqa: RUF012
    operator_extra_links = list(map(RunLink, ("MLflow run", "Data quality", "Report")))  # noqa: RUF012
