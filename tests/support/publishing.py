"""Runs that have reached the gate, made without Spark."""

import datetime as dt
import json

import pyarrow as pa

from evenhand.config.pipeline import Pipeline
from evenhand.pipeline.results import IngestResult, RerankResult, StageResult
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.stages.gate import gate_result
from evenhand.pipeline.stages.publish import publish_version
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.manifest import GateVerdict, Manifest
from evenhand.publish.stored_config import redacted_config
from evenhand.publish.versions import VersionStore

COUNTS = {"events": 1000, "users_served": 200, "test_users": 200, "recommendations": 2}


def shop(**settings):
    return Pipeline.model_validate({"name": "shop", "source": {"path": "/logs"}, **settings})


def store():
    return VersionStore.of(shop())


def day(number):
    return dt.date(2024, 3, number)


def ingest_result(date, ndcg=0.1, **counts):
    labels = ["popular", "base", "1_eqnet", "2_fair", "final"]
    return IngestResult(
        counts=COUNTS | counts,
        metrics={label: {"ndcg_at_10": ndcg, "aplt_at_10": 0.3} for label in labels},
        seconds={"train": 1.5},
        date=date,
        newest_event=f"{date}T12:00:00+00:00",
        input={"files": 1, "bytes": 9, "fingerprint": "f"},
        input_files=[{"path": "/logs/a.csv", "size": 9, "fingerprint": "f"}],
    )


def write_files(files, item):
    """User 007 is offered `item`, user 7 has seen everything, and visitors get `top`."""
    rows = [["007", "007"], [item, "top"], [1, 2], [0.5, 0.25], ["model", "popular"]]
    (files.lists / "part-00000.parquet").write_table(pa.table(rows, schema=PUBLISHED_SCHEMA))
    (files.users / "part-00000.parquet").write_table(pa.table({"user": ["007", "7"]}))
    visitors = [["top"], [1], [0.25], ["popular"]]
    files.visitors.write_table(pa.table(visitors, schema=PUBLISHED_SCHEMA.remove(0)))
    (files.artifacts / "report.html").write_bytes(b"<p>")


def gated_run(date, pipeline=None, result=None, run_id=None, reranked=None, **flags):
    run = Run(pipeline or shop(), run_id or new_run_id(), date, **flags)
    result = result or ingest_result(date)
    run.save_result(0, "ingest", result)
    run.save_result(1, "rerank", reranked or RerankResult(labels=[], chain=run.pipeline.rerank))
    run.save_result(2, "gate", gate_result(run, run.summary(), {}))
    return run


def publish_run(run, item="A"):
    result = publish_version(run, lambda files: write_files(files, item))
    run.work.delete()
    return result


def store_version(date, item="A", **fields):
    """Puts a version straight into the store, with no MLflow."""
    result, now = ingest_result(date), dt.datetime.now(dt.UTC)
    usual = {
        "date": date,
        "started": now,
        "written": now,
        "run_id": new_run_id(),
        "mlflow_experiment": "1",
        "mlflow_run": new_run_id()[-8:],
        "pipeline": "shop",
        "code_version": "0.1.0",
        "publish": True,
        "force": False,
        "gate": GateVerdict(),
        "config": redacted_config(shop()),
        "input_files": [],
        **result.model_dump(include={*StageResult.model_fields}),
    }
    manifest = Manifest(**usual | fields)
    write_files(store().files(manifest), item)
    manifest.write(store().files(manifest).manifest)
    return manifest


def write_config(folder, **settings):
    path = folder / "shop.yaml"
    path.write_text(json.dumps({"name": "shop", "source": {"path": "logs/*.csv"}, **settings}))
    return str(path)
