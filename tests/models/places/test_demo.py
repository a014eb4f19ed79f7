"""`evenhand demo --places`: its synthetic check-ins, and a whole night on them."""

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.config.load import load_pipeline
from evenhand.dataset import geo
from evenhand.dataset.synthetic import synthetic_checkins, write_checkins
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run, new_run_id
from evenhand.spark.ragged import Ragged


def test_the_same_seed_gives_the_same_checkins():
    first, second = (synthetic_checkins(20, 30, 100) for _ in range(2))
    assert all(one.equals(other) for one, other in zip(first, second, strict=True))


def test_the_demo_publishes_unseen_places_in_town_and_within_reach(spark, tmp_path):
    config, exported = write_checkins(tmp_path), tmp_path / "lists.csv"
    config.write_text(config.read_text().replace("max_distance_km: 25", "max_distance_km: 3"))
    summary = run_night(spark, Run(load_pipeline(config), new_run_id()))
    assert summary.details["published"]
    assert CliRunner().invoke(app, ["export", str(config), "--to", str(exported)]).exit_code == 0

    base, final, popular = (summary.metrics[label] for label in ("base", "final", "popular"))
    assert all(np.isfinite(list(metrics.values())).all() for metrics in summary.metrics.values())
    assert base["ndcg_at_5"] > popular["ndcg_at_5"]
    assert final["aplt_at_5"] > base["aplt_at_5"]
    assert summary.metrics["skyline"]["ndcg_at_5"] > 0.9

    lists, log = pd.read_csv(exported), pd.read_csv(tmp_path / "checkins.csv")
    venues = pd.read_csv(tmp_path / "venues.csv")
    towns, coordinates = venues["town"].to_numpy(), venues[["lat", "lon"]].to_numpy()
    assert np.isfinite(lists["score"]).all()
    assert lists["user"].nunique() > 0.95 * log["user"].nunique()
    visited = log.groupby("user")["venue"].unique()
    for user, places in lists.groupby("user")["item"]:
        assert not set(places) & set(visited[user])
        assert set(towns[places]) <= set(towns[visited[user]])
        (midpoint,) = geo.midpoints(Ragged.from_rows([visited[user]]), coordinates)
        assert (geo.distance_km(midpoint, coordinates[places]) <= 3.001).all()
