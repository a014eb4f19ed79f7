"""Keeps the copies of the live version up to date, rolls it back, and removes old versions.

The copies are MLflow's alias and the delivery target. Nothing here needs Spark, and MLflow is
imported only when it is needed.
"""

import datetime as dt
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.home import local_home, pipeline_folder
from evenhand.publish import retention
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.registry import champion_of_other_home
from evenhand.publish.ownership import claim_all_versions, other_home_error
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    holds_live_lists,
    ignoring_outages,
    require_usable_target,
)
from evenhand.publish.versions import Action, VersionStore
from evenhand.spark.tasks import Workers
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.publish.mlflow.client import Tracker


def require_ownership(pipeline: Pipeline, take_over: bool = False) -> None:
    """Raises if MLflow's alias or the delivery target belongs to another home.

    Otherwise, paths that MLflow still has for an earlier place of this home are repointed.
    """
    store = VersionStore(pipeline_folder(pipeline.name))
    if pipeline.delivery:
        require_usable_target(
            pipeline.delivery, store, take_over, pipeline.shelves, pipeline.reasons
        )
    with open_tracker(pipeline) as tracker:
        if not take_over:
            _require_champion(tracker, store)
        tracker.repoint_artifacts()


def sync_targets(
    pipeline: Pipeline,
    dates: set[dt.date],
    take_over: bool = False,
    workers: Workers | None = None,
    on_delivered: Callable[[], None] = lambda: None,
) -> None:
    """Brings the copies in line with what is live, after versions of `dates` came or went.

    MLflow is brought up to date even if the delivery fails, and after `on_delivered` if not.
    """
    from evenhand.publish.mlflow.registry import set_champion_alias
    from evenhand.publish.mlflow.states import sync_run_states

    store = VersionStore(pipeline_folder(pipeline.name))
    withdrawn = store.unsynced_rollbacks()
    try:
        if pipeline.delivery:
            deliver_live_lists(pipeline.delivery, store, take_over, workers)
        on_delivered()
    finally:
        with open_tracker(pipeline) as tracker:
            if not take_over:
                _require_champion(tracker, store)
            set_champion_alias(tracker, store)
            sync_run_states(tracker, store, {*dates, store.require_published().date, *withdrawn})
    store.mark_synced(withdrawn)


class Delivery(NamedTuple):
    action: Action
    # What was found and done, in the past tense.
    sentence: str


def deliver_again(
    pipeline: Pipeline, by: str | None, reason: str | None, take_over: bool = False
) -> Delivery:
    """Brings the target and MLflow in line with the live version, and records who asked."""
    store, target = VersionStore(pipeline_folder(pipeline.name)), pipeline.delivery
    store.require_published()
    # The target's readers need not wait for MLflow. `follow` checks again.
    with ignoring_outages() if target else nullcontext():
        require_ownership(pipeline, take_over)
    if take_over:
        claim_all_versions(store)
    was_behind, live = target_is_behind(pipeline), store.require_published()
    action = Action(kind="deliver", date=live.date, by=by, reason=reason)
    sync_targets(
        pipeline, set(store.dates()), take_over, on_delivered=lambda: action.record(live.files)
    )
    if target is None:
        found = "The pipeline has no delivery target, so only MLflow was brought in line with"
    elif was_behind:
        found = f"{target.title} was refilled, and MLflow brought in line, with"
    else:
        found = f"{target.title} needed no refill. MLflow was brought in line with"
    return Delivery(action, f"{found} the lists of {live.date}.")


def target_is_behind(pipeline: Pipeline) -> bool:
    """Whether the delivery target is seen to lack the live lists. An outage shows nothing."""
    with suppress(EvenhandError):
        return _lacks_live_lists(pipeline)
    return False


def target_warning(pipeline: Pipeline) -> str | None:
    """Returns a warning if the target lacks the live lists, for a run that did not deliver."""
    try:
        if not (pipeline.delivery and _lacks_live_lists(pipeline)):
            return None
    except InputError:
        # A trial needs no address and no rights, and any other run has been stopped for them.
        return None
    except (EvenhandError, OSError) as error:
        return f"The delivery target could not be checked. {error}"
    return f"{pipeline.delivery.title} lacked the live lists; `evenhand deliver` refills it."


def _lacks_live_lists(pipeline: Pipeline) -> bool:
    store = VersionStore(pipeline_folder(pipeline.name))
    live = store.live()
    return bool(live and pipeline.delivery and holds_live_lists(pipeline.delivery, store) is False)


def apply_retention(pipeline: Pipeline, now: dt.datetime, sparing: str | None = None) -> None:
    """Removes what is older than the retention, except the files of the run called `sparing`."""
    store, days = VersionStore(pipeline_folder(pipeline.name)), pipeline.retention.days
    for folder in (store.root / "work", Location.of(local_home()) / pipeline.name / "logs"):
        retention.remove(
            *(old for old in retention.stale(folder, days, now) if old.name != sparing)
        )
    unfinished = {folder.name for folder in (store.root / "work").children()}
    if not (expired := retention.expired_versions(store, days, now, unfinished)):
        return
    from evenhand.publish.mlflow.registry import unregister_model

    with open_tracker(pipeline) as tracker:
        owns_models = champion_of_other_home(tracker, store) is None
        for files in expired:
            if owns_models and (attempt := Attempt.read(files.attempt)):
                unregister_model(tracker, attempt.mlflow_run)
            # The manifest goes first, so that no reader finds half a version.
            retention.remove(files.manifest, files.folder)


def _require_champion(tracker: "Tracker", store: VersionStore) -> None:
    if foreign := champion_of_other_home(tracker, store):
        raise other_home_error(f"The alias champion of MLflow's model {tracker.name}", foreign)
