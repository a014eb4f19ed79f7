"""What each DAG makes of the parameters that reach it."""

import datetime as dt

import pytest

from evenhand.airflow.dags import pipeline_dags
from evenhand.airflow.form import accepted, as_asked, day_to_force
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from tests.platform.support import write_pipeline

BUDGETED = [{"type": "eqnet", "lambda": 10}, {"type": "prices", "max_ndcg_loss": 0.02}]


@pytest.fixture
def path(tmp_path):
    return write_pipeline(tmp_path, k=7, rerank=BUDGETED)


@pytest.fixture
def shop(path):
    return load_pipeline(path)


def test_no_dag_that_publishes_has_a_setting_that_a_backfill_could_drop(path):
    dags = pipeline_dags(path.parent)
    assert list(dags["evenhand_shop"].params) == []
    assert list(dags["evenhand_shop.force"].params) == ["day", "reason"]
    assert not dags["evenhand_shop.force"].timetable.can_be_scheduled
    assert not any(task.outlets for task in dags["evenhand_shop.trial"].tasks)


def test_the_trial_form_is_typed_and_described(path):
    form = pipeline_dags(path.parent)["evenhand_shop.trial"].params
    assert list(form) == ["k", "strength", "max_ndcg_loss"]
    assert "eta of the prices step" in form.get_param("strength").description
    for name, wrong in {"k": 0, "strength": "high", "max_ndcg_loss": 2}.items():
        with pytest.raises(ValueError, match=name):
            form[name] = wrong


@pytest.mark.parametrize(
    "conf",
    [{"publish": False}, {"publish": "false"}, {"force": True}, {"k": 5}, {"strength": 0}],
    ids=str,
)
def test_a_night_that_inherits_parameters_does_not_run(shop, conf):
    with pytest.raises(InputError, match=rf"carries {next(iter(conf))}=.*evenhand_shop\.trial"):
        accepted("nightly", shop, conf)


def test_a_night_accepts_parameters_that_change_nothing(shop):
    untouched = {"k": None, "strength": None, "publish": True, "force": False}
    assert accepted("nightly", shop, untouched) == accepted("nightly", shop, None) == {}


@pytest.mark.parametrize(
    ("purpose", "conf", "complaint"),
    [
        ("trial", None, "No parameters arrived.*Override"),
        ("trial", {}, "No parameters arrived"),
        ("trial", {"k": 5, "publish": True}, "publish is not a parameter"),
        ("trial", {"strenght": 3}, "did you mean strength"),
        ("trial", {"schedule": {"on_failure": {"type": "os:system"}}}, "schedule is not a param"),
        ("force", {"day": "2024-01-10", "reason": "a sale", "k": 5}, "k is not a parameter"),
    ],
)
def test_parameters_that_are_missing_or_out_of_place_are_refused(shop, purpose, conf, complaint):
    with pytest.raises(InputError, match=complaint):
        accepted(purpose, shop, conf)


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ({"k": None, "strength": None}, set()),
        ({"publish": False}, set()),
        ({"k": 5, "strength": 0.1}, {"k=5", "rerank.1.eta=0.1", "rerank.1.max_ndcg_loss=null"}),
        ({"max_ndcg_loss": 0.05}, {"rerank.1.max_ndcg_loss=0.05"}),
    ],
)
def test_a_trials_answers_do_what_the_same_overrides_do(path, shop, conf, expected):
    asked, overrides = as_asked(shop, accepted("trial", shop, conf))
    assert set(overrides) == expected
    assert asked.model_dump() == load_pipeline(path, overrides).model_dump()


@pytest.mark.parametrize("wrong", [{"strength": 0}, {"strength": 0.1, "max_ndcg_loss": 0.05}])
def test_a_strength_that_the_step_cannot_take_is_refused(shop, wrong):
    with pytest.raises(InputError, match="strength cannot be used"):
        as_asked(shop, wrong)


def test_forcing_takes_a_day_and_a_reason_and_is_never_repeated():
    answers = {"day": "2024-01-10", "reason": "The shop was closed."}
    assert day_to_force(answers, times_cleared=0) == dt.date(2024, 1, 10)
    with pytest.raises(InputError, match="not repeated"):
        day_to_force(answers, times_cleared=1)
    for wrong in ({}, answers | {"reason": " "}, answers | {"day": "yesterday"}):
        with pytest.raises(InputError, match="needs a day"):
            day_to_force(wrong, times_cleared=0)
