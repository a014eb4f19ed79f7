"""Ids in the messages and reports that earlier releases stored, and in anybody's logs."""

import html
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.publish.erasure.texts import LogMasker, clean_message, clean_report, compact_database
from tests.publish.erasure.support import ANN, old_warning
from tests.support.id_search import holders

CHECK = "The events failed expect_column_values_to_be_unique"
REJECTED = "9 of 10 rows were rejected. The rejected rows are in /home/rejected, such as:"


@given(user=st.text(st.sampled_from("7a.<&\"'\\” é\n"), min_size=1, max_size=6))
def test_any_id_goes_from_the_warning_about_a_bot(user):
    item_warning = " The item “7” holds 7% of the events."
    before, after = (old_warning(name) + item_warning for name in (user, "*"))
    assert clean_message(before) == after
    assert clean_report(html.escape(before)) == html.escape(after)


@pytest.mark.parametrize(
    "message",
    [
        f"{CHECK} on item (observed: 2 unexpected, such as 7, 8).",
        "Every item must be unique. It is broken by 2 of 9 events, such as 7, 8.",
        "rules.block names items that the log lacks: 7.",
        "Rejected rows: 7. They are in /home/rejected, each with its reason.",
    ],
)
def test_what_names_no_user_stays(message):
    assert clean_message(message) == clean_report(message) == message


@pytest.mark.parametrize(
    ("message", "quoted"),
    [
        (f"{CHECK} on user (observed: {{}}); the details are in a.", "7 unexpected, such as 6, 7"),
        (f"{CHECK} on user (observed: {{}}).", "['6', '(7)']"),
        (f"{CHECK} (observed: {{}}).", "2 unexpected, such as {'user': '7', 'item': 'a'}"),
        (REJECTED + "{}", "\n  a.csv: no time: 7,x,\n  b.csv: no item: 8,,"),
        # As the note of an Airflow run shortened it, above what an operator wrote.
        (REJECTED + "{}\n\nRedone after the outage.", " a.csv: no time: ann@sho…"),
        ("9 rows were rejected; all are in /home/rejected, such as:{}", "\n  a.csv: no time: 7,x,"),
        ("a.csv has no column; its first row is {} (if that is no header, name it).", "7, x, 2024"),
    ],
)
def test_quoted_values_go_and_a_repeat_changes_nothing(message, quoted):
    assert clean_message(message.format(quoted)) == message.format("*")
    assert clean_message(message.format("*")) == message.format("*")


def test_the_first_releases_table_of_checks_loses_only_what_was_found_of_users():
    row = "<tr><td><b>✗</b> Expect it ({})</td>\n  <td>{}</td></tr>"
    of_items = row.format("item", "such as 7")
    assert clean_report(row.format("user", "such as 7") + of_items) == (
        row.format("user", "*") + of_items
    )


def test_a_log_is_masked_in_place_while_its_server_writes_on(tmp_path):
    log = tmp_path / "server.log"
    untouched = b"12:07:07 WARN Lost task 7 in stage 7.0 of a table \xff\n"
    entry = {"lineno": 7, "event": f"Note: {old_warning('é')}"}
    with log.open("ab", buffering=0) as server:
        server.write(untouched + f"{json.dumps(entry)}\nKeyError: '7' at Row({ANN})\n".encode())
        assert LogMasker(["7", "table", ANN]).mask_file(log) == 2
        server.write(b"later\n")
    first, second, third, last = log.read_bytes().splitlines(keepends=True)
    assert (first, third.strip(), last) == (untouched, b"KeyError: '*' at Row(*)", b"later\n")
    assert json.loads(second) == entry | {"event": f"Note: {old_warning('*')}"}


def test_sqlite_keeps_no_trace_in_free_pages_or_the_wal_of_an_open_database(tmp_path):
    database = tmp_path / "airflow.db"
    with closing(sqlite3.connect(database, isolation_level=None)) as server:
        server.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;"
            "CREATE TABLE xcom (key VARCHAR(512), value JSON);"
            "INSERT INTO xcom VALUES ('a number', 7), ('nothing', NULL)"
        )
        value = json.dumps({"summary": old_warning(ANN)})
        rows = [(key, value) for key in ["kept", *["gone"] * 500]]
        server.executemany("INSERT INTO xcom VALUES (?, ?)", rows)
        server.execute("DELETE FROM xcom WHERE key = 'gone'")
        assert LogMasker([]).mask_database(database, ("xcom", "absent")) == 1
        assert holders(tmp_path, ANN)
        compact_database(database)
        assert holders(tmp_path, ANN) == []
        values = dict(server.execute("SELECT * FROM xcom"))
        assert json.loads(values.pop("kept")) == {"summary": old_warning("*")}
        assert values == {"a number": 7, "nothing": None}
