"""Random numbers from hashes of ids."""

import numpy as np
import pandas as pd
from scipy import stats

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.draws import draw, draw_centred_rows, draw_for_pairs, draw_rows


def test_the_numbers_are_those_of_splitmix64():
    # The first outputs of the reference generator from the state 0.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [draw(np.array([0]), seed)[0] for seed in range(3)] == [x / 2**64 for x in outputs]


def test_an_item_keeps_its_row_when_other_items_come_and_go():
    def rows(*ids):
        keys = Catalogue(pd.DataFrame({"id": ids}), 1, len(ids)).keys
        return dict(zip(ids, draw_rows(keys, 4).tolist(), strict=True))

    before, after = rows("jug", "mug", "pot"), rows("cup", "pot", "jug")
    assert (before["jug"], before["pot"]) == (after["jug"], after["pot"])
    assert before["jug"] != before["pot"]


def test_consecutive_keys_and_seeds_give_uniform_and_unrelated_numbers():
    keys = np.arange(-5_000, 5_000)
    by_seed = [draw_centred_rows(keys, 3, seed) for seed in range(2)]
    np.testing.assert_allclose(np.cov(np.hstack(by_seed).T), np.eye(6), atol=0.04)
    pairs = draw_for_pairs(keys[::100, None], keys[None, :100])
    assert stats.kstest(pairs.ravel(), "uniform").pvalue > 0.01
