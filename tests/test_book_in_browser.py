"""The book as a reader meets it, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.browsing import PHONE
from tests.browsing import browser as browser
from tests.browsing import page as page
from tests.browsing import site as site
from tests.course import CHAPTERS


def test_every_page_is_whole_and_fits_a_phone(page, site):
    page.set_viewport_size(PHONE)
    sources = sorted(site.rglob("*.py.html"))  # all alike, so the first stands for the others
    paths = sorted(set(site.rglob("*.html")) - {site / "404.html", site / "toc.html", *sources[1:]})
    assert len(paths) > len(CHAPTERS)
    for path in paths:
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        # mdBook clips or scrolls what is too wide, so the page's own width would show nothing.
        spill = page.locator("main").evaluate("main => main.scrollWidth - main.clientWidth")
        assert spill <= 1, f"{path.name} is {spill} pixels too wide"
        assert page.evaluate("[...document.images].every(i => i.naturalWidth && i.alt)"), path.name


def test_a_tap_enlarges_a_figure_on_a_phone(page, site):
    page.set_viewport_size(PHONE)
    page.goto((site / "00_the_loop.html").as_uri())
    picture = page.locator("figure img").first
    assert picture.bounding_box()["width"] < PHONE["width"]
    picture.click()
    assert picture.bounding_box()["width"] > 1.5 * PHONE["width"]


def test_search_leads_to_a_chapter(page, site):
    page.goto((site / "index.html").as_uri())
    page.get_by_role("button", name="Toggle Searchbar").click()
    page.get_by_placeholder("Search this book").press_sequentially("softmax")
    page.locator("#mdbook-searchresults a[href^='00_the_loop.html']").first.click()
    expect(page.locator("main h1")).to_have_text("0. The loop")
    expect(page.locator("main mark").first).to_have_text(re.compile("softmax", re.IGNORECASE))


def test_math_is_typeset_code_is_highlighted_and_hints_unfold(page, site):
    page.goto((site / "00_the_loop.html").as_uri())
    above, below = (
        part.bounding_box() for part in page.locator("mfrac").first.locator("> *").all()
    )
    assert above["y"] + above["height"] <= below["y"]
    expect(page.locator("main > pre .hljs-keyword").first).to_be_visible()

    hint = page.locator("details", has=page.get_by_text("Hint", exact=True)).first
    expect(hint.locator("p")).to_be_hidden()
    hint.locator("summary").click()
    expect(hint.locator("p")).to_be_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_outputs_and_formulas_stand_out_from_the_background(page, site, scheme):
    def brightness(selector, part):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{part}")
        return sum(map(float, re.findall(r"[\d.]+", colour)[:3])) / (3 * 255)

    page.emulate_media(color_scheme=scheme)
    page.goto((site / "00_the_loop.html").as_uri())
    background = brightness("html", "backgroundColor")
    assert (background > 0.5) == (scheme == "light")
    for selector in (".output pre", ".output td", "math", "figcaption", "summary"):
        assert abs(brightness(selector, "color") - background) > 0.5, selector
