"""What each DAG makes of the parameters that reach it."""

import datetime as dt

import pytest

from evenhand.airflow.dags import pipeline_dags
from evenhand.airflow.forms import (
    apply_parameters,
    day_to_force,
    day_to_try,
    filled_in_parameters,
    require_reason,
)
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from tests.support.airflow import write_pipeline
from tests.support.publishing import day, store_version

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
    for act in ("force", "rollback", "deliver"):
        dag = dags[f"evenhand_shop.{act}"]
        assert not dag.timetable.can_be_scheduled
        assert not dag.params.get_param("reason").has_value
        assert [x.name for task in dag.tasks for x in task.outlets] == ["evenhand_shop_lists"]
    assert not any(task.outlets for task in dags["evenhand_shop.trial"].tasks)


def test_the_trial_form_is_typed_and_described(path):
    form = pipeline_dags(path.parent)["evenhand_shop.trial"].params
    assert list(form) == ["k", "strength", "max_ndcg_loss"]
    assert "eta of the prices step" in form.get_param("strength").description
    with pytest.raises(ValueError, match="strength"):
        form["strength"] = "high"


def test_the_trial_form_gives_the_strength_in_use(path):
    def description():
        form = pipeline_dags(path.parent)["evenhand_shop.trial"].params
        return form.get_param("strength").description

    (
        store_version(day(1), budget={"strength": 0.35}),
        store_version(day(2), budget={"strength": 9}, publish=False),
    )
    store_version(day(3), budget={"strength": 8}, gate={"reasons": ["Too few users."]})
    assert "2024-03-01 it chose 0.35" in description()
    write_pipeline(path.parent, rerank=[{"type": "eqnet", "lambda": 12.5}])
    assert "12.5" in description()


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("max_ndcg_loss", 5, "for 5%, write 0.05"),
        ("max_ndcg_loss", 0, "between 0 and 1"),
        ("k", 0, "k: "),
        ("strength", -1, "strength cannot be used"),
    ],
)
def test_a_number_out_of_range_gets_advice_and_no_schema(path, shop, name, value, advice):
    pipeline_dags(path.parent)["evenhand_shop.trial"].params[name] = value
    with pytest.raises(InputError, match=advice):
        apply_parameters(shop, {name: value})


def test_a_trial_of_the_present_moment_is_of_the_logs_last_day():
    now, earlier = dt.datetime.now(dt.UTC), dt.datetime(2024, 1, 10, 12, tzinfo=dt.UTC)
    assert day_to_try(now, now, dt.UTC) is day_to_try(None, now, dt.UTC) is None
    assert day_to_try(earlier, now, dt.UTC) == earlier.date()


@pytest.mark.parametrize(
    "conf",
    [{"publish": False}, {"publish": "false"}, {"force": True}, {"k": 5}, {"strength": 0}],
    ids=str,
)
def test_a_night_that_inherits_parameters_does_not_run(shop, conf):
    with pytest.raises(InputError, match=rf"carries {next(iter(conf))}=.*evenhand_shop\.trial"):
        filled_in_parameters("nightly", shop, conf)


def test_a_night_accepts_parameters_that_change_nothing(shop):
    untouched = {"k": None, "strength": None, "publish": True, "force": False}
    assert (
        filled_in_parameters("nightly", shop, untouched)
        == filled_in_parameters("nightly", shop, None)
        == {}
    )


@pytest.mark.parametrize(
    ("kind", "conf", "complaint"),
    [
        ("trial", None, "No parameters arrived.*Override"),
        ("trial", {}, "No parameters arrived"),
        ("trial", {"k": 5, "publish": True}, "publish is not a parameter"),
        ("trial", {"strenght": 3}, "did you mean strength"),
        ("trial", {"schedule": {"on_failure": {"type": "os:system"}}}, "schedule is not a param"),
        ("force", {"day": "2024-01-10", "reason": "a sale", "k": 5}, "k is not a parameter"),
    ],
)
def test_parameters_that_are_missing_or_out_of_place_are_refused(shop, kind, conf, complaint):
    with pytest.raises(InputError, match=complaint):
        filled_in_parameters(kind, shop, conf)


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
    asked, overrides = apply_parameters(shop, filled_in_parameters("trial", shop, conf))
    assert set(overrides) == expected
    assert asked.model_dump() == load_pipeline(path, overrides).model_dump()


@pytest.mark.parametrize("wrong", [{"strength": 0}, {"strength": 0.1, "max_ndcg_loss": 0.05}])
def test_a_strength_that_the_step_cannot_take_is_refused(shop, wrong):
    with pytest.raises(InputError, match="strength cannot be used"):
        apply_parameters(shop, wrong)


def test_forcing_takes_a_day():
    assert day_to_force({"day": "2024-01-10"}) == dt.date(2024, 1, 10)
    for wrong in ({}, {"day": "yesterday"}):
        with pytest.raises(InputError, match="needs a day"):
            day_to_force(wrong)


@pytest.mark.parametrize("kind", ["force", "rollback"])
def test_forcing_and_rolling_back_take_a_reason_and_are_never_repeated(kind):
    answers = {"reason": " The shop\nwas closed. "}
    assert require_reason(kind, answers, times_cleared=0) == "The shop was closed."
    with pytest.raises(InputError, match="not repeated"):
        require_reason(kind, answers, times_cleared=1)
    for wrong in ({}, {"reason": " "}):
        with pytest.raises(InputError, match="no reason"):
            require_reason(kind, wrong, times_cleared=0)
