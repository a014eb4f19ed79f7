"""`evenhand rerank` and its Python function."""

import re

import numpy as np
import pandas as pd
import pytest

from evenhand import api
from evenhand.cli.external_lists import _parse_step
from evenhand.cli.external_lists import rerank as command
from evenhand.errors import InputError
from tests.recommend.support import reranked, users_of, world

# Counts are A 4, B 3, C 2 and D 1.
HISTORIES = ["CAB", "DAB", "BAC", "A"]
EVENTS = [(user, item, time) for user, row in enumerate(HISTORIES) for time, item in enumerate(row)]


def test_the_command_reranks_files_and_keeps_ids_as_written(spark, tmp_path, capsys):
    files = {
        "train": pd.DataFrame(EVENTS, columns=["user", "item", "time"]).drop(columns="time"),
        "scores": pd.DataFrame(
            {"user": "007", "item": [*"ABCD", "new"], "prediction": [0.9, 0.8, 0.7, 0.4, 0.1]}
        ),
        "items": pd.DataFrame({"item": ["A", "new"], "Seller": ["SE", "NO"]}),
    }
    for name, table in files.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    train, scores, items, lists = (str(tmp_path / f"{name}.csv") for name in (*files, "lists"))
    steps = ["{type: eqnet, lambda: 2}", "{type: fair, column: seller, p: {NO: 0.75}}"]
    command(scores, train, lists, steps, k=3, items=items)
    found = pd.read_csv(lists, dtype={"user": str})
    assert found[["user", "item", "rank"]].values.tolist() == [
        ["007", "C", 1],
        ["007", "new", 2],
        ["007", "B", 3],
    ]
    assert found["score"].tolist() == pytest.approx([0.9899, 0.2, 0.9238], abs=1e-4)
    assert "Wrote the lists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("to", "step", "message"),
    [
        ("scores.csv", "{type: eqnet}", "among the input files"),
        ("logs/out.csv", "{type: eqnet}", "among the input files"),
        ("out.xlsx", "{type: eqnet}", "must end in"),
        ("out.csv", "{type: eqnet", "not of the form"),
        ("out.csv", "prices", "not of the form"),
        ("out.csv", "{type: prices, max_ndcg_loss: 0.02}", "needs --validation"),
        ("out.csv", "{type: fair, column: seller, p: {acme: 0.5}}", "needs --items"),
        ("out.csv", "{type: by_model, model: {type: als}}", "only in a pipeline"),
    ],
)
def test_the_command_refuses_before_it_reads(to, step, message):
    with pytest.raises(InputError, match=message):
        command("scores.csv", "logs/*.csv", to, [step])


def test_a_step_names_its_groups_as_a_pipeline_file_does():
    step = _parse_step("{type: fair, column: seller, p: {NO: 0.3, 007: 0.2}}")
    assert step["p"] == {"NO": 0.3, "007": 0.2}


def test_pagerank_follows_the_order_of_events(spark):
    # One user goes from C to A to B, so Eq. 1 gives C 0.15, A 0.15 + 0.85 C and B 0.15 + 0.85 A.
    events = [(9, "A", 2), (9, "B", 3), (9, "C", 1)]
    train = spark.createDataFrame(events, ["user", "item", "time"]).coalesce(1)
    steps = [{"type": "eqnet", "signal": "pagerank", "lambda": 1}]
    lists = api.rerank(train.selectExpr("*", "1 as score"), train, steps).lists.collect()
    assert [row[:3] for row in lists] == [(9, "C", 1), (9, "A", 2), (9, "B", 3)]
    assert [0.385875 / row.score for row in lists] == pytest.approx([0.15, 0.2775, 0.385875])


def test_a_budget_is_spent_on_the_validation_events(spark):
    block, catalogue = world(0, users=400)
    offered = [
        (user, item, score)
        for user, (scores, _) in enumerate(users_of(block))
        for item, score in scores.items()
    ]
    truth = block.ragged("truth")
    frames = [
        spark.createDataFrame(pd.DataFrame(rows, columns=["user", "item", "score"][: len(rows[0])]))
        for rows in (
            offered,
            [(1000 + n, item) for item, pop in enumerate(catalogue.pop) for n in range(pop)],
            np.column_stack([truth.owners(), truth.values]),
        )
    ]
    steps = [{"type": "prices", "max_ndcg_loss": 0.05}]
    result = api.rerank(*frames[:2], steps, k=5, validation=frames[2])
    assert result.budget.outcome == "chosen"
    lists = result.lists.toPandas().sort_values("rank").groupby("user")["item"].agg(list)
    expected = reranked([{"type": "prices", "eta": result.budget.strength}], block, catalogue, 5)
    assert lists.to_dict() == {user: items for user, items in enumerate(expected) if items}


def test_a_step_that_reads_histories_says_how_many_users_have_none(spark):
    train = spark.createDataFrame(EVENTS, "user int, item string, time long")
    scored = spark.createDataFrame([("0", "D", 1.0), ("0.0", "D", 1.0)], ["user", "item", "score"])
    (warning,) = api.rerank(scored, train, [{"type": "xquad"}]).warnings
    assert warning.startswith("1 of 2 users have no training events")


def test_padding_is_left_out_and_a_bot_does_not_count(spark):
    crowd = [(f"u{user}", item, 0) for user in range(20) for item in "AB"[: 1 + user % 2]]
    bot = [("bot", "B", time) for time in range(200)]
    train = spark.createDataFrame(pd.DataFrame(crowd + bot, columns=["user", "item", "time"]))
    scores = [("1", "A", 1.0), ("1", "B", 0.75), ("1", "-1", 0.0), ("1", "C", -3.4e38)]
    scores += [("2", "A", 1.0), ("2", "B", 1.0)]
    scored = spark.createDataFrame(pd.DataFrame(scores, columns=["user", "item", "score"]))
    result = api.rerank(scored, train, [{"type": "eqnet", "lambda": 1}])
    first_users = [row[1:] for row in result.lists.collect() if row.user == "1"]
    assert first_users == [("B", 1, 1.5), ("A", 2, 1)]
    padding, ties, outlier = result.warnings
    assert re.search(r"pad.*: 2\.$", padding)
    assert re.search(r"tie.*: 1\.$", ties)
    assert outlier.startswith("One user")


def test_a_file_that_is_not_utf_8_gets_advice_that_the_command_can_follow(tmp_path):
    (tmp_path / "scores.csv").write_text("user,item,score\n1,café,1\n", "cp1252")
    with pytest.raises(InputError, match=r"save it as UTF-8\.$"):
        command(str(tmp_path / "scores.csv"), str(tmp_path / "scores.csv"), "out.csv")


def test_what_is_missing_is_named(spark):
    train = spark.createDataFrame(EVENTS, "user int, item string, time long")
    scored = train.withColumnRenamed("time", "score")
    with pytest.raises(InputError, match="no `score`"):
        api.rerank(train, train)
    with pytest.raises(InputError, match="need a `time`"):
        api.rerank(scored, scored, [{"type": "eqnet", "signal": "pagerank"}])
    with pytest.raises(InputError, match="validation events"):
        api.rerank(scored, train, [{"type": "eqnet", "max_ndcg_loss": 0.02}])
