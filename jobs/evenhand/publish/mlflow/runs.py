"""Logs attempts and comparisons as MLflow runs.

Any step of logging an attempt can be repeated after a crash, without doubling anything. In this
package, `run_id` is always MLflow's id of a run. Evenhand's own id is only the tag of that name.
"""

from __future__ import annotations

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

from evenhand.deferred import mlflow
from evenhand.metrics.list_stats import (
    LAST_STEP,
    POPULAR,
    SKYLINE,
    TRENDING,
    ListStats,
    Metrics,
    exposure_sentence,
    flat_group_figures,
    plain_names,
)
from evenhand.publish.guarantee_tables import VALUE_COLUMNS, read_shares_over_time
from evenhand.publish.manifest import Manifest, final_metrics
from evenhand.publish.mlflow.client import Tracker, ignoring_error, on_disk, retry_on_conflict
from evenhand.publish.stored_config import (
    DEFINES_TAIL,
    StoredConfig,
    changed_settings,
    flatten_config,
    metrics_are_comparable,
)
from evenhand.publish.versions import Version, VersionStore
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.shelves import MAIN
from evenhand.storage import Location

LABEL_TAG, PARENT_TAG, DESCRIPTION_TAG = "label", "mlflow.parentRunId", "mlflow.note.content"
# MLflow's limit on a parameter's value, which is also within its limit on a tag's.
MAX_VALUE_LENGTH = 6000
# MLflow sorts charts and rows by name, so copies of the main metrics in these sections come first.
HEADLINE_METRICS = {
    "accuracy": ("ndcg", "recall"),
    "bias": ("aplt", "arp", "coverage", "gini"),
}
# These figures of exposure are drawn as lines over the nights, as the headline metrics are.
EXPOSURE_LINES = ("coverage", "gini", "aplt", "arp")
MAX_EARLIER_NIGHTS = 60
# So many values of a column with a guarantee get a line. An artifact has the shares of them all.
MAX_SHARE_LINES = 20


@dataclass(frozen=True)
class ChildRun:
    """A run beneath another: a step of a night, or a setting that a comparison tried.

    Attributes:
        label: Identifies it among its siblings.
        metrics: Its metrics on held-out events.
        settings: Its parameters. They may be nested.
        picked: Why a comparison picked it, if it did.
        name: Its name, if that is not its label. MLflow's tables show only the first few words.
    """

    label: str
    metrics: Metrics
    settings: Mapping[str, Any] = field(default_factory=dict)
    picked: str | None = None
    name: str | None = None


def start_attempt_run(
    tracker: Tracker, date: dt.date, config: StoredConfig, by: str | None, **tags: str
) -> str:
    """Starts an attempt's run with its parameters, so that a run which fails has them too.

    Args:
        tracker: The pipeline's experiment.
        date: The day that the attempt is for.
        config: The pipeline's settings, with secrets hidden.
        by: Who started it, unless a schedule did.
        tags: Further tags. Empty ones are left out.

    Returns:
        The id of the MLflow run.
    """
    # Trials have the kind `nightly` too. The tag `state` tells them apart.
    creator = {"mlflow.user": by} if by else {}
    run_id = _start_run(tracker, str(date), {"kind": "nightly", "date": str(date), **creator})
    filled_tags = {name: value for name, value in tags.items() if value}
    log_values(tracker, run_id, {"date": str(date), **config}, tags=filled_tags)
    return run_id


def reopen_run(tracker: Tracker, run_id: str) -> bool:
    """Marks a run as running again. Returns False if this MLflow store does not have the run."""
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
    """Logs a version's metrics, tags, dataset, steps and artifacts to its attempt's run."""
    manifest, parameters = version.manifest, {}
    if manifest.budget:
        strength = manifest.budget["strength"]
        parameters["budget"] = {"strength": "off" if strength is None else strength}
    log_values(tracker, run_id, parameters, _version_metrics(manifest), _version_tags(manifest))
    tracker.client.log_batch(run_id, [*_lines_over_nights(manifest, store), *_share_lines(version)])
    retry_on_conflict(tracker.client.log_inputs, run_id, [_training_dataset(manifest)])
    _log_child_runs(
        tracker,
        run_id,
        list(_steps(manifest)),
        link_text="The metrics on held-out events, after each step",
        introduction=exposure_sentence(manifest.exposure),
    )
    log_folder(tracker, run_id, version.files.artifacts)
    if _takes_artifacts(tracker, run_id):
        tracker.client.log_dict(run_id, manifest.model_dump(mode="json"), "manifest.json")


