import anthropic
import openai
import pytest

from tests.scripted import ScriptedServer, write_chat_model

CONTEXT_TOKENS = 16384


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


@pytest.fixture
def gpt(server):
    """It refuses an answer that its types do not describe."""
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def claude(server):
    options = {"api_key": "unused", "max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        yield client
