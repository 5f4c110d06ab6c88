"""GGUF's quantised types, unpacked to the kernels' layouts."""

import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from tests.logits import logits_of
from tests.models.blocks import F16_FACTORS, dequantised, random_rows, write_mixed
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import contents_of, load, refusal, stored_digest, weights_digest
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from warmslot.errors import StartupError
from warmslot.kernels.reference.weights import dequantise
from warmslot.kernels.weights import Weight
from warmslot.models.loaders import tensors as reading
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.quant import UNPACKINGS, is_supported, unpacking_of

TWO_STEP_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
SCALED_GRID_TYPES = ["IQ3_S", "IQ3_XXS", "IQ1_S", "IQ1_M"]
IQ2_TYPES = ["IQ2_S", "IQ2_XS", "IQ2_XXS"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
ALL_EXPERTS = {"moe_intermediate_size": 256, "num_experts": 2}  # so that no rounding changes which are chosen


def unpacked(path, name, rows, shape):
    path.write_bytes(rows.tobytes())
    tensor, kind = StoredTensor("w", TensorType[name], shape, str(path), 0), unpacking_of(TensorType[name]).layout
    return Weight(kind, *shape, lambda: tensor.read_matrix(kind))


def test_every_type_that_the_gguf_package_reads_loads_and_is_tested():
    assert {kind for kind in TensorType if is_supported(kind)} >= gguf.quants._type_traits.keys()
    assert F16_FACTORS.keys() == {kind.name for kind in UNPACKINGS} - {"F32", "F16", "BF16", "Q8_0"}


@pytest.mark.parametrize("deviation", [2e-4, 0.02, 100])  # the first makes scales subnormal
@pytest.mark.parametrize("name", [name for name in F16_FACTORS if name not in (*SCALED_GRID_TYPES, *IQ2_TYPES)])
def test_only_products_of_scales_are_rounded(tmp_path, monkeypatch, name, deviation):
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 5 * 768)
    rows = random_rows(name, (13, 768), np.random.default_rng(0), deviation)
    found, expected = dequantise(unpacked(tmp_path / "w", name, rows, (13, 768))).numpy(), dequantised(rows, name)
    assert 0.5 < expected.std() / deviation < 2 or (name, deviation) == ("NVFP4", 2e-4)  # its scales end above that
    if name in TWO_STEP_TYPES:  # a scaled level and an offset, each within 2^-11 of itself
        assert np.abs(found - expected).max() <= 2**-10 * np.abs(expected).max()
    else:
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("deviation", [0.002, 0.02, 100])
@pytest.mark.parametrize("name", [*SCALED_GRID_TYPES, *IQ2_TYPES])
def test_each_weight_of_a_grid_type_is_near_the_gguf_packages(tmp_path, monkeypatch, name, deviation):
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 50 * 768)
    rows = random_rows(name, (130, 768), np.random.default_rng(0), deviation)
    found, expected = dequantise(unpacked(tmp_path / "w", name, rows, (130, 768))).numpy(), dequantised(rows, name)
    largest = np.abs(expected).reshape(130, -1, 32).max(axis=2).repeat(32, axis=1)
    # IQ2's level 8 becomes 7.9. IQ3_S's largest level is an offset and twice that offset, which are both rounded.
    allowed = 0.0126 * np.abs(expected) * (name in IQ2_TYPES) + 3 * 2**-11 * largest + 32 * 2**-25
    assert (np.abs(found - expected) <= allowed).all()


@pytest.mark.parametrize("name", TWO_STEP_TYPES)
def test_nothing_changes_where_the_products_fit_in_f16(tmp_path, name):
    rows = random_rows(name, (16, 256), np.random.default_rng(1))
    for at, factor in zip(F16_FACTORS[name], (-3 * 2**-24, 5 * 2**-24), strict=False):
        rows[:, at : at + 2] = np.array([factor], np.float16).view(np.uint8)
    assert np.array_equal(dequantise(unpacked(tmp_path / "w", name, rows, (16, 256))), dequantised(rows, name))


def test_mxfp4_scales_below_f16_become_zero(tmp_path):
    rows = random_rows("MXFP4", (144, 32), np.random.default_rng(0))
    rows[:, 0] = range(144)
    found, expected = dequantise(unpacked(tmp_path / "w", "MXFP4", rows, (144, 32))).numpy(), dequantised(rows, "MXFP4")
    assert np.array_equal(found[104:], expected[104:])
    assert not found[:104].any() and np.abs(expected[:104]).max() < 4e-7


@pytest.mark.parametrize("factor", [60000, np.inf, np.nan])
@pytest.mark.parametrize("name", [*TWO_STEP_TYPES, "Q5_0", "MXFP4", "IQ3_S", "IQ2_XS", "IQ1_S"])
def test_a_scale_beyond_f16_is_reported(tmp_path, name, factor):
    rows = random_rows(name, (4, 256), np.random.default_rng(0))
    at, stored = min(F16_FACTORS[name], default=0), [144] if name == "MXFP4" else np.float16([factor]).view(np.uint8)
    rows[2, at : at + len(stored)] = stored
    with pytest.raises(StartupError, match="tensor w is damaged"):
        unpacked(tmp_path / "w", name, rows, (4, 256)).read()


