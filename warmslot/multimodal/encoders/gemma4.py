"""Gemma 4's two encoders, which both scale an image to a number of tokens and keep its proportions.

Most sizes have a transformer with 2D RoPE, and project each token's mean patch. The "unified" model has no transformer:
it projects each token's pixels. The files of both may hold an audio encoder too, which is left out.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec
from msgspec import field

from warmslot.errors import StartupError
from warmslot.models.image_layouts import BudgetLayout, Layout
from warmslot.models.loaders.files import Count, Positive, SmallCount, typed
from warmslot.models.loaders.views import ColoursFirst, Picked, Stacked
from warmslot.models.vision import TwoWay, VisionTower
from warmslot.multimodal.encoder_family import (
    Colours,
    Deviations,
    EncoderFamily,
    EncoderSpec,
    ProjectorKeys,
    Resample,
    Shapes,
    Tensors,
    required,
    rows_of,
    with_biases,
)

if TYPE_CHECKING:
    from torch import Tensor

    from warmslot.multimodal.encoder_pass import EncoderPass, Weights

_ROPE_BASE = 100.0
_LAYER_NORM_EPS = 1e-5  # torch's default, which the unified model keeps
_TOKENS = 280  # what the published processors ask for; a projector's file does not say
_CAUSAL_WIDTHS = (1536, 2560)
"""GGUF has no key for use_bidirectional_attention. As in llama.cpp, only E2B and E4B, of these widths, go without."""

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_PATCHES, _POSITIONS, _PROJECTION = "v.patch_embd.weight", "v.position_embd.weight", "mm.input_projection.weight"
_IN_BLOCK = re.compile(r"vision_tower\.encoder\.layers\.(\d+)\.(.+?)(?:\.linear)?\.(\w+)")
_BLOCK_NAMES = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.o_proj": "attn_out",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class _Rope(msgspec.Struct):
    rope_theta: float = _ROPE_BASE


class _Config(msgspec.Struct):
    """The `vision_config` of either encoder, with transformers' defaults."""

    patch_size: SmallCount = 16
    pooling_kernel_size: SmallCount = 3
    rms_norm_eps: Positive = 1e-6
    hidden_size: Count = 768
    num_hidden_layers: SmallCount = 16
    num_attention_heads: SmallCount = 12
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: _Rope | None = None
    position_embedding_size: Count = 10240
    mm_embed_dim: Count = 3840  # this and the next are the unified model's
    mm_posemb_size: Count = 1120


class _TextConfig(msgspec.Struct):
    use_bidirectional_attention: str | None


class _Preprocessor(msgspec.Struct):
    do_normalize: bool = False
    image_mean: Colours = (0.0, 0.0, 0.0)
    image_std: Deviations = (1.0, 1.0, 1.0)
    max_soft_tokens: SmallCount = _TOKENS
    resample: Resample = BudgetLayout.resample


class _Keys(ProjectorKeys):
    scale_factor: SmallCount = field(default=3, name="projector.scale_factor")


