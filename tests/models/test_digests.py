"""Users' pages and slot files hold these digests, so the same files must keep the same ones."""

import hashlib
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.support import contents_of, edit_json, load, weights_digest
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.batch.provenance import describe
from warmslot.cache.hashes import Identity
from warmslot.models import identity, quant
from warmslot.settings import Settings

STRAYS = {"output.weight": "q6_k", "blk.0.ffn_down.weight": "q4_1"}
OTHER_TYPES = ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "Q5_1", "Q4_1", "IQ4_XS", "IQ4_NL", "MXFP4")
CASES = {
    # name: family, the GGUF file's type or None for the folder, --quantize
    "llama3 folder": ("llama3", None, None),
    "mistral folder, quantised": ("mistral", None, "q4_0"),
    "qwen2 f16": ("qwen2", "f16", None),
    "qwen3 q8_0": ("qwen3", "q8_0", None),
    "llama q4_0 with strays": ("llama", "q4_0", None),
    "llama q5_0": ("llama", "q5_0", None),
    "llama of mixed types": ("llama", "mixed", None),
}
RELEASED = {
    # name: the digest in slot files of versions 1 and 2, which gguf 0.19.0 was installed for, and that of the bytes
    # that were loaded, unless that release converted them to layouts which are gone
    "llama3 folder": ("59cfc2f8be334386", "6d49b0c8969aaa82"),
    "mistral folder, quantised": ("94f183bbaa0be67a", "732445c48e3105af"),
    "qwen2 f16": ("031b843d236fb643", "4c55b3638cdf8171"),
    "qwen3 q8_0": ("8c42a350de3b2002", "a979937a46b08df3"),
    "llama q4_0 with strays": ("34789d0c6821e37d", None),
    "llama q5_0": ("b519494421c3872e", None),
    "llama of mixed types": ("0c7f7eccda55f228", None),
}
STORED = {
    "llama3 folder": "ce45682671833ddc",
    "mistral folder, quantised": "89641319805b0518",
    "qwen2 f16": "adaff3e3cb587bdb",
    "qwen3 q8_0": "d538805371690a49",
    "llama q4_0 with strays": "2669f1724e6eabc5",
    "llama q5_0": "8ea2185171b7331a",
    "llama of mixed types": "c950a772f548bd38",
}
LAYERED = {
    # (family, the GGUF file's type or None for the folder): the digest in its pages, and a batch result's "config"
    ("llama", "iq4_nl"): ("9627a1904efa6639", "3c2f70f27d28ce61"),
    ("mistral", None): ("a714293e1ac6e2f8", "e113facb63409c0b"),
    ("qwen3_moe", None): ("a8f64056abe77903", "3f2c8b3b5aafc5f2"),
    ("qwen3_moe", "f16"): ("be7e257d71795725", "3f2c8b3b5aafc5f2"),
    ("qwen3_5", None): ("3430b2d61f13ba0b", "30cb94c5c4e7e2b2"),
    ("qwen3_5", "f16"): ("025de11631b6d4c5", "63ae032ff0447a78"),
    ("qwen3_5_moe", None): ("6a0df9c72a3f4a31", "3958db4f344a392a"),
    ("qwen3_5_moe", "f16"): ("cb29038cc93eb55d", "b77a341256356d48"),
    ("gpt_oss", None): ("970a564d026d1e4a", "60bf9dc8fcac6bb0"),
    ("gpt_oss", "mxfp4"): ("0d674d2a4f37ac9a", "60bf9dc8fcac6bb0"),
}


def fixed_bytes(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8).copy()


def with_q6_k_output(tensors):
    blocks = fixed_bytes("output", 320 * 210).reshape(320, 210)
    blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    tensors["output.weight"] = blocks


def write_mixed(folder):
    names = [
        f"blk.{at}.{part}.weight" for at in (0, 1) for part in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
    ]
    types = dict(zip(names, OTHER_TYPES, strict=True))

    def mix(tensors):
        for name, kind in types.items():
            shape = gguf.quant_shape_to_byte_shape(tensors[name].shape, gguf.GGMLQuantizationType[kind])
            tensors[name] = fixed_bytes(name, shape[0] * shape[1]).reshape(shape)

    return write_gguf(folder, folder / "m.gguf", "f16", tensor_types=types, edit=mix)


