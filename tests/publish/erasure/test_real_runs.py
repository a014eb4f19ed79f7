"""`evenhand forget` among real runs, with PostgreSQL, on a log that goes on holding the user."""

import json
from pathlib import Path

import pandas as pd
import pytest

from evenhand.config.load import load_pipeline
from evenhand.dataset.synthetic import synthetic_log
from evenhand.pipeline.erasure_guard import StaleAfterErasureError
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run, new_run_id
from tests.publish.erasure.support import invoke
from tests.support.id_search import files_under, holders, holding_tables
from tests.support.publishing import store, write_config

pytestmark = pytest.mark.platform

BOT, SHOPPER, LATE = "crawler-0001", "shopper-0001", "shopper-0002"
SETTINGS = {
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 3},
    "rerank": [{"type": "eqnet", "signal": "popcount", "lambda": 10}],
    "compare": {"rerank": [{"type": "eqnet", "signal": "popcount", "lambda": [10]}]},
    "delivery": {"table": "lists"},
    "validation": {
        "checks": [
            {
                "type": "expect_column_values_to_match_regex",
                "kwargs": {"column": "user", "regex": "^shopper"},
                "severity": "warning",
            }
        ]
    },
}


@pytest.fixture
def log(tmp_path):
    log = synthetic_log(users=200, items=120, events=5_000, days=20)
    log["user"] = "shopper-" + log["user"].str[1:].str.zfill(4)
    log = pd.concat([log, log[::5].assign(user=BOT)])
    (tmp_path / "logs").mkdir()
    with (tmp_path / "logs" / "events.csv").open("w") as file:
        log.to_csv(file, index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
        file.write(f"{BOT},i1,never\n{BOT},i1,2024-01-02T00:00:00Z,one,too many\n")
    return log


def test_erased_users_are_nowhere_and_stay_out(spark, client, database, log, home, tmp_path):
    config, logs = write_config(tmp_path, **SETTINGS), files_under(tmp_path / "logs")

    def output(command, *arguments):
        done = invoke(command, config, *arguments)
        assert done.exception is None
        return done.stdout

    def found(*users):
        return [x for u in users for x in holders(home, u) + holding_tables(database, u)]

    night = json.loads(output("run", "--date", "2024-01-19", "--json"))
    assert "as a bot" in str(night["warnings"])
    output("compare", "--date", "2024-01-19")
    everything = "SELECT * FROM lists ORDER BY user_id, rank"
    others = [row for row in database.query(everything) if row[0] not in (BOT, SHOPPER)]
    assert {"lists", "shop"} <= {name.split("/")[0] for name in found(SHOPPER)}

    print(output("forget", BOT, SHOPPER))
    assert found(BOT, SHOPPER) == []
    assert database.query(everything) == others
    assert "gets the list for visitors" in output("show", SHOPPER)

    def forget_before_the_last(stage):
        if stage == "publish":
            output("forget", LATE)

    live, run = store().live(), Run(load_pipeline(Path(config), []), new_run_id())
    with pytest.raises(StaleAfterErasureError):
        run_night(spark, run, on_start=forget_before_the_last)
    assert store().live() == live
    assert found(LATE) == []

    # The file has changed, so all of it is read again.
    assert files_under(tmp_path / "logs") == logs
    (tmp_path / "logs" / "events.csv").write_bytes(logs["events.csv"].replace(b"\n", b"\r\n"))
    night = json.loads(output("run", "--json"))
    assert night["published"]
    assert night["counts"]["events"] == (~log["user"].isin([BOT, SHOPPER, LATE])).sum()
    assert found(BOT, SHOPPER, LATE) == []
