"""Nemotron-H and Nemotron 3. Each layer has one part: Mamba-2, attention without positions, or an FFN with ReLU²."""

from dataclasses import replace
from functools import partial

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.mamba2 import WithMamba, gguf_mamba, hf_mamba, mamba_names
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import NO_ROPE, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


class NemotronH(WithMamba):
    architecture = "nemotron_h"
    # The pattern of the layers gives their number.
    hf_defaults = {
        "nemotron_h": {
            "num_hidden_layers": 1,
            "max_position_embeddings": 4096,
            "head_dim": 128,
            "layer_norm_epsilon": 1e-5,
        }
    }
    hf_wrappers = {}
    hf_aliases = {"attention_head_dim": "head_dim", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
    hf_names = mamba_names("mixer") | {
        "embeddings": "token_embd",
        "norm": "attn_norm",
        "norm_f": "output_norm",
        "mixer.o_proj": "attn_output",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction": "exp_probs_b",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{
            f"mixer.{module}{part}_proj": f"ffn_{part}{suffix}"
            for module, suffix in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
            for part in ("up", "down")
        },
    }

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation("mlp_hidden_act", ("relu2",))
        config.require_activation("mamba_hidden_act")
        listed = [_LETTERS.get(kind, kind) for kind in config.items("layers_block_type", str)]
        pattern = listed or list(config.text("hybrid_override_pattern"))
        sizes = (
            config.count("n_groups", 8),
            config.count("ssm_state_size", 128),
            config.count("mamba_num_heads"),
            config.count("mamba_head_dim", 64),
        )
        layers = {
            "M": LayerSpec(
                hf_mamba(config, *sizes, config.count("conv_kernel", 4), config.positive("layer_norm_epsilon")), None
            ),
            "*": LayerSpec(config.attention(NO_ROPE), None),
        }
        if "-" in pattern:
            layers["-"] = LayerSpec(None, MlpSpec(config.size("intermediate_size")))
        if "E" in pattern:
            shared_size, latent_size = (
                config.size("moe_shared_expert_intermediate_size"),
                config.index("moe_latent_size", 0),
            )
            layers["E"] = LayerSpec(
                None, config.experts(shared_size=shared_size, latent_size=latent_size, **config.sigmoid_routing())
            )
        if unknown := sorted(set(pattern) - layers.keys()):
            raise StartupError(f"the layer type {unknown[0]!r} is not supported (supported: M, *, - and E)")
        return config.spec((layers[kind] for kind in pattern), "layer_norm_epsilon")

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """A layer is Mamba if it has neither KV heads nor an FFN."""
        eps_key = "attention.layer_norm_rms_epsilon"
        eps_key = eps_key if eps_key in config.values else "attention.layer_norm_epsilon"
        mamba = gguf_mamba(config, config.positive(eps_key))

        def layer(at: int, kv_heads: int, size: int) -> LayerSpec:
            if not size:
                return LayerSpec(
                    AttentionSpec(config.heads, kv_heads, config.head_size, NO_ROPE) if kv_heads else mamba, None
                )
            if not config.has_tensor(f"blk.{at}.ffn_gate_inp.weight"):
                return LayerSpec(None, MlpSpec(size))
            experts = config.experts(
                shared_size=config.index("expert_shared_feed_forward_length", 0), **config.sigmoid_routing()
            )
            return LayerSpec(None, replace(experts, latent_size=config.index("moe_latent_size", 0)))

        sizes = map(config.numbers_by_layer, ("attention.head_count_kv", "feed_forward_length"))
        return config.spec(map(layer, range(config.layer_count), *sizes), eps_key)

    def plain_hf_name(self, name: str) -> str:
        return name.removeprefix("backbone.")

    def ffn(self, g: Graph, stream: Buffer) -> None:
        x, own = g.norm("attn_norm", stream), g.layer.ffn
        if not isinstance(own, MoeSpec):
            g.mlp(x, stream, "relu2")
            return
        shared = partial(g.mlp, x, stream, "relu2", suffix="_shexp") if own.shared_size else None
        if own.latent_size:
            latent = g.linear({"ffn_latent_down": own.latent_size}, x)
            g.project("ffn_latent_up", g.experts(latent, routed_by=x, activation="relu2", before=shared), stream)
        else:
            g.experts(x, stream, activation="relu2", before=shared)


class NemotronHMoe(NemotronH):
    """GGUF's name for the same layers, if some have experts."""

    architecture = "nemotron_h_moe"
    hf_defaults = {}
