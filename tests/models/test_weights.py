import os
import pickle
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.support import contents_of, edit_json, load, refusal, values_of
from tests.tiny_models import PLAIN_FAMILIES, write_gguf, write_tiny_model
from warmslot.errors import StartupError
from warmslot.models.loaders.gguf.header import read_header

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_gguf_and_sharded_safetensors_give_the_same_bytes(tmp_path, family):
    folder = write_tiny_model(tmp_path / "model", family, dtype="bfloat16", sharded=True, attention_bias=True)
    assert len(list(folder.glob("*.safetensors"))) > 1
    from_gguf = load(write_gguf(folder, tmp_path / "model.gguf", "bf16"))
    assert contents_of(from_gguf.weights) == contents_of(load(folder).weights)


def test_header_agrees_with_the_gguf_package(original, tmp_path):
    path = write_gguf(original, tmp_path / "m.gguf", "q4_0", metadata={"a.flag": True, "a.list": [0.5, -2.0], "a": -3})
    header, reader = read_header(path), gguf.GGUFReader(path)
    assert header.metadata == {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert [(t.name, t.offset, t.nbytes) for t in header.tensors.values()] == [
        (t.name, t.data_offset, t.n_bytes) for t in reader.tensors
    ]


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
def test_quantising_at_load_equals_a_quantised_file(original, tmp_path, quantize):
    stored = write_gguf(original, tmp_path / "stored.gguf", quantize, tensor_types={OUTPUT: "q8_0"})
    expected = contents_of(load(stored).weights)
    for source in (original, write_gguf(original, tmp_path / "f32.gguf", "f32"), stored):
        assert contents_of(load(source, quantize=quantize).weights) == expected


def test_quantising_works_in_chunks_and_keeps_a_tied_embedding_finer(tmp_path):
    folder = write_tiny_model(tmp_path, vocab_size=200_003, tied=True, dtype="float16")
    matrices = load(folder, quantize="q4_0").weights.matrices
    assert {name for name, matrix in matrices.items() if matrix.type != "q4_0"} == {EMBEDDING}
    tracemalloc.start()
    blocks = matrices[EMBEDDING].read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole = values_of(load(folder).weights.matrices[EMBEDDING])
    assert peak - blocks.nbytes < whole.nbytes / 3
    assert np.array_equal(blocks, gguf.quantize(whole, gguf.GGMLQuantizationType.Q8_0))


def test_quantised_weights_are_not_quantised_again(original, tmp_path):
    assert "these are Q8_0" in refusal(write_gguf(original, tmp_path / "m.gguf", "q8_0"), quantize="q4_0")


def test_readers_work_in_another_process_and_directory(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = load(folder.name, quantize="q8_0").weights
    matrix = weights.matrices["blk.1.ffn_up.weight"]
    assert len(pickle.dumps(matrix)) < 1000
    script = (
        "import pickle, sys; weights = pickle.load(sys.stdin.buffer);"
        "sys.stdout.buffer.write(weights.matrices['blk.1.ffn_up.weight'].read());"
        "import warmslot.loading.model; assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    environment = os.environ | {"HOME": str(folder)}
    command = [sys.executable, "-c", script]
    child = subprocess.run(command, input=pickle.dumps(weights), capture_output=True, cwd="/", env=environment)
    assert child.returncode == 0, child.stderr
    assert child.stdout == matrix.read().tobytes()


def test_a_file_that_changes_after_opening_is_reported(folder):
    matrix = load(folder).weights.matrices[EMBEDDING]
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(StartupError, match="truncated"):
        matrix.read()
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="No such file"):
        matrix.read()


def test_a_tied_model_drops_its_output_matrix_only_if_that_is_a_copy(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert OUTPUT in load(folder).weights.matrices
    tensors = load_file(folder / "model.safetensors")
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    save_file(tensors | extra | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / "model.safetensors")
    model = load(folder)
    assert OUTPUT not in model.weights.matrices
    assert model.parameter_count == sum(values.size for name, values in tensors.items() if name != "lm_head.weight")


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_config_of_transformers_4_reads_the_same(tmp_path, type_key):
    folder = write_tiny_model(tmp_path, "llama3")
    expected = load(folder).weights.spec
    scaling = dict(PLAIN_FAMILIES["llama3"]["rope_parameters"])
    scaling[type_key] = scaling.pop("rope_type")
    theta = scaling.pop("rope_theta")
    edit_json(folder / "config.json", remove=["rope_parameters", "head_dim"], rope_theta=theta, rope_scaling=scaling)
    assert load(folder).weights.spec == expected


@pytest.mark.parametrize(("switch", "windows"), [(False, (0, 0)), (True, (0, 16))])
def test_qwens_window_applies_only_when_switched_on(tmp_path, switch, windows):
    config = write_tiny_model(tmp_path, "qwen2") / "config.json"
    edit_json(config, remove=["layer_types"], sliding_window=16, max_window_layers=1, use_sliding_window=switch)
    assert tuple(each.window for each in load(tmp_path).weights.spec.attention.values()) == windows


def test_yarn_extends_the_context(folder):
    edit_json(folder / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    assert load(folder).weights.spec.trained_context == 4 * 2048


def test_sampling_defaults(folder, tmp_path):
    assert load(folder).sampling_defaults == {}
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repeat_penalty": 1.05}
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.05)
    edit_json(folder / "generation_config.json", min_p=None, do_sample=True)
    assert load(folder).sampling_defaults == expected

    stored = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "sequence": "top_k;infill;temperature"}
    metadata = {f"general.sampling.{key}": value for key, value in stored.items()}
    from_gguf = load(write_gguf(folder, tmp_path / "m.gguf", metadata=metadata))
    assert from_gguf.sampling_defaults == expected | {"samplers": ("top_k", "temperature")}
