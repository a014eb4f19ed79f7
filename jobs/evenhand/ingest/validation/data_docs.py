"""What a run keeps of its checks: Great Expectations' result, and a page that explains it.

Neither holds a user's id. Great Expectations' own Data Docs are not used, because they show the
values that failed and load scripts from other sites. This module does not import that library,
which takes seconds, so the report and `evenhand forget` can use it too.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined

from evenhand.errors import cause_in, shortened
from evenhand.storage import Location

# Where the two are among a run's artifacts.
FOLDER, RESULT, PAGE = "data_quality", "result.json", "index.html"

# What can become of a row before the checks, by its name in a run's counts.
_LEFT_OUT = {
    "filtered": "Left out: by source.filter, as failed orders, for having no user or item, or as "
    "an erased user's",
    "rejected": "Rejected, because they could not be read",
    "later": "Left for a later run: dated after this one, or still being written",
}
_ROW_COUNTS = ("rows", *_LEFT_OUT, "duplicates", "events")

Json = dict[str, Any]
Outcome = Literal["failed", "warning", "passed"]

# So many failing values are shown.
EXAMPLES = 3
# Columns that are null for a good event, and hold the offending value for another.
UNKNOWN_ITEM, UNKNOWN_TYPE = "item_not_in_items_file", "type_not_in_type_weights"

_FILLED = "expect_column_proportion_of_non_null_values_to_be_between"
# The checks that every run makes, by their expectation and its column.
_BUILT_IN_RULES = {
    ("expect_table_row_count_to_equal", None): "Every row that was kept must reach the checks",
    (_FILLED, "user"): "Every row that was kept must have a user",
    (_FILLED, "item"): "Every row that was kept must have an item",
    (_FILLED, "time"): "Every row that was kept must have a time",
    (_FILLED, UNKNOWN_ITEM): "The items file (items.path) must list every event's item",
    (_FILLED, UNKNOWN_TYPE): "Every type of event must have a weight (source.type_weights)",
}
# The arguments of a check on users that can hold no id, and those that a check of a count adds.
_HARMLESS = {"column", "column_A", "column_B", "column_list", "mostly", "strict_min", "strict_max"}
_HARMLESS_IN_COUNTS = {"min_value", "max_value", "value"}


def write_data_docs(artifacts: Location, result: Json, counts: dict[str, int]) -> None:
    """Stores a result `without_user_ids` and its page, with the run's counts so far."""
    shown = {name: counts[name] for name in _ROW_COUNTS if name in counts}
    result = result | {"meta": result["meta"] | {"counts": shown}}
    (artifacts / FOLDER / RESULT).write_json(result)
    (artifacts / FOLDER / PAGE).write_bytes(render_page(result).encode())


def update_counts(artifacts: Location, counts: dict[str, int]) -> None:
    """Adds to the page what was counted after the checks, if the run had any."""
    if (stored := artifacts / FOLDER / RESULT).exists():
        write_data_docs(artifacts, stored.read_json(), counts)


def render_page(result: Json) -> str:
    """Returns the page for a result `without_user_ids`. Jinja escapes all text in it."""
    loader = PackageLoader("evenhand.ingest.validation")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("data_docs.html").render(
        name=result["suite_name"],
        date=result["meta"].get("date"),
        # Results of releases up to 0.2 have no counts.
        counts=result["meta"].get("counts"),
        left_out=_LEFT_OUT,
        checked=result["meta"].get("events"),
        findings=findings(result),
    )


def without_user_ids(result: Json) -> Json:
    """Returns a suite's result without users' ids, whole rows and stack traces."""
    return result | {"results": [_check_without_user_ids(check) for check in result["results"]]}


def exception_of(check: Json) -> str | None:
    """Returns why a check could not run, if so. Great Expectations catches whatever is raised."""
    info = check["exception_info"] or {}
    # The message is at the top, or under each metric that failed.
    for report in [info] if "raised_exception" in info else info.values():
        if report["raised_exception"]:
            text = str(report["exception_message"]).strip()
            return shortened(cause_in(text), 200).rstrip(". ")
    return None


def safe_arguments(expectation_type: str, arguments: Json) -> Json:
    """Returns those of a check's arguments that cannot hold a user's id."""
    if not _reads_users(expectation_type, arguments):
        return arguments
    safe = _HARMLESS | (_HARMLESS_IN_COUNTS if _is_a_count(expectation_type) else set())
    return {name: value for name, value in arguments.items() if name in safe}


def _check_without_user_ids(check: Json) -> Json:
    config, reason = dict(check["expectation_config"]), exception_of(check)
    config.pop("rendered_content", None)
    kept = {"observed_value", "partial_unexpected_list", "partial_unexpected_counts"}
    if _reads_users(config["type"], config["kwargs"]):
        kept = {"observed_value"} if _is_a_count(config["type"]) else set()
        config["kwargs"] = safe_arguments(config["type"], config["kwargs"])
        reason = reason and re.sub(r"""(['"]).*?(\1|$)""", "'…'", reason)
    figures = {
        name: value
        for name, value in check["result"].items()
        if name in kept or re.search("_count$|_percent", name)
    }
    return {
        "success": check["success"],
        "expectation_config": config,
        "result": figures,
        "meta": check["meta"],
        "exception_info": {"raised_exception": bool(reason), "exception_message": reason},
    }


