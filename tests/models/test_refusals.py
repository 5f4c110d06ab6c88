"""Every model that cannot be served is refused at once, in one line that names the cause."""

import contextlib
import os
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.support import contents_of, edit_json, load, refusal
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.errors import StartupError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def with_blocks(name, *shape):
    return lambda tensors: tensors.update({name: np.zeros(shape, np.uint8)})


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7' is not supported"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"split.count": 3}, "split GGUF"),
        ({"llama.expert_count": 8}, "has no expert_used_count"),
        ({"llama.hidden_activation": "gelu"}, "'gelu'"),
        ({"llama.attention.causal": False}, "non-causal"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.rope.dimension_count": 8}, "part of each head"),
        ({"llama.rope.dimension_sections": [2, 3, 3]}, "rope.dimension_sections"),
        ({"llama.block_count": None}, "block_count"),
        ({"llama.block_count": 2**31}, "block_count"),
        ({"llama.block_count": 1}, "'blk.1."),
        ({"llama.block_count": 3}, "blk.2.attn_q.weight is missing"),
        ({"llama.attention.head_count": 0}, "head_count"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv"),
        ({"llama.attention.head_count_kv": 3}, "multiples of 3"),
        ({"llama.feed_forward_length": 100}, "feed-forward size is 100"),
        ({"llama.feed_forward_length": 128}, "but the configuration implies"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv'"),
        ({"tokenizer.ggml.model": "bert"}, "no token for unknown words"),
        ({"tokenizer.ggml.pre": "soprano"}, "'soprano'"),
        ({"tokenizer.ggml.tokens": None}, "tokens"),
        ({"tokenizer.ggml.token_type": [1]}, "1 token types"),
        ({"tokenizer.ggml.merges": ["no such"]}, "vocabulary is damaged"),
        ({"tokenizer.chat_template": "{% for %}"}, "chat template of m.gguf is broken"),
        ({"general.sampling.top_p": 7.0}, "top_p"),
    ],
)
def test_gguf_metadata(original, tmp_path, metadata, cause):
    assert cause in refusal(write_gguf(original, tmp_path / "m.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {
                "weight_type": "q4_0",
                "tensor_types": {"blk.0.attn_q.weight": "q4_k"},
                "edit": with_blocks("blk.0.attn_q.weight", 64, 144),
            },
            "attn_q.weight has shape (64, 256)",
        ),
        ({"tensor_types": {"output_norm.weight": "q8_0"}}, "output_norm.weight is Q8_0"),
        ({"edit": lambda tensors: tensors.pop("blk.1.ffn_norm.weight")}, "blk.1.ffn_norm.weight is missing"),
        ({"edit": lambda tensors: tensors.update({"x\n\x1b": np.ones(4, np.float32)})}, r"'x\n\x1b' has no place"),
        ({"edit": lambda tensors: tensors.update({"rope_freqs.weight": np.ones(4, np.float32)})}, "rope_freqs"),
        ({"edit": lambda tensors: tensors.update({"rope_freqs.weight": np.zeros(8, np.float32)})}, "rope_freqs"),
    ],
)
def test_gguf_tensors(original, tmp_path, options, cause):
    assert cause in refusal(write_gguf(original, tmp_path / "m.gguf", **options))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16, "damaged"),
    ],
)
def test_files_that_are_not_gguf(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(("number", "cause"), [(42, "Q2_0 weights"), (43, "F8_E4M3 weights"), (99, "unknown type 99")])
def test_types_that_the_gguf_package_lacks(original, tmp_path, number, cause):
    content = bytearray((path := write_gguf(original, tmp_path / "m.gguf")).read_bytes())
    content[content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8] = number  # after its shape
    path.write_bytes(content)
    assert cause in refusal(path)


def test_a_file_cut_anywhere_is_called_truncated(folder, tmp_path):
    for path in (write_gguf(folder, tmp_path / "m.gguf"), folder / "model.safetensors"):
        size = path.stat().st_size
        for length in (size - 1, size // 2, *range(9000, 4, -131)):
            os.truncate(path, length)
            assert "truncated" in refusal(path)


def test_a_damaged_gguf_header_raises_nothing_but_startup_errors(original, tmp_path):
    path = write_gguf(original, tmp_path / "m.gguf")
    clean, generator = path.read_bytes(), random.Random(0)
    header_bytes = clean.rindex(b".weight") + 32
    for _ in range(600):
        damaged = bytearray(clean)
        damaged[generator.randrange(header_bytes)] = generator.choice([0, 1, 9, 127, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(StartupError):
            assert contents_of(load(path).weights)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mistral4"}, "'mistral4' is not supported"),
        ({"model_type": "qwen2"}, "attn_q.bias is missing"),
        ({"model_type": "qwen3"}, "attn_q_norm.weight is missing"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"full_attention": {}}}, "each type of layer"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"model_type": "mistral", "layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"model_type": "mistral", "layer_types": []}, "0 layer_types for 2 layers"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"head_dim": 24}, "head size is 24"),
        ({"vocab_size": 400}, "has shape (320, 64)"),
    ],
)
def test_config(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff\xfe{\0}\0", b"[" * 100_000, LFS_POINTER], ids=len)
@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"]
)
def test_a_damaged_file_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    assert name in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name in refusal(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = max(write_tiny_model(tmp_path, sharded=True).glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"score.weight": np.ones((2, 64), np.float32)}, "'score.weight' has no place"),
        ({"lm_head.weight": np.ones((320, 64), np.int8)}, "I8 tensors such as lm_head.weight"),
    ],
)
def test_safetensors(folder, changes, cause):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: values for name, values in tensors.items() if values is not None}, folder / "model.safetensors")
    assert cause in refusal(folder)


def test_a_tokenizer_with_more_tokens_than_the_model(tmp_path):
    assert "320 tokens, but the model has only 300" in refusal(write_tiny_model(tmp_path, vocab_size=300))
