"""Every family as operations: one decoder, whose blocks are made of the layers that its tensors call for."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.kv_format import BLOCK_CHANNELS, MIN_GROUPED_HEAD_SIZE, KvFormat, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.weights import Weight
from warmslot.models.spec import ModelSpec, ModelWeights

_EXPERT_PARTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def kv_shape(config: ModelSpec, layers: range | None = None) -> KvShape:
    layers = range(config.layers) if layers is None else layers
    kinds = [config.kind_of(layer) for layer in layers]
    window = config.windows[layers[kinds.index("ring")]] if "ring" in kinds else 0
    recurrent = RecurrentShape()
    if config.delta and "recurrent" in kinds:
        recurrent = replace(config.delta.shape, layers=kinds.count("recurrent"))
    paged, rings = kinds.count("paged"), kinds.count("ring")
    return KvShape.uniform(paged, config.kv_heads, config.head_size, rings, window, recurrent, config.kv_format)


def with_kv_format(weights: ModelWeights, kv_format: KvFormat) -> ModelWeights:
    """Raises StartupError if its heads do not suit a type."""
    size = weights.spec.head_size
    for kind in kv_format.types:
        if is_grouped(kind) and size < MIN_GROUPED_HEAD_SIZE:
            raise StartupError(f"a KV cache in {kind} needs heads of {MIN_GROUPED_HEAD_SIZE} or more, not of {size}")
        if is_quantised(kind) and not is_grouped(kind) and size % BLOCK_CHANNELS:
            raise StartupError(f"a KV cache in {kind} needs a head size that {BLOCK_CHANNELS} divides, not {size}")
    return replace(weights, spec=replace(weights.spec, kv_format=kv_format))


def without_rings(weights: ModelWeights) -> ModelWeights:
    """The same model, with window layers that keep every token in pages."""
    return replace(weights, spec=replace(weights.spec, has_rings=False))


def active_block_weights(weights: ModelWeights) -> int:
    """How many weights of the blocks a token is multiplied by."""
    experts, total = weights.spec.experts, 0
    for name, matrix in weights.matrices.items():
        if name.startswith("blk."):
            rows = matrix.rows // experts.count * experts.used if experts and "_exps." in name else matrix.rows
            total += rows * matrix.columns
    return total


def build_ops(
    weights: ModelWeights, *, hidden_states: bool = False, host_expert_layers: int = 0, layers: range | None = None
) -> list[Op]:
    """The last operation samples, unless one for the hidden states follows.

    `layers` gives a part of the model. One that starts after layer 0 takes its rows as inserted ones, and one that
    stops early leaves them in its first operation's buffer. `host_expert_layers` counts from the model's layer 0.
    """
    config = weights.spec
    layers = range(config.layers) if layers is None else layers
    if not layers or layers != range(config.layers)[layers.start : layers.stop]:
        raise ValueError(f"{layers} is no stretch of a model's {config.layers} layers")
    parts = _Layers(weights, layers.start, host_expert_layers)
    embeddings = weights.matrices["token_embd.weight"]
    stream, sampled = Buffer(config.hidden_size), Buffer(config.hidden_size, sampled_only=True)
    logits = Buffer(config.vocab_size, sampled_only=True)

    op_list: list[Op] = [ops.Embed(None if layers.start else embeddings, stream), parts.rope_angles]
    states = [parts.hidden_states(stream)] if hidden_states else []
    for layer in layers:
        mixer = parts.delta_net if config.kind_of(layer) == "recurrent" else parts.attention
        op_list += mixer(layer, stream)
        if layer == config.layers - 1:  # no KV is written after this, so only embeddings need the other rows
            op_list.append(ops.SelectSampled(stream, sampled))
            stream = sampled
        op_list += parts.feed_forward(layer, stream)
    if layers.stop < config.layers:
        return op_list
    norm = parts.norm("output_norm", stream)
    head = weights.matrices.get("output.weight", embeddings)
    return [
        *op_list,
        norm,
        ops.Matmul(norm.out, (head,), logits, weights.vectors.get("output.bias")),
        ops.Sample(logits),
        *states,
    ]


def head_config(model: ModelSpec) -> ModelSpec:
    """Of its MTP head."""
    return replace(model, layers=1, windows=(0,), delta=None, kv_format=KvFormat(), is_mtp_head=True)


def completed_head(head: ModelWeights, model: ModelWeights) -> ModelWeights:
    """With the model's embeddings, last norm and output, unless it has its own."""
    embeddings = model.matrices["token_embd.weight"]
    matrices = {"token_embd.weight": embeddings, "output.weight": model.matrices.get("output.weight", embeddings)}
    vectors = {name: vector for name, vector in model.vectors.items() if not name.startswith("blk.")}
    return ModelWeights(head.spec, {**matrices, **head.matrices}, {**vectors, **head.vectors})


