"""Opens the viewer's pages in headless Chromium, and fails on any console message or request."""

import os
import shutil
from pathlib import Path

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

    def show(self, view, size=(1280, 800)):
        """`view` is a view, or the path of a page."""
        self.page.set_viewport_size(dict(zip(["width", "height"], size, strict=True)))
        self.load(view.html if hasattr(view, "html") else Path(view).read_text(encoding="utf-8"))
        self.wait()

    def wait(self):
        """Until the page has started, and has followed any change of size."""
        self.page.wait_for_selector("body[data-ready]")
        for _ in range(2):
            self.page.evaluate("() => new Promise(requestAnimationFrame)")

    def titles(self, selector=".node, .block"):
        """Of the boxes that are drawn."""
        return self.page.locator(f":is({selector}) > .title").all_text_contents()

    def box(self, title, selector=".node, .block"):
        label = self.page.get_by_text(title, exact=True)
        return self.page.locator(selector).filter(has=label).first

    def caption(self, title):
        return self.box(title).locator(":scope > .detail").all_text_contents()

    def rectangles(self, selector):
        return self.page.locator(selector).evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().toJSON())"
        )

    def hits(self, query):
        """The title and the name of each."""
        self.page.fill("#search", query)
        return self.rows("#results")

    def rows(self, selector):
        return self.page.locator(f"{selector} .row:not(.more)").evaluate_all(
            "all => all.map(row => [...row.querySelectorAll(':scope > span, .name')]"
            ".map(part => part.textContent).join(' '))"
        )

    def fact(self, name):
        """From the panel's first table that has it."""
        return self.page.locator(f'#panel dt:text-is("{name}") + dd').first.text_content()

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
