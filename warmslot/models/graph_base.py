"""The tensors, buffers and single operations of a `Graph`. It notes each tensor that its operations need."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.low_rank import LowRank
from warmslot.kernels.ops import Buffer, Op, Vector
from warmslot.kernels.weights import Weight
from warmslot.models.derived_weights import with_rows
from warmslot.models.spec import AttentionSpec, LayerSpec, ModelSpec, ModelWeights

_NO_MATRIX = Weight("f32", 0, 0, lambda: np.zeros((0, 0), np.uint8))


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    is_matrix: bool  # it loads as a `Weight`, with any experts stacked by rows, and not as floats
    is_required: bool
    stays_on_disk: bool = False


class GraphBase:
    """Without weights, it hands out empty matrices and vectors of zeros, and a build serves only to fill `tensors`.

    Tensor names are GGUF's, without the "blk.N." of the current layer. All layers work in the same buffers, so a result
    lasts only until its method is called again; those of `linear` last until it is called with the same tensor.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: ModelWeights | None,
        layers: range,
        host_expert_layers: int = 0,
        kv_layers: range | None = None,
    ):
        """`kv_layers` is for an assistant: those of its target's layers whose KV lies on its device."""
        self.spec, self.layers = spec, layers
        self.ops: list[Op] = []
        self.tensors: dict[str, TensorInfo] = {}
        self.index: int | None = None  # the layer that is being built, or None outside the blocks
        self.layer_inputs: Buffer | None = None  # those of all layers side by side, if the model has any
        self._sampled: dict[Buffer, Buffer] = {}
        self._weights, self._host_expert_layers = weights, host_expert_layers
        self._shard = weights.shard if weights else None
        self.has_ends = not self._shard or self._shard.is_last  # whether it embeds tokens and samples
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}
        self._angles = {each.rope: Buffer(2 * len(each.rope.frequencies)) for each in spec.attention.values()}
        self._kv_owner = spec.assistant.target if spec.assistant else spec
        of_one_kind = (self._kv_owner.layers_with(kv, kv_layers or layers) for kv in ("full", "sliding", "recurrent"))
        self._kv_indexes: dict[int | None, int] = {}
        for each in of_one_kind:  # an indexer's keys follow the KV of their layer
            counts = (1 + bool(getattr(self._kv_owner.layers[at].mixer, "indexer", None)) for at in each)
            self._kv_indexes |= zip(each, accumulate(counts, initial=0), strict=False)
        widths = (spec.layers[at].history_width for at in layers)
        self._free_columns = dict(zip(layers, accumulate(widths, initial=0), strict=False))  # of the history
        if spec.encoder:  # no layer's KV is needed after that layer, so all use the same pages
            self._kv_indexes = dict.fromkeys(self._kv_indexes, 0)

    @property
    def layer(self) -> LayerSpec:
        assert self.index is not None
        return self.spec.layers[self.index]

    @property
    def kv_index(self) -> int:
        """The layer's index among those of its kind in the KV shape."""
        return self._kv_indexes[self.index]

    def matrix(self, name: str, *shape: int, is_required: bool = True) -> Weight:
        """Returns a matrix without rows in place of an optional one that the model lacks."""
        name = self._note(name, TensorInfo(shape, True, is_required))
        if self._weights and (is_required or name in self._weights.matrices):
            return self._weights.matrices[name]
        return _NO_MATRIX

    def vector(self, name: str, *shape: int) -> Vector:
        name = self._note(name, TensorInfo(shape, False, True))
        return self._weights.vectors[name] if self._weights else np.broadcast_to(np.float32(0), shape)

    def embed(self) -> Buffer:
        """Starts the residual stream. A part of a model that starts after layer 0 gets its rows as inserted ones."""
        table, stream = (
            self._embeddings(),
            Buffer(self.spec.stream_width if self.layers.start else self.spec.hidden_size),
        )
        if self.layers.start and self.spec.layer_input_size:
            passed, width = Buffer(self.spec.passed_width), stream.width
            self.layer_inputs = inputs = Buffer(passed.width - width)
            self.ops += ops.Embed(None, passed), ops.CopyColumns(passed, 0, stream, 0, width)
            self.ops.append(ops.CopyColumns(passed, width, inputs, 0, inputs.width))
        else:
            self.ops.append(ops.Embed(None if self.layers.start else table, stream))
        if self.spec.embedding_scale != 1 and not self.layers.start:
            self.ops.append(ops.Scale(stream, self.spec.embedding_scale, stream))
        return stream

    def broadcast(self, x: Buffer) -> None:
        """Gives a tensor-parallel model's other ranks the rows that the last one has computed."""
        if self._shard:
            self.ops.append(ops.Broadcast(x))

    def pass_on(self, stream: Buffer) -> None:
        """Ends a part of a model, so that its last operation's `out` holds the rows for the next part."""
        if inputs := self.layer_inputs:
            passed = Buffer(self.spec.passed_width)
            self.ops.append(ops.CopyColumns(stream, 0, passed, 0, stream.width))
            self.ops.append(ops.CopyColumns(inputs, 0, passed, stream.width, inputs.width))

    def inserted_part(self, index: int) -> Buffer:
        """Returns a further part of the inserted rows, which is as wide as the stream. Other tokens have zeros."""
        out = Buffer(self.spec.hidden_size)
        self.ops.append(ops.InsertedColumns(index * out.width, out))
        return out

    def look_up(self, name: str, width: int) -> Buffer:
        """Returns each token's row of a further table of embeddings."""
        table, out = self.matrix(f"{name}.weight", self.spec.vocab_size, width), Buffer(width)
        self.ops.append(ops.Embed(table, out, self.spec.image_stand_in))
        return out

    def look_up_ngrams(self, name: str) -> Buffer:
        """Returns each token's rows of the n-gram table, which belongs to no block."""
        own = self.spec.ngrams
        assert own
        self.tensors[name := f"{name}.weight"] = TensorInfo((own.rows, own.row_size), True, True, stays_on_disk=True)
        out = Buffer(len(own.hashing.sizes) * own.row_size)
        if self.has_ends:
            self.ops.append(
                ops.LookUpNgrams(self._weights.matrices[name] if self._weights else _NO_MATRIX, own.hashing, out)
            )
        self.broadcast(out)
        return out

    def by_coordinate(self, name: str, rows: int, axis: int) -> Buffer:
        """Returns the row of a small table that one of each token's coordinates names."""
        out = Buffer(self.spec.hidden_size)
        self.ops.append(ops.LookUp(self.vector(f"{name}.weight", rows, out.width), axis, out))
        return out

    def sampled(self, x: Buffer) -> Buffer:
        """Returns the rows that have a draw, as they were when they were first asked for."""
        if x not in self._sampled:
            self._sampled[x] = Buffer(x.width, sampled_only=True)
            self.ops.append(ops.SelectSampled(x, self._sampled[x]))
        return self._sampled[x]

    def buffer(self, name: str, like: Buffer, width: int = 0) -> Buffer:
        """Returns a buffer that all layers share, for a result that must outlast the next one of its kind."""
        return self._buffer(name, width or like.width, like)

    def columns(self, name: str, x: Buffer, first: int, width: int) -> Buffer:
        """Returns a copy of some columns, in the buffer of that name."""
        self.ops.append(ops.CopyColumns(x, first, out := self._buffer(name, width, x), 0, width))
        return out

    def angles(self, like: Buffer) -> Buffer:
        """Returns the angles of the layer's RoPE."""
        assert isinstance(self.layer.mixer, AttentionSpec)
        return self._at_rows_of(like, self._angles[self.layer.mixer.rope])

    def rope_angles(self) -> None:
        """Computes the angles of each kind of RoPE in the model, once for all the layers that use it."""
        for rope, out in self._angles.items():
            self.ops.append(ops.RopeAngles(np.array(rope.frequencies, np.float32), rope.gain, out, rope.axes))

    def sample(self, x: Buffer) -> None:
        """Computes logits with the output matrix, or with the embeddings if the two are tied, and samples from them."""
        logits = Buffer(self.spec.vocab_size, sampled_only=True)
        bias, adapters = self._bias("output", logits.width), self._adapters({"output": logits.width})
        self.ops.append(ops.Matmul(x, (self._output_matrix(),), logits, bias, adapters=adapters))
        if self.spec.logit_scale != 1:
            self.ops.append(ops.Scale(logits, self.spec.logit_scale, logits))
        if self.spec.logit_cap:
            self.ops.append(ops.SoftCap(logits, self.spec.logit_cap, logits))
        self.ops.append(ops.Sample(logits))

    def sample_by_clusters(self, x: Buffer, clusters: int, used: int) -> None:
        """Like `sample`, but with logits for only the `used` clusters of tokens whose centroids score highest."""
        logits, matrix = Buffer(self.spec.vocab_size, sampled_only=True), self._output_matrix()
        scores = self.linear({"masked_embd_centroids": clusters}, x)
        tokens = self.vector("masked_embd_ordering.weight", logits.width).astype(np.int32)
        ordered = with_rows(matrix, matrix.rows, lambda: matrix.read()[tokens])
        self.ops += ops.ClusteredLogits(x, scores, used, ordered, tokens, logits), ops.Sample(logits)

    def norm(self, name: str, x: Buffer, out: Buffer | None = None, *, size: int = 0, gain: float = 1) -> Buffer:
        """Normalises each row, or each `size` columns of it. `gain` multiplies the weight."""
        out, weight = out or self._buffer("norm", x.width, x), self.vector(f"{name}.weight", size or x.width)
        self.ops.append(ops.RmsNorm(x, weight * np.float32(gain), self.spec.norm_eps, out))
        return out

    def norm_parts(self, name: str, x: Buffer, parts: int, out: Buffer | None = None, gain: float = 1) -> Buffer:
        """Normalises each of a row's equal parts, which have weights of their own."""
        out, weight = out or self._buffer("norm", x.width, x), self.vector(f"{name}.weight", x.width)
        self.ops.append(ops.RmsNorm(x, weight * np.float32(gain), self.spec.norm_eps, out, x.width // parts))
        return out

    def activate(self, x: Buffer, activation: ops.Activation, width: int = 0) -> Buffer:
        """Returns the activation of a row, or of only its first `width` columns."""
        self.ops.append(ops.Activate(x, activation, out := self._buffer("activated", width or x.width, x)))
        return out

    def convolve(self, x: Buffer, weights: Vector, out: Buffer, **fields: Any) -> Buffer:
        """Gives the convolution the layer's next columns of the history. The keywords are those of `ops.Convolve`."""
        assert self.index is not None
        self.ops.append(ops.Convolve(x, weights, self._free_columns[self.index], out, **fields))
        self._free_columns[self.index] += weights.shape[1]
        return out

    def layer_norm(self, name: str, x: Buffer) -> None:
        weight, bias = (self.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        self.ops.append(ops.LayerNorm(x, weight, bias, self.spec.norm_eps, x))

    def scale(self, x: Buffer, factor: float) -> None:
        self.ops.append(ops.Scale(x, factor, x))

    def add(self, x: Buffer, to: Buffer) -> None:
        self.ops.append(ops.Add(x, to))

    def linear(
        self, widths: Mapping[str, int], x: Buffer, add_to: Buffer | None = None, needs_bias: bool = False
    ) -> Buffer:
        """Multiplies by the named matrices at once, and puts their results side by side. Each may have a bias."""
        out = add_to or self._buffer(" ".join(widths), sum(widths.values()), x)
        matrices = tuple(self.matrix(f"{name}.weight", width, x.width) for name, width in widths.items())
        biases = [self._bias(name, width, needs_bias) for name, width in widths.items()]
        joined = None
        if any(bias is not None for bias in biases):
            pairs = zip(matrices, biases, strict=True)
            joined = np.concatenate([np.zeros(m.rows, np.float32) if bias is None else bias for m, bias in pairs])
        adapters, is_encoder = self._adapters(widths), bool(self.spec.encoder)
        spans = self._shard.spans([self._full_name(f"{name}.weight") for name in widths]) if self._shard else ()
        self.ops.append(ops.Matmul(x, matrices, out, joined, add_to is not None, adapters, is_encoder, spans))
        return out

    def project(self, name: str, x: Buffer, add_to: Buffer | None = None) -> Buffer:
        """Multiplies by a matrix that leads back to the width of the residual stream.

        A rank that has only some of the input's columns has either those columns of the matrix, or some of its rows.
        """
        shard, width, full_name = self._shard, self.spec.hidden_size, self._full_name(f"{name}.weight")
        if not shard or (own := self.matrix(f"{name}.weight")) is shard.whole[full_name]:
            return self.linear({name: width}, x, add_to)
        out = add_to or self._buffer(name, width, x)
        if own.rows == width:
            part, spans = self._buffer("part of a sum", width, x), shard.spans_by_rank(full_name)[shard.rank]
            self.ops.append(ops.Matmul(x, (own,), part, spans=spans))
            self.ops.append(ops.SumRanks(part, shard.ranks, out, self._bias(name, width), add_to is not None))
            return out
        self.ops.append(ops.GatherColumns(x, shard.ranks, inputs := self._buffer("gathered", own.columns, x)))
        part = self._buffer("part of a row", len(shard._replace(rank=0).part_of(width)), x)
        if add_to:
            self.ops.append(ops.CopyColumns(add_to, shard.part_of(width).start, part, 0, own.rows))
        bias, adapters = self._bias(name, own.rows), self._adapters({name: own.rows})
        bias = None if bias is None else np.pad(bias, (0, part.width - own.rows))
        self.ops.append(
            ops.Matmul(inputs, (own,), part, bias, add_to is not None, adapters, spans=shard.spans([full_name]))
        )
        self.ops.append(ops.GatherColumns(part, shard.ranks, out))
        return out

    def sigmoid_gate(self, x: Buffer, gate: Buffer, add_to: Buffer | None = None) -> Buffer:
        out = add_to or self._buffer("sigmoid gate", x.width, x)
        self.ops.append(ops.SigmoidGate(x, gate, out, residual=add_to is not None))
        return out

    def _adapters(self, widths: Mapping[str, int]) -> tuple[LowRank, ...]:
        parts, first = [], 0
        for name, width in widths.items():
            for number, adapter in enumerate(self._weights.adapters if self._weights else ()):
                if change := adapter.changes.get(self._full_name(f"{name}.weight")):
                    parts.append(LowRank(number, change.rank, width, change.read, first))
            first += width
        return tuple(parts)

    def _at_rows_of(self, like: Buffer, x: Buffer) -> Buffer:
        return self.sampled(x) if like.sampled_only else x

    def _output_matrix(self) -> Weight:
        own = self.matrix("output.weight", self.spec.vocab_size, self.spec.hidden_size, is_required=False)
        return own if own.rows else self._embeddings()

    def _embeddings(self) -> Weight:
        return self.matrix("token_embd.weight", self.spec.vocab_size, self.spec.hidden_size)

    def _bias(self, name: str, width: int, is_required: bool = False) -> Vector | None:
        name = self._note(f"{name}.bias", TensorInfo((width,), False, is_required))
        return self._weights.vectors.get(name) if self._weights else None

    def _note(self, name: str, info: TensorInfo) -> str:
        self.tensors[name := self._full_name(name)] = info
        return name

    def _full_name(self, name: str) -> str:
        return name if self.index is None else f"blk.{self.spec.block_of(self.index)}.{name}"

    def _buffer(self, name: str, width: int, like: Buffer) -> Buffer:
        return self._buffers.setdefault((name, width, like.sampled_only), Buffer(width, like.sampled_only))
