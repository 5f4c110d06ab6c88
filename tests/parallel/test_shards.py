"""The ranks of a tensor-parallel model give the unsplit model's logits and blobs. Here each is a thread."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.adapters.support import write_peft
from tests.parallel.support import WIDE
from tests.tiny_models import FAMILIES, write_gguf, write_tiny_model
from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.ranks.group import Group
from warmslot.kernels.reference.comparisons.backend import random_weight, with_factors
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading.model import open_model
from warmslot.loading.parallel.shard_blobs import ShardBlobs
from warmslot.loading.parallel.shards import shard_of
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.settings import Settings

LIMITS = EngineLimits(batch_tokens=80, sequences=2, context_tokens=128, pages=3, states=2)
DRAW, TOKENS = SamplerInput(), list(range(5, 80))
STEPS = [
    [SequenceChunk(TOKENS[:30], 0, [0], adapters=[1])],
    [SequenceChunk(TOKENS[30:], 30, [0, 1], DRAW, adapters=[1]), SequenceChunk([7, 8], 0, [2], DRAW, 1)],
    [SequenceChunk([9], 75, [0, 1], DRAW, adapters=[1])],
]


def weights_of(model, **fields):
    return open_model(Settings.of(model=str(model), **fields)).weights


def run(weights, group=None):
    """Returns the logits and the hidden states, if the rank has any, and a page and a state."""
    op_list, kv, rows = build_ops(weights, hidden_states=True), kv_shape(weights.spec), []
    logits = next((op.logits for op in op_list if isinstance(op, ops.Sample)), None)
    with closing(CpuRunner(op_list, kv, LIMITS, 1, group=group)) as runner:
        if group:
            group.join(uses_nccl=False)
        for batch in STEPS:
            runner.run(batch)
            hidden = runner.fetch_states()()
            rows += [runner.read(logits, sum(bool(each.draw) for each in batch)), hidden] if logits else []
        state = runner.read_state(0, 76) if kv.has_state else b""
        return [each.tobytes() for each in rows], runner.read_rows(0, 64), state


def require_equal(weights, ranks, folder):
    """Returns how often a step has each kind of operation."""
    shards = [shard_of(weights, rank, ranks, is_on_gpu=False) for rank in range(ranks)]
    rows, page, state = run(weights)
    with ThreadPoolExecutor(ranks) as pool:
        groups = [Group(str(folder), rank, ranks) for rank in range(ranks)]
        each_rows, pages, states = zip(*pool.map(run, shards, groups), strict=True)
    assert each_rows[-1] == rows and np.isfinite(np.frombuffer(rows[-2], np.float32)).all()
    blobs = ShardBlobs(weights.spec, kv_shape(weights.spec), [kv_shape(shard.spec) for shard in shards])
    assert blobs.tokens.join(pages) == page and blobs.tokens.split(page) == list(pages)
    compared = slice(-1 if weights.spec.ngrams else 0, None)  # only the last rank's history has the tokens
    assert blobs.join_state(states, 76) == state and blobs.split_state(state, 76)[compared] == list(states[compared])
    return Counter(type(op) for op in build_ops(shards[0]))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama3", "mistral", "qwen3_next"}))
def test_each_family_on_two_ranks(tmp_path, family):
    sizes = {"intermediate_size": 128} | ({"shared_intermediate_size": 128} if family == "granite4" else {})
    found = require_equal(weights_of(write_tiny_model(tmp_path, family, **sizes)), 2, tmp_path)
    assert found[ops.SumRanks if family == "inkling2" else ops.GatherColumns]  # only its experts are dealt out


@pytest.mark.parametrize(("ranks", "sums", "gathers"), [(2, 4, 0), (4, 2, 4), (8, 0, 8)])
def test_sums_are_used_where_the_spans_allow(tmp_path, ranks, sums, gathers):
    weights = weights_of(write_tiny_model(tmp_path, "granite", **WIDE), quantize="q8_0")
    found = require_equal(weights, ranks, tmp_path)
    assert (found[ops.SumRanks], found[ops.GatherColumns], found[ops.Broadcast]) == (sums, gathers, 1)


@pytest.mark.parametrize(("ranks", "is_gguf"), [(2, True), (4, True), (8, True), (4, False), (8, False)])
def test_a_hybrid_with_experts_and_quantised_kv(tmp_path, ranks, is_gguf):
    """GGUF tiles the value heads, so a rank has the key heads of others too."""
    sizes = {"linear_num_key_heads": 4, "linear_num_value_heads": 24, "linear_value_head_dim": 64, "num_experts": 11}
    model = write_tiny_model(tmp_path, "qwen3_5_moe", **WIDE, **sizes, num_experts_per_tok=5)
    model = write_gguf(model, tmp_path / "model.gguf") if is_gguf else model
    assert require_equal(weights_of(model, kv_format=KvFormat.of("q8_0", "q4_0", 64)), ranks, tmp_path)[ops.SumRanks]


def test_eight_ranks_add_a_tree_of_eight_spans(tmp_path):
    model = write_tiny_model(tmp_path, **WIDE | {"num_attention_heads": 32, "intermediate_size": 2848})
    assert require_equal(weights_of(model), 8, tmp_path)[ops.SumRanks] == 4


def test_a_last_rank_with_fewer_outputs(tmp_path):
    model = write_tiny_model(tmp_path, "gpt_oss", hidden_size=224, intermediate_size=32)
    assert require_equal(weights_of(model), 4, tmp_path)[ops.GatherColumns]


def test_adapters(tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen3_5", **WIDE)
    adapted = weights_of(model, loras=((str(write_peft(model, tmp_path / "adapter")), 1.0),))
    assert not require_equal(adapted, 2, tmp_path)[ops.SumRanks]
    assert run(adapted) != run(weights_of(model))


@pytest.mark.parametrize(
    ("kind", "form"),
    [("q4_k", {}), ("iq2_xs", {}), ("mxfp4", {}), ("q8_0", {"has_factors": True}), ("q4_0", {"has_order": True})],
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_weight_types(tmp_path, family, kind, form):
    sizes = WIDE | {"intermediate_size": 1024, "moe_intermediate_size": 256}
    weights, rng = weights_of(write_tiny_model(tmp_path, family, **sizes)), np.random.default_rng(0)

    def like(name, matrix):
        weight = random_weight(rng, kind, matrix.rows, matrix.columns)
        weight = with_factors(rng, weight) if "has_factors" in form else weight
        orders = [rng.permutation(matrix.columns) for _ in range(6 if "_exps" in name else 1)]
        return replace(weight, read_order=lambda: np.array(orders, np.int32)) if "has_order" in form else weight

    in_blocks = {name: like(name, each) for name, each in weights.matrices.items() if name.startswith("blk.")}
    found = require_equal(replace(weights, matrices=weights.matrices | in_blocks), 2, tmp_path)
    assert bool(found[ops.GatherColumns]) == bool(form)


def test_each_rank_holds_its_share(tmp_path):
    weights = weights_of(write_tiny_model(tmp_path, **WIDE | {"intermediate_size": 2048, "num_key_value_heads": 4}))
    in_blocks = sum(each.nbytes for name, each in weights.matrices.items() if name.startswith("blk."))
    *others, last = (shard_of(weights, rank, 4, is_on_gpu=True) for rank in range(4))
    assert {sum(each.nbytes for each in shard.matrices.values()) for shard in others} == {in_blocks // 4}
    assert weights.nbytes - last.nbytes == 3 * in_blocks // 4
    assert kv_shape(last.spec).token_bytes * 4 == kv_shape(weights.spec).token_bytes


@pytest.mark.parametrize(
    ("family", "sizes", "ranks", "shape"),
    [
        ("llama", {}, 8, "4 attention heads"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}, 2, "3 KV heads"),
        ("llama", {}, 2, "an FFN of 96 columns"),
        ("llama", {}, 4, "a hidden size of 64"),
        ("qwen3_moe", {"num_attention_heads": 8, "hidden_size": 256}, 8, "6 experts"),
        ("qwen3_5", {}, 8, "4 recurrent value heads"),
    ],
)
def test_a_shape_that_does_not_divide_is_named(tmp_path, family, sizes, ranks, shape):
    with pytest.raises(StartupError, match=f"layer 0 of the model has {shape}, .* among {ranks} ranks; .* -sm layer"):
        shard_of(weights_of(write_tiny_model(tmp_path, family, **sizes)), 0, ranks, is_on_gpu=False)
