from functools import cache

import kernel_models
import pytest
import torch


@pytest.fixture(scope="session")
def kernel_model(tmp_path_factory):
    """kernel_model(shape, bits) -> a tiny model on the kernels."""

    @cache
    def make(shape="odd", bits=16):
        return kernel_models.on_kernels(tmp_path_factory.mktemp(shape), shape, bits)

    return make


@pytest.fixture(autouse=True)
def threads_as_they_were():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
