"""The stage `validate`: checks the events with Great Expectations, and stops if they fail."""

from pyspark.sql import SparkSession

from evenhand.errors import InputError
from evenhand.ingest.validation import data_docs
from evenhand.pipeline.results import ExpectationResult, ValidationResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import read_listed_item_ids, source_of


def validate(spark: SparkSession, run: Run) -> ValidationResult:
    # Great Expectations takes seconds to import, which the jobs of other stages should not pay.
    from evenhand.ingest.validation.expectations import check_events

    pipeline, source = run.pipeline, source_of(run)
    frozen = source.frozen
    result = check_events(
        pipeline.name,
        source.events(spark),
        frozen.events,
        read_listed_item_ids(spark, run),
        frozen.source,
        pipeline.timezone,
        pipeline.validation,
    )
    result["meta"] |= {"date": str(run.date), "events": frozen.events}
    data_docs.write_data_docs(run.artifacts, result, run.summary().counts)

    findings = data_docs.findings(result)
    if failures := [finding.sentence for finding in findings if finding.outcome == "failed"]:
        raise InputError(
            f"The events did not pass their checks. {' '.join(failures)} "
            f"The details are in {run.artifacts / data_docs.FOLDER / data_docs.PAGE}."
        )
    return ValidationResult(
        warnings=[finding.sentence for finding in findings if finding.outcome == "warning"],
        quality=[_check_result(check, frozen.events) for check in result["results"]],
    )


def _check_result(check: data_docs.Json, events: int) -> ExpectationResult:
    """Returns a check as `run --json` lists it: its figures, and its finding in words."""
    config, finding = check["expectation_config"], data_docs.finding_of(check, events)
    return ExpectationResult(
        check=config["type"],
        column=config["kwargs"].get("column"),
        success=check["success"],
        observed=check["result"].get("observed_value", finding.found),
        severity=config["severity"],
        finding=finding.sentence,
    )
