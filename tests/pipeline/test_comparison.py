"""What a comparison says of its picks."""

from types import SimpleNamespace
from typing import ClassVar, Literal

import pytest

from evenhand.config.compare import CompareSettings
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.pipeline.comparison.findings import Comparison
from evenhand.pipeline.comparison.points import Pick, Point, pick_strengths, points_of, why_picked
from evenhand.pipeline.printing import comparison_json
from evenhand.recommend.rerankers.base import Reranker
from tests.metrics.oracle import World
from tests.metrics.worlds import measure

BLEND = [{"model": {"type": "als"}, "weight": 0.25}, {"model": {"type": "popular"}}]


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        ({"type": "svd"}, []),
        ({"type": "als", "factors": 8, "l2": 1e-5}, [{"type": "eqnet"}, {"type": "xquad"}]),
        ({"type": "hybrid", "models": BLEND}, [{"type": "calibrated", "weight": 1}]),
        ({"type": "als"}, [{"type": "by_model", "model": {"type": "random"}, "lambda": 0}]),
        (
            {"type": "puresvd", "input": "binary"},
            [{"type": "fair", "column": "a: b", "p": {"NO": 0.3, "007": 0.2, "é, #}": 0.1}}],
        ),
    ],
)
def test_pasted_lines_give_exactly_that_setting(tmp_path, model, steps):
    wanted = Pipeline(name="shop", source={"path": "log.csv"}, model=model, rerank=steps)
    file, lines = tmp_path / "shop.yaml", str(wanted.but())
    file.write_text(f"name: shop\nsource: {{path: log.csv}}\n{lines}\n", encoding="utf-8")
    pasted = load_pipeline(file)
    assert (pasted.model, pasted.rerank) == (wanted.model, wanted.rerank)


def test_the_lines_of_a_model_that_needs_a_rule_hold_only_the_model_and_the_chain():
    settings = {"model": {"type": "repeat"}, "rerank": [], "rules": {"repeats": True}}
    pipeline = Pipeline(name="shop", source={"path": "log.csv"}, **settings)
    (point,) = points_of(0, pipeline.model, [])
    lines = Comparison.lines(SimpleNamespace(pipeline=pipeline, current=point), point)
    assert lines == "model: {type: repeat}\nrerank: []"


@pytest.mark.parametrize(
    ("budget", "weight", "is_within", "facts"),
    [
        (0.01, 0.1, False, ["weakest", "1%"]),
        (0.1, 0.1, True, ["10%", "weight 0.9", "−20.0% ± 4.0%"]),
        (0.5, 0.9, True, ["strongest of the 2", "50%"]),
    ],
)
def test_a_pick_says_why_it_and_no_stronger_setting(budget, weight, is_within, facts):
    grid = CompareSettings(rerank=[{"type": "xquad", "weight": [0.1, 0.9]}])
    points = points_of(0, Pipeline.model_fields["model"].default, grid.methods())
    world = World({"v": "AB"}, {f"u{n}": "A" for n in range(100)})
    lists = {
        point.label: {f"u{n}": "B" if n < misses else "A" for n in range(100)}
        for point, misses in zip(points, (0, 2, 20), strict=True)
    }
    validation = measure(world, {"base": lists[points[0].label], **lists}, k=1)
    (pick,) = pick_strengths(points, validation, budget)
    assert (pick.point.strength, pick.within_budget) == (weight, is_within)
    why = why_picked(points[1:], pick.point, pick.within_budget, validation, budget)
    assert all(fact in why for fact in facts)


class Demote(Reranker):
    """A re-ranker whose strength is a whole number."""

    type: Literal["demote"] = "demote"
    strength_name: ClassVar[str] = "places"
    places: int = 1

    def fit(self, catalogue, k):
        return lambda pool: pool


def comparison_of(steps):
    """A comparison of one ladder, in which no step is within the budget."""
    pipeline = Pipeline(name="shop", source={"path": "log.csv"}, rerank=[])
    (base,) = points_of(0, pipeline.model, [])
    ladder = [
        Point(f"rung_{number}", base.label, base.model, "ladder", (step,), step)
        for number, step in enumerate(steps)
    ]
    lists = {point.label: {"u": "A"} for point in (base, *ladder)}
    evaluation = measure(World({"v": "AB"}, {"u": "A"}), {"base": {"u": "A"}, **lists}, k=1)
    picks = [Pick(ladder[0], within_budget=False)]
    points = pipeline, [base, *ladder], base, base, picks
    return Comparison(*points, 0.05, {}, {}, {}, evaluation, {}, evaluation, [])


def test_a_whole_number_is_a_strength_too():
    comparison = comparison_of([Demote(places=1), Demote(places=3)])
    ladder = comparison.points[1:]
    assert [comparison.settings(point)["strength"] for point in ladder] == [1, 3]
    assert [comparison.short_name(point) for point in ladder] == ["demote 1", "demote 3"]


def test_the_json_marks_the_model_alone_where_no_reranker_helps():
    points = comparison_json(comparison_of([Demote()]))["points"]
    assert [(point["picked"], point["recommended"]) for point in points] == [
        (True, True),
        (False, False),
    ]
