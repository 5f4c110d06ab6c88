"""GGUF's quantised types, unpacked to the kernels' layouts."""

import tracemalloc
from itertools import cycle

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from tests.logits import logits_of
from tests.models.blocks import HALVES, dequantised, random_rows
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import load, refusal
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from warmslot.errors import StartupError
from warmslot.kernels.reference.program import dequantise
from warmslot.kernels.weights import Weight
from warmslot.models import tensors as reading
from warmslot.models.identity import weights_digest
from warmslot.models.tensors import StoredTensor
from warmslot.models.unpacking import SUPPORTED_TYPES

TWO_STEP_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]


def unpacked(path, name, rows, shape):
    path.write_bytes(rows.tobytes())
    tensor, kind = StoredTensor("w", str(path), 0, TensorType[name], shape), SUPPORTED_TYPES[TensorType[name]]
    return Weight(kind, *shape, lambda: tensor.read_matrix(kind))


def test_every_type_is_tested():
    assert HALVES.keys() == {kind.name for kind in SUPPORTED_TYPES} - {"F32", "F16", "BF16", "Q8_0"}


@pytest.mark.parametrize("spread", [2e-4, 0.02, 100])  # the first makes scales subnormal
@pytest.mark.parametrize("name", HALVES)
def test_only_products_of_scales_are_rounded(tmp_path, monkeypatch, name, spread):
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 5 * 768)
    rows = random_rows(name, (13, 768), np.random.default_rng(0), spread)
    found, expected = dequantise(unpacked(tmp_path / "w", name, rows, (13, 768))).numpy(), dequantised(rows, name)
    assert 0.5 < expected.std() / spread < 2
    if name in TWO_STEP_TYPES:  # a scaled level and an offset, each within 2^-11 of itself
        assert np.abs(found - expected).max() <= 2**-10 * np.abs(expected).max()
    else:
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("name", TWO_STEP_TYPES)
def test_nothing_changes_where_the_products_fit_in_f16(tmp_path, name):
    rows = random_rows(name, (16, 256), np.random.default_rng(1))
    for at, factor in zip(HALVES[name], (-3 * 2**-24, 5 * 2**-24), strict=False):
        rows[:, at : at + 2] = np.array([factor], np.float16).view(np.uint8)
    assert np.array_equal(dequantise(unpacked(tmp_path / "w", name, rows, (16, 256))), dequantised(rows, name))


def test_mxfp4_scales_below_f16_become_zero(tmp_path):
    rows = random_rows("MXFP4", (144, 32), np.random.default_rng(0))
    rows[:, 0] = range(144)
    found, expected = dequantise(unpacked(tmp_path / "w", "MXFP4", rows, (144, 32))).numpy(), dequantised(rows, "MXFP4")
    assert np.array_equal(found[104:], expected[104:])
    assert not found[:104].any() and np.abs(expected[:104]).max() < 4e-7


@pytest.mark.parametrize("factor", [60000, np.inf, np.nan])
@pytest.mark.parametrize("name", [*TWO_STEP_TYPES, "Q5_0", "MXFP4"])
def test_a_scale_beyond_f16_is_reported(tmp_path, name, factor):
    rows = random_rows(name, (4, 256), np.random.default_rng(0))
    at, stored = min(HALVES[name], default=0), [144] if name == "MXFP4" else np.float16([factor]).view(np.uint8)
    rows[2, at : at + len(stored)] = stored
    with pytest.raises(StartupError, match="tensor w is damaged"):
        unpacked(tmp_path / "w", name, rows, (4, 256)).read()


def test_unpacking_works_in_pieces(tmp_path):
    rows = np.tile(random_rows("Q6_K", (8, 4096), np.random.default_rng(0)), (2048, 1))
    weight = unpacked(tmp_path / "w", "Q6_K", rows, (len(rows), 4096))
    tracemalloc.start()
    matrix = weight.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * matrix.nbytes
    assert np.array_equal(matrix, np.tile(matrix[:8], (2048, 1)))


def test_a_file_of_all_types_computes_what_its_dequantised_copy_does(tmp_path):
    folder = write_tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=256, head_dim=64)
    rng, names, stored, types = np.random.default_rng(0), cycle(HALVES), {}, {}

    def mix(tensors):
        for name in sorted(name for name, values in tensors.items() if values.ndim == 2):
            types[name] = next(names)
            stored[name] = tensors[name] = random_rows(types[name], tensors[name].shape, rng)

    def widen(tensors):
        tensors.update({name: dequantised(rows, types[name]) for name, rows in stored.items()})

    mixed = write_gguf(folder, tmp_path / "mixed.gguf", tensor_types=types, edit=mix)
    weights, floats = load(mixed).weights, load(write_gguf(folder, tmp_path / "f32.gguf", "f32", edit=widen)).weights
    tokens = rng.integers(0, VOCAB_SIZE, 40).tolist()
    assert {matrix.tensor.type.name for matrix in weights.matrices.values()} == HALVES.keys()
    assert error_of(logits_of(weights, tokens), logits_of(floats, tokens)) < TOLERANCES["q4_0"]
    assert weights_digest(weights) != weights_digest(floats)
    assert "needs F32, F16 or BF16 weights" in refusal(mixed, quantize="q8_0")


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XS", "IQ3_XXS", "TQ1_0", "NVFP4", "Q8_K"])
def test_other_types_are_refused_by_name(original, tmp_path, name):
    rows = np.zeros((VOCAB_SIZE, gguf.GGML_QUANT_SIZES[TensorType[name]][1]), np.uint8)
    edit = {"tensor_types": {"output.weight": name}, "edit": lambda tensors: tensors.update({"output.weight": rows})}
    assert f"{name} weights are not supported" in refusal(write_gguf(original, tmp_path / "m.gguf", **edit))
