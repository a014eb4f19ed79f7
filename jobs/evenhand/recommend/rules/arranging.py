"""Makes lists that keep the caps and hold the pins and new items, from what a chain has left."""

from collections.abc import Sequence

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.recommend.rerankers.chain import Candidates
from evenhand.recommend.rerankers.pool import Pool
from evenhand.recommend.rules.boost import boost_factors
from evenhand.recommend.rules.caps import Caps
from evenhand.recommend.rules.draft import NO_CANDIDATE, Draft, FinishedLists, finite, source_of
from evenhand.recommend.rules.filters import matches
from evenhand.recommend.rules.new_items import Newcomers
from evenhand.recommend.rules.rulebook import Rulebook, on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import FROM_MODEL, NEW, PINNED


class Arranger:
    """The rules that arrange lists, worked out for one catalogue and ready for any block."""

    def __init__(
        self, rules: Rules, catalogue: Catalogue, k: int, candidates: Candidates | None = None
    ) -> None:
        """Without all users' `candidates`, on which prices settle, it places no new items."""
        catalogue = catalogue.with_untrained
        self.rules, self.k, self.rulebook = rules, k, Rulebook(rules, catalogue)
        self.caps = Caps.of(rules, catalogue)
        self.shares = catalogue.shares(rules.fallback) * boost_factors(rules.boost, catalogue)
        ranking = np.argsort(-self.shares, kind="stable")
        self.ranking = ranking[on_offer(rules, catalogue.items)[ranking]]
        # A list that aimed past this would search the whole catalogue in vain.
        self.longest = min(k, self.caps.room(self.ranking))
        self.fallback = ranking[(self.rulebook.allowed & catalogue.in_fallback)[ranking]]
        # A pin of one item has no second choice, so no other pin may take its room.
        pins = sorted(rules.pin, key=lambda pin: (pin.item is None, pin.rank))
        self.pins = {
            pin.rank: matches(pin, catalogue.items) & (self.rulebook.allowed | bool(pin.item))
            for pin in pins
        }
        self.newcomers = None
        if rules.new_items and candidates:
            self.newcomers = Newcomers.of(self.rulebook, catalogue, candidates)

    def __call__(self, pools: Sequence[Pool]) -> FinishedLists:
        """The lists, from the pool before a chain and the pools after each of its steps.

        The last step's order counts. Where a cap leaves a gap that its pool cannot fill, the pool
        before it does, and in the end the fallback.
        """
        users, allowed = pools[0].block, self.rulebook.allowed
        draft = Draft(self.k, self.caps, self.rulebook.exclusions(users))
        for rank, wanted in self.pins.items():
            one_more = draft.lengths + 1
            for pool in reversed(pools):
                draft.take(pool, wanted, one_more, PINNED, rank)
            draft.fill(self.ranking[wanted[self.ranking]], self.shares, one_more, PINNED, rank)
        if self.newcomers:
            goals = draft.lengths + self.rules.new_items
            draft.take(self.newcomers.offers(users), allowed, goals, NEW)
        full = np.full(len(users), self.longest)
        for pool in reversed(pools):
            draft.take(pool, allowed, full, FROM_MODEL)
        if self.rules.fallback != "none":
            draft.fill(self.fallback, self.shares, full, source_of(self.rules.fallback))
        return draft.finished()


def list_for_visitors(rules: Rules, catalogue: Catalogue, k: int) -> FinishedLists:
    """The one list of people who are not in the log: the fallback's, within the rules."""
    if rules.fallback == "none":
        rules = rules.model_copy(update={"fallback": "popular"})
    arranger = Arranger(rules, catalogue, k)
    if rules.arranges_lists:
        nothing = dict.fromkeys(("history", "also_seen", "items", "scores"), Ragged.from_rows([[]]))
        return arranger([Pool.of(Block.of({**nothing, "depth": np.zeros(1, np.int32)}))])
    # This gives the same, and spares a run without such rules the compiling of their kernel.
    top = arranger.fallback[:k]
    sources, origins = (np.full(len(top), x) for x in (source_of(rules.fallback), NO_CANDIDATE))
    return FinishedLists(
        Ragged.from_rows([top.tolist()]), sources, finite(arranger.shares[top]), origins
    )
