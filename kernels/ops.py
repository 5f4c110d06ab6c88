"""The operations that a model is written in.

A model is a list of these, built once. A backend turns the list into whatever it replays fastest. Every operation
is batch-invariant: it gives a row the same bits whatever other rows are in the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.low_rank import LowRank
from warmslot.kernels.ranks.spans import Spans
from warmslot.kernels.weights import Weight

Vector = NDArray[np.float32]
Activation = Literal["silu", "gelu_tanh", "gelu", "relu2"]
"""`gelu_tanh` is GELU in its tanh approximation, and `relu2` is max(x, 0) squared. Only the first two take a gate."""

ERFC_RATE, ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun's 7.1.26: erfc(z) = t * polynomial(t) * exp(-z^2), with t = 1 / (1 + rate * z), within 2e-7."""

UNCHOSEN_LOGIT = -1e4
"""The logit of a token that `ClusteredLogits` leaves out. It is finite, since a grammar may allow only such tokens."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Float32 activations: a row for each token of the step, or for each token whose successor is sampled."""

    width: int
    sampled_only: bool = False


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """An operation. Each subclass is a frozen dataclass, whose instances are equal only to themselves."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Embed(Op):
    """Looks up each token's embedding, unless its chunk inserts a row for it. With no table, all rows are inserted.

    A table with a `stand_in` takes no inserted rows, and looks that token up in their places.
    """

    table: Weight | None
    out: Buffer
    stand_in: int | None = None


class InsertedColumns(Op):
    """out = the inserted rows' columns from `first` on, and zeros for other tokens. `Embed` takes the first columns."""

    first: int
    out: Buffer


class LookUp(Op):
    """out = the table's row that one of the token's coordinates names, such as the embedding of its position."""

    table: Vector  # (rows, width)
    axis: int
    out: Buffer


class LayerNorm(Op):
    """out = (x - mean) / sqrt(variance + eps) * weight + bias, for each row. `out` may be `x`."""

    x: Buffer
    weight: Vector
    bias: Vector
    eps: float
    out: Buffer


class Activate(Op):
    """out = the activation of the first columns of `x`. It is not `gelu_tanh`."""

    x: Buffer
    activation: Activation
    out: Buffer


class RmsNorm(Op):
    """Normalises each row, or each equal part of it if the weight is shorter than a row.

    With `size`, the parts have that many columns, and the weight is as long as a part or as a row.
    """

    x: Buffer
    weight: Vector
    eps: float
    out: Buffer
    size: int = 0


class ClipLength(Op):
    """Multiplies columns of `x`, from `first` on, by the weight, and writes them to `out` from `to` on.

    Each `size` of them are then multiplied by min(1, limit / (their length + 1e-6)), and further by
    1 + growth * log(max(1, (position + 1) / period)). `out` may be `x`.
    """

    x: Buffer
    first: int
    weight: Vector
    size: int
    limit: float
    out: Buffer
    to: int = 0
    growth: float = 0.0
    period: int = 1


class CompareParts(Op):
    """Cuts both rows into a part for each column of `out`, and gives the signed root of their products.

    That is sign(s) * sqrt(max(|s|, 1e-6)), where s = the parts' dot product / sqrt(their width).
    """

    x: Buffer
    y: Buffer
    out: Buffer


class AttendToParts(Op):
    """Writes a mean of some parts of `x`, each as wide as the query, to `out` from column `to` on.

    Each part gets an RMS norm without a weight. Its share is the softmax of its product with query / sqrt(width).
    """

    x: Buffer
    parts: range  # their numbers
    query: Vector
    eps: float
    out: Buffer
    to: int = 0


class Matmul(Op):
    """out = x @ weights.T, plus the bias, plus what `out` held if `residual`. The weights are stacked by rows."""

    x: Buffer
    weights: tuple[Weight, ...]
    out: Buffer
    bias: Vector | None = None
    residual: bool = False
    adapters: tuple[LowRank, ...] = ()  # in the order of their first columns
    may_round: bool = False  # a backend may round float weights, and `x`, about as finely as F16 does
    spans: Spans = ()  # for a shard of a matrix, those that it has in the whole; otherwise they follow from the shape


class MatmulByHead(Op):
    """Cuts `x`, `out` and the weight's rows into a part for each head, and multiplies each head on its own.

    A head's input is the first columns of its part of `x`.
    """

    x: Buffer
    weight: Weight
    heads: int
    out: Buffer


