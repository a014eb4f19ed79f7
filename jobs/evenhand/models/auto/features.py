"""The ranker's features of items, of users, and of a user's earlier visits to an item.

A feature is named `group/name`, and the diagnostics add up importance by group. All come from a
fold's training events alone. To add one, return it from one of the functions here. Those of
the items' columns are in `content.py`, those of the users' attributes in `peers.py`, and those
for a log without times in `graph_features.py`.

A *visit* is one event. A *basket* here is a user's events at one instant: `source.columns.basket`
is not read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from evenhand.dataset.training import Training, goal_histories
from evenhand.deferred import njit, np, sparse
from evenhand.models.reasons import kernel_form
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

Features = dict[str, Array]
PRICE = "items.price"
# A user's scores are compared with the mean of this many of their best. It is also nDCG's cut-off.
TOP = 10

# The half-lives are in days. Those of the trends shrink to suit a horizon of under two weeks.
TREND_HALF_LIVES, FULL_HORIZON_DAYS = {"short": 7, "long": 28}, 14
# A visit's weight in a trend first rises, this many times as fast as it then fades.
TREND_RISE = 3.5
REPEAT_HALF_LIVES = (14, 60, 240)
# Interest in an item passes sooner than a habit of buying it.
INTEREST_HALF_LIVES = (1, 7, 28)
# Each of so many event types, the commonest ones, has features of its own with these half-lives.
MAX_TYPES, TYPE_HALF_LIVES = 6, (2, 14, 100)
# Two visits a second apart would otherwise make an item overdue by millions of gaps.
MAX_GAPS = 20


def group_name(kind: str, name: str) -> str:
    """Returns the group of the features from a column or an event type, such as `items.brand`."""
    return f"{kind}.{name.replace('/', ' ')}"


def mean_of_best(values: Ragged) -> Array:
    """Returns the mean of the `TOP` highest of each row, or 0 for an empty one. None is below 0."""
    best = -np.sort(-values.padded(0), axis=1)[:, :TOP]
    return np.asarray(best.sum(axis=1) / np.clip(values.lengths, 1, TOP))


def products_at(by_user: sparse.csr_array, by_item: sparse.csr_array, items: Ragged) -> Array:
    """Returns the product of each user's row and the row of each of their `items`."""
    return _products_at(kernel_form(by_user), kernel_form(by_item), by_item.shape[1], items)


def item_features(training: Training) -> Features:
    """Returns each item's popularity, trends, age, price and repeat buyers.

    Counts are shares of their total, so that they mean the same as the log grows.
    """
    catalogue, size = training.catalogue, training.catalogue.size
    now, half_lives = (training.now or 0) / DAY_MICROS, trend_half_lives(training)

    def count(users: Block) -> Totals:
        stats = RepeatStats.of(users)
        items, ages = stats.history.values, np.zeros(size)
        np.maximum.at(ages, items, now - stats.days[stats.first])
        sizes = np.repeat(stats.history.lengths, stats.history.lengths)
        return {
            "age": _Highest(ages),
            "repeaters": np.bincount(items, stats.count > 1, size),
            "user_size": np.bincount(items, np.log(sizes), size),
            **{name: trend_weights(stats, now, days, size) for name, days in half_lives.items()},
        }

    totals = sum_blocks(
        select_keeping_fusion(training.histories, "history", "visits", "times"), count
    )
    users = np.maximum(catalogue.pop, 1)
    share = users / users.sum()
    features = {
        "item/popularity": share,
        "item/repeat_buyers": totals["repeaters"] / (users + 2),
        # The mean log length of the histories that hold the item, less that mean over all pairs.
        "item/user_size": totals["user_size"] / users - totals["user_size"].sum() / users.sum(),
    }
    if training.now is not None:
        features["item/age"] = totals["age"].values
    if catalogue.prices is not None:
        features[f"{PRICE}/log"] = np.log(relative_prices(catalogue.prices))
    for name in half_lives:
        features[f"trending/{name}"] = _shares(totals[name])
        features[f"trending/{name}_over_all_time"] = _shares(totals[name]) / share
    if "goals" in training.histories.columns:
        features |= _goal_features(training)
    return {name: values.astype(np.float32) for name, values in features.items()}


def relative_prices(prices: Array) -> Array:
    """Returns the prices as multiples of their median, which an item without one is given."""
    return np.asarray(np.nan_to_num(prices / np.nanmedian(prices), nan=1))


