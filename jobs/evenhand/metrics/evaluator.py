"""Every metric, for any number of sets of lists, in one pass over the test users.

A test user is one with some *truth*: held-out items that their list should find. The metrics are
also given for groups of these users. Blocks sum their users by the narrow *strata* of
`user_groups.py`, and the driver merges those into groups.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.user_attributes import MIN_GROUP_USERS, Attribute
from evenhand.deferred import sparse, special
from evenhand.metrics.evaluation import (
    CONFIDENCE,
    AgainstRest,
    Change,
    Curves,
    Evaluation,
    Group,
    Interval,
    PairedSums,
    UserGroup,
    revenue_bounds,
)
from evenhand.metrics.exposure import exposure_gaps, popi_curve, spread
from evenhand.metrics.list_stats import ACCURACY, BASE, GROUP_INTERVALS, REVENUE, SKYLINE
from evenhand.metrics.per_user import PER_USER, ItemFacts, Lists, Users, disparity
from evenhand.metrics.pooling import RERANKED, by_bucket
from evenhand.metrics.user_groups import Grouping, InUsersFile, Members, Taste, groupings
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column

# At most so often does some group stand out by chance alone, however many groups there are.
FALSE_ALARMS = 0.05
# Among many users any gap is certain. It counts only if a group's nDCG is lower than the others' by
# this share, or if the group's loss of nDCG exceeds theirs by this much.
MIN_NDCG_GAP, MIN_LOSS_GAP = 0.1, 0.02
CURVE_POINTS = 80


def depth_column(label: str) -> str:
    """Returns the optional column that says how many candidates a label's model gave each user."""
    return f"depth_{label}"


