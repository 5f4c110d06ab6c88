"""The reference of the KV cache: it holds blobs, and attends to what they decode to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.kv_codec import Bytes, Floats, decode, encode, hadamard, sides
from warmslot.kernels.kv_format import GROUP_TOKENS, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape, RingShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.reference.state import State

KEYS, VALUES = range(2)


class Cache:
    """Floats are (head, token, channel) throughout, and keys and values lie before that."""

    def __init__(self, kv: KvShape, states: Mapping[int, State]) -> None:
        self._kv, self._states = kv, states
        self.pages: dict[int, Bytes] = defaultdict(lambda: np.zeros((PAGE_TOKENS, kv.token_bytes), np.uint8))

    def spreads(self, op: ops.RopeStore | ops.Attention) -> list[bool]:
        return [is_quantised(kind) and not op.sliding for kind in self._kv.format.types]

    def blob(self, page: int, count: int) -> bytes:
        rows = self.pages[page][:count].copy()
        for kind, side in zip(self._kv.format.types, sides(self._kv, rows), strict=True):
            if is_grouped(kind) and count < PAGE_TOKENS:
                side[:] = 0
        return rows.tobytes()

    def store(self, op: ops.RopeStore, chunk: SequenceChunk, entries: Floats) -> None:
        kv, positions = self._kv, range(chunk.position, chunk.position + len(chunk.tokens))
        ring = kv.window_ring if op.sliding else kv.tail_ring
        for side, (heads, spreads) in enumerate(zip(entries, self.spreads(op), strict=True)):
            heads, kind = hadamard(heads) if spreads else heads, kv.format.types[side]
            if ring.pages.layers:
                blobs = [self._states[chunk.state].token_blob(ring, at) for at in positions]
                _write(ring.pages, blobs, op.layer, side, encode(ring.pages.format.keys, heads, side == KEYS))
            if op.sliding:
                continue
            if is_grouped(kind):
                for index in range(positions.start // PAGE_TOKENS, positions.stop // PAGE_TOKENS):
                    self._pack(chunk, index, op.layer, side)
            else:
                blobs = [self.pages[chunk.pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in positions]
                _write(kv, blobs, op.layer, side, encode(kind, heads, side == KEYS))

    def attend(self, op: ops.Attention, chunk: SequenceChunk, queries: torch.Tensor) -> torch.Tensor:
        kv, positions = self._kv, np.arange(chunk.position, chunk.position + len(queries))
        ring, end = kv.window_ring if op.sliding else kv.tail_ring, positions[-1] + 1
        starts = np.array([[0 if op.sliding else kv.format.tail_start(int(at))] for at in positions])
        first_tokens = 0 if op.sliding else kv.format.first_tokens
        paged = np.arange(starts.max() if starts.max() > first_tokens else 0)
        held = (*ring.kept(chunk.position), positions) if ring.pages.layers else ()
        exact = np.array([at for tokens in held for at in tokens], int)
        distance = positions[:, None] - np.concatenate([paged, exact])
        in_pages, in_ring = (paged >= first_tokens) & (paged < starts), (exact < first_tokens) | (exact >= starts)
        is_seen = np.concatenate([in_pages, in_ring], 1)
        is_seen &= (distance >= 0) & (distance < (op.window or end))

        def heads(side: int) -> torch.Tensor:
            parts = [self._in_pages(chunk, len(paged), op.layer, side)] if len(paged) else []
            parts += [self._in_ring(ring, chunk, exact.tolist(), op.layer, side)] if len(exact) else []
            return torch.tensor(np.concatenate(parts, 1)).repeat_interleave(op.heads // kv.kv_heads, 0)

        scores = torch.einsum("qhd,hkd->hqk", queries, heads(KEYS)) / kv.head_size**0.5
        scores.masked_fill_(torch.tensor(~is_seen), -torch.inf)
        if op.sinks is not None:
            scores = torch.cat([scores, torch.tensor(op.sinks)[:, None, None].expand(-1, len(queries), 1)], -1)
        out = torch.einsum("hqk,hkd->qhd", scores.softmax(-1)[..., : is_seen.shape[1]], heads(VALUES))
        return (torch.tensor(hadamard(out.numpy())) if self.spreads(op)[VALUES] else out).flatten(1)

    def _pack(self, chunk: SequenceChunk, index: int, layer: int, side: int) -> None:
        kv, (group, half) = self._kv, divmod(index - 1, 2)
        rows = np.zeros((kv.kv_heads, GROUP_TOKENS, kv.row_bytes[side]), np.uint8)
        if group > 0:
            tokens = range(group * GROUP_TOKENS, (group + 1) * GROUP_TOKENS)
            heads = self._in_ring(kv.tail_ring, chunk, tokens, layer, side)
            rows = encode(kv.format.types[side], heads, side == KEYS)
        _write(kv, list(self.pages[chunk.pages[index]]), layer, side, np.split(rows, 2, 1)[half])

    def _in_ring(self, ring: RingShape, chunk: SequenceChunk, tokens: Sequence[int], layer: int, side: int) -> Floats:
        blob = np.stack([self._states[chunk.state].rows[ring][at] for at in tokens])
        return decode(ring.pages.format.keys, sides(ring.pages, blob)[side][layer], self._kv.head_size, side == KEYS)

    def _in_pages(self, chunk: SequenceChunk, count: int, layer: int, side: int) -> Floats:
        kv, kind = self._kv, self._kv.format.types[side]
        blob = np.stack([self.pages[page] for page in chunk.pages[is_grouped(kind) :][: pages_for(count)]])
        rows = sides(kv, blob)[side][layer][:, :count]
        if is_grouped(kind):
            rows = rows.reshape(kv.kv_heads, -1, GROUP_TOKENS, rows.shape[-1])
        return decode(kind, rows, kv.head_size, side == KEYS).reshape(kv.kv_heads, count, kv.head_size)


def _write(kv: KvShape, blobs: Sequence[Bytes], layer: int, side: int, rows: Bytes) -> None:
    """To the blobs of single tokens."""
    for token, blob in enumerate(blobs):
        sides(kv, blob)[side][layer, :, 0] = rows[:, token]
