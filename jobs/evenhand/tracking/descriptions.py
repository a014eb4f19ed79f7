"""The text on the pages of the registered model and its versions, in Markdown."""

import json
import os
import re

from evenhand.tracking.client import Tracker

WHAT = (
    "Returns each user's published list, and the visitors' list for an id that it does not know. "
    "It needs MLflow, pandas and PyArrow, and neither Spark nor Evenhand."
)
WARNINGS = {
    "replaced": "**Replaced** by a later attempt at its date. ",
    "withdrawn": "**Withdrawn** by a rollback: do not serve it. ",
    "failed": "**Never published**, because its run did not finish. ",
}


def of_model(tracker: Tracker) -> str:
    text = f"The alias `champion` is the live version, which may not be the latest. {WHAT}"
    return f"{text}\n\n{_snippet(tracker, f'models:/{tracker.name}@champion')}"


def of_version(tracker: Tracker, number: str, date: str, state: str) -> str:
    text = f"{WARNINGS.get(state, '')}The lists of {date}. {WHAT}"
    return f"{text}\n\n{_snippet(tracker, f'models:/{tracker.name}/{number}')}"


def _snippet(tracker: Tracker, model: str) -> str:
    address = os.environ.get("EVENHAND_MLFLOW_URL") or tracker.client.tracking_uri
    has_secret = not address.startswith("sqlite") and re.search(r"[@?]", address)
    connect = (
        "# Set MLFLOW_TRACKING_URI to this store's address first."
        if has_secret
        else f"mlflow.set_tracking_uri({json.dumps(address, ensure_ascii=False)})"
    )
    return f"""\
```python
import mlflow
import pandas as pd

{connect}
model = mlflow.pyfunc.load_model("{model}")
print(model.predict(pd.DataFrame({{"user": ["a visitor"]}})))
```"""
