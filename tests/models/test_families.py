"""Hybrid, expert and window models: from every arrangement of their files, and in parts, against transformers."""

import json
import pickle
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.logits import any_draw
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import contents_of, edit_json, load, refusal, weights_digest, with_layers
from tests.tiny_models import FAMILIES, PLAIN_FAMILIES, VOCAB_SIZE, write_gguf, write_tiny_model
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.reference.weights import dequantise
from warmslot.models.architecture import active_block_weights, build_ops, kv_shape
from warmslot.models.loaders import tensors as reading

LAYERED = [family for family in FAMILIES if family not in PLAIN_FAMILIES]
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 100).tolist()
ENDS = [1, 2, 9, 24, 25, 26, 57, 58, 70, 99, 100]  # of the steps
PAGES, DRAW = list(range(pages_for(len(TOKENS)))), any_draw(VOCAB_SIZE)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda family: shutil.copytree(folder_of(family), tmp_path / family)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces end inside heads and experts."""
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 45 * 64)


def on_cpu(op_list, kv):
    return CpuRunner(op_list, kv, EngineLimits(32, 1, len(TOKENS), len(PAGES), states=1), 1)


def logits_at_ends(weights, backend=on_cpu, coordinates=None):
    *op_list, sample = build_ops(weights)
    logits = []
    with closing(backend(op_list, kv_shape(weights.spec))) as runner:
        for start, end in pairwise([0, *ENDS]):
            places = None if coordinates is None else coordinates[start:end]
            runner.run([SequenceChunk(TOKENS[start:end], start, PAGES, DRAW, coordinates=places)])
            logits.append(runner.read(sample.logits, 1))
    return np.concatenate(logits)


@cache
def expected_of(folder):
    return reference_logits(folder, TOKENS)[np.array(ENDS) - 1]


def matches(weights, folder, backend=on_cpu):
    return error_of(logits_at_ends(weights, backend), expected_of(folder)) < TOLERANCES["f32"]


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("backend", [on_cpu, ReferenceRunner])
@pytest.mark.parametrize("family", LAYERED)
def test_every_family_from_both_formats(folder_of, tmp_path, family, backend):
    folder = folder_of(family)
    for path in (folder, write_gguf(folder, tmp_path / "m.gguf", "f32")):
        assert matches(pickle.loads(pickle.dumps(load(path).weights)), folder, backend)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "dtype": "bfloat16", "sharded": True}),
        ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 1.2, "dtype": "bfloat16"}),
        ("qwen3_5", {"attention_bias": True, "tied": True, "linear_value_head_dim": 48, "linear_conv_kernel_dim": 3}),
        ("qwen3_5", {"layer_types": None, "num_hidden_layers": 5, "linear_num_value_heads": 2}),
    ],
)
def test_variants(tmp_path, family, settings):
    folder = write_tiny_model(tmp_path, family, **settings)
    if "layer_types" in settings:
        edit_json(folder / "config.json", remove=["layer_types"])
    assert matches(load(folder).weights, folder)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_5", lambda spec: with_layers(spec, "mixer", (0, 2), is_tiled=True)),
        ("qwen3_moe", lambda spec: with_layers(spec, "ffn", (0, 1), renormalises=False)),
        ("gpt_oss", lambda spec: with_layers(spec, "mixer", (0, 2), window=25)),
    ],
)
def test_a_small_change_shows_in_the_logits_and_the_digest(folder_of, family, change):
    weights = load(folder_of(family)).weights
    changed = replace(weights, spec=change(weights.spec))
    assert not matches(changed, folder_of(family))
    assert weights_digest(changed) != weights_digest(weights)


def test_window_layers_keep_only_their_window_unless_swa_full(folder_of):
    folder = folder_of("gpt_oss")
    rings, full = load(folder).weights, load(folder, swa_full=True).weights
    shapes = [kv_shape(weights.spec) for weights in (rings, full, load(folder_of("mistral")).weights)]
    assert [(len(kv.paged), len(kv.sliding), kv.window) for kv in shapes] == [(2, 2, 24), (4, 0, 0), (1, 2, 24)]
    assert matches(full, folder)
    assert weights_digest(rings) != weights_digest(full)


def test_rope_follows_an_images_axes(folder_of):
    folder = folder_of("qwen3_5")
    coordinates = np.random.default_rng(0).integers(0, 50, (len(TOKENS), 3), np.int32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS]), position_ids=torch.tensor(coordinates.T[:, None]).long()).logits[0]
    found = logits_at_ends(load(folder).weights, coordinates=coordinates)
    assert error_of(found, expected.numpy()[np.array(ENDS) - 1]) < TOLERANCES["f32"]
    assert error_of(found, expected_of(folder)) > 10 * TOLERANCES["f32"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss", "gemma3"])
def test_the_parts_of_a_model_compute_the_bits_of_the_whole(folder_of, family):
    weights = load(folder_of(family)).weights
    count = len(weights.spec.layers)

    def through(*cuts):
        rows = None
        for layers in (range(start, stop) for start, stop in pairwise([0, *cuts, count])):
            op_list = build_ops(weights, layers=layers, hidden_states=True)
            inserted = None if rows is None else Inserted(np.arange(30, dtype=np.int32), rows)
            is_last = layers.stop == count
            with closing(on_cpu(op_list, kv_shape(weights.spec, layers))) as runner:
                runner.run([SequenceChunk(TOKENS[:30], 0, PAGES, DRAW if is_last else None, inserted=inserted)])
                if is_last:
                    rows = runner.read(op_list[-2].logits, 1).tobytes(), runner.fetch_states()()[:30].tobytes()
                else:
                    rows = runner.read(op_list[0].out, 30)
        return rows

    assert through() == through(count // 2) == through(*range(1, count))
    for layers in (range(1, 1), range(count + 1), range(0, count, 2)):
        with pytest.raises(ValueError, match="no stretch"):
            build_ops(weights, layers=layers)


def test_which_experts_stay_on_the_host_and_how_many_weights_a_token_uses(folder_of):
    weights = load(folder_of("gpt_oss")).weights
    op_list = build_ops(weights, host_expert_layers=3, layers=range(1, 4))
    assert [op.on_host for op in op_list if isinstance(op, ops.Experts)] == [True, True, False]
    assert active_block_weights(weights) == 4 * 64 * ((4 + 2 + 2 + 4) * 32 + 6 + 2 * 3 * 96)


def test_quantising_spares_routers_and_decay_rates(folder_of):
    weights = load(folder_of("qwen3_5_moe"), quantize="q8_0").weights
    spared = {name.split(".")[-2] for name, matrix in weights.matrices.items() if matrix.type != "q8_0"}
    assert spared == {"ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta"}
    found, expected = logits_at_ends(weights), reference_logits(folder_of("qwen3_5_moe"), TOKENS, "q8_0")
    errors = [error_of(found[at : at + 1], expected[end - 1 : end]) for at, end in enumerate(ENDS)]
    assert np.median(errors) < TOLERANCES["q8_0"]  # a tipped rounding can make a token choose other experts


def test_experts_load_alike_fused_or_one_by_one(folder_of, copy_of):
    def fuse(tensors):
        for stem in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                np.stack([tensors.pop(f"{stem}.{expert}.{part}_proj.weight") for expert in range(6)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], 1), f"{stem}.down_proj": down}

    edit_tensors(folder := copy_of("qwen3_moe"), fuse)
    fused, apart = load(folder).weights, load(folder_of("qwen3_moe")).weights
    assert contents_of(fused) == contents_of(apart)
    assert weights_digest(fused) == weights_digest(apart)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_moe"])
def test_fused_gguf_tensors_and_draft_heads_change_nothing(folder_of, tmp_path, family):
    fusions = {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
        "attn_qkv": ["attn_q", "attn_k", "attn_v"],
        "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
    }

    def fuse(tensors):
        for name in list(tensors):
            for whole, parts in fusions.items():
                names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
                if f".{parts[0]}." in name and set(names) <= tensors.keys():
                    axis = int("exps" in name)
                    tensors[name.replace(parts[0], whole)] = np.concatenate([tensors.pop(n) for n in names], axis)
            if "gate_inp_shexp" in name:  # older files have a vector
                tensors[name] = tensors[name][0]
        tensors[f"blk.{len(config.layers)}.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)

    plain = load(write_gguf(folder_of(family), tmp_path / "plain.gguf", "q8_0")).weights
    config = plain.spec
    keys = {
        f"{config.architecture}.block_count": len(config.layers) + 1,
        f"{config.architecture}.nextn_predict_layers": 1,
    }
    fused = load(write_gguf(folder_of(family), tmp_path / "fused.gguf", "q8_0", metadata=keys, edit=fuse)).weights
    assert (fused.spec, contents_of(fused)) == (config, contents_of(plain))


def test_gpt_oss_in_mxfp4(copy_of):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng, expected = np.random.default_rng(0), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
            count, columns, rows = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = rng.integers(0, 256, (count, rows, columns // 32, 16), np.uint8)
            scales = tensors[f"{name}_scales"] = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
            expected[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().mT

    edit_tensors(folder := copy_of("gpt_oss"), pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    matrices = load(folder, quantize="q8_0").weights.matrices
    both, down = (expected[f"model.layers.3.mlp.experts.{part}_proj"] for part in ("gate_up", "down"))
    for part, values in {"gate": both[:, ::2], "up": both[:, 1::2], "down": down}.items():
        assert torch.equal(dequantise(matrices[f"blk.3.ffn_{part}_exps.weight"]), values.flatten(0, 1))
    assert {matrix.type for name, matrix in matrices.items() if "exps" in name} == {"mxfp4"}
    assert matrices["blk.0.attn_q.weight"].type == "q8_0"

    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    assert "layers.1.mlp.experts.down_proj_blocks must be U8, with U8 scales" in refusal(folder)


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix", "others"),
    [
        ("qwen3_5", "qwen3_5", "language_model", ["model.visual.pos_embed.weight", "mtp.fc.weight"]),
        ("qwen3_5_moe", "qwen3_5_moe", "language_model", ["mtp.layers.0.mlp.experts.3.up_proj.weight"]),
        ("llama", "idefics3", "text_model", ["model.vision_model.post_layernorm.bias", "model.connector.proj.weight"]),
    ],
)
def test_the_text_half_of_a_vision_model(folder_of, copy_of, family, wrapper, prefix, others):
    def wrap(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", f"model.{prefix}.", 1)] = tensors.pop(name)
        tensors |= dict.fromkeys(others, np.ones((2, 2), np.float32))

    edit_tensors(folder := copy_of(family), wrap)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'of the processor' }}"}))
    edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    model = load(folder, uses_vision=False)
    assert weights_digest(model.weights) == weights_digest(load(folder_of(family)).weights)
    assert model.template.render([]) == "of the processor"


def test_keys_that_published_files_lack_have_the_published_models_values(tmp_path, folder_of):
    def config_of(folder, *lacking):
        return load(write_gguf(folder, tmp_path / "m.gguf", metadata=dict.fromkeys(lacking))).weights.spec

    gpt_oss, hybrid = folder_of("gpt_oss"), write_tiny_model(tmp_path / "hybrid", "qwen3_5", layer_types=None)
    assert config_of(gpt_oss, "gpt-oss.rope.scaling.yarn_truncate") == config_of(gpt_oss)
    assert config_of(hybrid, "qwen35.attention.recurrent_layers").layers_with("recurrent") == [0, 1, 2]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "cannot use 7 of 6 experts"),
        ("qwen3_moe", {"moe_intermediate_size": 40}, "size of an expert is 40"),
        ("qwen3_moe", {"moe_intermediate_size": None}, "has no moe_intermediate_size"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "number of value heads is 4"),
        ("qwen3_5", {"linear_conv_kernel_dim": 5}, "conv1d.weight has shape"),
        ("qwen3_5", {"num_attention_heads": 2}, "q_proj.weight has shape (512, 64)"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "without a layer of attention"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "'sliding_attention' is not supported"),
        ("qwen3_5", {"rope_parameters": {"mrope_interleaved": False}}, "must interleave three axes"),
        ("qwen3_5", {"rope_parameters": {"mrope_section": []}}, "must interleave three axes"),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 0.125}}, "rotated part of a head is 8"),
        ("qwen3_5", {"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported"),
        ("gpt_oss", {"intermediate_size": 64}, "but the configuration implies"),
    ],
)
def test_refused_configurations(copy_of, family, changes, cause):
    edit_json((folder := copy_of(family)) / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("family", "metadata", "cause"),
    [
        ("qwen3_5", {"qwen35.ssm.state_size": None}, "ssm.state_size"),
        ("qwen3_5", {"qwen35.attention.recurrent_layers": [True]}, "types of 1 layers, and there are 4"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": 4}, "4 are draft heads"),
        ("qwen3_5", {"qwen35.rope.dimension_sections": [2, 2, 2, 2]}, "three axes"),
        ("qwen3_moe", {"qwen3moe.expert_count": 8}, "but the configuration implies"),
        ("gpt_oss", {"gpt-oss.attention.sliding_window": None}, "sliding_window"),
    ],
)
def test_refused_metadata(folder_of, tmp_path, family, metadata, cause):
    assert cause in refusal(write_gguf(folder_of(family), tmp_path / "m.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("expert", "values", "cause"),
    [(2, None, "expert 2 of"), (5, None, "has shape (5, 32, 64)"), (3, np.ones((32, 64), np.float16), "experts.3.")],
)
def test_a_missing_or_odd_expert_is_named(copy_of, expert, values, cause):
    name = f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    edit_tensors(folder := copy_of("qwen3_moe"), lambda t: t.pop(name) if values is None else t.update({name: values}))
    assert cause in refusal(folder)


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek3", "nemotron3", "granite4_h"])
def test_the_shared_expert_runs_while_the_host_has_the_others(folder_of, family):
    weights = load(folder_of(family)).weights
    op_list = build_ops(weights, host_expert_layers=len(weights.spec.layers))
    sent, awaited = ([at for at, op in enumerate(op_list) if type(op) is of] for of in (ops.SendToHost, ops.Experts))
    between = [op for start, end in zip(sent, awaited, strict=True) for op in op_list[start:end]]
    multiplied = {id(weight) for op in between if isinstance(op, ops.Matmul) for weight in op.weights}
    shared = {id(matrix) for name, matrix in weights.matrices.items() if "_shexp" in name}
    assert shared and multiplied == shared
