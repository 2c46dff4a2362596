"""Fixtures for tests in Chromium. A test module imports those that it needs, `browser` always."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.course import ROOT
from tests.sample_book import build

PATIENCE = 120_000  # milliseconds; used up only when something is wrong
PHONE = {"width": 360, "height": 740}
DESKTOP = {"width": 1280, "height": 900}

expect.set_options(timeout=PATIENCE / 4)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    result = build(ROOT, folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def page(browser):
    """A page on which a script error, a missing file or a request to any host fails the test."""
    page = browser.new_page(viewport=DESKTOP)
    faults = []
    page.route(re.compile("^https?:"), lambda route: route.abort())
    page.on("requestfailed", lambda request: faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error.message))
    yield page
    assert faults == []
    page.close()
