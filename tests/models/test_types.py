"""GGUF's quantised types, loaded in the kernels' layouts."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from tests.drafters.support import drafted
from tests.logits import logits_of
from tests.models.blocks import F16_FACTORS, dequantised, random_rows, write_mixed
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import contents_of, load, refusal, stored_digest, weights_digest
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from tests.tiny_mtp import add_head
from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.bit_fields import Field
from warmslot.kernels.layouts import LAYOUTS
from warmslot.kernels.reference.weights import dequantise
from warmslot.loading.model import open_model
from warmslot.loading.offload import Offload
from warmslot.models.drafter_graphs import head_ops
from warmslot.models.loaders import tensors as reading
from warmslot.models.loaders.tensors import StoredTensor, StoredWeight
from warmslot.models.quant import UNPACKINGS, is_supported, unpacking_of
from warmslot.models.reading import read_head
from warmslot.settings import Settings

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
ALL_EXPERTS = {"moe_intermediate_size": 256, "num_experts": 2}  # so that no rounding changes which are chosen


def loaded(path, name, rows, columns, **traits):
    path.write_bytes(rows.tobytes())
    tensor = StoredTensor("w", TensorType[name], (len(rows), columns), str(path), 0, **traits)
    return StoredWeight.of(tensor, unpacking_of(tensor.type).layout)


def test_every_type_that_the_gguf_package_reads_loads_and_is_tested():
    assert {kind for kind in TensorType if is_supported(kind)} >= gguf.quants._type_traits.keys()
    assert F16_FACTORS.keys() == {kind.name for kind in UNPACKINGS} - {"F32", "F16", "BF16", "Q8_0"}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_layouts_fields_use_every_bit_of_its_block_once(kind):
    layout = LAYOUTS[kind]
    used = np.concatenate([field.bits.ravel() for field in vars(layout).values() if isinstance(field, Field)])
    assert sorted(used) == list(range(8 * layout.block_bytes))


@pytest.mark.parametrize("name", F16_FACTORS)
def test_every_type_keeps_its_values_and_its_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 50 * 768)
    for deviation in (2e-4, 0.02, 100):  # the first makes scales subnormal
        rows = random_rows(name, (130, 768), np.random.default_rng(0), deviation)
        weight, expected = loaded(tmp_path / "w", name, rows, 768), dequantised(rows, name)
        assert 0.5 < expected.std() / deviation < 2 or (name, deviation) == ("NVFP4", 2e-4)  # its scales end above that
        assert np.array_equal(dequantise(weight), expected)
    assert weight.nbytes == weight.read().nbytes == (rows.nbytes * 66 // 54 if name == "TQ1_0" else rows.nbytes)


@pytest.mark.parametrize(("name", "columns", "count"), [("MXFP4", 32, 141), ("NVFP4", 64, 256)])
def test_every_scale_of_one_byte_keeps_its_value(tmp_path, name, columns, count):
    rows = random_rows(name, (count, columns), np.random.default_rng(0))
    rows[:, 0] = range(count)
    assert np.array_equal(dequantise(loaded(tmp_path / "w", name, rows, columns)), dequantised(rows, name))


@pytest.mark.parametrize("name", [name for name in F16_FACTORS if name != "NVFP4"])
def test_a_damaged_scale_is_reported(tmp_path, name):
    if name == "MXFP4":
        edits = [(0, [141]), (0, [255])]
    elif name == "IQ1_M":  # the top nibbles of its last two 16-bit numbers
        edits = [(53, [0xC0, 0, 0x70])]
    else:
        edits = [(at, np.float16([bad]).view(np.uint8)) for at in F16_FACTORS[name] for bad in (-np.inf, np.nan)]
    for at, stored in edits:
        rows = random_rows(name, (4, 256), np.random.default_rng(0))
        rows[2, at : at + len(stored)] = stored
        with pytest.raises(StartupError, match="tensor w is damaged"):
            loaded(tmp_path / "w", name, rows, 256).read_rows(1, 3)


@pytest.mark.parametrize(("name", "factors"), [("Q4_K", ()), ("IQ2_XS", (0.3,)), ("NVFP4", (2, 0.7)), ("TQ1_0", ())])
def test_any_range_of_rows_can_be_read_alone(tmp_path, monkeypatch, name, factors):
    monkeypatch.setattr(reading, "_CHUNK_VALUES", 7 * 512)
    rows = random_rows(name, (64, 512), np.random.default_rng(0))
    weight = loaded(tmp_path / "w", name, rows, 512, interleaved_heads=4, factors=factors)
    expected = dequantised(rows, name) * np.float32(factors or [1]).repeat(64 // (len(factors) or 1))[:, None]
    assert np.array_equal(dequantise(weight), expected.reshape(4, 8, 2, -1).swapaxes(1, 2).reshape(64, -1))
    assert weight.grain == 16
    whole = weight.read()
    spans = [(0, 16), (16, 64), (5, 6), (13, 50)] * 8
    with ThreadPoolExecutor(4) as pool:
        for span, piece in zip(spans, pool.map(lambda span: weight.read_rows(*span), spans), strict=True):
            assert np.array_equal(piece, whole[slice(*span)])
    (tmp_path / "w").write_bytes(rows[:32].tobytes())
    assert np.array_equal(weight.read_rows(16, 32), whole[16:32])


@pytest.mark.parametrize("name", ["Q6_K", "NVFP4", "TQ1_0"])
def test_reading_holds_little_beside_the_matrix(tmp_path, name):
    rows = np.tile(random_rows(name, (8, 4096), np.random.default_rng(0)), (2048, 1))
    weight = loaded(tmp_path / "w", name, rows, 4096)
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


def test_memory_is_planned_for_the_files_own_blocks(tmp_path):
    types = [name for name in F16_FACTORS if name != "TQ1_0"]
    folder = write_tiny_model(tmp_path, **WIDE, num_hidden_layers=3)
    path, _ = write_mixed(folder, np.random.default_rng(0), types)
    planned = Offload.of(load(path).weights, Settings.of().for_device()).device_weight_bytes
    assert planned == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize(("width", "layout"), [(256, "iq2_xs"), (128, "f32")])
def test_an_mtp_heads_joint_projection_is_widened_only_if_its_halves_end_inside_a_block(
    tmp_path, caplog, width, layout
):
    folder, name = add_head(write_tiny_model(tmp_path, "qwen3_5", hidden_size=width)), "blk.4.nextn.eh_proj.weight"
    rows = random_rows("IQ2_XS", (width, 2 * width), np.random.default_rng(0))
    path = write_gguf(folder, tmp_path / "m.gguf", tensor_types={name: "IQ2_XS"}, edit=lambda t: t.update({name: rows}))
    with caplog.at_level("INFO", "warmslot"):
        head = read_head(path, load(path).weights, None)
    halves = [op.weights[0] for op in head_ops(head).ops if isinstance(op, ops.Matmul)][:2]
    assert [half.type for half in halves] == [layout] * 2
    assert np.array_equal(np.hstack([dequantise(half) for half in halves]), dequantised(rows, "IQ2_XS"))
    assert ("widening tensors (1 IQ2_XS to f32)" in caplog.text) == (layout == "f32")


@pytest.mark.parametrize("size", [VOCAB_SIZE, VOCAB_SIZE + 2])
def test_a_draft_models_embeddings_keep_their_type_when_they_are_padded_or_cut(tmp_path, size):
    folder = write_tiny_model(tmp_path / "drafter", **WIDE, vocab_size=VOCAB_SIZE + 1)
    path, copy = write_mixed(folder, np.random.default_rng(0), ["IQ3_XXS"])
    drafter = open_model(drafted(write_tiny_model(tmp_path / "model", vocab_size=size), path)).weights.drafter
    expected = np.pad(dequantise(load(copy).weights.matrices["token_embd.weight"]), [(0, 1), (0, 0)])[:size]
    assert (table := drafter.matrices["token_embd.weight"]).type == "iq3_xxs"
    assert np.array_equal(dequantise(table), expected)


def test_a_few_widened_tensors_leave_the_others_alone_and_the_log_gives_their_cost(tmp_path, caplog):
    folder, rng = write_tiny_model(tmp_path, intermediate_size=2560), np.random.default_rng(0)
    types = {"blk.0.ffn_down.weight": "TQ1_0", "blk.1.ffn_down.weight": "Q6_K"}
    blocks = {name: random_rows(kind, (64, 2560), rng) for name, kind in types.items()}
    path = write_gguf(folder, tmp_path / "m.gguf", "q8_0", tensor_types=types, edit=lambda found: found.update(blocks))
    with caplog.at_level("INFO", "warmslot"):
        matrices = load(path).weights.matrices
    assert [matrix.type for matrix in matrices.values() if matrix.type != "q8_0"] == ["tq2_0", "q6_k"]
    # 640 blocks of 54 bytes become blocks of 66.
    assert caplog.messages == [
        "widening tensors (1 TQ1_0 to tq2_0) costs 0.01 MB of memory: they take 0.04 MB instead of 0.03 MB, "
        "and all weights take 0.94 MB"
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
    assert sum(matrix.type == "nvfp4" for matrix in weights.matrices.values()) == 3
    for name, matrix in weights.matrices.items():
        assert np.array_equal(dequantise(matrix), dequantise(expected[name]))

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
