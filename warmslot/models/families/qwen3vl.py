"""Qwen3-VL's text model, dense or with experts: Qwen3 with RoPE on three axes, and DeepStack.

DeepStack takes further features of an image from the middle of its encoder, and adds one to the residual stream after
each of the first layers. They follow the embedding in each of the image's rows.
"""

from typing import TYPE_CHECKING

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.qwen3 import Qwen3, refuse_dense_layers
from warmslot.models.graph import Graph
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

DEEPSTACK_BLOCKS = (8, 16, 24)  # the encoder's blocks whose features are taken, unless the configuration names others
_SECTIONS = (24, 20, 20)
_DEFAULTS = {"max_position_embeddings": 128000, "default_theta": 500000.0}


class Qwen3Vl(Qwen3):
    architecture = "qwen3vl"
    hf_defaults = {"qwen3_vl_text": _DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32}}
    hf_wrappers = {"qwen3_vl": "qwen3_vl_text"}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        return _spec(config, config.mlp(), _hf_deepstack_layers(config))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        return _spec(config, config.mlp(), config.index("n_deepstack_layers", 0))

    def ffn(self, g: Graph, stream: Buffer) -> None:
        super().ffn(g, stream)
        if g.index is not None and g.index < g.spec.deepstack_layers:
            g.add(g.inserted_part(1 + g.index), to=stream)


class Qwen3VlMoe(Qwen3Vl):
    architecture = "qwen3vlmoe"
    hf_defaults = {"qwen3_vl_moe_text": _DEFAULTS | {"num_key_value_heads": 16}}
    hf_wrappers = {"qwen3_vl_moe": "qwen3_vl_moe_text"}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        refuse_dense_layers(config)
        config.require_activation()
        return _spec(config, config.experts(), _hf_deepstack_layers(config))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        return _spec(config, config.experts(), config.index("n_deepstack_layers", 0))

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """The published checkpoints have their experts' matrices transposed, and some that were saved later do not."""
        assert spec.experts
        transposed = {
            "gate_up": (spec.hidden_size, 2 * spec.experts.size),
            "down": (spec.experts.size, spec.hidden_size),
        }
        found = {part: tensors.tensors.get(f"blk.0.ffn_{part}_exps.weight") for part in transposed}
        if all(tensor and tensor.shape[1:] == transposed[part] for part, tensor in found.items()):
            tensors.transpose_floats("_exps.weight")
        super().arrange_hf(spec, tensors)


def _hf_deepstack_layers(config: HfConfig) -> int:
    if "vision_config" not in config.values:
        return 0
    encoder = Fields(config.section("vision_config"), f"{config.origin}, vision_config")
    return len(encoder.items("deepstack_visual_indexes", int, DEEPSTACK_BLOCKS))


def _spec(config: HfConfig | GgufConfig, ffn: MlpSpec | MoeSpec, deepstack_layers: int) -> ModelSpec:
    if deepstack_layers >= config.layer_count:
        raise StartupError(f"{deepstack_layers} DeepStack layers need more than {config.layer_count} layers in all")
    layer = LayerSpec(config.attention(config.rope(sections=_SECTIONS)), ffn)
    return config.spec([layer] * config.layer_count, deepstack_layers=deepstack_layers)