class HeadOps(NamedTuple):
    ops: list[Op]
    hidden: Buffer  # to be written before each step: for each token, the hidden state after the one before
    carried: Buffer  # the head's own, for each draw


def head_ops(head: ModelWeights) -> HeadOps:
    """An MTP head: a model of one block, whose stream starts as a projection of an embedding and a hidden state."""
    embed, *block, norm, output, sample = build_ops(head)
    assert isinstance(embed, ops.Embed) and isinstance(norm, ops.RmsNorm)
    width, joint = head.spec.hidden_size, head.matrices["blk.0.nextn.eh_proj.weight"]
    embedded, hidden, normed = Buffer(width), Buffer(width), Buffer(width)
    op_list: list[Op] = [replace(embed, out=embedded)]
    for half, (x, name) in enumerate([(embedded, "enorm"), (hidden, "hnorm")]):
        weight = Weight(joint.type, width, width, partial(_half_of, joint, half))
        op_list.append(ops.RmsNorm(x, head.vectors[f"blk.0.nextn.{name}.weight"], head.spec.norm_eps, normed))
        op_list.append(ops.Matmul(normed, (weight,), embed.out, residual=bool(half)))
    carry = replace(norm, out=Buffer(width, sampled_only=True))  # a GPU keeps a matmul's input only in 16 bits
    return HeadOps([*op_list, *block, norm, carry, output, sample], hidden, carry.out)


def _half_of(weight: Weight, half: int) -> NDArray[np.uint8]:
    """Of its columns."""
    return np.ascontiguousarray(np.hsplit(weight.read(), 2)[half])


