"""The registered model: a version for each attempt that was published, and the alias `champion`."""

import json
import tempfile
from contextlib import ExitStack, suppress
from importlib.metadata import version as installed
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import pyfunc
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from evenhand.publish.files import VersionFiles
from evenhand.publish.mlflow import descriptions
from evenhand.publish.mlflow.client import (
    Tracker,
    artifacts_at,
    ignoring_error,
    on_disk,
    retry_on_conflict,
)
from evenhand.publish.mlflow.runs import (
    DESCRIPTION,
    find_run,
    headlines,
    log_version,
    reopen_run,
    start_attempt_run,
)
from evenhand.publish.ownership import owned_versions
from evenhand.publish.versions import Version, VersionStore
from evenhand.recommend.shelves import MAIN
from evenhand.spark.scratch import private_scratch

ALIAS = "champion"
# Under this name MLflow also finds a run's model as runs:/<run>/model.
MODEL = "model"
# What serves the model, and the package here that has the same version.
_SERVED_WITH = {"mlflow": "mlflow-skinny", "pandas": "pandas", "pyarrow": "pyarrow"}
_NUMBERS = {"rank": "integer", "score": "float"}


def register_model(tracker: Tracker, run_id: str, version: Version) -> ModelVersion:
    if found := _search(tracker, f"run_id = '{run_id}'"):
        return found[0]
    tags = {"date": str(version.date), "version": version.name}
    model = _log_model(tracker, run_id, version, tags)
    with ignoring_error("RESOURCE_ALREADY_EXISTS"):
        tracker.client.create_registered_model(tracker.name)
    registered = tracker.client.create_model_version(
        tracker.name, model.artifact_location, run_id, tags, model_id=model.model_id
    )
    # A server links the two by itself, but a bare database does not.
    link = json.dumps([{"name": tracker.name, "version": registered.version}])
    tracker.client.set_logged_model_tags(model.model_id, {"mlflow.modelVersions": link})
    return registered


def mark_model(tracker: Tracker, run_id: str, state: str, version: Version | None) -> None:
    """Says on the pages of a run's model, if it has one, what has become of its lists."""
    client, tags = tracker.client, state_tags(state, version)
    # Retention may be removing the model.
    with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
        for model in _search(tracker, f"run_id = '{run_id}'"):
            for key, value in tags.items():
                retry_on_conflict(
                    client.set_model_version_tag, tracker.name, model.version, key, value
                )
            date = model.tags["date"]
            text = descriptions.of_version(tracker, model.version, date, state, version)
            client.update_model_version(tracker.name, model.version, text)
        for logged in _logged_models(tracker, run_id):
            about = descriptions.WARNINGS.get(state, "") + descriptions.WHAT
            logged_tags = {"state": state, DESCRIPTION: about}
            retry_on_conflict(client.set_logged_model_tags, logged.model_id, logged_tags)


def state_tags(state: str, version: Version | None) -> dict[str, str]:
    """The tags of a run and its model that change: the state, and who last did what, and why."""
    tags = {}
    for action in version.actions() if version else ():
        tags[f"{action.kind}.by"] = action.by or "unknown"
        tags[f"{action.kind}.reason"] = action.reason or "none given"
        tags[f"{action.kind}.at"] = action.at.isoformat(timespec="seconds")
    return tags | {"state": state}


def model_folders(tracker: Tracker, run_id: str) -> list[str]:
    """The URIs of a run's model files: in a logged model, or as release 0.1 had it, the run's."""
    folders = [model.artifact_location for model in _logged_models(tracker, run_id)]
    run = find_run(tracker, run_id)
    if run and tracker.may_touch(root := run.info.artifact_uri):
        entries = artifacts_at(root, tracker.client.tracking_uri).list_artifacts()
        folders += [f"{root}/{MODEL}" for entry in entries if entry.path == MODEL]
    return list(filter(tracker.may_touch, folders))


def unregister_model(tracker: Tracker, run_id: str) -> None:
    """Removes a run's model and its files. The run keeps its metrics."""
    for model in _search(tracker, f"run_id = '{run_id}'"):
        with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_model_version(tracker.name, model.version)
    for _ in range(3):
        # Another run may be removing the same files.
        with suppress(FileNotFoundError):
            for folder in model_folders(tracker, run_id):
                parent, _slash, name = folder.rpartition("/")
                artifacts_at(parent, tracker.client.tracking_uri).delete_artifacts(name)
            break
    for logged in _logged_models(tracker, run_id):
        with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_logged_model(logged.model_id)


def champion_model(tracker: Tracker) -> ModelVersion | None:
    with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
        if number := tracker.client.get_registered_model(tracker.name).aliases.get(ALIAS):
            return tracker.client.get_model_version(tracker.name, number)
    return None


