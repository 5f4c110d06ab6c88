"""Reading a model from a GGUF file."""

from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import field

from warmslot.errors import StartupError
from warmslot.kernels.weights import WeightType
from warmslot.models.assembly import assemble
from warmslot.models.config import ModelConfig
from warmslot.models.contents import Contents
from warmslot.models.files import Count, Index, Positive, SmallCount, typed
from warmslot.models.gguf_header import SPLIT_GGUF_REFUSAL, GgufHeader, read_header
from warmslot.models.pooling import gguf_pooling
from warmslot.models.rope import Rope, RopeSettings, build_rope
from warmslot.models.sampling_defaults import sampling_defaults
from warmslot.models.tensors import StoredTensor
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, worked out by the converter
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
_OTHER_ROPE_KEYS = ("dimension_count", "scaling.attn_factor", "scaling.finetuned")


class _General(msgspec.Struct):
    architecture: str = field(name="general.architecture")
    kind: str = field(default="model", name="general.type")
    template: str | None = field(default=None, name="tokenizer.chat_template")


class _Sizes(msgspec.Struct):
    """The keys under the architecture's name."""

    block_count: SmallCount
    context_length: Count
    embedding_length: Count
    feed_forward_length: Count
    heads: SmallCount = field(name="attention.head_count")
    norm_eps: Positive = field(name="attention.layer_norm_rms_epsilon")
    kv_heads: SmallCount | None = field(default=None, name="attention.head_count_kv")
    head_size: SmallCount | None = field(default=None, name="attention.key_length")
    window: Index = field(default=0, name="attention.sliding_window")
    causal: bool = field(default=True, name="attention.causal")
    rotated_size: Count | None = field(default=None, name="rope.dimension_count")
    rope_gain: Positive = field(default=1.0, name="rope.scaling.attn_factor")
    expert_count: int = 0
    hidden_activation: str = "silu"


def read_gguf(path: Path, quantize: WeightType | None) -> Contents:
    header = read_header(path)
    if header.metadata.get("split.count", 1) not in (0, 1):
        raise StartupError(SPLIT_GGUF_REFUSAL)
    general = typed(header.metadata, _General, "metadata")
    _check_supported(general)
    vocabulary = typed(header.section("tokenizer.ggml."), GgufVocabulary, "metadata under tokenizer.ggml")
    config = _config(header, general.architecture, len(vocabulary.tokens))
    tensors = {name: _with_row_order(stored, config) for name, stored in header.tensors.items()}
    tensors.pop(_ROPE_DIVISORS, None)
    return Contents(
        assemble(config, tensors, quantize),
        tokenizer_from_gguf(vocabulary),
        general.template,
        sampling_defaults(header.section("general.sampling."), "metadata under general.sampling"),
        gguf_pooling(header.metadata.get(f"{general.architecture}.pooling_type")),
    )


def _check_supported(general: _General) -> None:
    if general.kind != "model":
        raise StartupError(f"it holds no model: its general.type is {general.kind!r}")
    if general.architecture not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise StartupError(f"the architecture {general.architecture!r} is not supported (supported: {supported})")


def _config(header: GgufHeader, architecture: str, vocab_size: int) -> ModelConfig:
    sizes = typed(header.section(f"{architecture}."), _Sizes, f"metadata under {architecture}")
    if sizes.expert_count > 1:
        raise StartupError(f"mixture-of-experts models are not supported, and this has {sizes.expert_count} experts")
    if sizes.hidden_activation not in ("silu", "swish"):
        raise StartupError(f"the activation {sizes.hidden_activation!r} is not supported (supported: silu)")
    if not sizes.causal:
        raise StartupError("models with non-causal attention are not supported")
    head_size = sizes.head_size or sizes.embedding_length // sizes.heads
    rope = _rope(header, architecture, sizes, head_size)
    return ModelConfig(
        architecture=architecture,
        layers=sizes.block_count,
        hidden_size=sizes.embedding_length,
        ffn_size=sizes.feed_forward_length,
        heads=sizes.heads,
        kv_heads=sizes.kv_heads or sizes.heads,
        head_size=head_size,
        vocab_size=vocab_size,
        trained_context=rope.context,
        norm_eps=sizes.norm_eps,
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain * sizes.rope_gain,
        # Qwen's configurations carry a window that is switched off, and GGUF has no key for the switch.
        windows=(sizes.window if architecture == "llama" else 0,) * sizes.block_count,
    )


def _rope(header: GgufHeader, architecture: str, sizes: _Sizes, head_size: int) -> Rope:
    stored = header.section(f"{architecture}.rope.")
    values = {name: stored[key] for key, name in _ROPE_KEYS.items() if key in stored}
    if values.get("factor") == 0:  # GGUF's way to say that there is no scaling
        values["factor"] = 1
    settings = typed({"rope_type": "linear", "factor": 1} | values, RopeSettings, f"metadata under {architecture}.rope")
    if settings.rope_type == "none":
        settings.rope_type = "default"
    if sizes.rotated_size and head_size:
        settings.partial_rotary_factor = sizes.rotated_size / head_size
    rope = build_rope(settings, head_size, sizes.context_length)
    if unknown := sorted(stored.keys() - _ROPE_KEYS.keys() - set(_OTHER_ROPE_KEYS)):
        raise StartupError(f"the RoPE setting {architecture}.rope.{unknown[0]} is not supported")
    return _divided(rope, header.tensors[_ROPE_DIVISORS]) if _ROPE_DIVISORS in header.tensors else rope


def _divided(rope: Rope, tensor: StoredTensor) -> Rope:
    pairs = len(rope.frequencies)
    if tensor.shape != (pairs,) or not all((divisors := tensor.read_vector()) > 0):
        raise StartupError(f"tensor {tensor.name} must hold {pairs} positive numbers")
    return rope._replace(frequencies=tuple((rope.frequencies / divisors).tolist()))


def _with_row_order(tensor: StoredTensor, config: ModelConfig) -> StoredTensor:
    if config.architecture == "llama":
        for projection, heads in ((".attn_q.", config.heads), (".attn_k.", config.kv_heads)):
            if projection in tensor.name:
                return replace(tensor, interleaved_heads=heads)
    return tensor
