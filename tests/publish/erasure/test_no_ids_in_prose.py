"""Real commands on a log full of personal data, none of which may reach a text that people read."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from evenhand.dataset.synthetic import synthetic_log
from evenhand.errors import InputError
from tests.ingest.support import ingested, write
from tests.publish.erasure.support import invoke
from tests.support.id_search import files_under
from tests.support.publishing import write_config

# Each planted value matches this, also where a message has cut it short.
PLANTED = re.compile(rb"zq-\d|@mail|41111111|Elm Row")
BOT = "zq-999999"
ROW = f"{BOT},i1,2024-01-05T10:00:00Z,zq@mail.example,7 Elm Row,4111111111111111"
HEADER = "user_id,item_id,timestamp,referrer,address,card"
# Files as exports go wrong, each of which stops a run.
BAD_FILES = {
    "bad-times.csv": [HEADER, *[ROW.replace("2024-01-05T10:00:00Z", "never")] * 30],
    "swapped.csv": ["user_id,item_id,referrer,timestamp,address,card", *[ROW] * 30],
    "mail-as-time.csv": [HEADER, *[ROW.replace("2024-01-05T10:00:00Z", "zq@mail.example")] * 30],
    "shifted.csv": [HEADER, *[f"a,b,{ROW}"] * 30],
    "stray-quote.csv": [HEADER, *[ROW.replace(",7 Elm", ',"7" Elm"').replace("2024-", "x")] * 30],
    "no-header.csv": [ROW] * 30,
    "cut-short.jsonl": [json.dumps(dict(zip(HEADER.split(","), ROW.split(","), strict=True)))[:-4]]
    * 30,
    "by-user.jsonl": [json.dumps({f"zq-{n:06}": ["i1", "i2"] for n in range(30)})],
}
USER_CHECKS = [
    ("expect_column_values_to_match_regex", {"column": "user", "regex": "^shopper"}),
    ("expect_column_most_common_value_to_be_in_set", {"column": "user", "value_set": ["x"]}),
    ("expect_compound_columns_to_be_unique", {"column_list": ["user", "item"]}),
    ("unexpected_rows_expectation", {"unexpected_rows_query": "select * from {batch}"}),
]


def settings(severity):
    checks = [{"type": name, "kwargs": x, "severity": severity} for name, x in USER_CHECKS]
    return {
        "source": {"path": "logs", "filter": "user_id is not null"},
        "model": {"type": "popular"},
        "rerank": [],
        "validation": {"checks": checks},
    }


@pytest.fixture
def log(tmp_path):
    """It has a bot, some exact copies, and no user on many of its rows."""
    events = synthetic_log(users=150, items=60, events=2_000, days=10)
    events["user"] = "zq-" + events["user"].str[1:].str.zfill(6)
    events = pd.concat(
        [events, events[::2].assign(user=BOT), events[:25], events[::2].assign(user=None)]
    )
    log = events[["user", "item", "time"]].set_axis(HEADER.split(",")[:3], axis=1)
    log = log.assign(referrer="zq@mail.example", address="7 Elm Row", card="4111111111111111")
    (tmp_path / "logs").mkdir()
    log.to_csv(tmp_path / "logs" / "events.csv", index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
    return log


def printed(*arguments):
    """The exit status of a command, and all that it said."""
    done = invoke(*arguments)
    said = done.stdout + done.stderr + str(done.exception or "")
    return getattr(done.exception, "exit_status", done.exit_code), said


def leaks(home, said):
    """What is planted in `said`, or in a file of the home that is not the data itself."""
    data = re.compile(r"\.parquet$|/ingest/copies/\w+$|/rejected/")
    texts = {name: text for name, text in files_under(home).items() if not data.search(name)}
    return [
        (name, text[max(0, found.start() - 60) : found.end() + 20])
        for name, text in (texts | {"output": said.encode()}).items()
        if (found := PLANTED.search(text))
    ]


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_without_its_contents(home, tmp_path, name):
    write(tmp_path / "logs" / "a-good-day.csv", HEADER, ROW)
    bad_file = write(tmp_path / "logs" / name, *BAD_FILES[name])
    with pytest.raises(InputError, match=name) as refusal:
        ingested(tmp_path / "logs")
    # By itself, the file is also what the columns are recognised from.
    try:
        alone = ingested(bad_file, name="alone").note
    except InputError as error:
        alone = error

    config = tmp_path / "proposed.yaml"
    said = f"{refusal.value} {alone} {printed('init', bad_file, '--to', config)[1]}"
    assert leaks(home, said + (config.read_text() if config.exists() else "")) == []


def test_failing_and_passing_runs_tell_of_rows_and_name_nobody(spark, client, log, home, tmp_path):
    with (tmp_path / "logs" / "events.csv").open("a") as file:
        file.write(BAD_FILES["bad-times.csv"][1] + "\n")
    status, said = printed("run", write_config(tmp_path, **settings("critical")))
    assert (status, "did not pass" in said) == (2, True)

    config = write_config(tmp_path, **settings("warning"))
    night = json.loads(invoke("run", config, "--json").stdout)
    assert night["published"]
    assert any("as a bot" in warning for warning in night["warnings"])
    said += json.dumps(night) + printed("versions", config)[1]
    said += printed("init", tmp_path / "logs", "--to", tmp_path / "proposed.yaml")[1]
    assert leaks(home, said + (tmp_path / "proposed.yaml").read_text()) == []

    report = Path(night["details"]["report"])
    page = (report.parent / "data_quality" / "index.html").read_text()
    counts = re.findall(r"<th[^>]*>.*?</th><td>([\d,]+)</td>", page.partition("<h2>")[0])
    kept = log.dropna()
    copies = kept.duplicated().sum()
    assert [int(count.replace(",", "")) for count in counts] == [
        *(len(log) + 1, len(log) - len(kept), 1, 0),
        *(len(kept), copies, len(kept) - copies),
    ]
    assert night["counts"]["events"] == len(kept) - copies
    assert "None is missing" not in page

    # A sample user's history is personal even without the id.
    assert "History: " in report.read_text()
    status, said = printed("forget", config, BOT, "zq-000000000")
    assert (status, leaks(home, said)) == (0, [])
    assert "History: " not in report.read_text()
