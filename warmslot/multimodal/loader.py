"""Reads a vision encoder's hyperparameters and tensors from a Hugging Face folder or a projector's GGUF file."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gguf
import msgspec
from msgspec import field

from warmslot.errors import StartupError
from warmslot.models.image_layouts import MAX_TILES_A_SIDE, GridLayout, Layout, TileLayout
from warmslot.models.loaders.files import Count, Positive, SmallCount, read_optional_json, typed
from warmslot.models.loaders.gguf.header import GgufHeader, read_header
from warmslot.models.loaders.hf.safetensors_files import find_tensors
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.vision import VisionTower

SMOL, QWEN = "idefics3", "qwen3vl_merger"

_FAMILIES = {"idefics3": SMOL, "smolvlm": SMOL, "qwen3_5": QWEN, "qwen3_5_moe": QWEN}  # by model_type
_QWEN_EPS = 1e-6  # a projector's own value is wrong: the converter writes the text model's
_QWEN_TOKENS = (8, 4096)  # llama-server's limits, for a file that has none

_OF_THE_ENCODER = r"(?:model\.)?(?:vision_model|visual|connector)\."
_MERGER = {"visual.merger.norm": "v.post_ln", "visual.merger.linear_fc1": "mm.0", "visual.merger.linear_fc2": "mm.2"}
"""The GGUF names of the Qwen modules that the gguf library's table lacks."""

_Colours = tuple[float, float, float]
_Deviations = tuple[Positive, Positive, Positive]


class EncoderSpec(NamedTuple):
    """An encoder as its files describe it, before it is checked against the text model."""

    tower: VisionTower
    layout: Layout
    tensors: dict[str, StoredTensor]


class _SmolConfig(msgspec.Struct):
    """SmolVLM's `vision_config`, with transformers' defaults, which some folders leave out."""

    hidden_size: Count = 1152
    num_hidden_layers: SmallCount = 12
    num_attention_heads: SmallCount = 16
    image_size: SmallCount = 224
    patch_size: SmallCount = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    scale_factor: SmallCount = 2


class _QwenConfig(msgspec.Struct):
    hidden_size: Count = 1152
    depth: SmallCount = 27
    num_heads: SmallCount = 16
    patch_size: SmallCount = 16
    spatial_merge_size: SmallCount = 2
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _Limits(msgspec.Struct):
    longest_edge: Count | None = None  # for Qwen, both are areas
    shortest_edge: Count | None = None


class _Preprocessor(msgspec.Struct):
    image_mean: _Colours
    image_std: _Deviations
    size: _Limits | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    do_image_splitting: bool = True
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None


class _Projector(msgspec.Struct):
    """The metadata keys under clip.vision."""

    image_size: SmallCount
    patch_size: SmallCount
    embedding_length: Count
    block_count: SmallCount
    image_mean: _Colours
    image_std: _Deviations
    heads: SmallCount = field(name="attention.head_count")
    eps: Positive = field(name="attention.layer_norm_epsilon")
    scale_factor: SmallCount = field(default=2, name="projector.scale_factor")
    spatial_merge_size: SmallCount = 2
    preproc_image_size: Count | None = None
    image_min_pixels: Count | None = None
    image_max_pixels: Count | None = None
    is_deepstack_layers: list[bool] = []


def has_encoder(folder: Path) -> bool:
    return isinstance(read_optional_json(folder / "config.json").get("vision_config"), dict)


