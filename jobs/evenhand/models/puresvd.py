"""Truncated SVD with missing ratings as zeros (Cremonesi, Koren and Turrin, 2010)."""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import NonNegativeInt

from evenhand.dataset.draws import draw_centred_rows
from evenhand.dataset.settings import Input
from evenhand.dataset.training import Training
from evenhand.deferred import np, sparse
from evenhand.models.base import FactorCount, Fitted, Model
from evenhand.models.solvers.factorisation import FactorScorer, Matrix, MatrixReader, factorise
from evenhand.spark.ragged import Array

ROUNDS = 10
# Iterating on more directions than are wanted makes the wanted ones converge in few rounds.
SPARE_DIRECTIONS = 20


class PureSvd(Model):
    """Truncated SVD, with missing ratings as zeros (Cremonesi, Koren and Turrin, 2010).

    With `input: value`, a dislike counts as its value or 0, whichever is lower.
    """

    explanation = "Finds the main patterns in who chose what, and offers what fits the user's."
    lists_for = ("user", "item")
    finds_similar_items = True

    type: Literal["puresvd"] = "puresvd"
    input: Input = "value"
    """The number that fills the matrix for each user-item pair."""
    factors: FactorCount = 20
    """The number of singular vectors to keep. The items' factors may take up to 4 GiB."""
    seed: NonNegativeInt = 0
    """The seed of the random vectors that the iteration starts from."""

    def fit(self, training: Training) -> Fitted:
        reader = MatrixReader(self.input, training.catalogue.size, "signed_ratings")
        learn = partial(decompose, self, training.catalogue.keys)
        items = factorise(training, reader, self.factors + SPARE_DIRECTIONS, learn)
        return FactorScorer(reader, partial(_times, items), items).fitted()


def decompose(settings: PureSvd, item_keys: Array, matrix: Matrix) -> Array:
    """Returns the items' factors, by subspace iteration. A user's are their row times those."""
    width = min(settings.factors + SPARE_DIRECTIONS, len(item_keys))
    items = draw_centred_rows(item_keys, width, settings.seed)
    for _ in range(ROUNDS + 1):
        basis = items
        product, gram = matrix.round(
            partial(_times, basis), lambda users, _: partial(_times, users)
        )
        items = np.linalg.qr(product).Q
    axes = np.linalg.eigh(gram).eigenvectors[:, ::-1][:, : settings.factors]
    return np.asarray(basis @ axes, np.float32)


def _times(table: Array, rows: sparse.csr_array) -> Array:
    return np.asarray(rows @ table)
