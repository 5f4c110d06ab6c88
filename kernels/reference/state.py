"""The reference of a sequence's state, and of the operations that advance it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import silu, softplus

from warmslot.kernels.interface import KvBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape, RingShape
from warmslot.kernels.ops import Convolve, LinearAttention, LookUpNgrams


class State:
    def __init__(self, kv: KvShape) -> None:
        self._kv = kv
        self.recurrent = torch.zeros(kv.recurrent.layers, kv.recurrent.layer_floats)
        self.before_drafts: dict[int, torch.Tensor] = {}  # `recurrent` at the position of each draft
        self.rows: dict[RingShape, dict[int, NDArray[np.uint8]]] = {ring: {} for ring in kv.rings}  # token blobs
        self.history: dict[int, torch.Tensor] = {}  # by position

    def reject_drafts(self, position: int) -> None:
        self.recurrent = self.before_drafts.get(position, self.recurrent)
        self.before_drafts = {}

    def token_blob(self, ring: RingShape, position: int) -> NDArray[np.uint8]:
        return self.rows[ring].setdefault(position, np.zeros(ring.pages.token_bytes, np.uint8))

    def history_row(self, position: int) -> torch.Tensor:
        return self.history.setdefault(position, torch.zeros(self._kv.history.row_floats))

    def blob(self, position: int) -> bytes:
        rows = [self.history_row(at).numpy() for at in range(position - self._kv.history.tokens, position)]
        rows += [self.rows[ring][at] for ring, at in self._kept(position)]
        return b"".join(part.tobytes() for part in [self.before_drafts.get(position, self.recurrent).numpy(), *rows])

    def load(self, position: int, blob: KvBlob) -> None:
        data, start = np.frombuffer(blob, np.uint8), self._kv.recurrent_bytes
        self.recurrent, self.before_drafts = torch.tensor(data[:start].view(np.float32)).view_as(self.recurrent), {}
        for at in range(position - self._kv.history.tokens, position):
            row = data[start : (start := start + 4 * self._kv.history.row_floats)]
            self.history[at] = torch.tensor(row.view(np.float32)) * (at >= 0)
        for ring, at in self._kept(position):
            self.rows[ring][at] = data[start : (start := start + ring.pages.token_bytes)].copy()

    def convolve(self, op: Convolve, position: int, x: torch.Tensor) -> torch.Tensor:
        """Returns the sums over the taps."""
        taps, width = op.weights.shape
        columns = slice(start := self._kv.history.has_tokens + op.column, start + width)
        for at, row in enumerate(x, position):
            self.history_row(at)[columns] = row[op.first : op.first + width]
        weights = torch.tensor(op.weights).flip(0).expand(len(x), -1, -1)
        if op.heads:
            further = x[:, op.first + width :][:, : op.heads * taps].unflatten(1, (op.heads, taps))
            weights = weights + further.mT.repeat_interleave(width // op.heads, 2)
        places = np.arange(position, position + len(x))[:, None] - op.dilation * np.arange(taps)
        inputs = torch.stack([self.history_row(at)[columns] for at in places.ravel().tolist()])
        return (inputs.view_as(weights) * weights).sum(1)

    def ngram_rows(self, op: LookUpNgrams, chunk: SequenceChunk) -> list[int]:
        hashing, rows = op.hashing, []
        heads = len(hashing.sizes) // (len(hashing.multipliers) - 1)
        for index, token in enumerate(chunk.tokens):
            at, token = (
                chunk.position + index,
                hashing.stand_in if chunk.inserted and index in chunk.inserted.indexes else token,
            )
            self.history_row(at)[0], mixed, is_cut = token, token * hashing.multipliers[0], False
            for back, multiplier in enumerate(hashing.multipliers[1:], 1):
                earlier = hashing.separator if is_cut or back > at else int(self.history_row(at - back)[0])
                mixed, is_cut = mixed ^ earlier * multiplier, earlier == hashing.separator
                own = range((back - 1) * heads, back * heads)
                rows += [hashing.offsets[head] + mixed % hashing.sizes[head] for head in own]
        return rows

    def _kept(self, position: int) -> list[tuple[RingShape, int]]:
        return [(ring, at) for ring in self._kv.rings for tokens in ring.kept(position) for at in tokens]


def linear_attention(
    op: LinearAttention, shape: RecurrentShape, state: torch.Tensor, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advances one layer's state in place. Returns each row's heads before the norm, and the rows' gates."""
    heads, key_width, earlier = shape.value_heads, shape.key_heads * shape.key_size, shape.taps - 1
    inputs, gates, b, a = x.split([shape.channels, heads * shape.value_size, 0 if shape.is_mamba else heads, heads], 1)
    history = state[: earlier * shape.channels].view(earlier, shape.channels)
    memory = state[earlier * shape.channels :].view(heads, shape.key_size, shape.value_size)

    inputs = torch.cat([history, inputs])
    history[:] = inputs[len(x) :]
    mixed = (inputs.unfold(0, shape.taps, 1) * torch.tensor(op.convolution).T).sum(-1)
    mixed = silu(mixed if op.bias is None else mixed + torch.tensor(op.bias))
    pairs = mixed[:, : 2 * key_width].unflatten(1, (2, shape.key_heads, -1))[:, :, list(op.key_head_of)]
    values = mixed[:, 2 * key_width :].unflatten(1, (heads, -1))
    times = softplus(a + torch.tensor(op.time_bias))
    decays, out = (torch.tensor(op.decay) * times).exp(), []

    if shape.is_mamba:
        for (q, k), v, time, decay in zip(pairs, values, times, decays, strict=True):
            memory[:] = memory * decay[:, None, None] + k[:, :, None] * (time[:, None] * v)[:, None]
            out.append(torch.einsum("hk,hkv->hv", q, memory) + torch.tensor(op.skip)[:, None] * v)
        return torch.stack(out), gates

    queries, keys = (pairs * torch.rsqrt(pairs.pow(2).sum(-1, keepdim=True) + 1e-6)).unbind(1)
    for q, k, v, rate, decay in zip(queries / shape.key_size**0.5, keys, values, b.sigmoid(), decays, strict=True):
        memory *= decay[:, None, None]
        memory += k[:, :, None] * (rate[:, None] * (v - torch.einsum("hk,hkv->hv", k, memory)))[:, None]
        out.append(torch.einsum("hk,hkv->hv", q, memory))
    return torch.stack(out), gates
