"""The book is built once, for all the tests that read it."""

import pytest

from tests.book.sample_book import build
from tests.chapters import ROOT


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    result = build(ROOT, folder)
    assert result.returncode == 0, result.stderr
    assert "WARN" not in result.stderr  # such as an HTML tag that is never closed
    return folder
