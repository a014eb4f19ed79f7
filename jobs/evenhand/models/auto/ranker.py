"""Learns from examples how likely a user is to take a candidate."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import lightgbm
import numpy as np

from evenhand.dataset.weights import ideal_dcg
from evenhand.models.auto.candidates import TOP, is_support
from evenhand.models.auto.examples import Examples
from evenhand.models.auto.forest import MAX_LEAVES, Forest
from evenhand.spark.ragged import Array

PARTS = 3
MAX_TREES, PATIENCE = 120, 10
SETTINGS = {
    "objective": "binary",
    "num_leaves": MAX_LEAVES,
    "learning_rate": 0.12,
    # Thresholds drawn at random fit the accidents of one window less.
    "extra_trees": True,
    "feature_fraction": 0.5,
    "lambda_l2": 10,
    "min_data_in_leaf": 100,
    "max_bin": 63,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}
# Of the misses below this place by votes, one in so many is learnt from, and counts for all.
ALL_MISSES, ONE_MISS_IN = 20, 8


@dataclass(frozen=True)
class Ranker:
    forest: Forest
    # For each example, the log-odds from the trees that never saw its user.
    unseen_scores: Array
    # For each feature, how much its splits lowered the loss.
    gains: Array


def learn(examples: Examples) -> Ranker:
    """Divides the users into parts, boosts trees without each part in turn, and averages them.

    The part that is left out says when to stop, and gives a fair measure of the result.
    """
    items, labels = examples.items, examples.labels
    owners, places = items.owners(), items.positions()
    keys = examples.keys.astype(np.int64)[owners]
    is_sure = labels | (places < ALL_MISSES)
    is_used = is_sure | ((places + keys) % ONE_MISS_IN == 0)
    # As in nDCG, a user who takes many items counts for no more than one who takes few.
    ideal = ideal_dcg(examples.truth, TOP)
    weights = np.where(is_sure, 1, ONE_MISS_IN) * (ideal.mean() / ideal)[owners]
    parts = keys % PARTS
    settings = SETTINGS | {"monotone_constraints": [int(is_support(x)) for x in examples.names]}

    def dataset(rows: Array, like: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        features = examples.features[:, rows].T
        return lightgbm.Dataset(features, labels[rows], like, weights[rows], params=settings)

    def boosted(part: int) -> lightgbm.Booster:
        training = dataset(is_used & (parts != part))
        left_out = dataset(is_used & (parts == part), training)
        stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
        return lightgbm.train(settings, training, MAX_TREES, [left_out], callbacks=[stopping])

    with ThreadPoolExecutor(PARTS) as pool:
        boosters = list(pool.map(boosted, range(PARTS)))
    models = [booster.dump_model() for booster in boosters]
    unseen = np.zeros(len(labels))
    for part, model in enumerate(models):
        unseen[parts == part] = Forest.mean_of([model]).score(examples.features[:, parts == part])
    gains = np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)
    return Ranker(Forest.mean_of(models), unseen, gains)
