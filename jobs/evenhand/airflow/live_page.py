"""The page "Live lists" in Airflow, which reads each pipeline's versions whenever it is opened."""

import datetime as dt
import json
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

# Internal names: Airflow's API server has no public way to ask who is logged in, or to read a DAG.
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models import DagModel
from airflow.models.serialized_dag import SerializedDagModel
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from evenhand.airflow.job import in_airflow_terms
from evenhand.errors import EvenhandError
from evenhand.publish.safe_text import redact
from evenhand.publish.versions import (
    VersionStore,
    format_utc,
    unfinished_sync_warning,
    version_rows,
    what_is_live,
)
from evenhand.storage import Location

SHOWN_VERSIONS = 10

app = FastAPI(openapi_url=None)


@dataclass
class PipelineStatus:
    """What the page shows of one pipeline. `rows` are its newest versions."""

    name: str
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)


@app.get("/live")
def live_lists(user: GetUserDep) -> HTMLResponse:
    """Shows the pipelines whose nightly DAG this user may read."""
    pipelines = []
    for dag_id in sorted(get_auth_manager().get_authorized_dag_ids(user=user)):
        if not dag_id.startswith("evenhand_") or "." in dag_id:
            continue
        model, dag = DagModel.get_dagmodel(dag_id), SerializedDagModel.get_dag(dag_id)
        plan = dag.task_dict.get("plan") if dag and model and not model.is_stale else None
        if plan and plan.doc_json:
            pipelines.append(pipeline_status(**json.loads(plan.doc_json)))
    return HTMLResponse(render(pipelines), headers={"Cache-Control": "no-store"})


def pipeline_status(home: str, name: str, problem: str | None = None) -> PipelineStatus:
    """Reads a pipeline's state. `problem` is what is wrong with its file, if anything is."""
    status = PipelineStatus(name)
    if problem:
        status.warnings.append(f"Its runs fail until its file is mended: {problem}")
    try:
        store = VersionStore(Location.of(home) / name)
        if not store.root.exists():
            status.warnings.append(
                f"There is no folder {store.root}. Either the pipeline has never run, or "
                "Airflow's API server cannot reach EVENHAND_HOME."
            )
            return status
        status.sentences = what_is_live(store)
        without_trials = (row for row in version_rows(store) if row["state"] != "trial")
        status.rows = list(islice(without_trials, SHOWN_VERSIONS))
        if warning := unfinished_sync_warning(store):
            status.warnings.append(in_airflow_terms(warning, name))
    except (EvenhandError, OSError) as error:
        status.warnings.append(redact(f"Its versions cannot be read: {error}"))
    return status


def render(pipelines: list[PipelineStatus]) -> str:
    template = Path(__file__).with_name("live_page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True)
    environment.filters["in_utc"] = lambda text: format_utc(dt.datetime.fromisoformat(text))
    page = environment.from_string(template)
    return page.render(pipelines=pipelines, now=format_utc(dt.datetime.now(dt.UTC)))
