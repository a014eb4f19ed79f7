"""The best items of each row of a score matrix. Ties go to the smaller item number."""

from __future__ import annotations

from evenhand.deferred import njit, np, sparse
from evenhand.spark.ragged import Array, Ragged


def top_k(scores: Array, k: int) -> Ragged:
    """Each row's best k columns, best first. Columns at -inf are never picked."""
    return top_with_reserves(scores, k, np.empty((0, scores.shape[1]), bool), 0)[0]


def top_k_sparse(scores: sparse.csr_array, k: int) -> Ragged:
    """Each row's best k stored cells, best first. They may be stored in any order."""
    picked = np.full((scores.shape[0], k), -1, np.int32)
    row = np.empty(scores.shape[1], scores.dtype)
    _select_stored(scores.indptr, scores.indices, scores.data, picked, row)
    return Ragged.from_padded(picked, picked >= 0)


def top_with_reserves(
    scores: Array, depth: int, groups: Array, per_group: int
) -> tuple[Ragged, Array]:
    """Each row's best `depth` columns, then what it takes to hold `per_group` of every group.

    Also returns how many of each row's columns belong to the first kind.
    """
    scores = np.ascontiguousarray(scores)
    users, items = scores.shape
    picked = np.full((users, min(items, depth + len(groups) * per_group)), -1, np.int32)
    depths = np.zeros(users, np.int32)
    scratch = np.empty((3, items), scores.dtype)
    _select(
        scores, depth, groups, per_group, picked, depths, np.empty((2, items), np.int32), scratch
    )
    return Ragged.from_padded(picked, picked >= 0), depths


def cut_with_reserves(ranked: Ragged, depth: int, groups: Array, per_group: int) -> Array:
    """Marks what `top_with_reserves` would pick of rows in rank order. No groups may overlap."""
    kept, starts = ranked.positions() < depth, ranked.offsets[ranked.owners()]
    for group in groups:
        is_member = group[ranked.values]
        before = np.cumsum(is_member) - is_member
        kept |= is_member & (before - before[starts] < per_group)
    return kept


@njit(cache=True, nogil=True)
def _select(
    scores: Array,
    depth: int,
    groups: Array,
    per_group: int,
    picked: Array,
    depths: Array,
    numbers: Array,
    scratch: Array,
) -> None:
    found, lanes, rest = numbers[0], numbers[1], scratch[2]
    never = scores.dtype.type(-np.inf)
    for user in range(len(scores)):
        row, own = scores[user], picked[user]
        depths[user] = count = _best(row, depth, found, lanes, scratch)
        for at in range(count):
            own[at] = found[at]
        for number in range(len(groups) if count == depth else 0):
            group, missing = groups[number], per_group
            for at in range(count):
                missing -= group[own[at]]
            if missing > 0:
                for item in range(len(row)):
                    score = row[item]
                    rest[item] = score if group[item] else never
                for at in range(count):
                    rest[own[at]] = never
                for at in range(_best(rest, missing, found, lanes, scratch)):
                    own[count] = found[at]
                    count += 1
        _sort(row, own[:count], found, scratch[0])


@njit(cache=True, nogil=True)
def _select_stored(offsets: Array, items: Array, scores: Array, picked: Array, row: Array) -> None:
    found, values = np.empty(picked.shape[1], np.int32), np.empty(picked.shape[1], scores.dtype)
    for user in range(len(picked)):
        stored, own = slice(offsets[user], offsets[user + 1]), picked[user]
        count = keep_best(items[stored], scores[stored], own, values)
        for at in range(count):
            row[own[at]] = values[at]
        _sort(row, own[:count], found, values)


@njit(cache=True, nogil=True)
def keep_best(items: Array, scores: Array, best: Array, best_scores: Array) -> int:
    """Writes as many of the best items as `best` has room for, unsorted, and returns how many."""
    if len(scores) > 8 * len(best):
        promising = _promising(scores, len(best))
        items, scores = items[promising], scores[promising]
    floor = kth_highest(scores, len(best))
    above = np.flatnonzero(scores > floor)
    room = len(best) - len(above) if floor > -np.inf else 0
    tied = np.sort(items[np.flatnonzero(scores == floor)])[:room]
    for place, at in enumerate(above):
        best[place], best_scores[place] = items[at], scores[at]
    for place, item in enumerate(tied, len(above)):
        best[place], best_scores[place] = item, floor
    return len(above) + len(tied)