def common_types(training: Training) -> dict[str, int]:
    """Returns the commonest event types with their bits in `visit_types`, if there are several."""
    if "visit_types" not in training.histories.columns:
        return {}
    bits = {name: 1 << number for number, name in enumerate(training.event_types)}

    def count(users: Block) -> Totals:
        types = users.ragged("visit_types").values
        return {name: np.count_nonzero(types & bit) for name, bit in bits.items()}

    visits = Counter(sum_blocks(select_keeping_fusion(training.histories, "visit_types"), count))
    common = dict((+visits).most_common(MAX_TYPES))
    return {name: bit for name, bit in bits.items() if name in common and len(common) > 1}


def trend_half_lives(training: Training) -> dict[str, float]:
    """Returns the days in which each trend fades by half. A log without times has no trends."""
    if training.now is None:
        return {}
    horizon_days = training.horizon / DAY_MICROS if training.horizon else FULL_HORIZON_DAYS
    scale = min(horizon_days / FULL_HORIZON_DAYS, 1)
    return {name: days * scale for name, days in TREND_HALF_LIVES.items()}


def trend_weights(stats: RepeatStats, now: float, half_life: float, size: int) -> Array:
    """Counts each item's users, each with the highest weight that any of their visits to it has.

    A visit's weight rises from 0 before it fades. If the newest day weighed most, the luck of its
    sales would reorder many lists every night.
    """
    halvings = np.maximum(now - stats.days, 0) / half_life
    weights = np.zeros(len(stats.history.values))
    np.maximum.at(weights, stats.positions, np.exp2(-halvings) - np.exp2(-TREND_RISE * halvings))
    return np.bincount(stats.history.values, weights, size)


def _shares(amounts: Array) -> Array:
    return np.asarray(amounts / max(amounts.sum(), 1e-300))


def _goal_features(training: Training) -> Features:
    """Returns each item's sales, their trends and its conversion, for a log with interests."""
    size, now = training.catalogue.size, (training.now or 0) / DAY_MICROS
    half_lives = trend_half_lives(training)

    def count(users: Block) -> Totals:
        stats = RepeatStats.of(goal_histories(users))
        items = stats.history.values
        return {
            "users": np.bincount(items, minlength=size),
            "repeaters": np.bincount(items, stats.count > 1, size),
            **{name: trend_weights(stats, now, days, size) for name, days in half_lives.items()},
        }

    totals = sum_blocks(
        select_keeping_fusion(training.histories, "goals", "goal_visits", "goal_times"), count
    )
    buyers = totals["users"]
    features = {
        "item/goal_popularity": _shares(buyers),
        "item/conversion": buyers / (training.catalogue.pop + 2),
        # This replaces the feature of all events, since another look is not a repeat purchase.
        "item/repeat_buyers": totals["repeaters"] / (buyers + 2),
    }
    return features | {f"trending/goals_{name}": _shares(totals[name]) for name in half_lives}


def user_features(stats: RepeatStats, by_item: Features, now: float | None) -> Features:
    """Returns each user's activity, and taste for popular and trending items. `now` is in days."""
    history, visits = stats.history, stats.visits
    size = np.maximum(history.lengths, 1)

    def mean(values: Array) -> Array:
        return np.bincount(history.owners(), values[history.values], history.size) / size

    features = {
        "user/items": history.lengths,
        "user/visits_per_item": visits.lengths / size,
        # The mean log popularity of the user's items.
        "user/taste": mean(np.log(by_item["item/popularity"])),
    }
    if f"{PRICE}/log" in by_item:
        features[f"{PRICE}/of_history"] = mean(by_item[f"{PRICE}/log"])
    if now is not None:
        features |= {
            "user/idle": now - stats.at_visit(stats.days, newest=True),
            "user/baskets": stats.at_visit(stats.baskets_back, newest=False) + 1,
            "user/taste_for_trends": mean(np.sqrt(by_item["trending/long_over_all_time"])),
        }
    return features


def repeat_features(
    stats: RepeatStats,
    candidates: Ragged,
    now: float | None,
    group: str = "repeat",
    half_lives: Sequence[float] = REPEAT_HALF_LIVES,
) -> Features:
    """Returns how often and how recently each candidate's user has visited it, under `group`.

    A feature is 0 for an item that the user has not visited. So a length of time t, which would be
    infinite there, is given as 1 / (1 + t).
    """
    history, owners = stats.history, stats.history.owners()
    of_candidates = stats.look_up(candidates)
    features = {f"{group}/visits": of_candidates(stats.count)}
    if now is None:
        return features
    baskets = stats.at_visit(stats.baskets_back, newest=False)[owners] + 1
    first, last = stats.days[stats.first], stats.days[stats.last]
    gap = np.where(last > first, (last - first) / np.maximum(stats.count - 1, 1), np.inf)
    idle = np.maximum(now - last, 0)
    features |= {
        f"{group}/share_of_baskets": of_candidates(stats.count / (baskets + 1)),
        f"{group}/share_since_first": of_candidates(
            stats.count / (stats.baskets_back[stats.first] + 2)
        ),
        f"{group}/recency_in_baskets": of_candidates(1 / (1 + stats.baskets_back[stats.last])),
        f"{group}/recency_in_days": of_candidates(1 / (1 + idle)),
        f"{group}/frequency": of_candidates(1 / (1 + gap)),
        f"{group}/gaps_since": of_candidates(np.minimum(idle / gap, MAX_GAPS)),
    }
    for days in half_lives:
        weights = 0.5 ** (np.maximum(now - stats.days, 0) / days)
        faded = np.bincount(stats.positions, weights, len(history.values))
        features[f"{group}/{days}_days"] = of_candidates(faded)
    return features


