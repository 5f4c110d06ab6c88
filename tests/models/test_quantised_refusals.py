"""A variant of quantised safetensors that cannot be served is refused by name, before its weights are downloaded."""

import json
from functools import partial

import pytest
import torch

from tests import tiny_quantised as formats
from tests.models.support import edit_json, load, refusal
from tests.models.test_location import REPO, files_of, hub  # noqa: F401 - a fixture
from tests.models.test_quantised import edit_tensors, require_same_values
from tests.multimodal.models import write_vision_model
from tests.tiny_models import write_tiny_model
from tests.tiny_quantised import FORMATS, compressed, gptq_config, modelopt, write_quantised
from warmslot.errors import StartupError

# ruff: noqa: F811

QUERY = "model.layers.0.self_attn.q_proj"
ONLINE_ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ("awq", "quantization_config must be an object"),
        (gptq_config(bits=3), "GPTQ with the bits 3"),
        (gptq_config(bits="4"), "bits must be an integer"),
        (gptq_config(dynamic={"+:.*mlp.*": {"bits": 2}}), "GPTQ with the bits 2"),
        (gptq_config(checkpoint_format="marlin"), "GPTQ in the format 'marlin'"),
        (gptq_config(pack_dtype="int16"), "pack_dtype 'int16'"),
        (gptq_config(rotation="hadamard"), "rotated activations"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the version 'gemv'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        (compressed("marlin-24"), "'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed("pack-quantized", num_bits=6), "num_bits 6"),
        (compressed("float-quantized", type="float", symmetric=False), "not symmetric"),
        (compressed("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("pack-quantized") | {"transform_config": ONLINE_ROTATION}, "a transform of 'input'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (modelopt("W4A8_AWQ"), "W4A8_AWQ"),
        (modelopt("MIXED_PRECISION") | {"quantized_layers": {QUERY: {"quant_algo": "NVFP4_SVD"}}}, "NVFP4_SVD"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_by_the_configuration(hub, folder, config, cause):
    edit_json(folder / "config.json", quantization_config=config)
    hub.repos[REPO] = files_of(folder)
    assert cause in refusal(REPO) and hub.downloads == ["config.json"]


def test_by_the_quantisers_own_file_unless_the_weights_are_floats(hub, original, tmp_path):
    quantised, floats = write_quantised(original, tmp_path, formats.nvfp4, None)
    for folder in quantised, floats:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    hub.repos[REPO] = files_of(quantised)
    assert "NVFP4_AWQ" in refusal(REPO) and "model.safetensors" not in hub.downloads
    assert load(floats).weights.matrices["blk.0.attn_q.weight"].type == "f32"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("wide"), intermediate_size=256)


def changed(part, change):
    return lambda tensors: tensors.update({f"{QUERY}.{part}": change(tensors.get(f"{QUERY}.{part}"))})


def without(part):
    return lambda tensors: tensors.pop(f"{QUERY}.{part}")


@pytest.mark.parametrize(
    ("name", "options", "edit", "cause"),
    [
        ("gptq", {"group": 16}, None, "groups of 16 are not supported"),
        ("gptq", {"dtype": torch.float32}, None, "F32 scales for groups"),
        ("awq", {"group": 0}, None, "zero points for groups of 256"),
        ("gptq", {"bits": 2}, None, "fit neither 4 nor 8 bits"),
        ("gptq", {}, without("qzeros"), "q_proj.qzeros is missing"),
        ("gptq", {}, changed("g_idx", lambda groups: groups[1:]), "g_idx has shape (63,)"),
        ("packed, zero points", {}, without("weight_zero_point"), "weight_zero_point is missing"),
        ("packed, zero points", {}, changed("weight_zero_point", lambda zeros: zeros[1:]), "zero_point has shape"),
        ("packed", {"bits": 8}, None, "but the configuration implies"),
        ("nvfp4", {}, without("weight_global_scale"), "is missing"),
        ("nvfp4", {}, changed("weight_scale", lambda scales: scales.float()), "weight_scale is F32"),
        ("fp8, blocks", {}, without("weight_scale_inv"), "has no weight_scale beside it"),
        ("fp8, blocks", {}, changed("weight_scale_inv", lambda _: torch.ones(5, 1)), "fits no group size"),
        ("fp8, blocks", {}, changed("weight", lambda codes: codes.to(torch.float8_e5m2)), "F8_E5M2"),
        ("modelopt nvfp4", {}, changed("pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale"),
    ],
)
def test_by_the_headers(hub, wide, tmp_path, name, options, edit, cause):
    pack, config = FORMATS[name]
    folder, _ = write_quantised(wide, tmp_path, partial(pack, **options), config)
    edit_tensors(folder, edit or len)
    hub.repos[REPO] = files_of(folder)
    assert cause in refusal(REPO) and "model.safetensors" not in hub.downloads


def test_quantised_tensors_without_a_configuration(original, tmp_path):
    assert "I32 tensors such as" in refusal(write_quantised(original, tmp_path, formats.awq, None)[0])


def test_a_quantised_vision_encoder_leaves_the_text_model(tmp_path, caplog):
    original, text_only = write_vision_model(tmp_path / "original", "smol"), rf"text_model.*{formats.PROJECTIONS}"
    assert load(write_quantised(original, tmp_path / "text", *FORMATS["fbgemm"], text_only)[0]).weights.vision
    assert not load(write_quantised(original, tmp_path / "both", *FORMATS["fbgemm"])[0]).weights.vision
    assert "serving text only" in caplog.text and "a quantised encoder is not supported" in caplog.text


def test_embeddings_in_act_order(original, tmp_path):
    folder, _ = write_quantised(original, tmp_path, *FORMATS["packed, act-order"], "embed_tokens")
    assert "embed_tokens.weight is in act-order" in refusal(folder)


@pytest.mark.parametrize("name", ["gptq, act-order", "modelopt nvfp4"])
def test_the_headers_of_a_variant_that_is_served_pass(hub, original, tmp_path, name):
    quantised, floats = write_quantised(original, tmp_path, *FORMATS[name])
    hub.repos[REPO] = files_of(quantised)
    require_same_values(load(REPO).weights, load(floats).weights)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("gptq", changed("scales", lambda scales: scales / 0), "a scale that is no number"),
        ("gptq", changed("qzeros", lambda zeros: zeros ^ 2), "says that it is symmetric"),
        ("gptq", changed("g_idx", lambda groups: groups.flip(0)), "its g_idx is in act-order"),
        ("gptq, act-order", changed("g_idx", lambda groups: groups + 1), "does not make groups of 64"),
        ("nvfp4", changed("weight_global_scale", torch.zeros_like), "global scale is no number"),
        ("fbgemm", changed("weight", lambda codes: torch.full_like(codes, torch.nan)), "a weight that is no number"),
    ],
)
def test_damage_that_only_the_values_show(original, tmp_path, name, edit, cause):
    folder, _ = write_quantised(original, tmp_path, *FORMATS[name])
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=f"{QUERY}.weight is damaged.*{cause}"):
        load(folder).weights.matrices["blk.0.attn_q.weight"].read()


def test_a_file_that_is_cut_after_its_header_was_read(original, tmp_path):
    folder, _ = write_quantised(original, tmp_path, *FORMATS["awq"])
    weight = load(folder).weights.matrices["blk.1.attn_v.weight"]
    (folder / "model.safetensors").write_bytes(bytes(100))
    with pytest.raises(StartupError, match="truncated"):
        weight.read()
