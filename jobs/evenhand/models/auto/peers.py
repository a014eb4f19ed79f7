"""What `auto` learns from the users' attributes: the candidate model `peers`, and its features.

A user's peers are those who share their country, their segment and so on. An attribute whose groups
all have the same taste is passed over.
"""

from __future__ import annotations

from dataclasses import dataclass

from evenhand.dataset.training import Training
from evenhand.deferred import np, sparse
from evenhand.models.auto.features import Features, group_name
from evenhand.models.base import Fitted
from evenhand.models.group_tastes import GroupTastes, group_tastes
from evenhand.models.solvers.sparse_scorers import SparseScorer
from evenhand.models.topk import top_k
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

# Each group offers so many of its best items.
PER_GROUP = 300


@dataclass(frozen=True)
class PeersScorer(SparseScorer):
    """Scores an item by its trend, times its lift in each of the user's groups."""

    trend: Array
    # By the attribute's name, in the order of the users' column `groups`.
    tastes: dict[str, GroupTastes]
    # For each attribute, groups × items with a 1 for the best items. Its last row is empty.
    best_items: list[sparse.csr_array]

    @staticmethod
    def of(trend: Array, tastes: dict[str, GroupTastes]) -> PeersScorer:
        best_items = []
        for taste in tastes.values():
            scores = (trend * np.exp(row[taste.columns]) for row in taste.log_lifts[:-1])
            rows = [top_k(row[None], PER_GROUP).values.tolist() for row in scores]
            best = Ragged.from_rows([*rows, []])
            parts = np.ones(len(best.values), np.float32), best.values, best.offsets
            best_items.append(sparse.csr_array(parts, (best.size, len(trend))))
        return PeersScorer(trend, tastes, best_items)

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        first, *others = (x[of] for x, of in zip(self.best_items, self._groups(users), strict=True))
        offered = sum(others, first)
        items = Ragged(offered.indptr.astype(np.int32), offered.indices.astype(np.int32))
        scores = self.trend[items.values] * np.exp(sum(self.features(users, items).values()))
        return sparse.csr_array((scores, items.values, items.offsets), offered.shape)

    def features(self, users: Block, items: Ragged) -> Features:
        """Returns, for each attribute, the logarithm of each item's lift in its user's group."""
        owners = items.owners()
        return {
            f"{group_name('users', name)}/lift": taste.log_lift(groups[owners], items.values)
            for (name, taste), groups in zip(self.tastes.items(), self._groups(users), strict=True)
        }

    def _groups(self, users: Block) -> Array:
        """Returns attributes × users, with each user's group, or -1."""
        return users.ragged("groups").values.reshape(len(users), len(self.tastes)).T


def fit_peers(training: Training) -> Fitted | None:
    """Returns a `PeersScorer` with the users' groups as its state, if groups differ in taste."""
    if not (of_users := training.user_attributes):
        return None
    # Only a cut in time tells whether a held-out event gave a value, which would be a leak.
    known = [x for x in of_users.attributes if training.horizon or not x.is_from_log]
    if not (attributes := [each for each in known if each.group_names]):
        return None
    pairs = zip(attributes, group_tastes(training, attributes), strict=True)
    if not (useful := [(attribute, taste) for attribute, taste in pairs if taste.differ]):
        return None
    scorer = PeersScorer.of(training.catalogue.trend, {x.name: taste for x, taste in useful})
    groups = of_users.groups([attribute for attribute, _ in useful], before=training.now)
    return Fitted(scorer, per_user=(groups,))