def read_folder(folder: Path) -> EncoderSpec:
    config = read_optional_json(folder / "config.json")
    if not (family := _FAMILIES.get(str(config.get("model_type")))):
        raise StartupError(f"that of {config.get('model_type')!r} is not supported (supported: {', '.join(_FAMILIES)})")
    pre = typed(_preprocessor_config(folder), _Preprocessor, "preprocessor_config.json")
    limits, colours = pre.size or _Limits(), (pre.image_mean, pre.image_std)
    resample = {} if pre.resample is None else {"resample": pre.resample}
    layout: Layout
    if family == SMOL:
        smol = typed(config["vision_config"] | {"scale_factor": config.get("scale_factor", 2)}, _SmolConfig, "config")
        sizes = smol.num_hidden_layers, smol.hidden_size, smol.num_attention_heads, smol.patch_size, smol.scale_factor
        tower = VisionTower(family, *sizes, smol.layer_norm_eps, *colours)
        layout = _tiles(tower, smol.image_size, limits.longest_edge if pre.do_image_splitting else None, **resample)
    else:
        qwen = typed(config["vision_config"], _QwenConfig, "config")
        sizes = qwen.depth, qwen.hidden_size, qwen.num_heads, qwen.patch_size, qwen.spatial_merge_size
        tower = VisionTower(family, *sizes, _QWEN_EPS, *colours)
        layout = _grid(tower, pre.min_pixels or limits.shortest_edge, pre.max_pixels or limits.longest_edge, **resample)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.layers)
    return EncoderSpec(tower, layout, {_gguf_name(t.name, names): t for t in find_tensors(folder, _OF_THE_ENCODER)})


def _preprocessor_config(folder: Path) -> dict[str, Any]:
    nested = read_optional_json(folder / "processor_config.json").get("image_processor")
    if not (found := nested if isinstance(nested, dict) else read_optional_json(folder / "preprocessor_config.json")):
        raise StartupError("preprocessor_config.json is missing")
    return found


def _gguf_name(name: str, names: gguf.TensorNameMap) -> str:
    """Returns GGUF's name for a tensor. An unknown name stays as it is, and is refused later."""
    module, _, part = name.removeprefix("model.").rpartition(".")
    renamed = _MERGER.get(module) or names.get_name(module) or names.get_name(f"model.{module}")
    return f"{renamed}.{part}" if renamed else name


def read_projector(path: Path) -> EncoderSpec:
    return describe_projector(read_header(path))


def describe_projector(header: GgufHeader) -> EncoderSpec:
    if (architecture := header.metadata.get("general.architecture")) != "clip":
        raise StartupError(f"it holds no projector: its architecture is {architecture!r}")
    family = header.metadata.get("clip.projector_type") or header.metadata.get("clip.vision.projector_type")
    if family not in (SMOL, QWEN):
        raise StartupError(f"projectors of the type {family!r} are not supported (supported: {SMOL}, {QWEN})")
    keys = typed(header.section("clip.vision."), _Projector, "metadata under clip.vision")
    if any(keys.is_deepstack_layers):
        raise StartupError("projectors with DeepStack layers, as Qwen3-VL has, are not supported")
    sizes, colours = (keys.block_count, keys.embedding_length, keys.heads), (keys.image_mean, keys.image_std)
    if family == QWEN:
        tower = VisionTower(QWEN, *sizes, keys.patch_size, keys.spatial_merge_size, _QWEN_EPS, *colours)
        return EncoderSpec(tower, _grid(tower, keys.image_min_pixels, keys.image_max_pixels), header.tensors)
    tower = VisionTower(SMOL, *sizes, keys.patch_size, keys.scale_factor, keys.eps, *colours)
    layout = _tiles(tower, keys.image_size, keys.preproc_image_size)
    return EncoderSpec(tower, layout, _with_ffn_in_order(header.tensors, tower))


def _with_ffn_in_order(tensors: dict[str, StoredTensor], tower: VisionTower) -> dict[str, StoredTensor]:
    """Undoes the swap of SmolVLM's `ffn_up` and `ffn_down` that earlier converters made."""
    if not (up := tensors.get("v.blk.0.ffn_up.weight")) or up.shape[-1:] == (tower.width,):
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(word, word) for word in name.split(".")): tensor for name, tensor in tensors.items()}


def _tiles(tower: VisionTower, tile: int, longest_edge: int | None, **options: int) -> TileLayout:
    side, rest = divmod(tile // tower.patch, tower.merge)
    if rest or not side:
        raise StartupError(f"{tile // tower.patch} patches a side cannot be merged by {tower.merge}")
    return TileLayout(tile, side, min(longest_edge or tile, MAX_TILES_A_SIDE * tile), **options)


def _grid(tower: VisionTower, min_pixels: int | None, max_pixels: int | None, **options: int) -> GridLayout:
    cell = tower.patch * tower.merge
    least, most = (tokens * cell**2 for tokens in _QWEN_TOKENS)
    return GridLayout(cell, min_pixels or least, max_pixels or most, **options)
