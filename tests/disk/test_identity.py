import dataclasses
import pickle

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from tests.models.support import stored_digest, weights_digest
from warmslot.kernels.weights import Weight
from warmslot.models.architecture import expected_tensors
from warmslot.models.assembly import assemble
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec

SPEC = ModelSpec("llama", (LayerSpec(AttentionSpec(2, 1, 16, RopeSpec((1.0,) * 8)), MlpSpec(64)),), 32, 50, 128, 1e-5)


def write_tensors(path):
    tensors, rng = {}, np.random.default_rng(0)
    with path.open("wb") as file:
        for name, shape in ((name, info.shape) for name, info in expected_tensors(SPEC).items() if info.is_required):
            tensors[name] = StoredTensor(name, TensorType.F16, shape, str(path), file.tell())
            file.write(rng.normal(size=shape).astype(np.float16).tobytes())
    return tensors


@pytest.fixture
def tensors(tmp_path):
    return write_tensors(tmp_path / "a")


@pytest.mark.parametrize("digest", [weights_digest, stored_digest])
def test_a_copy_elsewhere_has_the_same_digest(tensors, tmp_path, digest):
    copy = pickle.loads(pickle.dumps(assemble(SPEC, write_tensors(tmp_path / "b"), None)))
    assert digest(copy) == digest(assemble(SPEC, tensors, None))


@pytest.mark.parametrize("digest", [weights_digest, stored_digest])
def test_the_first_and_last_bit_of_every_tensor_count(tensors, tmp_path, monkeypatch, digest):
    monkeypatch.setattr("warmslot.models.loaders.tensors._HASHED_BYTES", 200)
    sound = (tmp_path / "a").read_bytes()
    places = [at for tensor in tensors.values() for at in (tensor.offset, tensor.offset + tensor.nbytes - 1)]
    digests = {digest(assemble(SPEC, tensors, None))}
    for at in places:
        (tmp_path / "a").write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        digests.add(digest(assemble(SPEC, tensors, None)))
    assert len(digests) == len(places) + 1


def test_the_configuration_the_quantisation_and_the_row_order_count(tensors):
    weights = assemble(SPEC, tensors, None)
    changes = [{"rope": RopeSpec((1.0,) * 8, 1.1)}, {"rope": RopeSpec((0.5,) * 8)}, {"window": 64}]
    specs = [dataclasses.replace(SPEC, norm_eps=1e-6), *(SPEC.with_attention(**change) for change in changes)]
    keys = dataclasses.replace(tensors["blk.0.attn_k.weight"], interleaved_heads=1)
    variants = [
        weights,
        *(dataclasses.replace(weights, spec=spec) for spec in specs),
        *(assemble(SPEC, tensors, quantize) for quantize in ("q8_0", "q4_0")),
        assemble(SPEC, tensors | {keys.name: keys}, None),
        *(
            dataclasses.replace(weights, matrices={"a": Weight("f16", 1, 32, np.full((1, 64), byte, np.uint8).copy)})
            for byte in (0, 1)
        ),
    ]
    assert len({weights_digest(variant) for variant in variants}) == len(variants)