class Gemma4(EncoderFamily):
    projector = "gemma4v"
    model_types = ("gemma4",)
    architectures = ("gemma4",)
    layout = BudgetLayout
    hf_tensors = r"(?:model\.)?(?:vision_tower|vision_embedder|embed_vision)\."
    hf_names: ClassVar = {
        "vision_tower.patch_embedder.input_proj.weight": _PATCHES,
        "vision_tower.patch_embedder.position_embedding_table": _POSITIONS,
        "vision_tower.std_bias": "v.std_bias",
        "vision_tower.std_scale": "v.std_scale",
        "embed_vision.embedding_projection.weight": _PROJECTION,
    }
    _hf_attention: ClassVar[str | None] = None  # transformers' default for use_bidirectional_attention

    def from_hf(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> tuple[VisionTower, Layout]:
        pre = typed(preprocessor, _Preprocessor, "preprocessor_config.json")
        own = typed(config["vision_config"], _Config, "config")
        if own.rope_parameters not in (None, _Rope()):
            raise StartupError(f"a rope_theta other than {_ROPE_BASE:g} is not supported")
        default = {"use_bidirectional_attention": self._hf_attention}
        text = typed(default | (config.get("text_config") or {}), _TextConfig, "text_config")
        two_way: TwoWay = "window" if text.use_bidirectional_attention == "vision" else "none"
        width, positions = self._hf_sizes(own)
        sizes = own.num_hidden_layers, width, own.num_attention_heads, own.patch_size, own.pooling_kernel_size
        colours = pre if pre.do_normalize else _Preprocessor()
        tower = VisionTower(self.projector, *sizes, own.rms_norm_eps, colours.image_mean, colours.image_std)
        tower = self._as_run(replace(tower, two_way=two_way))
        return tower, _layout(tower, pre.max_soft_tokens, positions, pre.resample)

    def arrange_hf(self, tower: VisionTower, tensors: Tensors) -> Tensors:
        arranged = {self._gguf_name(name): replace(each, shape=each.shape or (1,)) for name, each in tensors.items()}
        for name in arranged.keys() & {_PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias"}:
            arranged[name] = ColoursFirst.of(arranged[name])
        return arranged

    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        own = typed(keys, _Keys, "metadata under clip.vision")
        two_way: TwoWay = "none" if self.out_width(tensors) in _CAUSAL_WIDTHS else "window"
        tower = self._as_run(replace(own.tower(self.projector, own.scale_factor), two_way=two_way))
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(("a.", "mm.a."))}
        if len(shape := required(tensors, _PATCHES).shape) == 4:
            tensors[_PATCHES] = replace(tensors[_PATCHES], shape=(shape[0], math.prod(shape[1:])))
        positions = (1, 1, *required(tensors, _POSITIONS).shape)[-2]
        return EncoderSpec(tower, _layout(tower, _TOKENS, positions), tensors)

    def out_width(self, tensors: Tensors) -> int:
        return rows_of(tensors, _PROJECTION)

    def shapes(self, spec: EncoderSpec) -> Shapes:
        (tower, _, tensors), width = spec, spec.tower.width
        if width % (4 * tower.heads):
            raise StartupError(f"a width of {width} does not suit {tower.heads} heads")
        ffn = rows_of(tensors, "v.blk.0.ffn_up.weight")
        matrices: Shapes = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
        matrices |= {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
        norms: Shapes = dict.fromkeys(("ln1", "attn_post_norm", "ln2", "ffn_post_norm"), (width,))
        norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (width // tower.heads,))
        shapes = self._shared_shapes(spec)
        if tensors.keys() & {"v.std_bias", "v.std_scale"}:
            shapes |= {"v.std_bias": (width,), "v.std_scale": (width,)}
        for layer in range(tower.layers):
            shapes |= {f"v.blk.{layer}.{name}.weight": shape for name, shape in (matrices | norms).items()}
            bounds = (f"v.blk.{layer}.{name}.{bound}" for name in matrices for bound in _BOUNDS)
            shapes |= {name: (1,) for name in bounds if name in tensors}
        return shapes

    def encode(self, run: "EncoderPass") -> "Tensor":
        x, angles = run.embedded(_positions(run)), run.angles(_ROPE_BASE).flip(1)  # the column comes first here
        for layer in range(run.tower.layers):
            _block(run, run.section(f"v.blk.{layer}."), x, angles)
        projector = run.section("mm.")

        def project(squares: "Tensor") -> "Tensor":
            pooled = squares.mean(1) * run.tower.width**0.5
            if "v.std_bias" in run.weights:
                pooled = (pooled - run.weights["v.std_bias"]) * run.weights["v.std_scale"]
            return run.linear(projector, "input_projection", run.rms_norm(pooled))

        return run.for_each_token(x, project, len(run.weights[_PROJECTION]))

    def _hf_sizes(self, config: _Config) -> tuple[int, int]:
        """Returns the width, and the number of positions on an axis."""
        return config.hidden_size, config.position_embedding_size

    def _as_run(self, tower: VisionTower) -> VisionTower:
        """The model maps the processor's 0 and 1 to -1 and 1, which a mean and a deviation can do too."""
        red, green, blue = (mean + deviation / 2 for mean, deviation in zip(tower.mean, tower.deviation, strict=True))
        halves = tower.deviation[0] / 2, tower.deviation[1] / 2, tower.deviation[2] / 2
        return replace(tower, mean=(red, green, blue), deviation=halves)

    def _gguf_name(self, name: str) -> str:
        """Returns GGUF's name for a tensor. An unknown name stays as it is, and is refused later."""
        if (found := _IN_BLOCK.fullmatch(bare := name.removeprefix("model."))) and found[2] in _BLOCK_NAMES:
            return f"v.blk.{found[1]}.{_BLOCK_NAMES[found[2]]}.{found[3]}"
        return self.hf_names.get(bare, name)

    def _shared_shapes(self, spec: EncoderSpec) -> Shapes:
        tower, layout, tensors = spec
        assert isinstance(layout, BudgetLayout)
        positions = max((1, 1, *required(tensors, _POSITIONS).shape)[-2], layout.longest_side * tower.merge)
        return {
            _PATCHES: (tower.width, 3 * tower.patch**2),
            _POSITIONS: (2, positions, tower.width),
            _PROJECTION: (self.out_width(tensors), tower.width),
        }


class Gemma4Unified(Gemma4):
    projector = "gemma4uv"
    model_types = ("gemma4_unified",)
    hf_names: ClassVar = {
        **{
            f"{parent}.{module}.{part}": f"v.{name}.{part}"
            for parent in ("vision_embedder", "embed_vision")  # as published, and as transformers holds them
            for module, name in [
                ("patch_ln1", "patch_norm.1"),
                ("patch_dense", "patch_embd"),
                ("patch_ln2", "patch_norm.2"),
                ("pos_norm", "patch_norm.3"),
            ]
            for part in ("weight", "bias")
        },
        "vision_embedder.pos_embedding": _POSITIONS,
        "embed_vision.pos_embedding": _POSITIONS,
        "embed_vision.embedding_projection.weight": _PROJECTION,
        "embed_vision.multimodal_embedder.embedding_projection.weight": _PROJECTION,
    }
    _hf_attention = "vision"

    def arrange_hf(self, tower: VisionTower, tensors: Tensors) -> Tensors:
        """A folder has each position's two axes together, and GGUF each axis's positions."""
        tensors = super().arrange_hf(tower, tensors)
        table = required(tensors, _POSITIONS)
        table.require_shape((count := rows_of(tensors, _POSITIONS), 2, tower.width))
        axes = tuple(Picked.of(table, 2, range(axis, axis + 1)) for axis in range(2))
        return tensors | {_POSITIONS: Stacked(table.name, table.type, (2, count, tower.width), axes)}

    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        """The file counts 0 blocks and 0 heads, which a transformer's keys do not allow."""
        spec = super().from_gguf({**keys, "block_count": 1, "attention.head_count": 1}, tensors)
        return spec._replace(tower=replace(spec.tower, two_way="window"))

    def shapes(self, spec: EncoderSpec) -> Shapes:
        width, pixels = spec.tower.width, 3 * spec.tower.patch**2
        norms: Shapes = {"v.patch_norm.1": (pixels,), "v.patch_norm.2": (width,), "v.patch_norm.3": (width,)}
        return self._shared_shapes(spec) | {"v.patch_embd.bias": (width,)} | with_biases(norms)

    def encode(self, run: "EncoderPass") -> "Tensor":
        dense, projector = run.section("v.patch_embd."), run.section("mm.")

        def norm(number: int, x: "Tensor") -> "Tensor":
            return run.layer_norm(run.weights, f"v.patch_norm.{number}", x.float(), _LAYER_NORM_EPS)

        def project(squares: "Tensor") -> "Tensor":
            return run.linear(projector, "input_projection", run.rms_norm(norm(3, squares[:, 0])))

        x = run.embedded(_positions(run), lambda pixels: norm(2, norm(1, pixels) @ dense["weight"].T + dense["bias"]))
        return run.for_each_token(x, project, len(run.weights[_PROJECTION]))

    def _hf_sizes(self, config: _Config) -> tuple[int, int]:
        return config.mm_embed_dim, config.mm_posemb_size

    def _as_run(self, tower: VisionTower) -> VisionTower:
        """A token is one large patch."""
        return replace(tower, layers=0, heads=1, patch=tower.patch * tower.merge, merge=1)


def _layout(tower: VisionTower, tokens: int, positions: int, resample: int = BudgetLayout.resample) -> BudgetLayout:
    longest_side = max(1, positions // tower.merge)
    return BudgetLayout(tower.patch * tower.merge, min(tokens, longest_side), longest_side, resample)


def _positions(run: "EncoderPass") -> "Tensor":
    columns, lines = run.weights[_POSITIONS]
    return columns[: run.columns].float() + lines[: run.lines, None].float()


def _block(run: "EncoderPass", block: "Weights", x: "Tensor", angles: "Tensor") -> None:
    def linear(name: str, rows: "Tensor") -> "Tensor":
        """The small models clip each projection's input and output to bounds that they have learnt."""
        least, most, *of_output = (block.get(f"{name}.{bound}") for bound in _BOUNDS)
        return _clipped(run.linear(block, name, _clipped(rows, least, most)), *of_output)

    def norm(name: str, rows: "Tensor") -> "Tensor":
        return run.rms_norm(rows, block.get(f"{name}.weight"))  # that of the values has no weight

    def project(own: "Tensor", rows: slice, heads: "Tensor") -> None:
        normed = norm("ln1", own)
        for index, name in enumerate(("attn_q", "attn_k", "attn_v")):
            heads[index] = norm(f"{name}_norm", linear(name, normed).unflatten(1, (run.tower.heads, -1))).transpose(
                0, 1
            )
        heads[:2] = run.turned(heads[:2].unflatten(-1, (2, -1)), angles[rows]).flatten(-2)

    def finish(own: "Tensor", mixed: "Tensor") -> None:
        own += norm("attn_post_norm", linear("attn_out", mixed))
        normed = norm("ln2", own)
        gated = run.gelu(linear("ffn_gate", normed)) * linear("ffn_up", normed)
        own += norm("ffn_post_norm", linear("ffn_down", gated))

    run.attend(x, project, finish, scale=1.0)


def _clipped(x: "Tensor", least: "Tensor | None", most: "Tensor | None") -> "Tensor":
    return x if least is None and most is None else x.clamp(least, most)
