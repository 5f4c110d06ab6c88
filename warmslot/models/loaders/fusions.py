"""Taking apart the tensors in which a file has joined several projections."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from warmslot.errors import StartupError
from warmslot.models.loaders.tensors import Tensor
from warmslot.models.loaders.views import Floats, Picked
from warmslot.models.shapes import ARCHITECTURES, Tensors
from warmslot.models.spec import ModelSpec


class _Fusion(NamedTuple):
    name: str
    parts: dict[str, int]  # each has so many rows in turn
    turns: int = 1  # within one matrix
    experts: tuple[int, ...] = ()  # their number, if it is a stack


def unfused(config: ModelSpec, tensors: Tensors) -> dict[str, Tensor]:
    apart = dict(tensors)
    for layer in range(config.layers):
        for fusion in _fusions(config, layer):
            for suffix, columns in (("weight", (config.hidden_size,)), ("bias", ())):
                if not (whole := apart.pop(f"blk.{layer}.{fusion.name}.{suffix}", None)):
                    continue
                period = sum(fusion.parts.values())
                whole.require_shape((*fusion.experts, fusion.turns * period, *columns))
                for (part, rows), end in zip(fusion.parts.items(), accumulate(fusion.parts.values()), strict=True):
                    if (name := f"blk.{layer}.{part}.{suffix}") in apart:
                        raise StartupError(f"tensor {name} is stored twice: on its own, and in {whole.name}")
                    apart[name] = (Picked.of if columns else _picked_values)(whole, period, range(end - rows, end))
    return apart


def _picked_values(whole: Tensor, period: int, taken: range) -> Floats:
    return Floats.of(whole, whole.read_vector().reshape(-1, period)[:, taken].reshape(*whole.shape[:-1], -1))


def _fusions(config: ModelSpec, layer: int) -> Iterator[_Fusion]:
    """A part may be a fusion itself, which then comes later."""
    if config.delta and config.kind_of(layer) == "recurrent":
        shape = config.delta.shape
        yield _Fusion("attn_qkv_gate", {"attn_qkv": shape.channels, "attn_gate": shape.value_heads * shape.value_size})
        yield _Fusion("ssm_beta_alpha", {"ssm_beta": shape.value_heads, "ssm_alpha": shape.value_heads})
    else:
        is_gated, size = ARCHITECTURES[config.architecture].attention_gate, config.head_size
        keys = config.kv_heads * size
        yield _Fusion("attn_qkv", {"attn_q": config.heads * size * (1 + is_gated), "attn_k": keys, "attn_v": keys})
        if is_gated:
            yield _Fusion("attn_q", {"attn_q": size, "attn_gate": size}, turns=config.heads)
    if experts := config.experts:
        run = 1 if config.architecture == "gpt-oss" else experts.size  # GPT-OSS alternates their rows
        yield _Fusion(
            "ffn_gate_up_exps", {"ffn_gate_exps": run, "ffn_up_exps": run}, experts.size // run, (experts.count,)
        )
