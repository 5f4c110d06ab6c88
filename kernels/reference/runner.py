"""The reference backend: each operation in a few lines of torch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial, singledispatchmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import layer_norm, silu

from warmslot.kernels import kv_codec, ops
from warmslot.kernels.interface import BlockingRunner, KvBlob, SequenceChunk, adapter_scales, sampled_chunks
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES, LAYOUTS, WeightType
from warmslot.kernels.reference.attention import Cache, RowExtras
from warmslot.kernels.reference.experts import ACTIVATIONS, activated, route
from warmslot.kernels.reference.sampling import sample
from warmslot.kernels.reference.state import State, linear_attention
from warmslot.kernels.reference.weights import dequantise
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.kernels.weights import Weight

NUMERICS_VERSION = 2
"""Raise it with any change that can alter a bit of KV, since it goes into the hashes of stored pages."""


def round_to_int8_blocks(x: torch.Tensor, columns: int = BLOCK) -> torch.Tensor:
    """Rounds an input as a quantised matmul does."""
    blocks = x.unflatten(-1, (-1, columns))
    largest = blocks.abs().amax(-1, keepdim=True)
    inverse = torch.tensor(127.0) / largest.clamp(min=1e-30)
    return ((blocks * inverse).round() * largest / 127).flatten(-2)


def round_to_int8_groups(x: torch.Tensor) -> torch.Tensor:
    """Rounds an input for 16-bit sums with levels of 8 bits, adding in the order of `cpu/matmul/round_blocks.py`."""

    def over_groups(values: torch.Tensor) -> torch.Tensor:
        return values.sum(-4, keepdim=True).sum(-3, keepdim=True).sum(-1, keepdim=True)

    blocks = x.unflatten(-1, (-1, 2, 2, 4, 2))
    doubled = over_groups(blocks.abs()) + over_groups(blocks).abs()
    units = torch.tensor(30.875) / doubled.amax(-2, keepdim=True).clamp(min=1e-30)
    inverse = units * (2 * 124.875) / (doubled * units + (0.5 + 2**-10)).round()
    return ((blocks * inverse).round() / inverse).flatten(-5)


def input_rounding(kind: WeightType, has_short_sums: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns the rounding of the input that a CPU uses for one of INTEGER_TYPES."""
    if has_short_sums and np.ptp(LAYOUTS[kind].levels) > 128:
        return round_to_int8_groups
    return partial(round_to_int8_blocks, columns=LAYOUTS[kind].columns)


def rms_norm(x: torch.Tensor, weight: ops.Vector | None, eps: float) -> torch.Tensor:
    return x if weight is None else x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * torch.tensor(weight)


def rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    width = angles.shape[-1]
    (a, b), (cos, sin) = heads[..., :width].chunk(2, -1), angles[:, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., width:]], -1)


