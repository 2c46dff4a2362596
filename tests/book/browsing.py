"""Fixtures for tests in Chromium. A test module imports those that it needs, `browser` always."""

import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from playwright.sync_api import expect, sync_playwright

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


def watch(page):
    """A list that collects the page's script errors, missing files and requests to any host."""
    faults = []

    # A request is judged when it is made, since it may never end: Chromium asks for a page's
    # icons after the page has loaded, and cancels them if the test moves on.
    def made(request):
        url = urlsplit(request.url)
        if url.scheme in ("http", "https"):
            faults.append(f"request to a host: {request.url}")
        elif url.scheme == "file" and not Path(url2pathname(url.path)).is_file():
            faults.append(f"missing file: {request.url}")

    def failed(request):
        if request.failure != "net::ERR_ABORTED":
            faults.append(f"{request.failure}: {request.url}")

    page.route(re.compile("^https?:"), lambda route: route.abort())
    page.on("request", made)
    page.on("requestfailed", failed)
    page.on("pageerror", lambda error: faults.append(f"script error: {error.message}"))
    return faults


@pytest.fixture
def page(browser):
    """A page on which any fault that `watch` finds fails the test."""
    with browser.new_page(viewport=DESKTOP) as page:
        faults = watch(page)
        yield page
        assert faults == []
