"""The settings of chains and of comparisons' grids, and the mistakes that they name."""

import pytest

from evenhand.config.compare import CompareSettings
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.ingest.init.pipeline_file import RECOMMENDED_CHAIN_YAML
from evenhand.recommend.rerankers.chain import with_strength
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rerankers.prices import Prices
from evenhand.settings import describe


@pytest.fixture
def pipeline(tmp_path):
    def load(text):
        (tmp_path / "shop.yaml").write_text(text)
        return load_pipeline(tmp_path / "shop.yaml", ["name=shop", "source.path=log.csv"])

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rerank: [{type: eqnet, lambda: 5, max_ndcg_loss: 0.02}]", "only one of them"),
        ("rerank: [{type: eqnet, lambda: 0}]", r"rerank\.0\.lambda"),
        ("rerank: [{type: prices, max_ndcg_loss: 2}]", "less than 1"),
        ("rerank: [{type: eqnet, max_ndcg_loss: .1}, {type: fair, max_ndcg_loss: .1}]", "one step"),
        ("rerank: [{type: prices}, {type: prices}]", "at most one prices"),
        ("rerank: [{type: fair, p: 30}]", "between 0 and 1"),
        ("rerank: [{type: fair, p: {middle: 0.6, niche: 0.6}}]", "more than 1"),
        ("rerank: [{type: fair, p: {acme: 0.2}}]", "hits, middle, niche"),
        ("rerank: [{type: fair, column: seller, p: 0.2}]", "names the protected values"),
        ("{k: 99, rerank: [{type: fair, p: {hits: .1, middle: .1, niche: .1}}]}", "3 groups"),
        ("rerank: [{type: by_model}]", r"rerank\.0\.model is missing"),
        ("compare: {models: [{type: als}, {type: als, factors: [8, 0]}]}", r"models\.1\.factors"),
        ("compare: {rerank: [[{type: eqnet, lamda: [1, 2]}]]}", r"rerank\.0\.0\.lamda is not"),
        ("compare: {rerank: [{type: eqnet, lambda: []}]}", "is empty"),
        ("compare: {rerank: [{type: eqnet, max_ndcg_loss: 0.1}]}", "compare.max_ndcg_loss"),
        (f"compare: {{models: [{{type: als, factors: {list(range(1, 20))}}}]}}", "limited to 500"),
    ],
)
def test_a_wrong_setting_is_named(pipeline, text, message):
    with pytest.raises(InputError, match=message):
        pipeline(text)


def test_the_recommended_chain_has_a_budget_that_a_strength_can_replace(pipeline):
    steps = pipeline(RECOMMENDED_CHAIN_YAML).rerank
    assert any(step.has_budget() for step in steps)
    assert not any(step.has_budget() for step in with_strength(steps, 0.5))


def test_a_strength_goes_to_the_budgeted_step_or_else_the_first():
    assert with_strength((EqNet(), Fair()), 3) == (EqNet(lambda_=3), Fair())
    assert with_strength((EqNet(), Prices(max_ndcg_loss=0.1)), 3) == (EqNet(), Prices(eta=3))
    assert with_strength((EqNet(),), max_ndcg_loss=0.1) == (EqNet(max_ndcg_loss=0.1),)


def test_lists_of_values_become_a_grid_that_survives_being_saved(pipeline):
    grid = pipeline("""
        compare:
          models:
            - {type: als, factors: [8, 16], l2: [1, 20]}
            - {type: hybrid, models: [{model: {type: als}, weight: [1, 2]}, {model: {type: bpr}}]}
          rerank:
            - {type: eqnet, signal: [popcount, pagerank], lambda: [3, 10]}
            - [{type: fair, p: 0.5, keep: 20}, {type: xquad, weight: [0.9, 0.1]}]
            - {type: fair, p: {niche: [0.4, 0.5]}}
            - []
    """).compare
    assert list(map(describe, grid.all_models())) == [
        "als(factors=8, l2=1)",
        "als(factors=8)",
        "als(factors=16, l2=1)",
        "als(factors=16)",
        "hybrid(models=1 × als + 1 × bpr)",
        "hybrid(models=2 × als + 1 × bpr)",
    ]
    assert {m.name: [steps[m.swept].strength for steps in m.chains] for m in grid.methods()} == {
        "eqnet(signal=popcount)": [10, 3],
        "eqnet(signal=pagerank)": [10, 3],
        "fair(p=0.5, keep=20) + xquad": [0.1, 0.9],
        "fair(p={'niche': 0.4})": [{"niche": 0.4}],
        "fair(p={'niche': 0.5})": [{"niche": 0.5}],
    }
    assert CompareSettings.model_validate_json(grid.model_dump_json()) == grid
