"""Truncated SVD with missing ratings as zeros (Cremonesi, Koren and Turrin, 2010)."""

import operator
from functools import partial

import numpy as np

from evenhand.config.models import PureSvd
from evenhand.models.base import Model, Training
from evenhand.models.factors import factor_model
from evenhand.models.matrix import Matrix, factorise
from evenhand.ragged import Array

ROUNDS = 10
SPARE_DIRECTIONS = 20


def fit(settings: PureSvd, training: Training) -> Model:
    if settings.input == "value":
        training = training.with_dislikes(signed=True)
    solve = partial(decompose, settings, training.catalogue.size)
    width = settings.factors + SPARE_DIRECTIONS
    return factor_model(*factorise(training, settings.input, width, solve))


def decompose(settings: PureSvd, item_count: int, matrix: Matrix) -> tuple[Array, Array]:
    """Subspace iteration. Spare directions make the wanted ones converge in few rounds."""
    width = min(settings.factors + SPARE_DIRECTIONS, item_count)
    items = np.random.default_rng(settings.seed).standard_normal((item_count, width), np.float32)
    for _ in range(ROUNDS):
        users = matrix.users.map(operator.matmul, items)
        items = np.linalg.qr(matrix.items.map(operator.matmul, users)).Q
    users = matrix.users.map(operator.matmul, items)
    axes = np.linalg.eigh(users.T @ users).eigenvectors[:, ::-1][:, : settings.factors]
    return users @ axes, items @ axes
