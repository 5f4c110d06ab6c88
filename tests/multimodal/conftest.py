import pytest
import torch

from tests.multimodal.models import write_vision_model
from warmslot.loading.model import open_model
from warmslot.settings import Settings


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On tensors this small, more threads would only wait for each other."""
    torch.set_num_threads(1)


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    return {family: write_vision_model(tmp_path_factory.mktemp(family), family) for family in ("smol", "qwen")}


@pytest.fixture(scope="package")
def models(folders):
    return {family: open_model(Settings.of(model=str(folder))) for family, folder in folders.items()}


@pytest.fixture(params=["smol", "qwen"])
def family(request):
    return request.param


@pytest.fixture
def model(models, family):
    return models[family]
