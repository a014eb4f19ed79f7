"""Truncated SVD with missing ratings as zeros (Cremonesi, Koren and Turrin, 2010)."""

from __future__ import annotations

import operator
from functools import partial
from typing import Literal

from pydantic import NonNegativeInt

from evenhand.config.models import FactorCount, Input, Model
from evenhand.deferred import np
from evenhand.models.base import Fitted, Training
from evenhand.models.solvers.factors import fitted_factors
from evenhand.models.solvers.matrix import Matrix, factorise
from evenhand.ragged import Array

ROUNDS = 10
SPARE_DIRECTIONS = 20


class PureSvd(Model):
    type: Literal["puresvd"] = "puresvd"
    input: Input = "value"
    factors: FactorCount = 20
    seed: NonNegativeInt = 0

    def fit(self, training: Training) -> Fitted:
        if self.input == "value":
            training = training.with_dislikes(signed=True)
        solve = partial(decompose, self, training.catalogue.size)
        width = self.factors + SPARE_DIRECTIONS
        return fitted_factors(*factorise(training, self.input, width, solve))


def decompose(settings: PureSvd, item_count: int, matrix: Matrix) -> tuple[Array, Array]:
    """Finds the user and item factors by subspace iteration.

    Spare directions make the wanted ones converge in few rounds.
    """
    width = min(settings.factors + SPARE_DIRECTIONS, item_count)
    items = np.random.default_rng(settings.seed).standard_normal((item_count, width), np.float32)
    for _ in range(ROUNDS):
        users = matrix.users.map(operator.matmul, items)
        items = np.linalg.qr(matrix.items.map(operator.matmul, users)).Q
    users = matrix.users.map(operator.matmul, items)
    axes = np.linalg.eigh(users.T @ users).eigenvectors[:, ::-1][:, : settings.factors]
    return users @ axes, items @ axes