@pytest.mark.parametrize("name", ["Q6_K", "IQ3_S", "IQ2_S"])
def test_unpacking_works_in_pieces(tmp_path, name):
    rows = np.tile(random_rows(name, (8, 4096), np.random.default_rng(0)), (2048, 1))
    weight = unpacked(tmp_path / "w", name, rows, (len(rows), 4096))
    tracemalloc.start()
    matrix = weight.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * matrix.nbytes
    assert np.array_equal(matrix, np.tile(matrix[:8], (2048, 1)))


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {"num_hidden_layers": 3}), ("qwen3_moe", {"num_hidden_layers": 3, **ALL_EXPERTS})]
)
def test_a_file_of_all_types_computes_what_its_dequantised_copy_does(tmp_path, family, sizes):
    """Q, K and V differ in type, as do gate, up and down, and the embedding and the output."""
    rng = np.random.default_rng(0)
    mixed, copy = write_mixed(write_tiny_model(tmp_path, family, **WIDE, **sizes), rng, F16_FACTORS)
    weights, floats, tokens = load(mixed).weights, load(copy).weights, rng.integers(0, VOCAB_SIZE, 40).tolist()
    assert {matrix.tensor.type.name for matrix in weights.matrices.values()} - {"F32"} == F16_FACTORS.keys()
    assert error_of(logits_of(weights, tokens), logits_of(floats, tokens)) < TOLERANCES["q4_0"]
    assert weights_digest(weights) != weights_digest(floats)


def test_a_few_widened_tensors_leave_the_others_alone_and_the_log_gives_their_cost(tmp_path, caplog):
    folder, rng = write_tiny_model(tmp_path, intermediate_size=2560), np.random.default_rng(0)
    types = {"blk.0.ffn_down.weight": "IQ3_S", "blk.1.ffn_down.weight": "Q6_K"}
    blocks = {name: random_rows(kind, (64, 2560), rng) for name, kind in types.items()}
    path = write_gguf(folder, tmp_path / "m.gguf", "q8_0", tensor_types=types, edit=lambda found: found.update(blocks))
    with caplog.at_level("INFO", "warmslot"):
        matrices = load(path).weights.matrices
    assert [matrix.type for matrix in matrices.values() if matrix.type != "q8_0"] == ["q4_1", "q6_h"]
    # 640 blocks of 110 bytes become 5,120 of 20.
    assert caplog.messages == [
        "widening tensors (1 IQ3_S to q4_1) costs 0.03 MB of memory: they take 0.10 MB instead of 0.07 MB, "
        "and all weights take 1.01 MB"
    ]
    assert "needs F32, F16 or BF16 weights" in refusal(path, quantize="q4_0")


def test_a_type_that_only_the_gguf_package_knows_loads_as_q8_0(tmp_path, monkeypatch, caplog):
    monkeypatch.delitem(UNPACKINGS, TensorType.IQ3_S)
    mixed, copy = write_mixed(write_tiny_model(tmp_path, **WIDE), np.random.default_rng(0), ["IQ3_S"])
    with caplog.at_level("INFO", "warmslot"):
        assert contents_of(load(mixed).weights) == contents_of(load(copy, quantize="q8_0").weights)
    assert "16 IQ3_S to q8_0" in caplog.text


def test_nvfp4_matrices_are_multiplied_by_the_factors_beside_them(tmp_path):
    """The attention's Q and gate are one stored matrix, and each expert has a factor of its own."""
    folder, rng = write_tiny_model(tmp_path, "qwen3_5_moe"), np.random.default_rng(0)
    factors = {"blk.1.attn_q": [0.37], "blk.0.ffn_up_exps": rng.uniform(0.1, 2, 6)}
    types, floats = {f"{name}.weight": "NVFP4" for name in factors}, {}

    def quantise(tensors):
        for name, values in factors.items():
            rows = tensors[f"{name}.weight"] = random_rows("NVFP4", tensors[f"{name}.weight"].shape, rng)
            scale = tensors[f"{name}.scale"] = tensors[f"{name}.input_scale"] = np.float32(values)
            floats[f"{name}.weight"] = (dequantised(rows, "NVFP4").T * scale).T.copy()

    path = write_gguf(folder, tmp_path / "m.gguf", "f32", tensor_types=types, edit=quantise)
    copy = write_gguf(folder, tmp_path / "f32.gguf", "f32", edit=lambda tensors: tensors.update(floats))
    weights, expected = load(path).weights, load(copy).weights.matrices
    assert sum(matrix.type == "q6_h" for matrix in weights.matrices.values()) == 3
    for name, matrix in weights.matrices.items():
        assert np.allclose(dequantise(matrix), dequantise(expected[name]), rtol=2**-10, atol=0)

    query = weights.matrices["blk.1.attn_q.weight"]
    doubled = replace(query, tensor=replace(query.tensor, factors=(0.74,)))
    other = replace(weights, matrices=weights.matrices | {"blk.1.attn_q.weight": doubled})
    assert stored_digest(other) != stored_digest(weights)
    wrong = {"tensor_types": types, "edit": lambda t: (quantise(t), t.update({"blk.1.attn_q.scale": np.ones(2, "f")}))}
    assert "attn_q.scale must hold one number" in refusal(write_gguf(folder, tmp_path / "wrong.gguf", **wrong))


@pytest.mark.parametrize("name", ["Q8_K", "Q8_1"])
def test_other_types_are_refused_by_name(original, tmp_path, name):
    rows = np.zeros((VOCAB_SIZE, gguf.GGML_QUANT_SIZES[TensorType[name]][1]), np.uint8)
    edit = {"tensor_types": {"output.weight": name}, "edit": lambda tensors: tensors.update({"output.weight": rows})}
    assert f"{name} weights are not supported" in refusal(write_gguf(original, tmp_path / "m.gguf", **edit))
