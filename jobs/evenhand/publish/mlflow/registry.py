"""The registered model, which has a model version for each attempt that was published.

Its alias `champion` points at the live one. In this module, `version` is Evenhand's version, and
`model_version` is its entry in MLflow's registry.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from contextlib import ExitStack, suppress
from importlib.metadata import version as installed_version
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from evenhand.deferred import mlflow, pd
from evenhand.home import private_scratch
from evenhand.metrics.list_stats import LAST_STEP, exposure_sentence
from evenhand.publish.files import VersionFiles
from evenhand.publish.mlflow.client import (
    ArtifactFolder,
    Tracker,
    ignoring_error,
    on_disk,
    retry_on_conflict,
)
from evenhand.publish.mlflow.runs import (
    DESCRIPTION_TAG,
    find_run,
    headline_metrics,
    log_version,
    reopen_run,
    start_attempt_run,
)
from evenhand.publish.ownership import owned_versions
from evenhand.publish.safe_text import escape_markdown
from evenhand.publish.versions import Version, VersionStore
from evenhand.recommend.shelves import MAIN

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel
    from mlflow.entities.model_registry import ModelVersion
    from mlflow.models import ModelSignature

ALIAS = "champion"
# With this name, MLflow also finds a run's model as runs:/<run>/model.
LOGGED_MODEL_NAME = "model"
# The packages that serve the model, each with the installed package whose version it is pinned to.
_REQUIREMENTS = {"mlflow": "mlflow-skinny", "pandas": "pandas", "pyarrow": "pyarrow"}
_NUMERIC_COLUMNS = {"rank": "integer", "score": "float"}


def register_model(tracker: Tracker, run_id: str, version: Version) -> ModelVersion:
    """Logs and registers the version's lists as the run's model, unless the run has one."""
    if existing := _model_versions(tracker, f"run_id = '{run_id}'"):
        return existing[0]
    tags = {"date": str(version.date), "version": version.name}
    logged = _log_model(tracker, run_id, version, tags)
    with ignoring_error("RESOURCE_ALREADY_EXISTS"):
        tracker.client.create_registered_model(tracker.name)
    model_version = tracker.client.create_model_version(
        tracker.name, logged.artifact_location, run_id, tags, model_id=logged.model_id
    )
    # A server links the logged model to its model version by itself, but a bare database does not.
    link = json.dumps([{"name": tracker.name, "version": model_version.version}])
    tracker.client.set_logged_model_tags(logged.model_id, {"mlflow.modelVersions": link})
    return model_version


def unregister_model(tracker: Tracker, run_id: str) -> None:
    """Removes a run's model and the model's files. The run keeps its metrics."""
    for model_version in _model_versions(tracker, f"run_id = '{run_id}'"):
        with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_model_version(tracker.name, model_version.version)
    for _ in range(3):
        # Another run may be removing the same files.
        with suppress(FileNotFoundError):
            for folder in _model_folders(tracker, run_id):
                parent, _slash, name = folder.rpartition("/")
                ArtifactFolder(parent, tracker.client.tracking_uri).delete(PurePosixPath(name))
            break
    for logged in _logged_models(tracker, run_id):
        with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
            tracker.client.delete_logged_model(logged.model_id)


def set_champion_alias(tracker: Tracker, store: VersionStore) -> None:
    """Points the alias at the live version.

    Another run may change either one meanwhile, so this repeats until it sees the two agree.
    """
    client = tracker.client
    while live := store.live():
        try:
            number = _find_or_register(tracker, store, live).version
            if str(client.get_registered_model(tracker.name).aliases.get(ALIAS)) != str(number):
                client.update_registered_model(tracker.name, _model_description(tracker))
                retry_on_conflict(client.set_registered_model_alias, tracker.name, ALIAS, number)
            elif store.live() == live:
                return
        except mlflow.MlflowException:
            # A version that stopped being live a moment ago may have lost its model to retention.
            if store.live() == live:
                raise


def champion_of_other_home(tracker: Tracker, store: VersionStore) -> str | None:
    """Returns the name of the version that the alias points at, if another home made it."""
    champion = None
    with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
        if number := tracker.client.get_registered_model(tracker.name).aliases.get(ALIAS):
            champion = tracker.client.get_model_version(tracker.name, number)
    if champion is None:
        return None
    if tracker.uses_home_store and not tracker.is_in_other_home(str(champion.source)):
        # A copy of a home has its own copy of the store, and so its own alias.
        return None
    name = str(champion.tags.get("version", champion.version))
    return None if name in owned_versions(store) else name


def set_model_state(tracker: Tracker, run_id: str, state: str, version: Version | None) -> None:
    """Tags and describes the run's model, if it has one, with what has become of its lists.

    `version` is None if the run never made one, or if another home did.
    """
    client, name = tracker.client, tracker.name
    # Retention may be removing the model.
    with ignoring_error("RESOURCE_DOES_NOT_EXIST"):
        for model_version in _model_versions(tracker, f"run_id = '{run_id}'"):
            number = model_version.version
            for key, value in state_tags(state, version).items():
                retry_on_conflict(client.set_model_version_tag, name, number, key, value)
            description = _model_version_description(tracker, model_version, state, version)
            client.update_model_version(name, number, description)
        for logged in _logged_models(tracker, run_id):
            tags = {"state": state, DESCRIPTION_TAG: _STATE_WARNINGS.get(state, "") + _ABOUT_MODEL}
            retry_on_conflict(client.set_logged_model_tags, logged.model_id, tags)


def state_tags(state: str, version: Version | None) -> dict[str, str]:
    """Returns the tags of a run and its model that change: the state, and operators' actions."""
    tags = {}
    for action in version.actions() if version else ():
        tags[f"{action.kind}.by"] = action.by or "unknown"
        tags[f"{action.kind}.reason"] = action.reason or "none given"
        tags[f"{action.kind}.at"] = action.at.isoformat(timespec="seconds")
    return tags | {"state": state}


