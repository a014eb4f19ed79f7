"""Replays the Online Retail log night by night through ingest's checks and the gate's decision.

Each night's figures come from the default ALS and time split, in NumPy and without re-ranking.
"""

import datetime as dt
import os
import tempfile
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.harness import real_data
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.popularity import user_limit
from evenhand.errors import InputError
from evenhand.metrics.per_user import ndcg
from evenhand.models.als import Als, alternate, solver
from evenhand.models.solvers.factorisation import MemoryMatrix
from evenhand.models.topk import top_k
from evenhand.pipeline.results import StageResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.run_input import source_of
from evenhand.pipeline.session import start_spark_for
from evenhand.pipeline.stages.ingest import ingest_with
from evenhand.publish.gate import NDCG, decide
from evenhand.publish.manifest import GateVerdict, Manifest
from evenhand.publish.stored_config import redacted_config
from evenhand.publish.versions import VersionStore
from evenhand.spark.ragged import Ragged
from evenhand.spark.tasks import Workers
from evenhand.storage import Location

K = 10
METRIC = f"ndcg_at_{K}"
DATES = pd.date_range("2010-12-01", "2011-12-09").date


def shop(**settings: object) -> Pipeline:
    source = {
        "path": str(real_data() / "online-retail" / "*.csv"),
        "columns": {
            "user": "CustomerID",
            "item": "StockCode",
            "time": "InvoiceDate",
            "value": "Quantity",
        },
        "filter": "CustomerID is not null and Quantity > 0",
    }
    return Pipeline.model_validate({"name": "shop", "source": source, **settings})


def ingest_each_night() -> pd.DataFrame:
    """Prints the nights that ingest stops, and returns the distinct events in time order."""
    spark, stopped = start_spark_for(Run(shop(), "spark")), 0
    for date in DATES:
        run = Run(shop(), str(date), date)
        try:
            ingest_with(Workers(spark), run, dt.datetime.now(dt.UTC))
        except InputError as error:
            stopped += 1
            print(f"  {date}: {error}")
        if date < DATES[-1]:
            run.work.delete()
    print(f"Ingest stopped {stopped} of {len(DATES)} nights", flush=True)
    log = source_of(run).events(spark).select("user", "item", "time", "value").toPandas()
    spark.stop()
    # Events of one instant are held out by lot.
    log = log.drop_duplicates().sort_values(list(log)).sample(frac=1, random_state=0)
    return log.sort_values("time", kind="stable", ignore_index=True)


def figures(log: pd.DataFrame, end: pd.Timestamp, pipeline: Pipeline) -> StageResult:
    """What a run would tell the gate, and under the label `random` what random lists score."""
    window = pd.Timedelta(days=pipeline.prepare.window_days or 10_000)
    user, item = (pd.factorize(log[column])[0].astype(np.int32) for column in ("user", "item"))
    recent = np.flatnonzero(log["time"] >= end - window)
    activity = np.bincount(user[recent])
    limit = user_limit(*np.unique(activity[activity > 0], return_counts=True)) or len(log)
    ordinary = recent[activity[user[recent]] <= limit]
    cut = ordinary[int(len(ordinary) * (1 - pipeline.split.fraction))]
    start = log["time"].searchsorted(log["time"].iloc[cut] - window)

    shape = user.max() + 1, item.max() + 1
    seen, train, test = (
        sparse.csr_array((np.ones(len(user[part])), (user[part], item[part])), shape) > 0
        for part in (slice(cut), slice(start, cut), slice(cut, None))
    )
    truth = test > seen
    tested = np.flatnonzero(truth.sum(axis=1))
    known = train.astype(np.float32)
    items = alternate(Als(), np.arange(shape[1]), MemoryMatrix(known, threads=1))
    users = solver(Als(), items)(known)
    scores, popularity = users[tested] @ items.T, known.sum(axis=0)
    scores[known[tested].sum(axis=1) == 0] = popularity
    noise = np.random.default_rng(0).random(scores.shape, np.float32)
    held_out = Ragged(truth[tested].indptr.astype(np.int64), truth[tested].indices)
    forbidden = seen[tested].toarray() | (popularity == 0)
    served = np.count_nonzero(activity)
    return StageResult(
        counts={
            "events": len(log),
            "users_served": served,
            "test_users": len(tested),
            "recommendations": served * K,
        },
        metrics={
            label: {METRIC: ndcg(top_k(np.where(forbidden, -np.inf, table), K), held_out, K).mean()}
            for label, table in {"final": scores, "random": noise}.items()
        },
    )


