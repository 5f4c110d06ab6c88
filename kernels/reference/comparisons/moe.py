"""Compares a mixture of experts with its reference, and with itself in other batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.layouts import INTEGER_TYPES, WeightType
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons.act_order import in_act_order
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_equal
from warmslot.kernels.reference.comparisons.operations import blank_batch, room_for


class Mixture(NamedTuple):
    kinds: tuple[WeightType, WeightType, WeightType]  # the weight types of gate, up and down
    experts: int
    used: int
    hidden_size: int
    ffn_size: int
    is_clamped: bool = False  # clamped experts also have biases, as in GPT-OSS
    renormalises: bool = True
    on_host: bool = False
    has_act_order: bool = False
    is_gelu: bool = False  # such experts also have scales and no residual, as in Gemma 4
    groups: int = 0  # if any, the routing is by sigmoids, and half of the groups are used
    is_capped: bool = False
    is_gated: bool = True  # if not, the activation is ReLU²

    def __str__(self) -> str:
        kinds = " and ".join(dict.fromkeys(self.kinds))
        name = f"{self.used} of {self.experts} experts of {self.hidden_size} x {self.ffn_size} in {kinds}"
        name += ", in act-order" * self.has_act_order
        name += f", in {self.groups} groups" * bool(self.groups) + ", capped" * self.is_capped
        name += ", without a gate" * (not self.is_gated)
        return name + ", clamped" * self.is_clamped + ", with GELU" * self.is_gelu + ", on the host" * self.on_host


def experts_op(rng: np.random.Generator, shape: Mixture, x: Buffer, scores: Buffer, out: Buffer) -> ops.Experts:
    sizes = [(shape.ffn_size, x.width), (shape.ffn_size, x.width), (out.width, shape.ffn_size)]
    gate, up, down = (random_weight(rng, k, shape.experts * r, c) for k, (r, c) in zip(shape.kinds, sizes, strict=True))
    if shape.has_act_order:
        gate, up, down = (in_act_order(rng, weight, shape.experts) for weight in (gate, up, down))
    biases = floats(rng, gate.rows), floats(rng, up.rows), floats(rng, down.rows)
    op = ops.Experts(x, scores, shape.used, gate, up, down, out, renormalises=shape.renormalises, on_host=shape.on_host)
    if shape.is_gelu:
        op = replace(op, activation="gelu_tanh", scales=floats(rng, shape.experts, deviation=0.5), residual=False)
    if shape.groups:
        routing = ops.SigmoidRouting(floats(rng, shape.experts, deviation=0.1), shape.groups, -(-shape.groups // 2))
        op = replace(op, routing=routing, scales=np.full(shape.experts, 1.5, np.float32))
    if shape.is_capped:
        op = replace(op, caps=(1.0, 2.0))
    if not shape.is_gated:
        op = replace(op, gate=None, activation="relu2")
    return replace(op, biases=biases, limit=1.5, alpha=1.702) if shape.is_clamped else op


def experts(backend: Backend, shape: Mixture, token_counts: Sequence[int]) -> None:
    """Scores tie, and the last expert is everyone's favourite. The last row of each batch is the same."""
    rng, x, out = np.random.default_rng(0), Buffer(shape.hidden_size), Buffer(shape.hidden_size)
    scores, most = Buffer(shape.experts), max(token_counts)
    values = {x: floats(rng, most, x.width), out: floats(rng, most, out.width)}
    values[scores] = floats(rng, most, shape.experts).round(1)
    values[scores][:, -1] += 3
    # A last bit can move an activation to the next of its 8-bit levels.
    is_coarse = shape.on_host or not backend.multiplies_f16
    is_rough = shape.kinds[2] in INTEGER_TYPES if is_coarse else "bf16" in shape.kinds
    last_rows = set()
    with backend.references([experts_op(rng, shape, x, scores, out)], room_for(most)) as pair:
        for count in token_counts:
            inputs = {buffer: rows[-count:] for buffer, rows in values.items()}
            pair.compare(blank_batch(count), inputs, out, 0.04 if is_rough else 8e-3)
            last_rows.add(pair.tested.read(out, count)[-1].tobytes())
    require_equal(len(last_rows), 1, "a row's results in batches of several sizes")
