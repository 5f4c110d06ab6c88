"""Published encoders, over HTTP, against transformers."""

from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import openai
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.models.reference import reference_logits
from tests.models.support import load
from tests.retrieval.support import gguf_vocabulary
from tests.scripted import write_chat_model
from tests.server import Server
from tests.tiny_models import write_tiny_model
from warmslot.models.families.qwen3 import Qwen3
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Naïve  CAFÉ\tpatrons don't\nread 日本語, ｆｕｌｌ-width or emoji 🙂 ",  # noqa: RUF001
    "x",
    "word " * 490,
]


@cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def vectors(server, texts):
    return np.array([each["embedding"] for each in server.json("/v1/embeddings", {"input": texts})["data"]])


@pytest.fixture(scope="module")
def minilm():
    with Server("-m", MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server("-m", RERANKER) as server:
        yield server


def check_embeddings(server, name):
    model, found = transformers.AutoModel.from_pretrained(name), vectors(server, TEXTS)
    for text, vector in zip(TEXTS, found, strict=True):
        with torch.no_grad():
            mean = model(**tokenizer_of(name)(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()
        assert np.abs(vector - mean / np.linalg.norm(mean)).max() < 2e-4
        assert np.array_equal(vectors(server, [text])[0], vector)


def test_minilm(minilm):
    check_embeddings(minilm, MINILM)
    with openai.OpenAI(base_url=f"{minilm.url}/v1", api_key="unused") as client:
        answer = client.embeddings.create(model="", input=TEXTS[:2])
    assert np.array_equal(
        np.array([each.embedding for each in answer.data], "f"), vectors(minilm, TEXTS[:2]).astype("f")
    )


@pytest.mark.slow
def test_e5():
    with Server("-m", E5) as server:
        check_embeddings(server, E5)


def test_many_inputs_keep_their_order_and_their_bits(minilm):
    texts = [f"note {number} " + "and so on " * (number % 7) for number in range(700)]
    together = vectors(minilm, texts)
    assert len(np.unique(together, axis=0)) == 700
    assert all(np.array_equal(together[at], vectors(minilm, [texts[at]])[0]) for at in range(0, 700, 53))


def test_a_text_that_is_too_long_gets_both_sizes(minilm):
    assert minilm.json("/v1/embeddings", {"input": "a " * 510})["usage"]["prompt_tokens"] == 512
    status, answer = minilm.call("/v1/embeddings", {"input": ["a", "a " * 511]})
    assert (status, answer["error"]["n_prompt_tokens"], answer["error"]["n_ctx"]) == (400, 513, 512)
    assert "input 1" in answer["error"]["message"] and "--ctx-size" not in answer["error"]["message"]


def test_an_empty_text_has_the_vector_of_the_models_own_tokens(minilm):
    assert np.array_equal(*vectors(minilm, ["", " "]))


@pytest.mark.slow
def test_each_kind_of_model_says_what_it_is_for(minilm, reranker):
    for server, path, body, words in [
        (minilm, "/completion", {"prompt": "a"}, "is an encoder"),
        (minilm, "/v1/rerank", {"query": "a", "documents": ["b"]}, "serve a reranker"),
        (reranker, "/v1/embeddings", {"input": "a"}, "use /v1/rerank"),
    ]:
        status, answer = server.call(path, body)
        assert status == 501 and words in answer["error"]["message"]


@pytest.mark.slow
def test_a_decoder_reranks_by_its_answer_and_shares_the_query(tmp_path):
    folder = write_chat_model(tmp_path / "model", 1024)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(word, single_word=True) for word in ("yes", "no")])
    folder = write_tiny_model(tmp_path / "Tiny-Reranker", "qwen3", vocab_size=4224, context=1024)
    tokenizer.save(str(folder / "tokenizer.json"))
    with Server("-m", folder, "-np", 1) as server:
        results = server.json("/v1/rerank", {"query": QUERY, "documents": TEXTS[:2]})["results"]
        assert server.json("/overview")["replicas"][0]["prefixes"] and len(results) == 2
    for each in results:
        tokens = tokenizer.encode(Qwen3.rerank_prompt.format(query=QUERY, document=TEXTS[each["index"]])).ids
        logits = reference_logits(folder, tokens)[-1, [tokenizer.token_to_id("yes"), tokenizer.token_to_id("no")]]
        assert each["relevance_score"] == pytest.approx(torch.tensor(logits).softmax(0)[0].item(), abs=2e-3)


def test_reranking(reranker):
    model, documents = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER), TEXTS
    expected = [model(**tokenizer_of(RERANKER)(QUERY, text, return_tensors="pt")).logits.item() for text in documents]
    results = reranker.json("/v1/rerank", {"query": QUERY, "documents": documents})["results"]
    assert [each["index"] for each in results] == np.argsort(expected)[::-1].tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(expected)[::-1], abs=5e-3)
    for path in "/rerank", "/reranking", "/v1/reranking":
        answer = reranker.json(path, {"query": QUERY, "texts": documents[:2], "top_n": 1, "return_text": True})
        assert answer == [{"index": 1, "score": results[0]["relevance_score"], "text": documents[1]}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"documents": []}, "documents"),
        ({"documents": [3]}, "documents[0]"),
        ({"documents": [{"image": "data:"}]}, "images"),
        ({"documents": ["a", "b " * 600]}, "documents[1]: request (604 tokens)"),
        ({}, "documents or texts"),
    ],
)
def test_bad_input(reranker, fields, words):
    status, answer = reranker.call("/v1/rerank", {"query": "a"} | fields)
    assert status == 400 and words in answer["error"]["message"]


def test_a_document_cannot_pass_for_a_separator():
    tokenizer = load(RERANKER).tokenizer
    assert tokenizer.encode_pair("a [SEP]", "[CLS] b")[0].count(tokenizer.eos_id) == 2


@pytest.mark.parametrize(
    ("name", "size"), [(MINILM, 30522), pytest.param(MULTILINGUAL, 250037, marks=pytest.mark.slow)]
)
def test_a_gguf_vocabulary_gives_the_folders_tokens(name, size):
    keys = gguf_vocabulary(Path(hf_hub_download(name, "tokenizer.json")).parent, size)
    tokenizer = tokenizer_from_gguf(msgspec.convert(keys, GgufVocabulary))
    for text in TEXTS:
        assert tokenizer.encode(text, add_special=True) == tokenizer_of(name)(text)["input_ids"]
    assert tokenizer.encode_pair(QUERY, TEXTS[2])[0] == tokenizer_of(name)(QUERY, TEXTS[2])["input_ids"]
