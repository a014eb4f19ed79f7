"""The Great Expectations suite that a run's events must pass."""

import datetime as dt
import difflib
import logging
import re
from typing import Any

import great_expectations as gx
from great_expectations import expectations as gxe
from great_expectations.expectations import Expectation
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.settings import CheckSettings, EventRoles
from evenhand.ingest.validation.data_docs import (
    EXAMPLES,
    UNKNOWN_ITEM,
    UNKNOWN_TYPE,
    Json,
    exception_of,
    setting_of,
    without_user_ids,
)

# Checks see these only if one of them names the column, because titles are dear to cache.
ON_REQUEST = ("dislike", "title", "basket")
# A check that raised is tried again on this many events, to tell a mistake from a breakdown.
PROBE_EVENTS = 100


def checked_view(
    events: DataFrame,
    catalogue: DataFrame | None,
    pipeline: Pipeline,
    roles: EventRoles | None = None,
) -> DataFrame:
    """The events as checks see them: on the pipeline's clocks, whatever the machine's zone."""
    named = re.findall(r"\w+", str([check.kwargs for check in pipeline.validation.checks]).lower())
    view = events.drop(*(x for x in ON_REQUEST if x not in named))
    # It takes longer than all of Evenhand's own checks, which only ask whether there is a time.
    if pipeline.validation.checks:
        time = F.from_utc_timestamp("time", pipeline.timezone).cast("timestamp_ntz")
        view = view.withColumn("time", time)
    if types := [name.lower() for name in pipeline.source.type_weights]:
        # These attract nothing, and so need no weight.
        types += [name.lower() for name in (*roles.shown, *roles.dislike)] if roles else []
        is_known = F.lower(F.trim("type")).isin(types)
        view = view.withColumn(UNKNOWN_TYPE, F.when(~is_known, F.col("type")))
    if catalogue is not None:
        joined = view.join(F.broadcast(catalogue), F.col("item") == F.col("id"), "left")
        view = joined.withColumn(UNKNOWN_ITEM, F.when(F.isnull("id"), F.col("item"))).drop("id")
    return view


def expectations(pipeline: Pipeline, events: int, columns: list[str]) -> list[Expectation]:
    """Evenhand's own checks, and then those of the pipeline file."""
    settings = pipeline.validation
    required = ["user", "item", "time"] if pipeline.source.has_times else ["user", "item"]
    # Ours are aggregates, which Great Expectations computes together and without caching.
    filled = gxe.ExpectColumnProportionOfNonNullValuesToBeBetween
    suite: list[Expectation] = [
        gxe.ExpectTableRowCountToEqual(value=events),
        *(filled(column=column, min_value=1) for column in required),
    ]
    for column, limit in {UNKNOWN_ITEM: settings.max_unknown_items, UNKNOWN_TYPE: None}.items():
        if column in columns:
            severity: Any = "warning" if limit is None else "critical"
            suite.append(filled(column=column, max_value=limit or 0, severity=severity))
    return suite + [
        _expectation(check, f"validation.checks.{number}", columns)
        for number, check in enumerate(settings.checks)
    ]


def run_suite(view: DataFrame, name: str, checks: list[Expectation]) -> Json:
    """The result, as JSON without users' ids. Raises `EvenhandError` if Spark broke down."""
    result = _validate(view, name, checks)
    _raise_for_breakdown(view, checks, result)
    for check in result["results"]:
        column = check["expectation_config"]["kwargs"].get("column")
        is_of_unknown = column in (UNKNOWN_ITEM, UNKNOWN_TYPE) and not setting_of(check)
        if is_of_unknown and check["result"]["observed_value"]:
            first = view.select(column).dropna().distinct().orderBy(column).take(EXAMPLES)
            check["result"]["partial_unexpected_list"] = [row[0] for row in first]
    return without_user_ids(result)


def _validate(view: DataFrame, name: str, checks: list[Expectation]) -> Json:
    # It logs the stack trace of a check that raises, which the result holds as well.
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}  # type: ignore[assignment]
    asset = context.data_sources.add_spark("log", persist=False).add_dataframe_asset("events")
    batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": view})
    # A check on single rows takes another pass for its examples.
    if any(_judges_rows(type(check)) for check in checks):
        view.persist()
    try:
        result = batch.validate(gx.ExpectationSuite(name, checks), result_format="SUMMARY")
    finally:
        view.unpersist()
    return dict(result.to_json_dict())


def _raise_for_breakdown(view: DataFrame, checks: list[Expectation], result: Json) -> None:
    """Raises if a check could not run through Spark's fault, which is worth another try.

    Great Expectations reports a check that raised as failed, whoever is at fault. The fault is the
    check's only if it raises again on a few events held in memory, while Evenhand's own checks run
    there.
    """
    raised, mistaken = _exceptions(result), {}
    if raised and None not in raised:
        few = view.sparkSession.createDataFrame(view.take(PROBE_EVENTS), view.schema).coalesce(1)
        again = [x for x in checks if (x.meta or {}).get("setting") in (None, *raised)]
        mistaken = _exceptions(_validate(few, "probe", again))
    for setting, reason in raised.items():
        if setting not in mistaken or None in mistaken:
            raise EvenhandError(
                f"Spark failed while it checked the events ({reason}). That is no verdict on "
                "the data, so try again."
            )


def _exceptions(result: Json) -> dict[str | None, str]:
    """Why checks could not run, by their setting. Evenhand's own share the key None."""
    checks = without_user_ids(result)["results"]
    return {setting_of(check): reason for check in checks if (reason := exception_of(check))}


def _expectation(check: CheckSettings, setting: str, columns: list[str]) -> Expectation:
    classes = (x for x in vars(gxe).values() if isinstance(x, type) and issubclass(x, Expectation))
    # An abstract class has an empty name.
    kinds = {kind.expectation_type: kind for kind in classes if kind.expectation_type}
    if check.type not in kinds:
        close = difflib.get_close_matches(check.type, kinds, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise InputError(f"{setting}.type: Great Expectations has no {check.type}{hint}.")
    if check.kwargs.get("column", "user") not in columns:
        raise InputError(
            f"{setting}.kwargs.column is {check.kwargs['column']}, but checks see the columns "
            f"{', '.join(dict.fromkeys([*columns, *ON_REQUEST]))}."
        )
    try:
        kind = kinds[check.type]
        arguments: dict[str, Any] = {"severity": check.severity, **_with_times(check, kind)}
        arguments["meta"] = {**arguments.get("meta", {}), "setting": setting}
        return kind(**arguments)
    except (ValueError, TypeError, gx.exceptions.GreatExpectationsError) as error:
        reason = " ".join(str(error).split("\n", 1)[-1].split()).partition(" (type=")[0]
        raise InputError(f"{setting}.kwargs: {reason.rstrip('.')}.") from None


def _judges_rows(kind: type[Expectation]) -> bool:
    """Whether it judges each value of a column, and so can let some fail, or else an aggregate."""
    return {"column", "mostly"} <= kind.__fields__.keys()


def _with_times(check: CheckSettings, kind: type[Expectation]) -> dict[str, Any]:
    kwargs = dict(check.kwargs)
    for bound in ("min_value", "max_value"):
        if kwargs.get("column") == "time" and isinstance(kwargs.get(bound), str):
            # Bounds on rows go to Spark, which would read a naive one in the machine's zone.
            zone = dt.UTC if _judges_rows(kind) else None
            kwargs[bound] = dt.datetime.fromisoformat(kwargs[bound]).replace(tzinfo=zone)
    return kwargs