def log_comparison(
    tracker: Tracker,
    name: str,
    settings: Mapping[str, Any],
    results: Sequence[ChildRun],
    artifacts: Location,
) -> str:
    """Logs a comparison as a finished run, with a child run for each result. Returns its id."""
    run_id = _start_run(tracker, name, {"kind": "study"})
    picks = "; ".join(child.label for child in results if child.picked)
    log_values(tracker, run_id, settings, tags={"picked": picks} if picks else None)
    _log_child_runs(tracker, run_id, results, "Every setting that was tried; ★ marks the picks")
    log_folder(tracker, run_id, artifacts)
    tracker.client.set_terminated(run_id)
    return run_id


def log_values(
    tracker: Tracker,
    run_id: str,
    settings: Mapping[str, Any] | None = None,
    metrics: Mapping[str, float] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    """Logs nested settings as parameters, finite metrics and tags, in one request."""
    # MLflow ignores a metric that it already has with the same time, so a repeat adds nothing.
    time = tracker.client.get_run(run_id).info.start_time
    tracker.client.log_batch(
        run_id,
        metrics=[
            mlflow.entities.Metric(name, value, time, 0)
            for name, value in (metrics or {}).items()
            if math.isfinite(value)
        ],
        params=[
            mlflow.entities.Param(key, value[:MAX_VALUE_LENGTH])
            for key, value in flatten_config(settings or {})
        ],
        tags=[
            mlflow.entities.RunTag(key, value[:MAX_VALUE_LENGTH])
            for key, value in (tags or {}).items()
        ],
    )


def log_folder(tracker: Tracker, run_id: str, folder: Location, without: str = "") -> None:
    """Logs a folder's contents as artifacts, except for the entry that is named `without`."""
    if folder.exists() and _takes_artifacts(tracker, run_id):
        with on_disk(folder) as path:
            for entry in Path(path).iterdir():
                if entry.name != without:
                    tracker.client.log_artifact(run_id, str(entry))


def find_run(tracker: Tracker, run_id: str) -> mlflow.entities.Run | None:
    """Returns the run, or None if it was purged or was logged to another MLflow store."""
    with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
        return tracker.client.get_run(run_id)
    return None


def child_runs(tracker: Tracker, parent_id: str) -> list[mlflow.entities.Run]:
    experiments, query = [tracker.details_experiment], _children_query(parent_id)
    return list(tracker.client.search_runs(experiments, query, max_results=50_000))


def headline_metrics(metrics: Metrics) -> Metrics:
    """Returns the main metrics, under names such as `accuracy/ndcg_at_10`."""
    return {
        f"{section}/{name}": value
        for section, headlines in HEADLINE_METRICS.items()
        for name, value in metrics.items()
        if name.partition("_at_")[0] in headlines
    }


def _start_run(tracker: Tracker, name: str, tags: Mapping[str, str]) -> str:
    source = {"mlflow.source.name": "evenhand", "mlflow.source.type": "JOB"}
    experiment = tracker.details_experiment if PARENT_TAG in tags else tracker.experiment
    run = tracker.client.create_run(experiment, tags=source | dict(tags), run_name=name[:250])
    return str(run.info.run_id)


def _takes_artifacts(tracker: Tracker, run_id: str) -> bool:
    return not tracker.is_in_other_home(tracker.client.get_run(run_id).info.artifact_uri)


def _log_child_runs(
    tracker: Tracker,
    parent_id: str,
    children: Sequence[ChildRun],
    link_text: str,
    introduction: str = "",
) -> None:
    """Logs the child runs, and gives the parent a description that ends with a link to them."""
    existing = {run.data.tags[LABEL_TAG]: run.info.run_id for run in child_runs(tracker, parent_id)}
    # MLflow's table shows the newest run first, so the picks are logged last.
    for child in sorted(children, key=lambda child: bool(child.picked)):
        tags = {PARENT_TAG: parent_id, LABEL_TAG: child.label}
        tags |= {"picked": child.picked} if child.picked else {}
        name = ("★ " if child.picked else "") + (child.name or child.label)
        run_id = existing.get(child.label) or _start_run(tracker, name, tags)
        log_values(tracker, run_id, child.settings, headline_metrics(child.metrics) | child.metrics)
        tracker.client.set_terminated(run_id)
    query = quote(_children_query(parent_id))
    link = f"[{link_text}](#/experiments/{tracker.details_experiment}/runs?searchFilter={query})"
    if description := f"{introduction} {link if children else ''}".strip():
        log_values(tracker, parent_id, tags={DESCRIPTION_TAG: description})


def _children_query(parent_id: str) -> str:
    return f"tags.`{PARENT_TAG}` = '{parent_id}'"


# What the run of a version holds


def _version_metrics(manifest: Manifest) -> Metrics:
    exposure = {name: x for name, x in manifest.exposure.items() if name not in EXPOSURE_LINES}
    metrics = final_metrics(manifest.metrics) | _under("exposure", exposure)
    metrics |= _under("counts", manifest.counts) | _under("seconds", manifest.seconds)
    metrics |= _under("groups", flat_group_figures(manifest.user_groups))
    for name, stats in manifest.shelves.items():
        metrics |= _under(f"shelves/{name}", _shelf_metrics(stats))
    for name in manifest.guarantees.keys() - {MAIN}:
        metrics |= _under(f"shelves/{name}", _guarantee_metrics(manifest.guarantees[name]))
    if manifest.live_score:
        metrics["counts/live_users"] = manifest.live_score.users
    if manifest.auto:
        metrics |= _under("auto/ndcg_at_10", manifest.auto["ndcg"])
        # A group of features may bear the name of a column, with characters that MLflow refuses.
        shares = manifest.auto["reliance"]
        metrics |= _under(
            "auto/reliance", dict(zip(plain_names(shares), shares.values(), strict=True))
        )
    return metrics


def _shelf_metrics(stats: ListStats) -> Metrics:
    """Returns a shelf's final metrics, counts and exposure, and the main metrics of each step."""
    metrics = stats.metrics.get(LAST_STEP, {}) | _under("counts", stats.counts)
    metrics |= _under("exposure", stats.exposure)
    for label in stats.metrics.keys() - {LAST_STEP}:
        for name, value in headline_metrics(stats.metrics[label]).items():
            metrics[f"{label}/{name.partition('/')[2]}"] = value
    return metrics


def _guarantee_metrics(summary: GuaranteeSummary) -> Metrics:
    """Returns figures such as `guarantees/gap` and `guarantees/exposure.0/missed_before`."""
    metrics = summary.model_dump(exclude={"outcomes"}, exclude_none=True)
    for outcome in summary.outcomes:
        counts = outcome.model_dump(include={"bound", "missed_before", "missed"})
        metrics |= _under(outcome.key, counts)
    return _under("guarantees", metrics)


def _under(section: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{section}/{name}": value for name, value in metrics.items()}


def _version_tags(manifest: Manifest) -> dict[str, str]:
    tags = {
        "version": manifest.name,
        "forced": str(manifest.force).lower(),
        "code_version": manifest.code_version,
    }
    for name in ("reasons", "waived", "skipped"):
        if sentences := getattr(manifest.gate, name):
            tags[f"gate.{name}"] = " ".join(sentences)
    for name in ("table", "snapshot", "items_snapshot"):
        if name in manifest.input:
            tags[f"input.{name}"] = manifest.input[name]
    if manifest.budget:
        tags["budget"] = manifest.budget["sentence"]
    if manifest.auto:
        tags |= {"auto": manifest.auto["sentence"], "auto.method": manifest.auto["method"]}
    return tags


def _lines_over_nights(manifest: Manifest, store: VersionStore) -> Iterator[mlflow.entities.Metric]:
    """Yields the headline and live metrics as lines that end at this date, with a step a day.

    MLflow draws lines only within a run, so each run repeats the nights that were measured alike.
    """
    earlier = (version.manifest for version in store.published(before=manifest.date))
    comparable = takewhile(
        lambda night: metrics_are_comparable(night.config, manifest.config), earlier
    )
    has_same_long_tail = True
    for night in (manifest, *islice(comparable, MAX_EARLIER_NIGHTS)):
        changed = changed_settings(night.config, manifest.config)
        has_same_long_tail &= changed.keys().isdisjoint(DEFINES_TAIL)
        exposure = {name: x for name, x in night.exposure.items() if name in EXPOSURE_LINES}
        metrics = _under("exposure", exposure) | headline_metrics(night.metrics.get(LAST_STEP, {}))
        if not has_same_long_tail:
            metrics = {name: value for name, value in metrics.items() if "/aplt" not in name}
        # A run that scored no live lists would otherwise show an earlier night's score as its own.
        if night.live_score and manifest.live_score:
            metrics |= _under("live", night.live_score.metrics)
        if night.changes and manifest.changes:
            tonight, then = manifest.changes.metrics, night.changes.metrics
            metrics |= _under("changes", {name: then[name] for name in tonight if name in then})
        if MAIN in night.guarantees and MAIN in manifest.guarantees:
            # Another night's figure, such as its gap, must not pass for one that tonight lacks.
            tonight, then = (_guarantee_metrics(x.guarantees[MAIN]) for x in (manifest, night))
            metrics |= {name: value for name, value in then.items() if name in tonight}
        for name, value in metrics.items():
            yield _point(name, night.date, value)


def _share_lines(version: Version) -> Iterator[mlflow.entities.Metric]:
    """Yields lines such as `shares/seller/acme`, for the largest values on the main list."""
    if (table := read_shares_over_time(version.files.artifacts)) is None:
        return
    by_column = dict(iter(table[table["shelf"] == MAIN].groupby("each")))
    for column, rows in zip(plain_names(by_column), by_column.values(), strict=True):
        largest = rows.head(MAX_SHARE_LINES)
        shares = largest.drop(columns=VALUE_COLUMNS).astype(float)
        for value, (_, by_date) in zip(
            plain_names(largest["value"]), shares.iterrows(), strict=True
        ):
            for date, share in by_date.dropna().items():
                yield _point(f"shares/{column}/{value}", dt.date.fromisoformat(date), share)


def _point(name: str, date: dt.date, value: float) -> mlflow.entities.Metric:
    """Returns one night's point of a line."""
    day = (date - dt.date(1970, 1, 1)).days
    # At noon, a browser shows the same date in nearly every time zone.
    noon_in_milliseconds = max(0, day * 24 + 12) * 3_600_000
    return mlflow.entities.Metric(name, value, noon_in_milliseconds, day)


def _steps(manifest: Manifest) -> Iterator[ChildRun]:
    """Yields a child run for each baseline, for the model alone, and for each re-ranker."""
    config = manifest.config
    for label, metrics in manifest.metrics.items():
        if label in (LAST_STEP, SKYLINE):
            continue
        # A re-ranker's label begins with its position in the chain, as in `2_fair`.
        position = re.match(r"\d+", label)
        settings = {
            "date": str(manifest.date),
            "k": config["k"],
            "model": {"type": label} if label in (POPULAR, TRENDING) else config["model"],
            "rerank": manifest.chain[: int(position[0]) if position else 0],
        }
        yield ChildRun(label, metrics, {name: value for name, value in settings.items() if value})


def _training_dataset(manifest: Manifest) -> mlflow.entities.DatasetInput:
    """Describes the source, with a digest of its files, its settings and the date."""
    source = manifest.config["source"]
    address = source["path"] or source["table"]
    files = manifest.input or manifest.input_files
    identity = json.dumps([files, source, str(manifest.date)], sort_keys=True)
    file_count = manifest.input.get("files", len(manifest.input_files))
    dataset = mlflow.entities.Dataset(
        name=f"{manifest.pipeline} events",
        digest=hashlib.sha256(identity.encode()).hexdigest()[:8],
        source_type="s3" if address.startswith("s3") else "local",
        source=json.dumps({"uri": address}),
        profile=json.dumps({"num_rows": manifest.counts.get("events"), "files": file_count}),
    )
    context = mlflow.entities.InputTag("mlflow.data.context", "training")
    return mlflow.entities.DatasetInput(dataset, [context])
