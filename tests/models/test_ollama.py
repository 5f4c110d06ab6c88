"""A file from Ollama's store loads as the model that it is, or gets one line. The signs are those of its converter."""

import json

import numpy as np
import pytest

from tests.models.support import load, refusal, weights_digest
from tests.server import Server
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.errors import InvalidRequestError
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf

DIGEST = "0123456789abcdef" * 4
HELLO = [{"role": "user", "content": "Hello"}]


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
        ("qwen3vl", {"qwen3vl.vision.block_count": 27}, "v.blk.0.attn_q.weight", "tensor v.blk"),
        ("qwen3moe", {"qwen3moe.norm_top_k_prob": False}, "", "key qwen3moe.norm_top_k_prob"),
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


def test_googles_own_gemma3_files_load_although_they_have_ollamas_keys(tmp_path):
    """The keys are those of gemma-3-27b-it-q4_0.gguf, which is the QAT model."""
    keys = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27, "gemma3.vision.patch_size": 14}
    flags = {"tokenizer.ggml.add_padding_token": False, "tokenizer.ggml.add_unknown_token": False}
    folder, path = write_tiny_model(tmp_path / "gemma3", "gemma3"), tmp_path / "m.gguf"
    expected = weights_digest(load(write_gguf(folder, path)).weights)
    assert weights_digest(load(write_gguf(folder, path, metadata=keys | flags)).weights) == expected

    small = write_tiny_model(tmp_path / "270m", "gemma3", num_hidden_layers=18, layer_types=None)
    assert load(write_gguf(small, path, metadata=flags | {"gemma3.rope.scaling.factor": None}))


@pytest.mark.parametrize(("marker", "ids"), [("<start_of_turn>", [3, 5]), ("<other>", [3, 4, 5])])
def test_gemma_gets_no_space_prefix_although_those_files_lack_the_key(marker, ids):
    tokens = ["<unk>", "<s>", "</s>", marker, "\u2581", "a"]
    vocabulary = GgufVocabulary("llama", tokens, token_type=[2, 3, 3, 3, 1, 1], scores=[0.0] * 6)
    assert tokenizer_from_gguf(vocabulary).encode(f"{marker}a", add_special=False) == ids


def test_a_key_of_ollamas_that_changes_nothing(tmp_path, blob):
    folder = write_tiny_model(tmp_path / "moe", "qwen3_moe")
    model = load(write_gguf(folder, blob, metadata={"qwen3moe.norm_top_k_prob": True}))
    assert model.weights.spec.experts.renormalises


def test_the_pre_tokenizer_that_ollama_writes_for_an_unknown_one_is_not_trusted(original, blob):
    message = refusal(write_gguf(original, blob, metadata={"tokenizer.ggml.pre": "default"}))
    assert "names no pre-tokenizer" in message and "Ollama blob" in message
    assert load(blob, override_kv=(("tokenizer.ggml.pre", "default"),))


@pytest.fixture
def without_chatml(original, blob):
    """A blob with no template, and no token that opens a turn of ChatML."""
    path = write_gguf(original, blob, metadata={"tokenizer.chat_template": None})
    path.write_bytes(path.read_bytes().replace(b"<|im_start|>", b"<|my_start|>"))
    return path


def test_a_blob_without_a_template_gets_chatml_if_it_has_those_tokens(original, blob):
    model = load(write_gguf(original, blob, metadata={"tokenizer.chat_template": None}))
    assert model.template.render(HELLO).startswith("<|im_start|>user")


def test_any_other_needs_a_template_for_chats(without_chatml, tmp_path, caplog):
    assert "Hello" in load(without_chatml, chat_template="llama3").template.render(HELLO) and not caplog.text
    (link := tmp_path / "named.gguf").symlink_to(without_chatml)
    for model in load(without_chatml), load(link, jinja=False):
        with pytest.raises(InvalidRequestError, match=r"Ollama blob.*--chat-template"):
            model.template.render(HELLO)
    assert "serving no chats" in caplog.text


@pytest.mark.slow
def test_it_serves_completions_without_one(without_chatml):
    with Server("-m", without_chatml, "-t", 1, "--device", "cpu") as server:
        assert server.json("/completion", {"prompt": "a", "n_predict": 2, "ignore_eos": True})["tokens_predicted"] == 2
        status, reply = server.call("/v1/chat/completions", {"messages": HELLO})
    assert status == 400 and "Ollama blob" in reply["error"]["message"]


@pytest.mark.parametrize("text", ["{{ .System }} {{ .Prompt }}", '{"stop": ["<end_of_turn>"]}', ""])
def test_a_blob_that_is_no_model(blob, text):
    blob.write_text(text)
    assert "Ollama blob that holds no GGUF model" in refusal(blob)


def test_a_manifest_is_answered_with_its_models_blob(tmp_path):
    digests = {"template": "f" * 64, "model": DIGEST}
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{v}"} for k, v in digests.items()]
    (manifest := tmp_path / "latest").write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    assert refusal(manifest).endswith(f"manifest, which holds no weights; pass its model, blobs/sha256-{DIGEST}")