class Evaluator:
    """Computes every metric. Add up the `totals` of all blocks, and hand the sum to `result`.

    A block has `history`, `truth`, the attributes' columns, and a `list_column` for each label but
    "skyline". If it has `user` too, the totals can be pooled with other dates': see `pooling.py`.

    Args:
        labels: The names of the sets of lists.
        catalogue: The items with training events.
        k: The length at which lists are measured.
        compared_with: For each label, the label that its changes count from; by default "base".
        protected: For each label, a mask of the items that `demographic_disparity` is about. By
            default they are the long tail.
        attributes: Those of the users, by which they are grouped too.
        with_user_groups: Whether the result has `user_groups`.
    """

    def __init__(
        self,
        labels: Sequence[str],
        catalogue: Catalogue,
        k: int,
        compared_with: Mapping[str, str] | None = None,
        protected: Mapping[str, Array] | None = None,
        attributes: Sequence[Attribute] = (),
        with_user_groups: bool = True,
    ) -> None:
        self.labels, self.k = list(dict.fromkeys(labels)), k
        if compared_with is None:
            compared_with = dict.fromkeys(set(labels) - {SKYLINE}, BASE) if BASE in labels else {}
        self.compared_with = {
            label: compared_with[label]
            for label in self.labels
            if compared_with.get(label, label) != label
        }
        self.items, self.protected = ItemFacts.of(catalogue), protected or {}
        self.taste, self.with_user_groups = Taste(catalogue), with_user_groups
        wanted = groupings(catalogue, self.taste, attributes) if with_user_groups else [self.taste]
        # The groupings' strata are numbered one after another. These are each one's numbers.
        ends = np.cumsum([grouping.size for grouping in wanted])
        self.numbers = {
            x: np.arange(end - x.size, end) for x, end in zip(wanted, ends, strict=True)
        }
        self.strata = int(ends[-1])

    def totals(self, block: Block) -> Totals:
        """Returns the sums over one block's test users."""
        block = block.where(block.ragged("truth").lengths > 0)
        users = Users(self.items, block.ragged("history"), block.ragged("truth"))
        strata, item_count = self._strata_of(block), len(self.items.pop)
        totals: Totals = {
            "users": np.bincount(strata.indices, minlength=self.strata),
            "held_out_per_item": np.bincount(users.truth.values, minlength=item_count),
        }
        accuracy = {}
        for label in self.labels:
            lists = self._lists(block, label)
            totals["lists_by_item", label] = np.bincount(lists.items, minlength=item_count)
            totals["exposure", label] = np.bincount(lists.items, lists.rank_weights, item_count)
            by_name: dict[str, Array] = {}
            for metrics in PER_USER:
                by_name |= metrics(lists, users)
            by_name |= disparity(lists, self.items, self.protected.get(label))
            for name, values in by_name.items():
                totals["mean", label, name] = PairedSums.of_values(values, strata)
            accuracy[label] = {x: by_name[x] for x in (*ACCURACY, REVENUE) if x in by_name}
            if "user" in block:
                totals |= by_bucket(block["user"], label, accuracy[label])
        for label, other in self.compared_with.items():
            before, after = accuracy[other], accuracy[label]
            for name in after:
                totals["change", label, name] = PairedSums.of(before[name], after[name], strata)
            if depth_column(label) in block:
                is_reranked = block[depth_column(label)] > 0
                paired = PairedSums.of(before["ndcg"][is_reranked], after["ndcg"][is_reranked])
                totals["reranked", label] = paired
                if "user" in block:
                    both = np.array([before["ndcg"], after["ndcg"]]) * is_reranked
                    totals |= by_bucket(
                        block["user"], label, dict(zip(RERANKED, both, strict=True))
                    )
        return totals

    def result(self, totals: Totals) -> Evaluation:
        """Returns the metrics that follow from the `totals` of all blocks."""
        users = totals.get("users", np.zeros(self.strata, int))
        held_out_per_item, size = totals.get("held_out_per_item", np.zeros(0, int)), self.items.size
        # Each user is in one stratum of each grouping.
        all_strata = self.numbers[self.taste]
        warm, cold = all_strata[self.taste.peers()], all_strata[~self.taste.peers()]
        by_taste = {x.name: all_strata[x.strata] for x in self.taste.groups(users[all_strata])}
        everyone = _group(totals, all_strata) if users.any() else Group()
        for label, metrics in everyone.metrics.items():
            metrics["users_served"] = float(round(metrics["user_coverage"] * everyone.users))
            metrics |= spread(totals["lists_by_item", label], self.items)
            metrics |= exposure_gaps(totals["exposure", label], self.items, held_out_per_item)
            if REVENUE in metrics:
                metrics |= revenue_bounds(
                    totals["mean", label, REVENUE].within(all_strata).change()
                )
        shown = self._groups_to_show(users) if self.with_user_groups else {}
        return Evaluation(
            **dict(everyone),
            k=self.k,
            catalogue_items=size,
            head_items=np.count_nonzero(~self.items.tail),
            counts={
                "test_users": everyone.users,
                "cold_users": users[cold].sum(),
                "truth_pairs": held_out_per_item.sum(),
                "cold_items": np.count_nonzero(held_out_per_item[size:]),
            },
            compared_with=self.compared_with,
            reranked_changes={
                label: change
                for label in self.compared_with
                if (paired := totals.get(("reranked", label)))
                and (change := paired.relative_change())
            },
            groups={
                name: _group(totals, strata)
                for name, strata in (by_taste | {"warm": warm, "cold": cold}).items()
                if users[strata].any()
            },
            user_groups=self._user_groups(totals, shown),
            # That the users file has every user is no gap to report.
            ungrouped=[x.name for x in shown if not (shown[x] or isinstance(x, InUsersFile))],
            curves=self._curves(totals) if users.any() else Curves(),
        )

    def _strata_of(self, users: Block) -> sparse.csc_array:
        """Returns a strata × users matrix, which marks each user's stratum in each grouping."""
        rows = np.column_stack([numbers[x.strata(users)] for x, numbers in self.numbers.items()])
        starts = np.arange(len(users) + 1) * len(self.numbers)
        return sparse.csc_array(
            (np.ones(rows.size), rows.ravel(), starts), (self.strata, len(users))
        )

    def _groups_to_show(self, users: Array) -> dict[Grouping, list[Members]]:
        """Returns each grouping's groups that are large enough, if it has at least two."""
        shown = {}
        for grouping, numbers in self.numbers.items():
            sizes = users[numbers]
            large = [x for x in grouping.groups(sizes) if sizes[x.strata].sum() >= MIN_GROUP_USERS]
            shown[grouping] = large if len(large) > 1 else []
        return shown

    def _user_groups(
        self, totals: Totals, shown: Mapping[Grouping, list[Members]]
    ) -> dict[str, dict[str, UserGroup]]:
        # Bonferroni's correction, for two questions about each group.
        questions = 2 * max(sum(map(len, shown.values())), 1)
        clear_errors = float(-special.ndtri(FALSE_ALARMS / questions))
        found: dict[str, dict[str, UserGroup]] = {}
        for grouping, numbers in self.numbers.items():
            for members in shown.get(grouping, ()):
                strata, rest = numbers[members.strata], numbers[grouping.peers() & ~members.strata]
                has_rest = totals["users"][rest].sum() >= MIN_GROUP_USERS
                found.setdefault(grouping.name, {})[members.name] = UserGroup(
                    **dict(_group(totals, strata)),
                    who=members.who,
                    meaning=members.meaning,
                    intervals={label: _intervals(totals, label, strata) for label in self.labels},
                    against_rest={
                        label: _against_rest(totals, label, strata, rest, clear_errors)
                        for label in (self.labels if has_rest else ())
                    },
                )
        return found

    def _lists(self, block: Block, label: str) -> Lists:
        if label == SKYLINE:
            truth = block.ragged("truth")
            return Lists.top(truth.where(truth.values < self.items.size), self.k)
        return Lists.top(block.ragged(list_column(label)), self.k)

    def _curves(self, totals: Totals) -> Curves:
        size = self.items.size
        pop = self.items.pop[:size]
        ranks = np.unique(np.geomspace(1, size, CURVE_POINTS).round().astype(int))
        by_popularity = np.lexsort((-pop, self.items.tail[:size]))

        def running_share(amounts: Array) -> list[float]:
            return list((np.cumsum(amounts[by_popularity])[ranks - 1] / amounts.sum()).round(7))

        curves = Curves(ranks=ranks.tolist(), training=running_share(pop))
        for label in self.labels:
            lists_by_item = totals["lists_by_item", label][:size]
            if lists_by_item.any():
                curves.exposure[label] = running_share(lists_by_item)
                heights = np.append(0, popi_curve(lists_by_item, pop))
                curves.popi[label] = heights[size - ranks].round(5).tolist()
        return curves


