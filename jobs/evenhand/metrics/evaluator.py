"""Every metric, for any number of sets of lists, in one pass over the test users.

A test user is one with some *truth*: held-out items that their list should find. The metrics are
also given for groups of these users, by how mainstream their history is. The groups' bounds are
quantiles, known only at the end. So blocks sum their users into narrow bins of mainstreamness,
called *strata*, and the driver merges those into groups.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.metrics.evaluation import Change, Curves, Evaluation, Group, PairedSums
from evenhand.metrics.exposure import exposure_gaps, popi_curve, spread
from evenhand.metrics.list_stats import ACCURACY, BASE, SKYLINE
from evenhand.metrics.per_user import PER_USER, ItemFacts, Lists, Users, disparity
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import list_column

MAINSTREAM_STEPS = 200
# The last stratum is that of the users without training events.
COLD = MAINSTREAM_STEPS
STRATA = MAINSTREAM_STEPS + 1
# This share of the warm users is "niche", and as many are "mainstream". Users of one stratum stay
# together, so the shares are approximate.
OUTER_SHARE = 0.2
CURVE_POINTS = 80


def depth_column(label: str) -> str:
    """Returns the optional column that says how many candidates a label's model gave each user."""
    return f"depth_{label}"


class Evaluator:
    """Computes every metric. Add up the `totals` of all blocks, and hand the sum to `result`.

    A block has `history`, `truth` and a `list_column` for each label but "skyline".

    Args:
        labels: The names of the sets of lists.
        catalogue: The items with training events.
        k: The length at which lists are measured.
        compared_with: For each label, the label that its changes count from; by default "base".
        protected: For each label, a mask of the items that `demographic_disparity` is about. By
            default they are the long tail.
    """

    def __init__(
        self,
        labels: Sequence[str],
        catalogue: Catalogue,
        k: int,
        compared_with: Mapping[str, str] | None = None,
        protected: Mapping[str, Array] | None = None,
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
        self.percentiles = popularity_percentiles(catalogue.pop)

    def totals(self, block: Block) -> Totals:
        """Returns the sums over one block's test users."""
        block = block.where(block.ragged("truth").lengths > 0)
        users = Users(self.items, block.ragged("history"), block.ragged("truth"))
        stratum = mainstreamness_strata(users.history, self.percentiles)
        item_count = len(self.items.pop)
        totals: Totals = {
            "users": np.bincount(stratum, minlength=STRATA),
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
                totals["mean", label, name] = _count_and_sum(values, stratum)
            accuracy[label] = {name: by_name[name] for name in ACCURACY}
        for label, other in self.compared_with.items():
            before, after = accuracy[other], accuracy[label]
            for name in ACCURACY:
                paired = PairedSums.of(before[name], after[name], stratum, STRATA)
                totals["change", label, name] = paired
            if depth_column(label) in block:
                is_reranked = block[depth_column(label)] > 0
                paired = PairedSums.of(before["ndcg"][is_reranked], after["ndcg"][is_reranked])
                totals["reranked", label] = paired
        return totals

    def result(self, totals: Totals) -> Evaluation:
        """Returns the metrics that follow from the `totals` of all blocks."""
        users = totals.get("users", np.zeros(STRATA, int))
        held_out_per_item, size = totals.get("held_out_per_item", np.zeros(0, int)), self.items.size
        everyone = _group(totals, np.ones(STRATA, bool)) if users.any() else Group()
        for label, metrics in everyone.metrics.items():
            metrics["users_served"] = float(totals["mean", label, "user_coverage"][1].sum())
            metrics |= spread(totals["lists_by_item", label], self.items)
            metrics |= exposure_gaps(totals["exposure", label], self.items, held_out_per_item)
        return Evaluation(
            **dict(everyone),
            k=self.k,
            catalogue_items=size,
            head_items=np.count_nonzero(~self.items.tail),
            counts={
                "test_users": users.sum(),
                "cold_users": users[COLD],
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
            groups={name: _group(totals, strata) for name, strata in _groups(users).items()},
            curves=self._curves(totals) if users.any() else Curves(),
        )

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


def popularity_percentiles(pop: Array) -> Array:
    """Returns each item's popularity percentile.

    That is the share of user-item pairs whose item is less popular, with ties counting half.
    """
    levels, level_of_item, items = np.unique(pop, return_inverse=True, return_counts=True)
    pairs = levels * items
    return np.asarray(((np.cumsum(pairs) - pairs / 2) / pairs.sum())[level_of_item])


def mainstreamness_strata(history: Ragged, percentiles: Array) -> Array:
    """Returns each user's stratum: the mean percentile of their history, in steps, or `COLD`."""
    totals = np.bincount(history.owners(), percentiles[history.values], history.size)
    mainstreamness = totals / np.maximum(history.lengths, 1)
    return np.where(history.lengths > 0, (mainstreamness * MAINSTREAM_STEPS).astype(int), COLD)


def _groups(users: Array) -> dict[str, Array]:
    """Marks the strata of each group that has users, given the number of users in each stratum."""
    warm = np.arange(STRATA) != COLD
    quantile = (np.cumsum(users) - users / 2) / max(users[warm].sum(), 1)
    niche, mainstream = warm & (quantile < OUTER_SHARE), warm & (quantile > 1 - OUTER_SHARE)
    groups = {
        "niche": niche,
        "mixed": warm & ~niche & ~mainstream,
        "mainstream": mainstream,
        "warm": warm,
        "cold": ~warm,
    }
    return {name: strata for name, strata in groups.items() if users[strata].any()}


def _count_and_sum(values: Array, stratum: Array) -> Array:
    """Returns two rows: how many values of each stratum are not NaN, and their sum."""
    is_defined = ~np.isnan(values)
    terms = (is_defined, np.where(is_defined, values, 0))
    return np.array([np.bincount(stratum, term, STRATA) for term in terms])


def _group(totals: Totals, strata: Array) -> Group:
    """Returns the means and the changes of the users in the marked strata."""
    group = Group(users=totals["users"][strata].sum())
    for key, total in totals.items():
        match key:
            case "mean", label, name:
                users, amount = total[:, strata].sum(axis=1)
                if users:
                    group.metrics.setdefault(label, {})[name] = float(amount / users)
            case "change", label, name:
                paired = total.within(strata)
                if absolute := paired.change():
                    change = Change(absolute=absolute, relative=paired.relative_change())
                    group.changes.setdefault(label, {})[name] = change
    return group