def write_case(folder, family, weight_type):
    path = write_tiny_model(folder, family, hidden_size=256)
    tensors = load_file(folder / "model.safetensors")
    for name, values in tensors.items():  # free of any library's random numbers
        tensors[name] = fixed_bytes(name, values.size).view(np.int8).reshape(values.shape) / np.float32(256)
        if name.endswith("A_log"):  # exp() of anything else differs between CPUs
            tensors[name] = np.zeros_like(values)
    save_file(tensors, folder / "model.safetensors")
    if weight_type == "mixed":
        return write_mixed(folder)
    if weight_type:
        strays = {"tensor_types": STRAYS, "edit": with_q6_k_output} if weight_type in ("q4_0", "q5_0") else {}
        path = write_gguf(folder, folder / "m.gguf", weight_type, **strays)
    return path


def weights_of(path, **settings):
    """Under these settings, only a family that asks for the window cache gets it."""
    weights = load(path, **{"context_tokens": 256} | settings).weights
    [rope] = {attention.rope for attention in weights.spec.attention.values()}
    frequencies = tuple(round(value, 9) for value in rope.frequencies)  # pow() differs between CPUs
    return replace(weights, spec=weights.spec.with_attention(rope=replace(rope, frequencies=frequencies)))


def identity_of(path, **settings):
    digests = identity.Digests(weights_of(path, **settings))
    return Identity(digests.loaded(), b"numerics", digests.stored(), digests.in_old_slot_files())


def upgrade(monkeypatch):
    monkeypatch.setattr(identity, "version", lambda _: "99.0")
    monkeypatch.setattr(quant, "VERSION", 99)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: write_case(tmp_path_factory.mktemp("model"), *case[:2]) for name, case in CASES.items()}


@pytest.mark.parametrize("case", [case for case in CASES if RELEASED[case][1]])
def test_the_same_files_load_to_the_same_bytes_and_find_their_pages(paths, case):
    weights, (digest, loaded) = weights_of(paths[case], quantize=CASES[case][2]), RELEASED[case]
    assert hashlib.sha256(repr(sorted(contents_of(weights).items())).encode()).hexdigest().startswith(loaded)
    is_converted_otherwise = bool(CASES[case][2]) and identity.version("gguf") != "0.19.0"
    assert weights_digest(weights).hex().startswith(digest) != is_converted_otherwise


@pytest.mark.parametrize("case", [case for case in CASES if not RELEASED[case][1]])
def test_pages_of_weights_that_were_converted_otherwise_are_not_found(paths, case):
    assert not weights_digest(weights_of(paths[case])).hex().startswith(RELEASED[case][0])


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_slot_files_of_every_version_know_their_model_and_no_other(paths, monkeypatch, case, is_upgraded):
    if is_upgraded:
        upgrade(monkeypatch)
    server = identity_of(paths[case])
    assert server.stored.hex()[:16] == STORED[case]
    old_digests = {digest.hex()[:16] for digest in server.old_weights}
    assert [name for name, (digest, _) in RELEASED.items() if digest in old_digests] == [case]


def test_old_slot_files_know_a_model_whose_window_layers_are_no_longer_whole(paths):
    server = identity_of(paths[case := "mistral folder, quantised"], context_tokens=2048)
    assert server.weights != identity_of(paths[case]).weights
    assert server.stored.hex().startswith(STORED[case])
    assert RELEASED[case][0] in {digest.hex()[:16] for digest in server.old_weights}


def test_another_conversion_of_the_same_tensors_is_the_same_model_with_other_pages(tmp_path, monkeypatch):
    folder = write_case(tmp_path, "gpt_oss", None)
    variants = [identity_of(folder, **settings) for settings in ({}, {"quantize": "q8_0"}, {"swa_full": True})]
    upgrade(monkeypatch)
    variants.append(identity_of(folder, quantize="q8_0"))
    edit_json(folder / "config.json", rms_norm_eps=1e-3)
    variants.append(identity_of(folder))
    assert len({variant.namespace(b"") for variant in variants}) == len(variants)
    assert all(server.is_model_of(saved) for server in variants for saved in variants)


def digests_of(path, **settings):
    made_by = describe(load(path, **settings), Settings.of(**settings))["chat"]
    return weights_digest(weights_of(path, **settings)).hex()[:16], made_by.recipe["config"]


@pytest.mark.parametrize(("family", "weight_type"), LAYERED)
def test_every_family_and_layout_keeps_its_pages_and_its_batch_results(tmp_path, family, weight_type):
    path = write_case(tmp_path, family, weight_type)
    assert digests_of(path) == LAYERED[family, weight_type]
    assert digests_of(path, swa_full=True)[1] == LAYERED[family, weight_type][1]
