"""Opens the viewer's pages in headless Chromium, and fails on any console message or request."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

_NAMES = ["chromium", "chromium-browser", "google-chrome"]
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
_PATIENCE_MS = 120_000  # for a busy machine


class Tab:
    def __init__(self, page, folder):
        self.page, self._path = page, folder / "page.html"
        self.problems = []
        page.set_default_timeout(_PATIENCE_MS)
        page.on("console", lambda message: self.problems.append(message.text))
        page.on("pageerror", lambda error: self.problems.append(error.stack))
        page.on("dialog", lambda dialog: (self.problems.append("a dialog"), dialog.dismiss()))
        page.on("request", self._note_request)

    def _note_request(self, request):
        if request.url != self._path.as_uri():
            self.problems.append(f"a request for {request.url}")

    def load(self, text):
        self._path.write_text(text, encoding="utf-8")
        self.page.goto(self._path.as_uri())

    def show(self, view):
        self.load(view.html)
        self.page.wait_for_selector("body[data-step]")

    def titles(self, selector=".node, .block"):
        """Of the boxes that are drawn."""
        return self.page.locator(f":is({selector}) > .title").all_text_contents()

    def box(self, title, selector=".node, .block"):
        label = self.page.get_by_text(title, exact=True)
        return self.page.locator(selector).filter(has=label).first

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def find(self, query):
        self.page.fill("#search", query)
        self.press("Enter")

    def step(self, name):
        self.page.locator("#steps button", has_text=name).click()
        self.page.locator("#steps [aria-current=true]", has_text=name).wait_for()

    def text(self, selector="#panel"):
        return self.page.locator(selector).text_content()


@pytest.fixture(scope="module")
def shared_tab(tmp_path_factory):
    program = next(filter(None, map(shutil.which, _NAMES)), None)
    if not program:
        give_up = pytest.fail if os.environ.get("GRADIR_REQUIRE_BROWSER") else pytest.skip
        give_up(f"no browser to drive the page: none of {', '.join(_NAMES)} is on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        yield Tab(page, tmp_path_factory.mktemp("pages"))


@pytest.fixture
def tab(shared_tab):
    shared_tab.problems.clear()
    yield shared_tab
    assert shared_tab.problems == []