class ActAndMul(Op):
    """out = activation(first half of x) * second half of x.

    With `up`, out = activation(x) * the columns of `up` from `up_start` on.
    """

    x: Buffer
    out: Buffer
    activation: Activation = "silu"
    up: Buffer | None = None
    up_start: int = 0


class CopyColumns(Op):
    """Copies `width` columns of `x`, from `first` on, to those of `out` from `to` on. 32 divides all three."""

    x: Buffer
    first: int
    out: Buffer
    to: int
    width: int


class PickColumns(Op):
    """Copies each column of `x` that `sources` lists to the column of `out` that `targets` lists."""

    x: Buffer
    sources: NDArray[np.int32]
    out: Buffer
    targets: NDArray[np.int32]


class Add(Op):
    """out += x."""

    x: Buffer
    out: Buffer


class Scale(Op):
    """out = x * factor. `out` may be `x`."""

    x: Buffer
    factor: float
    out: Buffer


class SoftCap(Op):
    """out = cap * tanh(x / cap). `out` may be `x`."""

    x: Buffer
    cap: float
    out: Buffer


class SigmoidGate(Op):
    """out = gain * x * sigmoid(gate), plus what `out` held if `residual`.

    `x` is repeated if it is narrower than `out`. If it is wider, its equal parts are gated and then added up. The gates
    are the columns of `gate` from `gate_start` on, and each serves an equal part of the wider of the two.
    """

    x: Buffer
    gate: Buffer
    out: Buffer
    residual: bool = False
    gate_start: int = 0
    gain: float = 1.0

    @property
    def span(self) -> int:
        """The number of columns that share a gate."""
        return max(self.x.width, self.out.width) // (self.gate.width - self.gate_start)


class TanhGates(Op):
    """Mixes the two halves of `x` through a forget gate and a gain, which are the two halves of `gates`.

    With a and b as the halves of `x`, out = (1 - tanh(forget)) * a + tanh(gain) * b.
    """

    x: Buffer
    gates: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class SigmoidRouting:
    """Chooses experts by the sigmoids of their scores plus a bias, and weighs them by the sigmoids alone.

    The experts form equal groups. Only the `used_groups` count whose two best have the highest sum.
    """

    bias: Vector
    groups: int = 1
    used_groups: int = 1


class Experts(Op):
    """Adds to `out` the weighted results of the `used` experts with a row's highest `scores`.

    Of equal scores the lower index wins. Weights are a softmax of the chosen scores, or of all unless `renormalises`.
    Each span of `ranks/spans.py` adds its results, the highest first, and the tree of those sums is added to `out`.
    Each held expert has an equal part of each matrix's rows and of each bias, and computes down(act(gate x, up x)):

        act(g, u) = activation(g) * u                                               without a limit
        act(g, u) = g' * sigmoid(alpha * g') * (u' + 1), g' = min(g, limit), u' = u clamped to +-limit
        act(g, u) = a * tanh(g / a) * sigmoid(g) * b * tanh(u / b)                  with the caps a and b
        act(g, u) = relu2(u)                                                        without a gate
    """

    x: Buffer
    scores: Buffer  # a column for each expert
    used: int
    gate: Weight | None
    up: Weight
    down: Weight
    out: Buffer
    biases: tuple[Vector, Vector, Vector] | None = None  # the biases of gate, up and down
    renormalises: bool = True
    limit: float = 0.0
    alpha: float = 1.0
    on_host: bool = False  # a GPU's runner leaves these weights and their arithmetic to the CPU
    activation: Activation = "silu"
    scales: Vector | None = None  # a further factor in each expert's weight
    residual: bool = True  # if not, the sum replaces what `out` held
    shard: range | None = None  # the experts whose weights this rank has; the others add nothing
    routing: SigmoidRouting | None = None  # it replaces the softmax; `renormalises` then makes the weights add up to 1
    caps: tuple[float, float] | None = None

    @property
    def ups(self) -> tuple[Weight, ...]:
        """The matrices that `x` is multiplied by."""
        return (self.gate, self.up) if self.gate else (self.up,)

    @property
    def held(self) -> range:
        return self.shard or range(self.scores.width)


class SendToHost(Op):
    """Lets the CPU start on the next `Experts` that is `on_host`, while a GPU runs the operations in between."""

    x: Buffer
    scores: Buffer


