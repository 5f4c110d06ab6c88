import pytest

from tests.kv_quant.support import Models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("quantised"))


@pytest.fixture
def bench(request, models):
    return models.bench(*request.param)
