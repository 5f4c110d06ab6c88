"""A file from Ollama's store loads as the model that it is, or gets one line. The signs are those of its converter."""

import json

import numpy as np
import pytest

from tests.models.support import load, refusal, weights_digest
from tests.tiny_models import write_gguf, write_tiny_model

DIGEST = "0123456789abcdef" * 4


@pytest.fixture
def blob(tmp_path):
    return tmp_path / f"sha256-{DIGEST}"


def with_tensor(name):
    return {"edit": lambda tensors: tensors.update({name: np.ones(4, np.float32)})}


def test_a_blob_in_llama_cpps_layout_loads(original, blob, tmp_path):
    keys = {"tokenizer.ggml.eos_token_ids": [2, 77], "tokenizer.ggml.add_padding_token": False}
    model = load(write_gguf(original, blob, metadata=keys))
    assert weights_digest(model.weights) == weights_digest(load(write_gguf(original, tmp_path / "m.gguf")).weights)
    assert model.tokenizer.stop_tokens == {0, 2, 77}


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "sign"),
    [
        ("gptoss", {}, "", "architecture gptoss"),
        ("gemma3", {}, "v.patch_embedding.weight", "tensor v.patch"),
        ("gemma3", {"gemma3.rope.local.freq_base": 1e4}, "", "key gemma3.rope.local"),
        ("gemma4", {"tokenizer.ggml.model": "llama"}, "", "marked as SentencePiece"),
        ("gemma4", {}, "a.conv1d.0.bias", "tensor a.conv1d"),
        ("qwen35", {"qwen35.ssm.v_head_reordered": True}, "", "key qwen35.ssm.v_head"),
        ("qwen35moe", {}, "mtp.norm.weight", "tensor mtp.norm"),
        ("qwen3next", {}, "blk.0.ssm_dt", "tensor blk.0.ssm_dt"),
        ("qwen3vl", {"qwen3vl.vision.block_count": 27}, "", "key qwen3vl.vision"),
        ("mistral3", {"mistral3.rope.scaling_beta": 0.1}, "", "key mistral3.rope.scaling_beta"),
    ],
)
def test_ollamas_own_layout_is_named_under_any_file_name(original, tmp_path, architecture, keys, tensor, sign):
    metadata = {"general.architecture": architecture} | keys
    message = refusal(
        write_gguf(original, tmp_path / "m.gguf", metadata=metadata, **with_tensor(tensor) if tensor else {})
    )
    assert "Ollama's own layout" in message and sign in message and "-hf" in message


def test_a_gemma3_whose_rope_scale_is_left_to_ollamas_engine_is_refused(tmp_path, blob):
    folder, unscaled = write_tiny_model(tmp_path / "gemma3", "gemma3"), {"gemma3.rope.scaling.factor": None}
    assert load(write_gguf(folder, blob, metadata=unscaled))
    marked = unscaled | {"tokenizer.ggml.add_padding_token": False}
    assert "Ollama's own layout" in refusal(write_gguf(folder, blob, metadata=marked))


def test_the_pre_tokenizer_that_ollama_writes_for_an_unknown_one_is_not_trusted(original, blob):
    message = refusal(write_gguf(original, blob, metadata={"tokenizer.ggml.pre": "default"}))
    assert "names no pre-tokenizer" in message and "Ollama blob" in message
    assert load(blob, override_kv=(("tokenizer.ggml.pre", "default"),))


def test_a_blob_without_a_template_needs_one_unless_it_embeds(original, blob, tmp_path):
    (link := tmp_path / "named.gguf").symlink_to(write_gguf(original, blob, metadata={"tokenizer.chat_template": None}))
    assert all("Ollama's layout the chat template" in refusal(path) for path in (blob, link))
    assert load(blob, chat_template="llama3")
    assert load(write_gguf(original, blob, metadata={"tokenizer.chat_template": None, "llama.pooling_type": 1}))


@pytest.mark.parametrize("text", ["{{ .System }} {{ .Prompt }}", '{"stop": ["<end_of_turn>"]}', ""])
def test_a_blob_that_is_no_model(blob, text):
    blob.write_text(text)
    assert "Ollama blob that holds no GGUF model" in refusal(blob)


def test_a_manifest_is_answered_with_its_models_blob(tmp_path):
    digests = {"template": "f" * 64, "model": DIGEST}
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{v}"} for k, v in digests.items()]
    (manifest := tmp_path / "latest").write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    assert refusal(manifest).endswith(f"manifest, which holds no weights; pass its model, blobs/sha256-{DIGEST}")
