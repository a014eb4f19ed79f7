"""Ids in messages, pages, logs and SQLite."""

import html
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from evenhand.erased import Erased
from evenhand.erasure import sqlite
from evenhand.erasure.logs import LogMasker
from evenhand.erasure.messages import masked, masked_page
from evenhand.erasure.sought import Sought
from evenhand.errors import naming
from evenhand.storage import Location
from tests.erasure.search import holders
from tests.erasure.support import ANN, page

CHECK = "The events failed expect_column_values_to_be_unique"
IDS = st.text(st.sampled_from("7a.<&\"'\\” é"), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def seeking(tmp_path_factory):
    def sought(*users):
        return Sought(Erased.record(Location.of(tmp_path_factory.mktemp("record")), users), users)

    return sought


@given(erased=IDS, other=IDS)
def test_any_id_goes_from_messages_and_pages_and_no_other_does(seeking, erased, other):
    assume(not other.startswith(erased + "”") and other != erased)
    sought, message = seeking(erased), "7 of 70 events are of {}, and 17 of {}."
    before, after = (message.format(naming(user), naming(other)) for user in (erased, "*"))
    assert masked(before, sought) == after
    assert masked_page(html.escape(before) + page([other, erased, other]), sought) == (
        html.escape(after) + page([other, other])
    )


@pytest.mark.parametrize(
    "message",
    [
        f"{CHECK} on user (observed: 7 unexpected, such as 17, 7.5, u-7).",
        f"{CHECK} on user (observed: 7 unexpected).",
        f"{CHECK} on item (observed: 2 unexpected, such as 7, 8).",
        "rules.block names items that the log lacks: 7.",
        "7 of 70 rows were rejected, such as:\n  7.csv: no time: 17,8,",
    ],
)
def test_a_number_or_an_item_that_equals_the_id_stays(seeking, message):
    assert masked(message, seeking("7")) == message


@pytest.mark.parametrize(
    ("message", "quoted"),
    [
        (f"{CHECK} on user (observed: 7 unexpected, such as {{}}); the details", "6, 7"),
        (f"{CHECK} on user (observed: {{}}).", "['6', '7']"),
        (f"{CHECK} on user (observed: 1 unexpected, such as {{}}).", "ab" * 20 + "…"),
        (f"{CHECK} (observed: 2 unexpected, such as {{}}).", "{'user': '7', 'item': 'a'}"),
        ("</b> Expect it (user)</td>\n  <td>2 unexpected, such as {}</td>", "7, 8"),
        ("2 unexpected, such as {}", "7, 8"),
        (
            "1 of 7 rows were rejected, such as:\n  a.csv: no time: {}\n  b.csv: no item: 8,,",
            "7,x,",
        ),
    ],
)
def test_quoted_values_go_if_the_user_is_among_them(seeking, message, quoted):
    assert masked(message.format(quoted), seeking("7", "ab" * 32)) == message.format("*")


def test_a_sample_of_the_first_release_goes_with_its_lists(seeking):
    def samples(*users):
        found = (f"<h3>User <bdi>{user}</bdi></h3>\n<div>Item 7 of {user}</div>" for user in users)
        return f"<section>{''.join(found)}</section><p>7</p>"

    assert masked_page(samples("7", "17", "a&amp;b"), seeking("7", "a&b")) == samples("17")


def test_a_log_is_masked_in_place_while_its_server_writes_on(seeking, tmp_path):
    log = tmp_path / "server.log"
    untouched = b"12:07:07 WARN Lost task 7 in stage 7.0 of a table \xff\n"
    entry = {"lineno": 7, "event": f"Note: {naming('7')} and {naming('é')} hold 7%."}
    with log.open("ab", buffering=0) as server:
        server.write(untouched + f"{json.dumps(entry)}\nKeyError: '7' at Row({ANN})\n".encode())
        assert LogMasker(seeking("7", "é", "table", ANN)).file(log) == 2
        server.write(b"later\n")
    first, second, third, last = log.read_bytes().splitlines(keepends=True)
    assert (first, third.strip(), last) == (untouched, b"KeyError: '*' at Row(*)", b"later\n")
    assert json.loads(second) == entry | {"event": "Note: user “*” and user “*” hold 7%."}


def test_sqlite_keeps_no_trace_in_free_pages_or_the_wal_of_an_open_database(seeking, tmp_path):
    database = tmp_path / "airflow.db"
    with closing(sqlite3.connect(database, isolation_level=None)) as server:
        server.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;"
            "CREATE TABLE xcom (key VARCHAR(512), value JSON)"
        )
        rows = [(key, json.dumps({"summary": naming(ANN)})) for key in ["kept", *["gone"] * 500]]
        server.executemany("INSERT INTO xcom VALUES (?, ?)", rows)
        server.execute("DELETE FROM xcom WHERE key = 'gone'")
        assert sqlite.mask_cells(database, ("xcom", "absent"), LogMasker(seeking(ANN))) == 1
        assert holders(tmp_path, ANN)
        sqlite.compact(database)
        assert holders(tmp_path, ANN) == []
        [(value,)] = server.execute("SELECT value FROM xcom")
        assert json.loads(value) == {"summary": naming("*")}
