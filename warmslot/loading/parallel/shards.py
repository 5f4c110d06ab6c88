"""Deals a model's heads, FFN columns and experts out to the ranks of tensor parallelism.

Norms, routers, indexers and shared experts are small, so every rank has them whole. So it has the mixers whose heads
depend on each other: Mamba's with fewer groups than ranks, and those with convolutions around their attention.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.layouts import BLOCK
from warmslot.kernels.ranks.spans import experts_of
from warmslot.models.architecture import block_of
from warmslot.models.derived_weights import part_of
from warmslot.models.spec import (
    AttentionSpec,
    LayerSpec,
    LinearAttentionSpec,
    MlpSpec,
    ModelWeights,
    MoeSpec,
    ReadPair,
    Shard,
)

Runs = list[range]


def shard_of(weights: ModelWeights, rank: int, ranks: int, is_on_gpu: bool) -> ModelWeights:
    """Returns one rank's weights, and reads none. Raises StartupError if a shape does not divide.

    An assistant is dealt out too, since it reads the model's KV. Any other drafter lies whole on the last rank.
    """
    dealer = _Dealer(weights, shard := Shard(rank, ranks, weights.matrices, is_on_gpu))
    dealt = {block: dealer.deal(block, layer) for block, layer in weights.spec.blocks.items()}
    spec = replace(
        weights.spec, layers=tuple(dealt[weights.spec.block_of(at)] for at in range(len(weights.spec.layers)))
    )
    drafter = weights.drafter if shard.is_last else None
    if weights.drafter and (assistant := weights.drafter.spec.assistant):
        drafter = shard_of(weights.drafter, rank, ranks, is_on_gpu)
        drafter = replace(drafter, spec=replace(drafter.spec, assistant=replace(assistant, target=spec)))
    matrices = {name: each for name, each in dealer.matrices.items() if shard.is_last or block_of(name) is not None}
    adapters = tuple(each._replace(changes=own) for each, own in zip(weights.adapters, dealer.changes, strict=True))
    return replace(
        weights, spec=spec, matrices=matrices, vectors=dealer.vectors, drafter=drafter, adapters=adapters, shard=shard
    )


def own_heads(count: int, rank: int, ranks: int) -> range:
    """With fewer heads than ranks, several ranks have the same head."""
    first = count * rank // ranks
    return range(first, first + max(1, count // ranks))


def own_key_heads(layer: LinearAttentionSpec, rank: int, ranks: int) -> Sequence[int]:
    """Lists the key heads that a rank's value heads read, in the order in which those first do."""
    if layer.is_tiled:
        return [head % layer.key_heads for head in own_heads(layer.value_heads, rank, ranks)[: layer.key_heads]]
    return own_heads(layer.key_heads, rank, ranks)


def own_channels(layer: LinearAttentionSpec, rank: int, ranks: int) -> Runs:
    """Returns a rank's channels of the convolution: its queries, its keys and its values."""
    keys, width = own_key_heads(layer, rank, ranks), layer.key_heads * layer.key_size
    values = _columns(own_heads(layer.value_heads, rank, ranks), layer.value_size, 2 * width)
    return [*_columns(keys, layer.key_size), *_columns(keys, layer.key_size, width), *values]


def _columns(heads: Sequence[int], size: int, first: int = 0) -> Runs:
    """Returns the columns of these heads, with neighbours joined."""
    runs = ([head for _, head in run] for _, run in groupby(enumerate(heads), lambda each: each[1] - each[0]))
    return [range(first + run[0] * size, first + (run[-1] + 1) * size) for run in runs]


def _taken(values: NDArray[np.float32], runs: Runs) -> NDArray[np.float32]:
    return np.concatenate([values[run.start : run.stop] for run in runs])


def _read_change(read: ReadPair, runs: Runs) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    down, up = read()
    return down, _taken(up, runs)


