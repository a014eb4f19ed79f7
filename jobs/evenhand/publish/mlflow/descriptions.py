"""The text on the pages of the registered model and its versions, in Markdown."""

import json
import os
import re

from evenhand.metrics.list_stats import exposure_sentence
from evenhand.publish.mlflow.client import Tracker
from evenhand.publish.safe_text import escape_markdown
from evenhand.publish.versions import Version

WHAT = (
    "Returns each user's published list, and the visitors' list for an id that it does not know. "
    "It needs MLflow, pandas and PyArrow, and neither Spark nor Evenhand."
)
# The registry's tables show a description's first words as they are, so these have no markup.
WARNINGS = {
    "replaced": "Replaced by a later attempt at its date. ",
    "withdrawn": "Withdrawn by a rollback: do not serve it. ",
    "failed": "Never published, because its run did not finish. ",
}
# With more, a description could pass MLflow's limit of 5,000 characters.
LATEST_ACTIONS = 3


def of_model(tracker: Tracker) -> str:
    text = f"The alias champion is the live version, which may not be the latest. {WHAT}"
    return f"{text}\n\n{_snippet(tracker, f'models:/{tracker.name}@champion')}"


def of_version(
    tracker: Tracker, number: str, date: str, state: str, version: Version | None
) -> str:
    """`version` is None if the run never made one, or if another home did."""
    exposure = exposure_sentence(version.manifest.exposure) if version else ""
    actions = version.actions()[-LATEST_ACTIONS:] if version else []
    paragraphs = [
        f"{WARNINGS.get(state, '')}The lists of {date}. {exposure}".strip(),
        *(escape_markdown(action.sentence) for action in actions),
        WHAT,
        _snippet(tracker, f"models:/{tracker.name}/{number}"),
    ]
    return "\n\n".join(paragraphs)


def _snippet(tracker: Tracker, model: str) -> str:
    address = tracker.client.tracking_uri
    # The home's own store is read directly, since the server before it asks for a login.
    if not tracker.is_private:
        address = os.environ.get("EVENHAND_MLFLOW_URL") or address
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
