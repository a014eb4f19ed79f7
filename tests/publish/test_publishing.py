"""Publishing a run: its version, its run and model in MLflow, retries, and retention."""

import datetime as dt
import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlparse

import pytest

from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.pipeline import attempts
from evenhand.pipeline.results import RerankResult
from evenhand.pipeline.stages import publish
from evenhand.publish import sync
from evenhand.publish.manifest import Attempt
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.runs import ChildRun, log_comparison
from evenhand.publish.retention import apply_retention
from evenhand.publish.rollback import roll_back
from evenhand.recommend.budget import Budget
from tests.support.mlflow_views import (
    all_runs,
    champion,
    model_dates,
    model_states,
    nested,
    run_states,
    top_runs,
)
from tests.support.publishing import (
    day,
    gated_run,
    ingest_result,
    publish_run,
    shop,
    store,
    store_version,
)

ONE_RUN = [("2024-03-01", "FINISHED")]


def test_a_run_is_logged_with_a_child_for_each_label(client):
    result = publish_run(gated_run(day(1)))
    run = client.get_run(result.details["mlflow_run"])
    assert top_runs(client) == ONE_RUN
    assert run.data.params.items() >= {"model.factors": "32", "rerank.0.type": "eqnet"}.items()
    wanted = {"ndcg_at_10": 0.1, "counts/events": 1000, "seconds/train": 1.5}
    assert run.data.metrics.items() >= wanted.items()
    assert run.data.metrics["seconds/publish"] > 0
    assert json.loads(run.inputs.dataset_inputs[0].dataset.source) == {"uri": "/logs"}
    artifacts = {entry.path for entry in client.list_artifacts(run.info.run_id)}
    assert artifacts == {"manifest.json", "report.html"}
    steps = {child.info.run_name: child.data for child in nested(client, run.info.run_id)}
    assert set(steps) == {"popular", "base", "1_eqnet", "2_fair"}
    assert all(set(step.metrics) >= {"ndcg_at_10", "aplt_at_10"} for step in steps.values())
    assert sorted(run.data.metrics)[0] == "accuracy/ndcg_at_10"
    assert "rerank.0.type" in steps["1_eqnet"].params
    assert "rerank.1.type" not in steps["1_eqnet"].params
    assert champion(client) == result.details["version"] == store().live().name


def test_the_snippets_on_the_models_pages_run_without_spark_or_the_store(client, home):
    publish_run(gated_run(day(1)), "first")
    publish_run(gated_run(day(2)), "second")
    shutil.rmtree(home / "shop")
    script = """
import contextlib, json, sys
sys.modules["pyspark"] = sys.modules["evenhand"] = None
import mlflow, pandas
mlflow.set_tracking_uri(sys.argv[1])
registry = mlflow.MlflowClient()
for page in (registry.get_model_version("shop", "1"), registry.get_registered_model("shop")):
    mlflow.set_tracking_uri("sqlite:///nowhere.db")
    with contextlib.redirect_stdout(sys.stderr):
        exec(page.description.split("```python")[1].removesuffix("```"))
    assert model.predict(model.input_example)["item"].tolist() == ["top"]
    assert model.metadata.signature.inputs.input_names() == ["user"]
    print(model.predict(pandas.DataFrame({"user": ["new", "7", "007"]})).to_json(orient="values"))
mlflow.pyfunc.load_model(f"runs:/{registry.get_model_version('shop', '1').run_id}/model")
"""
    command = [sys.executable, "-c", script, client.tracking_uri]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=home).stdout
    for line, item in zip(printed.splitlines(), ["first", "second"], strict=True):
        assert json.loads(line) == [
            ["new", "top", 1, 0.25, "popular"],
            ["007", item, 1, 0.5, "model"],
            ["007", "top", 2, 0.25, "popular"],
        ]


