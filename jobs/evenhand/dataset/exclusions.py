"""The items that the rules forbid to a block of users, and the ways to keep them out of scores."""

from __future__ import annotations

from dataclasses import dataclass

from evenhand.deferred import njit, np, sparse
from evenhand.spark.ragged import Array, Ragged


@dataclass(frozen=True)
class Exclusions:
    """The items that the rules forbid to each user of one block."""

    # To all users.
    forbidden: Array
    seen: Ragged
    # Users × items, or no rows where neither geography nor a shelf's value rules anything out.
    out_of_area: Array

    @staticmethod
    def from_scores(scores: Array) -> Exclusions:
        """The exclusions that a users × items matrix marks with -inf."""
        nothing = Ragged.from_rows([[]] * len(scores))
        return Exclusions(nothing.values, nothing, scores == -np.inf)

    def apply(self, scores: Array) -> None:
        """Sets the forbidden cells of a users × items matrix to -inf, in place."""
        scores[:, self.forbidden] = -np.inf
        scores[self.seen.owners(), self.seen.values] = -np.inf
        if len(self.out_of_area):
            scores[self.out_of_area] = -np.inf

    def apply_to_sparse(self, scores: sparse.csr_array) -> None:
        """The same for the stored cells of a sparse matrix."""
        rows = Ragged(scores.indptr.astype(np.int64), scores.indices)
        _bar_stored(rows, scores.data, self._free_from(), self.seen, self.out_of_area)

    def among(self, items: Array) -> Array:
        """Marks who may not have each of these items, which are ascending and not `forbidden`."""
        barred = np.zeros((self.seen.size, len(items)), bool)
        seen = self.seen.where(np.isin(self.seen.values, items))
        barred[seen.owners(), np.searchsorted(items, seen.values)] = True
        return barred | self.out_of_area[:, items] if len(self.out_of_area) else barred

    def first_allowed(self, ranking: Array, k: int) -> Ragged:
        """Each user's first k allowed items of `ranking`."""
        picked = _first_allowed(ranking, k, self._free_from(), self.seen, self.out_of_area)
        return Ragged.from_padded(picked, picked >= 0)

    def _free_from(self) -> Array:
        """For each item, the first user who may have it. Kernels raise it as they pass users."""
        first = np.zeros(self.out_of_area.shape[1], np.int32)
        first[self.forbidden] = self.seen.size
        return first


@njit(cache=True, nogil=True)
def _note_seen(user: int, seen: Ragged, free_from: Array) -> None:
    for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
        free_from[item] = max(free_from[item], user + 1)


@njit(cache=True, nogil=True)
def _bar_stored(
    rows: Ragged, scores: Array, free_from: Array, seen: Ragged, outside: Array
) -> None:
    (offsets, items), has_areas = rows, len(outside) > 0
    for user in range(len(offsets) - 1):
        _note_seen(user, seen, free_from)
        # Unsigned numbers spare each look-up the check for a negative index.
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            item = np.uint32(items[at])
            if user < free_from[item] or (has_areas and outside[user, item]):
                scores[at] = -np.inf


@njit(cache=True, nogil=True)
def _first_allowed(ranking: Array, k: int, free_from: Array, seen: Ragged, outside: Array) -> Array:
    picked = np.full((len(seen.offsets) - 1, k), -1, np.int32)
    for user in range(len(picked)):
        _note_seen(user, seen, free_from)
        count = 0
        for item in ranking:
            if count == k:
                break
            if user >= free_from[item] and not (len(outside) and outside[user, item]):
                picked[user, count] = item
                count += 1
    return picked
