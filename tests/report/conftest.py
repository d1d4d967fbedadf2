import os
from itertools import count

import pytest
from playwright.sync_api import sync_playwright

from tests.report.chromium import QUIET, find_chromium


@pytest.fixture(scope="package")
def browser():
    path = find_chromium()
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture(scope="package")
def tabs():
    """One tab for each set of options, since opening one costs more than most tests."""
    return {}


@pytest.fixture
def visit(browser, tabs, tmp_path):
    """Opens HTML, as bytes or a path. The test fails on a console error or a request for more."""
    problems, opened, numbers = [], set(), count()
    own = (tmp_path.as_uri(), "data:")
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
        "request": lambda sent: sent.url.startswith(own) or problems.append(sent.url),
    }

    def open_page(content, state="", **options):
        path = content
        if isinstance(content, bytes):
            (path := tmp_path / f"{next(numbers)}.html").write_bytes(content)
        if (key := repr(options)) not in tabs:
            tabs[key] = browser.new_context(offline=True, **options).new_page()
        if (page := tabs[key]) not in opened:
            opened.add(page)
            page.emulate_media(media="null", forced_colors="null")
            page.mouse.move(0, 0)
            for event, listener in listeners.items():
                page.on(event, listener)
        page.goto(path.as_uri() + state)
        return page

    yield open_page
    for page in opened:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert problems == []
