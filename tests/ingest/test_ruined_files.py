"""A day's file is judged by itself, however long the log."""

import pytest

from evenhand.erased import Erased
from evenhand.errors import InputError
from evenhand.logs.ingesting.accounts import Accounts
from evenhand.logs.ingesting.history import open_archive
from evenhand.logs.ingesting.update import update
from evenhand.logs.reading.files import day_in_name, list_files
from evenhand.spark.workers import Workers
from tests.ingest.support import HEADER, NOW, day_rows, ingested, write

GARBLED = [f"u{n},A,########" for n in range(20)]


@pytest.fixture
def month(tmp_path):
    for day in range(1, 29):
        write(tmp_path / f"logs/2024-01-{day:02}.csv", HEADER, *day_rows(day))
    return tmp_path / "logs"


@pytest.mark.parametrize("name", ["2024-01-29.csv", "latest.csv"])
def test_a_ruined_file_stops_every_run_until_it_is_accepted_mended_or_removed(month, name):
    ingested(month)
    ruined = write(month / name, HEADER, *GARBLED)
    for day in (30, 31):
        with pytest.raises(InputError, match=rf"(?s){name} is ruined: 20 of its 20 rows.*####"):
            ingested(month)
        write(month / f"2024-01-{day}.csv", HEADER, *day_rows(day))
    assert ingested(month, validation={"accept": [name]}).note.counts["rejected"] == 20
    write(ruined, HEADER, *day_rows(29))
    assert ingested(month).note.counts["rejected"] == 0
    write(ruined, HEADER, *GARBLED).unlink()
    assert ingested(month).note.counts["events"] == 31 * 20


def test_the_new_rows_of_a_growing_file_are_judged_by_themselves(tmp_path):
    rows = day_rows(1, 1000)
    ingested(write(tmp_path / "log.csv", HEADER, *rows))
    write(tmp_path / "log.csv", HEADER, *rows, *GARBLED)
    for _ in range(2):
        with pytest.raises(InputError, match="20 of its 20 new rows"):
            ingested(tmp_path / "log.csv")


def test_a_quiet_day_with_a_bad_row_and_an_empty_file_only_warn(month):
    write(month / "2024-01-29.csv", HEADER, *day_rows(29, 3), GARBLED[0])
    write(month / "2024-01-30.csv")
    warnings = ingested(month).warnings
    assert "rejected in 2024-01-29.csv" in warnings
    assert "Empty: 2024-01-30.csv" in warnings


def test_an_unreadable_file_can_be_accepted(month):
    (month / "2024-01-29.csv").write_bytes(b"\xff\xfe")
    found = ingested(month, validation={"accept": ["*-29.csv"]})
    assert found.note.counts["events"] == 28 * 20
    assert "2024-01-29.csv has bytes" in found.warnings


def test_a_filter_that_removes_a_whole_ordinary_day_stops_the_run(tmp_path, spark):
    def night(name, day, count, key):
        row = '{{"user": "u{}", "item": "A", "time": "2024-01-0{}", "{}": "buy"}}'
        write(tmp_path / f"logs/{name}.jsonl", *(row.format(n, day, key) for n in range(count)))
        source = {"filter": "action = 'buy'", "columns": {"user": "user"}}
        return ingested(tmp_path / "logs", source, spark=spark).note.counts["filtered"]

    night("first", 1, 40, "action")
    assert night("another shop", 1, 40, "other") == 40
    assert night("quiet", 2, 3, "other") == 43
    with pytest.raises(InputError, match=r"renamed\.jsonl is ruined: source\.filter leaves no"):
        night("renamed", 3, 40, "other")


def test_no_day_of_a_real_year_is_taken_for_ruined(real_data, spark):
    source = {"filter": "CustomerID is not null and Quantity > 0"}
    run = ingested(real_data / "online-retail", source, spark=spark).run
    pipeline, listing = run.pipeline, list_files(run.pipeline.source.path)
    with open_archive(pipeline) as archive:
        year = update(pipeline.source, "UTC", listing, archive, Erased({}), NOW, Workers(spark))
    events = []
    for path in listing.stamps:
        accounts = Accounts(year, day_in_name(path), archive.folder, pipeline.validation)
        accounts.check()
        events.append(accounts.counted.events)
    assert len(set(events)) == len(listing.stamps)
