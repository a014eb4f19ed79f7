"""Decides whether a log's rows are good enough for a run to go on.

`row_checks.py` is applied during ingest, to how many rows were rejected and filtered. The stage
`validate` then checks the events that are left with Great Expectations (`expectations.py`), and
keeps the result and a page about it (`data_docs.py`).
"""
