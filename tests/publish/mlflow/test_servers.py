"""A run logs to a real MLflow server, wherever that keeps its artifacts."""

import datetime as dt

import pytest
from mlflow import artifacts

from evenhand.errors import InputError
from evenhand.publish.retention import apply_retention
from evenhand.publish.rollback import roll_back
from tests.support.mlflow_server import server  # noqa: F401
from tests.support.mlflow_views import model_states, served_item
from tests.support.publishing import day, gated_run, publish_run, shop

pytestmark = pytest.mark.platform


def files_under(folder, uri):
    """How many there are. SeaweedFS goes on listing a folder that was emptied."""
    return sum(
        files_under(f"{folder}/{entry.path.rpartition('/')[2]}", uri) if entry.is_dir else 1
        for entry in artifacts.list_artifacts(folder, tracking_uri=uri)
    )


def test_a_server_gets_the_run_and_serves_its_model(server, home, tmp_path, monkeypatch):  # noqa: F811
    client, scheme = server
    uri = client.tracking_uri
    first, *_ = (publish_run(gated_run(day(n)), f"item {n}").details for n in (1, 2, 3))
    assert served_item(uri) == "item 3"
    assert "report.html" in {entry.path for entry in client.list_artifacts(first["mlflow_run"])}
    assert not (home / "mlflow.artifacts").exists()

    oldest = client.get_model_version("shop", "1").source
    assert oldest.startswith(scheme)
    assert files_under(oldest, uri)
    apply_retention(shop(), dt.datetime.now(dt.UTC) + dt.timedelta(31))
    assert not files_under(oldest, uri)

    roll_back(shop())
    assert (served_item(uri), model_states(client)) == ("item 2", ["live", "withdrawn"])

    monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / "laptop"))
    with pytest.raises(InputError, match="belongs to another"):
        publish_run(gated_run(day(4)))
    assert publish_run(gated_run(day(4), publish=False)).details["state"] == "trial"
    assert served_item(uri) == "item 2"
