"""Makes a version of a run's lists and, if the gate has passed them, makes it live."""

import datetime as dt
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version as installed_version
from typing import Any

from pyspark.sql import SparkSession

from evenhand.errors import EvenhandError, GateError
from evenhand.metrics.list_stats import ListStats
from evenhand.pipeline import trials
from evenhand.pipeline.attempts import attempt_to_publish, remove_expired
from evenhand.pipeline.erasure_guard import refuse_if_stale_after_erasure
from evenhand.pipeline.folds import for_each_shelf, read_attributes
from evenhand.pipeline.items import item_titles, log_item_ids, read_timelines
from evenhand.pipeline.results import (
    GateResult,
    IngestResult,
    PublishResult,
    RerankResult,
    RunSummary,
)
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import items_fingerprint
from evenhand.pipeline.stage_names import STAGES
from evenhand.pipeline.stages.gate import finished_lists
from evenhand.publish.files import REPORT_FILE, VersionFiles
from evenhand.publish.manifest import Attempt, Manifest
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.registry import register_model
from evenhand.publish.mlflow.runs import log_version, reopen_run
from evenhand.publish.mlflow.states import finish_run
from evenhand.publish.ownership import claim_all_versions
from evenhand.publish.safe_text import redact_document
from evenhand.publish.stored_config import describe_changes, redacted_config
from evenhand.publish.sync import prepare_to_sync, sync_targets, target_is_behind
from evenhand.publish.versions import Version, format_utc, state_of, what_was_live
from evenhand.publish.writing import VersionWriter
from evenhand.spark import tables
from evenhand.spark.parquet import read_in_jvm
from evenhand.spark.tasks import Workers


def publish(spark: SparkSession, run: Run) -> PublishResult:
    return publish_version(run, partial(write_contents, spark, run), Workers(spark))


def publish_version(
    run: Run, write_files: Callable[[VersionFiles], None], workers: Workers | None = None
) -> PublishResult:
    """Publishes a run, from top to bottom. After a failure at any step, a second call completes it.

    A trial and a refused run also get a version, which does not go live.

    Args:
        run: A run that has been through the gate.
        write_files: Writes the version's tables. Only this and `workers` need Spark.
        workers: Spark's executors, if they may share the writing to the delivery target.

    Raises:
        GateError: The gate refused the lists. Their version has been kept.
    """
    started, warnings = time.perf_counter(), []
    pipeline, store, summary = run.pipeline, run.store, run.summary()
    gate_result = summary.get(GateResult)
    goes_live = gate_result.gate.passed and not gate_result.trial

    # 1. Ownership. Another home may have taken over since it was checked before training.
    if goes_live:
        prepare_to_sync(pipeline, run.take_over)
        # After a sync that failed, the target is expected to be behind.
        with suppress(EvenhandError):
            if not store.is_sync_pending() and target_is_behind(pipeline):
                warnings.append("The delivery target lacked the live lists, and was refilled.")

    attempt = attempt_to_publish(run, summary)
    files = store.files(attempt)
    if not files.manifest.exists():
        try:
            # 2. The version's tables. No reader looks at them until the manifest exists.
            write_files(files)
            files.folder.sync()
            refuse_if_stale_after_erasure(run)

            # 3. MLflow's run and model, so that whatever goes live already has its model.
            manifest = _manifest(run, attempt, summary)
            pending = Version(files, manifest, state_of(manifest))
            with open_tracker(pipeline) as tracker:
                reopen_run(tracker, attempt.mlflow_run)
                if goes_live:
                    register_model(tracker, attempt.mlflow_run, pending)
                    store.mark_sync_pending()
                log_version(tracker, attempt.mlflow_run, pending, store)

            # 4. The manifest. This one write makes the version exist, and makes it live.
            manifest.write(files.manifest)
        except OSError as error:
            cause = str(error).rstrip(".")
            raise EvenhandError(
                f"Nothing was published, because a write failed: {cause}."
            ) from None

    # 5. The delivery target and the champion alias. The version is read back, since its date may
    # have been rolled back meanwhile.
    version = store.find(run.date, attempt.name)
    assert version
    if version.state == "published":
        trials.remember_pipeline_file(run)
        if run.take_over:
            claim_all_versions(store)
        sync_targets(pipeline, {run.date}, run.take_over, workers)

    # 6. Retention.
    warnings += remove_expired(run)

    # 7. The end of MLflow's run, and the result.
    with open_tracker(pipeline) as tracker:
        finish_run(tracker, store, version, time.perf_counter() - started)
    result = _result(run, version, warnings)
    if result.state == "refused":
        # The caller saves a result only if the stage returns one.
        result.seconds["publish"] = time.perf_counter() - started
        run.save_result(STAGES.index("publish"), "publish", result)
        raise GateError(result.verdict)
    return result


