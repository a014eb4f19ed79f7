import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql.pandas.types import from_arrow_schema

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import Fold
from evenhand.dataset.splits import Selection
from evenhand.dataset.training import Training
from evenhand.metrics.exposure import ExposureCounter
from evenhand.pipeline.results import GateResult, RerankResult, StageResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.stages.evaluate import evaluate, read_evaluation
from evenhand.pipeline.stages.report import report
from evenhand.publish.manifest import GateVerdict, Manifest
from evenhand.publish.versions import VersionStore
from evenhand.recommend.candidates import candidates_table_name
from evenhand.spark.blocks import Block
from tests.metrics import oracle
from tests.metrics.oracle import World
from tests.metrics.worlds import CITY, CITY_LISTS, numbered
from tests.report.test_page import LISTS
from tests.support.pages import Page

LABELLED = {"popular": CITY_LISTS["pop"], "base": LISTS["base"], "1_fair": LISTS["step"]}
CHAIN = [{"type": "fair", "p": {"hits": 0.5}}]


def keep(folder, table):
    (folder / "part.parquet").write_table(table)
    (folder / "_schema.json").write_json(from_arrow_schema(table.schema).jsonValue())


def run_after_reranking(world, tested=True):
    pipeline = Pipeline(
        name="city", source={"path": "log.csv"}, k=2, rerank=CHAIN, rules={"fallback": "none"}
    )
    run = Run(pipeline, "attempt", dt.date(2024, 1, 10))
    block, catalogue = numbered(world, LABELLED)
    catalogue.items["events"] = catalogue.items["users"]
    users = np.arange(len(block), dtype=np.int32)
    columns = block.columns | {"user": users, "id": [f"guest-{user}" for user in users]}
    table = pa.table(columns | {"base": columns["list_base"], "items": columns["list_1_fair"]})
    offered = block.ragged("list_1_fair")
    scores = offered.with_values(-offered.positions().astype(np.float32))
    proposed = {"items": offered, "scores": scores, "depth": offered.lengths.astype(np.int32)}
    impersonal = {"popular": columns["list_popular"], "trending": columns["list_base"]}
    candidates = Block.of(columns | proposed | impersonal | {"id": users})
    run.items_path.write_table(pa.table({"key": users, "id": columns["id"]}))
    for name in ("users", "timelines"):
        keep(run.work / name, table)
    for files in (run.final_fold, run.test_fold) if tested else (run.final_fold,):
        files.write(Fold(None, Selection(), Training(None, catalogue, len(users)), None))
        keep(files.histories, table)
        keep(files.lists, table.take(users[::-1]))
        keep(files.folder / candidates_table_name(pipeline), pa.table(candidates.batch))
    run.save_result(
        0, "rerank", RerankResult(counts={"events": 17}, labels=[*LABELLED], chain=CHAIN)
    )
    counter = ExposureCounter.of(catalogue)
    totals = counter.totals(Block.of({x: table[x].combine_chunks() for x in ("items", "base")}))
    counts = {"on_offer": True, "events": 1, "lists": counter.lists_by_item(totals)}
    run.exposure_path.write_table(pa.Table.from_pandas(pd.DataFrame(counts)))
    run.save_result(1, "count", StageResult(**dict(counter.figures(totals))))
    run.save_result(2, "gate", GateResult(gate={}, trial=False))
    return run


def page_after(spark, run):
    note = evaluate(spark, run)
    run.save_result(1, "evaluate", note)
    report(spark, run)
    return note, Page((run.artifacts / "report.html").read_bytes().decode())


def keep_version(run, day, ndcg, refused=False):
    moment = dt.datetime(2024, 1, day, tzinfo=dt.UTC)
    manifest = Manifest(
        **dict.fromkeys(["run_id", "mlflow_experiment", "mlflow_run", "code_version"], "1"),
        **{"date": moment.date(), "started": moment, "written": moment, "pipeline": "city"},
        config={"k": 2, "rules": {"repeats": False}},
        **{"input_files": [], "counts": {}, "seconds": {}, "warnings": []},
        publish=True,
        force=False,
        gate=GateVerdict(reasons=["No."] * refused),
        metrics={"final": {"ndcg_at_2": ndcg}},
    )
    manifest.write(VersionStore(run.root).files(manifest).manifest)


def test_a_run_is_measured_and_reported(spark):
    run = run_after_reranking(CITY)
    keep_version(run, 8, ndcg=0.1234)
    keep_version(run, 9, ndcg=0.2345, refused=True)
    keep_version(run, 11, ndcg=0.3456)
    note, page = page_after(spark, run)

    assert list(note.metrics) == ["popular", "trending", "base", "1_fair", "final", "skyline"]
    trending = oracle.metrics(CITY, LISTS["base"], 2)["ndcg"]
    assert note.metrics["trending"]["ndcg_at_2"] == pytest.approx(trending)
    assert note.counts == {"test_users": 4, "cold_users": 1, "truth_pairs": 6, "cold_items": 0}
    # That version has a manifest and no lists.
    assert "The lists of 2024-01-08 could not be read" in note.warnings[0]
    expected = oracle.metrics(CITY, LISTS["step"], 2)
    # The step protects the one hit, A, in place of the tail.
    expected["demographic_disparity"] = 1 / 8 - 1 / 6
    for name, value in expected.items():
        assert note.metrics["final"][f"{name}_at_2"] == pytest.approx(value)
    assert read_evaluation(run).flat_metrics("1_fair") == note.metrics["final"]

    assert "FA*IR (hits 0.5)" in page.text
    assert "mainstream taste History: 2 of 2 A 3 B 2 Model alone C tail 1 D" in page.text
    assert "guest-" not in (run.artifacts / "report.html").read_bytes().decode()
    assert "2024-01-08: 0.1234" in page.text
    assert "0.2345" not in page.text
    assert "0.3456" not in page.text


@pytest.mark.parametrize("has_test_fold", [True, False])
def test_a_run_with_nobody_to_test_has_no_metrics_but_a_report(spark, has_test_fold):
    note, page = page_after(spark, run_after_reranking(World(CITY.history, {}), has_test_fold))
    assert note.metrics == {}
    assert len(note.warnings) == has_test_fold
    assert "their accuracy is unknown" in page.text
    assert "catalogue coverage" in page.part("opening")
    assert "samples" in page.sections
