"""How the gate compares runs of a log whose event types have roles."""

from tests.publish.test_gate import TODAY, verdict
from tests.support.publishing import COUNTS, day, ingest_result, store_version


def test_lost_purchases_are_noticed_among_many_views():
    store_version(day(19), counts=COUNTS | {"goals": 50})
    assert verdict(ingest_result(TODAY, goals=40)).passed
    (reason,) = verdict(ingest_result(TODAY, goals=39)).reasons
    assert "goals fell from 50" in reason


def test_the_first_night_with_roles_is_judged_by_its_events_and_not_by_its_hits():
    store_version(day(19))
    found = verdict(ingest_result(TODAY, ndcg=0.01, users_served=100, goals=50))
    assert found.passed
    assert "other roles" in found.skipped[0]
    assert not verdict(ingest_result(TODAY, events=500, goals=50)).passed
