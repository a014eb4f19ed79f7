"""Logs runs. Everything here can be repeated after a crash without doubling anything."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow.entities import Metric, Param, Run, RunTag

from evenhand.publish.mlflow.client import Tracker, ignoring_error, on_disk
from evenhand.publish.stored_config import flatten_config
from evenhand.results import Metrics
from evenhand.storage import Location

LABEL, PARENT, DESCRIPTION = "label", "mlflow.parentRunId", "mlflow.note.content"
# MLflow's limit on a parameter's value, which is also within that on a tag's.
MAX_TEXT = 6000
# MLflow sorts charts and rows by name, so copies under these names come before all the rest.
HEADLINES = {
    "accuracy": ("ndcg", "recall"),
    "bias": ("aplt", "arp", "coverage", "gini"),
}


@dataclass(frozen=True)
class ChildRun:
    """A run beneath another. `settings` may be nested, and become its parameters."""

    label: str
    metrics: Metrics
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Why a comparison picked it, if it did.
    picked: str | None = None
    # The run's name, if not its label. MLflow's tables show only its first few words.
    name: str | None = None


def open_run(tracker: Tracker, name: str, tags: Mapping[str, str]) -> str:
    source = {"mlflow.source.name": "evenhand", "mlflow.source.type": "JOB"}
    experiment = tracker.details if PARENT in tags else tracker.experiment
    run = tracker.client.create_run(experiment, tags=source | dict(tags), run_name=name[:250])
    return str(run.info.run_id)


def find_run(tracker: Tracker, run_id: str) -> Run | None:
    """The run, or None if it was purged or was logged to another MLflow store."""
    with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
        return tracker.client.get_run(run_id)
    return None


def log_values(
    tracker: Tracker,
    run_id: str,
    settings: Mapping[str, Any] | None = None,
    metrics: Mapping[str, float] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    # MLflow ignores a metric that it already has with the same time.
    time = tracker.client.get_run(run_id).info.start_time
    tracker.client.log_batch(
        run_id,
        metrics=[Metric(k, v, time, 0) for k, v in (metrics or {}).items() if math.isfinite(v)],
        params=[Param(key, value[:MAX_TEXT]) for key, value in flatten_config(settings or {})],
        tags=[RunTag(key, value[:MAX_TEXT]) for key, value in (tags or {}).items()],
    )


def headlines(metrics: Metrics) -> Metrics:
    """The main metrics, under names such as `accuracy/ndcg_at_10`."""
    return {
        f"{section}/{name}": value
        for section, wanted in HEADLINES.items()
        for name, value in metrics.items()
        if name.partition("_at_")[0] in wanted
    }


def log_children(
    tracker: Tracker, parent: str, wanted: Sequence[ChildRun], title: str, lead: str = ""
) -> None:
    """Logs runs in the experiment of details, and describes the parent.

    Its description is `lead`, and then a link to those runs that reads `title`.
    """
    existing = {run.data.tags[LABEL]: run.info.run_id for run in child_runs(tracker, parent)}
    # The table shows the newest run first.
    for child in sorted(wanted, key=lambda child: bool(child.picked)):
        tags = {PARENT: parent, LABEL: child.label}
        tags |= {"picked": child.picked} if child.picked else {}
        name = ("★ " if child.picked else "") + (child.name or child.label)
        run_id = existing.get(child.label) or open_run(tracker, name, tags)
        log_values(tracker, run_id, child.settings, headlines(child.metrics) | child.metrics)
        tracker.client.set_terminated(run_id)
    page = f"#/experiments/{tracker.details}/runs?searchFilter={quote(_is_child(parent))}"
    if description := " ".join(filter(None, [lead, f"[{title}]({page})" if wanted else ""])):
        log_values(tracker, parent, tags={DESCRIPTION: description})


def child_runs(tracker: Tracker, parent: str) -> list[Run]:
    return list(
        tracker.client.search_runs([tracker.details], _is_child(parent), max_results=50_000)
    )


def log_folder(tracker: Tracker, run_id: str, folder: Location, without: str = "") -> None:
    if folder.exists() and takes_files(tracker, run_id):
        with on_disk(folder) as path:
            for entry in Path(path).iterdir():
                if entry.name != without:
                    tracker.client.log_artifact(run_id, str(entry))


def takes_files(tracker: Tracker, run_id: str) -> bool:
    return tracker.may_touch(tracker.client.get_run(run_id).info.artifact_uri)


def log_comparison(
    tracker: Tracker,
    name: str,
    settings: Mapping[str, Any],
    results: Sequence[ChildRun],
    artifacts: Location,
) -> str:
    """A finished run that belongs to no version, such as a comparison. Returns its id."""
    run_id = open_run(tracker, name, {"kind": "study"})
    picks = "; ".join(child.label for child in results if child.picked)
    log_values(tracker, run_id, settings, tags={"picked": picks} if picks else None)
    log_children(tracker, run_id, results, "Every setting that was tried; ★ marks the picks")
    log_folder(tracker, run_id, artifacts)
    tracker.client.set_terminated(run_id)
    return run_id


def _is_child(parent: str) -> str:
    return f"tags.`{PARENT}` = '{parent}'"
