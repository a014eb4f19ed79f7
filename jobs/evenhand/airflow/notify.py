"""Tells the pipeline file's notifiers that a run has failed, or that the gate has refused it."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from airflow.sdk import BaseNotifier
from airflow.sdk.exceptions import AirflowFailException

from evenhand.config.pipeline import Pipeline
from evenhand.config.schedule import Notifier, Schedule
from evenhand.errors import InputError


class GateRefusal(AirflowFailException):
    """The gate has refused the run's day."""


@dataclass(frozen=True)
class FailureCallback:
    """A task's failure callback, which Airflow calls after its last try."""

    name: str
    schedule: Schedule

    def __call__(self, context: Any) -> None:
        error = context.get("exception")
        refused = isinstance(error, GateRefusal)
        if settings := (refused and self.schedule.on_refusal) or self.schedule.on_failure:
            cause = str(error or "The task ended without a word, as when its process is killed.")
            _build(settings)({**context, "pipeline": self.name, "cause": cause})


def check_notifiers(pipeline: Pipeline) -> None:
    """Raises if a notifier cannot be made, so that this shows before the night that needs it."""
    for settings in filter(None, (pipeline.schedule.on_failure, pipeline.schedule.on_refusal)):
        _build(settings)


def _build(settings: Notifier) -> BaseNotifier:
    try:
        kind = pkgutil.resolve_name(settings.type)
        if isinstance(kind, type) and issubclass(kind, BaseNotifier):
            return kind(**settings.model_dump()["arguments"])
        reason = "it is not an Airflow notifier"
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        reason = str(error)
    raise InputError(f"schedule: the notifier {settings.type} cannot be used ({reason}).")