def type_features(
    stats: RepeatStats, types: Array, bits: Mapping[str, int], candidates: Ragged, now: float | None
) -> Features:
    """Returns, for each event type, the user's faded count of such visits to each candidate.

    `types` is aligned with the visits, and `bits` is what `common_types` returns.
    """
    of_candidates, features = stats.look_up(candidates), {}
    ages = np.maximum((now or 0) - stats.days, 0)
    for days in TYPE_HALF_LIVES[: 1 if now is None else None]:
        weights = np.exp2(-ages / days)
        for name, bit in bits.items():
            faded = np.bincount(stats.positions, weights * (types & bit > 0), len(stats.count))
            features[f"{group_name('events', name)}/{days}_days"] = of_candidates(faded)
    return features


@dataclass(frozen=True)
class RepeatStats:
    """How often and when the users of a block have visited each item of their histories."""

    history: Ragged
    # Aligned with the visits: the position of each one's item in `history`, and its time in days.
    positions: Array
    days: Array
    # Aligned with the visits too: how many later baskets the user has.
    baskets_back: Array
    # Aligned with `history`: the number of visits to the item.
    count: Array
    # Aligned with `history` too: the positions among the visits of the item's first and last.
    first: Array
    last: Array
    visits: Ragged

    @staticmethod
    def of(users: Block) -> RepeatStats:
        history, visits = users.ragged("history"), users.ragged("visits")
        times, owners = users.ragged("times").values, visits.owners()
        positions = np.searchsorted(history.pair_keys(), visits.pair_keys())
        first = np.full(len(history.values), len(positions))
        last = np.zeros(len(history.values), int)
        np.minimum.at(first, positions, np.arange(len(positions)))
        np.maximum.at(last, positions, np.arange(len(positions)))
        basket = np.cumsum(np.diff(times, prepend=times[:1]) != 0)
        baskets_back = basket[visits.offsets[owners + 1] - 1] - basket
        count = np.bincount(positions, minlength=len(first))
        return RepeatStats(
            history, positions, times / DAY_MICROS, baskets_back, count, first, last, visits
        )

    def look_up(self, candidates: Ragged) -> Callable[[Array], Array]:
        """Returns a function from values by item of `history` to those of the candidates, or 0."""
        history_keys = np.append(self.history.pair_keys(), np.iinfo(np.int64).max)
        candidate_keys = candidates.pair_keys()
        positions = np.searchsorted(history_keys, candidate_keys)
        positions[history_keys[positions] != candidate_keys] = -1
        return lambda values: np.append(values, 0)[positions]

    def at_visit(self, values: Array, newest: bool) -> Array:
        """Returns the value of each user's newest or oldest visit, and 0 for a user with none."""
        offsets = self.visits.offsets
        positions = np.where(
            self.visits.lengths > 0, offsets[1:] - 1 if newest else offsets[:-1], -1
        )
        return np.append(values, 0)[positions]


@dataclass(frozen=True)
class _Highest:
    """An array that keeps the higher of two values where `sum_blocks` would add them."""

    values: Array

    def __add__(self, other: _Highest) -> _Highest:
        return _Highest(np.maximum(self.values, other.values))


@njit(cache=True, nogil=True)
def _products_at(
    by_user: tuple[Ragged, Array], by_item: tuple[Ragged, Array], width: int, items: Ragged
) -> Array:
    ((user_starts, user_values), amounts), ((starts, values), weights) = by_user, by_item
    products, row = np.zeros(len(items.values), np.float32), np.zeros(width, np.float32)
    for user in range(len(user_starts) - 1):
        for entry in range(user_starts[user], user_starts[user + 1]):
            row[user_values[entry]] = amounts[entry]
        for at in range(items.offsets[user], items.offsets[user + 1]):
            for entry in range(starts[items.values[at]], starts[items.values[at] + 1]):
                products[at] += row[values[entry]] * weights[entry]
        for entry in range(user_starts[user], user_starts[user + 1]):
            row[user_values[entry]] = 0
    return products
