"""Each "Try it" has working controls in the book, opened from disk and with no request."""

import pytest
from playwright.sync_api import expect

from book.widget import widget_markup
from tests.book.browsing import PHONE
from tests.book.browsing import browser as browser
from tests.book.browsing import page as page
from tests.chapters import ROOT, code_cells, each_chapter

pytestmark = pytest.mark.extra

SHOWN = "async img => { await img.decode(); return img.src.split(',')[1]; }"


@each_chapter
def test_the_controls_show_each_stored_picture_and_its_settings(page, site, chapter):
    page.set_viewport_size(PHONE)
    address = (site / f"{chapter.stem}.html").as_uri()
    page.goto(address)
    widgets = page.locator(".widget").all()
    for widget, cell in zip(widgets, code_cells(chapter, "widget"), strict=True):
        states = cell.outputs[-1].metadata.explore
        slider, readout = widget.get_by_role("slider"), widget.locator("output")
        expect(readout).to_have_text(states.labels[states.start])
        for preset in states.presets:
            if preset.name:
                widget.get_by_role("combobox").select_option(label=preset.name)
            if preset.start is not None:
                expect(readout).to_have_text(states.labels[preset.start])
            settings = widget.locator(".settings > span").all_text_contents()
            assert settings == [f"{name}: {value}" for name, value in preset.settings]
            for key, index in [("Home", 0), ("ArrowRight", 1), ("End", -1)]:
                slider.press(key)
                expect(readout).to_have_text(states.labels[index])
                shown = widget.locator("img").evaluate(SHOWN)
                assert shown == states.pictures[preset.pictures[index]]
        assert slider.bounding_box()["width"] > 100
    assert page.url == address  # an arrow key also turns the page, if it is let


@pytest.mark.parametrize("text", ['"><img src=x onerror=alert(1)>', "</select> &amp; 🦒"])
def test_names_and_settings_stay_text(page, text):
    preset = {"name": text, "settings": [[text, text]], "start": None, "pictures": [0]}
    states = {"control": text, "labels": [text], "start": 0, "presets": [preset]}
    pixel = "UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA=="
    page.set_content(widget_markup("<figure><img></figure>", states | {"pictures": [pixel]}))
    page.add_script_tag(path=ROOT / "book/widget.js")
    expect(page.locator("option, output, .settings code")).to_have_text([text] * 3)
    expect(page.locator("img")).to_have_count(1)
