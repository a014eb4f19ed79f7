"""A day's file is judged by itself, however long the log."""

import pytest

from evenhand.errors import InputError
from evenhand.ingest.archive.ledger import Ledger, archive_folder
from evenhand.ingest.archive.update import update_archive
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.parts import RowCounts
from evenhand.ingest.readers.files import day_in_name, list_files
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import SourceSettings
from evenhand.ingest.sources.files import CountedFiles
from evenhand.ingest.validation.row_checks import too_many_filtered
from evenhand.spark.tasks import Workers
from tests.ingest.support import HEADER, NOW, day_rows, ingested, write

GARBLED = [f"u{n},A,########" for n in range(20)]


@pytest.fixture
def month(tmp_path):
    for day in range(1, 29):
        write(tmp_path / f"logs/2024-01-{day:02}.csv", HEADER, *day_rows(day))
    return tmp_path / "logs"


@pytest.mark.parametrize("name", ["2024-01-29.csv", "latest.csv"])
def test_a_garbled_file_stops_every_run_until_it_is_accepted_mended_or_removed(month, name):
    ingested(month)
    garbled = write(month / name, HEADER, *GARBLED)
    for day in (30, 31):
        with pytest.raises(
            InputError, match=rf"(?s){name} failed validation: 20 of its 20 rows.*not a time"
        ):
            ingested(month)
        write(month / f"2024-01-{day}.csv", HEADER, *day_rows(day))
    assert ingested(month, validation={"accept": [name]}).note.counts["rejected"] == 20
    write(garbled, HEADER, *day_rows(29))
    assert ingested(month).note.counts["rejected"] == 0
    write(garbled, HEADER, *GARBLED).unlink()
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
    assert "Empty files: 2024-01-30.csv" in warnings


def test_an_unreadable_file_can_be_accepted(month):
    (month / "2024-01-29.csv").write_bytes(b"\xff\xfe")
    result = ingested(month, validation={"accept": ["*-29.csv"]})
    assert result.note.counts["events"] == 28 * 20
    assert "2024-01-29.csv has bytes" in result.warnings


def test_a_filter_that_removes_a_whole_ordinary_day_stops_the_run(tmp_path, spark):
    def night(name, day, count, key):
        row = '{{"user": "u{}", "item": "A", "time": "2024-01-0{}", "{}": "buy"}}'
        write(tmp_path / f"logs/{name}.jsonl", *(row.format(n, day, key) for n in range(count)))
        source = {"filter": "action = 'buy'", "columns": {"user": "user"}}
        return ingested(tmp_path / "logs", source, spark=spark).note.counts["filtered"]

    night("first", 1, 40, "action")
    assert night("another shop", 1, 40, "other") == 40
    assert night("quiet", 2, 3, "other") == 43
    with pytest.raises(
        InputError, match=r"renamed\.jsonl failed validation: on 2024-01-03, 40 of its 40"
    ):
        night("renamed", 3, 40, "other")


@pytest.mark.parametrize("layout", ["a file a day", "one file", "overwritten"])
def test_a_day_that_is_filtered_far_more_than_usual_stops_the_run(tmp_path, spark, layout):
    def rows(day, without_user):
        lines = day_rows(day, 200)
        return [row[row.index(",") :] for row in lines[:without_user]] + lines[without_user:]

    def night(days, **settings):
        for day, lines in days.items() if layout == "a file a day" else ():
            write(tmp_path / f"logs/2024-01-{day:02}.csv", HEADER, *lines)
        if layout != "a file a day":
            write(
                tmp_path / "logs/events.csv", HEADER, *(r for lines in days.values() for r in lines)
            )
        return ingested(tmp_path / "logs", {"filter": "user is not null"}, spark=spark, **settings)

    usual = {day: rows(day, 15 + 3 * day) for day in range(1, 6)}
    night(usual)
    earlier = {} if layout == "overwritten" else usual
    with pytest.raises(InputError, match="2024-01-06, 198 of its 200 rows were filtered"):
        night(earlier | {6: rows(6, 198)})
    night(earlier | {6: rows(6, 198)}, validation={"accept": ["2024-01-06"]})
    assert night(earlier | {6: rows(6, 20)}).note.counts["events"] == 880 + 180


