"""Puts a family's blocks in order, after the embeddings and before the sampling or the pooling, in a `Graph`."""

from dataclasses import replace
from typing import cast

from warmslot.kernels import ops
from warmslot.kernels.ops import Buffer
from warmslot.models.families import families
from warmslot.models.graph import Graph
from warmslot.models.spec import ModelSpec


def prefill_layers(spec: ModelSpec) -> range:
    """Returns the layers that every token goes through. The later ones keep nothing, and get only the sampled rows."""
    return range(1 + max(at for at, layer in enumerate(spec.layers) if layer.kv not in ("shared", "none")))


def build_decoder(g: Graph, hidden_states: bool = False, has_assistant: bool = False) -> None:
    """`hidden_states` adds the operation that embeddings need. An assistant needs only the sampled rows' states."""
    last = build_blocks(g, stream := _build_inputs(g))
    if g.layers.stop < len(g.spec.layers):
        g.pass_on(stream)
        return
    family = families()[g.spec.architecture]
    if g.has_ends:
        g.sample(normed := family.after_blocks(g, last))
        if has_assistant:
            g.ops[-1] = replace(cast(ops.Sample, g.ops[-1]), hidden=normed)
    if hidden_states:  # they need the last halves of blocks again, this time for every row
        step, g.ops = g.ops, []
        build_halves(g, _halves(g)[1], stream)
        out = family.after_blocks(g, stream) if g.has_ends else stream
        g.ops = [*step, ops.HiddenStates(stream, tuple(g.ops), out)]


def _build_inputs(g: Graph) -> Buffer:
    """Returns the residual stream before the graph's layers, and sets those layers' own inputs."""
    family, size = families()[g.spec.architecture], g.spec.layer_input_size
    stream = g.embed() if g.has_ends else Buffer(g.spec.stream_width)
    if g.has_ends and not g.layers.start:
        stream = family.after_embeddings(g, stream)
    if size and not g.has_ends:
        g.layer_inputs = Buffer(size * len(g.spec.layers))
    elif size and not g.layers.start:
        g.layer_inputs = family.layer_inputs(g, stream)
    for buffer in filter(None, (stream, g.layer_inputs)):
        g.broadcast(buffer)
    return stream


def build_encoder(g: Graph) -> None:
    family = families()[g.spec.architecture]
    stream = family.after_embeddings(g, g.embed())
    g.rope_angles()
    build_halves(g, range(2 * len(g.spec.layers)), stream)
    step, g.ops = g.ops, []
    out = family.after_blocks(g, stream)
    g.ops = [*step, ops.HiddenStates(stream, tuple(g.ops), out)]


def build_blocks(g: Graph, stream: Buffer) -> Buffer:
    """Returns the residual stream after the graph's layers."""
    for_all, for_sampled = _halves(g)
    g.rope_angles()
    build_halves(g, for_all, stream)
    if g.layers.stop == len(g.spec.layers):
        build_halves(g, for_sampled, stream := g.sampled(stream))
    return stream


def _halves(g: Graph) -> tuple[range, range]:
    """Returns the halves of blocks that every row needs, and those after the last KV write."""
    first, end = 2 * g.layers.start, 2 * g.layers.stop
    of_all_rows = 2 * prefill_layers(g.spec).stop - 1 + families()[g.spec.architecture].convolves_ffn
    cut = max(first, of_all_rows) if g.layers.stop == len(g.spec.layers) else end
    return range(first, cut), range(cut, end)


def build_halves(g: Graph, halves: range, stream: Buffer) -> None:
    """Half 2n is the mixer of layer n, and half 2n + 1 is its FFN."""
    family = families()[g.spec.architecture]
    for half in halves:
        g.index, is_ffn = divmod(half, 2)
        if g.layer.ffn if is_ffn else g.layer.mixer:
            (family.ffn if is_ffn else family.mixer)(g, stream)
    g.index = None
