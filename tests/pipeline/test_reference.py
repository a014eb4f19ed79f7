"""Whole runs on real data, against the figures of an independent pandas and NumPy implementation.

Its ALS rows are means over three seeds of the `implicit` library, hence the margins.
"""

import pandas as pd
import pytest

from evenhand.config.pipeline import Pipeline
from evenhand.models.als import Als
from evenhand.models.puresvd import PureSvd
from evenhand.models.solvers.factorisation import rating_error
from evenhand.models.svd import Svd
from evenhand.pipeline.folds import open_fold
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run
from evenhand.pipeline.stage_names import STAGES
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rerankers.prices import Prices

METRICS = ("ndcg", "precision", "recall", "arp", "aplt", "coverage", "gini")
ROWS = {
    "films": {
        "popular": (0.0867, 0.0723, 0.0398, 217.4, 0.0000, 0.0119, 0.9974),
        "puresvd": (0.1267, 0.1111, 0.0699, 139.8, 0.0011, 0.0611, 0.9811),
        "base": (0.1174, 0.1040, 0.0641, 137.6, 0.0004, 0.0746, 0.9772),
        "popcount": (0.1057, 0.0943, 0.0610, 108.6, 0.0097, 0.1135, 0.9593),
        "1_eqnet": (0.1073, 0.0959, 0.0602, 117.1, 0.0047, 0.1006, 0.9658),
        "fair": (0.1019, 0.0843, 0.0508, 103.7, 0.3000, 0.1113, 0.9624),
        "prices_3": (0.1117, 0.0980, 0.0606, 106.3, 0.0170, 0.1647, 0.9404),
        "prices_5": (0.1070, 0.0933, 0.0564, 93.3, 0.0356, 0.1964, 0.9184),
    },
    "shop": {
        "popular": (0.0432, 0.0390, 0.0207, 593.2, 0.0000, 0.0194, 0.9964),
        "base": (0.0919, 0.0759, 0.0516, 377.0, 0.0113, 0.1990, 0.9429),
        "popcount": (0.0922, 0.0754, 0.0510, 324.9, 0.0504, 0.2772, 0.9063),
        "1_eqnet": (0.0894, 0.0746, 0.0506, 331.8, 0.0378, 0.2402, 0.9224),
        "fair": (0.0860, 0.0685, 0.0465, 330.6, 0.2412, 0.2799, 0.9124),
        "prices_3": (0.0901, 0.0744, 0.0488, 334.9, 0.0699, 0.3832, 0.8936),
        "prices_5": (0.0885, 0.0726, 0.0472, 318.2, 0.1058, 0.4394, 0.8671),
    },
}
COUNTS = {
    "films": {
        "events": 100_836,
        "training_events": 80_896,
        "training_users": 610,
        "training_items": 8_246,
        "truth_pairs": 19_940,
        "training_edges": 71_413,
    },
    "shop": {
        "rows": 541_909,
        "filtered": 541_909 - 397_924,
        "duplicates": 397_924 - 392_668,
        "events": 392_668,
        "training_events": 312_471,
        "training_users": 3_974,
        "training_items": 3_613,
        "truth_pairs": 45_412,
        "test_users": 1_818,
        "cold_users": 365,
        "training_edges": 122_655,
    },
}
PAGERANKS = {
    "films": {"356": 0.001855, "2571": 0.001598, "296": 0.001591},
    "shop": {"85123A": 0.003935, "85099B": 0.003749, "47566": 0.002866},
}
SURPRISE_RMSE = 0.887
SEEDS = range(3)
OTHER_CHAINS = {
    "popcount": (EqNet(lambda_=5),),
    "fair": (Fair(p=0.5),),
    "prices_3": (Prices(eta=0.03),),
    "prices_5": (Prices(eta=0.05),),
}


def films_without_ties(data, folder):
    """The reference cuts ties in time by item id, so this copy has distinct times in that order."""
    log = pd.read_csv(data / "ml-latest-small/ratings.csv").sort_values("movieId")
    place_in_tie = log.groupby(["userId", "timestamp"]).cumcount()
    log["timestamp"] = pd.to_datetime(log["timestamp"] * 10**6 + place_in_tie, unit="us", utc=True)
    log.to_parquet(folder / "ratings.parquet", index=False)
    return folder / "ratings.parquet"


