"""Compares a backend's kernels with their references, in named checks that raise and need no test framework."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

from warmslot.kernels import ops
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import RecurrentShape
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType
from warmslot.kernels.reference.comparisons import (
    act_order,
    adapters,
    assistant,
    attention_kinds,
    decoder,
    drafts,
    encoders,
    history,
    kv_quant,
    mixed_kv,
    moe,
    operations,
    overlap,
    parts,
    states,
    two_way,
    wide_rows,
)
from warmslot.kernels.reference.comparisons.backend import Backend, Build
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.moe import Mixture
from warmslot.kernels.reference.comparisons.operations import Heads

Size = Literal["tiny", "quick", "full"]
"""`tiny` suits the simulator. `quick` launches every kernel that an exact server can, and `full` adds larger shapes."""

Comparison = tuple[str, Callable[[], None]]

_KINDS: tuple[WeightType, ...] = get_args(WeightType)
_MIXED_STEPS = (1, 63, 255, 300), (1, 1, 1, 1), (17, 1, 1, 211), (1, 2, 270, 1), (1, 1, 1, 1)
_LONG_STEPS = (2000, 1), (1500, 70), (40, 1), (1, 1)
_ALONE, _TOGETHER = [600, 1, 1], [(1, 1), (7, 3), (33, 1), (300, 70)]
_CHUNKS = 1, 2, 61, 1, 200, 1, 1, 17, 300, 1
_DRAFT_ROUNDS = (2, 5), (0, 4), (1, 3), (7, 0), (0, 0)
_TINY_NET, _SMALL_NET = RecurrentShape(1, 1, 16, 1, 16, 2), RecurrentShape(2, 2, 48, 6, 32, 4)


def comparisons(
    build: Build, device: Literal["cpu", "cuda"], size: Size, features: Collection[str] | None = None
) -> Iterator[Comparison]:
    """Yields the checks of some features, or of all `FEATURES`. `kv_features` names further features."""
    backend = Backend(build, device)
    if device == "cuda" and (features is None or "core" in features):  # a CPU runs one step at a time
        yield (
            "sampling ahead",
            partial(overlap.sampling_ahead, backend, *((40, 30) if size == "tiny" else (32_003, 700))),
        )
    for feature in FEATURES if features is None else sorted(features):
        for name, check, *arguments in (FEATURES.get(feature) or _kv_checks(feature))(size):
            yield name, partial(check, backend, *arguments)


def kv_features(kv_format: KvFormat, head_size: int) -> set[str]:
    """Returns the feature of a KV format. There are too many formats to list, so its name describes the format."""
    if kv_format == KvFormat():
        return set()
    tail = f" {kv_format.tail_type}" if kv_format.tail_tokens else ""
    return {f"kv {head_size} {kv_format.keys} {kv_format.values}{tail}"}


def _kv_checks(feature: str) -> Callable[[Size], Iterator[tuple]]:
    words: list[Any] = feature.split()
    _, head_size, keys, values, *tail_type = words
    return partial(_quantised_kv, KvFormat.of(keys, values, len(tail_type), *tail_type), int(head_size))


def features_of(op_list: Sequence[ops.Op]) -> set[str]:
    """Returns the features whose kernels these operations launch."""
    stores = [op for op in op_list if isinstance(op, ops.RopeStore)]
    is_mixed = len({(op.heads, op.qkv.width, op.angles.width, op.queries_only) for op in stores}) > 1
    features = {"core", "mixed kv"} if is_mixed else {"core"}
    if any(isinstance(op, ops.Attention) and op.is_two_way for op in op_list):
        features.add("two-way attention")
    for op in op_list:
        matrices = op.weights if isinstance(op, ops.Matmul) else (op.down,) if isinstance(op, ops.Experts) else ()
        if any(weight.read_order for weight in matrices):
            features.add("act order")
        if isinstance(op, ops.Attention):
            kinds = {"wide heads": op.out.width > 256 * op.heads, "sparse": op.is_sparse, "relative": op.relative}
            features.update(name for name, has in kinds.items() if has)
        if isinstance(op, ops.Experts) and op.routing:
            features.add("sigmoid routing")
        if isinstance(op, ops.Matmul) and op.adapters:
            features.add("adapters")
        match op:
            case ops.LayerNorm() | ops.Attention(is_symmetric=True):
                features.add("encoders")
            case ops.Matmul(weights=weights):
                features.update(weight.type for weight in weights)
            case ops.Embed(table=table) if table:
                features.add(table.type)
            case ops.CopyColumns() | ops.ActAndMul(up=ops.Buffer()):
                features.add("layer inputs")
            case ops.ClusteredLogits():
                features |= {"clusters", op.weight.type}
            case ops.Experts(on_host=False):
                features.update(f"experts in {weight.type}" for weight in (*op.ups, op.down))
            case ops.MatmulByHead():
                features |= {"latent", f"heads in {op.weight.type}"}
            case (
                ops.CompareParts() | ops.AttendToParts() | ops.PickColumns() | ops.Activate(activation="silu" | "relu2")
            ):
                features.add("streams")
            case ops.Convolve():
                features.add("history")
            case ops.LinearAttention(norm=None) | ops.LinearAttention(has_sigmoid_gate=True):
                features |= {"states", "mamba and sigmoid gates"}
            case ops.LinearAttention() | ops.Attention(sliding=True):
                features.add("states")
            case ops.Add() | ops.Scale() | ops.SoftCap() | ops.ActAndMul(activation="gelu_tanh"):
                features.add("general")
            case ops.HiddenStates():
                features |= features_of(op.ops)
    return features


def _core(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "rms norm", operations.rms_norm, 96
        yield "SiLU and multiply", operations.act_and_mul, 96
        yield "sigmoid gate", operations.sigmoid_gate, 96
        yield "rope angles", operations.rope_angles, 48
        yield "attention", operations.attention, Heads(2, 1, 16, is_normed=True), [(3,), (1,)]
        yield "query scales", operations.query_scales, Heads(2, 1, 16)
        yield "sampling", operations.sampling, 40
        yield "moving pages", operations.moving_pages, Heads(2, 1, 16)
        return
    is_full = size == "full"
    for width in [96, 4096, 8224] if is_full else [4128]:
        yield f"rms norm of {width}", operations.rms_norm, width
        yield f"SiLU and multiply of {width}", operations.act_and_mul, width
        yield f"sigmoid gate of {width}", operations.sigmoid_gate, width
    yield "rope angles", operations.rope_angles, 96
    yield "rope angles on three axes", operations.rope_axes, 64
    yield "query scales", operations.query_scales, Heads(4, 2, 128, rotated=64)
    yield "further columns of inserted rows", operations.inserted_columns, 160
    yield "inserted rows", operations.inserted_rows, "f16", 160
    yield "inserted rows without a table", operations.inserted_rows, None, 160
    yield "selecting sampled rows", operations.select_sampled, 1056
    every = [Heads(9, 3, 64, has_sinks=True), Heads(4, 2, 128, 300, True), Heads(2, 1, 256, is_normed=True, rotated=64)]
    for heads in *every, *[Heads(7, 1, 80, 100)] * is_full:
        yield f"attention, {heads}", operations.attention, heads, _MIXED_STEPS
    if is_full:
        yield "attention over thousands of tokens", operations.attention, Heads(8, 2, 128), _LONG_STEPS
        mixed = [("q8_0", 16), ("q8_0", 48), ("q8_0", 1), ("bf16", 16), ("q4_0", 40), ("q6_k", 3)]
        yield "matmul of mixed types, with a bias and a residual", operations.matmul, mixed, 768, [7, 70], True
    for vocab_size in [259, 151_936] if is_full else [32_003]:
        yield f"sampling from {vocab_size} tokens", operations.sampling, vocab_size
    yield "moving pages", operations.moving_pages, Heads(4, 2, 80, rotated=32)
    yield "a whole decoder", decoder.matches_reference, Shape("f16", Heads(4, 2, 64, 50), 128, 320), 90
    yield "exactness in any batch", decoder.is_exact, Shape("f16", Heads(8, 2, 128), 1024, 1056), _ALONE, _TOGETHER
    yield "steps in flight", decoder.passes_tokens_on, Shape("f16", Heads(4, 2, 64), 128, 320), 8


def _wide_heads(size: Size) -> Iterator[tuple]:
    heads, steps = Heads(8, 1, 512, is_normed=True), [(1,)] if size == "tiny" else _MIXED_STEPS
    yield f"attention, {heads}", operations.attention, heads, steps


def _general(size: Size) -> Iterator[tuple]:
    yield "GELU, scale, add and soft cap", operations.general_ops, 96 if size == "tiny" else 4128


def _layer_inputs(size: Size) -> Iterator[tuple]:
    yield "norms, gates and copies of parts of a row", wide_rows.parts_of_rows, 32 if size == "tiny" else 1056
    yield "a stand-in for inserted rows", wide_rows.stand_in, "f16" if size == "tiny" else "q8_0"


MIXED_FORMATS = KvFormat(), KvFormat.of("q8_0", "q8_0"), KvFormat.of("kvarn4", "kvarn4")
MIXED_LAYERS = (
    Heads(4, 2, 64, is_normed=True, norms_values=True),
    Heads(6, 3, 32, 70, sliding=True),
    Heads(4, 2, 64, 90, rotated=32),
    Heads(4, 1, 128, has_sinks=True),
    Heads(2, 1, 80, 70, sliding=True, rotated=16),
    Heads(2, 2, 64),
)


def _mixed_kv(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        layers = Heads(2, 1, 16), Heads(1, 1, 32, 2, sliding=True), Heads(2, 2, 32, rotated=16)
        yield "mixed and shared KV", mixed_kv.matches_single_layers, layers, KvFormat(), [3, 1]
        yield "attention with a norm on the values", operations.attention, Heads(1, 1, 16, norms_values=True), [(2,)]
        return
    normed = Heads(4, 2, 256, is_normed=True, norms_values=True)
    yield "attention with a norm on the values", operations.attention, normed, [(70, 1), (1, 3)]
    for each in MIXED_FORMATS:
        yield f"mixed and shared KV in {each}", mixed_kv.matches_single_layers, MIXED_LAYERS, each, [70, 1, 330, 2, 1]


def _in_whole_blocks(kind: WeightType, columns: int) -> int:
    block = LAYOUTS[kind].columns if kind in LAYOUTS else BLOCK
    return -(-columns // block) * block


def _weights(kind: WeightType, size: Size) -> Iterator[tuple]:
    whole = partial(_in_whole_blocks, kind)
    yield f"embedding, {kind}", operations.embed, kind, whole(32 if size == "tiny" else 288)
    if size == "tiny":
        yield f"matmul, {kind}", operations.matmul, [(kind, 19)], whole(64), [3]
        return
    for rows, columns in [(1, whole(32)), (333, whole(1056)), (2064, 4096)] if size == "full" else [(333, whole(1056))]:
        yield f"matmul, {kind}, {rows} x {columns}", operations.matmul, [(kind, rows)], columns, [1, 9, 70, 600]
    if size == "full" and kind in ("bf16", "q8_0", "q4_0", "q4_k", "q6_k"):
        shape = Shape(kind, Heads(8, 2, 128), 1024, whole(1056))
        yield f"exactness in any batch, {kind}", decoder.is_exact, shape, _ALONE, _TOGETHER


_LARGE_MIXTURES = (
    Mixture(("q4_k", "q4_k", "q5_0"), 128, 8, 256, 96),
    Mixture(("q4_k", "q5_k", "q6_k"), 3, 2, 2048, 768),
    Mixture(("mxfp4", "mxfp4", "mxfp4"), 32, 4, 160, 160, is_clamped=True),
    Mixture(("mxfp4", "mxfp4", "mxfp4"), 2, 1, 2880, 2880, is_clamped=True),
    Mixture(("iq4_nl", "bf16", "iq4_nl"), 256, 8, 64, 32, renormalises=False),
)


def _experts(kind: WeightType, size: Size) -> Iterator[tuple]:
    if size == "tiny":
        if kind == "q4_0":  # the types differ only in what the matmul's comparison covers
            yield "experts", moe.experts, Mixture((kind, kind, kind), 2, 1, 32, 32), [1]
            yield "experts with GELU", moe.experts, Mixture((kind, kind, kind), 2, 1, 32, 32, is_gelu=True), [1]
        return
    hidden_size, ffn_size = _in_whole_blocks(kind, 288), _in_whole_blocks(kind, 160)
    shape = Mixture((kind, kind, kind), 5, 2, hidden_size, ffn_size, is_clamped=kind == "mxfp4")
    yield str(shape), moe.experts, shape, [1, 13, 150]
    yield str(shape := shape._replace(is_clamped=False, is_gelu=True)), moe.experts, shape, [1, 13]
    for shape in _LARGE_MIXTURES * (size == "full"):
        if shape.kinds[0] == kind:
            yield str(shape), moe.experts, shape, [1, 3, 12 if shape.hidden_size > 1024 else 200]


def _act_order(size: Size) -> Iterator[tuple]:
    if size != "tiny":
        yield "matmul in act-order", act_order.matmul, "q4_0", 1056, [1, 9, 70]
        shape = Mixture(("q4_0", "q4_0", "q4_0"), 5, 2, 288, 160, has_act_order=True)
        yield str(shape), moe.experts, shape, [1, 13, 150]


def _states(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "states", states.moving_states, Heads(2, 1, 16, 5, sliding=True), _TINY_NET, [66]
        return
    steps = (1, 2, 70), (1, 1, 1), (9, 0, 2), (1, 1, 1)
    yield "delta net", states.linear_attention, _SMALL_NET, steps
    if size == "full":
        yield "delta net of 48 heads of 128", states.linear_attention, RecurrentShape(1, 16, 128, 48, 128, 4), steps
    ring = Heads(8, 1, 64, 128, sliding=True, has_sinks=True)
    yield f"attention, {ring}", operations.attention, ring, _MIXED_STEPS * 2
    yield "moving states", states.moving_states, ring, _SMALL_NET, [0, 1, 127, 128, 191, 192, 1000]
    shape = Shape("f16", ring, 128, 160, 4, _SMALL_NET, Mixture(("f16", "f16", "f16"), 8, 2, 128, 96))
    yield "exactness in any batch, with states and experts", decoder.is_exact, shape, _ALONE, _TOGETHER


def _mamba(size: Size) -> Iterator[tuple]:
    steps = [(3,), (1,)] if size == "tiny" else [(1, 2, 70), (1, 1, 1), (9, 0, 2), (1, 1, 1)]
    net = _TINY_NET if size == "tiny" else _SMALL_NET
    yield "Mamba-2", states.linear_attention, (mamba := replace(net, is_mamba=True)), steps
    yield "delta net with a sigmoid gate", states.linear_attention, net, steps, True
    if size != "tiny":
        shape = Shape("f16", Heads(4, 2, 64), 128, 160, 3, mamba)
        yield "exactness in any batch, with Mamba-2", decoder.is_exact, shape, _ALONE, _TOGETHER
        yield "drafts, with Mamba-2", drafts.leave_no_trace, shape, 250, _DRAFT_ROUNDS
    if size == "full":
        yield "Mamba-2 of 64 heads of 64", states.linear_attention, RecurrentShape(1, 8, 128, 64, 64, 4, True), steps


def _streams(size: Size) -> Iterator[tuple]:
    yield "gates, norms and means of residual streams", parts.streams, 32 if size == "tiny" else 2592


def _history(size: Size) -> Iterator[tuple]:
    width, steps = (32, [(1, 2), (7, 1)]) if size == "tiny" else (1056, [(1, 2, 70), (1, 1, 1), (9, 5, 2), (1, 1, 1)])
    yield "convolutions and n-grams", history.looking_back, width, steps


def _by_head(kind: WeightType, size: Size) -> Iterator[tuple]:
    if size != "tiny":
        yield f"matmul by head, {kind}", parts.matmul_by_head, kind, 5, 96, _in_whole_blocks(kind, 160), [1, 13, 150]


def _latent(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "latent attention", attention_kinds.latent, 2, 32, 16, [2, 1]
        yield "matmul by head", parts.matmul_by_head, "q4_0", 2, 32, 32, [1, 2]
    else:
        yield "latent attention", attention_kinds.latent, 20, 512, 64, _CHUNKS


def _sparse(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "sparse attention", attention_kinds.sparse, Heads(1, 1, 16), 1, [12, 1]
        return
    for each in MIXED_FORMATS:
        yield f"sparse attention over {each}", attention_kinds.sparse, Heads(6, 2, 256), 5, _CHUNKS, each


def _relative(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "relative attention", attention_kinds.relative, Heads(2, 1, 16), 2, [3, 1]
        return
    for heads, each in (
        (Heads(6, 2, 128, 100, sliding=True), KvFormat()),
        *((Heads(4, 2, 128), f) for f in MIXED_FORMATS),
    ):
        yield f"relative attention, {heads}, over {each}", attention_kinds.relative, heads, 301, _CHUNKS, each


def _sigmoid_routing(size: Size) -> Iterator[tuple]:
    experts, used, counts = (4, 1, [1]) if size == "tiny" else (72, 6, [1, 13, 150])
    plain = Mixture(("f16", "f16", "f16"), experts, used, 32, 32, groups=1)
    for shape in plain._replace(is_capped=True), plain._replace(groups=experts // 9 or 2, is_gated=False):
        yield str(shape), moe.experts, shape, counts


def _two_way(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "two-way attention", two_way.attention, Heads(1, 1, 16), KvFormat(), 1, 4
        return
    for heads in Heads(4, 2, 128), Heads(2, 1, 256, 100, sliding=True):
        yield f"two-way attention, {heads}", two_way.attention, heads, KvFormat(), 460, 630


def _adapters(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "LoRA adapters", adapters.adapters, "f16", 32, (32, 6, 26), 2
    else:
        yield "LoRA adapters", adapters.adapters, "f16", 2080, (160, 134, 90), 130


def _encoders(size: Size) -> Iterator[tuple]:
    yield "look-up, layer norm and exact GELU", encoders.rows, 96 if size == "tiny" else 4128
    yield "a matmul that may round", encoders.rounded_matmul, *((32, 3) if size == "tiny" else (1536, 130))
    heads, length = (Heads(1, 1, 16, 2), 5) if size == "tiny" else (Heads(3, 1, 256, 100), 600)
    yield "a window in both directions", encoders.symmetric_window, heads, length


def _drafts(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        shape = Shape("f16", Heads(2, 1, 16), 32, 32, 1, RecurrentShape(1, 1, 16, 1, 32, 2))
        yield "drafts", drafts.leave_no_trace, shape, 0, [(0, 1)]
        return
    shape = Shape("f16", Heads(8, 1, 64, 128, sliding=True), 128, 160, 4, _SMALL_NET)
    yield "drafts, with recurrent and sliding-window layers", drafts.leave_no_trace, shape, 250, _DRAFT_ROUNDS


def _borrowed_kv(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "borrowed KV", assistant.borrowed_kv, KvFormat(), 2, [3]
        return
    for each in KvFormat(), KvFormat.of("q4_0", "q4_0", 64), KvFormat.of("kvarn4", "kvarn4"):
        yield f"borrowed KV in {each}", assistant.borrowed_kv, each, 65, [1, 63, 1, 62, 1, 127, 1, 1, 126, 1, 1]


def _clusters(size: Size) -> Iterator[tuple]:
    if size == "tiny":
        yield "logits by clusters", assistant.clustered_logits, "f16", 2, 32, [1]
        return
    for kind in "f16", "q8_0":
        yield f"logits by clusters, {kind}", assistant.clustered_logits, kind, 70, 96, [1, 5]


def _quantised_kv(kv_format: KvFormat, head_size: int, size: Size) -> Iterator[tuple]:
    name, heads = f"{kv_format}, heads of {head_size}", Heads(6, 2, head_size)
    yield f"moving pages of {name}", kv_quant.moving_pages, heads._replace(rotated=head_size // 8 * 8), kv_format
    if size == "tiny":
        if head_size <= 64:
            yield f"attention over {name}", kv_quant.attention, Heads(1, 1, head_size, 140), kv_format, 384, [1]
        return
    yield f"attention over {name}", kv_quant.attention, heads, kv_format, 0, [1, 190, 3, 260, 1, 57, 2, 130]
    if kv_format.has_groups:
        yield f"packing {name}", kv_quant.packing, heads, kv_format
    windowed = heads._replace(window=300, has_sinks=True)
    yield f"exactness over {name}", kv_quant.is_exact, windowed, kv_format, 380, [270], [1, 2, 64, 70, 60, 9, 63, 1]
    if head_size % 16 == 0:
        shape = Shape("f16", heads, 128, 160, 1, format=kv_format)
        yield f"drafts over {name}", drafts.leave_no_trace, shape, 378, _DRAFT_ROUNDS
    if size == "full":
        yield f"a window with sinks over {name}", kv_quant.attention, windowed, kv_format, 1000, [1, 100, 1]
        yield f"two-way attention over {name}", two_way.attention, heads, kv_format, 460, 630


_SOME_FORMATS = "256 kvarn4 kvarn4 f16", "512 q8_0 kvarn4 f16", "64 q4_0 kvarn7 bf16", "128 q8_0 q8_0", "96 bf16 q4_0"

FEATURES: dict[str, Callable[[Size], Iterator[tuple]]] = {
    "core": _core,
    "wide heads": _wide_heads,
    "general": _general,
    "layer inputs": _layer_inputs,
    "mixed kv": _mixed_kv,
    **{kind: partial(_weights, kind) for kind in _KINDS},
    **{f"experts in {kind}": partial(_experts, kind) for kind in _KINDS},
    **{f"heads in {kind}": partial(_by_head, kind) for kind in _KINDS},
    "sigmoid routing": _sigmoid_routing,
    "act order": _act_order,
    "states": _states,
    "mamba and sigmoid gates": _mamba,
    "streams": _streams,
    "history": _history,
    "latent": _latent,
    "sparse": _sparse,
    "relative": _relative,
    "drafts": _drafts,
    "two-way attention": _two_way,
    "adapters": _adapters,
    "encoders": _encoders,
    "borrowed kv": _borrowed_kv,
    "clusters": _clusters,
    **{f"kv {each}": _kv_checks(f"kv {each}") for each in _SOME_FORMATS},
}
"""Groups of comparisons, so that a server need not compile the kernels of other models to check its own."""
