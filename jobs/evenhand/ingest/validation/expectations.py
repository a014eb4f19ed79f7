"""Checks a run's events with Great Expectations: a few built-in checks, and the user's own."""

import datetime as dt
import difflib
import logging
import re
from string import Template
from typing import Any
from zoneinfo import ZoneInfo

import great_expectations as gx
from great_expectations import expectations as gxe
from great_expectations.expectations import Expectation
from great_expectations.expectations.row_conditions import PassThroughCondition
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.settings import CheckSettings, SourceSettings, ValidationSettings
from evenhand.ingest.validation.data_docs import (
    EXAMPLES,
    UNKNOWN_ITEM,
    UNKNOWN_TYPE,
    Json,
    exception_of,
    safe_arguments,
    setting_of,
    without_user_ids,
)

# Checks see these columns only if one of them names the column, since caching them is expensive.
ON_REQUEST = ("dislike", "title", "basket")
# A check that raised is tried again on this many events, to tell a mistake from a breakdown.
PROBE_EVENTS = 100
# A check whose arguments are longer than this is not put into a sentence, which would list them.
MAX_DESCRIBED_CHARACTERS = 300


def check_events(
    name: str,
    events: DataFrame,
    expected_count: int,
    listed_items: DataFrame | None,
    source: SourceSettings,
    zone: str,
    validation: ValidationSettings,
) -> Json:
    """Runs all checks, and returns Great Expectations' result `without_user_ids`.

    Args:
        name: The suite's name.
        events: The run's events.
        expected_count: How many events ingest counted.
        listed_items: The column `id` of the items file, if there is one.
        source: The pipeline's `source`, completed with what was recognised.
        zone: The pipeline's time zone, in which checks see the times.

    Raises:
        InputError: A check is not valid.
        EvenhandError: Spark failed, which says nothing about the events.
    """
    view = _checked_view(events, listed_items, source, zone, validation)
    suite = build_suite(view.columns, expected_count, source.has_times, validation, zone)
    result = _validate(view, name, suite)
    _raise_if_spark_failed(view, suite, result)
    for check in result["results"]:
        column = check["expectation_config"]["kwargs"].get("column")
        is_about_unknown = column in (UNKNOWN_ITEM, UNKNOWN_TYPE) and not setting_of(check)
        if is_about_unknown and check["result"]["observed_value"]:
            examples = view.select(column).dropna().distinct().orderBy(column).take(EXAMPLES)
            check["result"]["partial_unexpected_list"] = [row[0] for row in examples]
    return without_user_ids(result)


def _checked_view(
    events: DataFrame,
    listed_items: DataFrame | None,
    source: SourceSettings,
    zone: str,
    validation: ValidationSettings,
) -> DataFrame:
    """Returns the events as checks see them, with columns that mark unknown items and types."""
    words = re.findall(r"\w+", str([check.kwargs for check in validation.checks]).lower())
    view = events.drop(*(column for column in ON_REQUEST if column not in words))
    # Converting takes longer than all built-in checks, which only ask whether there is a time.
    if validation.checks:
        view = view.withColumn("time", F.from_utc_timestamp("time", zone).cast("timestamp_ntz"))
    if source.type_weights:
        # These are not trained on, and so need no weight.
        unweighted = (*source.events.shown, *source.events.dislike) if source.events else ()
        known = [name.lower() for name in (*source.type_weights, *unweighted)]
        is_known = F.lower(F.trim("type")).isin(known)
        view = view.withColumn(UNKNOWN_TYPE, F.when(~is_known, F.col("type")))
    if listed_items is not None:
        joined = view.join(F.broadcast(listed_items), F.col("item") == F.col("id"), "left")
        view = joined.withColumn(UNKNOWN_ITEM, F.when(F.isnull("id"), F.col("item"))).drop("id")
    return view


def build_suite(
    columns: list[str],
    expected_count: int,
    has_times: bool,
    validation: ValidationSettings,
    zone: str,
) -> list[Expectation]:
    """Returns the built-in checks, and then the user's, for events with these columns."""
    required = ["user", "item", "time"] if has_times else ["user", "item"]
    # These are aggregates, which Great Expectations computes together and without caching.
    filled = gxe.ExpectColumnProportionOfNonNullValuesToBeBetween
    suite: list[Expectation] = [
        gxe.ExpectTableRowCountToEqual(value=expected_count),
        *(filled(column=column, min_value=1) for column in required),
    ]
    for column, limit in {UNKNOWN_ITEM: validation.max_unknown_items, UNKNOWN_TYPE: None}.items():
        if column in columns:
            severity: Any = "warning" if limit is None else "critical"
            suite.append(filled(column=column, max_value=limit or 0, severity=severity))
    return suite + [
        _expectation(check, f"validation.checks.{position}", columns, zone)
        for position, check in enumerate(validation.checks)
    ]


