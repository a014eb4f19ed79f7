"""Applies a recipe's `Rules` through their hooks: to forbid items, merchandise, and warn."""

import datetime as dt
from collections.abc import Callable, Sequence
from functools import cache, reduce

import numpy as np
import pandas as pd

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import require_column
from evenhand.dataset.training import Exclusions
from evenhand.recommend.rerankers.base import Candidates, Pool
from evenhand.recommend.rules.base import PlacerContext, WarningContext, is_in_force
from evenhand.recommend.rules.caps import CapRule
from evenhand.recommend.rules.draft import BlockLists, Draft, fallback_source
from evenhand.recommend.rules.filters import blocked_items
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import FROM_MODEL

# Forbidding items


def on_offer(rules: Rules, items: pd.DataFrame) -> Array:
    """Marks the items that some list may hold, if only in the place of a pin.

    Args:
        rules: The rules in force on the lists' date.
        items: A catalogue's table of items.
    """
    offered = np.ones(len(items), bool)
    for rule in rules.active():
        if (forbidden := rule.forbidden_items(items)) is None:
            continue
        if rule.gives_way_to_pins:
            forbidden = forbidden & ~items["id"].isin([pin.item for pin in rules.pin]).to_numpy()
        offered &= ~forbidden
    return offered


class ItemFilter:
    """The rules that forbid items, worked out for one catalogue and ready for any block of users.

    Attributes:
        allowed: Marks the items that no rule forbids to everybody.
        blocked: Marks the items that `rules.block` names.
        by_popularity: The allowed items of the fallback `popular`, best first.
        by_trend: The same for `trending`.
    """

    def __init__(self, rules: Rules, catalogue: Catalogue) -> None:
        # A pin shows an idle item only in its own place, so pins do not count here.
        self.allowed = on_offer(rules.model_copy(update={"pin": ()}), catalogue.items)
        self.blocked = blocked_items(rules.block, catalogue.items)
        by_popularity, by_trend = catalogue.ranking("popular"), catalogue.ranking("trending")
        self.by_popularity = by_popularity[self.allowed[by_popularity]]
        self.by_trend = by_trend[self.allowed[by_trend]]
        self._rules = rules.active()
        self._forbidden = np.flatnonzero(~self.allowed)
        self._masks = [mask for rule in self._rules if (mask := rule.per_user_mask(catalogue))]

    @property
    def has_masks(self) -> bool:
        """Whether users differ in what they may get, beyond what they have seen."""
        return bool(self._masks)

    def exclusions(self, users: Block) -> Exclusions:
        """Returns what the rules forbid to each user of a block of histories."""
        size = len(self.allowed)
        by_rule = (rule.forbidden_to_each(users, size) for rule in self._rules)
        to_each = reduce(Ragged.joined, (items for items in by_rule if items is not None))
        outside = [mask(users) for mask in self._masks]
        out_of_area = np.logical_or.reduce(outside) if outside else np.empty((0, size), bool)
        return Exclusions(self._forbidden, to_each, out_of_area)


def exclusions_of(rules: Rules, catalogue: Catalogue) -> Callable[[Block], Exclusions]:
    """Returns the function that says what the rules forbid to a block of a fold's users."""
    return ItemFilter(rules, catalogue).exclusions


# Merchandising


