"""Versions of the published lists, the gate before them, and the places that readers get them from.

Start with `versions.py`, which says what a version is and which one is live, and then `gate.py`.
`sync.py` keeps MLflow (`mlflow/`) and the delivery target (`targets/`) equal to the live version.
`publish_version` in `pipeline/stages/publish.py` calls them in order for one run.
"""
