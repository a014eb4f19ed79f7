"""Keeps the delivery target and MLflow's `champion` alias equal to the live version.

Both only hold copies. What is live is decided by the versions alone, so a sync that fails can be
repeated at any time, which is what `evenhand deliver` does. Nothing here needs Spark.
"""

import datetime as dt
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.publish.mlflow.client import Tracker, open_tracker
from evenhand.publish.mlflow.registry import champion_of_other_home, set_champion_alias
from evenhand.publish.mlflow.states import sync_run_states
from evenhand.publish.ownership import claim_all_versions, other_home_error
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    holds_live_lists,
    ignoring_outages,
    require_usable_target,
)
from evenhand.publish.versions import Action, VersionStore
from evenhand.spark.tasks import Workers


def sync_targets(
    pipeline: Pipeline,
    dates: set[dt.date],
    take_over: bool = False,
    workers: Workers | None = None,
    on_delivered: Callable[[], None] = lambda: None,
) -> None:
    """Makes the delivery target and MLflow hold the live version.

    MLflow is brought up to date even if the delivery fails.

    Args:
        pipeline: Names the versions, the target and MLflow's experiment.
        dates: The dates whose versions have changed state, and so need new tags in MLflow.
        take_over: Whether to take the target and the alias from another home.
        workers: Spark's executors, if they may share the writing to the target.
        on_delivered: Called once the target holds the lists, before MLflow is told.
    """
    store = VersionStore.of(pipeline)
    rollbacks = store.unsynced_rollbacks()
    try:
        if pipeline.delivery:
            deliver_live_lists(pipeline.delivery, store, take_over, workers)
        on_delivered()
    finally:
        with open_tracker(pipeline) as tracker:
            if not take_over:
                _require_champion_of_this_home(tracker, store)
            set_champion_alias(tracker, store)
            sync_run_states(tracker, store, {*dates, store.require_published().date, *rollbacks})
    store.mark_synced(rollbacks)


def prepare_to_sync(pipeline: Pipeline, take_over: bool = False) -> None:
    """Raises if `sync_targets` would be refused, as when another home owns the target or the alias.

    Otherwise, paths that MLflow still has for an earlier place of this home are repointed.
    """
    store = VersionStore.of(pipeline)
    if target := pipeline.delivery:
        require_usable_target(target, store, take_over, pipeline.shelves, pipeline.reasons)
    with open_tracker(pipeline) as tracker:
        if not take_over:
            _require_champion_of_this_home(tracker, store)
        tracker.repoint_artifacts()


def _require_champion_of_this_home(tracker: Tracker, store: VersionStore) -> None:
    if version := champion_of_other_home(tracker, store):
        raise other_home_error(f"The alias champion of MLflow's model {tracker.name}", version)


class Delivery(NamedTuple):
    action: Action
    # What was found and done, in the past tense.
    sentence: str


def deliver_again(
    pipeline: Pipeline, by: str | None, reason: str | None, take_over: bool = False
) -> Delivery:
    """Syncs the target and MLflow at an operator's request, and records who asked and why."""
    store, target = VersionStore.of(pipeline), pipeline.delivery
    store.require_published()
    # The target's readers need not wait for MLflow to come back. `sync_targets` checks again.
    with ignoring_outages() if target else nullcontext():
        prepare_to_sync(pipeline, take_over)
    if take_over:
        claim_all_versions(store)
    was_behind, live = None, store.require_published()
    with suppress(EvenhandError):
        was_behind = target_is_behind(pipeline)
    action = Action(kind="deliver", date=live.date, by=by, reason=reason)
    record_action = partial(action.record, live.files)
    sync_targets(pipeline, set(store.dates()), take_over, on_delivered=record_action)

    if target is None:
        outcome = "The pipeline has no delivery target, so only MLflow was brought in line with"
    elif was_behind is None:
        outcome = f"{target.title} and MLflow were brought in line with"
    elif was_behind:
        outcome = f"{target.title} was refilled, and MLflow brought in line, with"
    else:
        outcome = f"{target.title} needed no refill. MLflow was brought in line with"
    return Delivery(action, f"{outcome} the lists of {live.date}.")


def target_is_behind(pipeline: Pipeline) -> bool | None:
    """Whether the target lacks the live lists, or None if it cannot tell. An outage raises."""
    store = VersionStore.of(pipeline)
    if not (pipeline.delivery and store.live()):
        return False
    holds = holds_live_lists(pipeline.delivery, store)
    return None if holds is None else not holds


def target_warning(pipeline: Pipeline) -> str | None:
    """Returns a warning if the target lacks the live lists, for a run that did not deliver."""
    try:
        if (target := pipeline.delivery) and target_is_behind(pipeline):
            return f"{target.title} lacked the live lists; `evenhand deliver` refills it."
    except InputError:
        # A trial needs no address and no rights, and any other run has been stopped for them.
        return None
    except (EvenhandError, OSError) as error:
        return f"The delivery target could not be checked. {error}"
    return None
