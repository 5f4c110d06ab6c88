"""The references of the activations, and of choosing a row's experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import gelu, silu

from warmslot.kernels import ops

ACTIVATIONS: dict[ops.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "gelu": gelu,
    "relu2": lambda x: x.relu().square(),
}


def activated(op: ops.Experts, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if not op.gate:
        return ACTIVATIONS[op.activation](up)
    if op.caps:
        a, b = op.caps
        return a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()
    if op.limit:
        gate, up = gate.clamp(max=op.limit), up.clamp(-op.limit, op.limit) + 1
    return up * (gate * (op.alpha * gate).sigmoid() if op.activation == "silu" else ACTIVATIONS[op.activation](gate))


def route(op: ops.Experts, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's experts, and their weights."""
    keys = _sigmoid_keys(op.routing, scores) if op.routing else scores
    chosen = keys.argsort(dim=1, descending=True, stable=True)[:, : op.used]
    if op.routing:
        weights = scores.gather(1, chosen).sigmoid()
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if op.renormalises else weights
    else:
        weights = scores.gather(1, chosen).softmax(1) if op.renormalises else scores.softmax(1).gather(1, chosen)
    return chosen, weights if op.scales is None else weights * torch.tensor(op.scales)[chosen]


def _sigmoid_keys(routing: ops.SigmoidRouting, scores: torch.Tensor) -> torch.Tensor:
    groups = (scores.sigmoid() + torch.tensor(routing.bias)).unflatten(1, (routing.groups, -1))
    of_best = groups.sort(dim=2, descending=True).values[..., :2].sum(2)
    ranks = of_best.argsort(dim=1, descending=True, stable=True).argsort(1)
    return groups.where(ranks[..., None] < routing.used_groups, -torch.inf).flatten(1)
