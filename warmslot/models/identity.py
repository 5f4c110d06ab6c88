"""Telling one model's weights from another's, so that stored KV is only ever used with the weights that made it."""

import dataclasses
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from xxhash import xxh3_128, xxh3_128_hexdigest

from warmslot.kernels.weights import Weight
from warmslot.models import unpacking
from warmslot.models.config import ModelWeights
from warmslot.models.tensors import StoredWeight

_CHUNK_BYTES = 1 << 20  # hashed while it is still in the CPU's cache
_THREADS = 8


def weights_digest(weights: ModelWeights) -> bytes:
    """Covers every weight, its loaded type and the configuration, but no drafter and no file's name or time."""
    with ThreadPoolExecutor(_THREADS) as pool:
        matrices = dict(zip(weights.matrices, pool.map(_describe, weights.matrices.values()), strict=True))
    vectors = {name: xxh3_128_hexdigest(vector.tobytes()) for name, vector in weights.vectors.items()}
    defaults = {field.name: field.default for field in dataclasses.fields(weights.config)}
    config = {name: value for name, value in dataclasses.asdict(weights.config).items() if value != defaults[name]}
    del config["kv_format"]  # it belongs to the numerics
    description = json.dumps([config, matrices, vectors], sort_keys=True)
    return hashlib.sha256(description.encode()).digest()


def _describe(weight: Weight) -> list[str | int]:
    loaded: list[str | int] = [weight.type, weight.rows, weight.columns]
    if not isinstance(weight, StoredWeight):
        return [*loaded, xxh3_128_hexdigest(weight.read().tobytes())]
    # Converting takes far longer than reading, so this hashes what the file holds, and names the converter.
    tensor, digest = weight.tensor, xxh3_128()
    for span in tensor.spans(_CHUNK_BYTES * weight.rows // tensor.nbytes):
        digest.update(tensor.read_rows(*span).data)
    if weight.type != unpacking.SUPPORTED_TYPES[tensor.type]:
        converter = version("gguf")
    else:
        converter = f"unpacking {unpacking.VERSION}" if tensor.type in unpacking.UNPACKERS else ""
    return [*loaded, digest.hexdigest(), tensor.type.name, tensor.interleaved_heads, converter]
