"""The builder in which a family writes its blocks. It adds the mixers and the FFNs to the parts in `graph_base.py`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.ops import Buffer, Vector
from warmslot.kernels.ranks.spans import experts_of
from warmslot.models.graph_base import GraphBase
from warmslot.models.spec import AttentionSpec, LinearAttentionSpec, MoeSpec

_UNGATED = ("gelu", "relu2")


class Graph(GraphBase):
    def gated_input(self, name: str, x: Buffer, activation: ops.Activation) -> Buffer:
        """Returns the layer's own input, times the activation of a projection of `x`."""
        assert self.layer_inputs and self.index is not None
        size, inputs = self.spec.layer_input_size, self._at_rows_of(x, self.layer_inputs)
        gate, out = self.linear({name: size}, x), self._buffer("gated input", size, x)
        self.ops.append(ops.ActAndMul(gate, out, activation, inputs, self.index * size))
        return out

    def attention(
        self,
        x: Buffer,
        *,
        head_norms: bool = False,
        norms_values: bool = False,
        needs_bias: bool = False,
        sinks: bool = False,
    ) -> Buffer:
        """Returns the heads' results, before the output projection."""
        own = self.layer.mixer
        assert isinstance(own, AttentionSpec)
        size, heads, is_shared = own.head_size, own.heads, own.kv_source is not None
        keys = {} if is_shared else dict.fromkeys(("attn_k", "attn_v"), own.kv_heads * size)
        self.angles(x)  # any copy of them comes before the matmul, which a GPU fuses with what follows it
        qkv = self.linear({"attn_q": heads * size} | keys, x, needs_bias=needs_bias)
        query_norm = self.vector("attn_q_norm.weight", size) if head_norms else None
        key_norm = self.vector("attn_k_norm.weight", size) if head_norms and not is_shared else None
        scores = self.vector("attn_sinks.weight", heads) if sinks else None
        return self.attend(qkv, query_norm, key_norm, norms_values, sinks=scores)

    def attend(
        self,
        qkv: Buffer,
        query_norm: Vector | None = None,
        key_norm: Vector | None = None,
        norms_values: bool = False,
        **fields: Any,
    ) -> Buffer:
        """Stores the rows' KV and attends to it. Further keywords are those of `ops.Attention`."""
        own = self.layer.mixer
        assert isinstance(own, AttentionSpec) and self.index is not None
        source, is_shared = (self.index, False) if own.kv_source is None else (own.kv_source, True)
        index, is_sliding = self._kv_indexes[source], self._kv_owner.layers[source].kv == "sliding"
        out = self._buffer("attention", own.heads * (own.latent.rank if own.latent else own.head_size), qkv)
        # The constant scale costs nothing in the query's norm, if there is one.
        scale = replace(own.temperature, factor=own.query_scale) if query_norm is None else own.temperature
        norms = None if query_norm is None else query_norm * np.float32(own.query_scale), key_norm
        store = ops.RopeStore(
            qkv, self.angles(qkv), index, own.heads, *norms, self.spec.norm_eps, is_sliding, is_shared
        )
        self.ops.append(replace(store, norms_values=norms_values and not is_shared, query_scale=scale))
        is_two_way = bool(self._weights and self._weights.vision and self._weights.vision.is_two_way(own.window))
        attention = ops.Attention(
            qkv, index, own.heads, out, own.window, is_sliding, is_sparse=bool(own.indexer), **fields
        )
        is_symmetric = bool(self.spec.encoder)
        self.ops.append(replace(attention, is_two_way=is_two_way or is_symmetric, is_symmetric=is_symmetric))
        return out

    def by_head(self, name: str, x: Buffer, heads: int, rows: int, columns: int) -> Buffer:
        """Multiplies the first columns of each head by that head's own matrix."""
        weight, out = self.matrix(f"{name}.weight", heads, rows, columns), self._buffer(name, heads * rows, x)
        self.ops.append(ops.MatmulByHead(x, weight, heads, out))
        return out

    def linear_attention(self, x: Buffer) -> Buffer:
        """Returns the value heads' results, before the output projection."""
        own = self.layer.mixer
        assert isinstance(own, LinearAttentionSpec)
        heads, channels = own.value_heads, own.shape().channels
        out, group = self._buffer("linear attention", heads * own.value_size, x), heads // own.key_heads
        rates = dict.fromkeys(["ssm_alpha"] if own.is_mamba else ["ssm_beta", "ssm_alpha"], heads)
        op = ops.LinearAttention(
            self.linear({"attn_qkv": channels, "attn_gate": out.width} | rates, x),
            self.kv_index,
            convolution=np.ascontiguousarray(self.vector("ssm_conv1d.weight", channels, own.taps).T),
            decay=self.vector("ssm_a", heads),
            time_bias=self.vector("ssm_dt.bias", heads),
            norm=None if own.is_mamba else self.vector("ssm_norm.weight", own.value_size),
            eps=self.spec.norm_eps,
            key_head_of=tuple(head % own.key_heads if own.is_tiled else head // group for head in range(heads)),
            out=out,
            bias=self._bias("ssm_conv1d", channels),
            skip=self.vector("ssm_d", heads) if own.is_mamba else None,
            has_sigmoid_gate=own.has_sigmoid_gate,
        )
        self.ops.append(op)
        if own.is_mamba:
            weight, normed = self.vector("ssm_norm.weight", out.width), self.buffer("norm", out)
            self.ops.append(ops.RmsNorm(out, weight, own.norm_eps, normed, out.width // own.key_heads))
            return normed
        return out

    def mlp(
        self, x: Buffer, add_to: Buffer | None = None, activation: ops.Activation = "silu", *, suffix: str = ""
    ) -> Buffer:
        """Runs the layer's MLP, or its shared expert if it has experts. `suffix` ends the tensors' names."""
        own = self.layer.ffn
        assert own
        size = own.shared_size if isinstance(own, MoeSpec) else own.size
        if activation in _UNGATED:
            activated = self.activate(self.linear({f"ffn_up{suffix}": size}, x), activation)
        else:
            both, activated = (
                self.linear({f"ffn_gate{suffix}": size, f"ffn_up{suffix}": size}, x),
                self._buffer("mlp", size, x),
            )
            self.ops.append(ops.ActAndMul(both, activated, activation))
        return self.project(f"ffn_down{suffix}", activated, add_to)

    def experts(
        self,
        x: Buffer,
        add_to: Buffer | None = None,
        *,
        needs_bias: bool = False,
        routed_by: Buffer | None = None,
        activation: ops.Activation = "silu",
        has_scales: bool = False,
        before: Callable[[], object] | None = None,
    ) -> Buffer:
        """Routes each token to some of the layer's experts, by `x` or `routed_by`, and sums their weighted results.

        `before` builds the shared expert. If the others are on the host, it runs while they do.
        """
        own = self.layer.ffn
        assert isinstance(own, MoeSpec) and self.index is not None
        on_host = self.spec.block_of(self.index) < self._host_expert_layers
        if before and not on_host:
            before()
        scores = self.linear({"ffn_gate_inp": own.count}, routed_by or x, needs_bias=needs_bias)
        if before and on_host:
            self.ops.append(ops.SendToHost(x, scores))
            before()
        shapes = {"gate": (own.size, x.width), "up": (own.size, x.width), "down": (x.width, own.size)}
        gate = None if activation in _UNGATED else self.matrix("ffn_gate_exps.weight", own.count, *shapes["gate"])
        up, down = (self.matrix(f"ffn_{part}_exps.weight", own.count, *shapes[part]) for part in ("up", "down"))
        biases = None
        if needs_bias:
            each = [self.vector(f"ffn_{part}_exps.bias", own.count, shapes[part][0]).ravel() for part in shapes]
            biases = each[0], each[1], each[2]
        scales, routing = self.vector("ffn_expert_scales.weight", own.count) if has_scales else None, None
        if by := own.sigmoid:
            routing = ops.SigmoidRouting(self.vector("exp_probs_b.bias", own.count), by.groups, by.used_groups)
            scales = np.full(own.count, by.scale, np.float32)
        out = add_to or self.buffer("experts", x)
        op = ops.Experts(x, scores, own.used, gate, up, down, out, biases, own.renormalises, own.limit, own.alpha)
        op = replace(op, on_host=on_host, activation=activation, scales=scales, residual=add_to is not None)
        op = replace(op, routing=routing, caps=own.caps)
        if shard := self._shard:
            part, held = self.buffer("part of a sum", x), experts_of(shard.rank, shard.ranks, own.count)
            self.ops.append(replace(op, out=part, residual=False, shard=held))
            self.ops.append(ops.SumRanks(part, shard.ranks, out, residual=op.residual))
        else:
            self.ops.append(op)
        return out
