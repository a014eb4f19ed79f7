"""Tells an experiment from a run that is meant to go live, when the command does not say."""

import datetime as dt
import os
from pathlib import Path

from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.home import local_home
from evenhand.pipeline.run import Run
from evenhand.publish.stored_config import (
    PATHS,
    changed_settings,
    is_under,
    redacted_config,
    shaping,
)
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location


def is_trial(run: Run) -> bool:
    """Whether the run's lists are kept from going live, whatever the gate says."""
    return not run.publish or bool(trial_settings(run))


def trial_settings(run: Run) -> dict[str, str]:
    """The settings that make the run an experiment, with their values. Empty if it is none.

    Such a setting shapes the lists, differs from the live version's, and comes from `--set` or
    from a file that is not the pipeline's own.
    """
    store = VersionStore(run.root)
    if not run.detect_trial or not (live := store.live()):
        return {}
    has_lists = store.published_for(run.date) is not None
    changed = changed_settings(live.manifest.config, redacted_config(run.pipeline))
    tried = shaping(changed)
    # A script may name each day's own export, so other files are a trial only of a finished date.
    if has_lists:
        tried |= {key: changed[key] for key in PATHS if key in changed}
    if not is_from_another_file(run):
        tried = _overridden(run, tried)
    # A script may move the split along with the date, which leaves the lists as they would be.
    if not has_lists and not any(recipe.has_budget() for recipe in run.pipeline.recipes()):
        return {key: value for key, value in tried.items() if not is_under(key, ["split"])}
    return tried


def first_night_lost(run: Run) -> dt.date | None:
    """An earlier date that has had no lists since a run changed the same settings as this one.

    A person tries settings while the nights go on being published. If instead date after date
    ends as a trial, the experiment is most likely the scheduled job itself.
    """
    store, tried = VersionStore(run.root), trial_settings(run)
    if not tried:
        return None
    live = store.require_published()
    return min(
        (
            date
            for date in store.dates()
            if live.date < date < run.date
            for version in store.versions(date)
            if version.state != "withdrawn"
            and tried.keys()
            <= changed_settings(live.manifest.config, version.manifest.config).keys()
        ),
        default=None,
    )


def what_differs(run: Run) -> dict[str, str]:
    """The settings that name the run in MLflow: those that the lists before it did not have."""
    config = redacted_config(run.pipeline)
    if earlier := VersionStore(run.root).predecessors(run.date):
        return trial_settings(run) | shaping(changed_settings(earlier[0].manifest.config, config))
    return _overridden(run, shaping(changed_settings({}, config)))


def is_from_another_file(run: Run) -> bool:
    """Whether the run's file is none of the pipeline's own, of which at least one exists."""
    own = [file for name in _own_files(run) if (file := local_home().resolve() / name).exists()]
    return bool(run.file and own and not any(map(run.file.samefile, own)))


def remember_file(run: Run) -> None:
    """Records the file of a run that has published as one of the pipeline's own.

    A second file is recorded only if the run was told to publish.
    """
    if run.file and not (run.detect_trial and is_from_another_file(run)):
        # Relative, so that the file is still known when it moves along with the home.
        # A link, such as `current/`, is kept too, since a deployment points it at a new file.
        paths, own = (run.file.resolve(), run.file), _own_files(run)
        names = {os.path.relpath(path, local_home().resolve()) for path in paths}
        if not names.issubset(own):
            _list_of_own_files(run).write_json(sorted(names.union(own)))


def _overridden(run: Run, settings: dict[str, str]) -> dict[str, str]:
    """Those of the settings that the run has from `--set` or a form, and not from its file."""
    if not run.overrides:
        return {}
    keys = _changed_from(run.file, run) if run.file else None
    if keys is None:
        keys = [override.partition("=")[0].strip() for override in run.overrides]
    return {key: value for key, value in settings.items() if is_under(key, keys)}


def _changed_from(file: Path, run: Run) -> list[str] | None:
    """The keys in which the run differs from its file. None if the file alone does not load."""
    try:
        return list(
            changed_settings(redacted_config(load_pipeline(file)), redacted_config(run.pipeline))
        )
    except InputError:
        # The file is complete only with what `--set` adds.
        return None


def _own_files(run: Run) -> list[str]:
    return list(_list_of_own_files(run).read_json()) if _list_of_own_files(run).exists() else []


def _list_of_own_files(run: Run) -> Location:
    return run.root / "pipeline-files.json"
