"""A family whose layers differ in their heads, share KV or have none, which no shipped family does yet."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.rig import make_request, prompt
from tests.engine.test_checkpoints_exact import real_rig
from tests.engine.test_offload import first_steps, on_cpu
from tests.kernels.parts import floats, random_weight
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import values_of, weights_digest, with_layers
from tests.models.test_families import DRAW, ENDS, TOKENS, logits_at_ends
from warmslot.errors import StartupError
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.loading.offload import Offload, host_layers, split_layers
from warmslot.models.architecture import build_ops, expected_tensors, kv_shape
from warmslot.models.assembly import check_spec
from warmslot.models.families import families
from warmslot.models.families.qwen3 import Qwen3
from warmslot.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, ModelWeights, RopeSpec
from warmslot.requests import SamplingParams


def attention(heads, kv_heads, size, base, **fields):
    return AttentionSpec(heads, kv_heads, size, RopeSpec(tuple(base ** -(np.arange(0, size, 2) / size))), **fields)


SPEC = ModelSpec(
    "mixed",
    (
        LayerSpec(attention(4, 2, 16, 1e4), MlpSpec(96)),
        LayerSpec(attention(2, 1, 64, 1e2, window=24, keeps_window_only=True), MlpSpec(32)),
        LayerSpec(attention(2, 2, 16, 1e4, kv_source=0), MlpSpec(96)),
        LayerSpec(attention(3, 1, 64, 1e2, window=24, kv_source=1), MlpSpec(64)),
        LayerSpec(None, MlpSpec(32)),
        LayerSpec(attention(3, 3, 32, 1e3, query_scale=0.7), None),
        LayerSpec(attention(6, 3, 32, 1e3, kv_source=5), MlpSpec(96)),
    ),
    hidden_size=64,
    vocab_size=320,
    trained_context=2048,
    norm_eps=1e-5,
)


class Mixed(Qwen3):
    architecture = "mixed"


@pytest.fixture(autouse=True)
def weights(monkeypatch):
    monkeypatch.setitem(families(), "mixed", Mixed())
    rng, needed = np.random.default_rng(0), {n: i for n, i in expected_tensors(SPEC).items() if i.is_required}
    matrices = {name: random_weight(rng, "f32", *info.shape) for name, info in needed.items() if info.is_matrix}
    vectors = {name: 1 + floats(rng, *info.shape) / 4 for name, info in needed.items() if not info.is_matrix}
    return ModelWeights(SPEC, matrices, vectors)


def plain_logits(weights, tokens):
    """The model in numpy, without the graph builder or any runner."""
    positions, kept = np.arange(len(tokens)), {}

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + SPEC.norm_eps) * weights.vectors[f"{name}.weight"]

    def linear(x, name):
        return x @ values_of(weights.matrices[f"{name}.weight"]).T

    def heads(x, name, own):
        x = linear(x, name).reshape(len(tokens), -1, own.head_size)
        if name.endswith("v"):
            return x
        first, second = np.split(norm(x, f"{name}_norm"), 2, -1)
        turned = (first + 1j * second) * np.exp(1j * positions[:, None, None] * np.array(own.rope.frequencies))
        return np.concatenate([turned.real, turned.imag], -1)

    stream = values_of(weights.matrices["token_embd.weight"])[tokens]
    for at, layer in enumerate(SPEC.layers):
        if own := layer.mixer:
            x = norm(stream, f"blk.{at}.attn_norm")
            kept[at] = kept.get(own.kv_source) or [heads(x, f"blk.{at}.attn_{part}", own) for part in "kv"]
            keys, values = (each.repeat(own.heads // own.kv_heads, 1) for each in kept[at])
            scores = np.einsum("qhc,khc->hqk", heads(x, f"blk.{at}.attn_q", own), keys)
            ages = positions[:, None] - positions
            shares = np.exp(scores * own.query_scale / own.head_size**0.5) * (ages >= 0) * (ages < (own.window or 999))
            mixed = np.einsum("hqk,khc->qhc", shares / shares.sum(-1, keepdims=True), values)
            stream = stream + linear(mixed.reshape(len(tokens), -1), f"blk.{at}.attn_output")
        if layer.ffn:
            gate, up = (linear(norm(stream, f"blk.{at}.ffn_norm"), f"blk.{at}.ffn_{part}") for part in ("gate", "up"))
            stream = stream + linear(gate / (1 + np.exp(-gate)) * up, f"blk.{at}.ffn_down")
    return linear(norm(stream, "output_norm"), "token_embd")


def test_only_the_layers_with_kv_of_their_own_have_its_tensors_and_its_memory():
    check_spec(SPEC)
    assert [layer.kv for layer in SPEC.layers] == ["full", "sliding", "shared", "shared", "none", "full", "shared"]
    assert [name for name in expected_tensors(SPEC) if "attn_v.w" in name] == [f"blk.{n}.attn_v.weight" for n in "015"]
    assert (kv_shape(SPEC).paged, kv_shape(SPEC).sliding) == (((2, 16), (3, 32)), ((1, 64),))


@pytest.mark.parametrize("swa_full", [False, True])
def test_the_kernels_and_the_reference_runner_compute_the_model(weights, swa_full):
    expected = plain_logits(weights, TOKENS)[np.array(ENDS) - 1]
    weights = replace(weights, spec=SPEC.with_attention(keeps_window_only=False)) if swa_full else weights
    assert error_of(logits_at_ends(weights), expected) < TOLERANCES["f32"]
    assert error_of(logits_at_ends(weights, ReferenceRunner), expected) < TOLERANCES["f32"]


def test_the_engine_equals_the_reference_runner_and_warm_equals_cold(weights):
    with real_rig(weights, 1) as rig, real_rig(weights, 1, per_sequence=0, batch_tokens=512) as cold:
        rig.serve(first := make_request(prompt(0, 120), 20, SamplingParams(temperature=0)))
        whole = first.prompt + rig.tokens(first)
        *op_list, sample = build_ops(weights)
        reference, outputs = (
            ReferenceRunner(op_list, kv_shape(SPEC)),
            [o for o in rig.outputs[first.id] if o.token is not None],
        )
        for (start, end), output in zip(itertools.pairwise([0, *range(120, 140)]), outputs, strict=True):
            reference.run([SequenceChunk(whole[start:end], start, [0, 1, 2], DRAW)])
            [logits] = reference.read(sample.logits, 1)
            assert output.logprob == pytest.approx(logits[output.token] - np.logaddexp.reduce(logits), abs=0.01)
        for length, least_cached in (139, 139), (119, 119), (101, 100), (51, 50):
            again = make_request([*whole[:length], 300, 301], 5)
            assert rig.serve(again).cached_tokens >= least_cached
            assert cold.serve(replace(again, cache_prompt=False)).cached_tokens == 0
            assert rig.result(again) == cold.result(again)


def test_no_split_parts_a_layer_from_the_kv_that_it_shares(weights):
    assert SPEC.split_points() == [0, 4, 5, 7]
    assert [host_layers(SPEC, gpu_layers) for gpu_layers in range(1, 8)] == [7, 5, 4, 4, 4, 4, 0]
    assert [split_layers(SPEC, 0, shares)[0].stop for shares in ((1, 9), (1, 1), (9, 1))] == [4, 4, 5]
    with pytest.raises(StartupError, match="cannot split over 3 devices"):
        split_layers(SPEC, 0, (1, 1, 1))
    with pytest.raises(ValueError, match="no stretch"):
        build_ops(weights, layers=range(2, 7))
    with on_cpu(Offload(weights, 0, 0)) as whole, on_cpu(Offload(weights, 4, 0)) as split:
        assert first_steps(split) == first_steps(whole)


@pytest.mark.parametrize("changes", [{"kv_source": 1}, {"kv_source": 2}, {"kv_source": 4}, {"window": 8}])
def test_a_layer_can_share_only_kv_that_suits_it(changes):
    with pytest.raises(StartupError, match="layer 2 can share only"):
        check_spec(with_layers(SPEC, "mixer", [2], **changes))


def test_whatever_a_later_layer_changes_is_in_the_digest(weights):
    plain = replace(SPEC, layers=SPEC.layers[:1] * 3)
    changes = [{"heads": 2}, {"kv_heads": 1}, {"head_size": 32}, {"rope": RopeSpec((1.0,) * 8)}]
    changes += [{"kv_source": 0}, {"kv_source": 1}, {"query_scale": 0.5}, {"keeps_window_only": True}]
    specs = [plain, *(with_layers(plain, "mixer", [2], **change) for change in changes)]
    specs += [with_layers(plain, "ffn", [2], size=32), replace(plain, logit_cap=3.0), replace(plain, embedding_scale=8)]
    specs += [
        replace(plain, layers=(*plain.layers[:2], replace(SPEC.layers[0], **{n: None}))) for n in ("mixer", "ffn")
    ]
    assert len({weights_digest(replace(weights, spec=spec)) for spec in specs}) == len(specs)
