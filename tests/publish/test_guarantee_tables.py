"""The guarantees' tables among the artifacts, and their figures in the manifest and in MLflow."""

import pandas as pd

from evenhand.pipeline.results import RerankResult
from evenhand.pipeline.stages.publish import publish_version
from evenhand.publish import guarantee_tables
from evenhand.publish.guarantee_tables import GUARANTEES_FILE, OVER_TIME_FILE
from evenhand.publish.mlflow.runs import MAX_SHARE_LINES
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.recommend.guarantees.summary import GuaranteeOutcome, GuaranteeSummary
from evenhand.recommend.shelves import MAIN
from tests.support.publishing import day, gated_run, store, store_version, write_files

GUARANTEES = Guarantees(exposure=[{"each": "seller", "at_least": 0.5, "of": "sales"}])
AWKWARD = ["=HYPERLINK(1)", "007", "NA", 'a "b",\nc', "../é", "A+", "A"]


def write_tables(artifacts, number, sellers, share):
    """The sellers are in order of size, and each has this share of the places."""
    table = pd.DataFrame({"key": "exposure.0", "value": sellers, "items": 1, "share_after": share})
    table = table.assign(own_share=1 / (table.index + 2))[::-1]
    shelves = dict.fromkeys([MAIN, "similar"], (GUARANTEES, table))
    earlier = store().published(before=day(number))
    guarantee_tables.write_guarantee_tables(artifacts, day(number), shelves, earlier)


def summary_of(gap):
    outcome = GuaranteeOutcome(key="exposure.0", promise="", bound=9, missed_before=4, missed=0)
    counts = dict.fromkeys(
        ["max_replaced", "places", "places_replaced", "lists", "lists_changed"], 1
    )
    return GuaranteeSummary(
        outcomes=[outcome], score_loss=0.02, gap=gap, worst_tenth_loss=0.1, **counts
    )


def stored_night(number, sellers, share):
    manifest = store_version(day(number), guarantees={MAIN: summary_of(0.5)})
    write_tables(store().files(manifest).artifacts, number, sellers, share)
    return store().files(manifest).artifacts


def read(file):
    return pd.read_csv(file.path, dtype={"value": str}, keep_default_na=False, na_values=[""])


def test_each_sellers_share_is_followed_over_the_nights_that_have_one(monkeypatch):
    stored_night(1, AWKWARD[1:], 0.01)
    store_version(day(2))
    (stored_night(3, AWKWARD, 0.03) / GUARANTEES_FILE).write_bytes(b"damaged\n")
    artifacts = stored_night(4, AWKWARD, 0.04)

    names = ["'=HYPERLINK(1)", *AWKWARD[1:]]
    assert read(artifacts / GUARANTEES_FILE)["value"].tolist() == 2 * names
    nights = read(artifacts / OVER_TIME_FILE).query("shelf != 'similar'")
    assert nights.drop(columns=["shelf", "each"]).fillna(0).to_dict("list") == {
        "value": names,
        "2024-03-01": [0, *[0.01] * 6],
        "2024-03-04": [0.04] * 7,
    }

    monkeypatch.setattr(guarantee_tables, "MAX_CELLS", 2 * 14)
    nights = read(stored_night(5, AWKWARD, 0.05) / OVER_TIME_FILE)
    assert nights.columns[3:].tolist() == ["2024-03-04", "2024-03-05"]


def test_mlflow_has_the_figures_and_a_line_for_only_the_largest_of_10_000_sellers(client):
    sellers = [*AWKWARD, *(f"Seller {number}" for number in range(10_000))]
    stored_night(1, sellers, 0.01)
    summaries = {"guarantees": summary_of(None), "shelf_guarantees": {"similar": summary_of(0.25)}}
    run = gated_run(day(2), reranked=RerankResult(labels=[], chain=(), **summaries))

    def write_version(files):
        write_files(files, "A")
        write_tables(files.artifacts, 2, sellers, 0.02)

    run_id = publish_version(run, write_version).mlflow_run
    assert store().live().manifest.guarantees == {
        MAIN: summary_of(None),
        "similar": summary_of(0.25),
    }
    metrics = client.get_run(run_id).data.metrics
    assert metrics["guarantees/exposure.0/missed_before"] == 4
    assert metrics["shelves/similar/guarantees/gap"] == 0.25
    assert "guarantees/gap" not in metrics
    assert sum(name.startswith("shares/") for name in metrics) == MAX_SHARE_LINES
    lines = {"shares/seller/seller_0": [0.01, 0.02], "guarantees/score_loss": [0.02, 0.02]}
    for name, values in lines.items():
        assert sorted(point.value for point in client.get_metric_history(run_id, name)) == values
    assert {GUARANTEES_FILE, OVER_TIME_FILE} <= {
        file.path for file in client.list_artifacts(run_id)
    }