def replay(
    log: pd.DataFrame, pipeline: Pipeline, store: VersionStore
) -> Iterator[dict[str, float]]:
    """A night that is refused is printed and then forced, as its operator would."""
    note = StageResult()
    for date in DATES:
        end = pd.Timestamp(date) + pd.Timedelta(days=1)
        so_far = log[log["time"] < end]
        if len(so_far) != note.counts.get("events") or pipeline.prepare.window_days:
            note = figures(so_far, end, pipeline)
        newest = so_far["time"].iloc[-1].tz_localize("UTC")
        verdict = decide(store, pipeline, date, newest, note.figures, {}, force=True)
        random = note.model_copy(update={"metrics": {"final": note.metrics["random"]}})
        yield note.counts | {
            "ndcg": note.metrics["final"][METRIC],
            "silent": (date - so_far["time"].iloc[-1].date()).days,
            "refused": bool(verdict.waived),
            "compared": NDCG in verdict.passed_checks,
            "random_refused": not decide(store, pipeline, date, newest, random.figures, {}).passed,
        }
        for reason in verdict.waived:
            print(f"  {date}: {reason}", flush=True)
        publish(store, pipeline, date, note, verdict)


def publish(
    store: VersionStore, pipeline: Pipeline, date: dt.date, note: StageResult, verdict: GateVerdict
) -> None:
    now = dt.datetime.now(dt.UTC)
    manifest = Manifest(
        **dict.fromkeys(("run_id", "mlflow_experiment", "mlflow_run", "code_version"), "replay"),
        **note.model_dump(),
        date=date,
        started=now,
        written=now,
        pipeline=pipeline.name,
        publish=True,
        force=False,
        gate=verdict,
        config=redacted_config(pipeline),
        input_files=[],
    )
    manifest.write(store.files(manifest).manifest)


def report(nights: pd.DataFrame) -> None:
    nights[["ndcg_fall", "users_fall"]] = -nights[["ndcg", "users_served"]].pct_change()
    held = nights[nights["compared"]]
    print(
        f"  Refused: {nights['refused'].sum()} of {len(nights)} nights",
        f"  nDCG held on {len(held)}, and fell by at most {held['ndcg_fall'].max():.1%}",
        f"  Random lists refused on {held['random_refused'].sum()} of those",
        f"  Test users then: {held['test_users'].min()} to {held['test_users'].max()}",
        f"  Worst fall in users: {max(0, nights['users_fall'].max()):.1%}",
        f"  Longest silence: {nights['silent'].max()} days",
        sep="\n",
        flush=True,
    )


def replay_variants(log: pd.DataFrame, folder: Location) -> None:
    a_seventh = log[log["user"].astype(float) % 7 == 0]
    for name, events, pipeline in (
        ("One customer in seven", a_seventh, shop()),
        ("A window of 30 days", log, shop(prepare={"window_days": 30})),
        ("The whole log", log, shop()),
    ):
        print(name, flush=True)
        report(pd.DataFrame(replay(events, pipeline, VersionStore(folder / name))))


def main() -> None:
    with tempfile.TemporaryDirectory() as home, threadpool_limits(1):
        os.environ["EVENHAND_HOME"] = home
        replay_variants(ingest_each_night(), Location.of(home))


if __name__ == "__main__":
    main()
