import socket

import pytest

from tests.server import Server
from tests.tiny_models import write_tiny_model

API_KEY = "sesame"


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Its context is so long that a reply without a limit outlasts any test."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), context=262_144)


@pytest.fixture(scope="package")
def server(model):
    """One slot: any work that is left running blocks the next request."""
    flags = ["-m", model, "-np", "1", "-t", "1", "--top_k", "7", "-fa", "on"]
    with Server(*flags, env={"LLAMA_API_KEY": API_KEY, "LLAMA_ARG_ALIAS": "tiny"}) as server:
        server.headers = {"Authorization": f"Bearer {API_KEY}"}
        yield server


@pytest.fixture
def silent_hub(tmp_path, monkeypatch):
    """Stands in for Hugging Face, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield listener
