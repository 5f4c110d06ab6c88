"""Inspects KV shapes and blobs for the cache: whether KV can be shifted, and whether loaded bytes are sound."""

import numpy as np

from warmslot.kernels.drafted_kv import HIDDEN_TYPE, DraftedKv, row_parts, state_parts
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_codec import Bytes, sides
from warmslot.kernels.kv_format import BLOCK_CHANNELS, KvType, code_bits, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape

_F16_EXPONENT, _BF16_EXPONENT = 0x7C00, 0x7F80


def target_of(kv: KvShape) -> KvShape:
    return kv.target if isinstance(kv, DraftedKv) else kv


def can_shift(kv: KvShape) -> bool:
    """Tells whether a sequence keeps only the keys and values of every token, in pages or in a tail."""
    if isinstance(kv, DraftedKv) and (kv.hidden_size or kv.drafter.has_state):
        return False
    return not (kv.recurrent.layers or kv.history.tokens or kv.sliding)


def are_rows_finite(kv: KvShape, blob: KvBlob) -> bool:
    """Checks only the floats, since any code is sound. A shape with no layers stands for plain f16."""
    if not kv.paged:
        return _is_finite(np.frombuffer(blob, np.uint8), _F16_EXPONENT)
    return all(
        _is_finite(_floats(kind, rows, group.head_size), _BF16_EXPONENT if kind == "bf16" else _F16_EXPONENT)
        for part, own in row_parts(kv, blob)
        for group in part.groups
        for kind, rows in zip(group.format.types, sides(part, own, group), strict=True)
        if rows.size
    )


def is_state_finite(kv: KvShape, blob: KvBlob, position: int) -> bool:
    parts, hidden = state_parts(kv, blob, position)
    for part, own in parts:
        floats, start = np.frombuffer(own, "<f4", part.float_bytes // 4), part.float_bytes
        if not np.isfinite([floats.min(initial=0), floats.max(initial=0)]).all():
            return False
        for ring in part.rings:
            if not are_rows_finite(ring.pages, own[start : (start := start + ring.blob_bytes(position))]):
                return False
    return bool(np.isfinite(np.frombuffer(hidden, HIDDEN_TYPE)).all())


def _floats(kind: KvType, rows: Bytes, head_size: int) -> Bytes:
    if is_grouped(kind):
        return rows[..., head_size * code_bits(kind) // 8 :]
    if is_quantised(kind):
        blocks = head_size // BLOCK_CHANNELS
        return rows.reshape(*rows.shape[:-1], blocks, rows.shape[-1] // blocks)[..., :2]
    return rows


def _is_finite(words: Bytes, exponent: int) -> bool:
    return bool((words.view("<u2") & exponent).max(initial=0) != exponent)
