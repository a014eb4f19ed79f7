"""Moved to `meanings.py`."""

from evenhand.ingest.recognition.meanings import (  # noqa: F401
    MAX_EVENT_TYPES,
    event_roles,
    event_type_meaning,
)
