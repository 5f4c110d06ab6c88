import ssl

import anthropic
import openai
import pytest

from tests.scripted import ScriptedServer, write_chat_model

CONTEXT_TOKENS = 16384
CLIENT_OPTIONS = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="package")
def scripted(chat_model):
    with ScriptedServer("-m", chat_model, "-c", CONTEXT_TOKENS, "-t", 1, "-n", 2000) as server:
        yield server


@pytest.fixture
def server(scripted):
    scripted.use("qwen3")
    scripted.log_start = len(scripted.log)
    yield scripted
    assert not [line for line in scripted.log[scripted.log_start :] if "Traceback" in line]


@pytest.fixture(scope="package")
def certificates():
    """Each client would otherwise read the system's certificates again, which takes longer than most tests."""
    return ssl.create_default_context()


@pytest.fixture
def gpt(server, certificates):
    """It refuses an answer that its types do not describe."""
    http_client = openai.DefaultHttpxClient(verify=certificates)
    with openai.OpenAI(base_url=f"{server.url}/v1", http_client=http_client, **CLIENT_OPTIONS) as client:
        yield client


@pytest.fixture
def claude(server, certificates):
    http_client = anthropic.DefaultHttpxClient(verify=certificates)
    with anthropic.Anthropic(base_url=server.url, http_client=http_client, timeout=120, **CLIENT_OPTIONS) as client:
        yield client
