"""Models for the tests. Each is built or loaded once, and no test may change one."""

from functools import cache

import pytest
import tiny

from tutorial_code import continuous, load
from tutorial_code.engine.pages import PagePool


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tiny models run, such as cuda")


def pytest_configure(config):
    tiny.DEVICE = config.getoption("device")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) -> the folder of a tiny random checkpoint."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        tiny.hf_model(family).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_model(checkpoint):
    """tiny_model(family, **load_options) -> that checkpoint, as `load` gives it."""

    @cache
    def make(family="llama", device=tiny.DEVICE, **options):
        return load(checkpoint(family), device=device, **options)[0]

    return make


@pytest.fixture(scope="session")
def letters():
    return tiny.letter_tokenizer()


@pytest.fixture(scope="session")
def gpt2():
    return load("distilbert/distilgpt2", device="cpu")


@pytest.fixture(scope="session")
def smol():
    return load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")


@pytest.fixture
def pools(monkeypatch):
    """The pools that the loop makes. Afterwards, every page of each must be free."""
    made = []
    monkeypatch.setattr(continuous, "PagePool", lambda *a: made.append(PagePool(*a)) or made[-1])
    yield made
    assert made
    for pool in made:
        assert sorted(pool.free) == list(range(len(pool.users)))
        assert not any(pool.users)
