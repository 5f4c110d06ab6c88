"""Llama, Mistral, Qwen2 and Qwen3 as operations: one decoder, with or without certain biases and norms."""

from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import KvShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.models.config import ModelConfig, ModelWeights


def kv_shape(config: ModelConfig) -> KvShape:
    return KvShape(config.layers, config.kv_heads, config.head_size)


def build_ops(weights: ModelWeights, *, hidden_states: bool = False) -> list[Op]:
    """The last operation samples, unless one for the hidden states follows."""
    config, layers = weights.config, _Layers(weights)
    embeddings = weights.matrices["token_embd.weight"]
    stream, sampled = Buffer(config.hidden_size), Buffer(config.hidden_size, sampled_only=True)
    logits = Buffer(config.vocab_size, sampled_only=True)

    program: list[Op] = [ops.Embed(embeddings, stream), layers.rope_angles]
    states = [layers.hidden_states(stream)] if hidden_states else []
    for layer in range(config.layers):
        program += layers.attention(layer, stream)
        if layer == config.layers - 1:  # no KV is written after this, so only embeddings need the other rows
            program.append(ops.SelectSampled(stream, sampled))
            stream = sampled
        program += layers.feed_forward(layer, stream)
    norm = layers.norm("output_norm", stream)
    head = weights.matrices.get("output.weight", embeddings)
    return [
        *program,
        norm,
        ops.Matmul(norm.out, (head,), logits, weights.vectors.get("output.bias")),
        ops.Sample(logits),
        *states,
    ]


class _Layers:
    """The parts of a decoder block. Every block works in the same buffers."""

    def __init__(self, weights: ModelWeights) -> None:
        self._weights, self._config = weights, weights.config
        self._buffers: dict[tuple[str, bool], Buffer] = {}
        frequencies = np.array(self._config.rope_frequencies, np.float32)
        self.rope_angles = ops.RopeAngles(frequencies, self._config.rope_gain, Buffer(self._config.head_size))

    def norm(self, name: str, x: Buffer) -> ops.RmsNorm:
        weight = self._weights.vectors[f"{name}.weight"]
        return ops.RmsNorm(x, weight, self._config.norm_eps, self._buffer("normed", x.width, x))

    def attention(self, layer: int, stream: Buffer) -> list[Op]:
        config, block = self._config, f"blk.{layer}"
        qkv = self._buffer("qkv", (config.heads + 2 * config.kv_heads) * config.head_size, stream)
        mixed = self._buffer("mixed", config.heads * config.head_size, stream)
        norm = self.norm(f"{block}.attn_norm", stream)
        query_norm, key_norm = (self._weights.vectors.get(f"{block}.attn_{part}_norm.weight") for part in "qk")
        return [
            norm,
            self._linear([f"{block}.attn_{part}" for part in "qkv"], norm.out, qkv),
            ops.RopeStore(qkv, self.rope_angles.out, layer, config.heads, query_norm, key_norm, config.norm_eps),
            ops.Attention(qkv, layer, config.heads, mixed, config.windows[layer]),
            self._linear([f"{block}.attn_output"], mixed, stream, residual=True),
        ]

    def feed_forward(self, layer: int, stream: Buffer) -> list[Op]:
        block = f"blk.{layer}"
        both = self._buffer("gate and up", 2 * self._config.ffn_size, stream)
        gated = self._buffer("gated", self._config.ffn_size, stream)
        norm = self.norm(f"{block}.ffn_norm", stream)
        return [
            norm,
            self._linear([f"{block}.ffn_gate", f"{block}.ffn_up"], norm.out, both),
            ops.Gate(both, gated),
            self._linear([f"{block}.ffn_down"], gated, stream, residual=True),
        ]

    def hidden_states(self, stream: Buffer) -> ops.HiddenStates:
        """From the stream after the last attention."""
        norm = replace(self.norm("output_norm", stream), out=Buffer(stream.width))
        return ops.HiddenStates(stream, (*self.feed_forward(self._config.layers - 1, stream), norm), norm.out)

    def _linear(self, names: list[str], x: Buffer, out: Buffer, residual: bool = False) -> ops.Matmul:
        matrices = tuple(self._weights.matrices[f"{name}.weight"] for name in names)
        biases = [self._weights.vectors.get(f"{name}.bias") for name in names]
        if all(bias is None for bias in biases):
            return ops.Matmul(x, matrices, out, residual=residual)
        filled = [np.zeros(m.rows, np.float32) if b is None else b for m, b in zip(matrices, biases, strict=True)]
        return ops.Matmul(x, matrices, out, np.concatenate(filled), residual)

    def _buffer(self, name: str, width: int, like: Buffer) -> Buffer:
        return self._buffers.setdefault((name, like.sampled_only), Buffer(width, like.sampled_only))