def pipeline_for(name, data, films):
    columns = {
        "user": "CustomerID",
        "item": "StockCode",
        "time": "InvoiceDate",
        "value": "Quantity",
    }
    own = {
        "films": {
            "source": {"path": str(films)},
            "split": {"method": "last_per_user"},
        },
        "shop": {
            "source": {
                "path": f"{data}/online-retail",
                "columns": columns,
                "filter": "CustomerID is not null and Quantity > 0",
            },
            "split": {"method": "time", "at": "2011-11-01"},
        },
    }
    chain = [EqNet(signal="pagerank", lambda_=5), Fair(p=0.5)]
    return Pipeline(name=name, rerank=chain, **own[name])


def other_rows(spark, run):
    """Further chains and models on the run's own test fold, which saves reading the log again."""

    def measured(recipes):
        evaluation = measure(recipes, open_fold(spark, run, run.test_fold)).evaluation
        return {label: evaluation.flat_metrics(label) for label in recipes}

    # Like the reference, these are means: with prices, one seed's nDCG strays by 2% or more.
    seeded = measured(
        {
            f"{label} {seed}": run.pipeline.but(model=Als(seed=seed), rerank=chain)
            for label, chain in OTHER_CHAINS.items()
            for seed in SEEDS
        }
    )
    rows = {
        label: pd.DataFrame(seeded[f"{label} {seed}"] for seed in SEEDS).mean().to_dict()
        for label in OTHER_CHAINS
    }
    if run.pipeline.name == "films":
        rating_run = Run(run.pipeline.model_copy(update={"model": Svd()}), run.id)
        run_night(spark, rating_run, ["prepare"])
        training = open_fold(spark, run, run.test_fold).training
        rows["svd"] = rating_error(training.fit(Svd()), training)
        rows |= measured({"puresvd": Recipe(model=PureSvd(), rerank=())})
    return rows


@pytest.fixture(scope="module")
def runs(spark, real_data, tmp_path_factory):
    summaries, films = {}, films_without_ties(real_data, tmp_path_factory.mktemp("films"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENHAND_HOME", str(tmp_path_factory.mktemp("reference")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        for name in ROWS:
            run = Run(pipeline_for(name, real_data, films), "reference")
            run_night(spark, run, STAGES[:-1])
            # Publishing deletes the run's work folder.
            copy = Run(run.pipeline, "copy")
            run.work.copy_to(copy.work)
            summaries[name] = run_night(spark, run, STAGES[-1:])
            summaries[name].metrics |= other_rows(spark, copy)
    return summaries


@pytest.mark.parametrize("name", ROWS)
def test_counts_and_pageranks(runs, name):
    summary = runs[name]
    assert {key: summary.counts[key] for key in COUNTS[name]} == COUNTS[name]
    top = list(summary.details["top_pagerank"].items())[:3]
    assert [(item, round(rank, 6)) for item, rank in top] == list(PAGERANKS[name].items())
    assert summary.details["published"]
    assert summary.counts["lists_missing_fair_table"] == 0


@pytest.mark.parametrize(("name", "label"), [(n, label) for n in ROWS for label in ROWS[n]])
def test_metrics(runs, name, label):
    for metric, expected in zip(METRICS, ROWS[name][label], strict=True):
        found = runs[name].metrics[label][f"{metric}_at_10"]
        if label == "popular":
            assert round(found, 1 if metric == "arp" else 4) == expected, metric
        elif metric in ("aplt", "coverage"):
            assert found == pytest.approx(expected, abs=0.01), metric
        else:
            assert found == pytest.approx(expected, rel=0.03), metric


def test_svd_predicts_ratings_as_well_as_surprise(runs):
    errors = runs["films"].metrics["svd"]
    assert 0.8 < errors["rmse"] <= 1.01 * SURPRISE_RMSE
    assert errors["nmae"] == pytest.approx(errors["mae"] / 4.5)
