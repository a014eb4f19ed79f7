"""Copies a run's verdict, or the cause of its failure, into the note at the top of its page.

Tasks cannot write a note, so this listens in Airflow's scheduler.
"""

import re
from typing import Any

from airflow.listeners import hookimpl

from evenhand.publish.safe_text import escape_markdown

OURS = "Evenhand: "
NOTE_LENGTH = 1_000
TASKS_WITH_A_VERDICT = ("publish", "compare", "rollback", "deliver")


@hookimpl
def on_dag_run_running(dag_run: Any) -> None:
    if _is_ours(dag_run):
        _write(dag_run, None)


@hookimpl
def on_dag_run_success(dag_run: Any) -> None:
    if _is_ours(dag_run):
        last = [task for task in dag_run.task_instances if task.task_id in TASKS_WITH_A_VERDICT]
        _write(dag_run, _headline(last, "success"))


@hookimpl
def on_dag_run_failed(dag_run: Any) -> None:
    if _is_ours(dag_run):
        _write(dag_run, _headline(dag_run.task_instances, "failed"))


def with_verdict(note: str | None, verdict: str | None) -> str:
    """The note with this verdict in place of any earlier one. What people wrote stays."""
    theirs = re.sub(rf"(?m)^{OURS}.*\n*", "", note or "")
    ours = OURS + escape_markdown(verdict) if verdict else ""
    both = "\n\n".join(filter(None, (ours, theirs)))
    return both if len(both) <= NOTE_LENGTH else theirs


def _is_ours(dag_run: Any) -> bool:
    return bool(dag_run.dag_id.startswith("evenhand_"))


def _headline(tasks: list[Any], state: str) -> str | None:
    return next(filter(None, (t.rendered_map_index for t in tasks if t.state == state)), None)


def _write(dag_run: Any, verdict: str | None) -> None:
    if (note := with_verdict(dag_run.note, verdict)) != (dag_run.note or ""):
        dag_run.note = note
