"""Moved to `meanings.py`."""

from evenhand.ingest.recognition.meanings import (  # noqa: F401
    OrderLines,
    question_about_statuses,
    undone_and_failed,
    unknown_statuses,
)

question_about = question_about_statuses