class LinearAttention(Op):
    """A gated delta-net layer or a Mamba-2 layer, which advances each chunk's state token by token, from zeros.

    A row of `x` holds the query heads, the key heads and the value heads, which a causal convolution and silu go over;
    then a gate as wide as the values; then b and a, with a column for each value head. With q and k scaled to length 1
    (adding 1e-6 to their squares' sum), q further by 1 / sqrt(key_size), and S as (key_size, value_size):

        S *= exp(decay * softplus(a + time_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = rms_norm(q @ S) * norm * silu(gate)

    Mamba-2 calls q and k C and B. It has no b and no norm, and does not scale q and k:

        time = softplus(a + time_bias)
        S = S * exp(decay * time) + outer(k, time * v)
        out = (q @ S + skip * v) * silu(gate)
    """

    x: Buffer
    layer: int  # the index among the recurrent layers
    convolution: Vector  # (taps, channels), the oldest token's tap first
    decay: Vector  # a negative rate for each value head
    time_bias: Vector
    norm: Vector | None  # the weight of the RMS norm over a value head
    eps: float
    key_head_of: tuple[int, ...]  # the key head that each value head reads
    out: Buffer
    bias: Vector | None = None  # the convolution's
    skip: Vector | None = None  # for each value head of Mamba-2
    has_sigmoid_gate: bool = False  # in place of silu


class Convolve(Op):
    """A causal convolution of each channel on its own, whose inputs are kept in the history from `column` on.

    The channels are columns of `x` from `first` on, and go to `out` from `to` on, which is another buffer. Each gives
    gain * the sum over the taps, through silu if `has_silu`, plus what `out` held if `residual`.

    With `heads`, the channels form that many equal parts, and `x` goes on with a further weight for each part and tap,
    the newest token's first. Those are added to `weights`.
    """

    x: Buffer
    weights: Vector  # (taps, channels), the oldest token's tap first
    column: int
    out: Buffer
    first: int = 0
    to: int = 0
    dilation: int = 1  # how many tokens lie from one tap to the next
    gain: float = 1.0
    has_silu: bool = False
    residual: bool = False
    heads: int = 0


@dataclass(frozen=True)
class NgramHashing:
    """Gives each *head* a row of a table for the tokens up to one. The first heads take two tokens, the next three.

    The hash is the xor of each token times its multiplier, the newest first. A head's row is its offset plus the hash
    modulo its size. From a separator back, and before the sequence's start, all earlier tokens count as the separator.
    """

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    separator: int
    stand_in: int  # the token of an inserted row


class LookUpNgrams(Op):
    """out = the rows of all heads side by side. The host reads them, so a runner with this takes no negative token."""

    table: Weight
    hashing: NgramHashing
    out: Buffer


