"""Real weights: SmolLM2-135M-Instruct, from the hub."""

from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.logits import logits_of
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import SMOLLM, load
from tests.tiny_models import write_gguf

pytestmark = pytest.mark.slow

PROSE = (Path(__file__).parent / "prose.txt").read_text()


@pytest.fixture(scope="module")
def model():
    return load(SMOLLM)


@pytest.fixture(scope="module")
def f16_model(model, tmp_path_factory):
    path = write_gguf(Path(model.path), tmp_path_factory.mktemp("smollm") / "f16.gguf")
    yield load(path)
    path.unlink()


@pytest.fixture(scope="module")
def tokens(model):
    return model.tokenizer.encode(PROSE, add_special=True)


@pytest.fixture(scope="module")
def f16_logits(f16_model, tokens):
    return logits_of(f16_model.weights, tokens)


def test_logits_match_transformers(model, tokens, f16_logits):
    expected = reference_logits(model.path, tokens)
    assert error_of(logits_of(model.weights, tokens), expected) < TOLERANCES["bf16"]
    assert error_of(f16_logits, expected) < TOLERANCES["f16"]


def test_q8_0_picks_the_f16_top_token_90_times_in_100(f16_model, tokens, f16_logits):
    quantised = logits_of(load(f16_model.path, quantize="q8_0").weights, tokens)
    assert len(tokens) > 400
    assert np.mean(quantised.argmax(axis=1) == f16_logits.argmax(axis=1)) >= 0.9


def test_chat_prompts_have_transformers_tokens(model, f16_model):
    messages = [{"role": "user", "content": f"{PROSE}\r\n\tnaïve 中文 🦙  x=3.14159;   I'LL"}]
    expected = transformers.AutoTokenizer.from_pretrained(model.path).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    for opened in (model, f16_model):
        assert opened.encode_chat(opened.template.render(messages)) == expected
        assert opened.parameter_count == 134_515_008
