"""Turns a model's spec into what a backend needs: the shape of its KV, and the list of its operations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.kv_format import BLOCK_CHANNELS, MIN_GROUPED_HEAD_SIZE, KvFormat, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvHeads, KvShape, RecurrentShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.weights import Weight
from warmslot.models.families import families
from warmslot.models.graph import Graph, TensorInfo
from warmslot.models.spec import AssistantSpec, DeltaNetSpec, ModelSpec, ModelWeights, MoeSpec

_BLANK_LAYER = KvHeads(1, 16)
"""The pages of a model without a `full` layer hold these zeros. The cache still finds prefixes and checkpoints by
their pages, and its budgets bound their number."""


def kv_shape(spec: ModelSpec, layers: range | None = None) -> KvShape:
    attention = spec.attention
    full, sliding = ([attention[at] for at in spec.layers_with(kv, layers)] for kv in ("full", "sliding"))
    paged, in_window = (tuple(KvHeads(each.kv_heads, each.head_size) for each in kind) for kind in (full, sliding))
    if not spec.layers_with("full") and (layers is None or layers.stop == len(spec.layers)):
        paged = (_BLANK_LAYER,)
    mixers = [spec.layers[at].mixer for at in spec.layers_with("recurrent", layers)]
    recurrent = next((each.shape(len(mixers)) for each in mixers if isinstance(each, DeltaNetSpec)), RecurrentShape())
    return KvShape(paged, in_window, sliding[0].window if sliding else 0, recurrent, spec.kv_format)


def with_kv_format(weights: ModelWeights, kv_format: KvFormat, swa_full: bool = False) -> ModelWeights:
    """Raises StartupError if the heads do not suit the format. `swa_full` keeps window layers whole, in pages."""
    spec = weights.spec.with_attention(keeps_window_only=False) if swa_full else weights.spec
    kv_format = kv_format if spec.layers_with("full") else KvFormat()
    for kind, size in ((kind, heads.head_size) for kind in kv_format.types for heads in kv_shape(spec).paged):
        if is_grouped(kind) and size < MIN_GROUPED_HEAD_SIZE:
            raise StartupError(f"a KV cache in {kind} needs heads of {MIN_GROUPED_HEAD_SIZE} or more, not of {size}")
        if is_quantised(kind) and not is_grouped(kind) and size % BLOCK_CHANNELS:
            raise StartupError(f"a KV cache in {kind} needs a head size that {BLOCK_CHANNELS} divides, not {size}")
    return replace(weights, spec=replace(spec, kv_format=kv_format))


def prefill_layers(spec: ModelSpec) -> range:
    """Returns the layers that every token goes through. The later ones keep nothing, and get only the sampled rows."""
    return range(1 + max(at for at, layer in enumerate(spec.layers) if layer.kv not in ("shared", "none")))


def active_block_weights(weights: ModelWeights) -> int:
    """Counts the weights in the blocks that one token of a prompt is multiplied by."""
    total, layers = 0, prefill_layers(weights.spec)
    for name, matrix in weights.matrices.items():
        if (layer := layer_of(name)) is not None and layer in layers:
            ffn = weights.spec.layers[layer].ffn
            rows = matrix.rows // ffn.count * ffn.used if isinstance(ffn, MoeSpec) and "_exps." in name else matrix.rows
            total += rows * matrix.columns
    return total


def layer_of(tensor_name: str) -> int | None:
    return int(tensor_name.split(".")[1]) if tensor_name.startswith("blk.") else None


def expected_tensors(spec: ModelSpec) -> dict[str, TensorInfo]:
    """Finds the tensors that a model must or may have, by building its operations without any."""
    if spec.assistant:
        _build_assistant(g := _assistant_graph(spec, None), spec.assistant)
        return g.tensors
    g = Graph(spec, None, range(len(spec.layers)))
    (_build_head if spec.is_mtp_head else _build_decoder)(g)
    from_model = [name for name in g.tensors if spec.is_mtp_head and layer_of(name) is None]  # see `completed_head`
    return g.tensors | {name: g.tensors[name]._replace(is_required=False) for name in from_model}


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
    _build_decoder(g := Graph(spec, weights, layers, host_expert_layers), hidden_states, weights.has_assistant)
    return g.ops


def passed_rows(op_list: Sequence[Op]) -> Buffer:
    """Returns the buffer in which a part of a model that stops early leaves the rows for the next."""
    return cast(Buffer, vars(op_list[-1])["out"])


def _build_decoder(g: Graph, hidden_states: bool = False, has_assistant: bool = False) -> None:
    stream = g.embed()
    if g.spec.layer_input_size and not g.layers.start:
        g.layer_inputs = families()[g.spec.architecture].layer_inputs(g, stream)
    last = _build_blocks(g, stream)
    if g.layers.stop < len(g.spec.layers):
        g.pass_on(stream)
        return
    g.sample(normed := g.norm("output_norm", last))
    if has_assistant:
        g.ops[-1] = replace(cast(ops.Sample, g.ops[-1]), hidden=normed)
    if hidden_states:  # they need the last halves of blocks again, this time for every row
        step, g.ops = g.ops, []
        _build_halves(g, _halves(g)[1], stream)
        out = g.norm("output_norm", stream, Buffer(stream.width))
        g.ops = [*step, ops.HiddenStates(stream, tuple(g.ops), out)]


def _build_blocks(g: Graph, stream: Buffer) -> Buffer:
    """Returns the residual stream after the graph's layers."""
    for_all, for_sampled = _halves(g)
    g.rope_angles()
    _build_halves(g, for_all, stream)
    if g.layers.stop == len(g.spec.layers):
        _build_halves(g, for_sampled, stream := g.sampled(stream))
    return stream


