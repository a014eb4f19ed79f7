"""Stops a run that could never go live as soon as ingest ends, before it has trained."""

import datetime as dt
import difflib
from collections.abc import Mapping

from evenhand.config.pipeline import Pipeline
from evenhand.errors import GateError, InputError
from evenhand.metrics.accuracy import ACCURACY
from evenhand.pipeline import attempts, trials
from evenhand.pipeline.results import IngestResult
from evenhand.pipeline.run import Run
from evenhand.publish import live
from evenhand.publish.manifest import Manifest
from evenhand.publish.safe_text import redacted_config
from evenhand.publish.stored_config import changed_settings
from evenhand.publish.versions import VersionStore
from evenhand.publishing.verdicts import what_was_live
from evenhand.report.glossary import METRIC_TERMS
from evenhand.runs.pinned import items_fingerprint
from evenhand.store.gate import rolled_back_reason, stale_feed_reason

# Every metric that a run can have. Some need coordinates, ratings or a step that changes the lists.
METRICS = (
    *METRIC_TERMS,
    *(f"{metric}_change{end}" for metric in ACCURACY for end in ("", "_low", "_high")),
    *("reranked_ndcg_change", "user_coverage", "rmse", "mae", "nmae"),
)


def check_before_training(run: Run, now: dt.datetime) -> None:
    """Raises for whatever would refuse the run however good its lists were.

    A trial publishes nothing, so only a mistake in its settings stops it.
    """
    if attempts.has_begun(run):
        return
    _require_known_metrics(run.pipeline)
    if trials.is_trial(run):
        return
    store = VersionStore(run.root)
    if run.requested_date is None and not run.force:
        _require_news(run, now.astimezone(run.pipeline.zone).date())
    _require_recent_events(run)
    if not run.force and (refusal := rolled_back_reason(store, run.date)):
        raise GateError(f"{refusal} {what_was_live(store)}")
    live.require_ownership(run.pipeline, run.take_over)


def _require_known_metrics(pipeline: Pipeline) -> None:
    """Raises if a floor or a ceiling of the gate names a metric that no run measures."""
    lengths = {"": pipeline.k} | {
        f"{x}/": own.k or pipeline.k for x, own in pipeline.shelves.items()
    }
    known = [
        f"{shelf}{metric}{suffix}"
        for shelf, k in lengths.items()
        for metric in METRICS
        for suffix in ("", f"_at_{k}")
    ]
    for kind, bounds in (("floors", pipeline.gate.floors), ("ceilings", pipeline.gate.ceilings)):
        for name in bounds:
            if name not in known:
                (closest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
                raise InputError(f"gate.{kind}: {name} is not a metric (did you mean {closest}?).")


def _require_recent_events(run: Run) -> None:
    """Raises if the run's date lies so long after the newest event that not even forcing helps."""
    newest = run.summary().get(IngestResult).newest_event
    if newest and (silence := stale_feed_reason(run.pipeline, run.date, newest, force=True)):
        raise GateError(
            f"{run.date} cannot be published, because its lists would keep the days before it "
            f"from going live. {silence} Mend the feed, give --date "
            f"{newest.astimezone(run.pipeline.zone).date()}, or raise that setting."
        )


def _require_news(run: Run, today: dt.date) -> None:
    """Raises if the log has long been silent, and the run would only repeat published lists.

    A run without a date takes that of the newest event, so the gate cannot see its feed stop.
    """
    store, ingested = VersionStore(run.root), run.summary().get(IngestResult)
    version = store.published_for(run.date)
    if version is None or store.is_sync_pending():
        return
    if (silence := stale_feed_reason(run.pipeline, today, ingested.newest_event)) and not (
        _has_news(ingested, version.manifest)
        or _has_new_items_for_an_old_log(run, ingested, version.manifest)
        or changed_settings(version.manifest.config, redacted_config(run.pipeline))
    ):
        raise GateError(
            f"No event has come since {run.date} was published. {silence} {what_was_live(store)} "
            f"To make that day's lists again, give --date {run.date}."
        )


def _has_news(ingested: IngestResult, published: Manifest) -> bool:
    """Whether the log has other events, or has had its rows corrected."""
    if _usable_rows(ingested.counts) != _usable_rows(published.counts):
        return True
    before, now = published.input.get("fingerprint"), ingested.input.fingerprint
    return before != now and ingested.counts["rows"] == published.counts.get("rows")


def _has_new_items_for_an_old_log(run: Run, ingested: IngestResult, published: Manifest) -> bool:
    """Whether the items file has changed, and the log was old already when its date first ran.

    Beside a feed that has stopped, a catalogue that is still exported each night is no news.
    """
    first_run = VersionStore(run.root).versions(run.date)[-1].manifest.started
    first_day = first_run.astimezone(run.pipeline.zone).date()
    was_old = stale_feed_reason(run.pipeline, first_day, ingested.newest_event)
    return bool(was_old) and items_fingerprint(run) != published.items_fingerprint


def _usable_rows(counts: Mapping[str, int]) -> int:
    unused = sum(counts.get(kind, 0) for kind in ("filtered", "rejected", "later"))
    return counts.get("rows", 0) - unused
