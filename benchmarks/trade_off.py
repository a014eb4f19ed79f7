"""The tables of reranking.md: what each method costs and buys on the real data sets.

Name data sets to measure only those.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import real_data
from evenhand.config.pipeline import Pipeline
from evenhand.pipeline.folds import open_fold
from evenhand.pipeline.night import ingest, popularity, prepare, run_stage, train
from evenhand.pipeline.run import Run
from evenhand.pipeline.session import start_spark_for
from evenhand.recommend import measuring
from evenhand.recommend.measuring import resolve
from evenhand.recommend.rerankers.calibrated import Calibrated
from evenhand.recommend.rerankers.chain import with_strength
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rerankers.prices import Prices
from evenhand.recommend.rerankers.xquad import XQuad

FIXED = {
    "fair": (Fair(),),
    "eqnet 50 + fair": (EqNet(lambda_=50), Fair()),
    "eqnet 20 + fair": (EqNet(lambda_=20), Fair()),
    "eqnet 10 + fair": (EqNet(lambda_=10), Fair()),
}
BUDGETED = {
    **{kind().type: (kind(max_ndcg_loss=0.02),) for kind in (Prices, EqNet, XQuad, Calibrated)},
    "prices + fair": (Prices(max_ndcg_loss=0.02), Fair()),
    "prices, 5%": (Prices(max_ndcg_loss=0.05),),
}
SWEPT = {"prices": Prices(), "popcount": EqNet(), "pagerank": EqNet(signal="pagerank")}
EQUAL_LOSS = 0.05


def pipelines(data: Path) -> dict[str, Pipeline]:
    retail = {
        "path": f"{data}/online-retail/*.csv",
        "columns": {"user": "CustomerID", "item": "StockCode", "time": "InvoiceDate"}
        | {"value": "Quantity"},
        "filter": "CustomerID is not null and Quantity > 0",
    }
    by_user, core = {"split": {"method": "last_per_user"}}, {"prepare": {"k_core": 5}}
    sets = {
        "films": {"source": {"path": f"{data}/ml-latest-small/ratings.csv"}} | by_user,
        "retail": {"source": retail, "split": {"at": "2011-11-01"}},
        "petaling-jaya": {"source": {"path": f"{data}/petaling-jaya/checkins.csv"}} | core,
        # Its times are made up, and keep only each user's order.
        "tokyo": {"source": {"path": f"{data}/tokyo/checkins.csv"}} | core | by_user,
    }
    # This chain is never run. It asks for the validation fold, reserves and signals.
    signals = {"films": "pagerank", "retail": "pagerank"}
    return {
        name: Pipeline(
            name=name,
            rerank=(EqNet(signal=signals.get(name, "popcount"), max_ndcg_loss=0.02), Fair()),
            **settings,
        )
        for name, settings in sets.items()
    }


def measure(spark, run, fold, chains):
    recipes = {label: run.pipeline.but(rerank=x) for label, x in ({"base": ()} | chains).items()}
    return measuring.measure(recipes, open_fold(spark, run, fold)).evaluation


def show(title, evaluation):
    print(f"  {title}")
    for label, found in evaluation.metrics.items():
        change = evaluation.relative_change(label)
        ndcg = "{:+.1%} ({:+.1%} to {:+.1%})".format(*change) if change else f"{found['ndcg']:.4f}"
        print(
            f"    {label:<17}nDCG {ndcg:<26}coverage {found['coverage']:6.1%}  "
            f"APLT {found['aplt']:6.1%}  Gini {found['gini']:.3f}",
            flush=True,
        )


def at_equal_loss(spark, run):
    """Reads each curve where it last crosses the loss. It describes, and chooses nothing."""
    ladders = {
        name: {f"{name}_{n}": with_strength((step,), x) for n, x in enumerate(step.ladder)}
        for name, step in SWEPT.items()
    }
    chains = {label: steps for ladder in ladders.values() for label, steps in ladder.items()}
    evaluation = measure(spark, run, run.test_fold, chains)
    readings = {}
    for name, ladder in ladders.items():
        losses = [-evaluation.relative_change(label).estimate for label in ladder]
        last = max(rung for rung, loss in enumerate(losses) if loss <= EQUAL_LOSS)
        around = [evaluation.metrics[label] for label in ladder][last : last + 2]
        readings[name] = {
            metric: np.interp(EQUAL_LOSS, losses[last : last + 2], [x[metric] for x in around])
            for metric in ("coverage", "gini")
        }
    return readings


def trained(spark, pipeline):
    """A run with candidates on its validation and test folds. It trains nothing to publish."""
    run = Run(pipeline, "benchmark")
    for stage in (ingest, prepare, train, popularity):
        run_stage(spark, run, stage)
        run.final_fold.folder.delete()
    return run


def budget_for(spark, run, steps):
    return resolve(
        run.pipeline.but(rerank=steps), open_fold(spark, run, run.validation_fold)
    ).budget


def report(spark, run):
    budgets = {name: budget_for(spark, run, steps) for name, steps in BUDGETED.items()}
    print(run.pipeline.name, {name: budget.strength for name, budget in budgets.items()})
    chains = FIXED | {name: budgets[name].applied(steps) for name, steps in BUDGETED.items()}
    show("On validation", measure(spark, run, run.validation_fold, chains))
    show("On test", measure(spark, run, run.test_fold, chains))
    if "pagerank" in run.pipeline.signals():
        print(f"  On test, at a loss of {EQUAL_LOSS:.0%}")
        for name, found in at_equal_loss(spark, run).items():
            print(f"    {name:<17}coverage {found['coverage']:6.1%}  Gini {found['gini']:.3f}")


def main() -> None:
    known = pipelines(real_data())
    with tempfile.TemporaryDirectory() as home:
        os.environ["EVENHAND_HOME"] = home
        spark = start_spark_for(Run(known["films"], "benchmark"))
        for name in sys.argv[1:] or known:
            report(spark, trained(spark, known[name]))
        spark.stop()


if __name__ == "__main__":
    main()
