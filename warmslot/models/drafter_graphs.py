"""The operations of the two drafters that read a model's hidden state: an MTP head, and an assistant."""

from dataclasses import replace
from typing import NamedTuple

from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.ops import Buffer, Op
from warmslot.models.decoder import build_blocks, build_halves
from warmslot.models.derived_weights import part_of
from warmslot.models.graph import Graph
from warmslot.models.graph_base import TensorInfo
from warmslot.models.spec import ModelSpec, ModelWeights


class HeadOps(NamedTuple):
    ops: list[Op]
    hidden: Buffer  # an input that holds, for each token, the hidden state after the token before
    carried: Buffer  # the head's own hidden state at each draw


def head_spec(model: ModelSpec) -> ModelSpec:
    """Describes the model's MTP head, which is one block like the model's last with full attention."""
    block = model.layers[model.layers_with("full")[-1]]
    return replace(model, layers=(block,), kv_format=KvFormat(), is_mtp_head=True)


def completed_head(head: ModelWeights, model: ModelWeights) -> ModelWeights:
    """Gives an MTP head the model's embeddings, last norm and output matrix, unless it has its own."""
    embeddings = model.matrices["token_embd.weight"]
    matrices = {"token_embd.weight": embeddings, "output.weight": model.matrices.get("output.weight", embeddings)}
    vectors = {name: vector for name, vector in model.vectors.items() if not name.startswith("blk.")}
    return ModelWeights(head.spec, {**matrices, **head.matrices}, {**vectors, **head.vectors})


def expected_in_head(spec: ModelSpec) -> dict[str, TensorInfo]:
    """Lists an MTP head's tensors. Those outside its block are optional, since the model can supply them."""
    _build_head(g := Graph(spec, None, range(1)))
    return {n: info if n.startswith("blk.") else info._replace(is_required=False) for n, info in g.tensors.items()}


def head_ops(head: ModelWeights) -> HeadOps:
    return _build_head(Graph(head.spec, head, range(1)))


def _build_head(g: Graph) -> HeadOps:
    """An MTP head is a model of one block, whose stream starts as a projection of an embedding and a hidden state."""
    width = g.spec.hidden_size
    embedded, hidden, normed, stream = g.embed(), Buffer(width), Buffer(width), Buffer(width)
    joint = g.matrix("blk.0.nextn.eh_proj.weight", width, 2 * width)
    for half, (x, name) in enumerate([(embedded, "enorm"), (hidden, "hnorm")]):
        weight = part_of(joint, columns=range(half * width, (half + 1) * width))
        g.ops.append(ops.Matmul(g.norm(f"blk.0.nextn.{name}", x, normed), (weight,), stream, residual=bool(half)))
    normed = g.norm("output_norm", last := build_blocks(g, stream))
    carried = g.norm("output_norm", last, Buffer(width, sampled_only=True))  # a GPU keeps `normed` only in 16 bits
    g.sample(normed)
    return HeadOps(g.ops, hidden, carried)


def expected_in_assistant(spec: ModelSpec) -> dict[str, TensorInfo]:
    _build_assistant(g := _assistant_graph(spec, None))
    return g.tensors


def assistant_ops(assistant: ModelWeights, kv_layers: range | None = None) -> HeadOps:
    """`kv_layers` are the target's layers on the assistant's device. Raises StartupError if it needs another's KV."""
    sources = sorted({each.kv_source or 0 for each in assistant.spec.attention.values()})
    if kv_layers and sources[0] not in kv_layers:
        raise StartupError(
            f"the assistant reads the KV of layer {sources[0]}, and the last device starts at layer {kv_layers.start}; "
            "give that device more layers with -ngl or -ts"
        )
    return _build_assistant(_assistant_graph(assistant.spec, assistant, kv_layers))


def _assistant_graph(spec: ModelSpec, weights: ModelWeights | None, kv_layers: range | None = None) -> Graph:
    assert spec.assistant
    kv_layers = kv_layers or range(len(spec.assistant.target.layers))
    return Graph(spec, weights, range(len(spec.layers)), kv_layers=kv_layers)


def _build_assistant(g: Graph) -> HeadOps:
    """An assistant's stream starts as a projection of its target's embedding and hidden state. Every row has a draw."""
    own = g.spec.assistant
    assert own
    width = own.target.hidden_size
    embedded, hidden, joined, stream = Buffer(width), Buffer(width), Buffer(2 * width), Buffer(g.spec.hidden_size)
    g.rope_angles()
    if g.has_ends:
        table = g.matrix("target_embd.weight", g.spec.vocab_size, width, is_required=False)  # no file of its own has it
        g.ops.append(ops.Embed(table, embedded))
        g.scale(embedded, own.target.embedding_scale)
        g.ops += ops.CopyColumns(embedded, 0, joined, 0, width), ops.CopyColumns(hidden, 0, joined, width, width)
        g.ops.append(ops.Matmul(joined, (g.matrix("nextn.pre_projection.weight", stream.width, joined.width),), stream))
    g.broadcast(stream)
    build_halves(g, range(2 * len(g.layers)), stream)
    if not g.has_ends:
        return HeadOps(g.ops, hidden, stream)
    normed = g.norm("output_norm", g.sampled(stream))
    carried = g.linear({"nextn.post_projection": width}, normed)
    if own.clusters:
        g.sample_by_clusters(normed, own.clusters, own.used_clusters)
    else:
        g.sample(normed)
    return HeadOps(g.ops, hidden, carried)
