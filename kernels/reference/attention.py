"""The reference of the KV cache: it holds blobs, and attends to what they decode to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels import ops
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.kv_codec import KEYS, VALUES, Bytes, Floats, decode, encode, hadamard, layer_rows, sides
from warmslot.kernels.kv_format import GROUP_TOKENS, KvFormat, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape, RingShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.reference.state import State


class RowExtras(NamedTuple):
    """What a chunk's rows may bring to attention beside their queries."""

    chosen: NDArray[np.bool_] | None
    relative: torch.Tensor | None
    sinks: torch.Tensor | None


class Cache:
    """Stores and attends to all layers' KV. The floats of one side of a layer are (head, token, channel)."""

    def __init__(self, kv: KvShape, states: Mapping[int, State]) -> None:
        self._kv, self._states = kv, states
        self.pages: dict[int, Bytes] = defaultdict(lambda: np.zeros((PAGE_TOKENS, kv.token_bytes), np.uint8))

    def rotated(self, op: ops.RopeStore | ops.Attention, side: int, heads: Floats) -> Floats:
        """Applies the Hadamard rotation if the layer stores that side quantised."""
        is_rotated = not op.sliding and is_quantised(self._kv.group_of(op.layer).format.types[side])
        return hadamard(heads) if is_rotated else heads

    def blob(self, page: int, count: int) -> bytes:
        rows = self.pages[page][:count].copy()
        for group in self._kv.groups:
            for kind, side in zip(group.format.types, sides(self._kv, rows, group), strict=True):
                if is_grouped(kind) and count < PAGE_TOKENS:
                    side[:] = 0
        return rows.tobytes()

    def store(self, op: ops.RopeStore, chunk: SequenceChunk, keys_and_values: Floats) -> None:
        kv, positions = self._kv, range(chunk.position, chunk.end)
        ring = kv.window_ring if op.sliding else kv.tail_ring
        is_keys_only = len(keys_and_values) == 1
        for side, kind in enumerate([KvFormat().keys] if is_keys_only else kv.format.types):
            heads = self.rotated(op, side, keys_and_values[side])
            if ring.pages.paged and not is_keys_only:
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

    def select(self, op: ops.SelectTokens, chunk: SequenceChunk, queries: torch.Tensor) -> NDArray[np.bool_]:
        """Returns for each query whether it has chosen each token up to the chunk's end."""
        keys = torch.tensor(self._in_pages(chunk, chunk.end, op.layer, KEYS))[0, op.group_size - 1 :: op.group_size]
        chosen = np.ones((len(queries), chunk.end), bool)
        for position, own, scores in zip(range(chunk.position, chunk.end), chosen, queries @ keys.T, strict=True):
            complete = scores.relu().sum(0)[: (position + 1) // op.group_size]
            ranks = complete.argsort(descending=True, stable=True).argsort().repeat_interleave(op.group_size)
            own[: len(ranks)] = (ranks < op.groups).numpy()
        return chosen

    def attend(self, op: ops.Attention, chunk: SequenceChunk, queries: torch.Tensor, rows: RowExtras) -> torch.Tensor:
        kv, positions = self._kv, np.arange(chunk.position, chunk.position + len(queries))
        kv_heads, head_size = kv.heads(op.layer, op.sliding)
        ring, end = kv.window_ring if op.sliding else kv.tail_ring, positions[-1] + 1
        lasts = np.clip(chunk.two_way_end - 1, positions, positions + op.reach)
        starts = np.array([[0 if op.sliding else kv.format.tail_start(int(at))] for at in positions])
        if not ring.pages.paged:
            starts = lasts[:, None] + 1
        first_tokens = 0 if op.sliding else kv.format.first_tokens
        paged = np.arange(starts.max() if starts.max() > first_tokens else 0)
        held = (*ring.kept(chunk.position), positions) if ring.pages.paged else ()
        exact = np.array([at for tokens in held for at in tokens], int)
        distance = positions[:, None] - np.concatenate([paged, exact])
        in_pages, in_ring = (paged >= first_tokens) & (paged < starts), (exact < first_tokens) | (exact >= starts)
        is_seen = np.concatenate([in_pages, in_ring], 1)
        is_seen &= (distance >= (positions - lasts)[:, None]) & (distance < (op.window or end))
        if rows.chosen is not None:
            is_seen &= rows.chosen[:, np.concatenate([paged, exact])]

        def heads(side: int) -> torch.Tensor:
            parts = [self._in_pages(chunk, len(paged), op.layer, side)] if len(paged) else []
            parts += [self._in_ring(ring, chunk, exact.tolist(), op.layer, side)] if len(exact) else []
            return torch.tensor(np.concatenate(parts, 1)).repeat_interleave(op.heads // kv_heads, 0)

        scores = torch.einsum("qhd,hkd->hqk", queries, heads(KEYS)) / head_size**0.5
        if rows.relative is not None and op.distances is not None:
            table = torch.tensor(np.pad(op.distances, ((0, 1), (0, 0)))[distance.clip(0, len(op.distances))])
            scores += torch.einsum("qhd,qkd->hqk", rows.relative.unflatten(1, (op.heads, -1)), table)
        scores.masked_fill_(torch.tensor(~is_seen), -torch.inf)
        if op.sinks is not None:
            scores = torch.cat([scores, torch.tensor(op.sinks)[:, None, None].expand(-1, len(queries), 1)], -1)
        if rows.sinks is not None:
            scores = torch.cat([scores, rows.sinks.T[..., None]], -1)
        is_keys_only = kv.is_keys_only(op.layer, op.sliding)
        values = heads(KEYS)[..., -op.out.width // op.heads :] if is_keys_only else heads(VALUES)
        out = torch.einsum("hqk,hkd->qhd", scores.softmax(-1)[..., : is_seen.shape[1]], values)
        return torch.tensor(self.rotated(op, VALUES, out.numpy())).flatten(1)

    def _pack(self, chunk: SequenceChunk, index: int, layer: int, side: int) -> None:
        """Writes the half of a KVarN group that the sequence's page `index` holds."""
        kv, (group, half) = self._kv, divmod(index - 1, 2)
        rows = layer_rows(kv, self.pages[chunk.pages[index]], layer, side)
        rows[:] = 0
        if group > 0:
            tokens = range(group * GROUP_TOKENS, (group + 1) * GROUP_TOKENS)
            heads = self._in_ring(kv.tail_ring, chunk, tokens, layer, side)
            rows[:] = np.split(encode(kv.format.types[side], heads, side == KEYS), 2, 1)[half]

    def _in_ring(self, ring: RingShape, chunk: SequenceChunk, tokens: Sequence[int], layer: int, side: int) -> Floats:
        kv, blob = ring.pages, np.stack([self._states[chunk.state].rows[ring][at] for at in tokens])
        return decode(kv.format.keys, layer_rows(kv, blob, layer, side), kv.paged[layer].head_size, side == KEYS)

    def _in_pages(self, chunk: SequenceChunk, count: int, layer: int, side: int) -> Floats:
        kind, (kv_heads, head_size) = self._kv.group_of(layer).format.types[side], self._kv.paged[layer]
        blob = np.stack([self.pages[page] for page in chunk.pages[is_grouped(kind) :][: pages_for(count)]])
        rows = layer_rows(self._kv, blob, layer, side)[:, :count]
        if is_grouped(kind):
            rows = rows.reshape(kv_heads, -1, GROUP_TOKENS, rows.shape[-1])
        return decode(kind, rows, head_size, side == KEYS).reshape(kv_heads, count, head_size)


def _write(kv: KvShape, token_blobs: Sequence[Bytes], layer: int, side: int, rows: Bytes) -> None:
    for token, blob in enumerate(token_blobs):
        layer_rows(kv, blob, layer, side)[:, 0] = rows[:, token]
