"""MLflow stores that another version of MLflow wrote, or that cannot be used."""

import sqlite3
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

from evenhand.errors import EvenhandError, InputError
from evenhand.pipeline.run import Run
from evenhand.pipeline.session import start_spark_for
from evenhand.publish.mlflow.backend import sqlite_uri
from evenhand.publish.mlflow.client import open_tracker
from tests.support.publishing import shop


@pytest.fixture
def other_release(home, empty_mlflow_store):
    """The home's store, with an experiment, before this process has opened it."""
    home.mkdir()
    (home / "mlflow.db").write_bytes(empty_mlflow_store.read_bytes())
    with closing(sqlite3.connect(home / "mlflow.db", isolation_level=None)) as database:
        database.execute(
            "INSERT INTO experiments (experiment_id, name, artifact_location, lifecycle_stage) "
            "VALUES (7, 'shop', 'file:///nowhere', 'active')"
        )
        yield database


def test_the_homes_store_is_upgraded_for_a_newer_mlflow(other_release, home):
    command.downgrade(_get_alembic_config(sqlite_uri(home)), "-1")
    with open_tracker(shop()) as tracker:
        assert tracker.experiment == "7"


def test_a_store_of_a_newer_mlflow_is_named_and_left(other_release):
    other_release.execute("UPDATE alembic_version SET version_num = 'tomorrow'")
    with (
        pytest.raises(EvenhandError, match=r"which is unchanged .* newer MLflow"),
        open_tracker(shop()),
    ):
        pass
    assert other_release.execute("SELECT * FROM alembic_version").fetchall() == [("tomorrow",)]


def test_an_upgrade_that_is_killed_without_a_word_is_named(other_release, monkeypatch):
    other_release.execute("UPDATE alembic_version SET version_num = 'tomorrow'")
    killed = subprocess.CompletedProcess([], -9, "", "")
    monkeypatch.setattr(
        "evenhand.publish.mlflow.backend.subprocess", SimpleNamespace(run=lambda *_, **__: killed)
    )
    with pytest.raises(EvenhandError, match="no reason was given"), open_tracker(shop()):
        pass


@pytest.mark.parametrize(
    ("name", "uri"),
    [("MLFLOW_TRACKING_URI", "databricks://team"), ("MLFLOW_REGISTRY_URI", "databricks-uc")],
)
def test_databricks_is_refused_before_spark_starts(monkeypatch, name, uri):
    monkeypatch.setenv(name, uri)
    with pytest.raises(InputError, match=f"{name} names Databricks"):
        start_spark_for(Run(shop(), "a"))
