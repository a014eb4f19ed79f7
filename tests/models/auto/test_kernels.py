"""The parts of `auto` that need no Spark."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.dataset.training import Exclusions, Training
from evenhand.models.als import Als, AlsScorer
from evenhand.models.auto.candidates import CandidateGenerator, scores_of_model
from evenhand.models.auto.features import (
    RepeatStats,
    repeat_features,
    trend_half_lives,
    trend_weights,
    type_features,
)
from evenhand.models.auto.model import (
    Auto,
    AutoScorer,
    Diagnostics,
    choose_method,
    scale_by_user,
    warnings_for_folds,
)
from evenhand.models.popular import PopularScorer
from evenhand.models.repeat import RepeatScorer
from evenhand.models.solvers.factorisation import FactorScorer, MatrixReader
from evenhand.models.solvers.sparse_scorers import SparseTableScorer
from evenhand.recommend.candidates import Retrieval, Retriever
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import DAY_MICROS
from tests.support.datasets import catalogue_of

# Each user's visits, as pairs of a day and an item.
TIMELINES = st.lists(
    st.sets(st.tuples(st.integers(0, 9), st.integers(0, 3))).map(sorted), min_size=1, max_size=4
)


def stats_of(timelines):
    block = Block.of(
        {
            "history": Ragged.from_rows(sorted({item for _, item in x}) for x in timelines),
            "visits": Ragged.from_rows([item for _, item in x] for x in timelines),
            "times": Ragged.from_rows(([d * DAY_MICROS for d, _ in x] for x in timelines), "int64"),
        }
    )
    return RepeatStats.of(block)


@given(TIMELINES)
def test_a_trend_counts_each_user_once_by_the_visit_that_weighs_most(timelines):
    now, expected = 9, np.zeros(4)
    for timeline in timelines:
        for item in range(4):
            ages = [now - day for day, visited in timeline if visited == item]
            expected[item] += max((0.5 ** (x / 7) - 0.5 ** (x / 2) for x in ages), default=0)
    assert trend_weights(stats_of(timelines), now, 7, 4) == pytest.approx(expected)


@pytest.mark.parametrize(("days", "short"), [(None, 7), (1, 0.5), (14, 7), (60, 7)])
def test_trends_are_shorter_for_a_horizon_of_under_two_weeks(days, short):
    training = Training(None, None, 1, now=0, horizon=days and days * DAY_MICROS)
    assert trend_half_lives(training) == pytest.approx({"short": short, "long": 4 * short})


@given(TIMELINES)
def test_repeat_features_match_a_count_by_hand(timelines):
    now = 12
    found = repeat_features(stats_of(timelines), Ragged.from_rows([range(4)] * len(timelines)), now)
    for user, timeline in enumerate(timelines):
        baskets = {day for day, _ in timeline}
        for item in range(4):
            days = [day for day, visited in timeline if visited == item]
            expected = {
                "visits": len(days),
                "share_of_baskets": len(days) / (len(baskets) + 1),
                "recency_in_baskets": 1 / sum(day >= days[-1] for day in baskets) if days else 0,
                "recency_in_days": 1 / (1 + now - days[-1]) if days else 0,
                "frequency": 1 / (1 + np.diff(days).mean()) if days[1:] else 0,
                "14_days": sum(0.5 ** ((now - day) / 14) for day in days),
            }
            own = {name: found[f"repeat/{name}"][4 * user + item] for name in expected}
            assert own == pytest.approx(expected)


@given(TIMELINES)
def test_each_event_type_has_a_faded_count_of_its_own(timelines):
    types = np.array(
        [1 + (day + item) % 3 for timeline in timelines for day, item in timeline], int
    )
    candidates = Ragged.from_rows([range(4)] * len(timelines))
    found = type_features(stats_of(timelines), types, {"view": 1, "a/b": 2}, candidates, 12)
    expected = np.zeros((len(timelines), 4))
    for user, timeline in enumerate(timelines):
        for day, item in timeline:
            expected[user, item] += 0.5 ** ((12 - day) / 14) * ((day + item) % 3 > 0)
    assert found["events.a b/14_days"] == pytest.approx(expected.ravel())


@given(st.integers(0, 10**6))
def test_a_source_is_read_alike_whether_its_scores_are_sparse_or_not(seed):
    random, items = np.random.default_rng(seed), 12
    histories = [np.flatnonzero(random.random(items) < share) for share in (0.2, 0, 0.6)]
    visits = Ragged.from_rows(histories)
    users = Block.of({"history": visits, "visits": visits, "times": visits})
    table = sparse.csr_array(random.integers(-1, 2, (items, items)).astype("f"))
    seen = Ragged.from_rows(random.permutation(items)[:count] for count in (3, 1, 0))
    exclusions = Exclusions(
        np.array([5]), seen, (random.random((3, items)) < 0.2)[: 3 * (seed % 2)]
    )
    popular = PopularScorer(random.integers(3, size=items).astype("f"))
    for source in (SparseTableScorer(table, item_count=items), popular):
        fast, dense = (
            scores_of_model(x, users, exclusions, 4)
            for x in (source, SimpleNamespace(score=source.score))
        )
        assert fast.best.tolist() == dense.best.tolist()
        allowed = scores_of_model(popular, users, exclusions, items).best
        assert fast.at(allowed).tolist() == dense.at(allowed).tolist()


def test_only_a_clear_lead_takes_the_lists_from_the_default_method():
    usual = np.tile([0.0, 0.5], 200)
    lucky = usual[::-1] + np.eye(1, 400)[0]
    assert lucky.mean() > usual.mean()
    assert choose_method({"ranker": usual, "ease": lucky}, "ranker") == "ranker"
    assert choose_method({"ranker": usual, "ease": lucky, "als": usual + 0.1}, "ranker") == "als"
    assert choose_method({"als": usual * 0, "blend": usual * 0}, "blend") == "blend"


def test_a_model_that_decides_alone_keeps_its_order_and_has_the_other_items_below_it():
    visits = Ragged.from_rows([[4, 2, 4, 0, 4, 2]])
    history = Ragged.from_rows([[0, 2, 4]])
    times = Ragged.from_rows([range(6)], "int64")
    users = Block.of({"history": history, "visits": visits, "times": times})
    shares = np.arange(300, 0, -1, dtype="f")
    als = FactorScorer(
        MatrixReader("binary", 300), lambda rows: np.ones((1, 1)), shares[:, None] - 200
    )
    scorers = {"als": als, "repeat": RepeatScorer(60, np.ones(300))}
    generator = CandidateGenerator(
        scorers, {"item/popularity": shares}, np.ones((300, 2)), None, True
    )
    (scores,) = AutoScorer(generator, sole_model="repeat").score(users, lambda _: None)
    assert np.argsort(-scores).tolist() == [4, 2, 0, 1, 3, *range(5, 300)]
    assert (scores > 0).all()


def test_a_fold_that_was_measured_with_another_method_is_pointed_out():
    ranker, blend = (Diagnostics(method=x, sentence=x) for x in ("ranker", "blend"))
    assert warnings_for_folds({"final": ranker, "test": ranker}) == []
    (warning,) = warnings_for_folds({"final": ranker, "test": ranker, "validation": blend})
    assert all(word in warning for word in ("validation", "blend", "ranker"))


def test_feature_importance_is_stored_under_the_key_that_earlier_versions_have():
    stored = {"method": "ranker", "sentence": "", "reliance": {"als": 1.0}}
    diagnostics = Diagnostics.model_validate(stored)
    assert diagnostics.feature_importance == {"als": 1.0}
    assert diagnostics.model_dump(exclude_defaults=True) == stored


@pytest.mark.parametrize(
    ("items", "depth", "groups"), [(60, 20, 1), (900, 20, 3), (900, 260, 2), (26_000, 200, 2)]
)
def test_candidates_are_those_that_scoring_every_item_would_give(items, depth, groups):
    random = np.random.default_rng(items)
    history = Ragged.from_rows(np.unique(random.integers(items, size=n)) for n in range(12))
    nothing = Ragged.from_rows([[]] * history.size)
    users = Block.of(
        {"history": history, "visits": history, "times": history, "also_seen": nothing}
    )
    factors = (random.normal(size=(items, 4)) * random.lognormal(size=(items, 1))).astype("f")
    table = sparse.random_array((items, items), density=30 / items, rng=random, dtype="f").tocsr()
    shares = random.random(items, "f")
    scorers = {
        "als": AlsScorer.of(Als(factors=4), MatrixReader("binary", items), factors),
        "trending": PopularScorer(shares),
        "sequence": SparseTableScorer(table, item_count=items),
    }
    scorer = AutoScorer(
        CandidateGenerator(scorers, {"item/popularity": shares}, factors, None, False)
    )
    kinds = random.integers(items // 15, size=items)
    asked = Retrieval(10, depth, Rules(block=["3"]), [kinds == n for n in range(groups)], 10)
    fast, dense = (
        Block.of(Retriever(x, catalogue_of([range(items)]), asked, {})(users))
        for x in (scorer, SimpleNamespace(score=scorer.score))
    )
    # Squeezing can round two scores of `als` to one, which only the search still tells apart.
    order = np.lexsort(
        (
            fast.ragged("items").values,
            -fast.ragged("scores").values,
            fast.ragged("items").owners(),
        )
    )
    assert fast.ragged("items").values[order].tolist() == dense.ragged("items").values.tolist()
    assert fast["depth"].tolist() == dense["depth"].tolist() == [0] + [depth] * 11
    assert fast.ragged("items").lengths.max() > depth
    assert fast.ragged("scores").values == pytest.approx(dense.ragged("scores").values, rel=1e-6)


def test_probabilities_a_hundred_times_smaller_score_ten_times_less():
    regular = np.linspace(0.01, 0.5, 30)
    scores = scale_by_user(Ragged.from_rows([regular, [], regular / 100], float))
    np.testing.assert_allclose(scores[:30], regular / np.sqrt(regular[-10:].mean()))
    np.testing.assert_allclose(scores[30:], scores[:30] / 10)


def test_extra_sources_get_names_of_their_own_and_say_what_they_need():
    model = Auto(extra_sources=[{"type": "popgeonn"}, {"type": "als", "input": "counts"}])
    assert {"als", "als_2", "popgeonn"} <= model.candidate_models(repeats=False).keys()
    assert any(part.needs_coordinates for part in model.parts())
    assert "counts" in {part.input for part in model.parts()}
    assert ["repeat" in model.candidate_models(repeats) for repeats in (False, True)] == [
        False,
        True,
    ]


def test_lists_by_content_alone_get_their_reasons_from_the_other_models():
    visits = Ragged.from_rows([[0]])
    users = Block.of({"history": visits, "visits": visits, "times": visits})
    table = sparse.csr_array(np.array([[0, 1], [1, 0]], "f"))
    scorers = {"content": SimpleNamespace(), "graph": SparseTableScorer(table, item_count=2)}
    scorer = AutoScorer(
        CandidateGenerator(scorers, {}, np.ones((2, 2)), None, False), None, "content"
    )
    assert scorer.explain(users, Ragged.from_rows([[1]]), np.zeros(2, bool)).because.tolist() == [0]
