"""Pixtral's encoder as Mistral Small 3 and Ministral 3 have it: Llama's blocks with 2D RoPE, and a patch merger."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from warmslot.errors import StartupError
from warmslot.models.image_layouts import Layout, RowLayout
from warmslot.models.loaders.files import Count, SmallCount, typed
from warmslot.models.loaders.tensors import Tensor as FileTensor
from warmslot.models.loaders.views import Picked, Stacked
from warmslot.models.vision import VisionTower
from warmslot.multimodal.encoder_family import (
    EncoderFamily,
    EncoderSpec,
    Limits,
    Preprocessor,
    ProjectorKeys,
    Shapes,
    Tensors,
    rows_of,
)

if TYPE_CHECKING:
    from torch import Tensor

    from warmslot.multimodal.encoder_pass import EncoderPass

_EPS, _ROPE_BASE = 1e-5, 10000.0
_LONGEST_EDGE = 1024  # transformers' default
_COLOURS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_BREAK_EMBEDDING = "v.token_embd.img_break"  # llama.cpp's copy of an embedding that the text model has


class _Rope(msgspec.Struct):
    rope_theta: float = _ROPE_BASE


class _Tower(_Rope):
    hidden_size: Count = 1024
    num_hidden_layers: SmallCount = 24
    num_attention_heads: SmallCount = 16
    patch_size: SmallCount = 16
    image_size: Count = _LONGEST_EDGE
    hidden_act: Literal["silu", "gelu"] = "gelu"
    rope_parameters: _Rope | None = None


class _Config(msgspec.Struct):
    vision_config: _Tower
    spatial_merge_size: SmallCount = 2
    projector_hidden_act: Literal["gelu"] = "gelu"
    vision_feature_layer: Literal[-1] = -1


class _Keys(ProjectorKeys):
    spatial_merge_size: SmallCount = 1
    preproc_image_size: Count | None = None
    use_gelu: bool = False


class Pixtral(EncoderFamily):
    projector = "pixtral"
    model_types = ("mistral3",)
    architectures = ("llama", "mistral3")
    layout = RowLayout
    hf_tensors = r"(?:model\.)?(?:vision_tower|multi_modal_projector)\."

    def from_hf(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> tuple[VisionTower, Layout]:
        pre, outer = typed(preprocessor, Preprocessor, "preprocessor_config.json"), typed(config, _Config, "config")
        own = outer.vision_config
        if (base := (own.rope_parameters or own).rope_theta) != _ROPE_BASE:
            raise StartupError(f"its rope_theta is {base:g}, and only {_ROPE_BASE:g} is supported")
        sizes = own.num_hidden_layers, own.hidden_size, own.num_attention_heads, own.patch_size
        tower = VisionTower(self.projector, *sizes, outer.spatial_merge_size, _EPS, pre.image_mean, pre.image_std)
        edge = (pre.size or Limits()).longest_edge or _LONGEST_EDGE
        return replace(tower, has_silu=own.hidden_act == "silu"), _rows(tower, edge, **pre.layout_options)

    def default_preprocessor(self, config: dict[str, Any]) -> dict[str, Any]:
        """Mistral Small 3.2 is published without these settings. All of Mistral's encoders have CLIP's colours."""
        return _COLOURS | {"size": {"longest_edge": typed(config, _Config, "config").vision_config.image_size}}

    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        own = typed(keys, _Keys, "metadata under clip.vision")
        tower = replace(own.tower(self.projector, own.spatial_merge_size), has_silu=not own.use_gelu)
        used = {
            name: _in_halves(tensor, tower) if name.endswith(("attn_q.weight", "attn_k.weight")) else tensor
            for name, tensor in tensors.items()
            if name != _BREAK_EMBEDDING
        }
        return EncoderSpec(tower, _rows(tower, own.preproc_image_size or own.image_size), used)

    def out_width(self, tensors: Tensors) -> int:
        return rows_of(tensors, "mm.2.weight")

    def shapes(self, spec: EncoderSpec) -> Shapes:
        tower, _, tensors = spec
        width, ffn, out = tower.width, rows_of(tensors, "v.blk.0.ffn_up.weight"), self.out_width(tensors)
        _head_size(tower)
        block: Shapes = {"ln1": (width,), "ln2": (width,), "ffn_down": (width, ffn)}
        block |= {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
        block |= dict.fromkeys(("ffn_gate", "ffn_up"), (ffn, width))
        modules: Shapes = {"v.patch_embd": (width, 3, tower.patch, tower.patch), "v.pre_ln": (width,)}
        modules |= {f"v.blk.{layer}.{name}": shape for layer in range(tower.layers) for name, shape in block.items()}
        modules |= {"mm.input_norm": (width,), "mm.patch_merger": (width, width * tower.merge**2)}
        modules |= {"mm.1": (out, width), "mm.2": (out, out)}
        biases: Shapes = dict.fromkeys(("mm.1.bias", "mm.2.bias"), (out,)) if "mm.1.bias" in tensors else {}
        return {f"{name}.weight": shape for name, shape in modules.items()} | biases

    def encode(self, run: "EncoderPass") -> "Tensor":
        weights, projector = run.weights, run.section("mm.")

        def embed(pixels: "Tensor") -> "Tensor":
            return run.rms_norm(run.linear(weights, "v.patch_embd", pixels), weights["v.pre_ln.weight"])

        def project(squares: "Tensor") -> "Tensor":
            by_channel = run.rms_norm(squares, projector["input_norm.weight"]).transpose(1, 2).flatten(1)
            opened = run.linear(projector, "1", run.linear(projector, "patch_merger", by_channel))
            return run.linear(projector, "2", run.gelu(opened, approximate="none"))

        x = run.embedded(weights["v.patch_embd.weight"].new_zeros(run.lines, run.columns, run.tower.width), embed)
        angles = run.angles(_ROPE_BASE)
        angles[:, 1] *= _ROPE_BASE ** (-2 / _head_size(run.tower))  # lines and columns take the frequencies in turn
        for layer in range(run.tower.layers):
            _block(run, layer, x, angles.flatten(1))
        return run.for_each_token(x, project, len(projector["2.weight"]))


def _block(run: "EncoderPass", layer: int, x: "Tensor", angles: "Tensor") -> None:
    block = run.section(f"v.blk.{layer}.")

    def project(own: "Tensor", rows: slice, heads: "Tensor") -> None:
        normed = run.rms_norm(own, block["ln1.weight"])
        for part, out in zip("qkv", heads, strict=True):
            each = run.linear(block, f"attn_{part}", normed).unflatten(1, (run.tower.heads, -1)).transpose(0, 1)
            out[:] = each if part == "v" else run.turned(each, angles[rows])

    def finish(own: "Tensor", mixed: "Tensor") -> None:
        own += run.linear(block, "attn_out", mixed)
        normed = run.rms_norm(own, block["ln2.weight"])
        gate, up = run.linear(block, "ffn_gate", normed), run.linear(block, "ffn_up", normed)
        gate = gate * gate.sigmoid() if run.tower.has_silu else run.gelu(gate, approximate="none")
        own += run.linear(block, "ffn_down", gate * up)

    run.attend(x, project, finish)


def _head_size(tower: VisionTower) -> int:
    if tower.width % (4 * tower.heads):
        raise StartupError(f"a width of {tower.width} does not suit {tower.heads} heads")
    return tower.width // tower.heads


def _in_halves(matrix: FileTensor, tower: VisionTower) -> FileTensor:
    """Reorders each head's rows, which GGUF has in RoPE's pairs, so that a pair has one row in each half."""
    matrix.require_shape((tower.width, tower.width))
    half, members = _head_size(tower) // 2, [Picked.of(matrix, 2, range(at, at + 1)) for at in range(2)]
    starts = range(0, tower.width // 2, half)
    halves = tuple(Picked.of(each, each.rows, range(start, start + half)) for start in starts for each in members)
    return Stacked(matrix.name, matrix.type, matrix.shape, halves)


def _rows(tower: VisionTower, longest_edge: int, **options: int) -> RowLayout:
    cell = tower.patch * tower.merge
    return RowLayout(cell, 0, (-(-longest_edge // cell) * cell) ** 2, longest_edge=longest_edge, **options)
