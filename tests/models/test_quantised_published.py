"""Quantised checkpoints as they are published: their settings, their tensors, and their size in memory.

The settings are those of the named repositories, with the long lists of modules cut short.
"""

import json
import math
import re
from functools import cache, partial

import pytest
import torch
import transformers

from tests import tiny_quantised as formats
from tests.models.test_published import zeros  # noqa: F401 - a fixture
from warmslot.models.assembly import assemble
from warmslot.models.loaders.hf.quantised.joining import with_joined_matrices
from warmslot.models.loaders.hf.safetensors_files import described_tensor
from warmslot.models.reading import arranged_hf, read_config

# ruff: noqa: F811

AWQ = {  # Qwen2.5's AWQ repositories
    "bits": 4,
    "group_size": 128,
    "modules_to_not_convert": None,
    "quant_method": "awq",
    "version": "gemm",
    "zero_point": True,
}
GPTQ = {  # Qwen/Qwen3.5-35B-A3B-GPTQ-Int4
    "bits": 4,
    "group_size": 128,
    "damp_percent": 0.01,
    "desc_act": False,
    "static_groups": False,
    "sym": True,
    "true_sequential": True,
    "quant_method": "gptq",
    "dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}},
    "modules_to_not_convert": [],
}
OLD_GPTQ = {  # the quantize_config.json of TheBloke/Wizard-Vicuna-30B-Uncensored-GPTQ, in 8 bits
    "bits": 8,
    "group_size": -1,
    "damp_percent": 0.01,
    "desc_act": True,
    "sym": True,
    "true_sequential": True,
    "model_name_or_path": None,
    "model_file_base_name": None,
}
FP8 = {  # Qwen/Qwen3-30B-A3B-FP8
    "activation_scheme": "dynamic",
    "modules_to_not_convert": ["lm_head", "model.layers.0.input_layernorm", "model.layers.0.mlp.gate"],
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
MODELOPT_FP8 = {  # the hf_quant_config.json of nvidia/Llama-3.1-70B-Instruct-FP8
    "producer": {"name": "modelopt", "version": "0.23.0"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
}
NVFP4 = {  # the hf_quant_config.json of nvidia/Qwen3-235B-A22B-NVFP4
    "producer": {"name": "modelopt", "version": "0.33.0"},
    "quantization": {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "group_size": 16,
        "exclude_modules": ["model.layers.0.mlp.gate"],
    },
}
_INT4 = {"actorder": None, "block_structure": None, "dynamic": False, "group_size": 32, "num_bits": 4}
_INT4 |= {"observer": "minmax", "observer_kwargs": {}, "strategy": "group", "symmetric": True, "type": "int"}
PACKED = {  # moonshotai/Kimi-K2.5
    "config_groups": {
        "group_0": {"input_activations": None, "output_activations": None, "targets": ["Linear"], "weights": _INT4}
    },
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
    "kv_cache_scheme": None,
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
}

QWEN25_AWQ_LAYER = {  # the shapes of qweight, qzeros and scales in Qwen/Qwen2.5-0.5B-Instruct-AWQ
    "mlp.down_proj": [(4864, 112), (38, 112), (38, 896)],
    "mlp.gate_proj": [(896, 608), (7, 608), (7, 4864)],
    "mlp.up_proj": [(896, 608), (7, 608), (7, 4864)],
    "self_attn.k_proj": [(896, 16), (7, 16), (7, 128)],
    "self_attn.o_proj": [(896, 112), (7, 112), (7, 896)],
    "self_attn.q_proj": [(896, 112), (7, 112), (7, 896)],
    "self_attn.v_proj": [(896, 16), (7, 16), (7, 128)],
}
DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3"}
DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8"}


@cache
def shapes_of(model_type, **sizes):
    """Returns the configuration and the shapes of a model of one layer, with a matrix for each expert."""
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    for name in [name for name in tensors if ".experts." in name]:
        stem, _, projection = name.rpartition(".")
        parts = ["gate", "up"] if projection == "gate_up_proj" else ["down"]
        for part, stack in zip(parts, tensors.pop(name).chunk(len(parts), 1), strict=True):
            tensors |= {f"{stem}.{expert}.{part}_proj.weight": stack[0] for expert in range(len(stack))}
    return config, {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def weights_of(folder, stored):
    _, spec = read_config(folder)
    return assemble(spec, arranged_hf(spec, with_joined_matrices(folder, stored)), None)


def test_the_tensors_of_a_published_awq_layer(tmp_path, zeros):
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config, shapes = shapes_of("qwen2", **sizes)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": AWQ}))
    stored = [described_tensor(n, zeros, "F16", shape) for n, shape in shapes.items() if "proj.weight" not in n]
    for module, own in QWEN25_AWQ_LAYER.items():
        for part, dtype, shape in zip(("qweight", "qzeros", "scales"), ("I32", "I32", "F16"), own, strict=True):
            stored.append(described_tensor(f"model.layers.0.{module}.{part}", zeros, dtype, shape))
    matrices = weights_of(tmp_path, stored).matrices
    assert [matrix.type for name, matrix in matrices.items() if name.startswith("blk.")] == ["q4_z"] * 7


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("file", "settings", "pack"),
    [
        ("config.json", AWQ, partial(formats.awq, group=128)),
        ("config.json", GPTQ, partial(formats.gptq, group=128)),
        ("config.json", GPTQ | {"desc_act": True, "sym": False}, partial(formats.gptq, group=128, symmetric=False)),
        ("config.json", GPTQ | {"group_size": -1}, partial(formats.gptq, group=0)),
        ("quantize_config.json", OLD_GPTQ, partial(formats.gptq, bits=8, group=0)),
        ("config.json", FP8, partial(formats.fp8, rows=128, columns=128, name="weight_scale_inv")),
        ("hf_quant_config.json", MODELOPT_FP8, partial(formats.fp8, shaped=formats.scalar, beside=["input_scale"])),
        ("hf_quant_config.json", NVFP4, formats.nvfp4),
        ("config.json", PACKED, formats.packed),
        (
            "config.json",
            formats.compressed("pack-quantized", group_size=128, symmetric=False),
            partial(formats.packed, group=128, symmetric=False),
        ),
        ("config.json", formats.FORMATS["int8, tensors, zero points"][1], partial(formats.int8, symmetric=False)),
        ("config.json", formats.FORMATS["mxfp4"][1], formats.mxfp4),
    ],
)
def test_the_quantised_matrices_take_at_most_1_15_times_their_size(tmp_path, zeros, model_type, file, settings, pack):
    """The layers are those of Llama 2 7B and of Qwen3-30B-A3B. Float matrices, which keep their size, do not count."""
    config, shapes = shapes_of(model_type)
    files = {"config.json": config.to_dict() | ({"quantization_config": settings} if file == "config.json" else {})}
    for name, content in ({file: settings} | files).items():
        (tmp_path / name).write_text(json.dumps(content))

    @cache
    def parts_of(shape):
        with torch.device("meta"):
            return {part: (DTYPES[each.dtype], tuple(each.shape)) for part, each in pack(torch.empty(shape))[0].items()}

    plain, quantised = [], []
    for name, shape in shapes.items():
        if re.search(formats.PROJECTIONS, name):
            stem = name.removesuffix(".weight")
            quantised += [described_tensor(f"{stem}.{part}", zeros, *own) for part, own in parts_of(shape).items()]
        else:
            plain.append(described_tensor(name, zeros, "BF16", shape))
    matrices = [each for each in weights_of(tmp_path, plain + quantised).matrices.values() if each.type != "bf16"]
    values = sum(math.prod(shape) for name, shape in shapes.items() if re.search(formats.PROJECTIONS, name))
    assert sum(matrix.rows * matrix.columns for matrix in matrices) == values
    assert 1 <= sum(matrix.nbytes for matrix in matrices) / sum(tensor.nbytes for tensor in quantised) <= 1.15
