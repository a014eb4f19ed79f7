"""Reads the pipeline files of a folder, and what their DAGs' pages say of earlier runs.

A broken file must not make its DAG vanish, since nobody would then hear that the nights have
stopped. So it keeps its name and schedule, and its runs fail with the reason.
"""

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
from evenhand.storage import Location

# The settings that a broken file's DAG needs in order to fail on time, and to notify somebody.
KEYS_KEPT_WHEN_BROKEN = ("name", "timezone", "schedule")
# A top-level key, and the lines that belong to it.
SECTION = re.compile(r"^(\w[\w-]*).*(?:\n(?!\w).*)*", re.MULTILINE)


@dataclass(frozen=True)
class PipelineFile:
    """A pipeline file, which may be broken.

    Attributes:
        path: The file.
        pipeline: Its settings. Those of a broken file have only `KEYS_KEPT_WHEN_BROKEN`.
        problem: Why its runs will fail, if they will.
        name_was_readable: False if the name could not be read from the file as it is now.
    """

    path: Path
    pipeline: Pipeline
    problem: str | None = None
    name_was_readable: bool = True

    @property
    def short_problem(self) -> str | None:
        return self.problem and without_folder(self.problem, self.path)


def without_folder(text: str, path: Path) -> str:
    """Returns the text with the file called by its name alone, for places with little room."""
    return " ".join(text.replace(f"{path.parent}/", "").split())


def read_pipeline_files(folder: Path, home: str) -> Iterator[PipelineFile]:
    """Yields one file for each pipeline's name. YAML files about other things are left out."""
    by_name: dict[str, list[PipelineFile]] = {}
    for path in pipeline_files(folder):
        if file := _read_file(path, home):
            by_name.setdefault(file.pipeline.name, []).append(file)
    for name, files in by_name.items():
        first, *others = [file for file in files if file.name_was_readable] or files
        if others:
            # Either could be the stray copy, and both would publish to the same place.
            clash = f"{first.path} and {others[0].path} are both named {name}"
            first = replace(first, problem=f"{clash}: rename or remove one.")
        yield first


def remember_identity(path: Path, pipeline: Pipeline, home: str) -> None:
    """Stores the file's identity in a local home, for the day when a typo makes it unreadable."""
    identity = pipeline.model_dump(mode="json", include=set(KEYS_KEPT_WHEN_BROKEN))
    Location.of(_identity_file(path, home)).write_json(identity)


def has_run_in_airflow(path: Path, home: str) -> bool:
    return bool(_remembered_identity(path, home))


def checks_log_age(pipeline: Pipeline) -> bool:
    """Whether a night is refused when the log's newest event is old."""
    return pipeline.gate.max_silent_days is not None and pipeline.source.has_times


def last_day_of_stale_log(pipeline: Pipeline, home: str) -> dt.date | None:
    """Returns the newest day with a version, if a log that ends there is too old to run tonight."""
    if not checks_log_age(pipeline):
        return None
    limit = pipeline.gate.max_silent_days or 0
    with suppress(OSError, ValueError):
        for manifest in _manifests(pipeline, home):
            newest = dt.date.fromisoformat(manifest.parent.parent.name)
            yesterday = dt.datetime.now(pipeline.zone).date() - dt.timedelta(days=1)
            return newest if (yesterday - newest).days > limit else None
    return None


def stale_log_notice(pipeline: Pipeline, last_day: dt.date | None) -> str:
    """Warns that an old log stops each night. `last_day` is from `last_day_of_stale_log`."""
    if last_day is None:
        return (
            f"If the log ends over {pipeline.gate.max_silent_days} days ago, a night stops at "
            "ingest and names the date to trigger."
        )
    # Noon in almost any browser's time zone is on the same day in the pipeline's.
    return (
        f"The newest run of {pipeline.name} is for {last_day}. If its log ends there, each night "
        f"will stop at ingest: to run that day, trigger the DAG with the logical date {last_day} "
        "12:00."
    )


def last_budget_choice(pipeline: Pipeline, home: str) -> str:
    """Says which strength the budget chose for the newest day that was published, if any."""
    with suppress(OSError, ValueError, LookupError):
        for file in _manifests(pipeline, home) if pipeline.has_budget() else ():
            manifest = json.loads(file.read_bytes())
            is_published = manifest["publish"] and not manifest["gate"]["reasons"]
            if is_published and (budget := manifest.get("budget")):
                strength = budget["strength"]
                choice = "to switch the step off" if strength is None else f"{strength:.3g}"
                return f"For {manifest['date']} it chose {choice}."
    return ""


def _manifests(pipeline: Pipeline, home: str) -> Iterator[Path]:
    """Yields the manifests in a local home, newest first.

    They are not read through the store, which is too heavy to import while DAGs are parsed. For
    the same reason a home on S3 yields none, and its DAGs do without the hints that come from them.
    """
    for day in sorted(Path(home, pipeline.name, "versions").iterdir(), reverse=True):
        yield from sorted(day.glob("*/manifest.json"), reverse=True)


def _read_file(path: Path, home: str) -> PipelineFile | None:
    try:
        return PipelineFile(path, load_pipeline(path))
    except InputError as error:
        problem = str(error)
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        text = None
    sections = {match[1]: match[0] for match in SECTION.finditer(text or "")}
    identity = _readable_identity(sections)
    name_was_readable = "name" in identity
    remembered = _remembered_identity(path, home)
    if remembered and identity.get("name") in (None, remembered["name"]):
        identity = remembered
    elif text is not None and not _are_mostly_settings(list(sections)):
        return None
    return PipelineFile(path, _stand_in(path, identity), problem, name_was_readable)


def _readable_identity(sections: dict[str, str]) -> dict[str, Any]:
    """Parses each section of a broken file's identity alone, so that a typo hides only one."""
    identity = {}
    for key in KEYS_KEPT_WHEN_BROKEN:
        with suppress(yaml.YAMLError, LookupError, TypeError, ValueError):
            # The base loader leaves a name such as 007 or no as it is written.
            loader = yaml.BaseLoader if key == "name" else yaml.SafeLoader
            identity[key] = yaml.load(sections[key], loader)[key]
    return identity


def _are_mostly_settings(keys: list[str]) -> bool:
    """Tells a broken pipeline file from YAML about other things, by its top-level keys."""
    settings = list(Pipeline.model_fields)
    resembling = [key for key in keys if difflib.get_close_matches(key, settings, cutoff=0.75)]
    return len(resembling) > len(keys) / 2


def _stand_in(path: Path, identity: dict[str, Any]) -> Pipeline:
    """Returns a pipeline with the valid parts of `identity`, named after its file if need be."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", path.stem).strip("_-")[:63] or "pipeline"
    settings: dict[str, Any] = {"name": name, "source": {"path": str(path)}}
    for key, value in identity.items():
        with suppress(ValueError):
            Pipeline.model_validate(settings | {key: value})
            settings[key] = value
    return Pipeline.model_validate(settings)


def _remembered_identity(path: Path, home: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_identity_file(path, home).read_bytes()))
    except (OSError, ValueError):
        return {}


def _identity_file(path: Path, home: str) -> Path:
    """The underscore keeps the folder apart from any pipeline's."""
    return Path(home, "_pipelines", f"{path.name}.json")