class ReferenceRunner(BlockingRunner):
    def __init__(self, op_list: Sequence[ops.Op], kv: KvShape, *, has_short_sums: bool = False) -> None:
        isa, sums = torch.backends.cpu.get_cpu_capability().lower(), "short" if has_short_sums else "long"
        self.numerics = f"reference/{isa}/{sums}/{NUMERICS_VERSION}"
        self._roundings = {kind: input_rounding(kind, has_short_sums) for kind in INTEGER_TYPES}
        self._ops, self._kv = op_list, kv
        self._states: dict[int, State] = defaultdict(lambda: State(kv))
        self._cache = Cache(kv, self._states)
        self._values: dict[ops.Buffer, torch.Tensor] = {}
        self._batch: Sequence[SequenceChunk] = ()
        self._outputs: list[SamplerOutput] = []
        self._chosen: list[NDArray[np.bool_]] = []  # by the last `SelectTokens`, for each chunk

    def compute(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]:
        self._batch, self._outputs = batch, []
        for chunk in batch:
            self._states[chunk.state].reject_drafts(chunk.position)
        for op in self._ops:
            if not isinstance(op, ops.HiddenStates):
                self._apply(op)
        return self._outputs

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        states = self._ops[-1]
        assert isinstance(states, ops.HiddenStates)
        for op in states.ops:
            self._apply(op)
        return self._values[states.out].numpy

    def copy_page(self, source: int, target: int) -> None:
        self._cache.pages[target] = self._cache.pages[source].copy()

    def read_rows(self, page: int, count: int) -> bytes:
        return self._cache.blob(page, count)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        if shift:
            blob = kv_codec.shifted(self._kv, blob, ops.key_frequencies(self._ops, len(self._kv.paged)), shift)
        rows = np.frombuffer(blob, np.uint8).reshape(-1, self._kv.token_bytes)
        self._cache.pages[page][offset : offset + len(rows)] = rows

    def copy_state(self, source: int, target: int, position: int) -> None:
        self._states[target] = deepcopy(self._states[source])
        self._states[target].reject_drafts(position)

    def read_state(self, state: int, position: int) -> bytes:
        return self._states[state].blob(position)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self._states[state].load(position, blob)

    def read(self, buffer: ops.Buffer, rows: int) -> NDArray[np.float32]:
        return self._values[buffer][:rows].numpy().copy()

    def write(self, buffer: ops.Buffer, values: NDArray[np.float32]) -> None:
        self._values[buffer] = torch.tensor(values)

    def close(self) -> None:
        self._cache.pages.clear()

    def _by_chunk(self, rows: torch.Tensor) -> Iterable[tuple[SequenceChunk, torch.Tensor]]:
        return zip(self._batch, rows.split([len(chunk.tokens) for chunk in self._batch]), strict=True)

    def _sampled_rows(self) -> list[int]:
        ends = np.cumsum([len(chunk.tokens) for chunk in self._batch])
        return [row for end, each in zip(ends, self._batch, strict=True) for row in range(end - len(each.draws), end)]

    def _heads(self, op: ops.RopeStore | ops.Attention) -> torch.Tensor:
        return self._values[op.qkv].unflatten(1, (-1, self._kv.heads(op.layer, op.sliding).head_size))

    def _positions(self) -> torch.Tensor:
        return torch.cat([torch.arange(chunk.position, chunk.end) for chunk in self._batch])

    def _put(self, buffer: ops.Buffer, to: int | list[int], values: torch.Tensor) -> None:
        """Writes the listed columns, or those from `to` on, and keeps the others."""
        out = self._values.get(buffer)
        out = out.clone() if out is not None and len(out) == len(values) else torch.zeros(len(values), buffer.width)
        out[:, to if isinstance(to, list) else slice(to, to + values.shape[1])] = values
        self._values[buffer] = out

    def _input_of(self, weight: Weight, x: torch.Tensor, experts: torch.Tensor | int = 0) -> torch.Tensor:
        """Rounds the input in the blocks that the weight's order of columns makes."""
        if not (rounded := self._roundings.get(weight.type)):
            return x
        if not weight.read_order:
            return rounded(x)
        order = torch.tensor(weight.read_order()).long()[experts].expand_as(x)
        return torch.empty_like(x).scatter(1, order, rounded(x.gather(1, order)))

    @singledispatchmethod
    def _apply(self, op: ops.Op) -> None:
        raise TypeError(f"no reference for {type(op).__name__}")

    @_apply.register
    def _embed(self, op: ops.Embed) -> None:
        tokens = [token for chunk in self._batch for token in chunk.tokens]
        out = dequantise(op.table)[tokens] if op.table else torch.zeros(len(tokens), op.out.width)
        for chunk, own in self._by_chunk(out):
            if chunk.inserted and op.table and op.stand_in is not None:
                own[chunk.inserted.indexes.tolist()] = dequantise(op.table)[op.stand_in]
            elif chunk.inserted:
                own[chunk.inserted.indexes.tolist()] = torch.tensor(chunk.inserted.rows[:, : op.out.width])
        self._values[op.out] = out

    @_apply.register
    def _inserted_columns(self, op: ops.InsertedColumns) -> None:
        self._values[op.out] = out = torch.zeros(sum(len(chunk.tokens) for chunk in self._batch), op.out.width)
        for chunk, own in self._by_chunk(out):
            if chunk.inserted:
                indexes, rows = chunk.inserted
                own[indexes.tolist()] = torch.tensor(rows[:, op.first : op.first + op.out.width])

    @_apply.register
    def _look_up(self, op: ops.LookUp) -> None:
        rows = [range(c.position, c.end) if c.coordinates is None else c.coordinates[:, op.axis] for c in self._batch]
        self._values[op.out] = torch.tensor(op.table[np.concatenate(rows)])

    @_apply.register
    def _layer_norm(self, op: ops.LayerNorm) -> None:
        weight, bias = torch.tensor(op.weight), torch.tensor(op.bias)
        self._values[op.out] = layer_norm(self._values[op.x], [op.x.width], weight, bias, op.eps)

    @_apply.register
    def _activate(self, op: ops.Activate) -> None:
        self._values[op.out] = ACTIVATIONS[op.activation](self._values[op.x][:, : op.out.width])

    @_apply.register
    def _rms_norm(self, op: ops.RmsNorm) -> None:
        parts = self._values[op.x].unflatten(1, (-1, size := op.size or len(op.weight)))
        self._values[op.out] = rms_norm(parts, op.weight.reshape(-1, size), op.eps).flatten(1)

    @_apply.register
    def _clip_length(self, op: ops.ClipLength) -> None:
        x = self._values[op.x][:, op.first : op.first + len(op.weight)] * torch.tensor(op.weight)
        parts = x.unflatten(1, (-1, op.size))
        clipped = (parts * (op.limit / (parts.norm(dim=2, keepdim=True) + 1e-6)).clamp(max=1)).flatten(1)
        scales = 1 + op.growth * ((self._positions() + 1) / op.period).clamp(min=1).log()
        self._put(op.out, op.to, clipped * scales[:, None])

    @_apply.register
    def _compare_parts(self, op: ops.CompareParts) -> None:
        terms = (self._values[op.x] * self._values[op.y]).unflatten(1, (op.out.width, -1))
        products = terms.sum(2) / terms.shape[2] ** 0.5
        self._values[op.out] = products.sign() * products.abs().clamp(min=1e-6).sqrt()

    @_apply.register
    def _attend_to_parts(self, op: ops.AttendToParts) -> None:
        parts = self._values[op.x].unflatten(1, (-1, width := len(op.query)))[:, list(op.parts)]
        parts = rms_norm(parts, np.ones(1, np.float32), op.eps)
        shares = (parts @ torch.tensor(op.query) / width**0.5).softmax(1)
        self._put(op.out, op.to, (shares[..., None] * parts).sum(1))

    @_apply.register
    def _matmul_by_head(self, op: ops.MatmulByHead) -> None:
        x = self._input_of(op.weight, self._values[op.x].unflatten(1, (op.heads, -1))[..., : op.weight.columns])
        matrices = dequantise(op.weight).unflatten(0, (op.heads, -1))
        self._values[op.out] = torch.einsum("rhc,hoc->rho", x, matrices).flatten(1)

    @_apply.register
    def _matmul(self, op: ops.Matmul) -> None:
        x = self._values[op.x]
        out = torch.cat([self._input_of(w, x) @ dequantise(w).T for w in op.weights], 1)
        for part in op.adapters:
            (down, up), scales = map(torch.tensor, part.read()), adapter_scales(self._batch, op.x.sampled_only)
            out[:, part.first : part.first + part.rows] += torch.tensor(scales[:, [part.adapter]]) * x @ down.T @ up.T
        if op.residual:
            out += self._values[op.out]
        self._values[op.out] = out if op.bias is None else out + torch.tensor(op.bias)

    @_apply.register
    def _act_and_mul(self, op: ops.ActAndMul) -> None:
        x, width = self._values[op.x], op.out.width
        up = self._values[op.up][:, op.up_start :] if op.up else x[:, width:]
        self._values[op.out] = ACTIVATIONS[op.activation](x[:, :width]) * up[:, :width]

    @_apply.register
    def _copy_columns(self, op: ops.CopyColumns) -> None:
        self._put(op.out, op.to, self._values[op.x][:, op.first : op.first + op.width])

    @_apply.register
    def _pick_columns(self, op: ops.PickColumns) -> None:
        self._put(op.out, op.targets.tolist(), self._values[op.x][:, op.sources.tolist()])

    @_apply.register
    def _add(self, op: ops.Add) -> None:
        self._values[op.out] = self._values[op.out] + self._values[op.x]

    @_apply.register
    def _scale(self, op: ops.Scale) -> None:
        self._values[op.out] = self._values[op.x] * op.factor

    @_apply.register
    def _soft_cap(self, op: ops.SoftCap) -> None:
        self._values[op.out] = op.cap * (self._values[op.x] / op.cap).tanh()

    @_apply.register
    def _sigmoid_gate(self, op: ops.SigmoidGate) -> None:
        gates = self._values[op.gate][:, op.gate_start :].sigmoid().repeat_interleave(op.span, 1)
        gated = op.gain * self._values[op.x].repeat(1, gates.shape[1] // op.x.width) * gates
        out = gated.unflatten(1, (-1, op.out.width)).sum(1)
        self._values[op.out] = out + self._values[op.out] if op.residual else out

    @_apply.register
    def _tanh_gates(self, op: ops.TanhGates) -> None:
        (a, b), (f, g) = self._values[op.x].chunk(2, 1), self._values[op.gates].tanh().chunk(2, 1)
        self._values[op.out] = (1 - f) * a + g * b

    @_apply.register
    def _send_to_host(self, op: ops.SendToHost) -> None: ...

    @_apply.register
    def _experts(self, op: ops.Experts) -> None:
        x, count = self._values[op.x], op.scores.width
        chosen, routing_weights = route(op, self._values[op.scores])
        weights = (op.gate or op.up, op.up, op.down)
        matrices = [dequantise(weight).unflatten(0, (count, -1)) for weight in weights]

        def apply(part: int, experts: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            out = torch.einsum("roc,rc->ro", matrices[part][experts], self._input_of(weights[part], x, experts))
            return out + torch.tensor(op.biases[part]).view(count, -1)[experts] if op.biases else out

        out = self._values[op.out].clone() if op.residual else torch.zeros(len(x), op.out.width)
        for experts, weight in zip(chosen.T, routing_weights.T, strict=True):
            out += weight[:, None] * apply(2, experts, activated(op, apply(0, experts, x), apply(1, experts, x)))
        self._values[op.out] = out

    @_apply.register
    def _linear_attention(self, op: ops.LinearAttention) -> None:
        out = []
        for chunk, own in self._by_chunk(self._values[op.x]):
            state, certain = self._states[chunk.state], len(own) - len(chunk.checks)
            if not chunk.position:
                state.recurrent[op.layer] = 0
            for count, rows in enumerate([own[:certain], *own[certain:, None]], certain - 1):
                if count >= certain:
                    earlier = state.before_drafts.setdefault(chunk.position + count, state.recurrent.clone())
                    earlier[op.layer] = state.recurrent[op.layer]
                heads, gates = linear_attention(op, self._kv.recurrent, state.recurrent[op.layer], rows)
                out.append(
                    rms_norm(heads, op.norm, op.eps).flatten(1)
                    * (gates.sigmoid() if op.has_sigmoid_gate else silu(gates))
                )
        self._values[op.out] = torch.cat(out)

    @_apply.register
    def _convolve(self, op: ops.Convolve) -> None:
        chunks = self._by_chunk(self._values[op.x])
        out = op.gain * torch.cat([self._states[each.state].convolve(op, each.position, own) for each, own in chunks])
        out = silu(out) if op.has_silu else out
        self._put(op.out, op.to, out + self._values[op.out][:, op.to : op.to + out.shape[1]] if op.residual else out)

    @_apply.register
    def _look_up_ngrams(self, op: ops.LookUpNgrams) -> None:
        rows = [row for chunk in self._batch for row in self._states[chunk.state].ngram_rows(op, chunk)]
        self._values[op.out] = dequantise(op.table)[rows].view(-1, op.out.width)

    @_apply.register
    def _rope_angles(self, op: ops.RopeAngles) -> None:
        positions = self._positions()[:, None].repeat(1, len(op.frequencies)).float()
        for chunk, own in self._by_chunk(positions):
            if op.axes and chunk.coordinates is not None:
                own[:] = torch.tensor(chunk.coordinates[:, op.axes])
        angles = positions * torch.tensor(op.frequencies)
        self._values[op.out] = torch.cat([angles.cos(), angles.sin()], 1) * op.gain

    @_apply.register
    def _rope_store(self, op: ops.RopeStore) -> None:
        heads, angles = self._heads(op), self._values[op.angles]
        if not len(heads):
            return
        queries = rotate(rms_norm(heads[:, : op.heads], op.query_norm, op.eps), angles)
        chunks = sampled_chunks(self._batch) if op.qkv.sampled_only else self._batch
        positions, scale = torch.cat([torch.arange(each.position, each.end) for each in chunks]), op.query_scale
        queries *= (scale.factor * (1 + scale.growth * (positions // scale.period).log1p()))[:, None, None]
        heads[:, : op.heads] = torch.tensor(self._cache.rotated(op, kv_codec.KEYS, queries.numpy()))
        if op.queries_only:
            return
        keys, *values = heads[:, op.heads :].split(self._kv.heads(op.layer, op.sliding).kv_heads, 1)
        keys = rotate(rms_norm(keys, op.key_norm, op.eps), self._values[op.key_angles or op.angles])
        if op.norms_values:
            values = [rms_norm(values[0], np.ones(1, np.float32), op.eps)]
        for chunk, own in self._by_chunk(torch.stack([keys, *values], 1)):
            self._cache.store(op, chunk, own.numpy().transpose(1, 2, 0, 3))

    @_apply.register
    def _select_tokens(self, op: ops.SelectTokens) -> None:
        queries = self._values[op.qkv].unflatten(1, (op.heads + 1, -1))[:, : op.heads]
        self._chosen = [self._cache.select(op, *each) for each in self._by_chunk(queries)]

    @_apply.register
    def _attention(self, op: ops.Attention) -> None:
        own, count = self._heads(op)[:, : op.heads], sum(len(chunk.tokens) for chunk in self._batch)
        queries, rows = torch.zeros(count, *own.shape[1:]), self._sampled_rows() if op.qkv.sampled_only else slice(None)
        queries[rows] = own
        out, first = [], 0
        for index, (chunk, own) in enumerate(self._by_chunk(queries)):
            taken = slice(first, first := first + len(own))
            relative, sinks = (self._values[each][taken] if each else None for each in (op.relative, op.row_sinks))
            extras = RowExtras(self._chosen[index] if op.is_sparse else None, relative, sinks)
            out.append(self._cache.attend(op, chunk, own, extras))
        self._values[op.out] = torch.cat(out)[rows]

    @_apply.register
    def _select_sampled(self, op: ops.SelectSampled) -> None:
        self._values[op.out] = self._values[op.x][self._sampled_rows()]

    @_apply.register
    def _clustered_logits(self, op: ops.ClusteredLogits) -> None:
        products = self._input_of(op.weight, self._values[op.x]) @ dequantise(op.weight).T
        ranks = self._values[op.scores].argsort(dim=1, descending=True, stable=True).argsort(1)
        is_chosen = (ranks < op.used).repeat_interleave(op.out.width // op.scores.width, 1)
        self._values[op.out] = products.where(is_chosen, ops.UNCHOSEN_LOGIT)[:, torch.tensor(op.tokens).argsort()]

    @_apply.register
    def _sample(self, op: ops.Sample) -> None:
        draws = [draw for chunk in self._batch for draw in chunk.draws]
        self._outputs = [sample(logits, draw) for logits, draw in zip(self._values[op.logits], draws, strict=True)]
