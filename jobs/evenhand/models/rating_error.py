"""How far a rating model's predictions lie from the held-out ratings."""

import numpy as np

from evenhand.dataset.training import Training
from evenhand.metrics.list_stats import Metrics
from evenhand.models.base import Fitted
from evenhand.models.solvers.factorisation import factor_scorer
from evenhand.spark.blocks import Block, Totals, sum_blocks


def rating_error(model: Fitted, training: Training) -> Metrics:
    """RMSE, MAE and NMAE over known users and items, with predictions clipped to the scale."""
    scorer, columns = factor_scorer(model), training.histories.columns
    if not (model.value_range and scorer and "truth_values" in columns):
        return {}
    (lowest, highest), items = model.value_range, scorer.item_factors
    # What users rated down is among the ratings too.
    names = ("rated", "truth_rated", "truth_ratings")
    rated, held_out, ratings = names if "rated" in columns else ("history", "truth", "truth_values")

    def errors(block: Block) -> Totals:
        truth, users = block.ragged(held_out), scorer.user_factors(block)
        owners = truth.owners()
        known = (truth.values < len(items)) & (block.ragged(rated).lengths[owners] > 0)
        predicted = np.vecdot(users[owners[known]], items[truth.values[known]])
        actual = block.ragged(ratings).values[known].astype(np.float64)
        error = np.abs(predicted.clip(lowest, highest) - actual)
        return {"count": len(error), "absolute": error.sum(), "squared": error @ error}

    totals = sum_blocks(training.histories, errors)
    if not totals["count"]:
        return {}
    mae = float(totals["absolute"] / totals["count"])
    scaled = {"nmae": mae / (highest - lowest)} if highest > lowest else {}
    return {"rmse": float(totals["squared"] / totals["count"]) ** 0.5, "mae": mae, **scaled}
