"""Says what a rollback has brought back with the earlier lists."""

import datetime as dt
import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.home import pipeline_folder
from evenhand.publish.live import require_ownership, sync_targets
from evenhand.publish.stored_config import changed_settings, redacted_config
from evenhand.publish.targets.delivery import ignoring_outages
from evenhand.publish.versions import Action, Version, VersionStore, format_utc


def roll_back(
    pipeline: Pipeline,
    by: str | None = None,
    reason: str | None = None,
    asked_at: dt.datetime | None = None,
) -> Version:
    """Withdraws the live version and returns it, or finishes a rollback that failed half-way.

    A request that may have waited, or may be retried, gives `asked_at`. It then withdraws only
    the version that was live at that time.
    """
    store = VersionStore(pipeline_folder(pipeline.name))
    store.require_published()
    # The store's readers need not wait for MLflow. `follow` checks again.
    with ignoring_outages():
        require_ownership(pipeline)
    withdrawn = store.unfinished_rollback() or _withdraw(store, asked_at)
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


def _withdraw(store: VersionStore, asked_at: dt.datetime | None) -> Version:
    if asked_at is None:
        return store.withdraw_live()
    for version in store.all_versions():
        if any(x.kind == "rollback" and x.at > asked_at for x in version.actions()):
            return version
    if (live := store.require_published().manifest).written > asked_at:
        raise InputError(
            f"Nothing was rolled back, because {live.date} went live at {format_utc(live.written)}, "
            "after the rollback was asked for. To withdraw those lists, roll back again."
        )
    return store.withdraw_live()


NAMED_ITEMS = 5


def rollback_warnings(pipeline: Pipeline) -> list[str]:
    """Says where the lists that are live again break the rules or the stock of today."""
    store = VersionStore(pipeline_folder(pipeline.name))
    live, warnings = store.require_published(), []
    if lists_by_item := _forbidden_entries(pipeline, store, live):
        named = ", ".join(
            f"{item} (on {lists:,} list{'s' * (lists > 1)})"
            for item, lists in lists_by_item.most_common(NAMED_ITEMS)
        )
        others = len(lists_by_item) - NAMED_ITEMS
        warnings.append(
            f"Items that are blocked or not on offer came back: {named}"
            f"{f', and {others:,} more' if others > 0 else ''}."
        )
    changed = changed_settings(live.manifest.config, redacted_config(pipeline))
    if rules := _rule_names(changed):
        warnings.append(
            f"The lists of {live.date} were made before a change to {', '.join(rules)}."
        )
    return warnings


def _rule_names(settings: dict[str, str]) -> list[str]:
    """The rules among the settings, by names such as `rules.block` and `shelves.x.rules.pin`."""
    found = (re.match(r"(shelves\.\w+\.)?rules\.\w+", key) for key in settings)
    return sorted({match[0] for match in found if match})


def _forbidden_entries(pipeline: Pipeline, store: VersionStore, live: Version) -> Counter[str]:
    """Counts the live lists that hold each item which the file or the newest run forbids."""
    newest = next(v for v in store.all_versions() if v.state in ("published", "withdrawn"))
    not_on_offer = set()
    # Versions of release 0.1 do not record which items were on offer.
    if newest.files.exposure.exists():
        barred = newest.files.exposure.read_table(columns=["item"], filters=~pc.field("on_offer"))
        not_on_offer = set(barred["item"].to_pylist())
    today = dt.datetime.now(pipeline.zone).date()
    counts = Counter[str]()
    for name, files in live.files.all_lists().items():
        shelf = pipeline.shelves.get(name)
        blocks = (shelf.recipe(pipeline) if shelf else pipeline).rules.on(today).block
        ids = (block if isinstance(block, str) else block.item for block in blocks)
        if forbidden := not_on_offer.union(filter(None, ids)):
            is_forbidden = pc.field("item").isin(pa.array(forbidden, pa.string()))
            for table in (table for table in (files.lists, files.visitors) if table.exists()):
                entries = table.read_table(columns=["item"], filters=is_forbidden)["item"]
                counts.update(
                    {x["values"]: x["counts"] for x in entries.value_counts().to_pylist()}
                )
    return counts
