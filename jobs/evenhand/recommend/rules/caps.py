"""The rules that limit how many items of one kind a list may hold. `draft.has_room` tests them."""

from __future__ import annotations

from collections.abc import Iterator

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_column, item_values, membership_matrix
from evenhand.dataset.item_texts import title_words
from evenhand.deferred import np, pd, sparse
from evenhand.recommend.rules.base import Rule, Setting, WarningContext
from evenhand.recommend.rules.draft import Caps
from evenhand.spark.ragged import Ragged


class CapRule(Rule[Setting]):
    """A rule that adds to a list's `Caps`. Pinned and new items count towards them."""

    def cap_keys(self) -> list[str]:
        """Returns the key of each of its caps, for messages."""
        return [self.key]

    def warnings(self, context: WarningContext) -> Iterator[str]:
        """Warns if all the caps together leave no room for a full list."""
        capped, uncapped = (len(context.visitors_list(caps).sources) for caps in (True, False))
        if capped < uncapped:
            yield (
                f"Under {context.cap_keys}, a list has room for only about {capped} items "
                f"of {context.k}."
            )


class MaxPer(CapRule[dict[str, int]]):
    """`rules.max_per`: how many items of a list may share a value of a column."""

    effect = "limit how many items of one kind a list holds"

    def cap_keys(self) -> list[str]:
        return [f"{self.key}.{column}" for column in self.setting]

    def columns(self) -> list[tuple[str, str]]:
        return [(self.key, column) for column in self.setting]

    def add_caps(self, caps: Caps, catalogue: Catalogue) -> Caps:
        by_column = [sparse.csr_array((catalogue.size, 0), dtype=np.int32)]
        limits, columns = [], []
        for number, (column, limit) in enumerate(self.setting.items()):
            values = item_values(catalogue.items, column).str.casefold()
            membership = membership_matrix(values, catalogue.size)[0]
            if not _is_decided_by_shelf(membership, catalogue.shelf_rows):
                by_column.append(membership)
                limits += [limit] * membership.shape[1]
                columns += [number] * membership.shape[1]
        return caps._replace(
            values=_rows(sparse.hstack(by_column, format="csr")),
            limits=np.array(limits, np.int64),
            columns=np.array(columns, np.int64),
        )

    def warnings(self, context: WarningContext) -> Iterator[str]:
        for column, key in zip(self.setting, self.cap_keys(), strict=True):
            if item_column(context.items, column).eq("").all():
                yield f"{context.section}.{key} caps nothing: no item has a value in that column."
        yield from super().warnings(context)


class MaxTwins(CapRule[int]):
    """`rules.max_twins`: how many items with nearly the same title a list may hold."""

    effect = "limit how many items with nearly the same title a list holds"

    def add_caps(self, caps: Caps, catalogue: Catalogue) -> Caps:
        if "title" not in catalogue.items:
            return caps
        titles = catalogue.items["title"].fillna("").str.strip()
        # `factorize` gives a missing title the number -1, which is `draft.NO_TITLE`.
        numbers = pd.factorize(titles.str.casefold().where(titles != ""))[0]
        return caps._replace(
            max_twins=self.setting,
            titles=np.asarray(numbers, np.int32),
            words=_rows(title_words(tuple(titles))),
        )

    def warnings(self, context: WarningContext) -> Iterator[str]:
        if not ("title" in context.items and context.items["title"].fillna("").ne("").any()):
            yield f"{context.section}.{self.key} caps nothing: the items have no titles."
        yield from super().warnings(context)


def _is_decided_by_shelf(membership: sparse.csr_array, shelf_rows: sparse.csr_array | None) -> bool:
    """Whether all items of each of a shelf's lists share a value, so a cap would only cut it short.

    That is so for the shelf's own column, and for a broader one, such as a category's department.
    """
    if shelf_rows is None or not membership.nnz:
        return False
    commonest = (shelf_rows @ membership).max(axis=1).toarray().ravel()
    return bool(((commonest == 0) | (commonest == shelf_rows.sum(axis=1))).all())


def _rows(matrix: sparse.csr_array) -> Ragged:
    """Returns the columns that each row of the matrix stores."""
    return Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))
