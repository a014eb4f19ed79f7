"""What a run keeps of its checks: Great Expectations' result, and a page that puts it in words.

Neither holds a user's id.
"""

import json
import re

from jinja2 import Environment, PackageLoader, StrictUndefined

from evenhand.errors import cause_in
from evenhand.logs.findings import COLUMN_ARGUMENTS, Json, findings
from evenhand.logs.reading.columns import shortened
from evenhand.storage import Location

# Where they are among a run's artifacts.
FOLDER, RESULT, PAGE = "data_quality", "result.json", "index.html"

_HARMLESS_ARGUMENTS = (*COLUMN_ARGUMENTS, "mostly", "strict_min", "strict_max")

# What can become of a row before the checks, by its name in a run's counts.
_LEFT_OUT = {
    "filtered": "Left out by source.filter, for having no user, or as an erased user's",
    "rejected": "Rejected, because they could not be read",
    "later": "Left for a later run: dated after this one, or still being written",
}
_ROW_COUNTS = ("rows", *_LEFT_OUT, "duplicates", "events")


def write_data_docs(artifacts: Location, result: Json, counts: dict[str, int]) -> None:
    """Stores a `cleaned` result and its page, with the run's counts as far as they are known."""
    shown = {name: counts[name] for name in _ROW_COUNTS if name in counts}
    result = result | {"meta": result["meta"] | {"counts": shown}}
    (artifacts / FOLDER / RESULT).write_json(result)
    (artifacts / FOLDER / PAGE).write_bytes(data_docs(result).encode())


def update_counts(artifacts: Location, counts: dict[str, int]) -> None:
    """Adds to the page what was counted after the checks, if the run had any."""
    if (stored := artifacts / FOLDER / RESULT).exists():
        write_data_docs(artifacts, stored.read_json(), counts)


def data_docs(result: Json) -> str:
    """The page for a `cleaned` result. It has no script, and Jinja escapes all text."""
    loader = PackageLoader("evenhand.logs")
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


def cleaned(result: Json) -> Json:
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
