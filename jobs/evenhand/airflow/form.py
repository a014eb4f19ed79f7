"""What each DAG's form asks, and what the answers mean.

Airflow's backfill form drops its answers unless a box is ticked, and a day that is redone keeps its
old ones. So the nightly DAG asks nothing, trials cannot publish, and forcing cannot be backfilled.
"""

import datetime as dt
import difflib
import json
from collections.abc import Mapping
from typing import Any, Literal

from airflow.sdk import Param
from pydantic import ValidationError

from evenhand import limits
from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.config.rerank import adjustable, with_strength
from evenhand.errors import InputError

Purpose = Literal["nightly", "trial", "force", "compare"]
Answers = Mapping[str, Any]

OVERRIDE_BOX = "Override parameters on existing runs"
# A script may spell out what a DAG does anyway.
IMPLIED: dict[Purpose, dict[str, bool]] = {
    "nightly": {"publish": True, "force": False},
    "trial": {"publish": False, "force": False},
    "force": {"publish": True, "force": True},
    "compare": {"publish": False, "force": False},
}


def dag_id(name: str, purpose: Purpose) -> str:
    return f"evenhand_{name}" if purpose == "nightly" else f"evenhand_{name}.{purpose}"


def form_for(purpose: Purpose, pipeline: Pipeline) -> dict[str, Param]:
    match purpose:
        case "nightly":
            return {}
        case "trial":
            return _trial_form(pipeline)
        case "force":
            return _force_form()
        case "compare":
            return _length_form(pipeline)


def _length_form(pipeline: Pipeline) -> dict[str, Param]:
    # Empty fields mean "as in the file". A filled-in default would go stale in each run's conf.
    k = Param(
        None,
        type=["null", "integer"],
        minimum=1,
        maximum=limits.MAX_K,
        title="List length",
        description=f"Items in each list. If empty, the pipeline file's: {pipeline.k}.",
    )
    return {"k": k}


def _trial_form(pipeline: Pipeline) -> dict[str, Param]:
    form = _length_form(pipeline)
    if pipeline.rerank and (step := pipeline.rerank[adjustable(pipeline.rerank)]).ladder:
        form["strength"] = Param(
            None,
            type=["null", "number"],
            minimum=0,
            title="Re-ranking strength",
            description=f"The {step.strength_name} of the {step.type} step, from {step.ladder[0]} "
            f"(weak) to {step.ladder[-1]} (strong). If empty, as in the pipeline file.",
        )
        form["max_ndcg_loss"] = Param(
            None,
            type=["null", "number"],
            exclusiveMinimum=0,
            exclusiveMaximum=1,
            title="Accuracy budget",
            description="In place of a strength: the share of nDCG to spend, such as 0.02.",
        )
    form["k"].description = f"In a backfill, tick Override above. {form['k'].description}"
    return form


def _force_form() -> dict[str, Param]:
    """Asks for a day and a reason. Neither has a default, so it cannot be sent as it opens."""
    return {
        "day": Param(
            type="string",
            format="date",
            title="Day",
            description="The day that the gate refused. The logical date above plays no part.",
        ),
        "reason": Param(
            type="string",
            minLength=1,
            title="Reason",
            description="Why its lists should go live all the same. It stays with the run.",
        ),
    }


def accepted(purpose: Purpose, pipeline: Pipeline, conf: Answers | None) -> dict[str, Any]:
    """The answers that were filled in. Airflow itself lets through names that it does not know."""
    # Airflow keeps options of its own under this prefix.
    sent = {name: value for name, value in (conf or {}).items() if not name.startswith("airflow/")}
    answers = {
        name: value
        for name, value in sent.items()
        if value is not None and value is not IMPLIED[purpose].get(name)
    }
    if purpose == "trial" and not sent:
        raise InputError(
            f"No parameters arrived, so nothing was tried. In a backfill, tick “{OVERRIDE_BOX}”: "
            "without it, Airflow drops what you typed."
        )
    if purpose == "nightly" and answers:
        raise InputError(
            f"Nothing was run, because this run carries {spelt(answers)} and the nightly DAG takes "
            f"no parameters. Try settings in {dag_id(pipeline.name, 'trial')}, and overrule the "
            f"gate in {dag_id(pipeline.name, 'force')}. To publish this day, "
            f"delete this run and backfill it."
        )
    form = list(form_for(purpose, pipeline))
    for name in answers:
        if name not in form:
            close = difflib.get_close_matches(name, form, n=1)
            hint = f"did you mean {close[0]}?" if close else f"they are {', '.join(form)}"
            raise InputError(f"{name} is not a parameter of this DAG ({hint}).")
    return answers


def spelt(answers: Answers) -> str:
    return ", ".join(_as_override(name, value) for name, value in answers.items())


def as_asked(pipeline: Pipeline, answers: Answers) -> tuple[Pipeline, tuple[str, ...]]:
    """The pipeline with the answers applied, and the `--set` texts that would do the same."""
    try:
        chain = with_strength(
            pipeline.rerank, answers.get("strength"), answers.get("max_ndcg_loss")
        )
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        reason = reason.removeprefix("Value error, ")
        raise InputError(f"The re-ranking strength cannot be used: {reason}.") from None
    length = {"k": int(answers["k"])} if "k" in answers else {}
    changes = length | {
        f"rerank.{position}.{key}": value
        for position, (before, after) in enumerate(zip(pipeline.rerank, chain, strict=True))
        for key, value in after.model_dump(mode="json").items()
        if value != before.model_dump(mode="json")[key]
    }
    settings = pipeline.model_dump() | length | {"rerank": [step.model_dump() for step in chain]}
    asked = validated(Pipeline, settings, "With the form's settings")
    return asked, tuple(_as_override(key, value) for key, value in changes.items())


def day_to_force(answers: Answers, times_cleared: int) -> dt.date:
    if times_cleared:
        raise InputError(
            "Forcing is not repeated, since the log or the file may have changed since it was "
            "decided. Trigger a new run of this DAG."
        )
    try:
        if str(answers["reason"]).strip():
            return dt.date.fromisoformat(answers["day"])
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError("Forcing needs a day such as 2011-12-09, and a reason.")


def day_of(logical_date: dt.datetime | None, run_after: dt.datetime, zone: dt.tzinfo) -> dt.date:
    """The day that a DAG run is for: its logical date's, or else the day before it starts."""
    if logical_date:
        return logical_date.astimezone(zone).date()
    return run_after.astimezone(zone).date() - dt.timedelta(days=1)


def _as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"
