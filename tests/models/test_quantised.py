"""Quantised safetensors keep their values: in every format, in every family, and from every arrangement."""

import json
import pickle
import re
import shutil
import tracemalloc
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests import tiny_quantised as formats
from tests.engine.rig import make_request, prompt
from tests.engine.test_checkpoints_exact import real_rig
from tests.logits import any_draw
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import contents_of, edit_json, load, stored_digest, weights_digest
from tests.models.test_families import expected_of, logits_at_ends
from tests.tiny_assistant import write_assistant
from tests.tiny_checkpoints import as_published
from tests.tiny_models import FAMILIES, VOCAB_SIZE, write_tiny_model
from tests.tiny_quantised import FORMATS, PROJECTIONS, write_quantised
from warmslot.kernels import ops
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.layouts import LAYOUTS
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.reference.weights import dequantise
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.assistant import read_assistant
from warmslot.models.drafter_graphs import head_ops
from warmslot.models.loaders import tensors as reading
from warmslot.models.loaders.hf.quantised import by_columns, matrix
from warmslot.models.loaders.hf.quantised.joining import with_joined_matrices
from warmslot.models.loaders.hf.safetensors_files import find_tensors
from warmslot.models.loaders.tensors import StoredWeight
from warmslot.models.reading import read_head

WITH_OUTPUT = rf"{PROJECTIONS}|lm_head"
SMALLER = {
    "qwen3_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 3}
}
STACKS = rf"{PROJECTIONS}|experts\.\w+_proj$"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family, **SMALLER.get(family, {})))


@pytest.fixture
def small_pieces(monkeypatch):
    """So that pieces end inside words, blocks, heads and experts."""
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 45 * 64)
    monkeypatch.setattr(matrix, "_PIECE_VALUES", 11 * 64)
    monkeypatch.setattr(by_columns, "_GRAIN_ROWS", 5)


