"""Turns a model's spec into what a backend needs: the shape of its KV, and the list of its operations."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import cast

from warmslot.errors import StartupError
from warmslot.kernels.kv_format import BLOCK_CHANNELS, MIN_GROUPED_HEAD_SIZE, KvFormat, is_grouped, is_quantised
from warmslot.kernels.kv_spec import HistoryShape, KvHeads, KvShape, RecurrentShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.models.decoder import build_decoder, build_encoder, prefill_layers
from warmslot.models.drafter_graphs import expected_in_assistant, expected_in_head
from warmslot.models.graph import Graph
from warmslot.models.graph_base import TensorInfo
from warmslot.models.spec import AttentionSpec, LinearAttentionSpec, ModelSpec, ModelWeights, MoeSpec

log = logging.getLogger("warmslot.models")

_BLANK_LAYER = KvHeads(1, 16)
"""The pages of a model without a `full` layer hold these zeros. The cache still finds prefixes and checkpoints by
their pages, and its budgets bound their number."""


def kv_shape(spec: ModelSpec, layers: range | None = None) -> KvShape:
    attention, layers = spec.attention, range(len(spec.layers)) if layers is None else layers
    full, sliding = ([attention[at] for at in spec.layers_with(kv, layers)] for kv in ("full", "sliding"))
    parts = [part for each in full for part in _paged_parts(each)]
    paged, keys_only = (
        tuple(heads for heads, _ in parts),
        frozenset(at for at, (_, has_values) in enumerate(parts) if not has_values),
    )
    if not spec.layers_with("full") and layers.stop == len(spec.layers):
        paged = (_BLANK_LAYER,)
    paged = paged[:1] if spec.encoder else paged
    in_window, window = (
        tuple(KvHeads(each.kv_heads, each.head_size) for each in sliding),
        sliding[0].window if sliding else 0,
    )
    mixers = [spec.layers[at].mixer for at in spec.layers_with("recurrent", layers)]
    shapes = (each.shape(len(mixers)) for each in mixers if isinstance(each, LinearAttentionSpec))
    recurrent, history = next(shapes, RecurrentShape()), HistoryShape()
    if width := sum(spec.layers[at].history_width for at in layers):
        history = HistoryShape(spec.history_tokens, width, has_tokens=bool(spec.ngrams and spec.ngrams.layer in layers))
    return KvShape(paged, in_window, window, recurrent, spec.kv_format, keys_only=keys_only, history=history)


def _paged_parts(attention: AttentionSpec) -> Iterator[tuple[KvHeads, bool]]:
    """Yields the layers that it takes in a page, each with whether it has values."""
    yield KvHeads(attention.kv_heads, attention.head_size), not attention.latent
    if attention.indexer:
        yield KvHeads(1, attention.indexer.head_size), False


def with_kv_format(weights: ModelWeights, kv_format: KvFormat, swa_full: bool = False) -> ModelWeights:
    """Raises StartupError if the heads do not suit the format. `swa_full` keeps window layers whole, in pages."""
    spec = weights.spec.with_attention(keeps_window_only=False) if swa_full else weights.spec
    kv_format = kv_format if spec.layers_with("full") and not spec.encoder else KvFormat()
    sizes = {group.head_size for group in kv_shape(spec).groups if group.has_values}
    if not sizes and kv_format != KvFormat():
        log.warning("ignoring the KV type %s: latent attention keeps its one row for each token in f16", kv_format)
        kv_format = KvFormat()
    for kind, size in product(kv_format.types, sorted(sizes)):
        if is_grouped(kind) and size < MIN_GROUPED_HEAD_SIZE:
            raise StartupError(f"a KV cache in {kind} needs heads of {MIN_GROUPED_HEAD_SIZE} or more, not of {size}")
        if is_quantised(kind) and not is_grouped(kind) and size % BLOCK_CHANNELS:
            raise StartupError(f"a KV cache in {kind} needs a head size that {BLOCK_CHANNELS} divides, not {size}")
    return replace(weights, spec=replace(spec, kv_format=kv_format))


def active_block_weights(weights: ModelWeights) -> int:
    """Counts the weights in the blocks that one token of a prompt is multiplied by."""
    total, blocks, passes = 0, weights.spec.blocks, Counter(map(weights.spec.block_of, prefill_layers(weights.spec)))
    for name, matrix in weights.matrices.items():
        if (block := block_of(name)) is not None and block in passes:
            ffn = blocks[block].ffn
            rows = matrix.rows // ffn.count * ffn.used if isinstance(ffn, MoeSpec) and "_exps." in name else matrix.rows
            total += passes[block] * rows * matrix.columns
    return total


def block_of(tensor_name: str) -> int | None:
    return int(tensor_name.split(".")[1]) if tensor_name.startswith("blk.") else None


def expected_tensors(spec: ModelSpec) -> dict[str, TensorInfo]:
    """Finds the tensors that a model must or may have, by building its operations without any."""
    if spec.assistant:
        return expected_in_assistant(spec)
    if spec.is_mtp_head:
        return expected_in_head(spec)
    (build_encoder if spec.encoder else build_decoder)(g := Graph(spec, None, range(len(spec.layers))))
    return g.tensors


def build_ops(
    weights: ModelWeights, *, hidden_states: bool = False, host_expert_layers: int = 0, layers: range | None = None
) -> list[Op]:
    """Returns the model's operations. The last one samples, unless one for the hidden states follows it.

    `layers` selects a part of the model. A part that starts after layer 0 takes its rows as inserted ones, and one that
    stops early leaves them in `passed_rows`. `host_expert_layers` counts from the model's layer 0.
    """
    spec = weights.spec
    layers = range(len(spec.layers)) if layers is None else layers
    if not layers or layers.step != 1 or not {layers.start, layers.stop} <= set(spec.split_points()):
        raise ValueError(f"{layers} is no stretch of the model's {len(spec.layers)} layers that can run on its own")
    g = Graph(spec, weights, layers, host_expert_layers)
    if spec.encoder:
        build_encoder(g)
    else:
        build_decoder(g, hidden_states, weights.has_assistant)
    return g.ops


def passed_rows(op_list: Sequence[Op]) -> Buffer:
    """Returns the buffer in which a part of a model that stops early leaves the rows for the next."""
    return cast(Buffer, vars(op_list[-1])["out"])