def set_champion_alias(tracker: Tracker, store: VersionStore) -> None:
    """Points the alias at what is live. Runs can race, so it is checked until the two agree."""
    while live := store.live():
        try:
            model = _model_of(tracker, store, live)
            aliases = tracker.client.get_registered_model(tracker.name).aliases
            if str(aliases.get(ALIAS)) != str(model.version):
                tracker.client.update_registered_model(tracker.name, descriptions.of_model(tracker))
                set_alias = tracker.client.set_registered_model_alias
                retry_on_conflict(set_alias, tracker.name, ALIAS, model.version)
            elif store.live() == live:
                return
        except MlflowException:
            # A version that stopped being live a moment ago may have lost its model.
            if store.live() == live:
                raise


def _model_of(tracker: Tracker, store: VersionStore, version: Version) -> ModelVersion:
    if found := _search(tracker, f"tag.version = '{version.name}'"):
        return found[0]
    # It was deleted, perhaps with its run, or published while another store was in use.
    run_id = version.manifest.mlflow_run
    if not reopen_run(tracker, run_id):
        manifest = version.manifest
        run_id = start_attempt_run(
            tracker, version.date, manifest.config, manifest.by, state="live"
        )
        log_version(tracker, run_id, version, store)
    model = register_model(tracker, run_id, version)
    tracker.client.set_terminated(run_id)
    mark_model(tracker, run_id, "live", version)
    return model


def _log_model(
    tracker: Tracker, run_id: str, version: Version, tags: dict[str, str]
) -> LoggedModel:
    """Logs the version's files as a model. A retry finishes the one that it began."""
    client, files = tracker.client, version.files
    begun = [m for m in _logged_models(tracker, run_id) if tracker.may_touch(m.artifact_location)]
    model = next(iter(begun), None) or client.create_logged_model(
        tracker.experiment, MODEL, run_id, tags, params={"date": tags["date"]}
    )
    parts = [files.lists, files.visitors, files.users, files.items, files.factors, files.shelves]
    with tempfile.TemporaryDirectory(dir=private_scratch()) as folder, ExitStack() as stack:
        pyfunc.save_model(
            f"{folder}/{MODEL}",
            mlflow_model=Model(run_id=run_id, model_id=model.model_id),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={p.name: stack.enter_context(on_disk(p)) for p in parts if p.exists()},
            signature=_signature(files),
            # The snippet that MLflow itself offers needs an example. This one is nobody's id.
            input_example=pd.DataFrame({"user": ["a visitor"]}),
            # Given, because MLflow would otherwise load the model in a subprocess to find out.
            pip_requirements=[f"{name}=={installed(own)}" for name, own in _SERVED_WITH.items()],
            metadata=tags,
        )
        client.log_model_artifacts(model.model_id, f"{folder}/{MODEL}")
    run = client.get_run(run_id)
    outputs = run.outputs.model_outputs if run.outputs else []
    if model.model_id not in {output.model_id for output in outputs}:
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    # The run has these already, so they only fill the model's row in the Models tab.
    final = version.manifest.metrics.get("final", {})
    names = [name.partition("/")[2] for name in headlines(final)]
    time = run.info.start_time
    client.log_batch(run_id, [Metric(n, final[n], time, 0, model.model_id) for n in names])
    return client.finalize_logged_model(model.model_id, "READY")


def _signature(files: VersionFiles) -> ModelSignature:
    """The model's inputs and outputs: a parameter picks a shelf, whose first column is its key."""
    columns = [own.schema().names for own in files.all_lists().values()]
    keys = list(dict.fromkeys(names[0] for names in columns))
    inputs: list[Any] = [ColSpec("string", key, required=len(keys) == 1) for key in keys]
    entry = [ColSpec(_NUMBERS.get(name, "string"), name) for name in columns[0][1:]]
    # MLflow drops a parameter that is not declared, and the main lists would pass for a shelf.
    params = ParamSchema([ParamSpec("shelf", "string", MAIN)])
    return ModelSignature(Schema(inputs), Schema([*inputs, *entry]), params)


def _logged_models(tracker: Tracker, run_id: str) -> list[LoggedModel]:
    query = f"source_run_id = '{run_id}'"
    return list(tracker.client.search_logged_models([tracker.experiment], query))


def _search(tracker: Tracker, condition: str) -> list[ModelVersion]:
    return list(tracker.client.search_model_versions(f"name = '{tracker.name}' AND {condition}"))


def champion_of_other_home(tracker: "Tracker", store: VersionStore) -> str | None:
    """The version that the alias points at, if another home made it."""

    model = champion_model(tracker)
    if model is None or (tracker.is_private and tracker.may_touch(str(model.source))):
        return None
    name = str(model.tags.get("version", model.version))
    return None if name in owned_versions(store) else name
