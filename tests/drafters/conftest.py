from functools import cache

import pytest
import torch

from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import add_head


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On tensors this small, more would only wait for each other."""
    torch.set_num_threads(1)


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """No test may change them. Those of Qwen3.5 and Qwen3-Next have an MTP head."""

    @cache
    def write(family, **config):
        folder = write_tiny_model(tmp_path_factory.mktemp(family), family, **config)
        return add_head(folder) if family.startswith(("qwen3_5", "qwen3_next")) else folder

    return write
