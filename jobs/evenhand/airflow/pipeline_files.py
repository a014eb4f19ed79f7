"""Finds the pipeline files in a folder, and keeps a broken one's name and schedule."""

import datetime as dt
import difflib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.config.schedule import pipeline_files
from evenhand.errors import InputError

# What a DAG needs of its file in order to fail on time, and to tell somebody.
IDENTITY = ("name", "timezone", "schedule")
# A top-level key, and the lines that belong to it.
SECTION = re.compile(r"^(\w[\w-]*).*(?:\n(?!\w).*)*", re.MULTILINE)


@dataclass(frozen=True)
class PipelineFile:
    """A file and its pipeline. With a `problem`, that is a stand-in with only its `IDENTITY`."""

    path: Path
    pipeline: Pipeline
    problem: str | None = None
    states_its_name: bool = True

    @property
    def short_problem(self) -> str | None:
        return self.problem and without_folder(self.problem, self.path)


def without_folder(text: str, path: Path) -> str:
    """The text with the pipeline file called by its name alone, for places with little room."""
    return " ".join(text.replace(f"{path.parent}/", "").split())


def read_pipeline_files(folder: Path, home: str) -> Iterator[PipelineFile]:
    """One file for each pipeline's name. YAML files about other things are left out."""
    by_name: dict[str, list[PipelineFile]] = {}
    for path in pipeline_files(folder):
        if file := _read(path, home):
            by_name.setdefault(file.pipeline.name, []).append(file)
    for name, files in by_name.items():
        first, *others = [file for file in files if file.states_its_name] or files
        if others:
            # Either could be the stray copy, and both would publish to the same place.
            clash = f"{first.path} and {others[0].path} are both named {name}"
            first = replace(first, problem=f"{clash}: rename or remove one.")
        yield first


def remember_identity(path: Path, pipeline: Pipeline, home: str) -> None:
    """Notes in a local home whose file this is, for the day when a typo makes it unreadable."""
    from evenhand.storage import Location

    identity = pipeline.model_dump(mode="json", include=set(IDENTITY))
    Location.of(_record(path, home)).write_json(identity)


def has_run_in_airflow(path: Path, home: str) -> bool:
    return bool(_remembered(path, home))


def checks_log_age(pipeline: Pipeline) -> bool:
    """Whether a night is refused when the log's newest event is old."""
    return pipeline.gate.max_silent_days is not None and pipeline.source.has_times


def last_day_of_stale_log(pipeline: Pipeline, home: str) -> dt.date | None:
    """The newest day that has a version, if a log that ends there is too old to run tonight."""
    if not checks_log_age(pipeline):
        return None
    limit = pipeline.gate.max_silent_days or 0
    with suppress(OSError, ValueError):
        for manifest in _manifests(pipeline, home):
            newest = dt.date.fromisoformat(manifest.parent.parent.name)
            yesterday = dt.datetime.now(pipeline.zone).date() - dt.timedelta(days=1)
            return newest if (yesterday - newest).days > limit else None
    return None


def last_budget_choice(pipeline: Pipeline, home: str) -> str:
    """Says which strength the budget chose for the newest day that was not a trial, if any."""
    with suppress(OSError, ValueError, LookupError):
        for file in _manifests(pipeline, home) if pipeline.has_budget() else ():
            manifest = json.loads(file.read_bytes())
            if manifest["publish"] and (budget := manifest.get("budget")):
                strength = budget["strength"]
                choice = "to switch the step off" if strength is None else f"{strength:.3g}"
                return f"For {manifest['date']} it chose {choice}."
    return ""


def _manifests(pipeline: Pipeline, home: str) -> Iterator[Path]:
    """The manifests in a local home, newest first.

    They are not read through the store, which is too heavy to import while DAGs are parsed.
    """
    for day in sorted(Path(home, pipeline.name, "versions").iterdir(), reverse=True):
        yield from sorted(day.glob("*/manifest.json"), reverse=True)


def _read(path: Path, home: str) -> PipelineFile | None:
    try:
        return PipelineFile(path, load_pipeline(path))
    except InputError as error:
        problem = str(error)
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        text = None
    sections = {found[1]: found[0] for found in SECTION.finditer(text or "")}
    identity = _still_readable(sections)
    states_its_name = "name" in identity
    known = _remembered(path, home)
    if known and identity.get("name") in (None, known["name"]):
        identity = known
    elif text is not None and not _are_mostly_settings(list(sections)):
        return None
    return PipelineFile(path, _stand_in(path, identity), problem, states_its_name)


def _still_readable(sections: dict[str, str]) -> dict[str, Any]:
    """The `IDENTITY` of a broken file. Each section is parsed alone, so a typo hides only one."""
    identity = {}
    for key in IDENTITY:
        with suppress(yaml.YAMLError, LookupError, TypeError, ValueError):
            # The base loader leaves a name such as 007 or no as it is written.
            loader = yaml.BaseLoader if key == "name" else yaml.SafeLoader
            identity[key] = yaml.load(sections[key], loader)[key]
    return identity


def _are_mostly_settings(keys: list[str]) -> bool:
    settings = list(Pipeline.model_fields)
    ours = [key for key in keys if difflib.get_close_matches(key, settings, cutoff=0.75)]
    return len(ours) > len(keys) / 2


def _stand_in(path: Path, identity: dict[str, Any]) -> Pipeline:
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", path.stem).strip("_-")[:63] or "pipeline"
    settings: dict[str, Any] = {"name": name, "source": {"path": str(path)}}
    for key, value in identity.items():
        with suppress(ValueError):
            Pipeline.model_validate(settings | {key: value})
            settings[key] = value
    return Pipeline.model_validate(settings)


def _remembered(path: Path, home: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_record(path, home).read_bytes()))
    except (OSError, ValueError):
        return {}


def _record(path: Path, home: str) -> Path:
    """Where `remember` writes. The underscore keeps the folder apart from any pipeline's."""
    return Path(home, "_pipelines", f"{path.name}.json")
