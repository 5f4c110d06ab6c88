import shutil

import pytest

from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A tiny Llama folder that no test may change."""
    return write_tiny_model(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")
