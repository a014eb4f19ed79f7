"""Logs runs. Everything here can be repeated after a crash without doubling anything.

What the MLflow run of one attempt at a date holds.
"""

import datetime as dt
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag

from evenhand.metrics.list_stats import ListStats, Metrics, exposure_sentence
from evenhand.publish.manifest import Manifest, final_metrics
from evenhand.publish.mlflow.client import Tracker, ignoring_error, on_disk, retry_on_conflict
from evenhand.publish.stored_config import (
    DEFINES_TAIL,
    StoredConfig,
    changed_settings,
    flatten_config,
    measured_alike,
)
from evenhand.publish.versions import Version, VersionStore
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


EARLIER_NIGHTS = 60
# These figures of exposure are drawn as lines over the nights.
EXPOSURE_LINES = ("coverage", "gini", "aplt", "arp")
EPOCH = dt.date(1970, 1, 1)


def start_attempt_run(
    tracker: Tracker, date: dt.date, config: StoredConfig, by: str | None, **tags: str
) -> str:
    """Opens an attempt's run with its parameters, so that one which fails has them too."""
    creator = {"mlflow.user": by} if by else {}
    run_id = open_run(tracker, str(date), {"kind": "nightly", "date": str(date), **creator})
    given = {name: value for name, value in tags.items() if value}
    log_values(tracker, run_id, {"date": str(date), **config}, tags=given)
    return run_id


def reopen_run(tracker: Tracker, run_id: str) -> bool:
    """Marks a run as running again. False if this MLflow store does not have it."""
    run = find_run(tracker, run_id)
    if run is None:
        return False
    if run.info.lifecycle_stage == "deleted":
        tracker.client.restore_run(run_id)
    with ignoring_error("INVALID_PARAMETER_VALUE"):
        tracker.client.update_run(run_id, status="RUNNING")
        if "error" in run.data.tags:
            tracker.client.delete_tag(run_id, "error")
    return True


def log_version(tracker: Tracker, run_id: str, version: Version, store: VersionStore) -> None:
    manifest, gate = version.manifest, version.manifest.gate
    metrics = {
        **{f"exposure/{x}": n for x, n in manifest.exposure.items() if x not in EXPOSURE_LINES},
        **final_metrics(manifest.metrics),
        **{f"counts/{name}": count for name, count in manifest.counts.items()},
        **{f"seconds/{stage}": seconds for stage, seconds in manifest.seconds.items()},
    }
    for name, figures in manifest.shelves.items():
        metrics |= {f"shelves/{name}/{key}": value for key, value in _of_shelf(figures).items()}
    if score := manifest.live_score:
        metrics["counts/live_users"] = score.users
    findings = {"reasons": gate.reasons, "waived": gate.waived, "skipped": gate.skipped}
    tags = {
        "version": version.name,
        "forced": str(manifest.force).lower(),
        "code_version": manifest.code_version,
        **{f"gate.{name}": " ".join(found) for name, found in findings.items() if found},
    }
    chosen = {}
    if budget := manifest.budget:
        tags["budget"] = budget["sentence"]
        chosen["budget"] = {"strength": "off" if budget["strength"] is None else budget["strength"]}
    read = manifest.input
    tags |= {f"input.{x}": read[x] for x in ("table", "snapshot", "items_snapshot") if x in read}
    if auto := manifest.auto:
        tags |= {"auto": auto["sentence"], "auto.method": auto["method"]}
        metrics |= {f"auto/ndcg_at_10/{name}": x for name, x in auto["ndcg"].items()}
        metrics |= {f"auto/reliance/{name}": x for name, x in auto["reliance"].items()}
    log_values(tracker, run_id, chosen, metrics, tags)
    tracker.client.log_batch(run_id, list(_by_date(manifest, store)))
    context = [InputTag("mlflow.data.context", "training")]
    retry_on_conflict(
        tracker.client.log_inputs, run_id, [DatasetInput(_dataset(manifest), context)]
    )
    steps, title = list(_steps(manifest)), "The metrics on held-out events, after each step"
    log_children(tracker, run_id, steps, title, lead=exposure_sentence(manifest.exposure))
    log_folder(tracker, run_id, version.files.artifacts)
    if takes_files(tracker, run_id):
        tracker.client.log_dict(run_id, manifest.model_dump(mode="json"), "manifest.json")


def _of_shelf(figures: ListStats) -> Metrics:
    """A shelf's final metrics, counts and exposure, and its baselines' and steps' headlines."""
    found = figures.metrics.get("final", {}) | {f"counts/{x}": n for x, n in figures.counts.items()}
    found |= {f"exposure/{name}": value for name, value in figures.exposure.items()}
    for label in figures.metrics.keys() - {"final"}:
        main = headlines(figures.metrics[label]).items()
        found |= {f"{label}/{name.partition('/')[2]}": value for name, value in main}
    return found


def _by_date(manifest: Manifest, store: VersionStore) -> Iterator[Metric]:
    """The headline and live metrics as lines that end at this date, with a step for each day.

    MLflow draws lines only within a run, so each run repeats the nights that were measured alike.
    """
    earlier = (version.manifest for version in store.published(before=manifest.date))
    alike = takewhile(lambda night: measured_alike(night.config, manifest.config), earlier)
    has_same_tail = True
    for night in (manifest, *islice(alike, EARLIER_NIGHTS)):
        has_same_tail &= (
            changed_settings(night.config, manifest.config).keys().isdisjoint(DEFINES_TAIL)
        )
        day = (night.date - EPOCH).days
        # Noon, so that a browser shows the same date in nearly every time zone.
        milliseconds = max(0, day * 24 + 12) * 3_600_000
        exposure = {f"exposure/{x}": n for x, n in night.exposure.items() if x in EXPOSURE_LINES}
        for name, value in (exposure | headlines(night.metrics.get("final", {}))).items():
            if has_same_tail or "/aplt" not in name:
                yield Metric(name, value, milliseconds, day)
        # Else a run that scored no live lists would show an earlier night's figure as its own.
        if night.live_score and manifest.live_score:
            for name, value in night.live_score.metrics.items():
                yield Metric(f"live/{name}", value, milliseconds, day)


def _steps(manifest: Manifest) -> Iterator[ChildRun]:
    config = manifest.config
    # Manifests of release 0.1 do not record the chain as it ran.
    chain = config["rerank"] if manifest.chain is None else manifest.chain
    for label, metrics in manifest.metrics.items():
        if label in ("final", "skyline"):
            continue
        number = re.match(r"\d+", label)
        settings = {
            "date": str(manifest.date),
            "k": config["k"],
            "model": {"type": label} if label in ("popular", "trending") else config["model"],
            "rerank": chain[: int(number[0]) if number else 0],
        }
        yield ChildRun(label, metrics, {name: value for name, value in settings.items() if value})


def _dataset(manifest: Manifest) -> Dataset:
    source = manifest.config["source"]
    address = source["path"] or source["table"]
    files = manifest.input or manifest.input_files
    read = json.dumps([files, source, str(manifest.date)], sort_keys=True)
    count = manifest.input.get("files", len(manifest.input_files))
    return Dataset(
        name=f"{manifest.pipeline} events",
        digest=hashlib.sha256(read.encode()).hexdigest()[:8],
        source_type="s3" if address.startswith("s3") else "local",
        source=json.dumps({"uri": address}),
        profile=json.dumps({"num_rows": manifest.counts.get("events"), "files": count}),
    )
