"""The registered model, asked for ids as a log with `whole_ids` writes them."""

from types import SimpleNamespace

import pandas as pd

from evenhand.publish.mlflow.served import PublishedLists


def test_an_id_with_a_point_gets_the_list_that_was_published_without_it(tmp_path):
    users = pd.DataFrame({"user": ["12839", "5", "5.0"]})
    tables = {
        "users": users,
        "lists": users.assign(item=["mug", "jug", "pot"], rank=1),
        "visitors.parquet": pd.DataFrame({"item": ["top"], "rank": [1]}),
    }
    for name, table in tables.items():
        table.to_parquet(tmp_path / name)
    model = PublishedLists()
    model.load_context(SimpleNamespace(artifacts={name: tmp_path / name for name in tables}))
    expected = {
        "12839.0": "mug",
        "12839": "mug",
        "5.0": "pot",
        "5": "jug",
        "9.0": "top",
        "9": "top",
    }
    served = model.predict(None, pd.DataFrame({"user": list(expected)}))
    assert list(served.columns) == ["user", "item", "rank"]
    assert served[["user", "item"]].to_numpy().tolist() == list(map(list, expected.items()))
