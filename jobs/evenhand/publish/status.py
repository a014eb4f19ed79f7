import datetime as dt
from collections.abc import Iterator
from typing import Any

from evenhand.metrics.list_stats import FINAL, exposure_sentence, metric_of
from evenhand.publish.versions import Version, VersionStore, format_utc


def what_is_live(store: VersionStore) -> list[str]:
    """Returns sentences on the live lists. The first says which they are, and since when."""
    live = store.live()
    if live is None:
        return ["Nothing is live."]
    rollback_times = (withdrawal.at for withdrawal in store.withdrawals().values())
    since = max([live.manifest.written, *rollback_times])
    sentences = [
        f"{live.date} is live, as version {live.name}, since {format_utc(since)}.",
        exposure_sentence(live.manifest.exposure),
    ]
    return list(filter(None, sentences))


def what_was_live(store: VersionStore) -> str:
    """Says what is live in a dated sentence that stays true, for text that is stored."""
    live = store.live()
    state = f"{live.date} stayed live" if live else "nothing was live"
    return f"As of {format_utc(dt.datetime.now(dt.UTC))}, {state}."


def unfinished_sync_warning(store: VersionStore) -> str | None:
    """Returns a warning if a run or a rollback has not yet updated MLflow and the target."""
    if not (store.is_sync_pending() or store.unsynced_rollbacks()):
        return None
    return (
        "The last run or rollback has not finished updating MLflow and any delivery target. "
        "If it is no longer running, `evenhand deliver` does that."
    )


def version_rows(store: VersionStore) -> Iterator[dict[str, Any]]:
    """Yields each version as `evenhand versions --json` prints it, newest first."""
    for date in store.dates():
        versions, states = store.versions(date), store.states(date)
        # Retention may remove a version between the two listings.
        yield from (_version_row(v, states[v.name]) for v in versions if v.name in states)


def _version_row(version: Version, state: str) -> dict[str, Any]:
    manifest = version.manifest
    return {
        "date": str(version.date),
        "version": version.name,
        "state": state,
        "written": manifest.written.isoformat(timespec="seconds"),
        "forced": manifest.force,
        "by": manifest.by,
        "reason": manifest.reason,
        "actions": [
            action.model_dump(mode="json", include={"kind", "by", "reason", "at"})
            | {"sentence": action.sentence}
            for action in version.actions()
        ],
        "events": manifest.counts.get("events", 0),
        "users_served": manifest.counts.get("users_served", 0),
        "exposure": manifest.exposure,
        "ndcg": metric_of(manifest.metrics, FINAL, "ndcg"),
        "reasons": manifest.gate.reasons,
        "lists": str(version.files.lists),
        "mlflow_run": manifest.mlflow_run,
    }
