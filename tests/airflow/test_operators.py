"""How a task's failure is retried, shown and notified."""

from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from evenhand.airflow.dags import pipeline_dags
from evenhand.airflow.job import JobResult, Plan
from evenhand.airflow.operators import GateRefusal, check_notifiers, job_error, reporting_failures
from evenhand.airflow.plugin import EvenhandPlugin, with_verdict
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError, root_cause
from tests.support.airflow import file_notifier, write_pipeline

SMTP = "airflow.providers.smtp.notifications.smtp:SmtpNotifier"


def fail(tmp_path, exit_status, error):
    """What Airflow is told of a job that ended so, and what the run's page shows."""
    pipeline = load_pipeline(write_pipeline(tmp_path))
    plan, context = (
        Plan(pipeline=pipeline, id="a", date="2024-01-01", publish=True, force=False),
        {},
    )
    with pytest.raises(AirflowException) as raised, reporting_failures(context):
        raise job_error(JobResult(exit_status=exit_status, error=error), plan)
    return raised.type, context["headline"]


@pytest.mark.parametrize(
    ("exit_status", "kind"), [(1, AirflowException), (2, AirflowFailException), (3, GateRefusal)]
)
def test_only_a_fault_of_the_machine_is_retried(tmp_path, exit_status, kind):
    raised, headline = fail(tmp_path, exit_status, "The cause.")
    assert raised is kind
    assert headline.startswith("The cause.")
    # Only the gate's own verdict can say that forcing would help.
    assert ".force" not in headline


def test_a_long_headline_keeps_its_cause_and_its_remedy(tmp_path):
    error = f"/srv/shop/data/logs/a.csv is empty. {'word ' * 99}Set source.path."
    _, headline = fail(tmp_path, 1, error)
    assert headline.startswith("…/logs/a.csv is empty. word")
    assert headline.endswith("word Set source.path.")
    assert len(headline) <= 250


def test_a_verdict_replaces_the_last_one_in_a_note_and_keeps_what_people_wrote():
    first = with_verdict("Redone after the outage.", "No file at ![a](*.csv).")
    assert first == "Evenhand: No file at !\\[a\\](\\*.csv).\n\nRedone after the outage."
    assert with_verdict(first, "It is live.") == "Evenhand: It is live.\n\nRedone after the outage."
    assert with_verdict(first, None) == "Redone after the outage."
    assert with_verdict("a" * 990, "It is live.") == "a" * 990


def test_a_runs_note_gets_the_headline_that_explains_how_it_ended():
    tasks = [
        SimpleNamespace(task_id=name, state=state, rendered_map_index=f"of {name}")
        for name, state in {"plan": "success", "train": "failed", "publish": "success"}.items()
    ]
    run = SimpleNamespace(dag_id="evenhand_shop", note=None, task_instances=tasks)
    (listener,) = EvenhandPlugin.listeners
    listener.on_dag_run_failed(run)
    assert run.note == "Evenhand: of train"
    listener.on_dag_run_running(run)
    assert run.note == ""
    listener.on_dag_run_success(run)
    assert run.note == "Evenhand: of publish"


def test_the_cause_of_a_spark_error_is_its_innermost():
    wrapped = RuntimeError(
        "An error occurred while calling o71.parquet.\n"
        ": org.apache.spark.SparkException: Job aborted\n\tat a.b\n"
        "Caused by: java.io.IOException: No space left on device\n\tat c.d"
    )
    assert root_cause(wrapped) == "IOException: No space left on device"


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        (["on_failure", "on_refusal"], ["on_failure shop: {{ 6 * 7 }}", "on_refusal shop: No."]),
        (["on_failure"], ["on_failure shop: {{ 6 * 7 }}", "on_failure shop: No."]),
        (["on_refusal"], ["on_refusal shop: No."]),
    ],
)
def test_a_refusal_goes_to_its_own_notifier_if_there_is_one(tmp_path, keys, told):
    inbox = tmp_path / "inbox.txt"
    write_pipeline(tmp_path, schedule={key: file_notifier(inbox, key) for key in keys})
    dags = pipeline_dags(tmp_path)
    (notify,) = dags["evenhand_shop"].get_task("publish").on_failure_callback
    for error in (AirflowException("{{ 6 * 7 }}"), GateRefusal("No.")):
        notify({"dag": dags["evenhand_shop"], "exception": error})
    assert inbox.read_text().splitlines() == told
    assert not any(task.on_failure_callback for task in dags["evenhand_shop.trial"].tasks)


@pytest.mark.parametrize(
    "arguments",
    [
        {"token": "hunter2"},
        {"api_key": 12345},
        {"url": "https://chat.example.com/hunter2"},
        {"headers": {"Authorization": "Bearer hunter2"}},
        {"to": ["smtp://me:hunter2@mail.example.com"]},
        {"endpoint": "https://chat.example.com/send?access_token=hunter2"},
    ],
    ids=str,
)
def test_a_secret_in_a_notifier_is_refused_and_not_repeated(tmp_path, arguments):
    path = write_pipeline(tmp_path, schedule={"on_failure": {"type": SMTP, "arguments": arguments}})
    with pytest.raises(InputError, match="holds a secret") as refusal:
        load_pipeline(path)
    assert "hunter2" not in str(refusal.value)


def test_a_notifier_may_name_a_connection_or_look_a_secret_up(tmp_path):
    arguments = {"slack_webhook_conn_id": "slack", "token": "{{ conn.chat.password }}"}
    path = write_pipeline(
        tmp_path, schedule={"on_failure": {"type": "a:B", "arguments": arguments}}
    )
    assert load_pipeline(path).schedule.on_failure.arguments == arguments


@pytest.mark.parametrize(
    ("notifier", "complaint"),
    [
        ({"type": "no_such_module:Notifier"}, "No module named"),
        ({"type": "pathlib:Path"}, "not an Airflow notifier"),
        ({"type": SMTP, "arguments": {"too": "team@example.com"}}, "'to'"),
    ],
)
def test_a_notifier_that_could_not_be_called_is_found_out_beforehand(tmp_path, notifier, complaint):
    pipeline = load_pipeline(write_pipeline(tmp_path, schedule={"on_refusal": notifier}))
    with pytest.raises(InputError, match=complaint):
        check_notifiers(pipeline)