def require_same_values(quantised, floats):
    assert quantised.matrices.keys() == floats.matrices.keys()
    assert sum(weight.type in LAYOUTS for weight in quantised.matrices.values()) >= 5
    for name, weight in pickle.loads(pickle.dumps(quantised)).matrices.items():
        assert torch.equal(dequantise(weight), dequantise(floats.matrices[name])), name


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def lone_matrix(folder, name, values):
    """Returns the weight that is read from the one module of a file, and the values that it should have."""
    pack, config = FORMATS[name] if isinstance(name, str) else name
    parts, expected = pack(values)
    save_file({f"m.{part}": tensor.contiguous() for part, tensor in parts.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    [tensor] = with_joined_matrices(folder, find_tensors(folder))
    tensor.require_whole_blocks()
    return StoredWeight.of(tensor, tensor.type.layout), expected


def noise(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_keeps_every_value(folder_of, tmp_path, small_pieces, name):
    """The family has experts, and fused tensors whose rows are split and regrouped."""
    folders = write_quantised(folder_of("qwen3_next"), tmp_path, *FORMATS[name], WITH_OUTPUT)
    require_same_values(*(load(folder).weights for folder in folders))


@pytest.mark.parametrize("name", FORMATS)
def test_scales_of_any_size_and_an_odd_shape(tmp_path, small_pieces, name):
    """Where the format allows, rows are far outside f16's range, and a row's groups differ by a factor of a million."""
    values = noise(37, 224)
    if FORMATS[name][0](values)[0].get("scales", values).dtype != torch.float16:
        values *= torch.logspace(-12, 7, 37)[:, None] * torch.logspace(0, -6, 7).repeat_interleave(32)
    values[:9, :32].abs_()  # these groups' zero points are 0, which GPTQ's first format stores as -1
    weight, expected = lone_matrix(tmp_path, name, values)
    assert torch.equal(dequantise(weight), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_every_value(folder_of, tmp_path, family):
    """This format has both row factors and an order of columns."""
    folders = write_quantised(folder_of(family), tmp_path, *FORMATS["packed, act-order"])
    require_same_values(*(load(folder).weights for folder in folders))


@pytest.mark.parametrize(
    "name",
    ["fp8, blocks", "fp8, tensors", "modelopt nvfp4", "int8, tensors, zero points", "packed, zero points", "nvfp4"],
)
def test_experts_that_are_stacked_and_fused_in_the_file(tmp_path, small_pieces, name):
    published = as_published(write_tiny_model(tmp_path / "original", "qwen3_5_moe"))
    folders = write_quantised(published, tmp_path, *FORMATS[name], STACKS)
    require_same_values(quantised := load(folders[0]).weights, load(folders[1]).weights)
    assert quantised.matrices["blk.0.ffn_up_exps.weight"].type in LAYOUTS


def test_stacked_experts_with_a_global_scale_for_gate_and_one_for_up(folder_of, tmp_path, small_pieces):
    def by_halves(values):
        parts, expected = zip(*map(formats.nvfp4, values.chunk(2)), strict=True)
        joined = {part: torch.cat([torch.atleast_1d(half[part]) for half in parts]) for part in parts[0]}
        return joined, torch.cat(expected)

    packs = {"gate_up_proj": by_halves, "": formats.nvfp4}
    folders = write_quantised(folder_of("gemma4_moe"), tmp_path, packs, formats.modelopt("NVFP4"), STACKS)
    assert any(t.name.endswith("gate_up_proj_scale_2") and t.shape[1:] == (2,) for t in find_tensors(folders[0]))
    require_same_values(*(load(folder).weights for folder in folders))


def test_gemma4s_experts_in_packed_stacks(folder_of, tmp_path):
    """cyankiwi/gemma-4-26B-A4B-it-AWQ-4bit has gate_up_proj_packed and gate_up_proj_scale."""
    folders = write_quantised(folder_of("gemma4_moe"), tmp_path, *FORMATS["packed"], STACKS)
    assert any(tensor.name.endswith(".experts.gate_up_proj_packed") for tensor in find_tensors(folders[0]))
    require_same_values(*(load(folder).weights for folder in folders))


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemma4s_experts_one_by_one(folder_of, tmp_path, module):
    """The NVFP4 checkpoints of RedHatAI have the first name, and those of bg-digitalservices the second."""

    def take_apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            layer, _, projection = name.partition(".experts.")
            parts = ["gate", "up"] if projection == "gate_up_proj" else ["down"]
            for part, stack in zip(parts, tensors.pop(name).chunk(len(parts), 1), strict=True):
                tensors |= {f"{layer}.{module}.{at}.{part}_proj.weight": each.clone() for at, each in enumerate(stack)}

    edit_tensors(original := shutil.copytree(folder_of("gemma4_moe"), tmp_path / "original"), take_apart)
    folders = write_quantised(original, tmp_path, *FORMATS["modelopt nvfp4"])
    require_same_values(*(load(folder).weights for folder in folders))
    assert contents_of(load(original).weights) == contents_of(load(folder_of("gemma4_moe")).weights)


def test_stacked_experts_that_are_transposed(folder_of, tmp_path, small_pieces):
    pack = partial(formats.fp8, rows=64, columns=32, name="weight_scale_inv")
    config = {"quant_method": "fp8", "weight_block_size": [64, 32]}
    folders = write_quantised(folder_of("gpt_oss"), tmp_path, pack, config, STACKS)
    require_same_values(quantised := load(folders[0]).weights, load(folders[1]).weights)
    assert quantised.matrices["blk.0.ffn_down_exps.weight"].type == "fp8"


def test_an_mtp_head_whose_joint_projection_is_quantised_too(tmp_path):
    published = as_published(write_tiny_model(tmp_path / "original", "qwen3_5_moe"))
    folders = write_quantised(published, tmp_path, *FORMATS["packed, zero points"], rf"{PROJECTIONS}|mtp\.fc")
    heads = [read_head(folder, load(folder).weights, None) for folder in folders]
    require_same_values(*heads)
    halves = [[op.weights[0] for op in head_ops(head).ops if isinstance(op, ops.Matmul)][:2] for head in heads]
    for half, expected in zip(*halves, strict=True):
        assert half.has_factors and torch.equal(dequantise(half), dequantise(expected))


def test_a_separate_drafter(folder_of, tmp_path):
    clusters = {"use_ordered_embeddings": True, "num_centroids": 10, "centroid_intermediate_top_k": 3}
    original = write_assistant(tmp_path / "original", target := folder_of("gemma4"), **clusters)
    folders = write_quantised(original, tmp_path, *FORMATS["fp8, channels"])
    require_same_values(*(read_assistant(folder, load(target).weights, None) for folder in folders))


def test_config_groups_of_several_kinds(original, tmp_path):
    """Only their targets tell the two kinds of channels apart."""
    packs = {"q_proj": partial(formats.packed, bits=8, group=0), "k_proj": partial(formats.packed, group=0)}
    packs |= {"v_proj": partial(formats.packed, symmetric=False), "o_proj": partial(formats.fp8, rows=1)}
    packs |= {"embed": partial(formats.packed, bits=8), "": partial(formats.nvfp4, divides=True)}
    groups = [
        formats.group_of(),
        formats.group_of([r"re:.*\.0\..*q_proj$", "model.layers.1.self_attn.q_proj"], num_bits=8),
        formats.group_of(["re:.*v_proj"], group_size=32, symmetric=False),
        formats.group_of(["re:.*o_proj"], num_bits=8, type="float") | {"format": "float-quantized"},
        formats.group_of(["Embedding"], num_bits=8, group_size=32),
        formats.group_of(["re:.*mlp.*"], type="float", group_size=16) | {"format": "nvfp4-pack-quantized"},
    ]
    config = formats.compressed("mixed-precision") | {"config_groups": dict(enumerate(groups))}
    folders = write_quantised(original, tmp_path, packs, config, rf"{PROJECTIONS}|embed_tokens")
    require_same_values(weights := load(folders[0]).weights, load(folders[1]).weights)
    assert {each.type for each in weights.matrices.values()} == {"q8_0", "q4_0", "q4_z", "fp8", "nvfp4", "f32"}


def test_gptq_modules_with_settings_of_their_own(original, tmp_path):
    packs = {"down": partial(formats.gptq, bits=8, group=64, symmetric=False), "": formats.gptq}
    dynamic = {r"+:.*down_proj": {"bits": 8, "group_size": 64, "sym": False}, "-:.*o_proj": {}}
    folders = write_quantised(original, tmp_path, packs, formats.gptq_config(dynamic=dynamic), r"[^o]_proj\.weight")
    require_same_values(*(load(folder).weights for folder in folders))


def test_the_biases_that_autogptq_gives_to_experts(folder_of, tmp_path):
    def with_bias(values):
        parts, expected = formats.gptq(values)
        return parts | {"bias": torch.zeros(len(values), dtype=torch.float16)}, expected

    folders = write_quantised(folder_of("qwen3_moe"), tmp_path, with_bias, formats.gptq_config())
    require_same_values(*(load(folder).weights for folder in folders))


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq, act-order", "quantize_config.json", {"bits": 4, "group_size": 64}),
    ],
)
def test_settings_in_a_file_of_their_own(original, tmp_path, name, file, content):
    quantised, floats = write_quantised(original, tmp_path, *FORMATS[name])
    edit_json(quantised / "config.json", remove=["quantization_config"])
    (quantised / file).write_text("\ufeff" + json.dumps(content))
    require_same_values(load(quantised).weights, load(floats).weights)


@pytest.mark.parametrize("name", ["gptq, act-order", "awq", "packed, zero points", "fp8, blocks", "nvfp4"])
def test_the_digests_cover_every_tensor_that_a_value_depends_on(folder_of, tmp_path, name):
    folder, _ = write_quantised(folder_of("qwen3_next"), tmp_path, *FORMATS[name])
    digests = [(stored_digest(weights := load(folder).weights), weights_digest(weights))]
    for tensor in (replace(each, modified_ns=0) for each in find_tensors(folder)):
        if re.search(r"layers\.0\..*(in_proj_qkvz|experts\.2\.up_proj)\.(?!input|weight_shape)", tensor.name):
            with (folder / "model.safetensors").open("r+b") as file:
                file.seek(tensor.offset + tensor.nbytes - 1)
                file.write(bytes([tensor.read_rows(0, tensor.rows)[-1, -1] ^ 1]))
            digests.append((stored_digest(weights := load(folder).weights), weights_digest(weights)))
    assert len(digests) >= 5 and all(len(set(each)) == len(digests) for each in zip(*digests, strict=True))


def test_the_digests_cover_the_convention_of_the_zero_points(original, tmp_path):
    folder, _ = write_quantised(original, tmp_path, *FORMATS["gptq, cut groups"])
    before, config = stored_digest(load(folder).weights), FORMATS["gptq, cut groups"][1]
    edit_json(folder / "config.json", quantization_config=config | {"checkpoint_format": "gptq_v2"})
    assert stored_digest(load(folder).weights) != before


@pytest.mark.parametrize("name", ["gptq, act-order", "awq", "packed", "fp8, blocks", "nvfp4"])
def test_reading_holds_little_beside_the_matrix(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 1 << 14)
    monkeypatch.setattr(reading, "_UNPACKING_THREADS", 1)
    monkeypatch.setattr(by_columns, "_GRAIN_ROWS", 64)
    weight, _ = lone_matrix(tmp_path, name, noise(4096, 256))
    tracemalloc.start()
    weight.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weight.nbytes * 0.99 < peak < 1.4 * weight.nbytes


RUN = ["gptq, act-order", "packed, zero points", "awq 8, bf16", "fp8, blocks", "modelopt nvfp4"]


@pytest.mark.parametrize("name", RUN)
def test_the_logits_are_those_of_transformers_on_the_same_values(original, tmp_path, name):
    """FP8 leaves the input in floats, so it is held to their tolerance."""
    pattern = WITH_OUTPUT if "act-order" in name else rf"{WITH_OUTPUT}|embed_tokens"
    quantised, floats = write_quantised(original, tmp_path, *FORMATS[name], pattern)
    error = error_of(logits_at_ends(load(quantised).weights), expected_of(floats))
    assert error < TOLERANCES["f32" if "fp8" in name else "q4_0"]


@pytest.mark.parametrize("name", ["gptq, act-order", "fp8, blocks", "modelopt nvfp4"])
def test_warm_and_batched_equals_cold(folder_of, tmp_path, name):
    weights = load(write_quantised(folder_of("qwen3_next"), tmp_path, *FORMATS[name])[0]).weights
    first = make_request(prompt(0, 140), 6)
    later = [make_request(first.prompt[:length] + prompt(length, 9), 6) for length in (101, 140)]
    with real_rig(weights, 1) as warm, real_rig(weights, 1, per_sequence=0, batch_tokens=512) as cold:
        warm.serve(first)
        before = warm.computed_tokens
        warm.run(*later)
        assert warm.computed_tokens - before < 130
        for request in later:
            cold.serve(alone := replace(request, cache_prompt=False))
            assert warm.result(request) == cold.result(alone)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUN)
def test_the_logits_on_a_gpu(tmp_path, name):
    original = write_tiny_model(tmp_path / "original", "qwen3_moe", num_hidden_layers=1, num_experts=3)
    logits = []
    for folder in write_quantised(original, tmp_path, *FORMATS[name]):
        *op_list, sample = build_ops(weights := load(folder).weights)
        kv = kv_shape(weights.spec)
        with closing(
            ReferenceRunner(op_list, kv) if logits else CudaRunner(op_list, kv, EngineLimits(2, 1, 64, 1))
        ) as runner:
            runner.run([SequenceChunk([7, 300], 0, [0], any_draw(VOCAB_SIZE))])
            logits.append(runner.read(sample.logits, 1))
    assert error_of(*logits) < TOLERANCES["f16"]