class _Layers:
    """The parts of a decoder block. Every block works in the same buffers."""

    def __init__(self, weights: ModelWeights, first_layer: int, host_expert_layers: int) -> None:
        self._matrices, self._vectors, self._config = weights.matrices, weights.vectors, weights.spec
        self._first_layer, self._host_expert_layers = first_layer, host_expert_layers
        self._buffers: dict[tuple[str, bool], Buffer] = {}
        config = weights.spec
        frequencies = np.array(config.rope_frequencies, np.float32)
        self.rope_angles = ops.RopeAngles(frequencies, config.rope_gain, Buffer(config.rotated_size), config.rope_axes)

    def norm(self, name: str, x: Buffer) -> ops.RmsNorm:
        return ops.RmsNorm(
            x, self._vectors[f"{name}.weight"], self._config.norm_eps, self._buffer("normed", x.width, x)
        )

    def attention(self, layer: int, stream: Buffer) -> list[Op]:
        config, block, index = self._config, f"blk.{layer}", self._index(layer)
        sliding = config.kind_of(layer) == "ring"
        qkv = self._buffer("qkv", (config.heads + 2 * config.kv_heads) * config.head_size, stream)
        mixed = self._buffer("mixed", config.heads * config.head_size, stream)
        norm = self.norm(f"{block}.attn_norm", stream)
        query_norm, key_norm = (self._vectors.get(f"{block}.attn_{part}_norm.weight") for part in "qk")
        sinks = self._vectors.get(f"{block}.attn_sinks.weight")
        op_list: list[Op] = [
            norm,
            self._linear([f"{block}.attn_{part}" for part in "qkv"], norm.out, qkv),
            ops.RopeStore(
                qkv, self.rope_angles.out, index, config.heads, query_norm, key_norm, config.norm_eps, sliding
            ),
            ops.Attention(qkv, index, config.heads, mixed, config.windows[layer], sliding, sinks),
        ]
        if f"{block}.attn_gate.weight" in self._matrices:
            gate, gated = (self._buffer(name, mixed.width, stream) for name in ("attention gate", "gated heads"))
            op_list += [self._linear([f"{block}.attn_gate"], norm.out, gate), ops.SigmoidGate(mixed, gate, gated)]
            mixed = gated
        return [*op_list, self._linear([f"{block}.attn_output"], mixed, stream, residual=True)]

    def delta_net(self, layer: int, stream: Buffer) -> list[Op]:
        config, block, vectors = self._config, f"blk.{layer}", self._vectors
        assert config.delta
        shape = config.delta.shape
        values = shape.value_heads * shape.value_size
        inputs = self._buffer("delta inputs", shape.channels + values + 2 * shape.value_heads, stream)
        recalled = self._buffer("recalled", values, stream)
        norm = self.norm(f"{block}.attn_norm", stream)
        names = [f"{block}.{name}" for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")]
        delta_net = ops.DeltaNet(
            inputs,
            self._index(layer),
            convolution=np.ascontiguousarray(vectors[f"{block}.ssm_conv1d.weight"].T),
            decay=vectors[f"{block}.ssm_a"],
            time_bias=vectors[f"{block}.ssm_dt.bias"],
            norm=vectors[f"{block}.ssm_norm.weight"],
            eps=config.norm_eps,
            key_head_of=config.delta.key_head_of,
            out=recalled,
        )
        output = self._linear([f"{block}.ssm_out"], recalled, stream, residual=True)
        return [norm, self._linear(names, norm.out, inputs), delta_net, output]

    def feed_forward(self, layer: int, stream: Buffer) -> list[Op]:
        block = f"blk.{layer}"
        norm = self.norm(f"{block}.ffn_norm", stream)
        if not self._config.experts:
            return [norm, *self._gated_unit(f"{block}.ffn_{{}}", norm.out, stream, residual=True)]
        shared = self._shared_expert(block, norm.out, stream) if self._config.ffn_size else []
        return [norm, *shared, *self._experts(layer, norm.out, stream)]

    def hidden_states(self, stream: Buffer) -> ops.HiddenStates:
        """From the stream after the last attention."""
        norm = replace(self.norm("output_norm", stream), out=Buffer(stream.width))
        return ops.HiddenStates(stream, (*self.feed_forward(self._config.layers - 1, stream), norm), norm.out)

    def _gated_unit(self, pattern: str, x: Buffer, out: Buffer, residual: bool = False) -> list[Op]:
        both = self._buffer("gate and up", 2 * self._config.ffn_size, x)
        gated = self._buffer("gated", self._config.ffn_size, x)
        return [
            self._linear([pattern.format("gate"), pattern.format("up")], x, both),
            ops.ActAndMul(both, gated),
            self._linear([pattern.format("down")], gated, out, residual),
        ]

    def _shared_expert(self, block: str, x: Buffer, stream: Buffer) -> list[Op]:
        shared, share = self._buffer("shared", stream.width, x), self._buffer("its share", 1, x)
        return [
            *self._gated_unit(f"{block}.ffn_{{}}_shexp", x, shared),
            self._linear([f"{block}.ffn_gate_inp_shexp"], x, share),
            ops.SigmoidGate(shared, share, stream, residual=True),
        ]

    def _experts(self, layer: int, x: Buffer, stream: Buffer) -> list[Op]:
        settings, block = self._config.experts, f"blk.{layer}"
        assert settings
        scores = self._buffer("scores", settings.count, x)
        gate, up, down = (self._matrices[f"{block}.{part}.weight"] for part in _EXPERT_PARTS)
        experts = ops.Experts(
            x,
            scores,
            settings.used,
            gate,
            up,
            down,
            stream,
            renormalises=settings.renormalises,
            limit=settings.limit,
            alpha=settings.alpha,
            on_host=layer < self._host_expert_layers,
        )
        if f"{block}.ffn_gate_exps.bias" in self._vectors:
            of_gate, of_up, of_down = (self._vectors[f"{block}.{part}.bias"].ravel() for part in _EXPERT_PARTS)
            experts = replace(experts, biases=(of_gate, of_up, of_down))
        return [self._linear([f"{block}.ffn_gate_inp"], x, scores), experts]

    def _index(self, layer: int) -> int:
        """Among the runner's layers of its kind."""
        kind_of = self._config.kind_of
        return sum(kind_of(earlier) == kind_of(layer) for earlier in range(self._first_layer, layer))

    def _linear(self, names: list[str], x: Buffer, out: Buffer, residual: bool = False) -> ops.Matmul:
        matrices = tuple(self._matrices[f"{name}.weight"] for name in names)
        biases = [self._vectors.get(f"{name}.bias") for name in names]
        if all(bias is None for bias in biases):
            return ops.Matmul(x, matrices, out, residual=residual)
        filled = [np.zeros(m.rows, np.float32) if b is None else b for m, b in zip(matrices, biases, strict=True)]
        return ops.Matmul(x, matrices, out, np.concatenate(filled), residual)

    def _buffer(self, name: str, width: int, like: Buffer) -> Buffer:
        return self._buffers.setdefault((name, like.sampled_only), Buffer(width, like.sampled_only))
