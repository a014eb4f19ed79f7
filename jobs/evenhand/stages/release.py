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
from evenhand.stages import record
from evenhand.stages.intent import remember_file
from evenhand.stages.live import clear_old, follow, require_ownership
from evenhand.stages.order import STAGES, TASKS
from evenhand.stages.overtaken import refuse_if_overtaken
from evenhand.stages.run import Run
from evenhand.stages.verdicts import verdict
from evenhand.store.files import VersionFiles
from evenhand.store.manifest import Attempt, Manifest, Verdict
from evenhand.store.ownership import claim_inherited
from evenhand.store.secrets import public_config, redacted
from evenhand.store.versions import Store, Version, state_of
from evenhand.tracking.nights import log_version, reopen
from evenhand.tracking.registry import register
from evenhand.tracking.runs import log
from evenhand.tracking.states import mark


def release(run: Run, write_files: Callable[[VersionFiles], None]) -> Note:
    """After a failure at any point, running this again completes it."""
    started = time.perf_counter()
    store, summary = Store(run.root), run.summary()
    if not summary.details["trial"] and Verdict(**summary.details["gate"]).passed:
        require_ownership(run.pipeline, run.take_over)

    attempt = _attempt_for(run, summary)
    if not store.files(attempt).manifest.exists():
        _write_version(run, attempt, summary, write_files)
    version = next(found for found in store.versions(run.date) if found.name == attempt.name)

    if version.state == "published":
        remember_file(run)
        if run.take_over:
            claim_inherited(store)
        follow(run.pipeline, run.date, run.take_over)
    warnings = clear_old(run)
    _close(run, version, time.perf_counter() - started)

    note = Note(warnings=warnings, details=_outcome(run, version))
    if note.details["state"] == "refused":
        note.seconds["publish"] = time.perf_counter() - started
        run.write_note(STAGES.index("publish"), "publish", note)
        raise GateError(note.details["verdict"])
    return note


def _attempt_for(run: Run, summary: Note) -> Attempt:
    """A retry carries its attempt on. A run that was redone in any way gets a new one."""
    earlier_stages = {k: v for k, v in summary.seconds.items() if k not in TASKS["publish"]}
    passed = Verdict(**summary.details["gate"]).passed
    basis = [earlier_stages, summary.details["trial"], run.force, passed]
    digest = hashlib.sha256(json.dumps(basis).encode()).hexdigest()
    attempt = record.begin(run)
    claim = run.work / "claims" / f"{attempt.name}.json"
    if claim.exists() and claim.read_json() != digest:
        attempt = record.new_attempt(run)
    (run.work / "claims" / f"{attempt.name}.json").write_json(digest)
    return attempt


def _write_version(
    run: Run, attempt: Attempt, summary: Note, write_files: Callable[[VersionFiles], None]
) -> None:
    """MLflow comes before the manifest, so whatever goes live already has its model."""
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


def _manifest(run: Run, attempt: Attempt, summary: Note) -> Manifest:
    details = summary.details
    budget = details.get("budget")
    return Manifest(
        **attempt.model_dump(),
        pipeline=run.pipeline.name,
        written=dt.datetime.now(dt.UTC),
        code_version=installed("evenhand"),
        publish=not details["trial"],
        force=run.force,
        gate=Verdict(**details["gate"]),
        config=public_config(run.pipeline),
        chain=details.get("chain"),
        budget=budget and {key: value for key, value in budget.items() if key != "curve"},
        input=details.get("input", {}),
        input_files=redacted(details["input_files"]),
        counts=summary.counts,
        metrics={
            label: {name: value for name, value in metrics.items() if math.isfinite(value)}
            for label, metrics in summary.metrics.items()
        },
        seconds=summary.seconds,
        warnings=redacted(summary.warnings),
    )


def _close(run: Run, version: Version, seconds: float) -> None:
    run_id = version.manifest.mlflow_run
    with record.tracker_for(run.pipeline) as tracker:
        log(tracker, run_id, metrics={"seconds/publish": seconds})
        status = "FAILED" if version.state == "refused" else "FINISHED"
        tracker.client.set_terminated(run_id, status)
        mark(tracker, Store(run.root), version.manifest)


def _outcome(run: Run, version: Version) -> dict[str, object]:
    store, manifest, files = Store(run.root), version.manifest, version.files
    state, live = store.states(version.date)[version.name], store.live()
    return {
        "published": version.state == "published",
        # Either happened to the version while the run was ending.
        "state": {"replaced": "published", "withdrawn": "refused"}.get(state, state),
        "verdict": verdict(run, version, state),
        "lists": str(files.lists),
        "artifacts": str(files.artifacts),
        "report": str(files.artifacts / "report.html"),
        "version": version.name,
        "live_date": live and str(live.date),
        "mlflow_run": manifest.mlflow_run,
        "mlflow": record.mlflow_url(manifest.mlflow_experiment, manifest.mlflow_run),
    }
