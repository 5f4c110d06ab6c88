"""Computes two digests of a model: one says which model it is, and the other which KV it computes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from xxhash import xxh3_128_hexdigest

from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.weights import Weight
from warmslot.models import quant
from warmslot.models.loaders.hash_cache import tensor_hashes
from warmslot.models.loaders.tensors import StoredWeight
from warmslot.models.quant.old_conversions import old_conversions
from warmslot.models.spec import (
    AttentionSpec,
    LayerSpec,
    LinearAttentionSpec,
    MlpSpec,
    ModelSpec,
    ModelWeights,
    MoeSpec,
    RopeSpec,
)

_STORED_LAYOUT_NAMES = {"iq4_nl": "nl4"}
"""This layout was first hashed under another name, which users' pages still depend on."""
_MODEL_KEYS = ("architecture", "hidden_size", "vocab_size", "trained_context", "norm_eps", "is_mtp_head")
_DELTA_KEYS = ("key_heads", "key_size", "value_heads", "value_size", "taps", "is_tiled")
_EXPERT_KEYS = ("count", "used", "size", "renormalises", "limit", "alpha")


def stored_description(spec: ModelSpec) -> dict[str, Any]:
    """Describes a model as users' pages, slot files and batch results have hashed it. No key or order may change.

    These keys assume that all layers are alike. A model that they do not describe in full also gets "spec", with every
    field that does not have its default. The KV format is left out, since it belongs to the numerics.
    """
    attention, experts = spec.attention, spec.experts
    first, recurrent, ffn = attention[min(attention)], spec.layers_with("recurrent"), spec.layers[0].ffn
    delta = spec.layers[recurrent[0]].mixer if recurrent else None
    windows = [attention[at].window if at in attention else 0 for at in range(len(spec.layers))]
    description: dict[str, Any] = {
        "architecture": spec.architecture,
        "layers": len(spec.layers),
        "hidden_size": spec.hidden_size,
        "ffn_size": experts.shared_size if experts else ffn.size if ffn else 0,
        "heads": first.heads,
        "kv_heads": first.kv_heads,
        "head_size": first.head_size,
        "vocab_size": spec.vocab_size,
        "trained_context": spec.trained_context,
        "norm_eps": spec.norm_eps,
        "rope_frequencies": first.rope.frequencies,
        "rope_gain": first.rope.gain,
        "windows": windows,
    }
    optional = {
        "has_rings": first.keeps_window_only,
        "rope_axes": first.rope.axes,
        "delta": delta and {"layers": recurrent} | _picked(delta, _DELTA_KEYS),
        "experts": experts and _picked(experts, _EXPERT_KEYS),
        "is_mtp_head": spec.is_mtp_head,
    }
    # The spec that the keys above imply is built from them alone, so that a field added later makes a difference.
    rope = RopeSpec(first.rope.frequencies, first.rope.gain, first.rope.axes)
    sizes, size = (first.heads, first.kv_heads, first.head_size), description["ffn_size"]
    plain_ffn = MoeSpec(**_picked(experts, _EXPERT_KEYS), shared_size=size) if experts else MlpSpec(size)
    plain_delta = delta and LinearAttentionSpec(**_picked(delta, _DELTA_KEYS))
    mixers = [AttentionSpec(*sizes, rope, window, first.keeps_window_only) for window in windows]
    layers = tuple(LayerSpec(plain_delta if at in recurrent else each, plain_ffn) for at, each in enumerate(mixers))
    implied = ModelSpec(layers=layers, **_picked(spec, _MODEL_KEYS))
    optional["spec"] = implied != (whole := dataclasses.replace(spec, kv_format=KvFormat())) and _changed_fields(whole)
    return description | {key: value for key, value in optional.items() if value}


def _changed_fields(value: Any) -> Any:
    """Turns dataclasses into dictionaries without the fields that have their defaults, so that more can be added."""
    if not dataclasses.is_dataclass(value):
        return list(map(_changed_fields, value)) if isinstance(value, tuple) else value
    changed = (field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default)
    return {name: _changed_fields(getattr(value, name)) for name in changed}


def _picked(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


class Digests:
    """Hashes every tensor, unless an earlier start has. No digest covers a drafter, or a file's name or time."""

    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        self._matrices = _contents(weights.matrices)
        self._vectors = {name: xxh3_128_hexdigest(vector.tobytes()) for name, vector in weights.vectors.items()}

    def stored(self) -> bytes:
        """Covers the tensors as the files hold them, and nothing about how they are loaded."""
        # A folder's ssm_a has been through exp(), whose last bit depends on the CPU and on numpy.
        vectors = {name: digest for name, digest in self._vectors.items() if not name.endswith(".ssm_a")}
        return _sha256([self._matrices, vectors])

    def loaded(self) -> bytes:
        """Also covers the spec, each matrix's layout and the code that converts to it."""
        conversions = {name: (w.type, _converter(w)) for name, w in self._weights.matrices.items()}
        return self._loaded_as(conversions, self._weights.spec)

    def in_old_slot_files(self) -> frozenset[bytes]:
        """Slot files of versions 1 and 2 have only the loaded digest. These are its values for each --quantize."""
        if not all(isinstance(weight, StoredWeight) for weight in self._weights.matrices.values()):
            return frozenset()
        types = {name: str(content[1]) for name, content in self._matrices.items()}
        conversions = old_conversions((spec := self._weights.spec).architecture, types, version("gguf"))
        specs = {spec, spec.with_attention(keeps_window_only=False)}  # its window layers may have been whole
        return frozenset(self._loaded_as(each, own) for each in conversions for own in specs)

    def _loaded_as(self, conversions: Mapping[str, tuple[str, str | None]], spec: ModelSpec) -> bytes:
        matrices = {}
        for name, weight in self._weights.matrices.items():
            layout, converter = conversions[name]
            layout = _STORED_LAYOUT_NAMES.get(layout, layout)
            matrices[name] = [layout, weight.rows, weight.columns, *self._matrices[name]]
            matrices[name] += [] if converter is None else [converter]
        return _sha256([stored_description(spec), matrices, self._vectors])


def _sha256(description: list[Any]) -> bytes:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).digest()


def _contents(matrices: Mapping[str, Weight]) -> dict[str, list[str | int]]:
    """Converting takes far longer than reading, so this hashes what the files hold."""
    tensors = {name: weight.tensor for name, weight in matrices.items() if isinstance(weight, StoredWeight)}
    contents: dict[str, list[str | int]] = {
        name: [xxh3_128_hexdigest(weight.read().tobytes())] for name, weight in matrices.items() if name not in tensors
    }
    for (name, tensor), digest in zip(tensors.items(), tensor_hashes(list(tensors.values())), strict=True):
        contents[name] = [digest, tensor.type.name, tensor.interleaved_heads]
    return contents


def _converter(weight: Weight) -> str | None:
    if not isinstance(weight, StoredWeight):
        return None
    if not (own := quant.unpacking_to(weight.type, weight.tensor.type)):
        return version("gguf")
    is_copied = not (own.unpack or weight.has_factors or isinstance(weight.tensor.type, quant.Scheme))
    return "" if is_copied else f"unpacking {quant.VERSION}"
