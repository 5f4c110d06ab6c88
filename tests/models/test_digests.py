"""Pages on users' disks are named after these digests, so the same files must keep loading to the same weights."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.support import contents_of, load
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.models import identity

STRAYS = {"output.weight": "q6_k", "blk.0.ffn_down.weight": "q4_1"}
CASES = {
    # name: family, the GGUF file's type or None for the folder, --quantize
    "llama3 folder": ("llama3", None, None),
    "mistral folder, quantised": ("mistral", None, "q4_0"),
    "qwen2 f16": ("qwen2", "f16", None),
    "qwen3 q8_0": ("qwen3", "q8_0", None),
    "llama q4_0 with strays": ("llama", "q4_0", None),
}
PINNED = {
    "llama3 folder": ("59cfc2f8be334386", "6d49b0c8969aaa82"),
    "mistral folder, quantised": ("94f183bbaa0be67a", "732445c48e3105af"),
    "qwen2 f16": ("031b843d236fb643", "4c55b3638cdf8171"),
    "qwen3 q8_0": ("8c42a350de3b2002", "a979937a46b08df3"),
    "llama q4_0 with strays": ("34789d0c6821e37d", "52f1436a2e2b8152"),
}


def fixed_bytes(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8).copy()


def with_q6_k_output(tensors):
    blocks = fixed_bytes("output", 320 * 210).reshape(320, 210)
    blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    tensors["output.weight"] = blocks


def fingerprints(folder, family, weight_type, quantize):
    path = write_tiny_model(folder, family, hidden_size=256)
    tensors = load_file(folder / "model.safetensors")
    for name, values in tensors.items():  # free of any library's random numbers
        tensors[name] = fixed_bytes(name, values.size).view(np.int8).reshape(values.shape) / np.float32(256)
    save_file(tensors, folder / "model.safetensors")
    if weight_type:
        strays = {"tensor_types": STRAYS, "edit": with_q6_k_output} if weight_type == "q4_0" else {}
        path = write_gguf(folder, folder / "m.gguf", weight_type, **strays)
    weights = load(path, quantize=quantize).weights
    frequencies = tuple(round(value, 9) for value in weights.config.rope_frequencies)  # pow() differs between CPUs
    digest = identity.weights_digest(replace(weights, config=replace(weights.config, rope_frequencies=frequencies)))
    loaded = hashlib.sha256(repr(sorted(contents_of(weights).items())).encode())
    return digest.hex()[:16], loaded.hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_digests_and_loaded_bytes_stay_as_they_are(tmp_path, monkeypatch, case):
    monkeypatch.setattr(identity, "version", lambda _: "0.19.0")
    assert fingerprints(tmp_path, *CASES[case]) == PINNED[case]
