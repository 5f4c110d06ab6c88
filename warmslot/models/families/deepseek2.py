"""GLM-4.7-Flash and DeepSeek V3's layout: latent attention, some dense layers, and experts with sigmoid routing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.ops import Buffer
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import AttentionSpec, LatentSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RopeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_SIGMOID = 2  # GGUF's expert_gating_func
_YARN_KEY = "scaling.yarn_log_multiplier"
_SHARED = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_shared_experts": 1}
_GLM = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "routed_scaling_factor": 1.8}
_DEEPSEEK = {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "routed_scaling_factor": 2.5}


class Deepseek2(Family):
    architecture = "deepseek2"
    hf_defaults = {
        "glm4_moe_lite": _SHARED | _GLM | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5},
        "deepseek_v3": _SHARED
        | _DEEPSEEK
        | {"max_position_embeddings": 4096, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4},
    }
    hf_names = {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    }

    def from_hf(self, config: HfConfig) -> ModelSpec:
        if not config.flag("rope_interleave", True):
            raise StartupError("latent attention whose rope_interleave is false is not supported")
        sizes = map(config.size, ("qk_nope_head_dim", "v_head_dim"))
        latent, settings = (
            LatentSpec(config.size("kv_lora_rank"), config.index("q_lora_rank", 0), *sizes),
            config.rope_settings(),
        )
        rotated, of_all = config.size("qk_rope_head_dim"), settings.get("mscale_all_dim")
        attention = _attention(
            config.heads, latent, rotated, lambda more: config.rope(settings | more, head_size=rotated), of_all
        )
        size = config.size("moe_intermediate_size") * config.index("n_shared_experts")
        experts = config.experts(shared_size=size, **config.sigmoid_routing())
        are_dense = [kind == "dense" for kind in config.items("mlp_layer_types", str)] or _leading(
            config.index("first_k_dense_replace", 1), config.layer_count
        )
        if len(are_dense) != config.layer_count:
            raise StartupError(f"{config.origin} has {len(are_dense)} mlp_layer_types for {config.layer_count} layers")
        return config.spec(_layers(attention, config.mlp(), experts, are_dense))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """Reads the spec from a GGUF file's metadata.

        A newer file gives a head's sizes in key_length_mla and value_length_mla, and an older one in key_length and
        value_length. GLM's files do not name their routing, so its bias is what shows that it is by sigmoids.
        """
        has_bias = config.has_tensor(f"blk.{config.layer_count - 1}.exp_probs_b.bias")
        if config.index("expert_gating_func", 0) not in (0, _SIGMOID) or not has_bias:
            raise StartupError(
                "models with latent attention are supported only with sigmoid routing, as in DeepSeek V3"
            )
        if config.number("attention.temperature_scale", 0):
            raise StartupError("latent attention with a temperature is not supported")
        rotated = config.size("rope.dimension_count")
        key_size, value_size = (
            config.size(f"attention.{part}_length_mla", config.size(f"attention.{part}_length"))
            for part in ("key", "value")
        )
        latent = LatentSpec(
            config.size("attention.kv_lora_rank"),
            config.index("attention.q_lora_rank", 0),
            key_size - rotated,
            value_size,
        )
        of_all = round(10 * config.number(f"rope.{_YARN_KEY}", 0), 6)  # the converter writes a tenth, in float32

        def rope(more: dict[str, Any]) -> RopeSpec:
            return config.rope(
                {"mscale": of_all, "mscale_all_dim": of_all} | more, own_keys=[_YARN_KEY], allows_partial=True
            )

        size = config.size("expert_feed_forward_length") * config.index("expert_shared_count", 0)
        experts = config.experts(shared_size=size, **config.sigmoid_routing())
        are_dense = _leading(config.index("leading_dense_block_count", 0), config.layer_count)
        attention = _attention(config.heads, latent, rotated, rope, of_all)
        return config.spec(_layers(attention, MlpSpec(config.size("feed_forward_length")), experts, are_dense))

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """A checkpoint has its MTP head as one more layer."""
        tensors.drop(rf"(?:blk|layers)\.{len(spec.layers)}\.")
        super().arrange_hf(spec, tensors)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """The matrix that would expand a key is transposed, since it goes with the query instead."""
        for at, each in spec.attention.items():
            assert each.latent
            parts = {"attn_k_b": each.latent.key_size, "attn_v_b": each.latent.value_size}
            tensors.split_by_head(at, "attn_kv_b", parts, each.heads, transposed="attn_k_b")
        super().split_fused(spec, tensors)

    def mixer(self, g: Graph, stream: Buffer) -> None:
        """A file has a head's rotated channels last and in pairs. Our rows have them first and in halves."""
        own, x = g.layer.mixer, g.norm("attn_norm", stream)
        assert isinstance(own, AttentionSpec) and own.latent
        latent, heads, size = own.latent, own.heads, own.head_size
        query_size = latent.key_size + size - latent.rank
        first = latent.query_rank or heads * query_size
        both = g.linear({"attn_q_a" if latent.query_rank else "attn_q": first, "attn_kv_a_mqa": size}, x)
        queries, qk = g.columns("queries", both, 0, first), g.buffer("queries and key", x, (heads + 1) * size)
        if latent.query_rank:
            queries = g.linear({"attn_q_b": heads * query_size}, g.norm("attn_q_a_norm", queries))
        absorbed = g.by_head("attn_k_b", queries, heads, latent.rank, latent.key_size)
        normed = g.norm("attn_kv_a_norm", g.columns("latent", both, first, latent.rank))
        rotated, of_latent, each = np.arange(size - latent.rank), np.arange(latent.rank), np.arange(heads)[:, None]
        halves = rotated.reshape(-1, 2).T.ravel()
        for source, columns, targets in (
            (queries, each * query_size + latent.key_size + halves, each * size + rotated),
            (absorbed, each * latent.rank + of_latent, each * size + len(rotated) + of_latent),
            (both, first + latent.rank + halves, heads * size + rotated),
        ):
            g.ops.append(
                ops.PickColumns(source, columns.astype(np.int32).ravel(), qk, targets.astype(np.int32).ravel())
            )
        g.ops.append(ops.CopyColumns(normed, 0, qk, qk.width - latent.rank, latent.rank))
        g.project(
            "attn_output", g.by_head("attn_v_b", g.attend(qk), heads, latent.value_size, latent.rank), add_to=stream
        )

    def ffn(self, g: Graph, stream: Buffer) -> None:
        x, own = g.norm("ffn_norm", stream), g.layer.ffn
        if isinstance(own, MoeSpec):
            g.experts(x, stream, before=partial(g.mlp, x, stream, suffix="_shexp") if own.shared_size else None)
        else:
            g.mlp(x, stream)


def _leading(count: int, layers: int) -> list[bool]:
    return [at < count for at in range(layers)]


def _layers(attention: AttentionSpec, mlp: MlpSpec, experts: MoeSpec, are_dense: Sequence[bool]) -> list[LayerSpec]:
    return [LayerSpec(attention, mlp if is_dense else experts) for is_dense in are_dense]


def _attention(
    heads: int, latent: LatentSpec, rotated: int, rope: Callable[[dict[str, Any]], RopeSpec], mscale_all_dim: object
) -> AttentionSpec:
    """`rope` builds the RoPE with some settings changed.

    Under YaRN, all scores grow by the square of the gain that `mscale_all_dim` would give as the only mscale.
    """
    gain = (
        rope({"mscale": mscale_all_dim, "mscale_all_dim": 1e-30, "attention_factor": None}).gain
        if mscale_all_dim
        else 1
    )
    scale = gain**2 * math.sqrt((latent.rank + rotated) / (latent.key_size + rotated))
    return AttentionSpec(heads, 1, latent.rank + rotated, rope({}), query_scale=scale, latent=latent)
