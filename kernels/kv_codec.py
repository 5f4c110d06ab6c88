"""Converts between floats and the rows of a blob on the host. KV shifts use it, and it is the kernels' reference.

A row is one head of one token, and all its numbers are little-endian:

    f16, bf16   its channels
    q8_0        for each 32 channels, an f16 scale and 32 signed bytes
    q4_0        the same with 16 bytes, of which the j-th has 8 + channel j in its low half and 8 + channel j + 16 above
    KVarN       its codes, lowest bit first; then, as f16, its token's own factors and its share of the channels'

KVarN reads as (code * step + low) * gain. For keys a token has a gain, and the channels' steps are shared out over the
first 64 rows of the group and their lows over the last 64. For values a token has a step and a low, and the channels'
gains are shared out over the 128 rows. Shares are filled in order, and padded with zeros.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_format import BLOCK_CHANNELS, GROUP_TOKENS, KvType, code_bits, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvGroup, KvShape

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

KEYS, VALUES = range(2)
"""The two *sides* of KV."""

BALANCING_ROUNDS = 16
DEVIATION_RANGE = 1e-3, 1e3
LOG_FACTOR_RANGE = -0.3, 10.0
MIN_DEVIATION, MIN_STEP = 1e-8, 1e-10
LARGEST_F16 = 65504.0


def hadamard_size(head_size: int) -> int:
    """Returns how many channels are rotated together: the largest power of two, up to 256, that divides a head."""
    return min(head_size & -head_size, 256)


def hadamard(heads: Floats) -> Floats:
    """Applies the orthonormal Hadamard rotation, which evens out outlier channels and is its own inverse."""
    size, result = hadamard_size(heads.shape[-1]), heads
    for level in range(size.bit_length() - 1):
        low, high = np.split(result.reshape(-1, 2 << level), 2, -1)
        result = np.concatenate([low + high, low - high], -1)
    return result.reshape(heads.shape) * np.float32(size**-0.5)


def encode(kind: KvType, heads: Floats, is_key: bool) -> Bytes:
    """Encodes floats of (..., tokens, channels) as rows. A KVarN type takes exactly one group of tokens."""
    if is_grouped(kind):
        return _encode_group(code_bits(kind), heads, is_key)
    if kind == "f16":
        return _to_f16(heads)
    if kind == "bf16":
        bits = np.ascontiguousarray(heads).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(np.uint8)
    return _encode_blocks(kind, heads.reshape(*heads.shape[:-1], -1, BLOCK_CHANNELS)).reshape(*heads.shape[:-1], -1)


def decode(kind: KvType, rows: Bytes, head_size: int, is_key: bool) -> Floats:
    if is_grouped(kind):
        return _decode_group(code_bits(kind), rows, head_size, is_key)
    if kind == "f16":
        return _from_f16(rows)
    if kind == "bf16":
        return (np.ascontiguousarray(rows).view("<u2").astype(np.uint32) << 16).view(np.float32)
    blocks = rows.reshape(*rows.shape[:-1], head_size // BLOCK_CHANNELS, -1)
    codes = blocks[..., 2:].view(np.int8)
    if kind == "q4_0":
        codes = np.concatenate([codes & 15, codes >> 4 & 15], -1) - 8
    return (_from_f16(blocks[..., :2]) * codes).reshape(*rows.shape[:-1], head_size)


def sides(kv: KvShape, blob: KvBlob | Bytes, group: KvGroup | None = None) -> tuple[Bytes, Bytes]:
    """Returns views of a group's keys and values as (layer, head, token, row). A lone group need not be named."""
    (group,) = [group] if group else kv.groups
    own = np.frombuffer(blob, np.uint8).reshape(-1, kv.token_bytes)[:, group.offset :][:, : group.token_bytes]
    layers = own.reshape(len(own), group.layers, group.token_bytes // group.layers)
    keys, values = (
        side.reshape(*side.shape[:2], group.kv_heads, size).transpose(1, 2, 0, 3)
        for side, size in zip(np.split(layers, [group.kv_heads * group.row_bytes[0]], -1), group.row_bytes, strict=True)
    )
    return keys, values


def layer_rows(kv: KvShape, blob: KvBlob | Bytes, layer: int, side: int) -> Bytes:
    """Returns a view of one layer's keys or values, as (head, token, row)."""
    return sides(kv, blob, group := kv.group_of(layer))[side][layer - group.first_layer]


def shift_keys(keys: Floats, frequencies: Sequence[NDArray[np.floating]], shift: int, has_hadamard: bool) -> Floats:
    """Applies RoPE for `shift` more positions to keys of (layer, ..., channel). Each layer has its own frequencies."""
    keys = hadamard(keys) if has_hadamard else keys.copy()
    for layer, own in zip(keys, frequencies, strict=True):
        cos, sin = (wave(shift * own.astype(np.float64)).astype(np.float32) for wave in (np.cos, np.sin))
        low, high = layer[..., : len(own)], layer[..., len(own) : 2 * len(own)]
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return hadamard(keys) if has_hadamard else keys


def shifted(kv: KvShape, blob: KvBlob, frequencies: Sequence[NDArray[np.floating]], shift: int) -> bytes:
    """Returns the blob with its keys shifted. They must not be of a KVarN type."""
    kind, result = kv.format.keys, np.frombuffer(blob, np.uint8).copy()
    for group in kv.groups:
        rows, _ = sides(kv, result, group)
        keys = decode(kind, rows, group.head_size, True)
        rows[:] = encode(kind, shift_keys(keys, frequencies[group.layer_slice], shift, is_quantised(kind)), True)
    return result.tobytes()


def balance(tiles: Floats) -> tuple[Floats, Floats]:
    """Returns factors for the rows and the columns. Divided by them, all have about the same standard deviation."""

    def measure(axis: int) -> Floats:
        """Returns the deviations along an axis before its own factors, by products that never divide the tiles."""
        inverses, count = np.exp(-logs[-3 - axis]).swapaxes(-2, -1), tiles.shape[axis]
        pairs = (tiles, inverses), (squares, inverses * inverses)
        total, of_squares = (x @ weights if axis == -1 else weights @ x for x, weights in pairs)
        return np.sqrt(((of_squares - total * total / count) / (count - 1)).clip(0))

    def deviations(axis: int) -> Floats:
        return np.divide(measured[axis], np.exp(logs[axis]))

    def imbalance() -> Floats:
        each = deviations(-2), deviations(-1)
        first, second = (of.max((-2, -1)) / of.min((-2, -1)).clip(MIN_DEVIATION) for of in each)
        return (first + second)[..., None, None]

    logs = {-1: np.zeros_like(tiles[..., :1]), -2: np.zeros_like(tiles[..., :1, :])}  # by the axis that they span
    squares = tiles * tiles
    measured = {axis: measure(axis) for axis in logs}
    best, least = logs.copy(), imbalance()
    for _ in range(BALANCING_ROUNDS):
        for axis in -2, -1:
            logs[axis] = (logs[axis] + np.log(deviations(axis).clip(*DEVIATION_RANGE))).clip(*LOG_FACTOR_RANGE)
            measured[-3 - axis] = measure(-3 - axis)
        is_better = (found := imbalance()) <= least
        best = {axis: np.where(is_better, logs[axis], best[axis]) for axis in logs}
        least = np.where(is_better, found, least)
    return np.exp(best[-1]), np.exp(best[-2])


def _to_f16(values: Floats) -> Bytes:
    return values.clip(-LARGEST_F16, LARGEST_F16).astype("<f2", order="C").view(np.uint8)


def _from_f16(data: Bytes) -> Floats:
    return np.ascontiguousarray(data).view("<f2").astype(np.float32)


def _encode_blocks(kind: KvType, blocks: Floats) -> Bytes:
    """The first value of the largest magnitude gets the lowest code. The scale then fits the codes by least squares."""
    lowest = -(1 << code_bits(kind) - 1)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    inverse = np.divide(np.float32(lowest), peak, out=np.zeros_like(peak), where=np.abs(peak) > MIN_STEP)
    levels = np.rint(blocks * inverse).clip(lowest, -lowest - 1)
    scale = (blocks * levels).sum(-1, keepdims=True) / (levels * levels).sum(-1, keepdims=True).clip(1)
    codes = levels.astype(np.int8).view(np.uint8)
    if kind == "q4_0":
        codes = ((codes[..., :16] + 8) | (codes[..., 16:] + 8) << 4).astype(np.uint8)
    return np.concatenate([_to_f16(scale), codes], -1)


def _encode_group(bits: int, heads: Floats, is_key: bool) -> Bytes:
    tiles, top = heads.swapaxes(-2, -1) if is_key else heads, (1 << bits) - 1
    row_factors, gains = balance(tiles)
    balanced = tiles / gains / row_factors
    lows = balanced.min(-1, keepdims=True)
    steps = ((balanced.max(-1, keepdims=True) - lows) / np.float32(top)).clip(MIN_STEP)
    codes = np.rint((balanced - lows) / steps).clip(0, top).astype(np.uint8)
    steps, lows = steps * row_factors, lows * row_factors
    if is_key:
        shares = np.concatenate([_shared_out(each[..., 0], GROUP_TOKENS // 2) for each in (steps, lows)], -2)
        codes, factors = codes.swapaxes(-2, -1), [gains.swapaxes(-2, -1), shares]
    else:
        factors = [steps, lows, _shared_out(gains[..., 0, :], GROUP_TOKENS)]
    return np.concatenate([_repacked(codes, bits, 8), _to_f16(np.concatenate(factors, -1))], -1)


def _repacked(fields: Bytes, bits: int, new_bits: int) -> Bytes:
    """Cuts each row's stream of bits, lowest first, into fields of another width."""
    period = math.lcm(bits, new_bits)
    old = fields.reshape(*fields.shape[:-1], -1, period // bits)
    new = np.zeros((*old.shape[:-1], period // new_bits), np.uint8)
    for index, start in enumerate(range(0, period, new_bits)):
        for source in range(start // bits, (start + new_bits - 1) // bits + 1):
            offset = source * bits - start
            new[..., index] |= old[..., source] << offset if offset > 0 else old[..., source] >> -offset
    return new.reshape(*fields.shape[:-1], -1) & np.uint8((1 << new_bits) - 1)


def _shared_out(vectors: Floats, rows: int) -> Floats:
    padding = [(0, 0)] * (vectors.ndim - 1) + [(0, -vectors.shape[-1] % rows)]
    return np.pad(vectors, padding).reshape(*vectors.shape[:-1], rows, -1)


def _decode_group(bits: int, rows: Bytes, head_size: int, is_key: bool) -> Floats:
    def gathered(shares: Floats) -> Floats:
        return shares.reshape(*shares.shape[:-2], 1, -1)[..., :head_size]

    code_bytes = head_size * bits // 8
    codes = _repacked(np.ascontiguousarray(rows[..., :code_bytes]), 8, bits)
    factors = _from_f16(rows[..., code_bytes:])
    if is_key:
        steps, lows = map(gathered, np.split(factors[..., 1:], 2, -2))
        return (codes * steps + lows) * factors[..., :1]
    return (codes * factors[..., :1] + factors[..., 1:2]) * gathered(factors[..., 2:])