class RopeAngles(Op):
    """out = the cosines, then the sines, of position * frequencies, times `gain`.

    With `axes`, each frequency takes that one of a row's coordinates for its position, if its chunk has any.
    """

    frequencies: Vector
    gain: float
    out: Buffer
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class QueryScale:
    """Multiplies the queries at a position by `factor * (1 + growth * log(1 + position // period))`."""

    factor: float = 1.0
    growth: float = 0.0
    period: int = 1 << 30

    def table(self, context_tokens: int) -> Vector:
        """Returns the scale in each period of the context, so that every backend uses the same values."""
        periods = np.arange(context_tokens // self.period + 1)
        return (self.factor * (1 + self.growth * np.log1p(periods))).astype(np.float32)


UNSCALED = QueryScale()


class RopeStore(Op):
    """Norms each query and key head if weights are given, rotates them, and writes K and V to the token's page.

    A row of `qkv` holds the query heads, the key heads and the value heads. The queries are rotated in place; the
    rest of the row is left undefined. Only a head's first `angles.width` channels are rotated.

    A paged layer follows its `KvFormat`: it applies the Hadamard rotation, writes the tail too, and packs the groups of
    the pages that it completes.

    A layer that shares an earlier layer's KV names that layer and sets `queries_only`. Its rows then hold only query
    heads, which are prepared in the same way, and nothing is stored. The buffers of such a layer, here and in
    `Attention`, may be `sampled_only`.

    The rows of a layer in `KvShape.keys_only` end with their keys.
    """

    qkv: Buffer
    angles: Buffer
    layer: int
    heads: int
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    eps: float = 0.0
    sliding: bool = False  # `layer` indexes `KvShape.sliding` and not `KvShape.paged`
    queries_only: bool = False
    norms_values: bool = False  # each value head gets an RMS norm without a weight
    query_scale: QueryScale = UNSCALED  # it leaves the keys alone, so shifted ones need no other scale
    key_angles: Buffer | None = None  # the keys' angles, if they are not the queries'


class SelectTokens(Op):
    """Chooses the tokens that each row sees in the next `Attention` that `is_sparse`. The layer has one head of keys.

    Each `group_size` tokens form a group, whose key is that of its last token. A group's score is the sum over the
    query heads of max(q . k, 0). A row sees the `groups` best complete ones, and the tokens after the last complete
    one. Of equal scores the earlier group wins.
    """

    qkv: Buffer
    layer: int
    heads: int
    group_size: int  # it divides 32
    groups: int


class Attention(Op):
    """Causal attention of the queries at the start of each `qkv` row over their sequence's pages.

    In a layer of `KvShape.keys_only`, a token's value is the end of its key, as wide as a head of `out`.
    """

    qkv: Buffer
    layer: int
    heads: int
    out: Buffer
    window: int = 0  # how many positions a token sees, itself included; 0 for all
    sliding: bool = False  # as in RopeStore; `window` is then the KV shape's
    sinks: Vector | None = None  # for each head, a score that takes part in the softmax and has no value
    is_two_way: bool = False  # a token also sees the later ones before its chunk's `two_way_end`, however far they lie
    is_symmetric: bool = False  # of those later ones, it sees only as many as its window has earlier ones
    is_sparse: bool = False  # a token sees only what `SelectTokens` has chosen for it
    row_sinks: Buffer | None = None  # as `sinks`, for each row
    relative: Buffer | None = None  # a vector for each head, whose product with a row of `distances` adds to a score
    distances: Vector | None = None  # a row for each distance to a key, from 0 on; nothing is added beyond them

    @property
    def reach(self) -> int:
        """The most later tokens that a token sees."""
        return self.window - 1 if self.is_symmetric and self.window else self.is_two_way << 30


class SelectSampled(Op):
    """Copies the rows that have a draw."""

    x: Buffer
    out: Buffer


class ClusteredLogits(Op):
    """Multiplies `x` by the `used` clusters of the weight's rows that have a row's highest `scores`.

    Cluster c has the c-th equal part of the rows, a multiple of 32. Of equal scores the lower index wins.
    """

    x: Buffer
    scores: Buffer  # a column for each cluster
    used: int
    weight: Weight
    tokens: NDArray[np.int32]  # the column of `out` that each row of the weight gives
    out: Buffer


class Sample(Op):
    logits: Buffer
    hidden: Buffer | None = None  # the rows that the logits came from, if they must be kept for `ModelRunner.read`


class HiddenStates(Op):
    """Computes the hidden states. It comes last and is no part of a step: `ModelRunner.fetch_states` runs its `ops`."""

    x: Buffer
    ops: tuple[Op, ...]
    out: Buffer


class Collective(Op):
    """An operation that passes rows between ranks, through the runner's `Group`."""


class Send(Collective):
    """Passes the rows to the next rank's `Receive`."""

    x: Buffer


class Receive(Collective):
    out: Buffer


class Broadcast(Collective):
    """Gives every rank the last rank's rows."""

    out: Buffer


class SumRanks(Collective):
    """Adds every rank's `x` as a balanced tree, and then ends as a `Matmul` does."""

    x: Buffer
    ranks: int
    out: Buffer
    bias: Vector | None = None
    residual: bool = False


class GatherColumns(Collective):
    """out = the first columns of all ranks' `x`, side by side."""

    x: Buffer
    ranks: int
    out: Buffer


def key_frequencies(op_list: Sequence[Op], paged_layers: int) -> list[Vector]:
    """Returns the RoPE frequencies of each paged layer's keys, which a KV shift needs. They are empty if unknown."""
    angles = {op.out: op.frequencies for op in op_list if isinstance(op, RopeAngles)}
    stores = (op for op in op_list if isinstance(op, RopeStore) and not op.sliding and not op.queries_only)
    found = {op.layer: angles[op.angles] for op in stores if op.angles in angles}
    return [found.get(layer, np.zeros(0, np.float32)) for layer in range(paged_layers)]
