"""Keeps the copies of the live version up to date, rolls it back, and removes old versions.

The copies are MLflow's alias and the delivery target. Nothing here needs Spark, and MLflow is
imported only when it is needed.
"""

import datetime as dt
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

from evenhand.config.delivery import ignoring_outages
from evenhand.config.pipeline import Pipeline
from evenhand.config.publishing import Retention
from evenhand.errors import EvenhandError, InputError
from evenhand.home import local_home, pipeline_folder
from evenhand.pipeline.attempts import open_tracker
from evenhand.pipeline.run import Run
from evenhand.pipeline.trials import is_from_another_file
from evenhand.publish import retention
from evenhand.publish.manifest import Attempt
from evenhand.publish.ownership import claim_all_versions, other_home_error, owned_versions
from evenhand.publish.versions import Version, VersionStore
from evenhand.spark.workers import Workers
from evenhand.storage import Location
from evenhand.store.actions import Action, format_utc

if TYPE_CHECKING:
    from evenhand.publish.mlflow.client import Tracker


def require_ownership(pipeline: Pipeline, take_over: bool = False) -> None:
    """Raises if MLflow's alias or the delivery target belongs to another home.

    Otherwise, paths that MLflow still has for an earlier place of this home are repointed.
    """
    store = VersionStore(pipeline_folder(pipeline))
    if pipeline.delivery:
        pipeline.delivery.require_extra()
        pipeline.delivery.require_usable(store, take_over, pipeline.shelves, pipeline.reasons)
    with open_tracker(pipeline) as tracker:
        if not take_over:
            _require_champion(tracker, store)
        tracker.repoint_artifacts()


def champion_of_other_home(tracker: "Tracker", store: VersionStore) -> str | None:
    """The version that the alias points at, if another home made it."""
    from evenhand.publish.mlflow.registry import champion_model

    model = champion_model(tracker)
    if model is None or (tracker.is_private and tracker.may_touch(str(model.source))):
        return None
    name = str(model.tags.get("version", model.version))
    return None if name in owned_versions(store) else name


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

    store = VersionStore(pipeline_folder(pipeline))
    withdrawn = store.unsynced_rollbacks()
    try:
        if pipeline.delivery:
            pipeline.delivery.deliver(store, take_over, workers)
        on_delivered()
    finally:
        with open_tracker(pipeline) as tracker:
            if not take_over:
                _require_champion(tracker, store)
            set_champion_alias(tracker, store)
            sync_run_states(tracker, store, {*dates, store.require_published().date, *withdrawn})
    store.mark_synced(withdrawn)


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
    store = VersionStore(pipeline_folder(pipeline))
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


class Delivery(NamedTuple):
    action: Action
    # What was found and done, in the past tense.
    sentence: str


def deliver_again(
    pipeline: Pipeline, by: str | None, reason: str | None, take_over: bool = False
) -> Delivery:
    """Brings the target and MLflow in line with the live version, and records who asked."""
    store, target = VersionStore(pipeline_folder(pipeline)), pipeline.delivery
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
    store = VersionStore(pipeline_folder(pipeline))
    live = store.live()
    return bool(live and pipeline.delivery and not pipeline.delivery.holds(store, live))


def remove_expired(run: Run) -> list[str]:
    """Removes what has expired. A failure is only returned as a warning: no lists depend on it."""
    try:
        pipeline = run.pipeline
        if is_from_another_file(run) and (live := VersionStore(run.root).live()):
            # A file made for an experiment has no say in how long production's versions stay.
            days = max(pipeline.retention.days, live.manifest.config["retention"]["days"])
            pipeline = pipeline.model_copy(update={"retention": Retention(days=days)})
        apply_retention(pipeline, dt.datetime.now(dt.UTC), sparing=run.id)
    except (EvenhandError, OSError) as error:
        return [f"Old versions were not removed: {error}"]
    return []


def apply_retention(pipeline: Pipeline, now: dt.datetime, sparing: str | None = None) -> None:
    """Removes what is older than the retention, except the files of the run called `sparing`."""
    store, days = VersionStore(pipeline_folder(pipeline)), pipeline.retention.days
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
