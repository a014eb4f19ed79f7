"""Erasing from real servers: PostgreSQL, MLflow with each kind of artifact store, and S3."""

import shutil

import pytest
from mlflow.artifacts import download_artifacts

from evenhand.airflow.local import Processes
from evenhand.errors import EvenhandError
from evenhand.pipeline import attempts
from evenhand.storage import Location
from tests.publish.erasure.support import (
    ANN,
    champion,
    invoke,
    lists_without,
    night,
    old_warning,
    ready,
)
from tests.support.cluster import BARE, start_s3
from tests.support.id_search import holders, holding_tables
from tests.support.mlflow_server import server  # noqa: F401
from tests.support.publishing import shop, store, write_config

pytestmark = pytest.mark.platform

DELIVERY = {"delivery": {"table": "lists"}}


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("s3")
    with Processes(folder / "logs", BARE) as processes:
        variables = start_s3(processes, folder / "data") | {"AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield


def test_a_server_keeps_nothing_in_models_artifacts_or_binned_runs(server, tmp_path):  # noqa: F811
    (client, _), failed = server, ready(3)
    uri = client.tracking_uri
    night(1), night(2)
    attempt = attempts.open_attempt(failed)
    attempts.record_failure(failed, EvenhandError(old_warning(ANN)))
    client.delete_run(attempt.mlflow_run)
    client.delete_run(store().require_published().manifest.mlflow_run)

    def artifacts(name):
        root = client.get_experiment_by_name("shop").artifact_location
        return download_artifacts(root, dst_path=str(tmp_path / name), tracking_uri=uri)

    assert holders(artifacts("before"), ANN)
    assert invoke("forget", write_config(tmp_path), ANN).exception is None
    assert holders(artifacts("after"), ANN) == []
    assert ANN not in str(client.get_run(attempt.mlflow_run).data.tags)
    assert champion(uri) == lists_without(ANN)


def test_a_home_on_s3_keeps_nothing(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENHAND_HOME", "s3://shop/home")
    night(1)
    assert invoke("forget", write_config(tmp_path), ANN).exception is None
    Location.of("s3://shop/home").copy_to(Location.of(tmp_path / "downloaded"))
    assert holders(tmp_path / "downloaded", "u-7")
    assert holders(tmp_path, ANN) == []


def test_postgres_loses_the_user_for_good_once_it_is_back(client, database, home, tmp_path):
    config, everything = write_config(tmp_path, **DELIVERY), "SELECT * FROM lists ORDER BY 1, 3"
    night(1, shop(**DELIVERY)), night(2, shop(**DELIVERY))
    others = [row for row in database.query(everything) if row[0] not in (ANN, "7", "7.0")]
    assert holding_tables(database, ANN) == ["lists", "pg_stats"]

    database.stop()
    error = invoke("forget", config, ANN, "7").exception
    database.start()
    assert "PostgreSQL" in str(error)
    assert holders(home, ANN) == []

    assert "PostgreSQL: 6 recommendations" in invoke("forget", config, ANN, "7").stdout
    assert (holding_tables(database, ANN), database.query(everything)) == ([], others)
    assert invoke("rollback", config).exit_code == 0
    assert (holding_tables(database, ANN), database.query(everything)) == ([], others)


def test_a_copy_of_the_home_leaves_the_shared_table_and_model_to_their_owner(
    client, database, home, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    night(1, shop(**DELIVERY))
    copy, before = shutil.copytree(home, tmp_path / "copy"), holders(home, ANN)
    monkeypatch.setenv("EVENHAND_HOME", str(copy))
    error = invoke("forget", write_config(tmp_path, **DELIVERY), ANN).exception
    assert str(error).count("is another home's") == 2
    assert (holders(copy, ANN), holders(home, ANN)) == ([], before)
    assert "lists" in holding_tables(database, ANN)
