import pytest
import pytest_asyncio

from tests.runtime.harness import Rig
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("runtime-model"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig(model_folder):
    async with Rig(model_folder) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def rig(shared_rig):
    """With nothing in memory. Afterwards, no request may be left anywhere."""
    await shared_rig.clear_memory()
    yield shared_rig
    assert not shared_rig.runtime._streams
    assert not any(status.is_processing for status in await shared_rig.runtime.slots())