def _halves(g: Graph) -> tuple[range, range]:
    """Numbers the mixers and FFNs in turn. Returns those that every row needs, and those after the last KV write."""
    first, end = 2 * g.layers.start, 2 * g.layers.stop
    cut = max(first, 2 * prefill_layers(g.spec).stop - 1) if g.layers.stop == len(g.spec.layers) else end
    return range(first, cut), range(cut, end)


def _build_halves(g: Graph, halves: range, stream: Buffer) -> None:
    family = families()[g.spec.architecture]
    for half in halves:
        g.index, is_ffn = divmod(half, 2)
        if g.layer.ffn if is_ffn else g.layer.mixer:
            (family.ffn if is_ffn else family.mixer)(g, stream)
    g.index = None


def head_spec(model: ModelSpec) -> ModelSpec:
    """Describes the model's MTP head, which is one block like the model's last with full attention."""
    block = model.layers[model.layers_with("full")[-1]]
    return replace(model, layers=(block,), kv_format=KvFormat(), is_mtp_head=True)


def completed_head(head: ModelWeights, model: ModelWeights) -> ModelWeights:
    """Gives an MTP head the model's embeddings, last norm and output matrix, unless it has its own."""
    embeddings = model.matrices["token_embd.weight"]
    matrices = {"token_embd.weight": embeddings, "output.weight": model.matrices.get("output.weight", embeddings)}
    vectors = {name: vector for name, vector in model.vectors.items() if layer_of(name) is None}
    return ModelWeights(head.spec, {**matrices, **head.matrices}, {**vectors, **head.vectors})


class HeadOps(NamedTuple):
    ops: list[Op]
    hidden: Buffer  # an input that holds, for each token, the hidden state after the token before
    carried: Buffer  # the head's own hidden state at each draw


def head_ops(head: ModelWeights) -> HeadOps:
    return _build_head(Graph(head.spec, head, range(1)))


def _build_head(g: Graph) -> HeadOps:
    """An MTP head is a model of one block, whose stream starts as a projection of an embedding and a hidden state."""
    width = g.spec.hidden_size
    embedded, hidden, normed, stream = g.embed(), Buffer(width), Buffer(width), Buffer(width)
    joint = g.matrix("blk.0.nextn.eh_proj.weight", width, 2 * width)
    for half, (x, name) in enumerate([(embedded, "enorm"), (hidden, "hnorm")]):
        weight = Weight(joint.type, width, width, partial(_half_of_columns, joint, half), has_factors=joint.has_factors)
        g.ops.append(ops.Matmul(g.norm(f"blk.0.nextn.{name}", x, normed), (weight,), stream, residual=bool(half)))
    normed = g.norm("output_norm", last := _build_blocks(g, stream))
    carried = g.norm("output_norm", last, Buffer(width, sampled_only=True))  # a GPU keeps `normed` only in 16 bits
    g.sample(normed)
    return HeadOps(g.ops, hidden, carried)


def _half_of_columns(weight: Weight, half: int) -> NDArray[np.uint8]:
    blocks, factors = np.hsplit(weight.read(), [weight.blocks_bytes])
    return np.concatenate([np.hsplit(blocks, 2)[half], factors], axis=1)


def assistant_ops(assistant: ModelWeights, kv_layers: range | None = None) -> HeadOps:
    """`kv_layers` are the target's layers on the assistant's device. Raises StartupError if it needs another's KV."""
    assert assistant.spec.assistant
    sources = sorted({each.kv_source or 0 for each in assistant.spec.attention.values()})
    if kv_layers and sources[0] not in kv_layers:
        raise StartupError(
            f"the assistant reads the KV of layer {sources[0]}, and the last device starts at layer {kv_layers.start}; "
            "give that device more layers with -ngl or -ts"
        )
    return _build_assistant(_assistant_graph(assistant.spec, assistant, kv_layers), assistant.spec.assistant)


def _assistant_graph(spec: ModelSpec, weights: ModelWeights | None, kv_layers: range | None = None) -> Graph:
    assert spec.assistant
    return Graph(
        spec, weights, range(len(spec.layers)), kv_layers=kv_layers or range(len(spec.assistant.target.layers))
    )


def _build_assistant(g: Graph, own: AssistantSpec) -> HeadOps:
    """An assistant's stream starts as a projection of its target's embedding and hidden state. Every row has a draw."""
    width = own.target.hidden_size
    embedded, hidden, joined, stream = Buffer(width), Buffer(width), Buffer(2 * width), Buffer(g.spec.hidden_size)
    table = g.matrix("target_embd.weight", g.spec.vocab_size, width, is_required=False)  # no file of its own has it
    g.ops.append(ops.Embed(table, embedded))
    g.scale(embedded, own.target.embedding_scale)
    g.ops += ops.CopyColumns(embedded, 0, joined, 0, width), ops.CopyColumns(hidden, 0, joined, width, width)
    g.rope_angles()
    g.ops.append(ops.Matmul(joined, (g.matrix("nextn.pre_projection.weight", stream.width, joined.width),), stream))
    _build_halves(g, range(2 * len(g.layers)), stream)
    normed = g.norm("output_norm", g.sampled(stream))
    carried = g.linear({"nextn.post_projection": width}, normed)
    if own.clusters:
        g.sample_by_clusters(normed, own.clusters, own.used_clusters)
    else:
        g.sample(normed)
    return HeadOps(g.ops, hidden, carried)
