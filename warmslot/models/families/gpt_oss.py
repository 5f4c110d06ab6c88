"""GPT-OSS: attention with sinks and a window in every other layer, and experts with a clamped activation."""

from typing import TYPE_CHECKING, Any

from warmslot.kernels.ops import Buffer
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.fields import all_but_every
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LayerSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_LIMIT, _ALPHA = 7.0, 1.702  # the published models' values; GGUF has no keys for them, and llama.cpp assumes these
_DEFAULTS = {"max_position_embeddings": 131072, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    architecture = "gpt-oss"
    hf_defaults = {"gpt_oss": _DEFAULTS | {"default_theta": 150000.0}}
    hf_names = {"self_attn.sinks": "attn_sinks", "mlp.router": "ffn_gate_inp"}
    hf_quant_methods = ("mxfp4",)

    def from_hf(self, config: HfConfig) -> ModelSpec:
        rope = config.rope_settings(default=_YARN)
        limit, alpha = config.positive("swiglu_limit", _LIMIT), config.positive("swiglu_alpha", _ALPHA)
        experts = config.experts("intermediate_size", limit=limit, alpha=alpha)
        windows = config.windows(config.index("sliding_window", 0), all_but_every(2, config.layer_count))
        return _spec(config, rope, experts, windows)

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        rope = {"truncate": False}  # the published files are older than that key
        window, experts = config.size("attention.sliding_window"), config.experts(limit=_LIMIT, alpha=_ALPHA)
        windows = [window * has_window for has_window in config.pattern("attention.sliding_window_pattern", 2)]
        return _spec(config, rope, experts, windows)

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        tensors.transpose_floats("_exps.weight")
        super().arrange_hf(spec, tensors)

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        tensors.rename(".post_attention_norm.", ".ffn_norm.")
        super().arrange_gguf(spec, tensors)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """The rows of an expert's gate and up projections alternate."""
        for at, layer in enumerate(spec.layers):
            if isinstance(ffn := layer.ffn, MoeSpec):
                tensors.split(at, "ffn_gate_up_exps", {"ffn_gate_exps": 1, "ffn_up_exps": 1}, ffn.size, ffn.count)
        super().split_fused(spec, tensors)

    def mixer(self, g: Graph, stream: Buffer) -> None:
        g.project("attn_output", g.attention(g.norm("attn_norm", stream), sinks=True), add_to=stream)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        g.experts(g.norm("ffn_norm", stream), add_to=stream, needs_bias=True)


def _spec(config: HfConfig | GgufConfig, rope: dict[str, Any], experts: MoeSpec, windows: list[int]) -> ModelSpec:
    """Both kinds of layer have one RoPE, until a flag changes it."""
    full, local = config.rope(rope), config.rope(rope, of_windows=True)
    mixers = (config.attention(local if size else full, window=size, keeps_window_only=True) for size in windows)
    return config.spec(LayerSpec(mixer, experts) for mixer in mixers)