@njit(cache=True, nogil=True)
def _promising(scores: Array, k: int) -> Array:
    """The places of the best k scores and of a few more, by the bound that `_best` describes."""
    peaks = np.empty(3 * k, scores.dtype)
    floor, places, count = _floor(scores, k, peaks), np.empty(len(scores), np.uint32), 0
    for at in range(len(scores)):
        places[count] = at
        count += scores[at] >= floor
    return places[:count]


@njit(cache=True, nogil=True)
def _floor(row: Array, k: int, peaks: Array) -> float:
    """Folds a row into the `peaks` of so many lanes, and gives the k-th highest of those."""
    lanes = len(peaks)
    for lane in range(lanes):
        peaks[lane] = row[lane]
    for start in range(lanes, len(row), lanes):
        stretch = row[start : start + lanes]
        for lane in range(len(stretch)):
            # `max` would compile to a masked store, which takes twice as long.
            peaks[lane] = np.fmax(peaks[lane], stretch[lane])
    return kth_highest(peaks, k)


@njit(cache=True, nogil=True)
def _best(row: Array, k: int, found: Array, promising: Array, scratch: Array) -> int:
    """Writes the best k items to `found`, in item order, and returns how many there are.

    The row is folded into lanes with a vectorised maximum. The k-th highest lane bounds the k-th
    best score from below, so only about k lanes need a second look.
    """
    items = len(row)
    # This many lanes balance the work of the two looks.
    lanes = min(items, max(256, 2 * k, int(np.sqrt(items * k))))
    peaks, values = scratch[0], scratch[1]
    floor = _floor(row, k, peaks[:lanes])
    open_lanes = count = 0
    for lane in range(lanes):
        promising[open_lanes] = lane
        open_lanes += (peaks[lane] >= floor) & (peaks[lane] > -np.inf)
    for start in range(0, items, lanes):
        for at in range(open_lanes):
            item = np.uint32(start + promising[at])
            if item < items:
                score = row[item]
                found[count], values[count] = item, score
                count += (score >= floor) & (score > -np.inf)
    floor = kth_highest(values[:count], k)
    ties, kept = k, 0
    for at in range(count):
        ties -= values[at] > floor
    for at in range(count):
        tied = values[at] == floor
        found[kept] = found[at]
        kept += (values[at] > floor) | (tied & (ties > 0))
        ties -= tied
    return kept


@njit(cache=True, nogil=True)
def _sort(row: Array, own: Array, items: Array, values: Array) -> None:
    """Sorts items by score, best first, by counting for each how many are better.

    For short lists this vectorised counting beats a sort by comparisons.
    """
    for at in range(len(own)):
        items[at], values[at], own[at] = own[at], row[own[at]], -1
    for at in range(len(own)):
        item, value, rank = items[at], values[at], np.int32(0)
        for other in range(len(own)):
            rank = np.int32(rank + (values[other] > value))
        # Items of one score share a rank, and take the places from there on in their own order.
        while own[rank] >= 0:
            own[rank], item = min(own[rank], item), max(own[rank], item)
            rank += 1
        own[rank] = item


@njit(cache=True, nogil=True)
def kth_highest(given: Array, k: int) -> float:
    """The k-th highest value, or -inf if there are no more than k.

    It is quickselect without branches, which a processor could not predict.
    """
    count = len(given)
    if count <= k:
        return -np.inf
    values, lower = given.copy(), np.empty_like(given)
    while True:
        pivot = values[count // 2]
        above = below = 0
        for at in range(count):
            value = values[at]
            values[above], lower[below] = value, value
            above += value > pivot
            below += value < pivot
        if k <= above:
            count = above
        elif k <= count - below:
            return pivot
        else:
            k -= count - below
            values, lower, count = lower, values, below
