"""`evenhand forget` on a home with every kind of version, and its own MLflow store."""

import json

import pytest
from mlflow.entities import ViewType

from evenhand.errors import EvenhandError
from evenhand.ingest.erased import ErasedUsers
from evenhand.pipeline import attempts
from evenhand.pipeline.erasure_guard import StaleAfterErasureError, guard_against_erasure
from evenhand.pipeline.stages.publish import publish_version
from evenhand.publish.erasure.forget import forget
from evenhand.publish.files import VersionFiles
from evenhand.storage import Location
from tests.publish.erasure.support import (
    ANN,
    champion,
    invoke,
    lists_without,
    night,
    old_warning,
    ready,
    write_files,
)
from tests.support.id_search import files_under, holders
from tests.support.ports import free_port
from tests.support.publishing import shop, store, write_config


def test_users_are_found_nowhere_afterwards_and_nothing_brings_them_back(client, home, tmp_path):
    config = write_config(tmp_path)
    night(1), night(2), night(2, publish=False)
    failed = ready(3)
    attempt = attempts.open_attempt(failed)
    write_files(store().files(attempt))
    write_files(VersionFiles(failed.work))
    attempts.record_failure(failed, EvenhandError(old_warning(ANN)))
    client.delete_run(attempt.mlflow_run)
    write_files(VersionFiles(store().root / "comparisons" / "first"))
    for log in ("shop/logs/first.log", "_airflow/logs/dag_id=shop/attempt=1.log"):
        Location.of(home / log).write_bytes(json.dumps({"event": old_warning(ANN)}).encode())
    another_pipeline = VersionFiles(Location.of(home / "films" / "versions" / "2024-03-01" / "1"))
    write_files(another_pipeline)
    untouched = files_under(home / "films")
    places = {name.split("/")[name.startswith("shop/")] for name in holders(home, ANN)}
    assert places >= {"versions", "work", "comparisons", "logs", "mlflow.db", "mlflow.artifacts"}

    done = invoke("forget", config, ANN, "7")
    assert (done.exit_code, done.exception) == (0, None)
    assert "Versions: 12 factor rows, 24 recommendations, 12 user records" in done.stdout
    assert [name for name in holders(home, ANN) if not name.startswith("films/")] == []
    assert files_under(home / "films") == untouched
    [binned] = client.search_runs([attempt.mlflow_experiment], run_view_type=ViewType.DELETED_ONLY)
    assert binned.data.tags["error"] == old_warning("*")
    assert champion(client.tracking_uri) == lists_without(ANN, "7", "7.0")
    assert invoke("rollback", config).exit_code == 0
    assert champion(client.tracking_uri) == lists_without(ANN, "7", "7.0")

    before = files_under(home / "shop")
    assert "Found nothing to remove." in invoke("forget", config, ANN, "7").stdout
    assert files_under(home / "shop") == before


def test_services_that_are_down_are_named_after_all_else_is_done(
    client, home, tmp_path, monkeypatch
):
    night(1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("EVENHAND_POSTGRES_URL", f"postgresql://a:hunter2@127.0.0.1:{free_port()}/b")
    error = invoke("forget", write_config(tmp_path, delivery={"table": "lists"}), ANN).exception
    assert type(error) is EvenhandError
    advice, postgres, mlflow = str(error).splitlines()
    assert "Repeat this command" in advice
    assert "PostgreSQL" in postgres
    assert "hunter2" not in postgres
    assert "does not answer" in mlflow
    assert holders(home, ANN) == []


def test_a_run_that_read_the_log_before_the_erasure_publishes_nothing(client, home):
    run = ready(1)

    def overtaken(files):
        forget(shop(), [ANN])
        write_files(files)

    with pytest.raises(StaleAfterErasureError), guard_against_erasure(run, begins=True):
        publish_version(run, overtaken)
    assert store().live() is None
    assert holders(home, ANN) == []
    with pytest.raises(StaleAfterErasureError), guard_against_erasure(run):
        pytest.fail("A retry of the step began.")


def test_a_run_overtaken_at_its_very_end_cleans_what_it_published(client, home):
    run = ready(1)
    with guard_against_erasure(run, begins=True):
        publish_version(run, write_files)
        # As if `forget` had looked everywhere just before each file arrived.
        ErasedUsers.record(run.root, [ANN])
    assert holders(home, ANN) == []
    assert champion(client.tracking_uri) == lists_without(ANN)


def test_a_repeat_leaves_alone_a_run_that_began_after_the_erasure(home):
    forget(shop(), [ANN])
    run = ready(1)
    with guard_against_erasure(run, begins=True):
        (run.work / "users" / "half-written.parquet").write_bytes(b"PAR1")
        before = files_under(run.work.path)
        forget(shop(), [ANN])
    with guard_against_erasure(run):
        assert files_under(run.work.path) == before


def test_likely_mistakes_are_pointed_out(client, tmp_path):
    night(1)
    config = write_config(tmp_path, source={"path": "logs", "filter": "user <> 'ann'"})
    notes = " ".join(invoke("forget", config, "17", "ann").stderr.split())
    assert "source.filter seems to name" in notes
    assert "No version held the ids at positions 2." in notes
    assert "empty" in str(invoke("forget", config, "").exception)
