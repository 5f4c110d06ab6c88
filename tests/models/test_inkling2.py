"""Inkling-2-Mini: its loops, and its quantised experts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny_quantised
from tests.models.support import edit_json, load, refusal
from tests.models.test_families import matches
from tests.tiny_checkpoints import as_published
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.kernels.cpu.lowering import weight_stacks
from warmslot.kernels.reference.weights import dequantise
from warmslot.models.architecture import build_ops, kv_shape

LONGER = {"num_hidden_layers": 7, "layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid"]}
LONGER |= {"n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 6}
ALL_EXPERTS = {"n_routed_experts": 2}  # in so many layers, some token would be within a rounding of another choice


@pytest.mark.parametrize(
    "settings", [LONGER | {"loop_num_passes": 3}, {"loop_layer_index_end": 4, "conv_kernel_size": 2, "d_rel": 32}]
)
def test_variants_from_both_formats(tmp_path, settings):
    folder = write_tiny_model(tmp_path / "model", "inkling2", **settings, **ALL_EXPERTS)
    for path in folder, write_gguf(folder, tmp_path / "m.gguf", "f32"):
        assert matches(load(path).weights, folder)


def test_a_further_pass_adds_kv_and_no_weights(tmp_path):
    folder, found = as_published(write_tiny_model(tmp_path, "inkling2")), []
    for passes in 2, 5:
        loop = json.loads((folder / "config.json").read_text())["loop_config"]
        edit_json(folder / "config.json", loop_config=loop | {"num_passes": passes})
        weights = load(folder).weights
        packed, kv = {stack for op in build_ops(weights) for stack in weight_stacks(op)}, kv_shape(weights.spec)
        found.append((sum(each.nbytes for stack in packed for each in stack), len(kv.paged), len(kv.sliding)))
    assert found == [(found[0][0], 3, 3), (found[0][0], 6, 6)]


def test_experts_in_nvfp4_and_mxfp8_keep_their_values(tmp_path):
    folder, expected, groups = as_published(write_tiny_model(tmp_path, "inkling2")), {}, []
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("w13_weight", "w2_weight"))]:
        kind = "nvfp4" if "w13" in name else "mxfp8"
        parts, values = zip(*map(getattr(tiny_quantised, kind), tensors[name]), strict=True)
        stacked = {part: torch.stack([each[part] for each in parts]) for part in parts[0]}
        tensors |= {name: stacked["weight"], f"{name}_scale": stacked["weight_scale"]}
        if kind == "nvfp4":
            tensors[f"{name}_amax"] = stacked["weight_scale_2"] * 2048
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor([2048.0])
        groups.append({"tensors": [name], "weight_transform": f"{kind}_nearest"})
        expected[name] = torch.stack(values)
    save_file(tensors, path)
    (folder / "hf_quant_config.json").write_text(json.dumps({"model": {"parameter_groups": groups}}))
    matrices = load(folder).weights.matrices
    both, down = (expected[f"model.llm.layers.2.mlp.experts.{part}_weight"] for part in ("w13", "w2"))
    for part, kind, values in ("gate", "nvfp4", both[:, ::2]), ("up", "nvfp4", both[:, 1::2]), ("down", "fp8", down):
        matrix = matrices[f"blk.2.ffn_{part}_exps.weight"]
        assert matrix.type == kind and torch.equal(dequantise(matrix), values.flatten(0, 1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loop_layer_index_end": 5}, "within 4"),
        ({"n_layers_per_attn_res_block": 2}, "whole segments of 2"),
        ({"loop_layer_index_end": 4}, "does not fit 3 looped blocks"),
        ({"scoring_func": "softmax"}, "softmax"),
    ],
)
def test_refused_configurations(tmp_path, changes, cause):
    edit_json(write_tiny_model(tmp_path, "inkling2") / "config.json", **changes)
    assert cause in refusal(tmp_path)
