"""Puts what a task found, or why it failed, on its run's page and at the end of its log."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk.exceptions import AirflowException, AirflowFailException

from evenhand.airflow.notify import GateRefusal
from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.publish.safe_text import redact

# A run's page lists its tasks, and their `map_index_template` is the one cell that they can fill.
HEADLINE_TEMPLATE = "{{ headline | default('') }}"
HEADLINE_LENGTH = 250
# All but the last two parts of a long path. The log has the whole of it.
LEADING_FOLDERS = re.compile(r"(?<!\S)/(?:[^\s/]+/){2,}(?=[^\s/]+/[^\s/])")
# Airflow does not wrap a log's lines.
SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")

log = logging.getLogger("airflow.task")


def show_headline(context: Any, text: str) -> None:
    """Puts a line on the run's page. A long one loses its middle, as a remedy comes at the end."""
    line = LEADING_FOLDERS.sub("…/", " ".join(text.split()))
    if len(line) > HEADLINE_LENGTH:
        half = HEADLINE_LENGTH // 2 - 1
        line = f"{line[:half].rsplit(' ', 1)[0]} … {line[-half:].split(' ', 1)[-1]}"
    context["headline"] = line[:HEADLINE_LENGTH]


@contextmanager
def reporting_failures(context: Any) -> Iterator[None]:
    """Shows a failure's cause. Bad input and refusals are not retried; all else is."""
    try:
        yield
    except EvenhandError as error:
        message = redact(str(error))
        if "headline" not in context:
            show_headline(context, message)
        # The DAG's overview quotes a failed task's error lines, and Airflow's own is a stack trace.
        log.error("%s", SENTENCE_BREAK.sub("\n", message))
        if isinstance(error, GateError):
            raise GateRefusal(message) from None
        if isinstance(error, InputError):
            raise AirflowFailException(message) from None
        raise AirflowException(message) from None


@contextmanager
def folded(title: str) -> Iterator[None]:
    """What is logged meanwhile is shown as one line, which opens on a click."""
    log.info("::group::%s", title)
    try:
        yield
    finally:
        log.info("::endgroup::")
