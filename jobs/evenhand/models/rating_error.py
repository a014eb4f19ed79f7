"""How far a rating model's predictions lie from the held-out ratings."""

import numpy as np

from evenhand.models.base import Fitted, Training
from evenhand.results import Metrics
from evenhand.spark.blocks import Block, Totals, sum_blocks


def rating_error(model: Fitted, training: Training) -> Metrics:
    """RMSE, MAE and NMAE over known users and items, with predictions clipped to the scale."""
    users, items = model.user_factors, model.item_factors
    if not model.value_range or users is None or items is None:
        return {}
    if "truth_values" not in training.histories.columns:
        return {}
    lowest, highest = model.value_range

    def errors(block: Block) -> Totals:
        truth = block.ragged("truth")
        owners = truth.owners()
        known = (truth.values < len(items)) & (block.ragged("history").lengths[owners] > 0)
        predicted = np.vecdot(users[block["user"][owners[known]]], items[truth.values[known]])
        actual = block.ragged("truth_values").values[known].astype(np.float64)
        error = np.abs(predicted.clip(lowest, highest) - actual)
        return {"count": len(error), "absolute": error.sum(), "squared": error @ error}

    totals = sum_blocks(training.with_dislikes().histories, errors)
    if not totals["count"]:
        return {}
    mae = float(totals["absolute"] / totals["count"])
    scaled = {"nmae": mae / (highest - lowest)} if highest > lowest else {}
    return {"rmse": float(totals["squared"] / totals["count"]) ** 0.5, "mae": mae, **scaled}