def _reads_users(expectation_type: str, arguments: Json) -> bool:
    """Whether a check names the `user` column, be it in a condition or a query."""
    is_about_columns = expectation_type.startswith("expect_table_column")
    text = json.dumps(arguments, default=str)
    return not is_about_columns and bool(re.search(r"(?i)\buser\b", text))


def _is_a_count(expectation_type: str) -> bool:
    """Whether what a check observes is a count. A median or a sum of ids could be an id."""
    return bool(re.search("count|proportion|length|unexpected_rows", expectation_type))


@dataclass(frozen=True)
class Finding:
    """One check in words: the `rule` that it checks, and what it `found`."""

    rule: str
    outcome: Outcome
    found: str
    # Where the pipeline file asks for the check, if it does.
    setting: str | None = None

    @property
    def sentence(self) -> str:
        where = f" ({self.setting})" if self.setting else ""
        return f"{self.rule}{where}. {self.found}".strip()


def findings(result: Json) -> list[Finding]:
    """Reads the result of a suite, as `result.json` holds it. The worst come first."""
    unsorted = (finding_of(check, result["meta"].get("events")) for check in result["results"])
    return sorted(unsorted, key=lambda finding: get_args(Outcome).index(finding.outcome))


def setting_of(check: Json) -> str | None:
    """Returns a key such as `validation.checks.0`, or None for a built-in check."""
    setting: str | None = (check["expectation_config"].get("meta") or {}).get("setting")
    return setting


def finding_of(check: Json, events: int | None) -> Finding:
    """Reads one check's result. `events` is how many were checked, where that is known."""
    config, setting = check["expectation_config"], setting_of(check)
    arguments = {name: value for name, value in config["kwargs"].items() if value is not None}
    is_warning = config.get("severity") == "warning"
    outcome: Outcome = "passed" if check["success"] else "warning" if is_warning else "failed"
    built_in_rule = (
        None if setting else _BUILT_IN_RULES.get((config["type"], arguments.get("column")))
    )
    if reason := (check["exception_info"] or {}).get("exception_message"):
        found = f"It could not run: {reason}."
    elif built_in_rule:
        found = _found_by_built_in_check(check["result"], arguments, events)
    else:
        found = _found(check["result"])
    rule = built_in_rule or config.get("description") or _as_written(config["type"], arguments)
    return Finding(rule.rstrip("."), outcome, found, setting)


def _as_written(expectation_type: str, arguments: Json) -> str:
    """Describes a check that has no description, as in "Expect column to exist (column: user)"."""
    pairs = (
        f"{name}: {_format_value(arguments[name])}" for name in arguments if name != "batch_id"
    )
    return f"{expectation_type.replace('_', ' ').capitalize()} ({'; '.join(pairs)})"


def _found(result: Json) -> str:
    if (count := result.get("unexpected_count")) is not None:
        if "element_count" not in result:
            return f"Unexpected values: {count:,}{_such_as(result)}."
        if not count:
            return "No event breaks this."
        return f"It is broken by {count:,} of {result['element_count']:,} events{_such_as(result)}."
    if result.get("observed_value") is not None:
        return f"Found {_format_value(result['observed_value'])}."
    return ""


def _found_by_built_in_check(result: Json, arguments: Json, events: int | None) -> str:
    observed = result["observed_value"]
    if "column" not in arguments:
        return f"{observed:,} of {arguments['value']:,} arrived."
    is_unknown = arguments["column"] in (UNKNOWN_ITEM, UNKNOWN_TYPE)
    # Without any event there is no share.
    if observed is None or not (share := observed if is_unknown else 1 - observed):
        if is_unknown:
            return "None is missing."
        return "They all do, since any row without one was left out before the checks."
    count = f" That is {round(share * events):,} of {events:,}." if events else ""
    limit = arguments.get("max_value")
    allowed = f" validation.max_unknown_items allows {limit * 100:g}%." if limit else ""
    return f"It is missing for {share * 100:.3g}% of events{_such_as(result)}.{count}{allowed}"


def _such_as(result: Json) -> str:
    distinct = list(dict.fromkeys(map(_format_value, result.get("partial_unexpected_list") or ())))
    return f", such as {', '.join(distinct[:EXAMPLES])}" if distinct else ""


def _format_value(value: Any) -> str:
    match value:
        case None:
            return "nothing"
        case bool():
            return str(value).lower()
        case int() | float():
            return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"
        case list():
            more = f" and {len(value) - 10:,} more" if len(value) > 10 else ""
            return ", ".join(map(_format_value, value[:10])) + more
    return shortened(str(value), 80)
