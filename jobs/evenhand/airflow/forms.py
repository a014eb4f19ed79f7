"""The parameters that each DAG's form asks for, and what the answers mean.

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

from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import adjustable_position, with_strength

DagKind = Literal["nightly", "trial", "force", "rollback", "deliver", "compare"]
Answers = Mapping[str, Any]

OVERRIDE_BOX = "Override parameters on existing runs"
# What each kind of DAG does. A script may also send these as parameters, with the same values.
RUN_OPTIONS: dict[DagKind, dict[str, bool]] = {
    "nightly": {"publish": True, "force": False},
    "trial": {"publish": False, "force": False},
    "force": {"publish": True, "force": True},
    "rollback": {"publish": True, "force": False},
    "deliver": {"publish": True, "force": False},
    "compare": {"publish": False, "force": False},
}


def dag_id(name: str, kind: DagKind) -> str:
    return f"evenhand_{name}" if kind == "nightly" else f"evenhand_{name}.{kind}"


def form_for(kind: DagKind, pipeline: Pipeline, last_choice: str = "") -> dict[str, Param]:
    """Returns a DAG's parameters. `last_choice` says which strength the budget last chose."""
    match kind:
        case "nightly":
            return {}
        case "trial":
            return _trial_form(pipeline, last_choice)
        case "force":
            return _force_form()
        case "rollback":
            return {"reason": _reason_field("Why the live lists should be withdrawn")}
        case "deliver":
            return {"reason": _reason_field("Why the live lists should be delivered again")}
        case "compare":
            return _length_form(pipeline)


def _length_form(pipeline: Pipeline) -> dict[str, Param]:
    # Empty fields mean "as in the file". A filled-in default would go stale in each run's conf.
    # No field has bounds, since Airflow's error would be its schema. They are checked later.
    k = Param(
        None,
        type=["null", "integer"],
        title="List length",
        description=f"Items in each list. If empty, the pipeline file's: {pipeline.k}.",
    )
    return {"k": k}


def _trial_form(pipeline: Pipeline, last_choice: str) -> dict[str, Param]:
    form = _length_form(pipeline)
    if pipeline.rerank and (step := pipeline.rerank[adjustable_position(pipeline.rerank)]).ladder:
        form["strength"] = Param(
            None,
            type=["null", "number"],
            title="Re-ranking strength",
            description=f"The {step.strength_name} of the {step.type} step, from {step.ladder[0]} "
            f"(weak) to {step.ladder[-1]} (strong). {_strength_in_use(step, last_choice)}",
        )
        budget = (
            f" If empty, the pipeline file's: {step.max_ndcg_loss:g}." if step.has_budget() else ""
        )
        form["max_ndcg_loss"] = Param(
            None,
            type=["null", "number"],
            title="Accuracy budget",
            description="In place of a strength: the share of nDCG to spend, so 0.05 for 5%."
            + budget,
        )
    # The form has no other place for words about the fields above it.
    form["k"].description = (
        f"{form['k'].description} Today's date stands for the log's last whole day. "
        "In a backfill, tick Override above."
    )
    return form


def _strength_in_use(step: Reranker, last_choice: str) -> str:
    if step.has_budget():
        return f"If empty, the budget chooses it. {last_choice}".strip()
    return f"If empty, the pipeline file's: {step.strength}."


def _force_form() -> dict[str, Param]:
    day = Param(
        type="string",
        format="date",
        title="Day",
        description="The day that the gate refused. The logical date above plays no part.",
    )
    return {"day": day, "reason": _reason_field("Why its lists should go live all the same")}


def _reason_field(question: str) -> Param:
    """Returns a field without a default, so that its form cannot be sent as it opens."""
    return Param(
        type="string",
        minLength=1,
        title="Reason",
        description=f"{question}. It is kept with your name, in the version and in MLflow.",
    )


def filled_in_parameters(kind: DagKind, pipeline: Pipeline, conf: Answers | None) -> dict[str, Any]:
    """Returns the parameters that have a value. Raises for unknown ones, as Airflow does not."""
    # Airflow keeps options of its own under this prefix.
    sent = {name: value for name, value in (conf or {}).items() if not name.startswith("airflow/")}
    answers = {
        name: value
        for name, value in sent.items()
        if value is not None and value is not RUN_OPTIONS[kind].get(name)
    }
    if kind == "trial" and not sent:
        raise InputError(
            f"No parameters arrived, so nothing was tried. In a backfill, tick “{OVERRIDE_BOX}”: "
            "without it, Airflow drops what you typed."
        )
    if kind == "nightly" and answers:
        carried = ", ".join(_as_override(name, value) for name, value in answers.items())
        raise InputError(
            f"Nothing was run, because this run carries {carried} and the nightly DAG takes "
            f"no parameters. Try settings in {dag_id(pipeline.name, 'trial')}, and overrule the "
            f"gate in {dag_id(pipeline.name, 'force')}. To publish this day, "
            "delete this run and backfill it."
        )
    form = list(form_for(kind, pipeline))
    for name in answers:
        if name not in form:
            close = difflib.get_close_matches(name, form, n=1)
            hint = f"did you mean {close[0]}?" if close else f"they are {', '.join(form)}"
            raise InputError(f"{name} is not a parameter of this DAG ({hint}).")
    return answers


def apply_parameters(pipeline: Pipeline, answers: Answers) -> tuple[Pipeline, tuple[str, ...]]:
    """Returns the pipeline with the answers applied, and the `--set` texts that do the same."""
    if not 0 < (budget := answers.get("max_ndcg_loss", 0.5)) < 1:
        example = budget if 1 <= budget < 100 else 2
        raise InputError(
            f"The accuracy budget is a share between 0 and 1: for {example:g}%, write "
            f"{example / 100:g}."
        )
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
    changed = validated(Pipeline, settings, "With the form's settings")
    return changed, tuple(_as_override(key, value) for key, value in changes.items())


def require_reason(kind: DagKind, answers: Answers, times_cleared: int) -> str:
    """Returns the reason for forcing, rolling back or delivering, if that may go ahead."""
    from evenhand.publish.versions import clean_reason

    if times_cleared and kind != "deliver":
        raise InputError(
            "Trigger a new run of this DAG. A cleared one is not repeated, since the lists, the "
            "log or the file may have changed since it was decided."
        )
    if reason := clean_reason(str(answers.get("reason", ""))):
        return reason
    raise InputError("Nothing was done, because no reason was given. Trigger the DAG with one.")


def day_to_force(answers: Answers) -> dt.date:
    try:
        return dt.date.fromisoformat(answers["day"])
    except (KeyError, TypeError, ValueError):
        raise InputError("Forcing needs a day such as 2011-12-09.") from None


def day_to_try(
    logical_date: dt.datetime | None, run_after: dt.datetime, zone: dt.tzinfo
) -> dt.date | None:
    """Returns the day of a trial or a comparison, or None for the log's last whole day.

    Airflow's form suggests the present moment, which lies past the end of any log.
    """
    day = day_of(logical_date, run_after, zone)
    return None if logical_date is None or day == dt.datetime.now(zone).date() else day


def day_of(logical_date: dt.datetime | None, run_after: dt.datetime, zone: dt.tzinfo) -> dt.date:
    """Returns the day of a DAG run's logical date, or else the day before the run starts."""
    if logical_date:
        return logical_date.astimezone(zone).date()
    return run_after.astimezone(zone).date() - dt.timedelta(days=1)


def _as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"
