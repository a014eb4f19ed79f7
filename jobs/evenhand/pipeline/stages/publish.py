"""Publishes a run's lists: MLflow first, then the version, then the copies that follow it.

After a failure at any point, running this again completes it.

The tables and pages that go into a version.

Says what became of a run's lists. The words are stored, so they tell only of the past.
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

from evenhand.errors import EvenhandError, GateError
from evenhand.metrics.list_stats import ListStats
from evenhand.pipeline import attempts, trials
from evenhand.pipeline.attempts import remove_expired
from evenhand.pipeline.erasures import refuse_if_stale_after_erasure
from evenhand.pipeline.folds import for_each_shelf
from evenhand.pipeline.items import item_titles, log_item_ids, read_timelines
from evenhand.pipeline.pinned import items_fingerprint
from evenhand.pipeline.results import (
    GateResult,
    IngestResult,
    PublishResult,
    RerankResult,
    RunSummary,
)
from evenhand.pipeline.run import Run
from evenhand.pipeline.tasks import STAGES, TASKS
from evenhand.pipeline.trials import remember_file
from evenhand.publish import retention
from evenhand.publish.files import VersionFiles
from evenhand.publish.live import require_ownership, sync_targets, target_is_behind
from evenhand.publish.manifest import Attempt, Manifest
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.registry import register_model
from evenhand.publish.mlflow.runs import log_values, log_version, reopen_run
from evenhand.publish.mlflow.states import sync_run_state
from evenhand.publish.ownership import claim_all_versions
from evenhand.publish.safe_text import redact_document
from evenhand.publish.status import what_was_live
from evenhand.publish.stored_config import describe_changes, redacted_config
from evenhand.publish.versions import Version, VersionStore, format_utc, state_of
from evenhand.publish.writing import (
    item_table,
    visitors_list,
    write_keyed_shelf,
    write_lists,
    write_user_shelf,
)
from evenhand.recommend.shelf_folds import row_keys
from evenhand.recommend.shelves import USER
from evenhand.spark import tables
from evenhand.spark.parquet import read_parquet
from evenhand.spark.tasks import Workers


def publish(spark: SparkSession, run: Run) -> PublishResult:
    return publish_version(run, partial(write_contents, spark, run), Workers(spark))


def publish_version(
    run: Run, write_files: Callable[[VersionFiles], None], workers: Workers | None = None
) -> PublishResult:
    """Does all of the stage that needs no Spark. `write_files` writes the version's tables."""
    started = time.perf_counter()
    store, summary = VersionStore(run.root), run.summary()
    judged = summary.get(GateResult)
    warnings = []
    if judged.gate.passed and not judged.trial:
        require_ownership(run.pipeline, run.take_over)
        # After a delivery that failed, the target is known to be behind.
        if not store.is_sync_pending() and target_is_behind(run.pipeline):
            warnings.append("The delivery target lacked the live lists, and this run refilled it.")

    attempt = _attempt_for(run, summary)
    if not store.files(attempt).manifest.exists():
        _write_version(run, attempt, summary, write_files)
    version = next(found for found in store.versions(run.date) if found.name == attempt.name)

    if version.state == "published":
        remember_file(run)
        if run.take_over:
            claim_all_versions(store)
        sync_targets(run.pipeline, {run.date}, run.take_over, workers)
    warnings += remove_expired(run)
    _close(run, version, time.perf_counter() - started)

    outcome = _outcome(run, version, warnings)
    if outcome.state == "refused":
        outcome.seconds["publish"] = time.perf_counter() - started
        run.save_result(STAGES.index("publish"), "publish", outcome)
        raise GateError(outcome.verdict)
    return outcome


def tidy(run: Run) -> None:
    """Deletes the work folder of a run that has made its version."""
    retention.remove(run.work)


def _attempt_for(run: Run, summary: RunSummary) -> Attempt:
    """The attempt to publish under: the same after a retry, and a new one if a stage was redone."""
    earlier_stages = {k: v for k, v in summary.seconds.items() if k not in TASKS["publish"]}
    judged = summary.get(GateResult)
    basis = [earlier_stages, judged.trial, run.force, judged.gate.passed]
    digest = hashlib.sha256(json.dumps(basis).encode()).hexdigest()
    attempt = attempts.open_attempt(run)
    claim = run.work / "claims" / f"{attempt.name}.json"
    if claim.exists() and claim.read_json() != digest:
        attempt = attempts.new_attempt(run)
    (run.work / "claims" / f"{attempt.name}.json").write_json(digest)
    return attempt


def _write_version(
    run: Run, attempt: Attempt, summary: RunSummary, write_files: Callable[[VersionFiles], None]
) -> None:
    """Writes the tables, logs them to MLflow, and then writes the manifest.

    In that order, whatever goes live already has its model.
    """
    store = VersionStore(run.root)
    files = store.files(attempt)
    try:
        write_files(files)
        files.folder.sync()
        refuse_if_stale_after_erasure(run)
        manifest = _manifest(run, attempt, summary)
        version = Version(files, manifest, state_of(manifest))
        with open_tracker(run.pipeline) as tracker:
            reopen_run(tracker, attempt.mlflow_run)
            if version.state == "published":
                register_model(tracker, attempt.mlflow_run, version)
                store.mark_sync_pending()
            log_version(tracker, attempt.mlflow_run, version, store)
        manifest.write(files.manifest)
    except OSError as error:
        cause = str(error).rstrip(".")
        raise EvenhandError(f"Nothing was published, because a write failed: {cause}.") from None


