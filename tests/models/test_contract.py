"""What every model in the table owes its callers."""

import itertools
from functools import reduce

import numpy as np
import pytest
from pyspark import cloudpickle
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.models import base
from evenhand.models.base import Model, built_in_types
from evenhand.models.reasons import Explainable
from evenhand.recommend.candidates import Retrieval, retrieve
from evenhand.recommend.rerankers.base import Candidates
from evenhand.recommend.rerankers.chain import fit_chains, reserves
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from tests.support.datasets import training_of

# Two towns each have two districts of 20 places, and people keep to their own district.
PLACES, DISTRICT, PEOPLE, K, DEPTH = 80, 20, 120, 5, 30
COLD, SEEN_ALL = PEOPLE, PEOPLE + 1
BLOCKED, UNLOCATED = 0, [1, 25, 47]
CHAIN = (EqNet(lambda_=1), Fair(p=0.5))

# A model that makes lists only for items is tested with the shelves.
MODELS = built_in_types(lambda model_class: "user" in model_class.lists_for)
SERVE_COLD_USERS = {"popular", "trending", "random", "popgeonn", "hybrid"}
SETTINGS = {
    "als": {"factors": 4, "l2": 1},
    "svd": {"factors": 4, "l2": 1},
    "puresvd": {"factors": 4},
    "user_knn": {"neighbours": 10, "similarity": "cosine", "input": "counts"},
    "item_knn": {"neighbours": 10},
    "trending": {"half_life_days": 20},
    "ease": {"l2": 10},
    "bpr": {"factors": 8},
    "geobpr": {"factors": 8},
    "fmfmgm": {"radius_km": 3, "input": "counts"},
    "irenmf": {"factors": 2, "clusters": 2, "iterations": 10, "input": "counts"},
    "hybrid": {"models": [{"model": {"type": "popgeonn"}}, {"model": {"type": "bpr"}}]},
}


def world():
    random = np.random.default_rng(0)
    district = np.arange(PLACES) // DISTRICT
    centres = np.array([(35.6, 139.6), (35.7, 139.8), (34.6, 135.4), (34.7, 135.6)])
    lat, lon = random.normal(centres[district], 0.004).T
    lat[UNLOCATED] = lon[UNLOCATED] = np.nan
    histories = []
    for user in range(PEOPLE):
        own, next_door = (DISTRICT * (user % 4 ^ away) for away in (0, 1))
        # Three visits to each place at home and one next door, so that ratings show taste too.
        home = np.repeat(own + random.choice(DISTRICT, 8, replace=False), 3)
        histories.append([*home, next_door + random.integers(DISTRICT)])
    columns = {"lat": lat, "lon": lon, "region": np.where(district < 2, "east", "west")}
    columns["allowed"] = np.arange(PLACES) != BLOCKED
    return [*histories, [], list(range(PLACES))], columns


HISTORIES, COLUMNS = world()


def model_of(name):
    return Model.parse({"type": name, **SETTINGS.get(name, {})})


def every_models_candidates(spark, histories, partitions):
    before = spark.conf.get("spark.sql.shuffle.partitions")
    spark.conf.set("spark.sql.shuffle.partitions", partitions)
    try:
        training = training_of(spark, histories, partitions, **COLUMNS)
        groups = list(reserves(CHAIN, training.catalogue, K).groups.values())
        frames = []
        for name in MODELS:
            model = model_of(name)
            asked = Retrieval(K, DEPTH, Rules(repeats=model.needs_repeats), groups, K)
            scored = retrieve(training.fit(model), training, asked)
            frames.append(scored.withColumn("model", F.lit(name)))
        batches = reduce(DataFrame.union, frames)._collect_as_arrow()
    finally:
        spark.conf.set("spark.sql.shuffle.partitions", before)
    rows = Block.stacked(map(Block, batches)).batch.sort_by("user")
    names = np.array(rows["model"].to_pylist())
    return training, {name: Block(rows.filter(names == name)) for name in MODELS}


