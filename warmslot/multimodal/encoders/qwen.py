"""The encoder of Qwen3-VL and Qwen3.5: a transformer with 2D RoPE on the whole image, and a merger for each square.

Qwen3-VL has further mergers after some blocks, for DeepStack. Here they are numbered from 0, as in a folder.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from warmslot.errors import StartupError
from warmslot.models.families.qwen3vl import DEEPSTACK_BLOCKS
from warmslot.models.image_layouts import GridLayout, Layout
from warmslot.models.loaders.files import Count, SmallCount, typed
from warmslot.models.vision import VisionTower
from warmslot.multimodal.encoder_family import (
    EncoderFamily,
    EncoderSpec,
    Limits,
    Preprocessor,
    ProjectorKeys,
    Shapes,
    Tensors,
    block_shapes,
    required,
    rows_of,
    with_biases,
)

if TYPE_CHECKING:
    from torch import Tensor

    from warmslot.multimodal.encoder_pass import EncoderPass, Weights

_EPS = 1e-6  # a projector's own value is wrong: the converter writes the text model's
_TOKENS = (8, 4096)  # llama-server's limits, for a file that has none
_ROPE_BASE = 10000.0


class _Config(msgspec.Struct):
    hidden_size: Count = 1152
    depth: SmallCount = 27
    num_heads: SmallCount = 16
    patch_size: SmallCount = 16
    spatial_merge_size: SmallCount = 2
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: tuple[int, ...] = DEEPSTACK_BLOCKS


class _Preprocessor(Preprocessor):
    min_pixels: Count | None = None
    max_pixels: Count | None = None


class _Keys(ProjectorKeys):
    spatial_merge_size: SmallCount = 2
    image_min_pixels: Count | None = None
    image_max_pixels: Count | None = None
    is_deepstack_layers: list[bool] = msgspec.field(default_factory=list)


class Qwen(EncoderFamily):
    projector = "qwen3vl_merger"
    model_types = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen4_exp", "qwen4_moe")
    architectures = ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe", "qwen4exp")
    layout = GridLayout
    hf_tensors = r"(?:model\.)?visual\."
    hf_names: ClassVar = {
        "visual.merger.norm": "v.post_ln",
        "visual.merger.linear_fc1": "mm.0",
        "visual.merger.linear_fc2": "mm.2",
    }

    def from_hf(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> tuple[VisionTower, Layout]:
        pre = typed(preprocessor, _Preprocessor, "preprocessor_config.json")
        own = typed(config["vision_config"], _Config, "config")
        sizes = own.depth, own.hidden_size, own.num_heads, own.patch_size, own.spatial_merge_size
        deepstack = own.deepstack_visual_indexes if config["model_type"].startswith("qwen3_vl") else ()
        tower = VisionTower(self.projector, *sizes, _EPS, pre.image_mean, pre.image_std, deepstack=deepstack)
        areas = pre.size or Limits()  # in spite of their names
        least, most = pre.min_pixels or areas.shortest_edge, pre.max_pixels or areas.longest_edge
        return tower, _grid(tower, least, most, **pre.layout_options)

    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        own = typed(keys, _Keys, "metadata under clip.vision")
        deepstack = tuple(layer for layer, is_taken in enumerate(own.is_deepstack_layers) if is_taken)
        tower = replace(own.tower(self.projector, own.spatial_merge_size), eps=_EPS, deepstack=deepstack)
        for index, layer in enumerate(deepstack):
            tensors = {n.replace(f"v.deepstack.{layer}.", f"v.deepstack.{index}."): t for n, t in tensors.items()}
        return EncoderSpec(tower, _grid(tower, own.image_min_pixels, own.image_max_pixels), tensors)

    def out_width(self, tensors: Tensors) -> int:
        return rows_of(tensors, "mm.2.weight")

    def shapes(self, spec: EncoderSpec) -> Shapes:
        tower, _, tensors = spec
        width, patch, merged = tower.width, tower.patch, tower.width * tower.merge**2
        modules: Shapes = {"v.patch_embd": (width, 3, patch, patch), "v.post_ln": (width,)}
        modules |= {"mm.0": (merged, merged), "mm.2": (self.out_width(tensors), merged)}
        if len(set(tower.deepstack) & set(range(tower.layers))) != len(tower.deepstack):
            raise StartupError(f"DeepStack's blocks {tower.deepstack} must be different ones of its {tower.layers}")
        merger = {"norm": (merged,), "fc1": modules["mm.0"], "fc2": modules["mm.2"]}
        modules |= {f"v.deepstack.{at}.{name}": merger[name] for at in range(len(tower.deepstack)) for name in merger}
        shapes: Shapes = {}
        if len(required(tensors, "v.patch_embd.weight").shape) == 5:  # it holds two frames, which GGUF stores apart
            modules["v.patch_embd"] = (width, 3, 2, patch, patch)
        else:
            shapes["v.patch_embd.weight.1"] = modules["v.patch_embd"]
        shapes["v.position_embd.weight"] = (math.isqrt(rows_of(tensors, "v.position_embd.weight")) ** 2, width)
        return shapes | with_biases(modules) | block_shapes(spec, has_fused_qkv=True, head_multiple=4)

    def prepare(self, weights: "Weights") -> None:
        """Adds up the weights of the two frames, which are equal in an image."""
        frames = weights["v.patch_embd.weight"].float()
        frames = frames.sum(2) if frames.ndim == 5 else frames + weights.pop("v.patch_embd.weight.1").float()
        weights["v.patch_embd.weight"] = frames.flatten(1)

    def encode(self, run: "EncoderPass") -> "Tensor":
        x = run.embedded(run.scaled_positions())
        angles = run.angles(_ROPE_BASE).flatten(1)  # half of a head's pairs turn with the line, half with the column
        width, deepstack, features = len(run.weights["mm.2.weight"]), run.tower.deepstack, []

        def project(weights: "Weights", first: str, second: str, merged: "Tensor") -> "Tensor":
            return run.linear(weights, second, run.gelu(run.linear(weights, first, merged), approximate="none"))

        def feature(merger: "Weights", squares: "Tensor") -> "Tensor":
            return project(merger, "fc1", "fc2", run.layer_norm(merger, "norm", squares.flatten(1)))

        def embedding(merger: "Weights", squares: "Tensor") -> "Tensor":
            return project(merger, "0", "2", run.layer_norm(run.weights, "v.post_ln", squares).flatten(1))

        for layer in range(run.tower.layers):
            run.block(layer, x, angles)
            if layer in deepstack:
                merger = run.section(f"v.deepstack.{deepstack.index(layer)}.")
                features.append(run.for_each_token(x, partial(feature, merger), width))
        return run.side_by_side([run.for_each_token(x, partial(embedding, run.section("mm.")), width), *features])


def _grid(tower: VisionTower, min_pixels: int | None, max_pixels: int | None, **options: int) -> GridLayout:
    cell = tower.patch * tower.merge
    least, most = (tokens * cell**2 for tokens in _TOKENS)
    return GridLayout(cell, min_pixels or least, max_pixels or most, **options)
