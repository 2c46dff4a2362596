"""What makes a test in Chromium fail, apart from its own assertions."""

import socket

import pytest

from tests.book.browsing import browser as browser
from tests.book.browsing import watch


@pytest.fixture
def watched(browser, tmp_path):
    """An empty page that is open in Chromium, and its faults."""
    (tmp_path / "page.html").write_text("<!doctype html><title>A page</title>")
    with browser.new_page() as page:
        faults = watch(page)
        page.goto((tmp_path / "page.html").as_uri())
        yield page, faults


def ask_for(page, url):
    page.evaluate("url => { document.body.appendChild(new Image()).src = url }", url)


def test_a_script_error_is_a_fault(watched):
    page, faults = watched
    with page.expect_event("pageerror"):
        page.add_script_tag(content="throw new Error('planted')")
    assert faults == ["script error: planted"]


def test_a_request_to_a_host_is_a_fault(watched):
    page, faults = watched
    with socket.create_server(("127.0.0.1", 0)) as server, page.expect_event("requestfailed"):
        ask_for(page, url := f"http://127.0.0.1:{server.getsockname()[1]}/icon.png")
    assert faults == [f"request to a host: {url}", f"net::ERR_FAILED: {url}"]


@pytest.mark.parametrize("exists", [True, False])
def test_a_cancelled_request_is_a_fault_only_if_its_file_is_missing(watched, tmp_path, exists):
    page, faults = watched
    icon = tmp_path / "an icon.png"
    if exists:
        icon.touch()
    page.route(icon.as_uri(), lambda route: route.abort("aborted"))
    with page.expect_event("requestfailed") as cancelled:
        ask_for(page, icon.as_uri())
    assert cancelled.value.failure == "net::ERR_ABORTED"
    assert faults == ([] if exists else [f"missing file: {icon.as_uri()}"])
