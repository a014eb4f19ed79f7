"""What a run keeps of its checks: Great Expectations' result, and a page that puts it in words.

Neither holds a user's id.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from evenhand.errors import cause_in, shortened
from evenhand.storage import Location

# Where they are among a run's artifacts.
FOLDER, RESULT, PAGE = "data_quality", "result.json", "index.html"

# What can become of a row before the checks, by its name in a run's counts.
_LEFT_OUT = {
    "filtered": "Left out by source.filter, for having no user, or as an erased user's",
    "rejected": "Rejected, because they could not be read",
    "later": "Left for a later run: dated after this one, or still being written",
}
_ROW_COUNTS = ("rows", *_LEFT_OUT, "duplicates", "events")

Json = dict[str, Any]
Outcome = Literal["failed", "warning", "passed"]

EXAMPLES = 3
# Columns that are null for a good event, and hold the offending value for another.
UNKNOWN_ITEM, UNKNOWN_TYPE = "item_not_in_items_file", "type_not_in_type_weights"

_FILLED = "expect_column_proportion_of_non_null_values_to_be_between"
# The checks that every run makes, by their expectation and its column.
_OWN_RULES = {
    ("expect_table_row_count_to_equal", None): "Every row that was kept must reach the checks",
    (_FILLED, "user"): "Every row that was kept must have a user",
    (_FILLED, "item"): "Every row that was kept must have an item",
    (_FILLED, "time"): "Every row that was kept must have a time",
    (_FILLED, UNKNOWN_ITEM): "The items file (items.path) must list every event's item",
    (_FILLED, UNKNOWN_TYPE): "Every type of event must have a weight (source.type_weights)",
}
# An expectation is named expect_SUBJECT_to_PREDICATE. These parts do not read well as they are.
_SUBJECTS = {
    "table_row_count": "The number of events",
    "column": "The column {}",
    "column_values": "Every {}",
    "column_value_lengths": "The length of every {}",
    "column_unique_value_count": "The number of different values of {}",
    "column_proportion_of_non_null_values": "The share of events that have a {}",
    "column_min": "The lowest {}",
    "column_max": "The highest {}",
}
_PREDICATES = {
    "be_in_set": "be one of",
    "not_be_in_set": "be none of",
    "match_regex": "match the pattern",
    "not_match_regex": "not match the pattern",
    "be_null": "be empty",
    "not_be_null": "be filled in",
}
COLUMN_ARGUMENTS = ("column", "column_A", "column_B", "column_list")
_HARMLESS_ARGUMENTS = (*COLUMN_ARGUMENTS, "mostly", "strict_min", "strict_max")
_BOUNDS = ("min_value", "max_value", "strict_min", "strict_max")
_OPERANDS = ("value", "value_set", "regex", "like_pattern")
_UNSPOKEN = ("batch_id", "mostly", "result_format", "catch_exceptions", "condition_parser")


def write_data_docs(artifacts: Location, result: Json, counts: dict[str, int]) -> None:
    """Stores a `cleaned` result and its page, with the run's counts as far as they are known."""
    shown = {name: counts[name] for name in _ROW_COUNTS if name in counts}
    result = result | {"meta": result["meta"] | {"counts": shown}}
    (artifacts / FOLDER / RESULT).write_json(result)
    (artifacts / FOLDER / PAGE).write_bytes(render_page(result).encode())


def update_counts(artifacts: Location, counts: dict[str, int]) -> None:
    """Adds to the page what was counted after the checks, if the run had any."""
    if (stored := artifacts / FOLDER / RESULT).exists():
        write_data_docs(artifacts, stored.read_json(), counts)


def render_page(result: Json) -> str:
    """The page for a `cleaned` result. It has no script, and Jinja escapes all text."""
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
    """A copy of a suite's result without users' ids, whole rows and stack traces."""
    return result | {"results": [_cleaned(check) for check in result["results"]]}


def exception_of(check: Json) -> str | None:
    """Why a check could not run, in one line. Great Expectations catches whatever is raised."""
    info = check["exception_info"] or {}
    # The message is at the top, or under each metric that failed.
    for report in [info] if "raised_exception" in info else info.values():
        if report["raised_exception"]:
            text = str(report["exception_message"]).strip()
            return shortened(cause_in(text), 200).rstrip(". ")
    return None


def _cleaned(check: Json) -> Json:
    config, reason = dict(check["expectation_config"]), exception_of(check)
    config.pop("rendered_content", None)
    arguments = config["kwargs"]
    kept = {"observed_value", "partial_unexpected_list", "partial_unexpected_counts"}
    if _reads_users(config):
        # What is counted is no id, but a median or a sum of ids can be one.
        counts = re.search("count|proportion|length|unexpected_rows", config["type"])
        kept = {"observed_value"} if counts else set()
        harmless = _HARMLESS_ARGUMENTS + (("min_value", "max_value", "value") if counts else ())
        config["kwargs"] = {name: arguments[name] for name in harmless if name in arguments}
        reason = reason and re.sub(r"""(['"]).*?(\1|$)""", "'…'", reason)
    found = {
        name: value
        for name, value in check["result"].items()
        if name in kept or re.search("_count$|_percent", name)
    }
    return {
        "success": check["success"],
        "expectation_config": config,
        "result": found,
        "meta": check["meta"],
        "exception_info": {"raised_exception": bool(reason), "exception_message": reason},
    }


