"""Puts what a task found, or why it failed, on its run's page and at the end of its log."""

import logging
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk.exceptions import AirflowException, AirflowFailException

from evenhand.airflow.notify import Refusal
from evenhand.errors import EvenhandError, GateError, InputError

# A run's page lists its tasks, and their `map_index_template` is the one cell that they can fill.
HEADLINE_TEMPLATE = "{{ headline | default('') }}"
HEADLINE_LENGTH = 250
# Airflow does not wrap a log's lines.
SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")

log = logging.getLogger("airflow.task")


def show_headline(context: Any, text: str) -> None:
    """Puts a line on the run's page."""
    context["headline"] = textwrap.shorten(text, HEADLINE_LENGTH, placeholder="…")


@contextmanager
def explained(context: Any) -> Iterator[None]:
    """Shows a failure's cause. Bad input and refusals are not retried; all else is."""
    try:
        yield
    except EvenhandError as error:
        show_headline(context, str(error))
        # The DAG's overview quotes a failed task's error lines, and Airflow's own is a stack trace.
        log.error("%s", SENTENCE_BREAK.sub("\n", str(error)))
        if isinstance(error, GateError):
            raise Refusal(str(error)) from None
        if isinstance(error, InputError):
            raise AirflowFailException(str(error)) from None
        raise AirflowException(str(error)) from None


@contextmanager
def folded(title: str) -> Iterator[None]:
    """What is logged meanwhile is shown as one line, which opens on a click."""
    log.info("::group::%s", title)
    try:
        yield
    finally:
        log.info("::endgroup::")
