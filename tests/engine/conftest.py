import pytest

from tests.engine.rig import Rig


@pytest.fixture(params=[1, 2], ids=["one in flight", "two in flight"])
def steps_in_flight(request):
    return request.param


@pytest.fixture
def rig(steps_in_flight):
    return Rig(steps_in_flight)
