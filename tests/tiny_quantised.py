"""Quantises a tiny model's folder in each format of quantised safetensors, with packers that share no code with ours.

A packer takes a float matrix. It returns its module's tensors, and the matrix that those stand for.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
FP8 = torch.float8_e4m3fn
PROJECTIONS = r"layers\..*(proj(_qkvz?|_z)?|\.w[123]|\.w\w_[du]+v?)\.weight$"


def largest_in_blocks(values, rows, columns):
    """A side of 0 is the whole matrix's. The last blocks may be cut short."""
    sides = rows or values.shape[0], columns or values.shape[1]
    return torch.nn.functional.max_pool2d(values[None], sides, ceil_mode=True)[0]


def spread(by_block, shape, rows, columns):
    places = [torch.arange(size) // (side or size) for size, side in zip(shape, (rows, columns), strict=True)]
    return by_block.float()[places[0]][:, places[1]]


def integers(matrix, bits, rows, columns, symmetric, dtype):
    """Returns unsigned codes, scales, zero points, and the values."""
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    high, low = (largest_in_blocks(sign * matrix, rows, columns).clamp(min=0) for sign in (1, -1))
    scales = ((2 * torch.maximum(high, low) if symmetric else high + low) / top).to(dtype)
    zeros = torch.full(scales.shape, middle) if symmetric else (low / scales).round().clamp(0, top).long()
    each_scale, each_zero = (spread(part, matrix.shape, rows, columns) for part in (scales, zeros))
    codes = ((matrix / each_scale).round() + each_zero).clamp(0, top)
    return codes.long(), scales, zeros, (codes - each_zero) * each_scale


def words(fields, bits, order=None):
    """Packs the last axis into int32. Field i of a word holds its value `order[i]`."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or slice(None)] << bits * torch.arange(count)).sum(-1).to(torch.int32)


def shuffled(matrix, act_order):
    """Returns the columns in the order in which they are grouped, and the place of each in that order."""
    order = torch.arange(matrix.shape[1])
    if act_order:
        order = torch.randperm(len(order), generator=torch.Generator().manual_seed(int(1e6 * matrix.abs().max())))
    return matrix[:, order], order.argsort()


def gptq(matrix, bits=4, group=32, symmetric=True, less=1, borrows=False, act_order=False, dtype=torch.float16):
    ordered, places = shuffled(matrix, act_order)
    codes, scales, zeros, values = integers(ordered, bits, 1, group, symmetric, dtype)
    ones = words(torch.ones_like(zeros.T), bits)
    tensors = {
        "qweight": words(codes[:, places], bits).T,
        "qzeros": words(zeros.T, bits) - ones if borrows else words((zeros.T - less) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": (places // (group or len(places))).int(),
    }
    return tensors, values[:, places]


def awq(matrix, bits=4, group=32, dtype=torch.float16):
    codes, scales, zeros, values = integers(matrix, bits, 1, group, False, dtype)
    order = [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]
    return {"qweight": words(codes.T, bits, order), "qzeros": words(zeros.T, bits, order), "scales": scales.T}, values


def packed(matrix, bits=4, group=32, symmetric=True, act_order=False, dtype=torch.bfloat16):
    ordered, places = shuffled(matrix, act_order)
    codes, scales, zeros, values = integers(ordered, bits, 1, group, symmetric, dtype)
    tensors = {"weight_packed": words(codes[:, places], bits), "weight_scale": scales}
    tensors |= {"weight_shape": torch.tensor(matrix.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": (places // group).int()} if act_order else {}), values[:, places]


def int8(matrix, rows=1, symmetric=True, dtype=torch.bfloat16):
    codes, scales, zeros, values = integers(matrix, 8, rows, 0, symmetric, dtype)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales if rows else scales[0]}
    tensors |= {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1, dtype=torch.int8)}
    return tensors | ({} if symmetric else {"weight_zero_point": (zeros - 128).to(torch.int8)}), values


def fp8(matrix, rows=0, columns=0, dtype=torch.float32, name="weight_scale", shaped=lambda s: s, beside=()):
    scales = (largest_in_blocks(matrix.abs(), rows, columns) / 448).to(dtype)
    each_scale = spread(scales, matrix.shape, rows, columns)
    codes = (matrix / each_scale).clamp(-448, 448).to(FP8)
    return {"weight": codes, name: shaped(scales)} | {n: torch.tensor(0.5) for n in beside}, codes.float() * each_scale


def fp4_bytes(scaled):
    levels = torch.tensor(FP4)
    codes = (scaled[..., None] - levels).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), levels[codes]


def nvfp4(matrix, divides=False):
    whole = matrix.abs().max() / (6 * 448)
    scales = (largest_in_blocks(matrix.abs(), 1, 16) / 6 / whole).clamp(2**-9, 448).to(FP8)
    each_scale = spread(scales, matrix.shape, 1, 16)
    codes, levels = fp4_bytes(matrix / each_scale / whole)
    if not divides:
        tensors = {"weight": codes, "weight_scale_2": whole, "input_scale": torch.tensor(0.5)}
        return tensors | {"weight_scale": scales}, levels * each_scale * whole
    tensors = {"weight_packed": codes, "weight_global_scale": 1 / whole[None], "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": scales}, levels * each_scale * (1 / tensors["weight_global_scale"])


def mxfp4(matrix):
    exponents = largest_in_blocks(matrix.abs(), 1, 32).log2().floor() - 2
    each_scale = spread(2**exponents, matrix.shape, 1, 32)
    codes, levels = fp4_bytes(matrix / each_scale)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, levels * each_scale


def mxfp8(matrix):
    exponents = largest_in_blocks(matrix.abs(), 1, 32).log2().floor() - 7
    each_scale = spread(2**exponents, matrix.shape, 1, 32)
    codes = (matrix / each_scale).to(FP8)
    return {"weight": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, codes.float() * each_scale


def group_of(targets=("Linear",), **weights):
    return {"targets": [*targets], "weights": {"num_bits": 4, "type": "int", "symmetric": True} | weights}


def compressed(name, **weights):
    groups = {"group_0": group_of(**weights)}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": groups, "ignore": ["lm_head"]}


def gptq_config(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False} | changes


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def scalar(scales):
    return scales[0, 0]


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}
_FLOAT8 = {"type": "float", "num_bits": 8}
FORMATS = {
    "gptq": (gptq, gptq_config()),
    "gptq, with the other convention's zeros": (partial(gptq, less=0), gptq_config()),
    "gptq 8, channels": (partial(gptq, bits=8, group=0), gptq_config(bits=8, group_size=-1, desc_act=True)),
    "gptq, cut groups": (partial(gptq, group=64, symmetric=False), gptq_config(group_size=64, sym=False)),
    "gptq, words less 1": (
        partial(gptq, symmetric=False, borrows=True),
        gptq_config(sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]}),
    ),
    "gptq_v2 8, bf16": (
        partial(gptq, bits=8, symmetric=False, less=0, dtype=torch.bfloat16),
        gptq_config(bits=8, sym=False, checkpoint_format="gptq_v2"),
    ),
    "gptq, act-order": (partial(gptq, group=64, act_order=True), gptq_config(group_size=64, desc_act=True)),
    "awq": (awq, _AWQ),
    "awq 8, bf16": (partial(awq, bits=8, dtype=torch.bfloat16), _AWQ | {"bits": 8, "version": "GEMM"}),
    "auto-round": (partial(gptq, symmetric=False, less=0), _AUTO_ROUND | {"packing_format": "auto_round"}),
    "auto-round as gptq": (partial(gptq, symmetric=False), _AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto-round as awq": (awq, _AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "packed": (packed, compressed("pack-quantized", group_size=32)),
    "packed, zero points": (
        partial(packed, symmetric=False),
        compressed("pack-quantized", group_size=32, symmetric=False),
    ),
    "packed, act-order": (
        partial(packed, act_order=True),
        compressed("pack-quantized", group_size=32, actorder="group"),
    ),
    "packed 8, channels, f32": (
        partial(packed, bits=8, group=0, symmetric=False, dtype=torch.float32),
        compressed("pack-quantized", num_bits=8, symmetric=False),
    ),
    "int8": (int8, compressed("int-quantized", num_bits=8)),
    "int8, tensors, zero points": (
        partial(int8, rows=0, symmetric=False),
        compressed("int-quantized", num_bits=8, symmetric=False),
    ),
    "fp8, channels": (partial(fp8, rows=1, dtype=torch.bfloat16), compressed("float-quantized", **_FLOAT8)),
    "fp8, tensors": (
        partial(fp8, name="weight_scale_inv", shaped=scalar, beside=["activation_scale"]),
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "fp8, blocks": (
        partial(fp8, rows=48, columns=64, name="weight_scale_inv"),
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 64]},
    ),
    "fbgemm": (partial(fp8, rows=1, beside=["input_scale_ub"]), {"quant_method": "fbgemm_fp8"}),
    "modelopt fp8": (partial(fp8, shaped=scalar, beside=["input_scale", "k_scale", "v_scale"]), modelopt("FP8")),
    "modelopt fp8, channels": (partial(fp8, rows=1, shaped=torch.flatten), modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt fp8, blocks": (
        partial(fp8, rows=32, columns=32, shaped=lambda scales: scales[:, None, :, None]),
        modelopt("FP8_PB_WO") | {"group_size": 32},
    ),
    "modelopt nvfp4": (nvfp4, modelopt("NVFP4")),
    "nvfp4": (partial(nvfp4, divides=True), compressed("nvfp4-pack-quantized", type="float", group_size=16)),
    "mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", type="float", group_size=32)),
    "mxfp8": (mxfp8, compressed("mxfp8-quantized", group_size=32, **_FLOAT8)),
}
"""Each has a packer and a quantization_config."""


def write_quantised(original, folder, pack, config, pattern=PROJECTIONS):
    """Returns a quantised copy of the folder, and one in floats with the same values.

    `pack` may be a dictionary, of packers by a part of their modules' names. A stack of experts gets stacked parts.
    """
    floats, stored = load_file(original / "model.safetensors"), {}
    for name, matrix in floats.items():
        stem = name.removesuffix(".weight")
        if not re.search(pattern, name):
            stored[name] = matrix
            continue
        own = next(each for part, each in pack.items() if part in name) if isinstance(pack, dict) else pack
        if matrix.ndim == 2:
            parts, floats[name] = own(matrix)
            stored |= {f"{stem}.{part}": tensor for part, tensor in parts.items()}
        else:
            each, values = zip(*map(own, matrix), strict=True)
            floats[name] = torch.stack(values)
            for part in each[0]:
                own_name = stem + part[len("weight") :] if part.startswith("weight") else f"{stem}_{part}"
                stored[own_name] = torch.stack([parts[part] for parts in each])
    for name, tensors in {"quantised": stored, "floats": floats}.items():
        shutil.copytree(original, folder / name)
        save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / name / "model.safetensors")
    settings = json.loads((original / "config.json").read_text()) | {"quantization_config": config}
    (folder / "quantised" / "config.json").write_text(json.dumps(settings))
    return folder / "quantised", folder / "floats"
