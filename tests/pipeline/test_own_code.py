"""Models and re-rankers that users write, from the pipeline file to the executors."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from evenhand import testing
from evenhand.api.fitting import prepare_in_memory
from evenhand.cli.app import app
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.home import pipeline_folder
from evenhand.pipeline import session
from evenhand.publish.versions import VersionStore
from evenhand.recommend.lists import make_lists

EXAMPLE = Path(__file__).parents[2] / "conf" / "own_code"
MODEL = """
import numpy as np
from evenhand.protocols import Model

class Mine(Model):
    strength: float = 1

    def fit(self, training):
        self_items = training.catalogue.size
        {fit}
        return Scorer(self_items)

class Scorer:
    def __init__(self, items):
        self.items = items

    def score(self, users, exclude):
        scores = np.ones((len(users), self.items))
        {score}
        return scores
"""
RERANKER = """
import numpy as np
from evenhand.protocols import Reranker

class Mine(Reranker):
    def fit(self, catalogue, k):
        def rerank(pool):
            {rerank}
        return rerank
"""


@pytest.fixture
def pipeline_with(tmp_path):
    def load(code, setting='model: {type: "mine:Mine"}\nrerank: []', *overrides):
        (tmp_path / "mine.py").write_text(textwrap.dedent(code).lstrip())
        (tmp_path / "shop.yaml").write_text(f"name: shop\nsource: {{path: log.csv}}\n{setting}")
        return load_pipeline(tmp_path / "shop.yaml", overrides)

    return load


@pytest.fixture(scope="module")
def fold(spark):
    events, items = testing.shop()
    recipe = load_pipeline(EXAMPLE / "pipeline.yaml").but(rerank=())
    return prepare_in_memory(events, [recipe], items, spark=spark, only=["test"]).folds["test"]


def fresh(fold):
    fold.training.release_models()
    for name in [name for name in fold.tables.frames if name != "histories"]:
        del fold.tables.frames[name]
    return fold


def test_the_example_runs_with_a_budget_the_gate_and_mlflow(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "start_spark_for", lambda _: spark)
    config = shutil.copytree(EXAMPLE, tmp_path / "project") / "pipeline.yaml"
    result = CliRunner().invoke(app, ["run", str(config), "--json"], catch_exceptions=False)
    printed = json.loads(result.stdout)
    metrics = printed["metrics"]
    assert set(metrics) == {"popular", "trending", "base", "1_tail_bonus", "2_fair", "final"}
    assert metrics["base"]["ndcg_at_10"] > metrics["popular"]["ndcg_at_10"]
    assert metrics["final"]["aplt_at_10"] > metrics["base"]["aplt_at_10"]
    manifest = VersionStore(pipeline_folder(load_pipeline(config).name)).live().manifest
    assert manifest.config["model"]["damping"] == 0.3
    assert manifest.budget["setting"] == "bonus"


def test_the_examples_classes_keep_the_contract(spark):
    pipeline = load_pipeline(EXAMPLE / "pipeline.yaml")
    testing.check_model(pipeline.model, spark)
    testing.check_reranker(pipeline.rerank[0], spark)


def test_the_contract_finds_scores_that_depend_on_the_block(spark, pipeline_with):
    by_place = "scores = np.random.default_rng(0).random(scores.shape)"
    with pytest.raises(AssertionError, match="partitioned otherwise"):
        testing.check_model(pipeline_with(MODEL.format(fit="", score=by_place)).model, spark)


@pytest.mark.parametrize(
    ("fit", "score", "message"),
    [
        ("1 / 0", "", r"line 9: Mine raised ZeroDivisionError: division by zero\.$"),
        ("return None", "", r"line 7: Mine\.fit: it must return an object with a method `score`"),
        ("", "{}['x']", r"line 18: Mine raised KeyError: 'x'\.$"),
        ("", "scores = scores.T[:3]", r"line 16: Scorer\.score: its scores have the shape \(3, "),
        ("", "scores[0, 0] = np.nan", r"line 16: Scorer\.score: it returned scores that are NaN"),
        ("return Scorer(training.histories)", "", r"line 7: Mine\.fit: .* cannot be sent to the"),
        ("", "users.ragged('truth')", r"line 18: Mine raised KeyError"),
    ],
)
def test_a_faulty_model_is_named_by_file_and_line(fold, pipeline_with, fit, score, message):
    pipeline = pipeline_with(MODEL.format(fit=fit, score=score))
    with pytest.raises(InputError, match=rf"^/.*mine\.py, {message}"):
        make_lists(pipeline.but(), fresh(fold))


@pytest.mark.parametrize(
    ("rerank", "message"),
    [
        ("raise ValueError('no')", r"line 7: Mine raised ValueError: no\.$"),
        ("return pool.scores", "line 6: .* it returned ndarray, but must return a Pool"),
        ("return pool.with_scores(pool.scores * np.nan)", "line 6: .* NaN or infinite"),
        ("return pool.selected(pool.items.offsets[:-1, None] + [0, 0])", "line 6: .* item twice"),
    ],
)
def test_a_faulty_reranker_is_named_by_file_and_line(fold, pipeline_with, rerank, message):
    setting = 'model: {type: popular}\nrerank: [{type: "mine:Mine"}]'
    pipeline = pipeline_with(RERANKER.format(rerank=rerank), setting)
    with pytest.raises(InputError, match=rf"^/.*mine\.py, {message}"):
        make_lists(pipeline.but(), fold)


def reranker_with(members):
    return f"{RERANKER.format(rerank='return pool')}    {members}\n"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            "fit_all = classmethod(lambda cls, steps, before, given: given.rows['truth'])",
            r"line 9: Mine raised AnalysisException: .*`truth` cannot be resolved",
        ),
        ("fit_all = classmethod(lambda *_: None)", "line 9: .* a function for each step"),
        ("def guarantee(*_): return lambda lists: 1 / 0", "line 9: Mine raised ZeroDivision"),
        ("def guarantee(*_): return lambda lists: True", "line 9: .* a flag for each list"),
        (
            "def fit(self, *_): return remembered\nimport functools\n"
            "@functools.cache\ndef remembered(pool): return pool",
            r"line 9: Mine\.fit: .* cannot be sent .*remembered is wrapped",
        ),
    ],
)
def test_faults_in_a_rerankers_other_methods_are_named_too(fold, pipeline_with, members, message):
    setting = 'model: {type: popular}\nrerank: [{type: "mine:Mine"}]'
    with pytest.raises(InputError, match=rf"^/.*mine\.py, {message}"):
        make_lists(pipeline_with(reranker_with(members), setting).but(), fold)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("def needs(self): 1 / 0", "line 9: Mine raised ZeroDivisionError"),
        ("def needs(self): return ['pagerank']", "line 9: .* must return a Needs"),
        ("def check(self, k): {}[k]", "line 9: Mine raised KeyError"),
        ("def check(self, k): raise ValueError('k is too small')", r"yaml: k is too small\.$"),
        ("places: int = 1", "line 4: .* places=1.5, which it refuses; set moves_in_jumps"),
    ],
)
def test_what_a_reranker_declares_is_checked_before_any_work(pipeline_with, members, message):
    code = reranker_with(f"{members}\n    strength_name, ladder = 'places', (1, 2)")
    with pytest.raises(InputError, match=message):
        pipeline_with(code, 'rerank: [{type: "mine:Mine", max_ndcg_loss: 0.02}]')


def test_modules_beside_the_class_reach_the_executors_too(fold, pipeline_with, tmp_path):
    (tmp_path / "plain_folder").mkdir()
    (tmp_path / "plain_folder" / "days.py").write_text("def in_a_week():\n    return 7\n")
    bits = "from plain_folder import days\ndef favourite():\n    return days.in_a_week()\n"
    (tmp_path / "shared_bits.py").write_text(bits)
    code = MODEL.format(fit="", score="scores[:, shared_bits.favourite()] = 2")
    pipeline = pipeline_with(f"import shared_bits\n{code}").but(rules={"repeats": True})
    assert {row["items"][0] for row in make_lists(pipeline, fresh(fold)).lists.collect()} == {7}


@pytest.mark.parametrize(
    ("code", "override", "message"),
    [
        ("", "model.type=theirs:Mine", r"there is no /.*theirs\.py, and no installed module"),
        ("", "k=5", r"mine\.py has no class Mine"),
        ("class Mine: pass", "k=5", r"mine\.py, line 1: Mine: .* evenhand\.protocols\.Model"),
        ("x = 1\ndef broken(:", "k=5", r"mine\.py, line 2: mine:Mine raised SyntaxError"),
        ("x = 1\nimport nowhere", "k=5", r"mine\.py, line 2: .* No module named 'nowhere'"),
        (MODEL, "model.strenght=2", r"model\.strenght is not a setting of mine:Mine, .*strength"),
        (MODEL, "model.strength=much", r"model\.strength: it should be a valid number"),
        (MODEL.replace("strength: float = 1", "type: str = 'x'"), "k=5", "line 4: .* set `type`"),
        (MODEL.replace("def fit", "def train"), "k=5", r"mine\.py, line 4: .* method fit"),
    ],
)
def test_what_cannot_be_loaded_is_explained(pipeline_with, code, override, message):
    with pytest.raises(InputError, match=message):
        pipeline_with(code.format(fit="", score=""), 'model: {type: "mine:Mine"}', override)


def test_a_budget_needs_a_ladder(pipeline_with):
    setting = 'rerank: [{type: "mine:Mine", max_ndcg_loss: 0.02}]'
    with pytest.raises(InputError, match=r"rerank\.0: max_ndcg_loss needs .* a ladder"):
        pipeline_with(RERANKER.format(rerank="return pool"), setting)


def test_checking_a_pipeline_file_imports_nothing_heavy(tmp_path):
    """The hint for an unknown key looks through every built-in model and re-ranker."""
    (tmp_path / "shop.yaml").write_text("name: shop\nsource: {path: log.csv}\nfactors: 3")
    heavy = {"pyspark", "mlflow", "great_expectations", "numba", "pandas", "pyarrow", "numpy"}
    script = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import evenhand.protocols; "
    script += "from evenhand.cli.app import main; main()"
    command = [sys.executable, "-c", script, "run", tmp_path / "shop.yaml"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert "factors is not a setting (it goes under model" in ended.stderr
