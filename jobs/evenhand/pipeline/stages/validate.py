"""Checks the run's events with Great Expectations, and stops the run if they fail."""

from pyspark.sql import SparkSession

from evenhand.errors import InputError
from evenhand.ingest.validation import expectations
from evenhand.ingest.validation.data_docs import (
    FOLDER,
    PAGE,
    Json,
    finding_of,
    findings,
    write_data_docs,
)
from evenhand.pipeline.pinned import (
    pinned_event_count,
    pinned_settings,
    read_events,
    read_pinned_item_ids,
)
from evenhand.pipeline.results import CheckResult, ValidationResult
from evenhand.pipeline.run import Run


def validate(spark: SparkSession, run: Run) -> ValidationResult:
    pipeline = run.pipeline
    events, catalogue = read_events(spark, run), read_pinned_item_ids(spark, run)
    view = expectations.checked_view(events, catalogue, pipeline, pinned_settings(run).events)
    expected = pinned_event_count(run)
    checks = expectations.expectations(pipeline, expected, view.columns)
    result = expectations.run_suite(view, pipeline.name, checks)
    result["meta"] |= {"date": str(run.date), "events": expected}
    write_data_docs(run.artifacts, result, run.summary().counts)

    found = findings(result)
    if failures := [finding.sentence for finding in found if finding.outcome == "failed"]:
        raise InputError(
            f"The events did not pass their checks. {' '.join(failures)} "
            f"The details are in {run.artifacts / FOLDER / PAGE}."
        )
    return ValidationResult(
        warnings=[finding.sentence for finding in found if finding.outcome == "warning"],
        quality=[_detail(check, expected) for check in result["results"]],
    )


def _detail(check: Json, events: int) -> CheckResult:
    """A check as `run --json` lists it: its figures, and its finding in words."""
    config, finding = check["expectation_config"], finding_of(check, events)
    return CheckResult(
        check=config["type"],
        column=config["kwargs"].get("column"),
        success=check["success"],
        observed=check["result"].get("observed_value", finding.found),
        severity=config["severity"],
        finding=finding.sentence,
    )
