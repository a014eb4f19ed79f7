"""Withdraws the live version, and says what has come back with the earlier lists."""

import datetime as dt
import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.publish.stored_config import changed_settings, redacted_config
from evenhand.publish.sync import prepare_to_sync, sync_targets
from evenhand.publish.targets.delivery import ignoring_outages
from evenhand.publish.versions import Action, Version, VersionStore, format_utc
from evenhand.recommend.shelves import MAIN, with_main

MAX_NAMED_ITEMS = 5


def roll_back(
    pipeline: Pipeline,
    by: str | None = None,
    reason: str | None = None,
    asked_at: dt.datetime | None = None,
) -> Version:
    """Withdraws the live version, or finishes a rollback that failed half-way.

    Args:
        pipeline: Names the versions, the target and MLflow's experiment.
        by: The operator's name, which is recorded with the version.
        reason: The operator's reason, which is recorded too.
        asked_at: The time of a request that may have waited, or may be retried, as in Airflow.
            Only the version that was live at that time is withdrawn.

    Returns:
        The version that was withdrawn.
    """
    store = VersionStore.of(pipeline)
    store.require_published()
    # Readers of the versions need not wait for MLflow to come back. `sync_targets` checks again.
    with ignoring_outages():
        prepare_to_sync(pipeline)
    withdrawn = _unfinished_rollback(store) or _withdraw(store, asked_at)
    recorded = {(action.kind, action.by, action.reason) for action in withdrawn.actions()}
    if ("rollback", by, reason) not in recorded:
        Action(kind="rollback", date=withdrawn.date, by=by, reason=reason).record(withdrawn.files)
    try:
        sync_targets(pipeline, {withdrawn.date})
    except EvenhandError as error:
        raise EvenhandError(
            f"{withdrawn.date} is withdrawn, and `evenhand deliver` will finish the rollback. "
            f"{error}"
        ) from None
    return withdrawn


def _unfinished_rollback(store: VersionStore) -> Version | None:
    """Returns what the last rollback withdrew, if it failed and no lists have gone live since."""
    if not (withdrawals := store.withdrawals()):
        return None
    date, last = max(withdrawals.items(), key=lambda entry: entry[1].at)
    if last.is_synced or store.require_published().manifest.written > last.at:
        return None
    withdrawn = (version for version in store.versions(date) if version.state == "withdrawn")
    return next((v for v in withdrawn if last.last_withdrawn in (v.name, None)), None)


def _withdraw(store: VersionStore, asked_at: dt.datetime | None) -> Version:
    if asked_at is None:
        return store.withdraw_live()
    for version in store.all_versions():
        if any(action.kind == "rollback" and action.at > asked_at for action in version.actions()):
            # An earlier try of this request, or a colleague's, has done the work.
            return version
    live = store.require_published()
    if live.manifest.written > asked_at:
        raise InputError(
            f"Nothing was rolled back, because {live.date} went live at "
            f"{format_utc(live.manifest.written)}, after the rollback was asked for. To withdraw "
            "those lists, roll back again."
        )
    return store.withdraw_live()


def rollback_warnings(pipeline: Pipeline) -> list[str]:
    """Says where the lists that are live again go against today's rules or today's stock."""
    store = VersionStore.of(pipeline)
    live, warnings = store.require_published(), []
    if lists_by_item := _count_forbidden_items(pipeline, store, live):
        named = [
            f"{item} (on {lists:,} list{'s' * (lists > 1)})"
            for item, lists in lists_by_item.most_common(MAX_NAMED_ITEMS)
        ]
        if others := len(lists_by_item) - len(named):
            named.append(f"and {others:,} more")
        warnings.append(f"Items that are blocked or not on offer came back: {', '.join(named)}.")
    changed = changed_settings(live.manifest.config, redacted_config(pipeline))
    matches = (re.match(r"(shelves\.\w+\.)?rules\.\w+", key) for key in changed)
    if rules := ", ".join(sorted({match[0] for match in matches if match})):
        warnings.append(f"The lists of {live.date} were made before a change to {rules}.")
    return warnings


def _count_forbidden_items(pipeline: Pipeline, store: VersionStore, live: Version) -> Counter[str]:
    """Counts the live lists that hold each item which the file or the newest run forbids."""
    newest = next(v for v in store.all_versions() if v.state in ("published", "withdrawn"))
    exposure = newest.files.read_exposure()
    not_on_offer = set(exposure.filter(~pc.field("on_offer"))["item"].to_pylist())
    shelves, today = with_main(pipeline.shelves), dt.datetime.now(pipeline.zone).date()
    lists_by_item = Counter[str]()
    for name, files in live.files.all_lists().items():
        # The pipeline's own blocks apply to a shelf that has been removed from the file since.
        blocks = shelves.get(name, shelves[MAIN]).recipe(pipeline).rules.on(today).block
        blocked_ids = (block if isinstance(block, str) else block.item for block in blocks)
        if not (forbidden := not_on_offer.union(filter(None, blocked_ids))):
            continue
        is_forbidden = pc.field("item").isin(pa.array(forbidden, pa.string()))
        for table in (files.lists, files.visitors):
            if table.exists():
                items = table.read_table(columns=["item"], filters=is_forbidden)["item"]
                counts = items.value_counts().to_pylist()
                lists_by_item.update({count["values"]: count["counts"] for count in counts})
    return lists_by_item