def _manifest(run: Run, attempt: Attempt, summary: RunSummary) -> Manifest:
    ingested, chained, judged = (
        summary.get(IngestResult),
        summary.get(RerankResult),
        summary.get(GateResult),
    )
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
        config=redacted_config(run.pipeline),
        chain=chosen["chain"],
        budget=budget and {key: value for key, value in budget.items() if key != "curve"},
        auto=summary.details.get("auto"),
        input=ingested.input.model_dump(),
        input_files=redact_document([file.model_dump() for file in ingested.input_files]),
        items_fingerprint=items_fingerprint(run),
        counts=summary.counts,
        metrics=_finite(summary).metrics,
        exposure=summary.exposure,
        base_exposure=summary.base_exposure,
        shelves={name: _finite(figures) for name, figures in summary.shelves.items()},
        shelf_chains=chosen["shelf_chains"],
        live_score=summary.live_score,
        seconds=summary.seconds,
        warnings=redact_document(summary.warnings),
    )


def _finite(figures: ListStats) -> ListStats:
    """The figures without those that JSON cannot hold."""
    metrics = {
        label: {name: value for name, value in own.items() if math.isfinite(value)}
        for label, own in figures.metrics.items()
    }
    return figures.model_copy(update={"metrics": metrics})


def _close(run: Run, version: Version, seconds: float) -> None:
    run_id = version.manifest.mlflow_run
    with open_tracker(run.pipeline) as tracker:
        log_values(tracker, run_id, metrics={"seconds/publish": seconds})
        status = "FAILED" if version.state == "refused" else "FINISHED"
        tracker.client.set_terminated(run_id, status)
        sync_run_state(tracker, VersionStore(run.root), version.manifest)


def _outcome(run: Run, version: Version, warnings: list[str]) -> PublishResult:
    store, manifest, files = VersionStore(run.root), version.manifest, version.files
    state, live = store.states(version.date)[version.name], store.live()
    shown: dict[str, Any] = {"replaced": "published", "withdrawn": "refused"}
    return PublishResult(
        warnings=warnings,
        published=version.state == "published",
        # Another run may have replaced the version, or a rollback withdrawn it, just now.
        state=shown.get(state, state),
        verdict=describe_outcome(run, version, state),
        lists=str(files.lists),
        artifacts=str(files.artifacts),
        report=str(files.artifacts / "report.html"),
        version=version.name,
        live_date=live.date if live else None,
        mlflow_run=manifest.mlflow_run,
        mlflow=mlflow_url(manifest.mlflow_experiment, manifest.mlflow_run),
    )


def write_contents(spark: SparkSession, run: Run, files: VersionFiles) -> None:
    catalogue, recipes = run.final.read_catalogue(), run.recipes
    users = read_parquet(spark, run.users, schema=tables.USERS)

    def write(name: str) -> None:
        shelf, target = run.pipeline.shelves.get(name), files.shelf(name)
        source = run.final.shelf(name).lists if shelf else run.final.lists
        if shelf and shelf.for_ != USER:
            lists, keys = (
                read_parquet(spark, source, schema=tables.LISTS),
                row_keys(shelf, catalogue),
            )
            write_keyed_shelf(target, lists, shelf.key_column, keys, catalogue)
            return
        lists = read_parquet(spark, source, schema=_user_lists(run))
        if shelf:
            write_user_shelf(target, lists, users, catalogue)
        else:
            write_lists(files, lists, users, read_timelines(spark, run), catalogue)
        target.visitors.write_table(visitors_list(catalogue, recipes[name]))

    for_each_shelf(write, recipes)
    files.items.write_table(item_table(log_item_ids(run), catalogue, item_titles(run)))
    copies = {run.final.factors: files.factors, run.exposure: files.exposure}
    for source, target in (copies | {run.artifacts: files.artifacts}).items():
        if source.exists():
            source.copy_to(target)


def _user_lists(run: Run) -> str:
    """The schema of the run's lists for users."""
    return f"{tables.LISTS}, {tables.BECAUSE}" if run.pipeline.reasons else tables.LISTS


def describe_outcome(run: Run, version: Version, state: str) -> str:
    """What became of the version, in words. `state` is its entry in `VersionStore.states`."""
    date, manifest, stayed = version.date, version.manifest, what_was_live(VersionStore(run.root))
    match state:
        case "live" if manifest.force:
            return version.actions()[0].sentence
        case "live":
            return f"{date} went live at {format_utc(manifest.written)}."
        case "published" | "replaced":
            forced = f"{version.actions()[0].sentence} " if manifest.force else ""
            fate = (
                "published as an earlier date"
                if state == "published"
                else "overtaken by a later run"
            )
            return f"{forced}{date} was {fate}. {stayed}"
        case "trial":
            return (
                f"This was a trial of {date}{_why(run)}. {_how_to_publish(run, version)} {stayed}"
            )
    reasons = " ".join(manifest.gate.reasons) or "It was rolled back meanwhile."
    return f"The gate refused {date}. {reasons} {stayed}"


def _why(run: Run) -> str:
    if not (tried := trials.trial_settings(run)):
        return ""
    source = "another pipeline file" if trials.is_from_another_file(run) else "--set"
    return f", since {source} makes it differ from the live lists ({describe_changes(tried)})"


def _how_to_publish(run: Run, version: Version) -> str:
    if not version.manifest.gate.passed:
        return f"The gate would refuse these lists. {' '.join(version.manifest.gate.reasons)}"
    advice = ": to publish them, run it again with --publish" if run.publish else ""
    return f"The gate would pass these lists{advice}."
