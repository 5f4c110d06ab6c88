from contextlib import ExitStack, closing

import pytest

from tests.front_ends.support import Line, front_ends
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), context=4096, intermediate_size=128)


@pytest.fixture
def lines_to():
    """Opens a line to each of a server's front ends."""
    with ExitStack() as cleanup:
        yield lambda server: [
            cleanup.enter_context(closing(Line(server, each))) for each in front_ends(server.process.pid)
        ]
