"""Great Expectations' checks: their verdicts, their words, and what is kept of them."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.settings import ValidationSettings
from evenhand.ingest.validation import expectations
from evenhand.ingest.validation.data_docs import finding_of, render_page, without_user_ids
from evenhand.pipeline.run_input import source_of
from evenhand.pipeline.stages.validate import validate
from tests.ingest.support import HEADER, ingested, write
from tests.report.test_page import Page

MARKUP = "<script>alert(1)</script><img src=x>"


def check(name, severity="critical", **kwargs):
    return {"type": f"expect_{name}", "kwargs": kwargs, "severity": severity}


def kept(run):
    folder = Path(run.artifacts.address, "data_quality")
    return (folder / "result.json").read_text(), (folder / "index.html").read_text()


def jobs_of(spark, name, action):
    spark.sparkContext.setJobGroup(name, name)
    try:
        return action(), len(spark.sparkContext.statusTracker().getJobIdsForGroup(name))
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


def test_a_warning_says_what_it_found_in_few_jobs_and_leaves_the_session_alone(spark, tmp_path):
    items = np.append(np.arange(59_997), [-1, -2, -3])
    log = pd.DataFrame({"user": items % 100, "item": items, "time": 1700000000})
    log.to_parquet(tmp_path / "log.parquet")
    pd.DataFrame({"id": range(200_000)}).to_parquet(tmp_path / "items.parquet")
    listed = {"path": str(tmp_path / "items.parquet")}
    run = ingested(tmp_path / "log.parquet", date="2023-11-14", items=listed).run
    events = source_of(run).events(spark)

    def state():
        return spark.sparkContext.applicationId, spark.sql("set").collect()

    def cached():
        return set(spark.sparkContext._jsc.getPersistentRDDs())

    before, cached_before = state(), cached()
    note, jobs = jobs_of(spark, "validate", lambda: validate(spark, run))
    assert jobs <= 9
    assert state() == before
    # Spark may free what earlier tests left at any time.
    assert cached() <= cached_before
    assert events.count() == 60_000

    (finding,) = note.warnings
    assert re.search(r"items\.path.*0\.005%.*-1, -2, -3.*3 of 60,000", finding)
    page = Page(kept(run)[1])
    assert f"Warning {finding}" in page.text
    assert re.search("2023-11-14 .* 1 warning", page.text)
    assert "Failed" not in page.text


def test_failed_checks_stop_the_run_and_are_all_reported(spark, tmp_path, monkeypatch):
    rows = [
        f"alice,{MARKUP},2024-01-01 09:00,view",
        "bob,A,2024-01-01 10:00,Cart",
        "bob,A,2024-01-01,buy",
    ]
    log = write(tmp_path / "log.csv", f"{HEADER},event", *rows)
    between = {"column": "time", "min_value": "2024-01-01 00:00", "max_value": "2024-01-01 10:00"}
    rows_too = {"result_format": "COMPLETE", "include_unexpected_rows": True}
    failing = [
        check("column_values_to_be_in_set", column="item", value_set=["A"], result_format=rows_too),
        check("column_values_to_be_in_set", column="user", value_set=["bob"]),
        check("column_distinct_values_to_be_in_set", column="user", value_set=["bob"]),
        check("compound_columns_to_be_unique", column_list=["user", "item"]),
    ]
    passing = [
        check("column_values_to_be_between", **between),
        check("column_max_to_be_between", **between),
        check("column_max_to_be_between", **between | {"min_value": None}),
    ]
    weights = {"type_weights": {"view": 1, "cart": 3}}
    settings = {"timezone": "Asia/Tokyo", "validation": {"checks": failing + passing}}
    run = ingested(log, weights, date="2024-01-01", **settings).run
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        with pytest.raises(InputError, match=r"validation\.checks\.1.*index\.html") as caught:
            validate(spark, run)
    time.tzset()

    result, html = kept(run)
    outcomes = {
        found["expectation_config"]["meta"].get("setting"): found["success"]
        for found in json.loads(result)["results"]
    }
    assert [outcomes[f"validation.checks.{n}"] for n in range(7)] == [False] * 4 + [True] * 3
    page = Page(html)
    assert "4 of 12 checks" in page.text
    failed = rf"Failed item [^.]* A\. validation\.checks\.0 [^.]* 1 of 3 .*{re.escape(MARKUP)}"
    assert re.search(failed, page.text)
    assert "missing for 33.3% of events, such as buy." in page.text
    assert not page.tags & {"script", "img", "link"}
    assert not re.search(r"url\(|@import|https?:|src=\"|href=", html)
    assert not re.search("alice|bob", result + html + str(caught.value))


def test_parts_that_lost_rows_fail_validation(spark, tmp_path):
    write(tmp_path / "logs/a.csv", HEADER, "u,A,2024-01-01")
    write(tmp_path / "logs/b.csv", HEADER, "u,A,2024-01-01", "u,B,2024-01-01")
    found = ingested(tmp_path / "logs", date="2024-01-01")
    shutil.copy(*found.parts)
    with pytest.raises(InputError, match=r"must reach the checks\. [24] of 3 arrived"):
        validate(spark, found.run)


def test_a_failure_of_sparks_is_no_verdict_on_the_data(spark, tmp_path):
    found = ingested(write(tmp_path / "log.csv", HEADER, "u,A,2024-01-01"), date="2024-01-01")
    part, whole = found.parts[0], found.parts[0].read_bytes()
    part.write_bytes(whole[:50])
    with pytest.raises(EvenhandError, match=r"Spark failed.*Parquet") as caught:
        validate(spark, found.run)
    assert caught.value.exit_status == 1
    assert not (found.run.artifacts / "data_quality").exists()


def suite_on(events, *checks, **source):
    pipeline = Pipeline(name="x", source={"path": "x"} | source, validation={"checks": checks})
    settings = pipeline.source, "UTC", pipeline.validation
    return expectations.check_events("x", events, events.count(), None, *settings)["results"]


def suite_of(*checks):
    columns = ["user", "item", "time", "value", "type"]
    return expectations.build_suite(columns, 1, True, ValidationSettings(checks=checks), "UTC")


def events_with(spark, value, count=1):
    columns = ["'u' user", "'A' item", "timestamp_seconds(0) time", f"{value} value", "'v' type"]
    return spark.range(count, numPartitions=1).selectExpr(*columns, "false dislike", "'T' title")


def test_a_task_that_fails_under_a_users_check_is_not_that_checks_fault(spark):
    events = events_with(spark, "if(id < 200, 1.0d, raise_error('disk lost'))", count=201)
    with pytest.raises(EvenhandError, match=r"Spark failed.*disk lost") as caught:
        suite_on(events, check("column_max_to_be_between", "warning", column="value", max_value=5))
    assert caught.value.exit_status == 1


def test_a_check_that_cannot_run_is_the_users_mistake(spark, tmp_path):
    checks = [check("column_values_to_match_regex", column="item", regex="(")]
    log = write(tmp_path / "log.csv", HEADER, "u,A,2024-01-01")
    run = ingested(log, date="2024-01-01", validation={"checks": checks}).run
    with pytest.raises(InputError, match=r"\(validation\.checks\.0\)\. It could not run: \w"):
        validate(spark, run)


def test_dislikes_and_titles_can_be_checked_and_are_otherwise_out_of_sight(spark):
    columns = ["user", "item", "time", "value", "type"]
    events = events_with(spark, "1.0d")
    schema = check("table_columns_to_match_ordered_list", column_list=columns)
    assert all(found["success"] for found in suite_on(events, schema))
    named = [
        check("column_proportion_of_non_null_values_to_be_between", column=column, min_value=1)
        for column in ("dislike", "title")
    ]
    assert [found["success"] for found in suite_on(events, *named)] == [True] * 6


def test_a_log_without_times_is_not_said_to_have_them():
    suite = expectations.build_suite(["user"], 1, False, ValidationSettings(), "UTC")
    assert [getattr(each, "column", None) for each in suite] == [None, "user", "item"]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"type": "expect_column_values_to_be_betwen"}, "did you mean .*be_between"),
        (
            {"kwargs": {"column": "Quantity"}},
            "checks see the columns user, item, time, value, type",
        ),
        ({"kwargs": {"column": "value", "min_value": 1, "maximum": 5}}, "maximum"),
        ({"kwargs": {"column": "time", "min_value": "yesterday"}}, "yesterday"),
    ],
)
def test_mistakes_in_a_check(kwargs, message):
    checks = [{"type": "expect_column_values_to_be_between"} | kwargs]
    with pytest.raises(InputError, match=rf"^validation\.checks\.0\..*{message}"):
        suite_of(*checks)


def test_a_time_bound_with_an_offset_keeps_its_instant():
    bound = check("column_max_to_be_between", column="time", min_value="2024-01-02T00:00+09:00")
    assert str(suite_of(bound)[-1].min_value) == "2024-01-01 15:00:00"


def result_of(config, found):
    info = {"raised_exception": False, "exception_traceback": None, "exception_message": None}
    outcome = {"success": False, "result": found, "meta": {}, "exception_info": info}
    return outcome | {"expectation_config": config | {"meta": {}}}


@pytest.mark.parametrize(
    ("config", "observed", "told", "hidden"),
    [
        (
            check("column_values_to_be_between", column="value", max_value=5, mostly=0.9),
            {"element_count": 1200, "unexpected_count": 3, "partial_unexpected_list": [7.0, 7, 9]},
            ["value", "5", "90", "3 of 1,200", "7, 9"],
            [],
        ),
        (
            check("column_unique_value_count_to_be_between", column="user", min_value=500),
            {"observed_value": 412},
            ["user", "500", "412"],
            [],
        ),
        (
            check("column_mean_to_be_between", column="value", max_value=2, description="Cheap"),
            {"observed_value": 3.25},
            ["Cheap", "3.25"],
            ["mean"],
        ),
        (
            check("column_median_to_be_between", column="user", max_value=17850),
            {"observed_value": 17851},
            ["median", "user"],
            ["850", "851"],
        ),
        (
            check("column_values_to_be_in_set", column="item", value_set=list(range(1000))),
            {},
            ["item", "990 more"],
            ["999"],
        ),
        (
            check(
                "column_values_to_not_be_null",
                column="value",
                row_condition='type="buy"',
                condition_parser="spark",
            ),
            {},
            ["value", 'type="buy"'],
            ["PassThrough"],
        ),
    ],
)
def test_a_users_check_is_put_into_words_without_ids(config, observed, told, hidden):
    stored = suite_of(config)[-1].configuration.to_json_dict()
    (result,) = without_user_ids({"results": [result_of(stored, observed)]})["results"]
    sentence = finding_of(result, None).sentence
    assert [text for text in told + hidden if text in sentence] == told


def test_a_stored_result_that_holds_ids_is_cleaned_and_gets_a_page():
    config = check("column_values_to_not_be_in_set", column="user", value_set=["alice"])
    counts = [{"value": "alice", "count": 2}]
    found = {"element_count": 9, "unexpected_count": 2, "partial_unexpected_counts": counts}
    stored = {"suite_name": "shop", "meta": {}, "results": [result_of(config, found)]}
    result = without_user_ids(stored)
    assert without_user_ids(result) == result
    assert "alice" not in json.dumps(result) + render_page(result)
    assert "2 of 9" in render_page(result)
