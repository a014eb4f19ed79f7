"""Matches new items to each user by their text, and shares the places fairly among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from evenhand.catalogue import Catalogue
from evenhand.models.base import interaction_matrix
from evenhand.models.solvers.topk import top_k
from evenhand.ragged import Ragged
from evenhand.recipes.listed import NO_CANDIDATE
from evenhand.recipes.retrieval import MIN_SLICE_USERS, SLICE_SCORES
from evenhand.recipes.rules import Rulebook
from evenhand.rerank.chain import Candidates, Chains
from evenhand.rerank.pool import Pool
from evenhand.rerank.prices import Prices
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.texts import item_vectors

# A user chooses among this many of their best matches, beyond the places that there are to fill.
MATCHES = 30
# And among a few whose turn it is, so that an item which matches nobody is on offer too. These
# are what each of those adds to its likeness, which decides for a user whom nothing matches.
TURN_BONUSES = (0.02, 0.016, 0.012, 0.008, 0.004)
# The exposure prices that keep the few best matches from taking every place.
SHARING = Prices(eta=0.2)


@dataclass(frozen=True)
class Matcher:
    """Gives a block of users their `items` (places in `new`), `scores` and `depth`."""

    rulebook: Rulebook
    # The numbers of the new items that the rules allow.
    new: np.ndarray
    vectors: sparse.csr_array

    def __call__(self, users: Block) -> Columns:
        rows = max(MIN_SLICE_USERS, SLICE_SCORES // len(self.new))
        return Block.stacked(Block.of(self._matches(part)) for part in users.slices(rows)).columns

    def _matches(self, users: Block) -> Columns:
        tastes = interaction_matrix(users, "binary", self.vectors.shape[0]) @ self.vectors
        lengths = np.sqrt(tastes.multiply(tastes).sum(axis=1))
        likeness = (tastes @ self.vectors[self.new].T).toarray() / np.maximum(lengths, 1e-9)[
            :, None
        ]
        turns = np.zeros_like(likeness)
        for later, bonus in reversed(list(enumerate(TURN_BONUSES))):
            turns[np.arange(len(users)), (users["user"] + later) % len(self.new)] = bonus
        likeness += turns
        likeness[self.rulebook.exclusions(users).among(self.new)] = -np.inf
        # No cosine is above 1, so adding 2 makes sure of those whose turn it is.
        depth = self.rulebook.rules.new_items + MATCHES + len(TURN_BONUSES)
        items = top_k(likeness + np.float32(2) * (turns > 0), depth)
        scores = likeness[items.owners(), items.values].astype(np.float32)
        return {"items": items, "scores": items.with_values(scores), "depth": items.lengths}


def newcomers(
    rulebook: Rulebook, catalogue: Catalogue, candidates: Candidates
) -> Callable[[Block], Pool] | None:
    """Settles the new items' prices over all users, and returns what offers them to any block.

    The pool that it gives has each user's picks first. It is None if no item is new. `catalogue`
    is the widened one.
    """
    new = np.flatnonzero(catalogue.is_new & rulebook.allowed).astype(np.int32)
    if not (rulebook.rules.new_items and len(new)):
        return None
    matcher, rows = Matcher(rulebook, new, item_vectors(catalogue.items)), candidates.rows
    if isinstance(rows, Block):
        rows = Block.of(matcher(rows))
    else:
        unscored = rows.drop("items", "scores", "truth", "popular", "trending")
        rows = map_blocks(
            unscored, matcher, "user int, items array<int>, scores array<float>, depth int"
        )
    for_sale = Catalogue(catalogue.items.iloc[new], catalogue.training_users, len(new))
    market = replace(candidates, rows=rows, catalogue=for_sale, k=rulebook.rules.new_items)
    priced = Chains.fit([(SHARING,)], market)

    def offer(users: Block) -> Pool:
        (pool,) = priced.pools(Block.of(matcher(users)))
        items: Ragged = pool.items.with_values(new[pool.items.values])
        return Pool(items, pool.scores, pool.depth, np.full(len(items.values), NO_CANDIDATE), users)

    return offer
