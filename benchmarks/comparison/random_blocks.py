"""Makes quantised matrices without quantising. Any bytes are a valid block once its floating-point scales are set."""

from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SCALE_OFFSETS = {TensorType.Q2_K: 80, TensorType.Q3_K: 108, TensorType.Q6_K: 208}  # in bytes; other types have 0
# A second f16 scales the subtracted minimums. With the mean code as its factor, the weights have a mean of zero.
_MEAN_CODES = {TensorType.Q2_K: 1.5, TensorType.Q4_K: 7.5, TensorType.Q5_K: 15.5}
_LOPSIDED = (TensorType.Q4_0, TensorType.IQ4_NL)  # their levels have a mean, which scales of either sign cancel


def random_matrix(kind: TensorType, shape: tuple[int, ...], rms: float, rng: np.random.Generator) -> Bytes:
    """Returns rows of blocks whose weights have a mean of zero, and about that root mean square."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // block
    return _blocks(kind, count, rms / _unit_rms(kind), rng).reshape(*shape[:-1], shape[-1] // block * block_bytes)


@cache
def _unit_rms(kind: TensorType) -> float:
    return float(gguf.dequantize(_blocks(kind, 1024, 1.0, np.random.default_rng(0)), kind).std())


def _blocks(kind: TensorType, count: int, scale: float, rng: np.random.Generator) -> Bytes:
    size = count * gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size].reshape(count, -1)
    if kind == TensorType.MXFP4:
        blocks[:, 0] = 128 + round(np.log2(scale))
    elif kind == TensorType.NVFP4:
        blocks[:, :4] = np.maximum(gguf.quants.NVFP4.fp32_to_ue4m3(np.array([scale], np.float32)), 1)
    elif kind == TensorType.IQ1_M:  # the top four bits of each of the last four words make up one f16
        words = blocks.view(np.uint16)[:, -4:]
        words &= 0x0FFF
        words |= np.float16(scale).view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        if kind == TensorType.Q8_0:  # no quantiser writes -128, and llama.cpp's kernels rely on that
            blocks += blocks == 128
        halves, at = blocks.view(np.float16), _SCALE_OFFSETS.get(kind, 0) // 2
        halves[:, at] = np.copysign(np.float16(scale), halves[:, at]) if kind in _LOPSIDED else scale
        if kind in _MEAN_CODES:
            halves[:, at + 1] = scale * _MEAN_CODES[kind]
    return blocks
