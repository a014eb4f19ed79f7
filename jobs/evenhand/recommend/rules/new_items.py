"""`rules.new_items`: gives each list's last places to new items, which no model knows yet.

New items are matched to a user by the cosine between their texts and those of the user's history.
Exposure prices then spread the places over all users, so that the best matches do not take them
all. (A sentence model, all-MiniLM-L6-v2, matched no better than TF-IDF on Online Retail.)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_texts import ItemTexts
from evenhand.dataset.training import Exclusions, interaction_matrix
from evenhand.deferred import np
from evenhand.models.base import Model
from evenhand.models.search import users_per_slice
from evenhand.models.topk import top_k
from evenhand.recommend.rerankers.base import Chains, Pool
from evenhand.recommend.rerankers.chain import fit_chains
from evenhand.recommend.rerankers.prices import Prices
from evenhand.recommend.rules.base import Placer, PlacerContext, Rule, WarningContext
from evenhand.recommend.rules.draft import NO_CANDIDATE, BlockLists, Draft
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import NEW

# A user chooses among this many of their best matches, beyond the places that there are to fill.
SPARE_MATCHES = 30
# New items also take turns as candidates, five for each user, so that an item which matches nobody
# is on offer too. These are added to their cosines, and decide for a user whom nothing matches.
TURN_BONUSES = (0.02, 0.016, 0.012, 0.008, 0.004)
# The exposure prices that keep the few best matches from taking every place.
PRICES = Prices(eta=0.2)
MATCHES_SCHEMA = "user int, items array<int>, scores array<float>, depth int"


class NewItems(Rule[int]):
    """Places as many new items as the setting says. The visitors' list gets none."""

    effect = "reserve places for new items"
    places_untrained_items = True

    def check(self, model: Model, k: int) -> None:
        if self.setting > k:
            raise ValueError(f"rules.new_items takes {self.setting} places, but k is {k}")

    def placer(self, context: PlacerContext) -> Placer | None:
        """Matches all users to the new items, and solves for those items' prices."""
        catalogue, candidates = context.catalogue, context.candidates
        if candidates is None:
            return None
        new = np.flatnonzero(catalogue.is_new & context.allowed).astype(np.int32)
        if not len(new):
            return None
        matcher = _Matcher(
            new=new,
            places=self.setting,
            texts=ItemTexts.of(catalogue.items).only(new),
            catalogue_size=catalogue.size,
            exclusions=context.exclusions,
            turn_stride=min(math.ceil(len(new) / catalogue.training_users), len(TURN_BONUSES)),
        )
        rows = candidates.rows
        if isinstance(rows, Block):
            rows = Block.of(matcher(rows))
        else:
            rows = map_blocks(rows.drop("items", "scores", "truth"), matcher, MATCHES_SCHEMA)
        only_new = Catalogue(catalogue.items.iloc[new], catalogue.training_users, len(new))
        matched = replace(candidates, rows=rows, catalogue=only_new, k=self.setting)
        priced = fit_chains([(PRICES,)], matched)
        return _NewItemPlacer(matcher, priced, context.allowed, context.blocked)

    def warnings(self, context: WarningContext) -> Iterator[str]:
        if not (context.items["new"] & context.on_offer).any():
            yield f"{context.section}.{self.key} has no item to place: none on offer is new."


@dataclass(frozen=True)
class _Matcher:
    """Gives a block of users their candidates among the new items, as indices into `new`."""

    # The numbers of the new items that the rules allow.
    new: Array
    # How many places of a list are theirs.
    places: int
    texts: ItemTexts
    catalogue_size: int
    exclusions: Callable[[Block], Exclusions]
    # How far each user's turns begin past those of the user before. It is above 1 where there are
    # more new items than users.
    turn_stride: int

    def __call__(self, users: Block) -> Columns:
        slices = users.slices(users_per_slice(len(self.new)))
        return Block.stacked(Block.of(self._best_matches(part)) for part in slices).columns

    def _best_matches(self, users: Block) -> Columns:
        similarity = np.zeros((len(users), len(self.new)), np.float32)
        histories = interaction_matrix(users, "binary", self.catalogue_size)
        self.texts.add_similarity(histories, similarity)
        bonuses = np.zeros_like(similarity)
        first_turns = users["user"].astype(np.int64) * self.turn_stride
        for turn, bonus in reversed(list(enumerate(TURN_BONUSES))):
            bonuses[np.arange(len(users)), (first_turns + turn) % len(self.new)] = bonus
        similarity += bonuses
        similarity[self.exclusions(users).among(self.new)] = -np.inf
        depth = self.places + SPARE_MATCHES + len(TURN_BONUSES)
        # No cosine is above 1, so adding 2 makes sure of the items whose turn it is.
        items = top_k(similarity + np.float32(2) * (bonuses > 0), depth)
        scores = similarity[items.owners(), items.values]
        return {"items": items, "scores": items.with_values(scores), "depth": items.lengths}


@dataclass(frozen=True)
class _NewItemPlacer(Placer):
    matcher: _Matcher
    # One chain, which picks among a user's matches at the solved prices.
    priced: Chains
    allowed: Array
    blocked: Array

    def place(self, draft: Draft, pools: Sequence[Pool]) -> None:
        """Adds each user's picks. If one does not fit the list, their next match takes its turn."""
        users = pools[0].block
        (matched,) = self.priced.pools(Block.of(self.matcher(users)))
        items = matched.items.with_values(self.matcher.new[matched.items.values])
        origins = np.full(len(items.values), NO_CANDIDATE)
        pool = Pool(items, matched.scores, matched.depth, origins, users)
        draft.add_from_pool(pool, self.allowed, draft.lengths + self.matcher.places, NEW)

    def give_reasons(self, users: Block, lists: BlockLists, because: Array) -> None:
        """A new item's reason is the item of the user's history that adds most to its cosine."""
        is_new, vectors = lists.sources == NEW, self.matcher.texts.vectors
        new = lists.items.where(is_new)
        histories = interaction_matrix(users, "binary", self.matcher.catalogue_size)
        # A row for each new entry, and a column for each item of its user's history.
        pairs = histories[new.owners()].tocoo()
        terms = vectors[pairs.col].multiply(vectors[new.values[pairs.row]]).sum(axis=1)
        best_first = np.lexsort((pairs.col, -terms))
        can_be_reason = (terms > 0) & ~self.blocked[pairs.col]
        best_first = best_first[can_be_reason[best_first]]
        entries, firsts = np.unique(pairs.row[best_first], return_index=True)
        because[np.flatnonzero(is_new)[entries]] = pairs.col[best_first[firsts]]
