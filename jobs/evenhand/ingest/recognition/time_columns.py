"""Moved to `columns.py`."""

from evenhand.ingest.recognition.columns import usual_time_format  # noqa: F401
