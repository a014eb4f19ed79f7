"""Logs runs. Everything here can be repeated after a crash without doubling anything."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_PARENT_RUN_ID
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

from evenhand.results import Metrics
from evenhand.storage import Location
from evenhand.store.manifest import Manifest, final_metrics
from evenhand.store.versions import Version
from evenhand.tracking.client import Tracker, despite_races, on_disk, unless

LABEL = "label"


@dataclass(frozen=True)
class Child:
    """A run beneath another. `settings` may be nested, and become its parameters."""

    label: str
    metrics: Metrics
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Why a comparison picked it, if it did.
    picked: str | None = None


def open_run(tracker: Tracker, name: str, tags: Mapping[str, str]) -> str:
    source = {"mlflow.source.name": "evenhand", "mlflow.source.type": "JOB"}
    run = tracker.client.create_run(tracker.experiment, tags=source | dict(tags), run_name=name)
    return str(run.info.run_id)


def find_run(tracker: Tracker, run_id: str) -> Run | None:
    """None if it was purged, or if it was logged to another MLflow store."""
    with unless("RESOURCE_DOES_NOT_EXIST"):
        return tracker.client.get_run(run_id)
    return None


def log(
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
        params=[Param(key, value) for key, value in _flatten(settings or {})],
        tags=[RunTag(key, value[:MAX_PARAM_VAL_LENGTH]) for key, value in (tags or {}).items()],
    )


def log_children(tracker: Tracker, parent: str, wanted: Sequence[Child]) -> None:
    existing = {run.data.tags[LABEL]: run.info.run_id for run in children(tracker, parent)}
    for child in wanted:
        tags = {MLFLOW_PARENT_RUN_ID: parent, LABEL: child.label}
        tags |= {"picked": child.picked} if child.picked else {}
        run_id = existing.get(child.label) or open_run(tracker, child.label, tags)
        log(tracker, run_id, child.settings, child.metrics)
        tracker.client.set_terminated(run_id)


def children(tracker: Tracker, parent: str) -> list[Run]:
    query = f"tags.`{MLFLOW_PARENT_RUN_ID}` = '{parent}'"
    found = tracker.client.search_runs([tracker.experiment], query, max_results=50_000)
    return [run for run in found if LABEL in run.data.tags]


def log_folder(tracker: Tracker, run_id: str, folder: Location) -> None:
    if folder.exists():
        with on_disk(folder) as path:
            tracker.client.log_artifacts(run_id, path)


def log_study(
    tracker: Tracker,
    name: str,
    settings: Mapping[str, Any],
    results: Sequence[Child],
    artifacts: Location,
) -> str:
    """A finished run that belongs to no version, such as a comparison. Returns its id."""
    run_id = open_run(tracker, name, {"kind": "study"})
    log(tracker, run_id, settings)
    log_children(tracker, run_id, results)
    log_folder(tracker, run_id, artifacts)
    tracker.client.set_terminated(run_id)
    return run_id


def log_version(tracker: Tracker, run_id: str, version: Version) -> None:
    manifest, gate = version.manifest, version.manifest.gate
    metrics = {
        **final_metrics(manifest.metrics),
        **{f"counts/{name}": count for name, count in manifest.counts.items()},
        **{f"seconds/{stage}": seconds for stage, seconds in manifest.seconds.items()},
    }
    findings = {"reasons": gate.reasons, "waived": gate.waived, "skipped": gate.skipped}
    tags = {
        "version": version.name,
        "state": version.state,
        "forced": str(manifest.force).lower(),
        "code_version": manifest.code_version,
        **{f"gate.{name}": " ".join(found) for name, found in findings.items() if found},
    }
    log(tracker, run_id, {"date": str(version.date), **manifest.config}, metrics, tags)
    context = [InputTag(MLFLOW_DATASET_CONTEXT, "training")]
    despite_races(tracker.client.log_inputs, run_id, [DatasetInput(_dataset(manifest), context)])
    log_children(tracker, run_id, list(_steps(manifest)))
    log_folder(tracker, run_id, version.files.artifacts)
    tracker.client.log_dict(run_id, manifest.model_dump(mode="json"), "manifest.json")


def _steps(manifest: Manifest) -> Iterator[Child]:
    config = manifest.config
    for label, metrics in manifest.metrics.items():
        if label in ("final", "skyline"):
            continue
        number = re.match(r"\d+", label)
        settings = {
            "date": str(manifest.date),
            "k": config["k"],
            "model": {"type": "popular"} if label == "popular" else config["model"],
            "rerank": config["rerank"][: int(number[0]) if number else 0],
        }
        yield Child(label, metrics, {name: value for name, value in settings.items() if value})


def _dataset(manifest: Manifest) -> Dataset:
    source = manifest.config["source"]
    read = json.dumps([manifest.input_files, source, str(manifest.date)], sort_keys=True)
    return Dataset(
        name=f"{manifest.pipeline} events",
        digest=hashlib.sha256(read.encode()).hexdigest()[:8],
        source_type="s3" if source["path"].startswith("s3") else "local",
        source=json.dumps({"uri": source["path"]}),
        profile=json.dumps(
            {"num_rows": manifest.counts.get("events"), "files": len(manifest.input_files)}
        ),
    )


def _flatten(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Keys as `--set` spells them. A section whose keys MLflow might refuse stays one value."""
    if isinstance(node, list) and node and all(isinstance(entry, dict) for entry in node):
        node = {str(position): entry for position, entry in enumerate(node)}
    if isinstance(node, Mapping) and all(re.fullmatch(r"\w{1,64}", n, re.ASCII) for n in node):
        for name, value in node.items():
            yield from _flatten(value, f"{key}.{name}" if key else name)
    elif node is not None:
        text = node if isinstance(node, str) else json.dumps(node, ensure_ascii=False)
        yield key, text[:MAX_PARAM_VAL_LENGTH]
