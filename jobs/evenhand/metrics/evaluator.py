"""Every metric, for any number of sets of lists, in one pass over the test users."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.metrics import user_groups
from evenhand.metrics.accuracy import ACCURACY, accuracy
from evenhand.metrics.bias import category_popularity, disparity, distance, popularity
from evenhand.metrics.evaluation import Change, Curves, Evaluation, Group
from evenhand.metrics.exposure import Exposure, attention_gaps, popi_curve, spread
from evenhand.metrics.inputs import ItemFacts, Lists, Users
from evenhand.metrics.intervals import PairedSums
from evenhand.metrics.list_stats import BASE, SKYLINE
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column

# Each gives a value for each user, and NaN for those who are left out of that metric's mean.
PER_USER: tuple[Callable[[Lists, Users], dict[str, Array]], ...] = (
    accuracy,
    popularity,
    category_popularity,
    distance,
)
CURVE_POINTS = 80


def depth_column(label: str) -> str:
    """The optional column that says how many candidates the label's model gave each user."""
    return f"depth_{label}"


class Evaluator:
    """Computes every metric. Add up the `totals` of all blocks, and hand the sum to `result`.

    A block has `history`, `truth` and a `list_column` for each label but `skyline`. `baselines`
    names the label that each label's changes count from; by default that is `base`. `protected`
    marks each label's items for `demographic_disparity`; by default they are the tail.
    """

    def __init__(
        self,
        labels: Sequence[str],
        catalogue: Catalogue,
        k: int,
        baselines: Mapping[str, str] | None = None,
        protected: Mapping[str, Array] | None = None,
    ) -> None:
        self.labels, self.k = list(dict.fromkeys(labels)), k
        if baselines is None:
            baselines = dict.fromkeys(set(labels) - {SKYLINE}, BASE) if BASE in labels else {}
        self.baselines = {x: baselines[x] for x in self.labels if baselines.get(x, x) != x}
        self.items, self.protected = ItemFacts.of(catalogue), protected or {}
        self.percentiles = user_groups.popularity_percentiles(catalogue.pop)

    def totals(self, block: Block) -> Totals:
        block = block.where(block.ragged("truth").lengths > 0)
        users = Users(self.items, block.ragged("history"), block.ragged("truth"))
        stratum = user_groups.taste_strata(users.history, self.percentiles)
        totals: Totals = {
            "users": np.bincount(stratum, minlength=user_groups.STRATA),
            "demand": np.bincount(users.truth.values, minlength=len(self.items.pop)),
        }
        scores = {}
        for label in self.labels:
            lists = self._lists(block, label)
            values = {name: row for kind in PER_USER for name, row in kind(lists, users).items()}
            values |= disparity(lists, users, self.protected.get(label))
            scores[label] = {name: values[name] for name in ACCURACY}
            totals["exposure", label] = Exposure.of(lists, self.items)
            for name, row in values.items():
                totals["mean", label, name] = _count_and_sum(row, stratum)
        for label, baseline in self.baselines.items():
            for name in ACCURACY:
                before, after = scores[baseline][name], scores[label][name]
                totals["change", label, name] = PairedSums.of(
                    before, after, stratum, user_groups.STRATA
                )
            if depth_column(label) in block:
                is_reranked = block[depth_column(label)] > 0
                before, after = (scores[x]["ndcg"][is_reranked] for x in (baseline, label))
                totals["reranked", label] = PairedSums.of(before, after)
        return totals

    def result(self, totals: Totals) -> Evaluation:
        users = totals.get("users", np.zeros(user_groups.STRATA, int))
        demand, size = totals.get("demand", np.zeros(0, int)), self.items.size
        everyone = _group(totals, np.ones(user_groups.STRATA, bool)) if users.any() else Group()
        for label, metrics in everyone.metrics.items():
            metrics["users_served"] = float(totals["mean", label, "user_coverage"][1].sum())
            exposure = totals["exposure", label]
            metrics |= spread(exposure.counts, self.items)
            metrics |= attention_gaps(exposure, self.items, demand)
        return Evaluation(
            **dict(everyone),
            k=self.k,
            catalogue_items=size,
            head_items=np.count_nonzero(~self.items.tail),
            counts={
                "test_users": users.sum(),
                "cold_users": users[user_groups.COLD],
                "truth_pairs": demand.sum(),
                "cold_items": np.count_nonzero(demand[size:]),
            },
            baselines=self.baselines,
            reranked_changes={
                label: change
                for label in self.baselines
                if (paired := totals.get(("reranked", label)))
                and (change := paired.relative_change())
            },
            groups={name: _group(totals, mask) for name, mask in user_groups.groups(users).items()},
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
            counts = totals["exposure", label].counts[:size]
            if counts.any():
                curves.exposure[label] = running_share(counts)
                heights = np.append(0, popi_curve(counts, pop))
                curves.popi[label] = heights[size - ranks].round(5).tolist()
        return curves


def _count_and_sum(values: Array, stratum: Array) -> Array:
    defined = ~np.isnan(values)
    terms = (defined, np.where(defined, values, 0))
    return np.array([np.bincount(stratum, term, user_groups.STRATA) for term in terms])


def _group(totals: Totals, strata: Array) -> Group:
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