def _reads_users(config: Json) -> bool:
    """Whether a check names the `user` column, be it in a condition or a query."""
    is_of_schema = config["type"].startswith("expect_table_column")
    return not is_of_schema and bool(re.search(r"(?i)\buser\b", json.dumps(config["kwargs"])))


@dataclass(frozen=True)
class Finding:
    """One check's result. `setting` is where the pipeline file asks for it, if it does."""

    rule: str
    outcome: Outcome
    found: str
    setting: str | None = None

    @property
    def sentence(self) -> str:
        where = f" ({self.setting})" if self.setting else ""
        return f"{self.rule}{where}. {self.found}".strip()


def findings(result: Json) -> list[Finding]:
    """Reads the result of a suite, as `result.json` holds it. The worst come first."""
    found = [finding_of(check, result["meta"].get("events")) for check in result["results"]]
    return sorted(found, key=lambda one: ("failed", "warning", "passed").index(one.outcome))


def setting_of(check: Json) -> str | None:
    """Such as `validation.checks.0`, or None for a check of Evenhand's own."""
    setting: str | None = (check["expectation_config"].get("meta") or {}).get("setting")
    return setting


def finding_of(check: Json, events: int | None) -> Finding:
    """Reads one check's result. `events` is how many were checked, where that is known."""
    config, setting = check["expectation_config"], setting_of(check)
    arguments = {name: value for name, value in config["kwargs"].items() if value is not None}
    is_warning = config.get("severity") == "warning"
    outcome: Outcome = "passed" if check["success"] else "warning" if is_warning else "failed"
    own_rule = None if setting else _OWN_RULES.get((config["type"], arguments.get("column")))
    if reason := (check["exception_info"] or {}).get("exception_message"):
        found = f"It could not run: {reason}."
    elif own_rule:
        found = _found_by_own_check(check["result"], arguments, events)
    else:
        found = _found(check["result"])
    rule = own_rule or config.get("description") or _rule(config["type"], arguments)
    return Finding(rule.rstrip("."), outcome, found, setting)


def _rule(expectation: str, arguments: Json) -> str:
    """Such as "Every value must be between 0.5 and 5, in at least 99.9% of events"."""
    subject, _, predicate = expectation.removeprefix("expect_").partition("_to_")
    if not predicate:
        return expectation.replace("_", " ").capitalize()
    columns = " and ".join(_shown(arguments[x]) for x in COLUMN_ARGUMENTS if x in arguments)
    plain = "The " + subject.removeprefix("column_").replace("_", " ") + " of {}" * bool(columns)
    demand = _PREDICATES.get(predicate, predicate.replace("_", " "))
    if predicate == "be_between":
        demand = f"be {_range(arguments)}"
    elif operands := [_shown(arguments[name]) for name in _OPERANDS if name in arguments]:
        demand += f" {operands[0]}"
    elif demand.endswith(" of"):
        demand += " the listed values"
    if (mostly := arguments.get("mostly", 1)) < 1:
        demand += f", in at least {mostly * 100:g}% of events"
    spoken = {*COLUMN_ARGUMENTS, *_BOUNDS, *_OPERANDS, *_UNSPOKEN}
    others = "; ".join(f"{x}: {_shown(value)}" for x, value in arguments.items() if x not in spoken)
    rule = f"{_SUBJECTS.get(subject, plain).format(columns)} must {demand}"
    return f"{rule} ({others})" if others else rule


def _range(arguments: Json) -> str:
    low, high, above, below = map(arguments.get, _BOUNDS)
    if low is not None and high is not None and not (above or below):
        return f"between {_shown(low)} and {_shown(high)}"
    ends = [("above" if above else "at least", low), ("below" if below else "at most", high)]
    given = [f"{words} {_shown(bound)}" for words, bound in ends if bound is not None]
    return " and ".join(given) or "within the given bounds"


def _found(result: Json) -> str:
    if (count := result.get("unexpected_count")) is not None:
        if "element_count" not in result:
            return f"Unexpected values: {count:,}{_such_as(result)}."
        if not count:
            return "No event breaks this."
        return f"It is broken by {count:,} of {result['element_count']:,} events{_such_as(result)}."
    if result.get("observed_value") is not None:
        return f"Found {_shown(result['observed_value'])}."
    return ""


def _found_by_own_check(result: Json, arguments: Json, events: int | None) -> str:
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
    distinct = list(dict.fromkeys(map(_shown, result.get("partial_unexpected_list") or ())))
    return f", such as {', '.join(distinct[:EXAMPLES])}" if distinct else ""


def _shown(value: Any) -> str:
    match value:
        case None:
            return "nothing"
        case bool():
            return str(value).lower()
        case int() | float():
            return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"
        case list():
            more = f" and {len(value) - 10:,} more" if len(value) > 10 else ""
            return ", ".join(map(_shown, value[:10])) + more
    return shortened(str(value), 80)
