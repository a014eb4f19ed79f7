"""Works out, on request, what is live and what became of each version. None of it is stored."""

import datetime as dt
from collections.abc import Iterator
from typing import Any

from evenhand.metrics.list_stats import exposure_sentence
from evenhand.publish.versions import Version, VersionStore, format_utc


def what_is_live(store: VersionStore) -> list[str]:
    """Returns sentences on the live lists. The first says which they are, and since when."""
    live = store.live()
    if live is None:
        return ["Nothing is live."]
    since = max(filter(None, (live.manifest.written, store.last_rollback_time())))
    sentences = [
        f"{live.date} is live, as version {live.name}, since {format_utc(since)}.",
        exposure_sentence(live.manifest.exposure),
    ]
    return list(filter(None, sentences))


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
        yield from (_row(each, states[each.name]) for each in versions if each.name in states)


def _row(version: Version, state: str) -> dict[str, Any]:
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
        "ndcg": manifest.metrics.get("final", {}).get(f"ndcg_at_{manifest.config['k']}"),
        "reasons": manifest.gate.reasons,
        "lists": str(version.files.lists),
        "mlflow_run": manifest.mlflow_run,
    }


def what_was_live(store: VersionStore) -> str:
    live, now = store.live(), format_utc(dt.datetime.now(dt.UTC))
    return f"As of {now}, {f'{live.date} stayed live' if live else 'nothing was live'}."
