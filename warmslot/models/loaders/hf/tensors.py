"""Gives the tensors of a transformers checkpoint GGUF's names, and joins those that GGUF stores as one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gguf import GGMLQuantizationType as TensorType

from warmslot.errors import StartupError
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.loaders.views import Mxfp4, Stacked

_NAME = re.compile(
    r"(?:(?:model|language_model|text_model|mtp)\.)*"  # an embedding model has none of these
    r"(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?:[._](?P<part>weight|bias|blocks|scales))?"
)
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})(\..+)")
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction": "exp_probs_b",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
} | {
    f"mlp.{module}{part}_proj": f"ffn_{part}{suffix}"
    for module, suffix in (("", ""), ("experts.", "_exps"), ("shared_expert.", "_shexp"), ("shared_experts.", "_shexp"))
    for part in ("gate", "up", "down")
}


def unused_names(modules: Iterable[str] = ()) -> re.Pattern[str]:
    """Matches a vision encoder, an MTP head, these further modules, and constants that older checkpoints keep."""
    names = "|".join(["visual", "vision_model", "connector", "mtp", *modules])
    return re.compile(rf"(?:model\.)?(?:{names})\..*|.*rotary_emb\.inv_freq|.*\.position_ids")


def with_gguf_names(
    stored: Iterable[Tensor], own_names: Mapping[str, str], plain: Callable[[str], str] = str
) -> dict[str, Tensor]:
    """`plain` rewrites a name before it is looked up. An unknown name stays as it is, and is refused later."""
    tensors: dict[str, Tensor] = {}
    modules = {**_GGUF_NAMES, **own_names}
    for name, tensor in _with_stacked_experts(stored):
        if (match := _NAME.fullmatch(plain(name))) and (module := modules.get(match["module"])):
            block = f"blk.{match['layer']}." if match["layer"] else ""
            name = f"{block}{module}.{match['part'] or 'weight'}"
        if name in tensors:
            raise StartupError(f"tensor {tensor.name} is stored twice")
        tensors[name] = tensor
    _join_mxfp4(tensors)
    return tensors


def _with_stacked_experts(stored: Iterable[Tensor]) -> Iterable[tuple[str, Tensor]]:
    stacks: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
    for tensor in stored:
        if match := _ONE_EXPERT.fullmatch(tensor.name):
            stacks[match[1] + match[3]].append((int(match[2]), tensor))
        else:
            yield tensor.name, tensor
    for name, numbered in stacks.items():
        yield name, Stacked.of_experts(name, numbered)


def _join_mxfp4(tensors: dict[str, Tensor]) -> None:
    """Makes one matrix of each pair of tensors in which a checkpoint keeps MXFP4's codes and their scales."""
    for name, tensor in list(tensors.items()):
        stem, _, part = name.rpartition(".")
        if part == "blocks" and isinstance(tensor, StoredTensor) and f"{stem}.weight" not in tensors:
            scales = tensors.pop(f"{stem}.scales", None)
            if not scales or len(scales.shape) != 3 or {scales.type, tensor.type} != {TensorType.I8}:
                raise StartupError(f"tensor {tensor.name} must be U8, with U8 scales of three dimensions beside it")
            tensor.require_shape((*scales.shape, 16))
            *rows, blocks = scales.shape
            codes = replace(tensor, shape=(*rows, blocks * 16))
            tensors[f"{stem}.weight"] = Mxfp4(tensor.name, TensorType.MXFP4, (*rows, blocks * 32), codes, scales)
            del tensors[name]
