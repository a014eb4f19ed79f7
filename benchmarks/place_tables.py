"""Recomputes the two tables of Sánchez, Bellogín and Boratto's slides on Tokyo, as Markdown."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.harness import real_data
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.metrics.list_stats import SKYLINE
from evenhand.models.als import Als
from evenhand.models.base import AnyModel
from evenhand.models.bpr import Bpr
from evenhand.models.hybrid import Hybrid, Member
from evenhand.models.item_knn import ItemKnn
from evenhand.models.places.fmfmgm import FmfMgm
from evenhand.models.places.geobpr import GeoBpr
from evenhand.models.places.irenmf import IrenMf
from evenhand.models.places.popgeonn import PopGeoNn
from evenhand.models.popular import Popular
from evenhand.models.random import Random
from evenhand.models.user_knn import UserKnn
from evenhand.pipeline.folds import open_fold
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.session import start_spark_for
from evenhand.pipeline.stages.ingest import ingest
from evenhand.pipeline.stages.prepare import prepare
from evenhand.recommend import measuring
from evenhand.recommend.rerankers.by_model import ByModel

CONFIG = Path(__file__).parents[1] / "conf" / "checkins.yaml"
COLUMNS = {
    "P": "precision_served",
    "nDCG": "ndcg_served",
    "EPC": "epc",
    "Gini": "gini_diversity",
    "PopI": "popi",
    "PopC": "popc",
    "ExpP": "expp",
    "ExpR": "expr",
    "DistT": "distt",
    "DistU": "distu",
    "UC": "users_served",
}
MODELS = {
    "Rnd": Random(),
    "Pop": Popular(),
    "UB": UserKnn(),
    "IB": ItemKnn(),
    "HKV": Als(factors=10, confidence=11, l2=10, iterations=20),
    "BPR": Bpr(),
    "FMFMGM": FmfMgm(),
    "GeoBPR": GeoBpr(),
    "IRenMF": IrenMf(),
    "PopGeoNN": PopGeoNn(),
}

# A model, and the steps that re-rank it.
Row = tuple[AnyModel, tuple[ByModel, ...]]


def alone(name: str) -> dict[str, Row]:
    return {name: (MODELS[name], ())}


def blended(name: str, weight: float) -> dict[str, Row]:
    rest = round(1 - weight, 2)
    members = Member(model=MODELS[name], weight=weight), Member(model=MODELS["IB"], weight=rest)
    return {f"H({weight} {name} + {rest} IB)": (Hybrid(models=members), ())}


def reranked(name: str) -> dict[str, Row]:
    return {f"RR({name}, IB)": (MODELS[name], (ByModel(model=MODELS["IB"], lambda_=0),))}


def study(folder: Path, *overrides: str) -> Pipeline:
    """conf/checkins.yaml, on the `checkins.csv` and `venues.csv` of a folder."""
    paths = f"source.path={folder / 'checkins.csv'}", f"items.path={folder / 'venues.csv'}"
    return load_pipeline(CONFIG, [*paths, "rules.fallback=none", *overrides])


def tokyo(data: Path) -> Pipeline:
    return study(data / "tokyo", "source.columns.time=pseudo_time", "split.at=2013-01-01")


def prepared(spark: SparkSession, pipeline: Pipeline) -> Run:
    run = Run(pipeline, new_run_id(), publish=False)
    for position, stage in enumerate((ingest, prepare)):
        run.save_result(position, stage.__name__, stage(spark, run))
    return run


def measure(spark: SparkSession, run: Run, rows: Mapping[str, Row]) -> dict[str, dict[str, float]]:
    """The metrics of each row and of Skyline. Each model trains once."""
    rules = run.pipeline.rules.model_copy(update={"fallback": "none"})
    recipes = {
        name: run.pipeline.but(model=model, rerank=steps, depth=20, rules=rules)
        for name, (model, steps) in rows.items()
    }
    found = measuring.measure(recipes, open_fold(spark, run, run.test_fold)).evaluation.metrics
    return {name: found[name] for name in rows} | {"Skyline": found[SKYLINE]}


def markdown(metrics: Mapping[str, Mapping[str, float]], names: list[str]) -> str:
    digits = {"DistT": 1, "DistU": 1, "UC": 0}
    # Without categories there is no PopC.
    columns = {head: key for head, key in COLUMNS.items() if key in metrics[names[0]]}
    lines = [["Model", *columns], ["---", *["--:"] * len(columns)]]
    for name in names:
        cells = (f"{metrics[name][key]:,.{digits.get(head, 4)}f}" for head, key in columns.items())
        lines.append([name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    mitigated: dict[str, Row] = {}
    for name in ("Pop", "UB", "PopGeoNN"):
        mitigated |= alone(name) | blended(name, 0.2) | blended(name, 0.8) | blended(name, 0.5)
        mitigated |= reranked(name)
    mitigated |= reranked("IRenMF")
    rows = {name: (model, ()) for name, model in MODELS.items()} | mitigated
    with tempfile.TemporaryDirectory() as home:
        os.environ["EVENHAND_HOME"] = home
        pipeline = tokyo(real_data())
        spark = start_spark_for(Run(pipeline, "tables"))
        metrics = measure(spark, prepared(spark, pipeline), rows)
        spark.stop()
    print(markdown(metrics, [*MODELS, "Skyline"]), markdown(metrics, list(mitigated)), sep="\n\n")


if __name__ == "__main__":
    main()
