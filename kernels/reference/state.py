"""The twin of a sequence's state, and of the recurrence that advances it."""

import numpy as np
import torch
from torch.nn.functional import silu, softplus

from warmslot.kernels.interface import Image, KvShape, RecurrentShape
from warmslot.kernels.ops import DeltaNet


class State:
    def __init__(self, kv: KvShape) -> None:
        self._kv = kv
        self.recurrent = torch.zeros(kv.recurrent.layers, kv.recurrent.layer_floats)
        self.entries: dict[tuple[int, int], torch.Tensor] = {}  # by ring layer and position

    def image(self, position: int) -> bytes:
        rows = [self.entries[place] for place in self._window(position)]
        return b"".join(part.numpy().tobytes() for part in [self.recurrent, *rows])

    def load(self, position: int, image: Image) -> None:
        kv = self._kv
        floats = np.frombuffer(image, np.float32, self.recurrent.numel())
        halves = np.frombuffer(image, np.float16)[kv.recurrent_bytes // 2 :].reshape(-1, 2, kv.kv_heads, kv.head_size)
        self.recurrent = torch.tensor(floats).view_as(self.recurrent)
        self.entries = dict(zip(self._window(position), torch.tensor(halves), strict=True))

    def _window(self, position: int) -> list[tuple[int, int]]:
        kv = self._kv
        return [(layer, at) for at in range(kv.window_start(position), position) for layer in range(kv.ring_layers)]


def delta_rule(
    op: DeltaNet, shape: RecurrentShape, state: torch.Tensor, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advances one layer's state in place. Answers with q @ S for each row and head, and with the rows' gates."""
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
