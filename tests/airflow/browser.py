"""Airflow's pages in Chromium, used as a person would use them."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PATIENCE_MS = 180_000


@contextmanager
def logged_in(url, password, zone):
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        size = {"width": 1280, "height": 1000}
        page = browser.new_page(base_url=url, timezone_id=zone, locale="en-US", viewport=size)
        page.set_default_timeout(PATIENCE_MS)
        page.goto("/")
        page.locator("input[name=username]").fill("admin")
        page.locator("input[name=password]").fill(password)
        page.locator("button[type=submit]").click()
        page.get_by_role("link", name="Dags").first.wait_for()
        yield Browser(page)
        browser.close()


class Browser:
    """Whatever a call does not name is left as the form opens."""

    def __init__(self, page):
        self.page = page
        self.form = page.get_by_role("dialog").filter(has_text="Advanced Options")
        self.requests = []
        page.on("request", lambda request: self.requests.append(request))

    def text_of(self, path, once_it_shows):
        self.page.goto(path)
        self.page.get_by_text(once_it_shows).first.wait_for()
        text = self.page.locator("body").inner_text()
        self._leave()
        return text

    def live_lists(self):
        """The text of the page that the menu's "Live lists" opens."""
        self.page.goto("/")
        self.page.get_by_role("link", name="Live lists").click()
        frame = self.page.frame_locator("iframe")
        frame.get_by_role("heading", name="Live lists").wait_for()
        text = frame.locator("body").inner_text()
        self._leave()
        return text

    def open_form(self, dag):
        self.page.goto(f"/dags/{dag}")
        self.page.get_by_test_id("trigger-dag-button").click()
        self.form.wait_for()

    def trigger(self, dag, on=None, **fields):
        """`on` is the day of the logical date. Returns the run's id."""
        self.open_form(dag)
        if on:
            self._pick(0, on, "12:00")
        self._fill(fields)
        return self._send(self.form.get_by_test_id("trigger-dag-submit"), "/dagRuns")["dag_run_id"]

    def backfill(self, dag, first, last, clicks=(), **fields):
        self.open_form(dag)
        self.form.get_by_text("Backfill", exact=True).click()
        self._pick(0, first)
        self._pick(1, last)
        for label in clicks:
            self.form.get_by_text(label, exact=True).click()
        self._fill(fields)
        self._send(self.form.get_by_role("button", name="Run Backfill"), "/backfills")

    def _pick(self, position, day, time=None):
        self.form.get_by_test_id("datetime-input").nth(position).click()
        self.page.get_by_placeholder("YYYY/MM/DD").last.fill(day.replace("-", "/"))
        if time:
            self.page.get_by_placeholder("HH:mm").last.fill(time)
        self.form.get_by_role("heading").first.click()

    def _fill(self, fields):
        for name, value in fields.items():
            field = self.form.locator(f"input[name=element_{name}]")
            field.fill(str(value))
            field.blur()

    def _send(self, button, address):
        def answers(response):
            return response.request.method == "POST" and response.url.endswith(address)

        with self.page.expect_response(answers) as sent:
            button.click()
        assert sent.value.ok, sent.value.text()
        answer = sent.value.json()
        self._leave()
        return answer

    def _leave(self):
        """An open page keeps refreshing itself, and takes a core from the runs that it shows."""
        # A form switches its DAG on with a request of its own, which must not be cut off.
        for switch in [request for request in self.requests if request.method == "PATCH"]:
            switch.response()
        self.requests.clear()
        self.page.goto("about:blank")
