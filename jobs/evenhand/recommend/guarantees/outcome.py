"""Turns a shard's solution into lists, and all shards' results into a summary and a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evenhand.recommend.guarantee_settings import COVERAGE_KEY, Guarantees
from evenhand.recommend.guarantees.auction import Solution
from evenhand.recommend.guarantees.bounds import (
    BY_RANK,
    NO_CEILING,
    PLACES,
    Groups,
    count_exposure,
)
from evenhand.recommend.guarantees.replacements import Options
from evenhand.recommend.guarantees.summary import GuaranteeOutcome
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns
from evenhand.spark.ragged import Array

# Users are counted by their loss, from 0 to 1, in so many steps.
LOSS_STEPS = 1_000
WORST_SHARE = 0.1


@dataclass(frozen=True)
class Changes:
    """What the guarantees did to some users' lists. `+` pools the users of two shards.

    Attributes:
        exposure: Each item's exposure afterwards, as `count_exposure` gives it.
        loss_by_item: Each user's loss of score, shared among the items that joined their list, in
            the first row, and among those that left it, in the second.
        size: The summed magnitude of the scores before, of which losses are shares.
        users_by_loss: For each step of loss, the number of users and the sum of their losses.
        places_replaced: How many entries were replaced.
        lists_changed: On how many lists.
    """

    exposure: Array
    loss_by_item: Array
    size: float
    users_by_loss: Array
    places_replaced: int
    lists_changed: int

    def __add__(self, other: "Changes") -> "Changes":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Changes(*(ours + theirs for ours, theirs in pairs))

    @property
    def score_loss(self) -> float:
        return float(self.loss_by_item[0].sum() / (self.size or 1))

    @property
    def lists(self) -> int:
        return int(self.users_by_loss[0].sum())

    @property
    def worst_tenth_loss(self) -> float:
        users, losses = self.users_by_loss[:, ::-1]
        worst = max(WORST_SHARE * users.sum(), 1)
        counted = np.clip(worst - (np.cumsum(users) - users), 0, users)
        return float((losses * counted / np.maximum(users, 1)).sum() / worst)


def apply_solution(
    drafts: Block, options: Options, solution: Solution, item_count: int
) -> tuple[Columns, Changes]:
    """Returns the columns of the drafts that the solution changes, and what it changed."""
    chosen, originals = solution.chosen, drafts.ragged("items")
    owners, scores = chosen.owners(), drafts.ragged("option_scores").values
    among_options = chosen.values - options.items.offsets[owners]
    is_new = among_options >= options.lengths[owners]
    # For each entry that stays, its place in the drafts' array columns.
    kept = np.where(is_new, 0, originals.offsets[owners] + among_options)

    def column(name: str, of_new: Array | int) -> Array:
        values = drafts.ragged(name).values
        return np.where(is_new, of_new, values[kept]).astype(values.dtype)

    items = chosen.with_values(options.items.values[chosen.values])
    columns = {
        "items": items,
        "scores": chosen.with_values(column("scores", scores[chosen.values])),
        "sources": chosen.with_values(column("sources", tables.GUARANTEED)),
    }
    if "because" in drafts:
        columns["because"] = chosen.with_values(column("because", tables.NO_REASON))

    # The lists keep their lengths, so `owners` serves the original entries too.
    has_left = np.ones(len(originals.values), bool)
    has_left[kept[~is_new]] = False
    original_options = options.items.offsets[owners] + originals.positions()
    could_leave = np.isfinite(options.values[original_options])

    def by_user(amounts: Array) -> Array:
        return np.bincount(owners, amounts, chosen.size)

    before, replaced = scores[original_options].astype(float), by_user(is_new)
    losses = by_user(before * has_left - scores[chosen.values] * is_new)
    sizes = by_user(np.abs(before) * could_leave)
    per_entry = (losses / np.maximum(replaced, 1))[owners]
    relative = (losses / np.where(sizes > 0, sizes, np.inf))[options.lengths > 0]
    steps = np.clip(relative * LOSS_STEPS, 0, LOSS_STEPS).astype(int)
    return columns, Changes(
        exposure=count_exposure(items, item_count),
        loss_by_item=np.array(
            [
                np.bincount(items.values, per_entry * is_new, item_count),
                np.bincount(originals.values, per_entry * has_left, item_count),
            ]
        ),
        size=float(sizes.sum()),
        users_by_loss=np.array([np.bincount(steps, x, LOSS_STEPS + 1) for x in (None, relative)]),
        places_replaced=int(is_new.sum()),
        lists_changed=int(np.count_nonzero(replaced)),
    )


def table_of_groups(groups: Groups, before: Array, changes: Changes) -> pd.DataFrame:
    """Returns a row for each value under each guarantee.

    Its columns are the guarantee's `key`; the `value`; its `items` on offer; its `own_share` of the
    sales, of the catalogue or as stated; its `floor` and `ceiling`, as shares in the guarantee's
    measure; its `places`, `share` and `share_by_rank`, each `_before` and `_after`; its `cost`, as
    a share of all lists' score; and whether it is `met`. What does not apply is NaN.
    """
    after, bounds = changes.exposure, groups.bounds_for(before)
    totals = np.maximum(before.sum(axis=1), 1)
    whole = np.where(bounds.by_rank, totals[BY_RANK], totals[PLACES])
    table = groups.table.assign(
        floor=np.where(bounds.floors > 0, bounds.floors / whole, np.nan),
        ceiling=np.where(bounds.ceilings < NO_CEILING, bounds.ceilings / whole, np.nan),
    )
    absolute = [
        key for key, each in groups.guarantees.by_key().items() if not (each.of or each.shares)
    ]
    table["own_share"] = table["own_share"].mask(table["key"].isin(absolute))
    for when, by_item in {"before": before, "after": after}.items():
        table[f"places_{when}"] = groups.members @ by_item[PLACES]
        table[f"share_{when}"] = table[f"places_{when}"] / totals[PLACES]
        table[f"share_by_rank_{when}"] = groups.members @ by_item[BY_RANK] / totals[BY_RANK]
    # A value costs what it took to bring it inside its bounds.
    had, joined, left = bounds.exposure(before), *(groups.members @ x for x in changes.loss_by_item)
    costs = np.select([had < bounds.floors, had > bounds.ceilings], [joined, left])
    return table.assign(cost=costs / (changes.size or 1), met=~bounds.outside(after))


def outcomes(
    groups: Groups, before: Array, after: Array, reachable: Guarantees | None
) -> list[GuaranteeOutcome]:
    """Says what became of each guarantee.

    Args:
        groups: The groups of the guarantees as they were stated.
        before: The items' exposure before the guarantees' step.
        after: The same afterwards.
        reachable: If some are not met, the strongest guarantees that were found to hold, if any.
    """
    bounds, results = groups.bounds_for(before), []
    missed_before, missed = groups.broken(before), groups.broken(after)
    with_items = groups.without_empty_floors().broken(after)
    is_bound = (bounds.floors > 0) | (bounds.ceilings < NO_CEILING)
    bound = dict(groups.table["key"][is_bound].value_counts()) | {COVERAGE_KEY: bounds.min_covered}
    for key, promise in groups.guarantees.promises().items():
        unmet = f"cannot be met: {_miss(groups, key, after)} " if key in missed else ""
        if key in with_items:
            unmet += _advice(key, reachable)
        elif unmet:
            unmet += "Check how the value is spelt, or take it out of `shares`."
        results.append(
            GuaranteeOutcome(
                key=key,
                promise=promise,
                bound=bound.get(key, 0),
                missed_before=missed_before.get(key, 0),
                missed=missed.get(key, 0),
                unmet=unmet,
            )
        )
    return results


def share_met(groups: Groups, by_item: Array) -> Array:
    """Returns how much of its bounds each group meets, from 0 to 1, and last that of coverage."""
    bounds = groups.bounds_for(by_item)
    exposure = bounds.exposure(by_item)
    of_floor = np.where(exposure < bounds.floors, exposure / np.maximum(bounds.floors, 1), 1)
    of_ceiling = np.where(exposure > bounds.ceilings, bounds.ceilings / np.maximum(exposure, 1), 1)
    of_coverage = bounds.covered(by_item) / bounds.min_covered if bounds.min_covered else 1
    return np.append(np.minimum(of_floor, of_ceiling), min(of_coverage, 1))


def _miss(groups: Groups, key: str, by_item: Array) -> str:
    """Says how a guarantee is missed, and names the value that is furthest from it."""
    bounds = groups.bounds_for(by_item)
    if key == COVERAGE_KEY:
        return (
            f"it asks for {bounds.min_covered:,} of the {groups.catalogue_size:,} items, and the "
            f"{by_item[PLACES].sum():,} places of the lists hold {bounds.covered(by_item):,}."
        )
    outside = np.flatnonzero(bounds.outside(by_item) & (groups.table["key"] == key))
    worst = outside[np.argmin(share_met(groups, by_item)[outside])]
    row, exposure = groups.table.iloc[worst], bounds.exposure(by_item)[worst]
    is_short = exposure < bounds.floors[worst]
    side, bound = ("floor", bounds.floors) if is_short else ("ceiling", bounds.ceilings)
    amount = f"has {exposure:,} places, against a {side} of {bound[worst]:,}"
    if bounds.by_rank[worst]:
        whole = by_item[BY_RANK].sum()
        amount = (
            f"has {exposure / whole:.3%} of the exposure, against a {side} of "
            f"{bound[worst] / whole:.3%}"
        )
    if not row["items"]:
        amount = "has no item on offer"
    each = groups.guarantees.by_key()[key].each
    others = f", and {len(outside) - 1:,} more miss theirs" if len(outside) > 1 else ""
    return f"the {each} “{row['value']}” {amount}{others}."


def _advice(key: str, reachable: Guarantees | None) -> str:
    if reachable is None:
        return "Not even a hundredth of it can be met, so change it, or the rules that forbid it."
    if key == COVERAGE_KEY:
        return f"The most that can be met is about coverage: {reachable.coverage:g}."
    guarantee = reachable.by_key()[key]
    settings = {"at_least": guarantee.at_least, "at_most": guarantee.at_most}
    most = " with ".join(f"{name}: {value:g}" for name, value in settings.items() if value)
    return f"The most that can be met is about {most}."
