"""Digests of a model. One says which model it is, and the other which KV it computes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from warmslot.kernels.weights import Weight
from warmslot.models import quant
from warmslot.models.loaders.tensors import StoredWeight
from warmslot.models.quant.old_conversions import old_conversions
from warmslot.models.spec import ModelSpec, ModelWeights

_CHUNK_BYTES = 1 << 20  # hashed while it is still in the CPU's cache
_THREADS = 8
_STORED_LAYOUT_NAMES = {"iq4_nl": "nl4", "mxfp4": "fp4"}
"""These layouts were first hashed under other names, which users' pages still depend on."""


def stored_description(config: ModelSpec) -> dict[str, Any]:
    """Describes a model as users' pages, slot files and batch results have hashed it. No key or order may change."""
    description: dict[str, Any] = {
        "architecture": config.architecture,
        "layers": config.layers,
        "hidden_size": config.hidden_size,
        "ffn_size": config.ffn_size,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "head_size": config.head_size,
        "vocab_size": config.vocab_size,
        "trained_context": config.trained_context,
        "norm_eps": config.norm_eps,
        "rope_frequencies": config.rope_frequencies,
        "rope_gain": config.rope_gain,
        "windows": config.windows,
    }
    optional = {
        "has_rings": config.has_rings,
        "rope_axes": config.rope_axes,
        "delta": config.delta and dataclasses.asdict(config.delta),
        "experts": config.experts and dataclasses.asdict(config.experts),
        "is_mtp_head": config.is_mtp_head,
    }
    return description | {key: value for key, value in optional.items() if value}


class Digests:
    """Reads and hashes every tensor once. No digest covers a drafter, or a file's name or time."""

    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        with ThreadPoolExecutor(_THREADS) as pool:
            self._matrices = dict(zip(weights.matrices, pool.map(_content, weights.matrices.values()), strict=True))
        self._vectors = {name: xxh3_128_hexdigest(vector.tobytes()) for name, vector in weights.vectors.items()}

    def stored(self) -> bytes:
        """Covers the tensors as the files hold them, and nothing about how they are loaded."""
        # A folder's ssm_a has been through exp(), whose last bit depends on the CPU and on numpy.
        vectors = {name: digest for name, digest in self._vectors.items() if not name.endswith(".ssm_a")}
        return _sha256([self._matrices, vectors])

    def loaded(self) -> bytes:
        """Also covers the configuration, each matrix's layout and the code that converts to it."""
        return self._loaded_as({name: (w.type, _converter(w)) for name, w in self._weights.matrices.items()})

    def in_old_slot_files(self) -> frozenset[bytes]:
        """Slot files of versions 1 and 2 have only the loaded digest. These are its values for each --quantize."""
        if not all(isinstance(weight, StoredWeight) for weight in self._weights.matrices.values()):
            return frozenset()
        types = {name: str(content[1]) for name, content in self._matrices.items()}
        return frozenset(map(self._loaded_as, old_conversions(self._weights.spec.architecture, types, version("gguf"))))

    def _loaded_as(self, conversions: Mapping[str, tuple[str, str | None]]) -> bytes:
        matrices = {}
        for name, weight in self._weights.matrices.items():
            layout, converter = conversions[name]
            matrices[name] = [
                _STORED_LAYOUT_NAMES.get(layout, layout),
                weight.rows,
                weight.columns,
                *self._matrices[name],
            ]
            matrices[name] += [] if converter is None else [converter]
        return _sha256([stored_description(self._weights.spec), matrices, self._vectors])


def stored_digest(weights: ModelWeights) -> bytes:
    return Digests(weights).stored()


def weights_digest(weights: ModelWeights) -> bytes:
    return Digests(weights).loaded()


def _sha256(description: list[Any]) -> bytes:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).digest()


def _content(weight: Weight) -> list[str | int]:
    """Converting takes far longer than reading, so this hashes what the file holds."""
    if not isinstance(weight, StoredWeight):
        return [xxh3_128_hexdigest(weight.read().tobytes())]
    tensor, digest = weight.tensor, xxh3_128()
    for span in tensor.spans(_CHUNK_BYTES * weight.rows // tensor.nbytes):
        digest.update(tensor.read_rows(*span).data)
    if tensor.factors:
        digest.update(repr(tensor.factors).encode())
    return [digest.hexdigest(), tensor.type.name, tensor.interleaved_heads]


def _converter(weight: Weight) -> str | None:
    if not isinstance(weight, StoredWeight):
        return None
    if not (own := quant.unpacking_to(weight.type, weight.tensor.type)):
        return version("gguf")
    return f"unpacking {quant.VERSION}" if own.unpack else ""
