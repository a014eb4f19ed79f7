"""Tells an experiment from a run that is meant to go live, when the command does not say."""

import os
from pathlib import Path

from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.home import local_home
from evenhand.runs.run import Run
from evenhand.storage import Location
from evenhand.store.secrets import public_config
from evenhand.store.settings import differences, is_under, shaping
from evenhand.store.versions import Store


def is_trial(run: Run) -> bool:
    """Whether the run's lists are kept from going live, whatever the gate says."""
    return not run.publish or bool(experiment(run))


def experiment(run: Run) -> dict[str, str]:
    """The settings that make the run an experiment, if it is one.

    They shape the lists, they are neither the pipeline file's nor the live version's, and
    publishing them would displace lists that stand.
    """
    store = Store(run.root)
    if not run.unless_experiment or not (live := store.live()):
        return {}
    has_lists = store.standing(run.date) is not None
    if run.date < live.date and not has_lists:
        return {}
    tried = shaping(differences(live.manifest.config, public_config(run.pipeline)))
    if not is_from_another_file(run):
        tried = _overridden(run, tried)
    # A script may move the split along with the date, which leaves the lists as they would be.
    if not has_lists and not any(step.tunes() for step in run.pipeline.rerank):
        return {key: value for key, value in tried.items() if not is_under(key, ["split"])}
    return tried


def what_differs(run: Run) -> dict[str, str]:
    """What sets the run apart from the lists that it would replace or follow, to name it by."""
    config = public_config(run.pipeline)
    if earlier := Store(run.root).predecessors(run.date):
        return shaping(differences(earlier[0].manifest.config, config))
    return _overridden(run, shaping(differences({}, config)))


def is_from_another_file(run: Run) -> bool:
    """Whether the pipeline has a file that it is published from, and this run has another."""
    known = [file for name in _known_files(run) if (file := local_home().resolve() / name).exists()]
    return bool(run.file and known and not any(map(run.file.samefile, known)))


def remember_file(run: Run) -> None:
    """A pipeline's own files are the first that it published from, and any that were asked to."""
    if run.file and not (run.unless_experiment and is_from_another_file(run)):
        # Relative, so that the file is still known when it moves along with the home.
        name = os.path.relpath(run.file.resolve(), local_home().resolve())
        if name not in (known := _known_files(run)):
            _record(run).write_json([*known, name])


def _overridden(run: Run, settings: dict[str, str]) -> dict[str, str]:
    """Those of the settings that the run has from `--set` or a form, and not from its file."""
    if not run.overrides:
        return {}
    keys = _changed_from(run.file, run) if run.file else None
    if keys is None:
        keys = [override.partition("=")[0].strip() for override in run.overrides]
    return {key: value for key, value in settings.items() if is_under(key, keys)}


def _changed_from(file: Path, run: Run) -> list[str] | None:
    try:
        return list(differences(public_config(load_pipeline(file)), public_config(run.pipeline)))
    except InputError:
        # The file is complete only with what `--set` adds.
        return None


def _known_files(run: Run) -> list[str]:
    return list(_record(run).read_json()) if _record(run).exists() else []


def _record(run: Run) -> Location:
    return run.root / "pipeline-files.json"