def _find_or_register(tracker: Tracker, store: VersionStore, live: Version) -> ModelVersion:
    if existing := _model_versions(tracker, f"tag.version = '{live.name}'"):
        return existing[0]
    # The model was deleted, perhaps with its run, or was registered in another MLflow store.
    manifest, run_id = live.manifest, live.manifest.mlflow_run
    if not reopen_run(tracker, run_id):
        run_id = start_attempt_run(tracker, live.date, manifest.config, manifest.by, state="live")
        log_version(tracker, run_id, live, store)
    model_version = register_model(tracker, run_id, live)
    tracker.client.set_terminated(run_id)
    set_model_state(tracker, run_id, "live", live)
    return model_version


def _log_model(
    tracker: Tracker, run_id: str, version: Version, tags: dict[str, str]
) -> LoggedModel:
    """Logs the version's files as a model. A retry finishes the model that it began."""
    client = tracker.client
    begun = (
        model
        for model in _logged_models(tracker, run_id)
        if not tracker.is_in_other_home(model.artifact_location)
    )
    logged = next(begun, None) or client.create_logged_model(
        tracker.experiment, LOGGED_MODEL_NAME, run_id, tags, params={"date": tags["date"]}
    )
    with tempfile.TemporaryDirectory(dir=private_scratch()) as scratch:
        folder = f"{scratch}/{LOGGED_MODEL_NAME}"
        _save_model(folder, version.files, run_id, logged.model_id, tags)
        client.log_model_artifacts(logged.model_id, folder)
    run = client.get_run(run_id)
    outputs = run.outputs.model_outputs if run.outputs else []
    if logged.model_id not in {output.model_id for output in outputs}:
        client.log_outputs(run_id, [mlflow.entities.LoggedModelOutput(logged.model_id, 0)])
    # The run has these metrics already. They are repeated for the model's row in the Models tab.
    metrics = [
        mlflow.entities.Metric(
            name.partition("/")[2], value, run.info.start_time, 0, logged.model_id
        )
        for name, value in headline_metrics(version.manifest.metrics.get(LAST_STEP, {})).items()
    ]
    client.log_batch(run_id, metrics)
    return client.finalize_logged_model(logged.model_id, "READY")


def _save_model(
    folder: str, files: VersionFiles, run_id: str, model_id: str, metadata: dict[str, str]
) -> None:
    tables = [files.lists, files.visitors, files.users, files.items, files.factors, files.shelves]
    with ExitStack() as local_copies:
        mlflow.pyfunc.save_model(
            folder,
            mlflow_model=mlflow.models.Model(run_id=run_id, model_id=model_id),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={
                table.name: local_copies.enter_context(on_disk(table))
                for table in tables
                if table.exists()
            },
            signature=_signature(files),
            # The code that MLflow's own page suggests needs an example. This one is nobody's id.
            input_example=pd.DataFrame({"user": ["a visitor"]}),
            # Without these, MLflow would load the model in a subprocess to find them.
            pip_requirements=[
                f"{name}=={installed_version(package)}" for name, package in _REQUIREMENTS.items()
            ],
            metadata=metadata,
        )


