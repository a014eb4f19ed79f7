"""Selects the best items of each row of a score matrix. Ties go to the smaller item number."""

from __future__ import annotations

from evenhand.deferred import njit, np, sparse
from evenhand.spark.ragged import Array, Ragged


def top_k(scores: Array, k: int) -> Ragged:
    """Returns each row's best k columns, best first. Columns at -inf are never picked."""
    return top_with_reserves(scores, k, np.empty((0, scores.shape[1]), bool), 0)[0]


def top_k_sparse(scores: sparse.csr_array, k: int) -> Ragged:
    """Returns each row's best k stored cells, best first. They may be stored in any order."""
    picked = np.full((scores.shape[0], k), -1, np.int32)
    row = np.empty(scores.shape[1], scores.dtype)
    _select_stored(scores.indptr, scores.indices, scores.data, picked, row)
    return Ragged.from_padded(picked, picked >= 0)


def top_with_reserves(
    scores: Array, depth: int, groups: Array, per_group: int
) -> tuple[Ragged, Array]:
    """Returns each row's best `depth` columns, then reserves until each group has `per_group`.

    `groups` is a groups × columns mask. It also returns how many of each row's columns are not
    reserves. `search.SearchRequest` says what reserves are for.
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


def scores_at(scores: sparse.csr_array, items: Ragged) -> Array:
    """Returns each row's scores for its own `items`, with -inf for a missing cell."""
    return _look_up(scores.indptr, scores.indices, scores.data, scores.shape[1], *items)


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
    """Fills `picked` and `depths` for `top_with_reserves`. The last two arrays are work space."""
    best_items, lanes, rest = numbers[0], numbers[1], scratch[2]
    no_score = scores.dtype.type(-np.inf)
    for user in range(len(scores)):
        row, picks = scores[user], picked[user]
        depths[user] = count = _best_in_row(row, depth, best_items, lanes, scratch)
        for at in range(count):
            picks[at] = best_items[at]
        for number in range(len(groups) if count == depth else 0):
            group, missing = groups[number], per_group
            for at in range(count):
                missing -= group[picks[at]]
            if missing > 0:
                for item in range(len(row)):
                    score = row[item]
                    rest[item] = score if group[item] else no_score
                for at in range(count):
                    rest[picks[at]] = no_score
                for at in range(_best_in_row(rest, missing, best_items, lanes, scratch)):
                    picks[count] = best_items[at]
                    count += 1
        _sort_by_score(row, picks[:count], best_items, scratch[0])


@njit(cache=True, nogil=True)
def _select_stored(offsets: Array, items: Array, scores: Array, picked: Array, row: Array) -> None:
    best_items = np.empty(picked.shape[1], np.int32)
    values = np.empty(picked.shape[1], scores.dtype)
    for user in range(len(picked)):
        stored, picks = slice(offsets[user], offsets[user + 1]), picked[user]
        count = keep_best(items[stored], scores[stored], picks, values)
        for at in range(count):
            row[picks[at]] = values[at]
        _sort_by_score(row, picks[:count], best_items, values)


@njit(cache=True, nogil=True)
def keep_best(items: Array, scores: Array, best: Array, best_scores: Array) -> int:
    """Writes as many of the best items as `best` has room for, unsorted, and returns how many."""
    if len(scores) > 8 * len(best):
        promising = _promising_positions(scores, len(best))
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
def _promising_positions(scores: Array, k: int) -> Array:
    """Returns the positions of the best k scores and a few more. `_best_in_row` explains how."""
    peaks = np.empty(3 * k, scores.dtype)
    floor, places, count = _lane_bound(scores, k, peaks), np.empty(len(scores), np.uint32), 0
    for at in range(len(scores)):
        places[count] = at
        count += scores[at] >= floor
    return places[:count]


@njit(cache=True, nogil=True)
def _lane_bound(row: Array, k: int, peaks: Array) -> float:
    """Folds a row into the `peaks` of so many lanes, and returns the k-th highest of those.

    Lane j is the items j, j + lanes, j + 2 × lanes and so on. Its peak is their highest score.
    """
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
def _best_in_row(row: Array, k: int, best_items: Array, promising: Array, scratch: Array) -> int:
    """Writes the best k items to `best_items`, in item order, and returns how many there are.

    The row is folded into lanes by `_lane_bound`. The k-th highest peak bounds the k-th
    best score from below, so only about k lanes need a second look.
    """
    items = len(row)
    # This many lanes balance the work of the two looks.
    lanes = min(items, max(256, 2 * k, int(np.sqrt(items * k))))
    peaks, values = scratch[0], scratch[1]
    floor = _lane_bound(row, k, peaks[:lanes])
    open_lanes = count = 0
    for lane in range(lanes):
        promising[open_lanes] = lane
        open_lanes += (peaks[lane] >= floor) & (peaks[lane] > -np.inf)
    for start in range(0, items, lanes):
        for at in range(open_lanes):
            item = np.uint32(start + promising[at])
            if item < items:
                score = row[item]
                best_items[count], values[count] = item, score
                count += (score >= floor) & (score > -np.inf)
    floor = kth_highest(values[:count], k)
    ties, kept = k, 0
    for at in range(count):
        ties -= values[at] > floor
    for at in range(count):
        tied = values[at] == floor
        best_items[kept] = best_items[at]
        kept += (values[at] > floor) | (tied & (ties > 0))
        ties -= tied
    return kept


@njit(cache=True, nogil=True)
def _sort_by_score(row: Array, picks: Array, items: Array, values: Array) -> None:
    """Sorts items by score, best first, by counting for each how many are better.

    For short lists this vectorised counting beats a sort by comparisons.
    """
    for at in range(len(picks)):
        items[at], values[at], picks[at] = picks[at], row[picks[at]], -1
    for at in range(len(picks)):
        item, value, rank = items[at], values[at], np.int32(0)
        for other in range(len(picks)):
            rank = np.int32(rank + (values[other] > value))
        # Items of one score share a rank, and take the places from there on in item order.
        while picks[rank] >= 0:
            picks[rank], item = min(picks[rank], item), max(picks[rank], item)
            rank += 1
        picks[rank] = item


@njit(cache=True, nogil=True)
def kth_highest(scores: Array, k: int) -> float:
    """Returns the k-th highest value, or -inf if there are no more than k.

    It is quickselect without branches, which a processor could not predict.
    """
    count = len(scores)
    if count <= k:
        return -np.inf
    values, lower = scores.copy(), np.empty_like(scores)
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


@njit(cache=True, nogil=True)
def _look_up(
    offsets: Array, items: Array, scores: Array, width: int, wanted_offsets: Array, wanted: Array
) -> Array:
    result = np.full(len(wanted), -np.inf, scores.dtype)
    positions = np.full(width, -1, np.int32)
    for user in range(len(offsets) - 1):
        # The positions that earlier users left are all below this one.
        first = wanted_offsets[user]
        for position in range(first, wanted_offsets[user + 1]):
            positions[wanted[position]] = position
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            wanted_at = positions[np.uint32(items[at])]
            if wanted_at >= first:
                result[wanted_at] = scores[at]
        # An item that is wanted twice has its score in the later position.
        for position in range(first, wanted_offsets[user + 1]):
            result[position] = result[positions[wanted[position]]]
    return result
