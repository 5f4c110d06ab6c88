"""Reads the keys of config.json that most families share, as transformers 4 and 5 write them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from warmslot.errors import StartupError
from warmslot.models.loaders.fields import Fields
from warmslot.models.overrides import NO_OVERRIDES, Overrides
from warmslot.models.rope import build_rope
from warmslot.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RopeSpec, SigmoidSpec

CONFIG_FILE = "config.json"
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts")
_BY_GGUF_KEY = {  # what --override-kv may change in a folder
    "context_length": ("max_position_embeddings",),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_weights_norm": ("norm_topk_prob",),
    "attention.sliding_window": ("sliding_window", "sliding_window_size"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "layer_norm_epsilon"),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
}


class HfConfig(Fields):
    """Holds the keys of the text model. A method's further keywords are fields of its result."""

    def __init__(self, values: Mapping[str, Any], architecture: str, overrides: Overrides = NO_OVERRIDES) -> None:
        given = overrides.metadata(f"{architecture}.")
        if unknown := sorted(given.keys() - _BY_GGUF_KEY.keys()):
            raise StartupError(
                f"{architecture}.{unknown[0]} cannot be set for a folder (possible: {', '.join(_BY_GGUF_KEY)}); "
                f"use the --rope flags, or edit {CONFIG_FILE}"
            )
        super().__init__({**values, **{name: given[key] for key in given for name in _BY_GGUF_KEY[key]}}, CONFIG_FILE)
        self.overrides = overrides
        self._architecture, self.model_type = architecture, self.text("model_type")
        self.layer_count, self.hidden_size = self.count("num_hidden_layers"), self.size("hidden_size")
        self.heads = self.count("num_attention_heads")
        self.head_size = self.count("head_dim", self.hidden_size // self.heads)
        self._context = self.size("max_position_embeddings")  # `rope` extends it under YaRN

    def spec(self, layers: Iterable[LayerSpec], eps_key: str = "rms_norm_eps", **fields: Any) -> ModelSpec:
        if not ((encoder := fields.get("encoder")) or self.flag("is_causal", True)):
            raise StartupError(f"{self.model_type} models with non-causal attention are not supported")
        each, vocab_size, eps = tuple(layers), self.size("vocab_size"), self.positive(eps_key, 1e-6)
        context = self._context - (encoder.position_offset if encoder else 0)
        return ModelSpec(self._architecture, each, self.hidden_size, vocab_size, context, eps, **fields)

    def attention(self, rope: RopeSpec | None = None, **fields: Any) -> AttentionSpec:
        kv_heads = self.count("num_key_value_heads", self.heads)
        return AttentionSpec(self.heads, kv_heads, self.head_size, rope or self.rope(), **fields)

    def mlp(self) -> MlpSpec:
        """Refuses any activation but SiLU."""
        self.require_activation()
        return MlpSpec(self.size("intermediate_size"))

    def experts(self, size_key: str = "moe_intermediate_size", **fields: Any) -> MoeSpec:
        count = self.count(next((key for key in _EXPERT_COUNT_KEYS if key in self.values), "num_experts"))
        return MoeSpec(count, self.count("num_experts_per_tok"), self.size(size_key), **fields)

    def sigmoid_routing(self) -> dict[str, Any]:
        """Returns the fields of experts that are chosen by their sigmoids."""
        self.require_activation("scoring_func", ("sigmoid",))
        sigmoid = SigmoidSpec(
            self.positive("routed_scaling_factor", 1), self.count("n_group", 1), self.count("topk_group", 1)
        )
        return {"sigmoid": sigmoid, "renormalises": self.flag("norm_topk_prob", True)}

    def rope(
        self,
        settings: Mapping[str, Any] | None = None,
        sections: tuple[int, ...] = (),
        allows_partial: bool = False,
        head_size: int = 0,
        of_windows: bool = False,
    ) -> RopeSpec:
        """`of_windows` marks a RoPE that only window layers use, which most flags leave alone."""
        settings = self.rope_settings() if settings is None else settings
        fields = Fields({"rope_type": settings.get("type"), **settings}, f"{CONFIG_FILE}, RoPE settings")
        flags = self.overrides.for_windows() if of_windows else self.overrides
        rope, context = build_rope(
            fields, head_size or self.head_size, self.size("max_position_embeddings"), sections, allows_partial, flags
        )
        self._context = self._context if of_windows else max(self._context, context)
        return rope

    def rope_settings(self, default: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Gathers the settings of a model with one RoPE from the places where each version of transformers has them.

        A family's `hf_defaults` may have a default_theta, which is the base of a file that states none.
        """
        parameters = self.section("rope_parameters")
        nested = self.section("rope_scaling") or parameters or default or {}
        if any(isinstance(value, dict) for value in nested.values()):
            raise StartupError("RoPE settings for each type of layer are not supported")
        outer = {key: self.values[key] for key in ("rope_theta", "partial_rotary_factor") if key in self.values}
        theta = parameters.get("rope_theta", self.values.get("default_theta"))
        return ({} if theta is None else {"rope_theta": theta}) | outer | dict(nested)

    def windows(self, window: int, default: list[bool]) -> list[int]:
        """Returns each layer's window. `default` says which layers have it if the file has no layer_types."""
        return [window * has_window for has_window in self.layers_of_type("sliding_attention") or default]

    def layers_of_type(self, kind: str, others: Sequence[str] = ("full_attention",)) -> list[bool]:
        """Says of each layer whether it has this type, and not another. Without layer_types, it is empty."""
        types = self.items("layer_types", str)
        if unknown := sorted(set(types) - {*others, kind}):
            raise StartupError(
                f"the layer type {unknown[0]!r} is not supported (supported: {', '.join(others)}, {kind})"
            )
        if "layer_types" in self.values and len(types) != self.layer_count:
            raise StartupError(f"{CONFIG_FILE} has {len(types)} layer_types for {self.layer_count} layers")
        return [each == kind for each in types]
