"""Matches new items to each user by their text, and shares the places fairly among them."""

from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_texts import ItemTexts
from evenhand.dataset.training import interaction_matrix
from evenhand.models.solvers.topk import top_k
from evenhand.recommend.candidates import MIN_SLICE_USERS, SLICE_SCORES
from evenhand.recommend.rerankers.chain import Candidates, Chains
from evenhand.recommend.rerankers.pool import Pool
from evenhand.recommend.rerankers.prices import Prices
from evenhand.recommend.rules.draft import NO_CANDIDATE
from evenhand.recommend.rules.rulebook import Rulebook
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NO_REASON

# A user chooses among this many of their best matches, beyond the places that there are to fill.
MATCHES = 30
# And among a few whose turn it is, so that an item which matches nobody is on offer too. These
# are what each of those adds to its likeness, which decides for a user whom nothing matches.
TURN_BONUSES = (0.02, 0.016, 0.012, 0.008, 0.004)
# The exposure prices that keep the few best matches from taking every place.
SHARING = Prices(eta=0.2)
MATCHED = "user int, items array<int>, scores array<float>, depth int"


@dataclass(frozen=True)
class Matcher:
    """Gives a block of users the columns of `MATCHED`, whose `items` are places in `new`."""

    rulebook: Rulebook
    # The numbers of the new items that the rules allow.
    new: Array
    texts: ItemTexts
    stride: int

    def __call__(self, users: Block) -> Columns:
        rows = max(MIN_SLICE_USERS, SLICE_SCORES // len(self.new))
        return Block.stacked(Block.of(self._matches(part)) for part in users.slices(rows)).columns

    def _matches(self, users: Block) -> Columns:
        likeness = np.zeros((len(users), len(self.new)), np.float32)
        self.texts.add_similarity(interaction_matrix(users, "binary", self.rulebook.size), likeness)
        turns = np.zeros_like(likeness)
        # Where there are more new items than users, each user's turns begin past the last one's.
        firsts = users["user"].astype(np.int64) * self.stride
        for later, bonus in reversed(list(enumerate(TURN_BONUSES))):
            turns[np.arange(len(users)), (firsts + later) % len(self.new)] = bonus
        likeness += turns
        likeness[self.rulebook.exclusions(users).among(self.new)] = -np.inf
        # No cosine is above 1, so adding 2 makes sure of those whose turn it is.
        depth = self.rulebook.rules.new_items + MATCHES + len(TURN_BONUSES)
        items = top_k(likeness + np.float32(2) * (turns > 0), depth)
        scores = likeness[items.owners(), items.values]
        return {"items": items, "scores": items.with_values(scores), "depth": items.lengths}


@dataclass(frozen=True)
class Newcomers:
    """The new items, at the prices that have settled over all users."""

    matcher: Matcher
    priced: Chains

    @staticmethod
    def of(rulebook: Rulebook, catalogue: Catalogue, candidates: Candidates) -> "Newcomers | None":
        """Settles the prices of the widened `catalogue`'s new items. None if it has none."""
        new = np.flatnonzero(catalogue.is_new & rulebook.allowed).astype(np.int32)
        if not len(new):
            return None
        stride = min(-(-len(new) // catalogue.training_users), len(TURN_BONUSES))
        matcher = Matcher(rulebook, new, ItemTexts.of(catalogue.items).only(new), stride)
        rows = candidates.rows
        if isinstance(rows, Block):
            rows = Block.of(matcher(rows))
        else:
            rows = map_blocks(rows.drop("items", "scores", "truth"), matcher, MATCHED)
        for_sale = Catalogue(catalogue.items.iloc[new], catalogue.training_users, len(new))
        market = replace(candidates, rows=rows, catalogue=for_sale, k=rulebook.rules.new_items)
        return Newcomers(matcher, Chains.fit([(SHARING,)], market))

    def offers(self, users: Block) -> Pool:
        """Each user's picks, and then their other matches."""
        (pool,) = self.priced.pools(Block.of(self.matcher(users)))
        items = pool.items.with_values(self.matcher.new[pool.items.values])
        return Pool(items, pool.scores, pool.depth, np.full(len(items.values), NO_CANDIDATE), users)

    def most_alike(self, users: Block, items: Ragged) -> Array:
        """For each of a user's `items`, the one of their history that adds most to its likeness."""
        vectors, found = self.matcher.texts.vectors, np.full(len(items.values), NO_REASON, np.int32)
        histories = interaction_matrix(users, "binary", self.matcher.rulebook.size)
        pairs = histories[items.owners()].tocoo()
        terms = vectors[pairs.col].multiply(vectors[items.values[pairs.row]]).sum(axis=1)
        best_first = np.lexsort((pairs.col, -terms))
        is_reason = (terms > 0) & ~self.matcher.rulebook.blocked[pairs.col]
        best_first = best_first[is_reason[best_first]]
        entries, firsts = np.unique(pairs.row[best_first], return_index=True)
        found[entries] = pairs.col[best_first[firsts]]
        return found