def write_contents(spark: SparkSession, run: Run, files: VersionFiles) -> None:
    """Writes all of a version but its manifest."""
    users = read_in_jvm(spark, run.users_path, schema=tables.USERS)
    writer = VersionWriter(
        files,
        run.final_fold.read_catalogue(),
        users,
        read_timelines(spark, run),
        read_attributes(run),
    )
    shelves = finished_lists(spark, run, run.pipeline.reasons)
    for_each_shelf(lambda name: writer.write_shelf(name, shelves[name]), shelves)
    writer.write_items(log_item_ids(run), item_titles(run))
    for original, copy in (
        (run.final_fold.factors, files.factors),
        (run.exposure_path, files.exposure),
        (run.artifacts, files.artifacts),
    ):
        if original.exists():
            original.copy_to(copy)


def _manifest(run: Run, attempt: Attempt, summary: RunSummary) -> Manifest:
    ingested, gate_result = summary.get(IngestResult), summary.get(GateResult)
    reranked = summary.get(RerankResult).model_dump(mode="json", exclude={"labels"})
    budget = reranked["budget"]
    return Manifest(
        **attempt.model_dump(),
        pipeline=run.pipeline.name,
        written=dt.datetime.now(dt.UTC),
        code_version=installed_version("evenhand"),
        publish=not gate_result.trial,
        force=run.force,
        by=run.by,
        reason=run.reason,
        gate=gate_result.gate,
        config=redacted_config(run.pipeline),
        chain=reranked["chain"],
        budget=budget and {key: value for key, value in budget.items() if key != "curve"},
        auto=summary.details.get("auto"),
        input=ingested.input.model_dump(),
        input_files=redact_document([file.model_dump() for file in ingested.input_files]),
        items_fingerprint=items_fingerprint(run),
        counts=summary.counts,
        metrics=_only_finite(summary).metrics,
        exposure=summary.exposure,
        base_exposure=summary.base_exposure,
        user_groups=summary.user_groups,
        shelves={name: _only_finite(stats) for name, stats in summary.shelves.items()},
        shelf_chains=reranked["shelf_chains"],
        guarantees=summary.get(RerankResult).all_guarantees,
        live_score=summary.live_score,
        changes=summary.changes,
        seconds=summary.seconds,
        warnings=redact_document(summary.warnings),
    )


def _only_finite(stats: ListStats) -> ListStats:
    """Returns the statistics without the metrics that JSON cannot hold."""
    finite = {
        label: {name: value for name, value in metrics.items() if math.isfinite(value)}
        for label, metrics in stats.metrics.items()
    }
    return stats.model_copy(update={"metrics": finite})


def _result(run: Run, version: Version, warnings: list[str]) -> PublishResult:
    manifest, files, live = version.manifest, version.files, run.store.live()
    state = run.store.states(version.date)[version.name]
    # Another run may have replaced the version, or a rollback withdrawn it, a moment ago. A
    # withdrawn one is reported as refused, so that the exit status is 3.
    reported_as: dict[str, Any] = {"replaced": "published", "withdrawn": "refused"}
    return PublishResult(
        warnings=warnings,
        published=version.state == "published",
        state=reported_as.get(state, state),
        verdict=_describe_outcome(run, version, state),
        lists=str(files.lists),
        artifacts=str(files.artifacts),
        report=str(files.artifacts / REPORT_FILE),
        version=version.name,
        live_date=live.date if live else None,
        mlflow_run=manifest.mlflow_run,
        mlflow=mlflow_url(manifest.mlflow_experiment, manifest.mlflow_run),
    )


def _describe_outcome(run: Run, version: Version, state: str) -> str:
    """Says what became of the version. The words are stored, so they tell only of the past."""
    date, manifest = version.date, version.manifest
    forced = [version.actions()[0].sentence] if manifest.force else []
    if state == "live":
        return forced[0] if forced else f"{date} went live at {format_utc(manifest.written)}."
    if state == "published":
        sentences = [*forced, f"{date} was published as an earlier date."]
    elif state == "replaced":
        sentences = [*forced, f"{date} was overtaken by a later run."]
    elif state == "trial":
        sentences = _describe_trial(run, version)
    elif state == "withdrawn":
        sentences = [f"{date} passed the gate, but was rolled back before it went live."]
    else:
        sentences = [f"The gate refused {date}.", *manifest.gate.reasons]
    return " ".join([*sentences, what_was_live(run.store)])


def _describe_trial(run: Run, version: Version) -> list[str]:
    opening = f"This was a trial of {version.date}"
    if settings := trials.trial_settings(run):
        cause = "another pipeline file" if trials.is_from_another_file(run) else "--set"
        changes = describe_changes(settings)
        opening += f", since {cause} makes it differ from the live lists ({changes})"
    if reasons := version.manifest.gate.reasons:
        return [f"{opening}.", "The gate would refuse these lists.", *reasons]
    advice = ": to publish them, run it again with --publish" if run.publish else ""
    return [f"{opening}.", f"The gate would pass these lists{advice}."]
