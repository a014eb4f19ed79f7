"""Has RecTools make lists for Evenhand's own folds, in the Python that `RECTOOLS_PYTHON` names."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.harness import measure
from evenhand.dataset.folds import Fold
from evenhand.spark.ragged import Ragged

PYTHON = os.environ.get("RECTOOLS_PYTHON")
SCRIPT = Path(__file__).with_name("rectools_models.py")


class RecTools:
    """Its models for one log. They are tuned on the first validation fold that they are given."""

    def __init__(self, days: int | None, repeats: bool) -> None:
        self.protocol = {"days": days, "repeats": repeats}
        self.settings: dict | None = None

    def lists(self, fold: Fold, validation: Fold, users: list[int]) -> dict[str, Ragged]:
        if not PYTHON:
            return {}
        if not self.settings:
            self.settings = self._run("tune", validation, {})
            print(f"  RecTools picks {self.settings}", flush=True)
        return {
            f"RecTools' {name}": Ragged.from_rows(lists.get(str(user), []) for user in users)
            for name, lists in self._run("recommend", fold, self.settings).items()
        }

    def _run(self, job: str, fold: Fold, settings: dict) -> dict:
        known = fold.training.histories.where("size(history) > 0")
        visits = known.selectExpr("user as user_id", "inline(arrays_zip(visits, times))")
        events = visits.selectExpr(
            "user_id", "visits as item_id", "timestamp_micros(times) as datetime"
        )
        truth = known.selectExpr("user as user_id", "explode(truth) as item_id")
        with tempfile.TemporaryDirectory() as folder:
            events.toPandas().to_csv(f"{folder}/events.csv", index=False)
            truth.toPandas().to_csv(f"{folder}/truth.csv", index=False)
            arguments = job, folder, json.dumps(self.protocol), json.dumps(settings)
            return measure(str(SCRIPT), *arguments, python=PYTHON).result
