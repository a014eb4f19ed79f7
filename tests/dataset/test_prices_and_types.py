"""From a log's prices, types and attributes, and `split.events`, to what a fold knows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.api.fitting import prepare_in_memory
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import TEST_FOLD
from evenhand.dataset.splits import Cut
from evenhand.ingest.readers.values import as_prices
from evenhand.recommend.recipe import Recipe
from tests.support.datasets import KEYS, timelines_of


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.integers(0, 5)), min_size=1),
    st.integers(1, 3),
)
def test_so_many_of_each_users_last_events_are_held_out_but_never_the_first(log, events):
    timelines = timelines_of([(*row, 1) for row in log])
    times = timelines.ragged("times")
    held = Cut("last_per_user", events=events).holds_out(timelines, times.values >= 0, KEYS)
    assert times.where(held).tolist() == [
        row[max(len(row) - events, 1) :] for row in times.tolist()
    ]


@pytest.mark.parametrize("other", [{"days": 7}, {"method": "random"}, {"fraction": 0.5}])
def test_a_number_of_events_implies_its_method_and_goes_with_no_other_size(other):
    settings = {"name": "shop", "source": {"path": "log.csv"}}
    assert Pipeline(**settings, split={"events": 1}).split.method == "last_per_user"
    with pytest.raises(ValueError, match="`events`"):
        Pipeline(**settings, split={"events": 1} | other)


def test_prices_are_read_as_shops_write_them():
    cells = [
        "$1,299.50",
        "12,50\N{NO-BREAK SPACE}€",
        "EUR 7",
        "Rs. 40",
        "3 zł",
        "1e2",
        "$.99",
        " US $2",
        "1.2k",
        "Tier 1",
        "free",
        "0",
        "-2",
        None,
    ]
    assert as_prices(pa.array(cells)).to_pylist() == [
        1299.5,
        12.5,
        7,
        40,
        3,
        100,
        0.99,
        2,
        *[None] * 6,
    ]


def test_a_fold_knows_the_recent_prices_the_types_and_the_attributes_of_its_own_events(spark):
    rows = [
        ("ann", "mug", 0, "purchase", "£100", ""),
        ("ann", "mug", 200, "view", "£2", ""),
        ("ann", "mug", 200, "purchase", "£8", ""),
        ("ann", "pot", 201, "view", "n/a", ""),
        ("ann", "jug", 202, "purchase", "", ""),
        ("ann", "jug", 203, "purchase", "0", ""),
        ("ann", "mug", 300, "purchase", "£50", "FR"),
        *((f"u{user}", "cup", 1, "purchase", "£3", "FR") for user in range(20)),
    ]
    events = pd.DataFrame(rows, columns=["user", "item", "time", "event", "Unit Price", "land"])
    events["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(events["time"], "D")
    items = pd.DataFrame({"item": ["mug", "pot"], "price": [70, 6]})
    source = {"columns": {"user_attributes": "land", "price": "Unit Price"}}
    recipe = Recipe(model={"type": "auto"}, rerank=[])
    prepared = prepare_in_memory(events, [recipe], items, {"days": 30}, source=source, spark=spark)
    training = prepared.folds[TEST_FOLD].training

    prices = dict(zip(training.catalogue.items["id"], training.catalogue.prices, strict=True))
    assert prices == pytest.approx({"mug": 4, "pot": 6, "cup": 3, "jug": np.nan}, nan_ok=True)
    assert any("without a price" in warning for warning in prepared.warnings)
    (ann,) = training.histories.where("size(truth) = 0 and size(history) = 3").collect()
    assert training.event_types == ("purchase", "view")
    assert ann["visit_types"] == [0b01, 0b11, 0b10, 0b01, 0b01]
    of_users = training.user_attributes
    for before, group in ((training.now, -1), (None, 0)):
        groups = dict(of_users.groups(of_users.attributes, before).collect())
        assert groups.pop(ann["user"]) == [group]
        assert all(others == [0] for others in groups.values())
