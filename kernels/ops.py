"""The operations that a model is written in.

A model is a list of these, built once. A backend turns the list into whatever it replays fastest. Every operation
gives a row the same bits whatever other rows are in the batch.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.weights import Weight

Vector = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Float32 activations: a row for each token of the step, or for each token whose successor is sampled."""

    width: int
    sampled_only: bool = False


@dataclass(frozen=True, eq=False)
class Embed:
    table: Weight
    out: Buffer


@dataclass(frozen=True, eq=False)
class RmsNorm:
    x: Buffer
    weight: Vector
    eps: float
    out: Buffer


@dataclass(frozen=True, eq=False)
class Matmul:
    """out = x @ weights.T, plus the bias, plus what `out` held if `residual`. The weights are stacked by rows."""

    x: Buffer
    weights: tuple[Weight, ...]
    out: Buffer
    bias: Vector | None = None
    residual: bool = False


@dataclass(frozen=True, eq=False)
class Gate:
    """out = silu(first half of x) * second half of x."""

    x: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class RopeAngles:
    """out = the cosines, then the sines, of position * frequencies, times `gain`."""

    frequencies: Vector
    gain: float
    out: Buffer


@dataclass(frozen=True, eq=False)
class RopeStore:
    """Norms each query and key head if weights are given, rotates them, and writes K and V to the token's page.

    A row of `qkv` holds the query heads, the key heads and the value heads. The queries are rotated in place; the
    rest of the row is left undefined.
    """

    qkv: Buffer
    angles: Buffer
    layer: int
    heads: int
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention of the queries at the start of each `qkv` row over their sequence's pages."""

    qkv: Buffer
    layer: int
    heads: int
    out: Buffer
    window: int = 0  # how many positions a token sees, itself included; 0 for all


@dataclass(frozen=True, eq=False)
class SelectSampled:
    """Copies the last row of each segment that has a draw."""

    x: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class Sample:
    logits: Buffer


@dataclass(frozen=True, eq=False)
class HiddenStates:
    """Comes last, and is no part of a step: `Program.fetch_states` runs its operations, from `x` to `out`."""

    x: Buffer
    ops: tuple["Op", ...]
    out: Buffer


Op = Embed | RmsNorm | Matmul | Gate | RopeAngles | RopeStore | Attention | SelectSampled | Sample | HiddenStates