class Merchandiser:
    """The merchandising rules, worked out for one catalogue and ready for any block of users.

    Args:
        rules: The rules in force on the lists' date.
        catalogue: The fold's catalogue.
        k: The length of a full list.
        candidates: All users' candidates, for the rules that share places among users. Without
            them, such a rule places nothing.
    """

    def __init__(
        self, rules: Rules, catalogue: Catalogue, k: int, candidates: Candidates | None = None
    ) -> None:
        catalogue = catalogue.with_untrained
        self.k, self.fallback = k, rules.fallback
        self.item_filter = item_filter = ItemFilter(rules, catalogue)
        self.caps = rules.caps(catalogue)

        self.fallback_scores = catalogue.fallback_scores(rules.fallback) * rules.boosts(catalogue)
        by_score = np.argsort(-self.fallback_scores, kind="stable")
        self.fallback_ranking = by_score[(item_filter.allowed & catalogue.in_fallback)[by_score]]
        offered = by_score[on_offer(rules, catalogue.items)[by_score]]
        # A list that aimed past this length would search the whole catalogue in vain.
        self.longest = min(k, self.caps.longest_list(offered))

        context = PlacerContext(
            catalogue=catalogue,
            allowed=item_filter.allowed,
            blocked=item_filter.blocked,
            exclusions=item_filter.exclusions,
            fallback_scores=self.fallback_scores,
            ranking=offered,
            candidates=candidates,
        )
        self.placers = [placer for rule in rules.active() if (placer := rule.placer(context))]

    def __call__(self, pools: Sequence[Pool]) -> BlockLists:
        """Makes a block's lists from its pool before the chain and its pool after each step.

        Pins and new items take their places first. The last step's order counts for the rest.
        Where a cap leaves a gap that the last pool cannot fill, the pool before it does, and in
        the end the fallback. So a list is short only if no further item fits.
        """
        users = pools[0].block
        draft = Draft(self.k, self.caps, self.item_filter.exclusions(users))
        for placer in self.placers:
            placer.place(draft, pools)
        full = np.full(len(users), self.longest)
        for pool in reversed(pools):
            draft.add_from_pool(pool, self.item_filter.allowed, full, FROM_MODEL)
        if self.fallback != "none":
            source = fallback_source(self.fallback)
            draft.add_from_ranking(self.fallback_ranking, self.fallback_scores, full, source)
        return draft.finished()


def list_for_visitors(rules: Rules, catalogue: Catalogue, k: int) -> BlockLists:
    """Returns the one list for people who are not in the log: the fallback's, within the rules.

    Visitors get the popular items also where users get no fallback.
    """
    if rules.fallback == "none":
        rules = rules.model_copy(update={"fallback": "popular"})
    merchandiser = Merchandiser(rules, catalogue, k)
    if rules.has_merchandising:
        empty = dict.fromkeys(("history", "also_seen", "items", "scores"), Ragged.from_rows([[]]))
        return merchandiser([Pool.of(Block.of({**empty, "depth": np.zeros(1, np.int32)}))])
    # This gives the same list, and spares a run without such rules the compiling of their kernel.
    top = Ragged.from_rows([merchandiser.fallback_ranking[:k].tolist()])
    return BlockLists.of_fallback(top, rules.fallback, merchandiser.fallback_scores)


# Checking the rules against the items


def require_columns(rules: Rules, items: pd.DataFrame, section: str = "rules") -> None:
    """Raises InputError if a rule names an unknown column, even before the rule's first date."""
    for key, column in rules.columns():
        require_column(items, column, f"{section}.{key}")


def rule_warnings(
    rules: Rules, catalogue: Catalogue, k: int, date: dt.date, section: str = "rules"
) -> list[str]:
    """Returns a warning for each rule that matches nothing, or that another rule overrules.

    Args:
        rules: The rules as the pipeline file states them, with all their dates.
        catalogue: The catalogue of the lists that will be published.
        k: The length of a full list.
        date: The date of those lists.
        section: Where the rules are in the pipeline file.
    """
    in_force, items = rules.on(date), catalogue.with_untrained.items
    cap_rules = [rule for rule in rules.active() if isinstance(rule, CapRule)]

    @cache
    def visitors_list(with_caps: bool) -> BlockLists:
        applied = in_force if with_caps else in_force.without(lambda rule: rule in cap_rules)
        return list_for_visitors(applied, catalogue, k)

    blocks = {f"{section}.block.{number}": entry for number, entry in enumerate(rules.block)}
    context = WarningContext(
        section=section,
        date=date,
        k=k,
        items=items,
        on_offer=on_offer(in_force, items),
        blocks={key: entry for key, entry in blocks.items() if is_in_force(entry, date)},
        cap_keys=" and ".join(f"{section}.{key}" for rule in cap_rules for key in rule.cap_keys()),
        visitors_list=visitors_list,
    )
    return list(dict.fromkeys(text for rule in rules.active() for text in rule.warnings(context)))
