"""Reads the metadata of a GGUF file that most families share."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.loaders.fields import Fields, all_but_every
from warmslot.models.overrides import NO_OVERRIDES, Overrides
from warmslot.models.rope import build_rope, longrope_factors
from warmslot.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RopeSpec, SigmoidSpec

if TYPE_CHECKING:  # the GPU's checks import the families without the gguf package
    from warmslot.models.loaders.gguf.header import GgufHeader

ROPE_DIVISORS = "rope_freqs.weight"  # a scaling that the converter has worked out for each frequency
LONGROPE_DIVISORS = {"short": "rope_factors_short.weight", "long": "rope_factors_long.weight"}
_ROPE_KEYS = {
    "freq_base": "rope_theta",
    "scale_linear": "factor",
    "scaling.type": "rope_type",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_attn_factor": "attention_factor",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_truncate": "truncate",
}
_RMS_EPS_KEY = "attention.layer_norm_rms_epsilon"
_OTHER_ROPE_KEYS = ("dimension_count", "scaling.attn_factor", "scaling.finetuned")


class GgufConfig(Fields):
    """Holds the keys under the architecture's name. A method's further keywords are fields of its result."""

    def __init__(
        self, header: "GgufHeader", architecture: str, vocab_size: int, overrides: Overrides = NO_OVERRIDES
    ) -> None:
        super().__init__(header.section(f"{architecture}."), f"the metadata under {architecture}")
        self._header, self._architecture, self._vocab_size = header, architecture, vocab_size
        self.overrides = overrides
        self.block_count, draft_heads = self.count("block_count"), self.index("nextn_predict_layers", 0)
        self.layer_count, self.hidden_size = self.block_count - draft_heads, self.size("embedding_length")
        is_by_layer = isinstance(self.values.get(key := "attention.head_count"), list)
        self.heads = max([1, *self.numbers_by_layer(key)]) if is_by_layer else self.count(key)
        self.head_size = self.count("attention.key_length", self.hidden_size // self.heads)
        self._context = self.size("context_length")  # `rope` extends it under YaRN
        if self.layer_count < 1:
            raise StartupError(f"it has {self.block_count} blocks, of which {draft_heads} are draft heads")

    def spec(self, layers: Iterable[LayerSpec], eps_key: str = _RMS_EPS_KEY, **fields: Any) -> ModelSpec:
        if not (self.flag("attention.causal", True) or fields.get("encoder")):
            raise StartupError(f"{self._architecture} models with non-causal attention are not supported")
        each, eps = tuple(layers), self.positive(eps_key)
        return ModelSpec(self._architecture, each, self.hidden_size, self._vocab_size, self._context, eps, **fields)

    def attention(self, rope: RopeSpec | None = None, **fields: Any) -> AttentionSpec:
        kv_heads = self.count("attention.head_count_kv", self.heads)
        return AttentionSpec(self.heads, kv_heads, self.head_size, rope or self.rope(), **fields)

    def mlp(self) -> MlpSpec:
        """Refuses a file with experts, or with any activation but SiLU."""
        if (count := self.index("expert_count", 0)) > 1:
            raise StartupError(
                f"mixture-of-experts models of the architecture {self._architecture} are not supported, "
                f"and this has {count} experts"
            )
        self.require_activation("hidden_activation")
        return MlpSpec(self.size("feed_forward_length"))

    def experts(self, size_key: str = "expert_feed_forward_length", **fields: Any) -> MoeSpec:
        self.require_activation("hidden_activation")
        count, used = self.count("expert_count"), self.count("expert_used_count")
        return MoeSpec(count, used, self.size(size_key), **fields)

    def sigmoid_routing(self, renormalises: bool = False) -> dict[str, Any]:
        """Returns the fields of experts that are chosen by their sigmoids."""
        groups = self.index("expert_group_count", 1) or 1
        sigmoid = SigmoidSpec(
            self.positive("expert_weights_scale", 1), groups, self.index("expert_group_used_count", 0) or groups
        )
        return {"sigmoid": sigmoid, "renormalises": self.flag("expert_weights_norm", renormalises)}

    def has_tensor(self, name: str) -> bool:
        return name in self._header.tensors

    def tensor_rows(self, name: str) -> int:
        return self._header.tensors[name].rows if self.has_tensor(name) else 0

    def sizes_by_layer(self, key: str) -> list[int]:
        """The key has a size for each layer, or one for all."""
        if min(sizes := self.numbers_by_layer(key)) < 1:
            raise StartupError(f"{self.origin}: {key} must hold a positive size for each of {self.layer_count} layers")
        return sizes

    def numbers_by_layer(self, key: str, default: int | None = None) -> list[int]:
        """Is like `sizes_by_layer`, but a layer that lacks the thing has 0."""
        if not isinstance(self.values.get(key), list):
            return [self.index(key, default)] * self.layer_count
        if len(sizes := self.items(key, int)) < max(1, self.layer_count) or min(sizes) < 0:
            raise StartupError(f"{self.origin}: {key} must hold a size for each of {self.layer_count} layers")
        return sizes[: self.layer_count]

    def pattern(self, key: str, period: int) -> list[bool]:
        """Returns a flag for each layer. The key has those flags, or the period of the layers whose flag is False."""
        if not isinstance(self.values.get(key), list):
            return all_but_every(self.count(key, period), self.layer_count)
        if len(flags := self.items(key, bool)) < self.layer_count:
            raise StartupError(f"the metadata gives the types of {len(flags)} layers, and there are {self.layer_count}")
        return flags[: self.layer_count]

    def rope(
        self,
        defaults: Mapping[str, Any] | None = None,
        sections: tuple[int, ...] = (),
        own_keys: Iterable[str] = (),
        allows_partial: bool = False,
        of_windows: bool = False,
    ) -> RopeSpec:
        """`defaults` has config.json's names. An unknown key under "rope." is refused unless it is in `own_keys`.

        `of_windows` marks a RoPE that only window layers use, which most flags leave alone.
        """
        known = _ROPE_KEYS | ({"dimension_sections": "mrope_section"} if sections else {})
        stored = self._header.section(prefix := f"{self._architecture}.rope.")
        if unknown := sorted(stored.keys() - {*known, *_OTHER_ROPE_KEYS, *own_keys}):
            raise StartupError(f"the RoPE setting {prefix}{unknown[0]} is not supported")
        values = {"rope_type": "linear", **(defaults or {})} | {known[k]: stored[k] for k in known if k in stored}
        if values.get("factor", 0) == 0:  # GGUF's way to say that there is no scaling
            values["factor"] = 1
        has_longrope = not self._header.tensors.keys().isdisjoint(LONGROPE_DIVISORS.values())
        if values["rope_type"] == "none" or (has_longrope and values["rope_type"] == "longrope"):
            values["rope_type"] = "default"
        values["partial_rotary_factor"] = self.size("rope.dimension_count", self.head_size) / max(self.head_size, 1)
        settings = Fields(values, f"{self.origin}.rope")
        flags = self.overrides.for_windows() if of_windows else self.overrides
        rope, context = build_rope(
            settings, self.head_size, self.size("context_length"), sections, allows_partial, flags
        )
        self._context = self._context if of_windows else context
        frequencies = np.array(rope.frequencies)
        if ROPE_DIVISORS in self._header.tensors:
            frequencies /= self._divisors(ROPE_DIVISORS, len(frequencies))
        elif has_longrope:
            chosen = longrope_factors(settings, self.size("context_length"), self.overrides.context)
            frequencies /= self._divisors(LONGROPE_DIVISORS[chosen], len(frequencies))
        gain = rope.gain * self.positive("rope.scaling.attn_factor", 1)
        return RopeSpec(tuple(frequencies.tolist()), gain, rope.axes)

    def _divisors(self, name: str, count: int) -> NDArray[np.float32]:
        tensor = self._header.tensors.get(name)
        if not tensor or tensor.shape != (count,) or not all((divisors := tensor.read_vector()) > 0):
            raise StartupError(f"tensor {name} must hold {count} positive numbers")
        return divisors