@pytest.mark.parametrize("step", ["register_model", "sync_targets"])
@pytest.mark.parametrize("same_id", [True, False], ids=["airflow", "command line"])
def test_a_retry_doubles_nothing(client, monkeypatch, step, same_id):
    real = getattr(publish, step)

    def then_die(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    run = gated_run(day(1))
    with monkeypatch.context() as patch:
        patch.setattr(publish, step, then_die)
        with pytest.raises(KeyboardInterrupt):
            publish_run(run)
    result = publish_run(run if same_id else gated_run(day(1)))
    earlier = [] if same_id else [{"register_model": "failed", "sync_targets": "replaced"}[step]]
    assert model_states(client) == [*earlier, "live"]
    assert sorted(run_states(client).values()) == sorted([*earlier, "live"])
    assert len(nested(client, result.details["mlflow_run"])) == 4
    assert len(client.get_metric_history(result.details["mlflow_run"], "ndcg_at_10")) == 1
    assert champion(client) == result.details["version"] == store().live().name


def test_a_failure_is_recorded_and_its_retry_clears_it(client):
    run = gated_run(day(1))
    attempt = attempts.open_attempt(run)
    (run.artifacts / "quality.json").write_bytes(b"{}")
    (run.artifacts / "report.html").write_bytes(b"Live")
    attempts.record_failure(run, InputError("s3://me:hunter2@logs is empty."))
    failed = client.get_run(attempt.mlflow_run)
    assert (failed.info.status, failed.data.tags["error"]) == ("FAILED", "s3://***@logs is empty.")
    assert (failed.info.run_name, failed.data.params["k"]) == ("2024-03-01 failed", "10")
    assert [entry.path for entry in client.list_artifacts(attempt.mlflow_run)] == ["quality.json"]
    assert attempts.open_attempt(run) == attempt
    publish_run(run)
    assert top_runs(client) == ONE_RUN
    assert "error" not in client.get_run(attempt.mlflow_run).data.tags
    assert Attempt.read(attempts.attempt_file(run.root, run.id)) == attempt


def test_an_overtaken_run_finishes_and_changes_nothing(client):
    slow, quick = gated_run(day(1)), gated_run(day(1))
    attempts.open_attempt(slow)
    winner = publish_run(quick).details["version"]
    publish_run(slow)
    assert store().live().name == champion(client) == winner
    assert top_runs(client) == [("2024-03-01 #2", "FINISHED"), ("2024-03-01 replaced", "FINISHED")]


def test_a_run_whose_date_is_rolled_back_meanwhile_does_not_blame_the_gate(client):
    store_version(day(1)), store_version(day(2))
    run = gated_run(day(2))
    store().withdraw_live()
    with pytest.raises(GateError, match="passed the gate, but was rolled back"):
        publish_run(run)
    assert store().live().date == day(1)


def test_refusals_and_trials_are_rows_of_their_own(client):
    first = publish_run(gated_run(day(1)))
    refused = gated_run(day(1), result=ingest_result(day(1), events=10))
    with pytest.raises(GateError, match=r"events fell from 1,000 .* 2024-03-01 stayed live"):
        publish_run(refused)
    assert refused.summary().details["published"] is False
    assert not publish_run(
        gated_run(
            day(1), shop(model={"type": "svd"}, depth=50, rerank=shop().rerank), publish=False
        )
    ).details["published"]
    assert [version.state for version in store().versions(day(1))] == [
        "trial",
        "refused",
        "published",
    ]
    assert store().live().name == champion(client) == first.details["version"]
    assert model_dates(client) == ["2024-03-01"]
    assert run_states(client) == {
        "2024-03-01": "live",
        "2024-03-01 #2 refused": "refused",
        "model.type=svd depth=50 2024-03-01 #3 trial": "trial",
    }

    # Airflow keeps the run id when a run is cleared with other parameters.
    again = gated_run(
        day(1), result=ingest_result(day(1), events=10), run_id=refused.id, force=True
    )
    forced = publish_run(again, "B")
    assert store().live().name == champion(client) == forced.details["version"]
    assert store().live().manifest.gate.waived
    assert len(store().versions(day(1))) == len(all_runs(client)) == 4
    assert model_states(client) == ["replaced", "live"]

    assert roll_back(shop()).name == forced.details["version"]
    assert store().live().name == champion(client) == first.details["version"]
    assert model_states(client) == ["live", "withdrawn"]
    assert run_states(client)["2024-03-01 #4 withdrawn"] == "withdrawn"
    assert client.get_model_version("shop", "2").description.startswith("Withdrawn by")


def test_the_alias_ignores_a_backfill_and_follows_a_rollback(client):
    newer, older = (publish_run(gated_run(day(n))).details for n in (5, 2))
    assert champion(client) == newer["version"]
    # As the first release left an attempt that had been replaced.
    client.delete_model_version("shop", "2")
    client.delete_run(older["mlflow_run"])
    assert roll_back(shop()).date == day(5)
    assert champion(client) == older["version"]
    assert client.get_run(newer["mlflow_run"]).data.tags["state"] == "withdrawn"
    with pytest.raises(InputError, match="Nothing was published before 2024-03-02"):
        roll_back(shop())


def test_a_failed_rollback_is_finished_by_the_next_and_not_repeated(client, monkeypatch):
    def down(*arguments):
        raise EvenhandError("MLflow is down.")

    # These were never logged to this MLflow store, so the alias needs a model made for it.
    versions = [store_version(day(n)) for n in (1, 2, 3)]
    with monkeypatch.context() as patch:
        patch.setattr(sync, "set_champion_alias", down)
        with pytest.raises(EvenhandError, match="2024-03-03 is withdrawn"):
            roll_back(shop())
    assert roll_back(shop()).date == day(3)
    assert store().live().name == champion(client) == versions[1].name
    assert store().unsynced_rollbacks() == []


def test_nights_form_a_line_and_retention_removes_only_their_models(client, home):
    oldest, _, newest = (publish_run(gated_run(day(n))).details for n in (1, 2, 3))
    model = Path(urlparse(client.get_model_version("shop", "1").source).path)
    assert model_states(client) == ["published", "published", "live"]
    line = client.get_metric_history(newest["mlflow_run"], "accuracy/ndcg_at_10")
    days = [dt.datetime.fromtimestamp(point.timestamp / 1000, dt.UTC).date() for point in line]
    assert sorted(days) == [day(1), day(2), day(3)]
    leftovers = [home / "shop/work/killed/notes.json", home / "shop/logs/killed.log"]
    for file in leftovers:
        file.parent.mkdir(parents=True)
        file.touch()
    now = dt.datetime.now(dt.UTC)
    apply_retention(shop(), now + dt.timedelta(29))
    assert all(path.exists() for path in (model, Path(oldest["lists"]), *leftovers))
    apply_retention(shop(), now + dt.timedelta(31))
    assert not any(path.exists() for path in (model, Path(oldest["lists"]), *leftovers))
    assert model_dates(client) == ["2024-03-02", "2024-03-03"]
    assert len(client.search_logged_models([store().live().manifest.mlflow_experiment])) == 2
    assert client.get_run(oldest["mlflow_run"]).data.metrics["ndcg_at_10"] == 0.1


def test_the_long_tails_line_starts_anew_when_the_tail_is_defined_anew(client):
    publish_run(gated_run(day(1)))
    run_id = publish_run(gated_run(day(2), shop(popularity={"head_share": 0.33}))).details[
        "mlflow_run"
    ]
    names = ("accuracy/ndcg_at_10", "bias/aplt_at_10")
    lines = (client.get_metric_history(run_id, name) for name in names)
    assert list(map(len, lines)) == [2, 1]


def test_no_secret_reaches_the_home(client, home):
    conf = {"spark.driver.extraJavaOptions": "-Dp=hunter2", "spark.driver.memory": "2g"}
    publish_run(gated_run(day(1), shop(spark={"conf": conf})))
    stored = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
    assert b"hunter2" not in stored
    assert store().live().manifest.config["spark"]["conf"]["spark.driver.memory"] == "2g"


def test_a_comparison_is_one_row_and_its_pick_is_marked(client):
    with open_tracker(shop()) as tracker:
        picked = ChildRun("λ=5", {"mrr_at_10": 0.2}, {"weights": {"a@b": 1}}, picked="Widest.")
        results = [picked, ChildRun("λ=9", {})]
        parent = log_comparison(tracker, "compare", {"k": 10}, results, store().root / "none")
    children = {run.info.run_name: run.data for run in nested(client, parent)}
    assert set(children) == {"★ λ=5", "λ=9"}
    pick = children["★ λ=5"]
    assert (pick.metrics, pick.params) == ({"mrr_at_10": 0.2}, {"weights": '{"a@b": 1}'})
    assert pick.tags["picked"] == "Widest."
    assert top_runs(client) == [("compare", "FINISHED")]


def test_the_strength_that_a_budget_chose_is_in_the_manifest_and_in_mlflow(client):
    asked = {"position": 0, "type": "eqnet", "setting": "lambda", "max_ndcg_loss": 0.02}
    budget = Budget(**asked, outcome="chosen", strength=7, validation_users=500)
    chosen = RerankResult(labels=[], chain=[{"type": "eqnet", "lambda": 7}], budget=budget)
    budgeted = shop(rerank=[{"type": "eqnet", "max_ndcg_loss": 0.02}])
    run = client.get_run(
        publish_run(gated_run(day(1), budgeted, reranked=chosen)).details["mlflow_run"]
    )
    assert store().live().manifest.budget["strength"] == 7
    assert (run.data.params["budget.strength"], run.data.tags["budget"]) == (
        "7.0",
        budget.sentence(),
    )
    steps = {step.info.run_name: step.data.params for step in nested(client, run.info.run_id)}
    assert steps["1_eqnet"]["rerank.0.lambda"] == "7.0"
