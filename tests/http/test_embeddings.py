import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.http.wire import TINY_KEY, busy_slots, fresh_salt, post, random_tokens, sampled, wait_for_idle
from tests.server import Server, wait_until

TEXTS = ["The cat sat on the mat.", "A kitten rested on the rug.", "Quarterly revenue rose by 4%."]


@pytest.fixture
def tiny_client(tiny):
    with openai.OpenAI(base_url=f"{tiny.url}/v1", api_key=TINY_KEY, max_retries=0) as client:
        yield client


def vectors(client, given, **options):
    answer = client.embeddings.create(model="any", input=given, **options)
    assert [(item.object, item.index) for item in answer.data] == [("embedding", i) for i in range(len(answer.data))]
    return np.array([item.embedding for item in answer.data], np.float32)


def hidden_states(folder, tokens):
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state[0].numpy()


def test_the_official_client_gets_unit_vectors_that_follow_meaning(smol, client):
    cat, kitten, revenue = found = vectors(client, TEXTS)
    assert found.shape == (3, 576) and np.allclose(np.linalg.norm(found, axis=1), 1)
    assert cat @ kitten > max(cat @ revenue, kitten @ revenue)
    answer = client.embeddings.create(model="any", input=TEXTS[0])
    tokens = smol.json("/tokenize", {"content": TEXTS[0], "add_special": True})["tokens"]
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("any", len(tokens), len(tokens))


def test_every_form_of_input_and_output_gives_the_same_bits(tiny, tiny_client):
    expected = np.concatenate([vectors(tiny_client, text) for text in TEXTS])
    tokens = [tiny.json("/tokenize", {"content": text, "add_special": True})["tokens"] for text in TEXTS]
    assert np.array_equal(vectors(tiny_client, tokens, encoding_format="float"), expected)
    assert np.array_equal(vectors(tiny_client, tokens[1]), expected[1:2])
    assert np.array_equal(vectors(tiny_client, TEXTS * 44), np.tile(expected, (44, 1)))
    native = [{"index": index, "embedding": [vector]} for index, vector in enumerate(expected.tolist())]
    assert tiny.json("/embedding", {"content": TEXTS}) == tiny.json("/embeddings", {"input": tokens}) == native


def test_a_long_input_is_the_mean_of_transformers_states(tiny_model, tiny_client):
    tokens = [token % 300 for token in random_tokens(0, 1200)]
    [raw] = vectors(tiny_client, tokens, extra_body={"embd_normalize": -1})
    assert np.allclose(raw, hidden_states(tiny_model, tokens).mean(0), atol=2e-3)
    [cut] = vectors(tiny_client, tokens, dimensions=8)
    assert np.allclose(cut, raw[:8] / np.linalg.norm(raw[:8]))
    for norm, divisor in (0, np.abs(raw).max() / 32760), (1, np.abs(raw).sum()), (60000, np.abs(raw).max()):
        assert np.allclose(vectors(tiny_client, tokens, extra_body={"embd_normalize": norm})[0], raw / divisor)


def test_beside_generation_neither_changes_nor_shares(smol, client):
    tokens, salt = random_tokens(1, 150), fresh_salt()
    expected, body = vectors(client, tokens, extra_body=salt), {"prompt": tokens, "seed": 1} | salt
    reply, cached_tokens = sampled(smol, body)
    assert not cached_tokens
    with ThreadPoolExecutor() as pool:
        again = pool.submit(sampled, smol, body)
        assert np.array_equal(vectors(client, [tokens[:70], tokens], extra_body=salt)[1:], expected)
    assert again.result() == (reply, 149)


def test_hanging_up_cancels_every_input(smol):
    with post(smol, "/v1/embeddings", {"input": [random_tokens(2, 2000)] * 200}):
        wait_until(lambda: busy_slots(smol))
    wait_for_idle(smol)
    assert smol.json("/embedding", {"content": "a"})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "needs input"),
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "item 1 is empty"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": [10**6]}, "outside the vocabulary"),
        ({"input": ["a", [5] * 5000]}, "input 1: request (5000 tokens) exceeds the available context"),
        ({"input": "a", "dimensions": 65}, "only 64"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "a", "embd_normalize": -2}, "embd_normalize"),
    ],
)
def test_refusals_name_the_cause(tiny, body, cause):
    status, answer = tiny.call("/v1/embeddings", body)
    assert status == 400 and cause in answer["error"]["message"]


def test_a_chat_model_gives_no_embeddings_unless_the_flags_ask(pinged):
    for path in ("/embedding", "/embeddings"):
        status, answer = pinged.call(path, {"content": "a"})
        assert (status, answer["error"]["type"]) == (501, "not_supported_error")
    with (
        openai.OpenAI(base_url=f"{pinged.url}/v1", api_key=TINY_KEY, max_retries=0) as client,
        pytest.raises(openai.APIStatusError, match=r"not made for embeddings.*--embeddings or --pooling"),
    ):
        client.embeddings.create(model="all-MiniLM-L6-v2", input="a")


@pytest.mark.slow
def test_a_model_that_was_made_for_embeddings_needs_no_flag(tiny_model, tmp_path):
    folder, tokens = shutil.copytree(tiny_model, tmp_path / "model"), list(range(10, 50))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    with Server("-m", folder, "-np", 1, "-t", 1) as server:
        [answer] = server.json("/v1/embeddings", {"input": tokens, "embd_normalize": -1})["data"]
    assert np.allclose(answer["embedding"], hidden_states(tiny_model, tokens)[-1], atol=0.02)


@pytest.mark.slow
def test_the_flags_for_pooling_and_a_grammar(tiny_model):
    tokens = list(range(10, 50))
    with Server("-m", tiny_model, "-np", 1, "-b", 16, "--pooling", "none", "--grammar", 'root ::= "ok"') as server:
        [answer] = server.json("/embedding", {"content": tokens})
        assert np.allclose(answer["embedding"], hidden_states(tiny_model, tokens), atol=0.02)
        status, refusal = server.call("/v1/embeddings", {"input": "a"})
        assert status == 400 and "--pooling is none" in refusal["error"]["message"]
        assert server.json("/completion", {"prompt": "a"})["content"] == "ok"
