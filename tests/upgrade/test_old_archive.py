"""What release 0.2 kept still counts, and what it set aside can be brought back."""

import datetime as dt

import pytest

from evenhand.config.load import load_pipeline
from evenhand.home import pipeline_folder
from evenhand.ingest.archive import commands
from tests.ingest.support import NOW, ingested, restore, users

KEPT = ["cut", "gone", "restored", "rotated"]
YEAR_LATER = NOW + dt.timedelta(365)


@pytest.fixture
def project(archive_of_0_2, monkeypatch):
    archive_of_0_2.put_back()
    monkeypatch.setenv("EVENHAND_HOME", str(archive_of_0_2.folder / ".evenhand"))
    return archive_of_0_2.folder


def earlier_users(project, *arguments, **settings):
    result = users(ingested(project / "logs", *arguments, **settings))
    assert sum(user.startswith("present") for user in result) == 23
    return [user for user in result if not user.startswith("present")]


@pytest.mark.parametrize("has_ledger", [True, False])
def test_rows_that_it_took_for_corrected_wait_for_the_user_without_a_limit(project, has_ledger):
    if not has_ledger:
        (project / ".evenhand/log/ingest/ledger.json").unlink()
    for now in (NOW, YEAR_LATER):
        assert earlier_users(project, now=now) == KEPT
    assert "dropped their earlier events: 2024-01-03.csv (1)" in ingested(project / "logs").warnings
    restore(load_pipeline(project / "shop.yaml"), "2024-01-03.csv")
    assert earlier_users(project, now=YEAR_LATER) == sorted([*KEPT, "guessed"])


def test_the_settings_decide_about_its_copies(project):
    assert earlier_users(project, {"changed_files": "replace"}, publish=False) == [
        "gone",
        "restored",
    ]
    assert earlier_users(project, {"changed_files": "keep"}) == sorted([*KEPT, "guessed"])


def test_a_file_that_it_dropped_can_be_restored_within_its_day(project):
    assert earlier_users(project) == KEPT
    restore(load_pipeline(project / "shop.yaml"), "2024-01-01.csv")
    assert "dropped" in earlier_users(project)


def test_the_rows_that_its_ledger_quoted_go_when_it_is_opened(project):
    ledger = project / ".evenhand/log/ingest/ledger.json"
    assert "rejected,cell" in ledger.read_text()
    commands.restorable(pipeline_folder("log"), load_pipeline(project / "shop.yaml").source)
    assert "rejected,cell" not in ledger.read_text()