@pytest.fixture(scope="module")
def results(spark):
    return every_models_candidates(spark, HISTORIES, partitions=1)


@pytest.fixture(scope="module")
def rearranged(spark):
    """In seven partitions, with a further cold user ahead of each user."""
    histories = list(itertools.chain.from_iterable(([], history) for history in HISTORIES))
    return every_models_candidates(spark, histories, partitions=7)[1]


def test_the_table_and_the_settings_name_the_same_types():
    types = [kind.model_fields["type"].default for kind in Model.built_in_classes()]
    assert types == list(base.MODELS)


def test_no_scorer_grows_with_the_number_of_users(spark, results):
    few = results[0]
    many = training_of(spark, [*HISTORIES, *[[]] * PEOPLE] * 5, partitions=1, **COLUMNS)
    for name in MODELS:
        small, large = (cloudpickle.dumps(x.fit(model_of(name)).scorer) for x in (few, many))
        # Less than a byte for each further user with a history, or without one.
        assert len(large) - len(small) < 4 * PEOPLE, name


@pytest.mark.parametrize("name", MODELS)
class TestEveryModel:
    def test_ranks_distinct_allowed_unseen_items_by_finite_scores(self, results, name):
        block = results[1][name]
        assert block["user"].tolist() == list(range(len(HISTORIES)))
        for user, history in enumerate(HISTORIES):
            items, scores = block.ragged("items").row(user), block.ragged("scores").row(user)
            assert len(set(items)) == len(items) == len(scores)
            assert BLOCKED not in items
            assert set(items) <= set(history) if name == "repeat" else not set(items) & {*history}
            assert np.isfinite(scores).all()
            assert (np.diff(scores) <= 0).all()
        assert block["depth"][:PEOPLE].min() >= K
        assert block["depth"].max() <= DEPTH
        assert block["depth"][SEEN_ALL] == (DEPTH if name == "repeat" else 0)

    def test_can_do_what_it_declares(self, results, name):
        model = model_of(name)
        fitted = results[0].fit(model)
        # A hybrid gives the reasons of its members, if they have any.
        assert isinstance(fitted.scorer, Explainable) == (model.gives_reasons or name == "hybrid")
        if "item" in model.lists_for:
            has_factors = model.fit_for_shelf(results[0]).item_factors is not None
            assert has_factors == model.finds_similar_items

    def test_serves_cold_users_only_if_it_can(self, results, name):
        assert (results[1][name]["depth"][COLD] > 0) == (name in SERVE_COLD_USERS)

    def test_keeps_people_to_their_town_and_finds_their_district(self, results, name):
        items = results[1][name].ragged("items")
        owners, districts = items.owners(), items.values // DISTRICT
        assert (districts // 2 == owners % 4 // 2)[owners < PEOPLE].all()
        at_home = (districts == owners % 4)[(owners < PEOPLE) & (items.positions() < K)]
        # Chance gives half. `auto` gives weight to the last visit, which is next door.
        least = 0.7 if name == "auto" else 0.8
        assert (at_home.mean() > least) == model_of(name).is_personal

    def test_depends_neither_on_partitions_nor_on_cold_users(self, results, rearranged, name):
        one, seven = results[1][name], rearranged[name]
        for user in range(PEOPLE):
            items, scores = (
                (one.ragged(column).row(user), seven.ragged(column).row(2 * user + 1))
                for column in ("items", "scores")
            )
            np.testing.assert_array_equal(*items)
            np.testing.assert_allclose(*scores, rtol=1e-4, atol=1e-6)

    def test_can_be_reranked_towards_the_tail(self, results, name):
        catalogue, blocks = results[0].catalogue, results[1]
        catalogue.items["popcount"] = catalogue.pop.astype(float)
        pools = fit_chains([(), CHAIN], Candidates(blocks[name], catalogue, K)).pools(blocks[name])
        before, after = (pool.top(K).items for pool in pools)
        np.testing.assert_array_equal(after.lengths, before.lengths)
        assert catalogue.pop[after.values].mean() < catalogue.pop[before.values].mean()