def test_a_day_of_failed_payments_is_not_put_down_to_missing_users_alone(tmp_path):
    for day, status in enumerate(["paid", "paid", "failed"], 1):
        rows = (f"{row},{status}" for row in day_rows(day, 40))
        write(tmp_path / f"logs/2024-01-0{day}.csv", f"{HEADER},order_status", *rows)
    with pytest.raises(InputError, match=r"40 of its 40 rows .*failed orders"):
        ingested(tmp_path / "logs")


def test_a_day_whose_customers_have_all_become_guests_stops_the_run(tmp_path):
    for day in (1, 2, 3):
        rows = (f"{'' if day == 3 else n},A,2024-01-0{day},o{day}-{n}" for n in range(40))
        write(tmp_path / f"logs/2024-01-0{day}.csv", f"{HEADER},order", *rows)
    source = {"columns": {"basket": "order"}}
    assert ingested(tmp_path / "logs", source, date="2024-01-02").note.counts["events"] == 80
    with pytest.raises(InputError, match="40 of its 40 rows were filtered"):
        ingested(tmp_path / "logs", source)


@pytest.mark.parametrize(
    ("before", "tonight", "stops"),
    [
        ([(200, 0)] * 5, (80, 120), True),
        ([(200, 0)] * 5, (150, 50), False),
        ([(180, 20)] * 5, (40, 160), True),
        ([(180, 20)] * 5, (180, 9_000), False),
        ([(180, 20)] * 5, (0, 30), False),
        ([(0, 200), (30, 170), (0, 200), (12, 188), (50, 150)], (0, 200), False),
        ([], (0, 200), False),
    ],
    ids=["most", "some", "most of more", "a crawler", "a quiet day", "a rare kind", "the first"],
)
def test_how_much_filtering_is_far_more_than_usual(before, tonight, stops):
    days = {
        n: RowCounts(events=kept, filtered=lost)
        for n, (kept, lost) in enumerate([*before, tonight])
    }
    schema = SourceSchema(SourceSettings(path="log", filter="not is_bot"), "UTC")
    assert bool(too_many_filtered(len(before), days[len(before)], days, schema)) == stops


@pytest.mark.parametrize(
    "row",
    [
        "ann-17,A,never,ann@example.com,4111 1111",
        "ann-17,A,ann@example.com,4111 1111",
        "A,4111 1111,ann@example.com,ann-17,2024-01-01",
    ],
)
def test_a_failed_file_is_described_without_any_of_its_cells(month, home, row):
    write(month / "2024-01-29.csv", f"{HEADER},email,card", *[row] * 20)
    with pytest.raises(InputError, match=r"2024-01-29\.csv") as raised:
        ingested(month)
    written = str(raised.value) + (home / "log/ingest/ledger.json").read_text()
    assert [cell for cell in ("ann-17", "ann@example", "4111 1111") if cell in written] == []


def test_no_day_of_a_real_year_fails_validation(real_data, spark):
    source = {"filter": "CustomerID is not null and Quantity > 0"}
    run = ingested(real_data / "online-retail", source, spark=spark).run
    settings, folder = run.pipeline.source, archive_folder(run.root)
    known, listing = Ledger.read(folder).entries, list_files(settings.path)
    year = update_archive(
        known, listing, settings, "UTC", folder, ErasedUsers({}), NOW, Workers(spark)
    )
    events = []
    for path in listing.stamps:
        files = CountedFiles(year, day_in_name(path), folder, run.pipeline.validation)
        files.validate()
        events.append(files.counted.events)
    assert len(set(events)) == len(listing.stamps)
