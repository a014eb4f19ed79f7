"""Decides whether a run is a trial, when its command says neither `--publish` nor `--no-publish`.

Trying a setting must not replace the live lists by accident, and a scheduled job must not stop
publishing unnoticed. So a run is a trial only if a setting that shapes the lists differs from the
live version's, and comes from `--set` or from a file that has not published before. A first run,
the same `--set` each night, and an edit of the pipeline's own file all publish.
"""

import datetime as dt
import os
from contextlib import suppress

from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.home import local_home
from evenhand.pipeline.run import Run
from evenhand.publish.stored_config import (
    changed_settings,
    is_under,
    list_affecting_settings,
    redacted_config,
)

INPUT_KEYS = ("source.path", "items.path", "source.table", "items.table")
# In the pipeline's folder: the pipeline files that have published, relative to the home.
KNOWN_FILES = "pipeline-files.json"


def is_trial(run: Run) -> bool:
    """Whether the run's lists are kept from going live, whatever the gate says."""
    return not run.publish or bool(trial_settings(run))


def may_be_trial(run: Run) -> bool:
    """Whether the run is a trial on some date. Before ingest, its own date may be unknown."""
    return not run.publish or bool(_tried_settings(run))


def trial_settings(run: Run) -> dict[str, str]:
    """Returns the settings that make the run a trial, with their values. There may be none."""
    settings = _tried_settings(run)
    if not settings or run.store.published_for(run.date):
        return settings
    # On a date without lists, a script may name that day's own export. It may also move the split
    # along with the date, which changes no list unless a budget depends on it.
    has_budget = any(recipe.has_budget() for recipe in run.pipeline.recipes())
    ignored = INPUT_KEYS if has_budget else (*INPUT_KEYS, "split")
    return {key: value for key, value in settings.items() if not is_under(key, ignored)}


def _tried_settings(run: Run) -> dict[str, str]:
    """Returns what `--set` or another file changes in the live lists' recipe or input."""
    if not run.detect_trial or not (live := run.store.live()):
        return {}
    changed = changed_settings(live.manifest.config, redacted_config(run.pipeline))
    settings = list_affecting_settings(changed) | {
        key: changed[key] for key in INPUT_KEYS if key in changed
    }
    return settings if is_from_another_file(run) else _only_overridden(run, settings)


def earlier_date_left_unpublished(run: Run) -> dt.date | None:
    """Returns the first date after the live one on which a run changed the same settings, if any.

    While a person tries settings, production runs go on being published. If instead date after
    date ends as a trial, the trials most likely come from the scheduled job itself.
    """
    if not (settings := trial_settings(run)):
        return None
    live = run.store.require_published()
    unpublished_dates = (
        date
        for date in run.store.dates()
        if live.date < date < run.date
        for version in run.store.versions(date)
        if version.state != "withdrawn"
        and set(settings) <= set(changed_settings(live.manifest.config, version.manifest.config))
    )
    return min(unpublished_dates, default=None)


def distinguishing_settings(run: Run) -> dict[str, str]:
    """Returns the settings changed since the previous published version, for MLflow's run name."""
    config = redacted_config(run.pipeline)
    if predecessors := run.store.predecessors(run.date):
        changed = changed_settings(predecessors[0].manifest.config, config)
        return trial_settings(run) | list_affecting_settings(changed)
    return _only_overridden(run, list_affecting_settings(changed_settings({}, config)))


def _only_overridden(run: Run, settings: dict[str, str]) -> dict[str, str]:
    """Returns those of the settings that the run has from `--set` or a form, not from its file."""
    if not run.overrides:
        return {}
    keys = [override.partition("=")[0].strip() for override in run.overrides]
    # The file may be incomplete without what `--set` adds. Then all the overrides count.
    with suppress(InputError):
        if run.file:
            file_config = redacted_config(load_pipeline(run.file))
            keys = list(changed_settings(file_config, redacted_config(run.pipeline)))
    return {key: value for key, value in settings.items() if is_under(key, keys)}


def is_from_another_file(run: Run) -> bool:
    """Whether a pipeline file that has published still exists, and the run's is none of those."""
    paths = (local_home().resolve() / name for name in _known_files(run))
    existing = [path for path in paths if path.exists()]
    return bool(run.file and existing and not any(map(run.file.samefile, existing)))


def remember_pipeline_file(run: Run) -> None:
    """Records the file of a run that has published. A second file counts only with `--publish`."""
    if run.file is None or (run.detect_trial and is_from_another_file(run)):
        return
    # Relative, so that the file is still known when it moves along with the home. A link, such as
    # `current/`, is kept beside its target, since a deployment points it at a new file.
    home = local_home().resolve()
    names = {os.path.relpath(path, home) for path in (run.file.resolve(), run.file)}
    if not names.issubset(known := _known_files(run)):
        (run.root / KNOWN_FILES).write_json(sorted(names.union(known)))


def _known_files(run: Run) -> list[str]:
    file = run.root / KNOWN_FILES
    return list(file.read_json()) if file.exists() else []
