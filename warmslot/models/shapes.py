"""The tensors that a configuration calls for, under GGUF's names, and the check of a file's against them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from warmslot.errors import StartupError
from warmslot.kernels.weights import BLOCK
from warmslot.models.spec import ModelSpec

if TYPE_CHECKING:  # it needs the gguf package, which the GPU's checks do without
    from warmslot.models.loaders.tensors import Tensor

Tensors = Mapping[str, "Tensor"]  # by GGUF's names
Shapes = dict[str, tuple[int, ...]]


class Traits(NamedTuple):
    """What an architecture has, though no size in its configuration says so."""

    head_norms: bool = False
    biased: tuple[str, ...] = ()  # any other projection of a dense block may have a bias too
    attention_gate: bool = False
    sinks: bool = False
    hybrid: bool = False  # has delta-net layers, and RoPE with axes on a part of each head
    experts: bool = False


_QKV = ("attn_q", "attn_k", "attn_v")
_QWEN35 = Traits(head_norms=True, attention_gate=True, hybrid=True)
ARCHITECTURES = {
    "llama": Traits(),
    "qwen2": Traits(biased=_QKV),
    "qwen3": Traits(head_norms=True),
    "qwen3moe": Traits(head_norms=True, experts=True),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(experts=True),
    "gpt-oss": Traits(
        biased=("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), sinks=True, experts=True
    ),
}


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is loaded as a `Weight`, in which experts are stacked by rows. The others are read as floats."""
    return len(shape) > 1 and name.endswith(".weight") and "conv1d" not in name


def expected_shapes(config: ModelSpec) -> tuple[Shapes, Shapes]:
    """The tensors that a model must have, and those that it may have."""
    hidden, biased = config.hidden_size, ARCHITECTURES[config.architecture].biased
    required: Shapes = {"token_embd.weight": (config.vocab_size, hidden), "output_norm.weight": (hidden,)}
    optional: Shapes = {"output.weight": (config.vocab_size, hidden), "output.bias": (config.vocab_size,)}
    if config.is_mtp_head:  # it uses its model's where it has none
        optional |= required
        required = {f"blk.0.nextn.{norm}.weight": (hidden,) for norm in ("enorm", "hnorm")}
        required["blk.0.nextn.eh_proj.weight"] = (hidden, 2 * hidden)
    for layer in range(config.layers):
        projections, others = _delta_net(config) if config.kind_of(layer) == "recurrent" else _attention(config)
        projections |= _feed_forward(config)
        others |= {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,)}
        required |= {f"blk.{layer}.{name}.weight": shape for name, shape in projections.items()}
        required |= {f"blk.{layer}.{name}": shape for name, shape in others.items()}
        for name, shape in projections.items():
            if name in biased or len(shape) == 2:
                (required if name in biased else optional)[f"blk.{layer}.{name}.bias"] = shape[:-1]
    return required, optional


def _attention(config: ModelSpec) -> tuple[Shapes, Shapes]:
    traits, hidden = ARCHITECTURES[config.architecture], config.hidden_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    projections: Shapes = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    projections["attn_output"] = (hidden, queries)
    others: Shapes = {}
    if traits.attention_gate:
        projections["attn_gate"] = (queries, hidden)
    if traits.head_norms:
        others |= {"attn_q_norm.weight": (config.head_size,), "attn_k_norm.weight": (config.head_size,)}
    if traits.sinks:
        others["attn_sinks.weight"] = (config.heads,)
    return projections, others


def _delta_net(config: ModelSpec) -> tuple[Shapes, Shapes]:
    assert config.delta
    shape, hidden = config.delta.shape, config.hidden_size
    heads, values = shape.value_heads, shape.value_heads * shape.value_size
    projections: Shapes = {
        "attn_qkv": (shape.channels, hidden),
        "attn_gate": (values, hidden),
        "ssm_beta": (heads, hidden),
        "ssm_alpha": (heads, hidden),
        "ssm_out": (hidden, values),
    }
    others: Shapes = {
        "ssm_conv1d.weight": (shape.channels, shape.taps),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (shape.value_size,),
    }
    return projections, others


def _feed_forward(config: ModelSpec) -> Shapes:
    hidden, experts = config.hidden_size, config.experts

    def gated_unit(suffix: str, size: int, *count: int) -> Shapes:
        inward, outward = (*count, size, hidden), (*count, hidden, size)
        return {f"ffn_gate{suffix}": inward, f"ffn_up{suffix}": inward, f"ffn_down{suffix}": outward}

    if not experts:
        return gated_unit("", config.ffn_size)
    shapes = {"ffn_gate_inp": (experts.count, hidden)} | gated_unit("_exps", experts.size, experts.count)
    if config.ffn_size:
        shapes |= {"ffn_gate_inp_shexp": (1, hidden)} | gated_unit("_shexp", config.ffn_size)
    return shapes


def check_sizes(config: ModelSpec) -> None:
    sizes = [("hidden size", config.hidden_size, BLOCK)]
    if config.ffn_size or not config.experts:
        sizes.append(("feed-forward size", config.ffn_size, BLOCK))
    sizes += [
        ("head size", config.head_size, 16),
        ("rotated part of a head", config.rotated_size, 16),
        ("total size of the query heads", config.heads * config.head_size, BLOCK),
        ("number of query heads", config.heads, config.kv_heads),
    ]
    if experts := config.experts:
        sizes.append(("size of an expert", experts.size, BLOCK))
        if not 0 < experts.used <= experts.count:
            raise StartupError(f"a token cannot use {experts.used} of {experts.count} experts")
    if config.delta:
        shape = config.delta.shape
        sizes += [
            ("key size of the linear attention", shape.key_size, 16),
            ("value size of the linear attention", shape.value_size, 16),
            ("total size of the value heads", shape.value_heads * shape.value_size, BLOCK),
            ("number of value heads", shape.value_heads, shape.key_heads),
        ]
    for name, size, multiple in sizes:
        if size % multiple or not size:
            raise StartupError(f"the {name} is {size}, and only multiples of {multiple} are supported")
    if all(config.kind_of(layer) != "paged" for layer in range(config.layers)):
        raise StartupError("models without a layer of full attention are not supported")


def check_shapes(config: ModelSpec, tensors: Tensors) -> None:
    required, optional = expected_shapes(config)
    expected = required | optional
    for name, tensor in tensors.items():
        if name not in expected:
            raise StartupError(
                f"tensor {tensor.name!r} has no place in a {config.architecture} model of {config.layers} layers"
            )
        tensor.require_shape(expected[name])
    if missing := [name for name in required if name not in tensors]:
        raise StartupError(f"tensor {missing[0]} is missing ({len(missing)} in all)")
