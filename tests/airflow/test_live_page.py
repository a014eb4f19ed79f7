from evenhand.airflow.live_page import pipeline_status, render
from tests.support.publishing import day, store_version


def test_the_page_of_live_lists_shows_text_as_text_and_names_what_it_cannot_read(home):
    store_version(day(1), force=True, by="ann", reason="<script>alert(1)</script>")
    page = render([pipeline_status(str(home), "shop"), pipeline_status(str(home), "films")])
    assert "2024-03-01 is live" in page
    assert "&lt;script&gt;" in page
    assert "cannot reach" in page
    assert "Nothing is live" not in page
