import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenhand.dataset.histories import HistoryBuilder
from evenhand.dataset.splits import Cut, Selection
from evenhand.recommend.rules.apply import ItemFilter
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from tests.support.datasets import KEYS, catalogue_of, timelines_of

ITEMS, CUT, WINDOW = 4, 4, 1
COLUMNS = ["counts", "values", "rated", "disliked"]
# (user, time, item, value), with at least one dislike.
events = st.tuples(*(st.integers(0, n) for n in (2, 6, ITEMS - 1)), st.sampled_from([-1, 2, 3]))
logs = st.lists(events, max_size=40).map(lambda log: [*log, (3, 2, 0, -1)])


def latest_values(log, user, start, end):
    """Each item's latest value in that time. At one instant a dislike comes last."""
    own = [(t, v < 0, v, i) for u, t, i, v in log if u == user and start <= t < end]
    return {item: value for _, _, value, item in sorted(own)}


def fold_of(log, **settings):
    block = timelines_of(log)
    selection = Selection(WINDOW, cuts=(Cut("time", first=(CUT, 0)),), item_keys=KEYS, **settings)
    kernel = HistoryBuilder(selection, np.arange(ITEMS, dtype="i"), ITEMS, COLUMNS, 1.0)
    return block, selection, Block.of({"user": block["user"], **kernel(block)})


@given(logs, st.booleans())
def test_the_latest_event_on_each_side_of_the_split_decides(log, repeats):
    _, _, fold = fold_of(log, repeats=repeats)
    barred = (
        ItemFilter(Rules(repeats=repeats), catalogue_of([range(ITEMS)])).exclusions(fold).per_user
    )
    for at, row in enumerate(fold.batch.to_pylist()):
        met, trained, tested = (
            latest_values(log, row["user"], *span) for span in ((0, CUT), (WINDOW, CUT), (CUT, 9))
        )
        forbidden = {item for item, value in met.items() if value < 0 or not repeats}
        assert row["history"] == sorted(item for item, value in trained.items() if value > 0)
        assert set(barred.row(at)) == forbidden
        assert set(row["truth"]) == {x for x, value in tested.items() if value > 0} - forbidden
        assert dict(zip(row["rated"], row["ratings"], strict=True)) == trained
        assert set(row["truth_rated"]) == set(tested) - forbidden


def test_a_purchase_that_is_returned_counts_for_nothing_until_it_is_made_again():
    returned, bought_again = [(0, 1, 0, 2), (0, 2, 0, -1)], [(0, 1, 1, 2), (0, 2, 1, -1)]
    block, selection, fold = fold_of([*returned, *bought_again, (0, 3, 1, 2)])
    assert fold.ragged("counts").tolist() == [[2]]
    counted = selection.popularity_events(block, selection.masks(block)[0])
    assert block.ragged("items").values[counted].tolist() == [1, 1]


def test_a_low_rating_that_is_a_dislike_is_not_above_zero_where_that_would_attract():
    block = timelines_of([(0, 1, 0, 1), (0, 2, 1, 5)])
    block = Block.of(block.columns | {"dislikes": block.ragged("items").with_values([True, False])})
    found = HistoryBuilder(Selection(), np.arange(2, dtype="i"), 2, COLUMNS, 1.0)(block)
    assert (found["ratings"].tolist(), found["signed_ratings"].tolist()) == ([[1, 5]], [[0, 5]])
