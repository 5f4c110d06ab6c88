"""SmolVLM's encoder: SigLIP on square tiles, and one projection of each square of patches."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import field

from warmslot.models.image_layouts import MAX_TILES_A_SIDE, Layout, TileLayout
from warmslot.models.loaders.files import Count, Positive, SmallCount, typed
from warmslot.models.vision import VisionTower
from warmslot.multimodal.encoder_family import (
    EncoderFamily,
    EncoderSpec,
    Preprocessor,
    ProjectorKeys,
    Shapes,
    Tensors,
    block_shapes,
    rows_of,
    tokens_a_side,
    with_biases,
    with_ffn_in_order,
)

if TYPE_CHECKING:
    from torch import Tensor

    from warmslot.multimodal.encoder_pass import EncoderPass


class _Config(msgspec.Struct):
    """`vision_config`, with transformers' defaults, which some folders leave out."""

    hidden_size: Count = 1152
    num_hidden_layers: SmallCount = 12
    num_attention_heads: SmallCount = 16
    image_size: SmallCount = 224
    patch_size: SmallCount = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    scale_factor: SmallCount = 2


class _Preprocessor(Preprocessor):
    do_image_splitting: bool = True


class _Keys(ProjectorKeys):
    scale_factor: SmallCount = field(default=2, name="projector.scale_factor")
    preproc_image_size: Count | None = None


class SmolVlm(EncoderFamily):
    projector = "idefics3"
    model_types = ("idefics3", "smolvlm")
    architectures = ("llama",)
    layout = TileLayout
    hf_tensors = r"(?:model\.)?(?:vision_model|connector)\."

    def from_hf(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> tuple[VisionTower, Layout]:
        pre = typed(preprocessor, _Preprocessor, "preprocessor_config.json")
        own = typed(config["vision_config"] | {"scale_factor": config.get("scale_factor", 2)}, _Config, "config")
        sizes = own.num_hidden_layers, own.hidden_size, own.num_attention_heads, own.patch_size, own.scale_factor
        tower = VisionTower(self.projector, *sizes, own.layer_norm_eps, pre.image_mean, pre.image_std)
        longest_edge = pre.size.longest_edge if pre.size and pre.do_image_splitting else None
        return tower, _tiles(tower, own.image_size, longest_edge, **pre.layout_options)

    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        own = typed(keys, _Keys, "metadata under clip.vision")
        tower = own.tower(self.projector, own.scale_factor)
        layout = _tiles(tower, own.image_size, own.preproc_image_size)
        return EncoderSpec(tower, layout, with_ffn_in_order(tensors, tower))

    def out_width(self, tensors: Tensors) -> int:
        return rows_of(tensors, "mm.model.fc.weight")

    def shapes(self, spec: EncoderSpec) -> Shapes:
        (tower, layout, tensors), width = spec, spec.tower.width
        assert isinstance(layout, TileLayout)
        return {
            "mm.model.fc.weight": (self.out_width(tensors), width * tower.merge**2),
            "v.position_embd.weight": ((layout.tile // tower.patch) ** 2, width),
            **with_biases({"v.patch_embd": (width, 3, tower.patch, tower.patch), "v.post_ln": (width,)}),
            **block_shapes(spec, has_fused_qkv=False),
        }

    def encode(self, run: "EncoderPass") -> "Tensor":
        x = run.embedded(run.scaled_positions())
        for layer in range(run.tower.layers):
            run.block(layer, x)
        projector = run.section("mm.")

        def project(squares: "Tensor") -> "Tensor":
            return run.linear(projector, "model.fc", run.layer_norm(run.weights, "v.post_ln", squares).flatten(1))

        return run.for_each_token(x, project, len(projector["model.fc.weight"]))


def _tiles(tower: VisionTower, tile: int, longest_edge: int | None, **options: int) -> TileLayout:
    return TileLayout(tile, tokens_a_side(tower, tile), min(longest_edge or tile, MAX_TILES_A_SIDE * tile), **options)
