"""Checks that an encoder is whole and fits its text model."""

import hashlib
import math

from warmslot.errors import StartupError
from warmslot.models.image_layouts import GridLayout, TileLayout
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.quant import is_supported, unsupported
from warmslot.models.spec import ModelSpec
from warmslot.models.vision import VisionModel
from warmslot.multimodal.loader import QWEN, SMOL, EncoderSpec
from warmslot.text.tokenizer import Tokenizer

_ARCHITECTURES = {SMOL: ("llama",), QWEN: ("qwen35", "qwen35moe")}
_LAYOUTS: dict[str, type[TileLayout | GridLayout]] = {SMOL: TileLayout, QWEN: GridLayout}


def could_read_images(model: ModelSpec, tokenizer: Tokenizer) -> bool:
    """Says whether any supported encoder could fit the model."""
    return any(not _misfit(family, model, tokenizer) for family in _ARCHITECTURES)


def assemble(spec: EncoderSpec, model: ModelSpec, tokenizer: Tokenizer) -> VisionModel:
    tower, layout, tensors = spec
    if misfit := _misfit(tower.family, model, tokenizer):
        raise StartupError(misfit)
    if (width := _out_width(spec)) != model.hidden_size:
        raise StartupError(f"it is for a model of width {width}, and this one has {model.hidden_size}")
    check_encoder(spec)
    opening, pad = (tokenizer.encode(text, add_special=False)[0] for text in (layout.opening, layout.pad))
    return VisionModel(tower, layout, tensors, opening, pad, _digest(spec))


def check_encoder(spec: EncoderSpec) -> None:
    """Makes the checks that need neither the text model nor the tensors' values."""
    tower, _, tensors = spec
    if tower.width % (tower.heads * (4 if tower.family == QWEN else 1)):
        raise StartupError(f"a width of {tower.width} does not suit {tower.heads} heads")
    shapes = _shapes(spec)
    if unknown := tensors.keys() - shapes.keys():
        raise StartupError(f"it has the unknown tensor {min(unknown)}")
    for name, shape in shapes.items():
        tensor = _required(tensors, name)
        tensor.require_shape(shape)
        if not is_supported(tensor.type):
            raise StartupError(f"tensor {tensor.name}: {unsupported(tensor.type.name)}")
        tensor.require_whole_blocks()


def _out_width(spec: EncoderSpec) -> int:
    return _rows(spec.tensors, "mm.2.weight" if spec.tower.family == QWEN else "mm.model.fc.weight")


def _misfit(family: str, model: ModelSpec, tokenizer: Tokenizer) -> str | None:
    if model.architecture not in _ARCHITECTURES[family]:
        return f"its type, {family}, does not fit a model of the architecture {model.architecture}"
    for text in (_LAYOUTS[family].opening, _LAYOUTS[family].pad):
        if len(tokenizer.encode(text, add_special=False)) != 1:
            return f"its type, {family}, needs the token {text}, which the model lacks"
    return None


def _shapes(spec: EncoderSpec) -> dict[str, tuple[int, ...]]:
    tower, layout, tensors = spec
    width, patch, merged = tower.width, tower.patch, tower.width * tower.merge**2
    ffn, out_width = _rows(tensors, "v.blk.0.ffn_up.weight"), _out_width(spec)
    block = {"ln1": (width,), "ln2": (width,), "attn_out": (width, width)}
    block |= {"ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    biased: dict[str, tuple[int, ...]] = {"v.patch_embd": (width, 3, patch, patch), "v.post_ln": (width,)}
    shapes: dict[str, tuple[int, ...]] = {}
    if isinstance(layout, TileLayout):
        block |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (width, width))
        shapes["mm.model.fc.weight"] = (out_width, merged)
        side = layout.tile // patch
    else:
        block["attn_qkv"] = (3 * width, width)
        biased |= {"mm.0": (merged, merged), "mm.2": (out_width, merged)}
        if len(_required(tensors, "v.patch_embd.weight").shape) == 5:  # it holds two frames, which GGUF stores apart
            biased["v.patch_embd"] = (width, 3, 2, patch, patch)
        else:
            shapes["v.patch_embd.weight.1"] = biased["v.patch_embd"]
        side = max(1, math.isqrt(_rows(tensors, "v.position_embd.weight")))
    shapes["v.position_embd.weight"] = (side**2, width)
    biased |= {f"v.blk.{layer}.{name}": shape for layer in range(tower.layers) for name, shape in block.items()}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _required(tensors: dict[str, StoredTensor], name: str) -> StoredTensor:
    if name not in tensors:
        raise StartupError(f"tensor {name} is missing")
    return tensors[name]


def _rows(tensors: dict[str, StoredTensor], name: str) -> int:
    return max((*_required(tensors, name).shape, 1)[0], 1)


def _digest(spec: EncoderSpec) -> bytes:
    """Hashes the tower and its weights. Stored pages depend on the exact text, so it must outlast any rename."""
    fields = ("family", "layers", "width", "heads", "patch", "merge", "eps", "mean", "deviation")
    tower = ", ".join(f"{name}={getattr(spec.tower, name)!r}" for name in fields)
    tensors = [(spec.tensors[name].type.name, spec.tensors[name].hashed().hexdigest()) for name in _shapes(spec)]
    return hashlib.sha256(f"[Tower({tower}), {tensors!r}]".encode()).digest()
