"""Publishes a run's lists: MLflow first, then the version, then the copies that follow it.

After a failure at any point, running this again completes it.
"""

import datetime as dt
import hashlib
import json
import math
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version as installed
from typing import Any

from pyspark.sql import SparkSession

from evenhand.erasure.overtaken import refuse_if_overtaken
from evenhand.errors import EvenhandError, GateError
from evenhand.publishing import record
from evenhand.publishing.contents import write_contents
from evenhand.publishing.intent import remember_file
from evenhand.publishing.live import clear_old, follow, require_ownership, target_is_behind
from evenhand.publishing.verdicts import verdict
from evenhand.results import Figures
from evenhand.runs.order import STAGES, TASKS
from evenhand.runs.pinned import items_fingerprint
from evenhand.runs.results import Chained, Ingested, Judged, Published, Summary
from evenhand.runs.run import Run
from evenhand.spark.workers import Workers
from evenhand.store import retention
from evenhand.store.files import VersionFiles
from evenhand.store.manifest import Attempt, Manifest
from evenhand.store.ownership import claim_inherited
from evenhand.store.secrets import public_config, redacted
from evenhand.store.versions import Store, Version, state_of
from evenhand.tracking.nights import log_version, reopen
from evenhand.tracking.registry import register
from evenhand.tracking.runs import log
from evenhand.tracking.states import mark


def publish(spark: SparkSession, run: Run) -> Published:
    return release(run, partial(write_contents, spark, run), Workers(spark))


def release(
    run: Run, write_files: Callable[[VersionFiles], None], workers: Workers | None = None
) -> Published:
    """Does all of the stage that needs no Spark. `write_files` writes the version's tables."""
    started = time.perf_counter()
    store, summary = Store(run.root), run.summary()
    judged = summary.get(Judged)
    warnings = []
    if judged.gate.passed and not judged.trial:
        require_ownership(run.pipeline, run.take_over)
        # After a delivery that failed, the target is known to be behind.
        if not store.copies_are_behind() and target_is_behind(run.pipeline):
            warnings.append("The delivery target lacked the live lists, and this run refilled it.")

    attempt = _attempt_for(run, summary)
    if not store.files(attempt).manifest.exists():
        _write_version(run, attempt, summary, write_files)
    version = next(found for found in store.versions(run.date) if found.name == attempt.name)

    if version.state == "published":
        remember_file(run)
        if run.take_over:
            claim_inherited(store)
        follow(run.pipeline, {run.date}, run.take_over, workers)
    warnings += clear_old(run)
    _close(run, version, time.perf_counter() - started)

    outcome = _outcome(run, version, warnings)
    if outcome.state == "refused":
        outcome.seconds["publish"] = time.perf_counter() - started
        run.write_note(STAGES.index("publish"), "publish", outcome)
        raise GateError(outcome.verdict)
    return outcome


def tidy(run: Run) -> None:
    """Deletes the work folder of a run that has made its version."""
    retention.remove(run.work)


def _attempt_for(run: Run, summary: Summary) -> Attempt:
    """The attempt to publish under: the same after a retry, and a new one if a stage was redone."""
    earlier_stages = {k: v for k, v in summary.seconds.items() if k not in TASKS["publish"]}
    judged = summary.get(Judged)
    basis = [earlier_stages, judged.trial, run.force, judged.gate.passed]
    digest = hashlib.sha256(json.dumps(basis).encode()).hexdigest()
    attempt = record.begin(run)
    claim = run.work / "claims" / f"{attempt.name}.json"
    if claim.exists() and claim.read_json() != digest:
        attempt = record.new_attempt(run)
    (run.work / "claims" / f"{attempt.name}.json").write_json(digest)
    return attempt


def _write_version(
    run: Run, attempt: Attempt, summary: Summary, write_files: Callable[[VersionFiles], None]
) -> None:
    """Writes the tables, logs them to MLflow, and then writes the manifest.

    In that order, whatever goes live already has its model.
    """
    store = Store(run.root)
    files = store.files(attempt)
    try:
        write_files(files)
        files.folder.sync()
        refuse_if_overtaken(run)
        manifest = _manifest(run, attempt, summary)
        version = Version(files, manifest, state_of(manifest))
        with record.tracker_for(run.pipeline) as tracker:
            reopen(tracker, attempt.mlflow_run)
            if version.state == "published":
                register(tracker, attempt.mlflow_run, version)
                store.mark_copies_behind()
            log_version(tracker, attempt.mlflow_run, version, store)
        manifest.write(files.manifest)
    except OSError as error:
        cause = str(error).rstrip(".")
        raise EvenhandError(f"Nothing was published, because a write failed: {cause}.") from None


def _manifest(run: Run, attempt: Attempt, summary: Summary) -> Manifest:
    ingested, chained, judged = summary.get(Ingested), summary.get(Chained), summary.get(Judged)
    chosen = chained.model_dump(mode="json", include={"chain", "budget", "shelf_chains"})
    budget = chosen["budget"]
    return Manifest(
        **attempt.model_dump(),
        pipeline=run.pipeline.name,
        written=dt.datetime.now(dt.UTC),
        code_version=installed("evenhand"),
        publish=not judged.trial,
        force=run.force,
        by=run.by,
        reason=run.reason,
        gate=judged.gate,
        config=public_config(run.pipeline),
        chain=chosen["chain"],
        budget=budget and {key: value for key, value in budget.items() if key != "curve"},
        auto=summary.details.get("auto"),
        input=ingested.input.model_dump(),
        input_files=redacted([file.model_dump() for file in ingested.input_files]),
        items_fingerprint=items_fingerprint(run),
        counts=summary.counts,
        metrics=_finite(summary).metrics,
        exposure=summary.exposure,
        base_exposure=summary.base_exposure,
        shelves={name: _finite(figures) for name, figures in summary.shelves.items()},
        shelf_chains=chosen["shelf_chains"],
        live_score=summary.live_score,
        seconds=summary.seconds,
        warnings=redacted(summary.warnings),
    )


def _finite(figures: Figures) -> Figures:
    """The figures without those that JSON cannot hold."""
    metrics = {
        label: {name: value for name, value in own.items() if math.isfinite(value)}
        for label, own in figures.metrics.items()
    }
    return figures.model_copy(update={"metrics": metrics})


def _close(run: Run, version: Version, seconds: float) -> None:
    run_id = version.manifest.mlflow_run
    with record.tracker_for(run.pipeline) as tracker:
        log(tracker, run_id, metrics={"seconds/publish": seconds})
        status = "FAILED" if version.state == "refused" else "FINISHED"
        tracker.client.set_terminated(run_id, status)
        mark(tracker, Store(run.root), version.manifest)


def _outcome(run: Run, version: Version, warnings: list[str]) -> Published:
    store, manifest, files = Store(run.root), version.manifest, version.files
    state, live = store.states(version.date)[version.name], store.live()
    shown: dict[str, Any] = {"replaced": "published", "withdrawn": "refused"}
    return Published(
        warnings=warnings,
        published=version.state == "published",
        # Another run may have replaced the version, or a rollback withdrawn it, just now.
        state=shown.get(state, state),
        verdict=verdict(run, version, state),
        lists=str(files.lists),
        artifacts=str(files.artifacts),
        report=str(files.artifacts / "report.html"),
        version=version.name,
        live_date=live.date if live else None,
        mlflow_run=manifest.mlflow_run,
        mlflow=record.mlflow_url(manifest.mlflow_experiment, manifest.mlflow_run),
    )
