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
from warmslot.models.config import ModelWeights
from warmslot.models.loaders.tensors import StoredWeight
from warmslot.models.quant.old_conversions import old_conversions

_CHUNK_BYTES = 1 << 20  # hashed while it is still in the CPU's cache
_THREADS = 8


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
        return frozenset(
            map(self._loaded_as, old_conversions(self._weights.config.architecture, types, version("gguf")))
        )

    def _loaded_as(self, conversions: Mapping[str, tuple[str, str | None]]) -> bytes:
        matrices = {}
        for name, weight in self._weights.matrices.items():
            layout, converter = conversions[name]
            matrices[name] = [layout, weight.rows, weight.columns, *self._matrices[name]]
            matrices[name] += [] if converter is None else [converter]
        defaults = {field.name: field.default for field in dataclasses.fields(self._weights.config)}
        config = {
            key: value for key, value in dataclasses.asdict(self._weights.config).items() if value != defaults[key]
        }
        del config["kv_format"]  # it belongs to the numerics
        return _sha256([config, matrices, self._vectors])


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
