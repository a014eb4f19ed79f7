"""Makes a version of a run's files: in MLflow, then in the store, then in the copies."""

import datetime as dt
import hashlib
import json
import math
import time
from collections.abc import Callable
from importlib.metadata import version as installed

from evenhand.errors import EvenhandError, GateError
from evenhand.results import Note
from evenhand.stages.live import expire, follow
from evenhand.stages.order import STAGES, TASKS
from evenhand.stages.record import begin, mlflow_url, new_attempt, tracker_for
from evenhand.stages.run import Run
from evenhand.store import postgres
from evenhand.store.files import VersionFiles
from evenhand.store.manifest import Attempt, Manifest, Verdict
from evenhand.store.secrets import public_config, redacted
from evenhand.store.versions import Store, Version, state_of
from evenhand.tracking.dates import arrange, is_replaced, reopen
from evenhand.tracking.registry import register
from evenhand.tracking.runs import log, log_version


def release(run: Run, write_files: Callable[[VersionFiles], None]) -> Note:
    """After a failure at any point, running this again completes it."""
    started = time.perf_counter()
    pipeline, store, summary = run.pipeline, Store(run.root), run.summary()
    if run.publish and pipeline.delivery:
        postgres.connection_settings(pipeline.delivery)
    attempt = _attempt_for(run, summary)
    files = store.files(attempt)
    if not files.manifest.exists():
        try:
            write_files(files)
            _commit(run, _manifest(run, attempt, summary))
        except OSError as error:
            cause = str(error).rstrip(".")
            raise EvenhandError(
                f"Nothing was published, because a write failed: {cause}."
            ) from None
    version = next(found for found in store.versions(run.date) if found.name == attempt.name)
    is_published = version.state == "published"
    if is_published:
        follow(pipeline)
    warnings = _expire(run)
    _close(run, version, time.perf_counter() - started)

    live = store.live()
    note = Note(
        warnings=warnings,
        details={
            "published": is_published,
            "state": "live" if live == version else version.state,
            "verdict": f"{version.date} is {'live' if live == version else version.state}.",
            "lists": str(files.lists),
            "artifacts": str(files.artifacts),
            "report": str(files.artifacts / "report.html"),
            "version": version.name,
            "live_date": live and str(live.date),
            "mlflow_run": attempt.mlflow_run,
            "mlflow": mlflow_url(attempt.mlflow_experiment, attempt.mlflow_run),
        },
    )
    if run.publish and not is_published:
        note.seconds["publish"] = time.perf_counter() - started
        run.write_note(STAGES.index("publish"), "publish", note)
        reasons = " ".join(version.manifest.gate.reasons) or "It was rolled back meanwhile."
        stays = f"{live.date} stays live." if live else "Nothing is live."
        raise GateError(f"The gate refused {run.date}. {reasons} {stays}")
    return note


def _commit(run: Run, manifest: Manifest) -> None:
    """MLflow comes before the manifest, so whatever goes live already has its model."""
    store = Store(run.root)
    version = Version(store.files(manifest), manifest, state_of(manifest))
    try:
        with tracker_for(run.pipeline) as tracker:
            reopen(tracker, manifest.mlflow_run)
            log_version(tracker, manifest.mlflow_run, version)
            if version.state == "published":
                register(tracker, manifest.mlflow_run, version)
    except (EvenhandError, OSError):
        # An overlapping run of this date has won, and has put our MLflow run in the bin.
        if not is_replaced(store, manifest):
            raise
    manifest.write(version.files.manifest)


def _attempt_for(run: Run, summary: Note) -> Attempt:
    """A retry carries its attempt on. A run that was redone in any way gets a new one."""
    earlier_stages = {k: v for k, v in summary.seconds.items() if k not in TASKS["publish"]}
    passed = Verdict(**summary.details["gate"]).passed
    basis = [earlier_stages, public_config(run.pipeline), run.publish, run.force, passed]
    digest = hashlib.sha256(json.dumps(basis).encode()).hexdigest()
    attempt = begin(run)
    claim = run.work / "claims" / f"{attempt.name}.json"
    if claim.exists() and claim.read_json() != digest:
        attempt = new_attempt(run)
    (run.work / "claims" / f"{attempt.name}.json").write_json(digest)
    return attempt


def _manifest(run: Run, attempt: Attempt, summary: Note) -> Manifest:
    return Manifest(
        **attempt.model_dump(),
        pipeline=run.pipeline.name,
        written=dt.datetime.now(dt.UTC),
        code_version=installed("evenhand"),
        publish=run.publish,
        force=run.force,
        gate=Verdict(**summary.details["gate"]),
        config=public_config(run.pipeline),
        input=summary.details.get("input", {}),
        input_files=redacted(summary.details["input_files"]),
        counts=summary.counts,
        metrics={
            label: {name: value for name, value in metrics.items() if math.isfinite(value)}
            for label, metrics in summary.metrics.items()
        },
        seconds=summary.seconds,
        warnings=redacted(summary.warnings),
    )


def _expire(run: Run) -> list[str]:
    """Tonight's lists do not depend on this, and the next run tries again."""
    try:
        expire(run.pipeline, dt.datetime.now(dt.UTC))
    except (EvenhandError, OSError) as error:
        return [f"Old versions were not removed: {error}"]
    return []


def _close(run: Run, version: Version, seconds: float) -> None:
    store, run_id = Store(run.root), version.manifest.mlflow_run
    try:
        with tracker_for(run.pipeline) as tracker:
            log(tracker, run_id, metrics={"seconds/publish": seconds})
            status = "FAILED" if version.state == "refused" else "FINISHED"
            tracker.client.set_terminated(run_id, status)
    except EvenhandError:
        if not is_replaced(store, version.manifest):
            raise
    with tracker_for(run.pipeline) as tracker:
        arrange(tracker, store, version.date)