def _group(totals: Totals, strata: Array) -> Group:
    """Returns the means and the changes of the users in the strata with these numbers."""
    group = Group(users=totals["users"][strata].sum())
    for key, total in totals.items():
        match key:
            case "mean", label, name if not math.isnan(mean := total.within(strata).mean()):
                group.metrics.setdefault(label, {})[name] = mean
            case "change", label, name:
                paired = total.within(strata)
                if absolute := paired.change():
                    change = Change(absolute=absolute, relative=paired.relative_change())
                    group.changes.setdefault(label, {})[name] = change
    return group


def _intervals(totals: Totals, label: str, strata: Array) -> dict[str, Interval]:
    """Returns the means of the `GROUP_INTERVALS` in these strata, with their intervals."""
    intervals = {}
    for name in GROUP_INTERVALS:
        sums = totals.get(("mean", label, name))
        if sums and (interval := sums.within(strata).change()):
            high = interval.high
            if name in ACCURACY and not high:
                # Without any hit there is no spread. This is the bound on the share of users with
                # a hit, which no accuracy metric exceeds.
                high = 1 - ((1 - CONFIDENCE) / 2) ** (1 / totals["users"][strata].sum())
            intervals[name] = interval._replace(low=max(interval.low, 0.0), high=float(high))
    return intervals


def _against_rest(
    totals: Totals, label: str, strata: Array, rest: Array, clear_errors: float
) -> AgainstRest:
    """Compares two sets of strata. A gap is clear from so many standard errors on."""
    own, others = (totals["mean", label, "ndcg"].within(side) for side in (strata, rest))
    is_far_lower = own.mean() <= (1 - MIN_NDCG_GAP) * others.mean()
    verdicts = AgainstRest(
        ndcg=others.mean(),
        ndcg_change=None,
        is_served_worse=is_far_lower and own.errors_below(others) > clear_errors,
        pays_more=False,
    )
    if changes := totals.get(("change", label, "ndcg")):
        own, others = changes.within(strata), changes.within(rest)
        if (change := own.relative_change()) and (of_rest := others.relative_change()):
            loses_far_more = change.estimate <= min(of_rest.estimate, 0) - MIN_LOSS_GAP
            verdicts.ndcg_change = of_rest.estimate
            verdicts.pays_more = loses_far_more and own.errors_below(others) > clear_errors
    return verdicts
