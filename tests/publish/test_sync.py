"""Forcing, rolling back and delivering again: what each does, says and records."""

import datetime as dt
import json
import re
from dataclasses import replace

import pyarrow as pa
import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.errors import GateError, InputError
from evenhand.publish.manifest import GateVerdict
from evenhand.publish.rollback import roll_back
from tests.support.mlflow_views import all_runs, champion
from tests.support.publishing import (
    day,
    gated_run,
    ingest_result,
    publish_run,
    shop,
    store,
    store_version,
    write_config,
)
from tests.support.redis import items_of

REDIS = {"type": "redis", "prefix": "shop"}


@pytest.fixture
def evenhand(tmp_path, monkeypatch):
    """Runs a command as ann, on a pipeline file with these settings. Returns all that it prints."""
    monkeypatch.setenv("SUDO_USER", "ann")

    def invoke(command, *arguments, **settings):
        line = [command, write_config(tmp_path, **settings), *arguments]
        return CliRunner().invoke(app, line, catch_exceptions=False).output

    return invoke


def newest_model(client):
    return max(client.search_model_versions("name = 'shop'"), key=lambda model: int(model.version))


def test_what_a_run_stores_is_dated_and_never_says_what_is_live(client):
    verdicts = [
        publish_run(gated_run(day(5))).verdict,
        publish_run(gated_run(day(2))).verdict,
        publish_run(gated_run(day(5), publish=False)).verdict,
    ]
    with pytest.raises(GateError) as refusal:
        publish_run(gated_run(day(6), result=ingest_result(day(6), events=1)))
    for verdict in (*verdicts, str(refusal.value)):
        assert not re.search(r"(is|stays) live", verdict)
        assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", verdict)


def test_a_trial_that_the_gate_would_refuse_says_why(client):
    store_version(day(1))
    trial = publish_run(gated_run(day(2), result=ingest_result(day(2), events=1), publish=False))
    assert "events fell from 1,000" in trial.verdict


def test_versions_says_first_what_is_live_and_since_when(evenhand):
    long_ago = dt.datetime(2024, 3, 2, 2, 14, tzinfo=dt.UTC)
    first = store_version(day(1), written=long_ago, exposure={"coverage": 0.305, "aplt": 0.22})
    headline, exposure, *_ = evenhand("versions").splitlines()
    assert all(part in headline for part in ("2024-03-01 is live", first.name, "2024-03-02 02:14"))
    assert "30.5%" in exposure
    store_version(day(2))
    store().withdraw_live()
    printed = evenhand("versions")
    assert f"{store().withdrawal(day(2)).at:%Y-%m-%d %H:%M}" in printed.splitlines()[0]
    assert "evenhand deliver" in printed


def test_forcing_records_who_and_why_in_all_four_places(client, evenhand):
    store_version(day(1))
    run = gated_run(day(2), result=ingest_result(day(2), events=1), force=True)
    outcome = publish_run(replace(run, by="ann", reason="A *quiet* day"))
    manifest = json.loads(store().live().files.manifest.read_bytes())
    assert (manifest["by"], manifest["reason"]) == ("ann", "A *quiet* day")
    for text in (outcome.verdict, evenhand("versions")):
        assert re.search(r"forced by ann at .*A \*quiet\* day", text)
    model = newest_model(client)
    for tags in (client.get_run(outcome.mlflow_run).data.tags, model.tags):
        assert (tags["force.by"], tags["force.reason"]) == ("ann", "A *quiet* day")
    assert r"A \*quiet\* day" in model.description
    assert client.get_run(outcome.mlflow_run).data.tags["forced"] == "true"


def test_a_rollback_records_who_and_why(client, evenhand):
    _, bad = (publish_run(gated_run(day(n))) for n in (1, 2))
    evenhand("rollback", "--reason", "See\x1b https://me:hunter2@tickets.example.com/7\n")
    reason = "See https://***@tickets.example.com/7"
    withdrawn, restored = json.loads(evenhand("versions", "--json"))
    (action,) = withdrawn["actions"]
    assert (action["kind"], action["by"], action["reason"]) == ("rollback", "ann", reason)
    assert (restored["state"], restored["actions"]) == ("live", [])
    assert reason in evenhand("versions")
    for tags in (client.get_run(bad.mlflow_run).data.tags, newest_model(client).tags):
        found = tags["state"], tags["rollback.by"], tags["rollback.reason"]
        assert found == ("withdrawn", "ann", reason)


def test_the_registry_shows_no_markup_for_a_withdrawn_version(client, evenhand):
    publish_run(gated_run(day(1))), publish_run(gated_run(day(2)))
    evenhand("rollback")
    assert newest_model(client).description.startswith("Withdrawn")


def test_too_long_a_reason_is_refused_before_anything_is_done(evenhand):
    store_version(day(1)), store_version(day(2))
    with pytest.raises(InputError, match="shorten it to 500"):
        evenhand("rollback", "--reason", "why " * 200)
    assert store().live().date == day(2)


def test_a_request_that_is_retried_or_doubled_rolls_back_once(client):
    store_version(day(1)), store_version(day(2)), store_version(day(3))
    asked_at = dt.datetime.now(dt.UTC)
    for by in ("ann", "ann", "bob"):
        withdrawn = roll_back(shop(), by, "Dull lists.", asked_at)
    assert (withdrawn.date, store().live().date) == (day(3), day(2))
    assert [action.by for action in withdrawn.actions()] == ["ann", "bob"]


