"""No password reaches a message, a log or a link."""

import pytest

from evenhand.config.load import validated
from evenhand.errors import EvenhandError, InputError
from evenhand.publish.mlflow.backend import mlflow_url
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.safe_text import redact
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
)
from evenhand.publish.targets.postgres import Postgres
from tests.support.ports import free_port
from tests.support.publishing import day, shop, store, store_version


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://me:p@ss@host/a failed", "at http://***@host/a failed"),
        ("s3://key:a/b+c@bucket/logs", "s3://***@bucket/logs"),
        ("https://host/log.csv?sig=abc&x=1 is gone", "https://host/log.csv?*** is gone"),
        (
            "http://localhost:5000/#/models/shop@champion",
            "http://localhost:5000/#/models/shop@champion",
        ),
        ("s3://key:123/b@bucket/logs", "s3://***@bucket/logs"),
        ("s3://bucket/me@home/day=1/?.csv", "s3://bucket/me@home/day=1/?.csv"),
    ],
)
def test_redact(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/shop",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/shop",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/shop",
        "postgresql://me:hunter2/a@127.0.0.1:{port}/shop",
        "host=127.0.0.1 port={port} password=a hunter2",
    ],
)
def test_a_postgres_failure_names_the_variable_and_not_the_password(monkeypatch, address):
    monkeypatch.setenv("EVENHAND_POSTGRES_URL", address.format(port=free_port()))
    store_version(day(1))
    with pytest.raises(EvenhandError, match="EVENHAND_POSTGRES_URL") as caught:
        deliver_live_lists(Postgres(table="lists"), store())
    assert "hunter2" not in str(caught.value)


def test_an_address_in_the_pipeline_file_is_refused_unquoted():
    with pytest.raises(InputError, match="name the environment variable") as caught:
        validated(Postgres, {"table": "lists", "url_env": "postgresql://a:hunter2@b"}, "shop.yaml")
    assert "hunter2" not in str(caught.value)


def test_mlflows_password_is_in_no_message_log_or_link(monkeypatch, capfd, caplog):
    host = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{host}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    with (
        pytest.raises(EvenhandError, match="does not answer") as caught,
        open_tracker(shop()),
    ):
        pass
    assert "hunter2" not in f"{caught.value} {capfd.readouterr()} {caplog.text}"
    assert mlflow_url("1", "a") == f"http://{host}/#/experiments/1/runs/a"