class _Dealer:
    """Cuts copies of a model's tables down to one rank's part, layer by layer."""

    def __init__(self, weights: ModelWeights, shard: Shard) -> None:
        self._spec, self._shard, self._place, self._layer = weights.spec, shard, (shard.rank, shard.ranks), 0
        self.matrices, self.vectors = dict(weights.matrices), dict(weights.vectors)
        self.changes = [dict(adapter.changes) for adapter in weights.adapters]

    def deal(self, block: int, layer: LayerSpec) -> LayerSpec:
        self._layer, mixer, ffn = block, layer.mixer, layer.ffn
        if mixer:
            mixer = self._attention(mixer) if isinstance(mixer, AttentionSpec) else self._linear_attention(mixer)
        if ffn:
            ffn = self._mlp(ffn) if isinstance(ffn, MlpSpec) else self._experts(ffn)
        return replace(layer, mixer=mixer, ffn=ffn)

    def _attention(self, own: AttentionSpec) -> AttentionSpec:
        if own.relative:
            return own
        heads, kv_heads = self._heads(own.heads, "attention heads"), self._heads(own.kv_heads, "KV heads", True)
        if latent := own.latent:
            self._take_rows(_columns(heads, latent.key_size + own.head_size - latent.rank), "attn_q", "attn_q_b")
            self._take_rows(_columns(heads, latent.rank), "attn_k_b")
            self._take_rows(_columns(heads, latent.value_size), "attn_v_b")
            self._project("attn_output", len(heads) * latent.value_size)
            return replace(own, heads=len(heads))
        self._take_rows(_columns(heads, own.head_size), "attn_q", "attn_gate")
        self._take_rows(_columns(kv_heads, own.head_size), "attn_k", "attn_v")
        self._take_rows([heads], "attn_sinks")
        self._project("attn_output", len(heads) * own.head_size)
        return replace(own, heads=len(heads), kv_heads=len(kv_heads))

    def _linear_attention(self, own: LinearAttentionSpec) -> LinearAttentionSpec:
        if own.is_mamba and own.key_heads % self._shard.ranks:
            return own
        heads = self._heads(own.value_heads, "recurrent value heads")
        if not own.is_tiled:
            self._heads(own.key_heads, "recurrent key heads", True)
        self._take_rows(own_channels(own, *self._place), "attn_qkv", "ssm_conv1d")
        self._take_rows(_columns(heads, own.value_size), "attn_gate", *["ssm_norm"] * own.is_mamba)
        self._take_rows([heads], "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt", "ssm_d")
        self._project("ssm_out", len(heads) * own.value_size)
        return replace(own, key_heads=len(own_key_heads(own, *self._place)), value_heads=len(heads))

    def _mlp(self, own: MlpSpec) -> MlpSpec:
        if widths := self._summed_widths("ffn_down"):
            columns = self._take_columns("ffn_down", widths)
        else:
            self._require(own.size % (BLOCK * self._shard.ranks) == 0, f"an FFN of {own.size} columns")
            columns = self._shard.part_of(own.size)
            self._take_outputs("ffn_down")
        self._take_rows([columns], "ffn_gate", "ffn_up")
        return MlpSpec(len(columns))

    def _experts(self, own: MoeSpec) -> MoeSpec:
        self._require(own.count >= self._shard.ranks, f"{own.count} experts")
        held = experts_of(*self._place, own.count)
        for part in "gate", "up", "down":
            if not (matrix := self.matrices.get(name := self._name(f"ffn_{part}_exps.weight"))):
                continue
            self.matrices[name] = part_of(matrix, _columns(held, matrix.rows // own.count), experts=own.count)
            if (name := self._name(f"ffn_{part}_exps.bias")) in self.vectors:
                self.vectors[name] = _taken(self.vectors[name].reshape(own.count, -1), [held])
        return own

    def _heads(self, count: int, kind: str, may_repeat: bool = False) -> range:
        ranks = self._shard.ranks
        self._require(count % ranks == 0 or (may_repeat and ranks % count == 0), f"{count} {kind}")
        return own_heads(count, *self._place)

    def _project(self, name: str, width: int) -> None:
        """Deals the matrix that follows some heads, of which each rank has `width` columns."""
        if (widths := self._summed_widths(name)) == [width] * self._shard.ranks:
            self._take_columns(name, widths)
        else:
            self._take_outputs(name)

    def _summed_widths(self, name: str) -> list[int]:
        """Returns the columns that each rank needs for the ranks' sums to add up exactly, if there are such.

        An adapter and act-order mix all columns, and a CPU applies a row's factor only to its finished sum.
        """
        matrix = self.matrices[name := self._name(f"{name}.weight")]
        is_mixed = matrix.read_order or any(name in changes for changes in self.changes)
        if is_mixed or (matrix.has_factors and not self._shard.is_on_gpu):
            return []
        return list(map(sum, self._shard.spans_by_rank(name)))

    def _take_columns(self, name: str, widths: Sequence[int]) -> range:
        first, name = sum(widths[: self._shard.rank]), self._name(f"{name}.weight")
        columns = range(first, first + widths[self._shard.rank])
        self.matrices[name] = part_of(self.matrices[name], columns=columns)
        return columns

    def _take_outputs(self, name: str) -> None:
        width, last = self._spec.hidden_size, self._shard._replace(rank=self._shard.ranks - 1)
        self._require(bool(last.part_of(width)), f"a hidden size of {width}")
        self._take_rows([self._shard.part_of(width)], name)

    def _take_rows(self, runs: Runs, *stems: str) -> None:
        """Cuts whatever the layer has under these names."""
        for name in (self._name(stem + ending) for stem in stems for ending in (".weight", ".bias", "")):
            if name in self.matrices:
                self.matrices[name] = part_of(self.matrices[name], runs)
            if name in self.vectors:
                self.vectors[name] = _taken(self.vectors[name], runs)
            for changes in self.changes:
                if name in changes:
                    changes[name] = changes[name]._replace(read=partial(_read_change, changes[name].read, runs))

    def _name(self, name: str) -> str:
        return f"blk.{self._layer}.{name}"

    def _require(self, divides: bool, shape: str) -> None:
        if not divides:
            model = "the assistant" if self._spec.assistant else "the model"
            raise StartupError(
                f"layer {self._layer} of {model} has {shape}, which tensor parallelism cannot divide among "
                f"{self._shard.ranks} ranks; use fewer devices, or -sm layer"
            )