def test_a_request_that_waited_spares_lists_that_went_live_meanwhile(client):
    store_version(day(1)), store_version(day(2))
    asked_at = dt.datetime.now(dt.UTC)
    store_version(day(3))
    with pytest.raises(InputError, match="2024-03-03 went live"):
        roll_back(shop(), "ann", "Dull lists.", asked_at)
    assert store().live().date == day(3)


@pytest.mark.parametrize("block", ["wine", {"item": "wine", "from": "2024-03-02"}], ids=str)
def test_a_rollback_says_that_a_blocked_item_is_back(client, evenhand, block):
    store_version(day(1), "wine"), store_version(day(2))
    printed = evenhand("rollback", rules={"block": [block, "never listed"]})
    assert "wine (on 1 list)" in printed
    assert "rules.block" in printed
    assert "never listed" not in printed


def test_each_rollback_says_what_the_newest_run_had_taken_off_offer(client, evenhand):
    store_version(day(1), "sold out"), store_version(day(2), "fine"), store_version(day(3))
    offer = {"item": ["sold out", "fine", "top"], "on_offer": [False, True, True]}
    store().live().files.exposure.write_table(pa.table(offer))
    assert "Note" not in evenhand("rollback")
    assert "sold out (on 1 list)" in evenhand("rollback")


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"rerank": [{"type": "eqnet", "lambda": 5}, {"type": "fair"}]}, "lambda=5.0 "),
        ({"popularity": {"popcount": {"half_life_days": 3}}}, "half_life_days=3.0 "),
    ],
)
def test_a_trials_name_in_mlflow_starts_with_the_setting_that_differs(client, settings, start):
    usual = {"rerank": [{"type": "eqnet"}, {"type": "fair"}]}
    publish_run(gated_run(day(1), shop(**usual)))
    trial = publish_run(gated_run(day(1), shop(**usual | settings), publish=False))
    assert client.get_run(trial.mlflow_run).info.run_name.startswith(start)


def test_mlflow_leads_with_the_exposure_of_the_published_lists(client):
    for number, coverage in ((1, 0.25), (2, 0.305)):
        exposure = {"coverage": coverage, "aplt": 0.22, "lists": 200}
        result = ingest_result(day(number)).model_copy(update={"exposure": exposure})
        run = client.get_run(publish_run(gated_run(day(number), result=result)).mlflow_run)
    line = client.get_metric_history(run.info.run_id, "exposure/coverage")
    assert sorted(point.value for point in line) == [0.25, 0.305]
    assert run.data.metrics.items() >= {"exposure/coverage": 0.305, "exposure/lists": 200}.items()
    for description in (run.data.tags["mlflow.note.content"], newest_model(client).description):
        assert "30.5%" in description[:60]


def test_deliver_mends_mlflow_and_makes_no_version(client, evenhand):
    first, second = (publish_run(gated_run(day(n))) for n in (1, 2))
    client.set_registered_model_alias("shop", "champion", "1")
    client.set_tag(first.mlflow_run, "state", "withdrawn")
    evenhand("deliver", "--reason", "Somebody moved the alias.")
    assert champion(client) == second.version
    tags = {run.info.run_id: run.data.tags for run in all_runs(client)}
    assert [tags[x.mlflow_run]["state"] for x in (first, second)] == ["published", "live"]
    assert tags[second.mlflow_run]["deliver.by"] == "ann"
    assert len(tags) == len(list(store().all_versions())) == 2
    assert "Somebody moved the alias." in evenhand("versions")


def test_deliver_needs_live_lists(evenhand):
    store_version(day(1), gate=GateVerdict(reasons=["No."]))
    with pytest.raises(InputError, match="no published lists"):
        evenhand("deliver")


@pytest.mark.platform
class TestARedisThatRestartedEmpty:
    @pytest.fixture(autouse=True)
    def emptied(self, client, site):
        publish_run(gated_run(day(1), shop(delivery=REDIS)), "first")
        site.flushall()

    def test_is_refilled_by_deliver(self, evenhand, site):
        assert "Redis was refilled" in evenhand("deliver", delivery=REDIS)
        assert items_of(site, "007") == ["first", "top"]
        assert "no refill" in evenhand("deliver", delivery=REDIS)

    def test_is_noticed_by_a_run_that_stops_early(self, evenhand, tmp_path):
        config = write_config(tmp_path, delivery=REDIS, items={"path": "missing.csv"})
        failed = CliRunner().invoke(app, ["run", config])
        assert isinstance(failed.exception, InputError)
        assert "evenhand deliver" in failed.output
        evenhand("deliver", delivery=REDIS)
        assert "evenhand deliver" not in CliRunner().invoke(app, ["run", config]).output

    def test_is_noticed_and_refilled_by_a_run_that_publishes(self, site):
        (warning,) = publish_run(gated_run(day(2), shop(delivery=REDIS)), "second").warnings
        assert "refilled" in warning
        assert items_of(site, "007") == ["second", "top"]
        assert not publish_run(gated_run(day(3), shop(delivery=REDIS))).warnings
