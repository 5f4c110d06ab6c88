"""Gemma 3's encoder: SigLIP on the image squeezed into a square, and a projection of each token's mean patch."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import field

from warmslot.models.image_layouts import Layout, SquareLayout
from warmslot.models.loaders.files import Count, Positive, SmallCount, typed
from warmslot.models.loaders.views import Floats
from warmslot.models.vision import VisionTower
from warmslot.multimodal.encoder_family import (
    Colours,
    Deviations,
    EncoderFamily,
    EncoderSpec,
    ProjectorKeys,
    Resample,
    Shapes,
    Tensors,
    block_shapes,
    required,
    tokens_a_side,
    with_biases,
    with_ffn_in_order,
)

if TYPE_CHECKING:
    from torch import Tensor

    from warmslot.multimodal.encoder_pass import EncoderPass

_TOWER = re.compile(r"^(?:model\.)?vision_tower\.(?:vision_model\.)?")  # transformers' versions differ in this


class _Config(msgspec.Struct):
    """`vision_config` and the number of an image's tokens, with transformers' defaults."""

    hidden_size: Count = 768
    num_hidden_layers: SmallCount = 12
    num_attention_heads: SmallCount = 12
    image_size: SmallCount = 224
    patch_size: SmallCount = 16
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    mm_tokens_per_image: SmallCount = 256


class _Preprocessor(msgspec.Struct):
    image_mean: Colours = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)
    resample: Resample = SquareLayout.resample


class _Keys(ProjectorKeys):
    scale_factor: SmallCount = field(default=4, name="projector.scale_factor")


class Gemma3(EncoderFamily):
    projector = "gemma3"
    model_types = ("gemma3",)
    architectures = ("gemma3",)
    layout = SquareLayout
    hf_tensors = r"(?:model\.)?(?:multi_modal_projector\.|vision_tower\.(?!(?:vision_model\.)?head\.))"

    def from_hf(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> tuple[VisionTower, Layout]:
        pre = typed(preprocessor, _Preprocessor, "preprocessor_config.json")
        count = {"mm_tokens_per_image": config.get("mm_tokens_per_image", 256)}
        own = typed(config["vision_config"] | count, _Config, "config")
        merge = max(1, own.image_size // own.patch_size // math.isqrt(own.mm_tokens_per_image))
        sizes = own.num_hidden_layers, own.hidden_size, own.num_attention_heads, own.patch_size, merge
        tower = VisionTower(self.projector, *sizes, own.layer_norm_eps, pre.image_mean, pre.image_std, two_way="all")
        return tower, SquareLayout(own.image_size, tokens_a_side(tower, own.image_size), pre.resample)

    def arrange_hf(self, tower: VisionTower, tensors: Tensors) -> Tensors:
        """The projector's norm multiplies by 1 + weight. In a GGUF file, the converter has added the 1 already."""
        names = (_TOWER.sub("vision_tower.vision_model.", name).replace("_weight", ".weight") for name in tensors)
        tensors = super().arrange_hf(tower, dict(zip(names, tensors.values(), strict=True)))
        norm = required(tensors, "mm.soft_emb_norm.weight")
        return tensors | {"mm.soft_emb_norm.weight": Floats.of(norm, norm.read_vector() + 1)}

    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        own = typed(keys, _Keys, "metadata under clip.vision")
        tower = replace(own.tower(self.projector, own.scale_factor), two_way="all")
        layout = SquareLayout(own.image_size, tokens_a_side(tower, own.image_size))
        return EncoderSpec(tower, layout, with_ffn_in_order(tensors, tower))

    def out_width(self, tensors: Tensors) -> int:
        return (1, *required(tensors, "mm.input_projection.weight").shape)[-1]

    def shapes(self, spec: EncoderSpec) -> Shapes:
        (tower, layout, tensors), width = spec, spec.tower.width
        assert isinstance(layout, SquareLayout)
        return {
            "mm.soft_emb_norm.weight": (width,),
            "mm.input_projection.weight": (width, self.out_width(tensors)),  # unlike the others, it is transposed
            "v.position_embd.weight": ((layout.side // tower.patch) ** 2, width),
            **with_biases({"v.patch_embd": (width, 3, tower.patch, tower.patch), "v.post_ln": (width,)}),
            **block_shapes(spec, has_fused_qkv=False),
        }

    def encode(self, run: "EncoderPass") -> "Tensor":
        x = run.embedded(run.scaled_positions())
        for layer in range(run.tower.layers):
            run.block(layer, x)
        projection = run.section("mm.")["input_projection.weight"]

        def project(squares: "Tensor") -> "Tensor":
            pooled = run.layer_norm(run.weights, "v.post_ln", squares).float().mean(1)
            return run.rms_norm(pooled, run.weights["mm.soft_emb_norm.weight"]) @ projection

        return run.for_each_token(x, project, projection.shape[1])