def _expectation(check: CheckSettings, setting: str, columns: list[str], zone: str) -> Expectation:
    """Builds one of the user's checks. `setting` is its key in the pipeline file."""
    classes = {
        each.expectation_type: each
        for each in vars(gxe).values()
        # An abstract class has an empty name.
        if isinstance(each, type) and issubclass(each, Expectation) and each.expectation_type
    }
    if check.type not in classes:
        close = difflib.get_close_matches(check.type, classes, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise InputError(f"{setting}.type: Great Expectations has no {check.type}{hint}.")
    if check.kwargs.get("column", "user") not in columns:
        raise InputError(
            f"{setting}.kwargs.column is {check.kwargs['column']}, but checks see the columns "
            f"{', '.join(dict.fromkeys([*columns, *ON_REQUEST]))}."
        )
    try:
        kwargs = _with_parsed_times(check, classes[check.type], zone)
        arguments = {"severity": check.severity, **kwargs}
        arguments["meta"] = {**arguments.get("meta", {}), "setting": setting}
        expectation = classes[check.type](**arguments)
    except (ValueError, TypeError, gx.exceptions.GreatExpectationsError) as error:
        reason = " ".join(str(error).split("\n", 1)[-1].split()).partition(" (type=")[0]
        raise InputError(f"{setting}.kwargs: {reason.rstrip('.')}.") from None
    is_safe = safe_arguments(check.type, check.kwargs) == check.kwargs
    is_short = len(str(check.kwargs)) <= MAX_DESCRIBED_CHARACTERS
    if is_safe and is_short and not expectation.description:
        expectation.description = _in_words(expectation.copy())
    return expectation


def _in_words(expectation: Expectation) -> str | None:
    """Returns Great Expectations' own sentence for a check. It has none for a few."""
    expectation.render()
    for content in expectation.rendered_content or ():
        if content.value.template and content.name == "atomic.prescriptive.summary":
            values = {
                name: each.get("value") for name, each in (content.value.params or {}).items()
            }
            sentence = Template(content.value.template).safe_substitute(values)
            condition = getattr(expectation, "row_condition", None)
            if isinstance(condition, PassThroughCondition):
                # It would show a condition in Spark's SQL as `PassThrough('...')`.
                return sentence.replace(repr(condition), condition.pass_through_filter)
            return sentence
    return None


def _with_parsed_times(
    check: CheckSettings, expectation: type[Expectation], zone: str
) -> dict[str, Any]:
    """Returns the check's arguments, with bounds on the time as the pipeline's clocks show them."""
    kwargs = dict(check.kwargs)
    for bound in ("min_value", "max_value"):
        if kwargs.get("column") == "time" and isinstance(kwargs.get(bound), str):
            time = dt.datetime.fromisoformat(kwargs[bound])
            time = time.astimezone(ZoneInfo(zone)) if time.tzinfo else time
            # Bounds on rows go to Spark, which would read a naive one in the machine's zone.
            kwargs[bound] = time.replace(tzinfo=dt.UTC if _checks_each_row(expectation) else None)
    return kwargs


def _checks_each_row(expectation: type[Expectation]) -> bool:
    """Whether it checks each value of a column, as opposed to an aggregate."""
    return {"column", "mostly"} <= expectation.__fields__.keys()


def _validate(view: DataFrame, name: str, suite: list[Expectation]) -> Json:
    # It would log the stack trace of a check that raises, which the result holds as well.
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}  # type: ignore[assignment]
    asset = context.data_sources.add_spark("log", persist=False).add_dataframe_asset("events")
    batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": view})
    # A check of each row takes another pass for its examples.
    if any(_checks_each_row(type(check)) for check in suite):
        view.persist()
    try:
        result = batch.validate(gx.ExpectationSuite(name, suite), result_format="SUMMARY")
    finally:
        view.unpersist()
    return dict(result.to_json_dict())


def _raise_if_spark_failed(view: DataFrame, suite: list[Expectation], result: Json) -> None:
    """Raises if a check could not run through Spark's fault, so that another try may succeed.

    Great Expectations reports a check that raised as failed, whoever is at fault. The fault is the
    check's only if it raises again on a few events held in memory, while the built-in checks run
    there.
    """
    raised, raised_again = _exceptions(result), {}
    if raised and None not in raised:
        few = view.sparkSession.createDataFrame(view.take(PROBE_EVENTS), view.schema).coalesce(1)
        again = [check for check in suite if (check.meta or {}).get("setting") in (None, *raised)]
        raised_again = _exceptions(_validate(few, "probe", again))
    for setting, reason in raised.items():
        if setting not in raised_again or None in raised_again:
            raise EvenhandError(
                f"Spark failed while it checked the events ({reason}). That is no verdict on "
                "the data, so try again."
            )


def _exceptions(result: Json) -> dict[str | None, str]:
    """Returns why checks could not run, by their setting. The built-in ones share the key None."""
    checks = without_user_ids(result)["results"]
    return {setting_of(check): reason for check in checks if (reason := exception_of(check))}