def _signature(files: VersionFiles) -> ModelSignature:
    """Returns the model's inputs and outputs. A shelf is looked up by its first column."""
    types = mlflow.types
    columns = [shelf.schema().names for shelf in files.all_lists().values()]
    keys = list(dict.fromkeys(names[0] for names in columns))
    inputs: list[Any] = [types.ColSpec("string", key, required=len(keys) == 1) for key in keys]
    entry = [types.ColSpec(_NUMERIC_COLUMNS.get(name, "string"), name) for name in columns[0][1:]]
    # Even a version without shelves declares this. MLflow drops a parameter that is not declared,
    # so a request for a shelf would get the main lists.
    parameters = types.ParamSchema([types.ParamSpec("shelf", "string", MAIN)])
    return mlflow.models.ModelSignature(
        types.Schema(inputs), types.Schema([*inputs, *entry]), parameters
    )


def _model_folders(tracker: Tracker, run_id: str) -> list[str]:
    """Returns the URIs of the run's model files, unless they lie in another home."""
    folders = [logged.artifact_location for logged in _logged_models(tracker, run_id)]
    # Release 0.1 kept the model among the run's own artifacts.
    run = find_run(tracker, run_id)
    if run and not tracker.is_in_other_home(root := run.info.artifact_uri):
        entries = tracker.client.list_artifacts(run_id)
        folders += [f"{root}/{entry.path}" for entry in entries if entry.path == LOGGED_MODEL_NAME]
    return [folder for folder in folders if not tracker.is_in_other_home(folder)]


def _logged_models(tracker: Tracker, run_id: str) -> list[LoggedModel]:
    query = f"source_run_id = '{run_id}'"
    return list(tracker.client.search_logged_models([tracker.experiment], query))


def _model_versions(tracker: Tracker, condition: str) -> list[ModelVersion]:
    return list(tracker.client.search_model_versions(f"name = '{tracker.name}' AND {condition}"))


# The Markdown on the pages of the model and its versions

_ABOUT_MODEL = (
    "Returns each user's published list, and the visitors' list for an id that it does not know. "
    "It needs MLflow, pandas and PyArrow, and neither Spark nor Evenhand."
)
# The registry's tables show a description's first words as they are, so these have no markup.
_STATE_WARNINGS = {
    "replaced": "Replaced by a later attempt at its date. ",
    "withdrawn": "Withdrawn by a rollback: do not serve it. ",
    "failed": "Never published, because its run did not finish. ",
}
# With more, a description could pass MLflow's limit of 5,000 characters.
_MAX_DESCRIBED_ACTIONS = 3


def _model_description(tracker: Tracker) -> str:
    text = f"The alias {ALIAS} is the live version, which may not be the latest. {_ABOUT_MODEL}"
    return f"{text}\n\n{_example_code(tracker, f'models:/{tracker.name}@{ALIAS}')}"


def _model_version_description(
    tracker: Tracker, model_version: ModelVersion, state: str, version: Version | None
) -> str:
    warning, date = _STATE_WARNINGS.get(state, ""), model_version.tags["date"]
    exposure = exposure_sentence(version.manifest.exposure) if version else ""
    actions = version.actions()[-_MAX_DESCRIBED_ACTIONS:] if version else []
    paragraphs = [
        f"{warning}The lists of {date}. {exposure}".strip(),
        *(escape_markdown(action.sentence) for action in actions),
        _ABOUT_MODEL,
        _example_code(tracker, f"models:/{tracker.name}/{model_version.version}"),
    ]
    return "\n\n".join(paragraphs)


def _example_code(tracker: Tracker, model_uri: str) -> str:
    address = tracker.client.tracking_uri
    # The home's own store is read directly, since the server of `evenhand up` asks for a login.
    if not tracker.uses_home_store:
        address = os.environ.get("EVENHAND_MLFLOW_URL") or address
    has_secret = not address.startswith("sqlite") and re.search(r"[@?]", address)
    connect = (
        "# Set MLFLOW_TRACKING_URI to this store's address first."
        if has_secret
        else f"mlflow.set_tracking_uri({json.dumps(address, ensure_ascii=False)})"
    )
    return f"""\
```python
import mlflow
import pandas as pd

{connect}
model = mlflow.pyfunc.load_model("{model_uri}")
print(model.predict(pd.DataFrame({{"user": ["a visitor"]}})))
```"""
