"""The reference of a sequence's state, and of the recurrence that advances it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import silu, softplus

from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_spec import KvShape, RecurrentShape, RingShape
from warmslot.kernels.ops import DeltaNet


class State:
    def __init__(self, kv: KvShape) -> None:
        self._kv = kv
        self.recurrent = torch.zeros(kv.recurrent.layers, kv.recurrent.layer_floats)
        self.before_drafts: dict[int, torch.Tensor] = {}  # `recurrent` at the position of each draft
        self.rows: dict[RingShape, dict[int, NDArray[np.uint8]]] = {ring: {} for ring in kv.rings}  # token blobs

    def reject_drafts(self, position: int) -> None:
        self.recurrent = self.before_drafts.get(position, self.recurrent)
        self.before_drafts = {}

    def token_blob(self, ring: RingShape, position: int) -> NDArray[np.uint8]:
        return self.rows[ring].setdefault(position, np.zeros(ring.pages.token_bytes, np.uint8))

    def blob(self, position: int) -> bytes:
        rows = [self.rows[ring][at] for ring, at in self._kept(position)]
        return b"".join(part.tobytes() for part in [self.before_drafts.get(position, self.recurrent).numpy(), *rows])

    def load(self, position: int, blob: KvBlob) -> None:
        data, start = np.frombuffer(blob, np.uint8), self._kv.recurrent_bytes
        self.recurrent, self.before_drafts = torch.tensor(data[:start].view(np.float32)).view_as(self.recurrent), {}
        for ring, at in self._kept(position):
            self.rows[ring][at] = data[start : (start := start + ring.pages.token_bytes)].copy()

    def _kept(self, position: int) -> list[tuple[RingShape, int]]:
        return [(ring, at) for ring in self._kv.rings for tokens in ring.kept(position) for at in tokens]


def delta_rule(
    op: DeltaNet, shape: RecurrentShape, state: torch.Tensor, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advances one layer's state in place. Returns q @ S for each row and head, and the rows' gates."""
    heads, key_width, earlier = shape.value_heads, shape.key_heads * shape.key_size, shape.taps - 1
    inputs, gates, b, a = x.split([shape.channels, heads * shape.value_size, heads, heads], 1)
    history = state[: earlier * shape.channels].view(earlier, shape.channels)
    memory = state[earlier * shape.channels :].view(heads, shape.key_size, shape.value_size)

    inputs = torch.cat([history, inputs])
    history[:] = inputs[len(x) :]
    mixed = silu((inputs.unfold(0, shape.taps, 1) * torch.tensor(op.convolution).T).sum(-1))
    pairs = mixed[:, : 2 * key_width].unflatten(1, (2, shape.key_heads, -1))[:, :, list(op.key_head_of)]
    queries, keys = (pairs * torch.rsqrt(pairs.pow(2).sum(-1, keepdim=True) + 1e-6)).unbind(1)
    values = mixed[:, 2 * key_width :].unflatten(1, (heads, -1))
    decays = (torch.tensor(op.decay) * softplus(a + torch.tensor(op.time_bias))).exp()

    out = []
    for q, k, v, rate, decay in zip(queries / shape.key_size**0.5, keys, values, b.sigmoid(), decays, strict=True):
        memory *= decay[:, None, None]
        memory += k[:, :, None] * (rate[:, None] * (v - torch.einsum("hk,hkv->hv", k, memory)))[:, None]
        out.append(torch.einsum("hk,hkv->hv", q, memory))
    return torch.stack(out), gates
