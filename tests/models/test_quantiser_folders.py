"""Quantisers arrange a folder otherwise than the original: in further files, and under other names."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.models.support import contents_of, load
from tests.models.test_location import REPO, files_of, hub  # noqa: F401 - a fixture
from tests.models.test_quantised import edit_tensors
from tests.multimodal.models import write_vision_model
from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import add_head
from warmslot.models.reading import read_head

# ruff: noqa: F811

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("seeing"), "qwen")


def set_apart(original, folder, part):
    """Moves a part to a file of its own, as in RedHatAI/Qwen3.6-35B-A3B-NVFP4."""
    tensors = load_file(shutil.copytree(original, folder) / "model.safetensors")
    files = {name: f"model_{part}.safetensors" if f"{part}." in name else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name].clone() for name in tensors if files[name] == file}, folder / f"new-{file}")
        (folder / f"new-{file}").replace(folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def test_an_encoder_beside_the_single_file(hub, seeing, tmp_path):
    hub.repos[REPO] = files_of(folder := set_apart(seeing, tmp_path / "apart", "visual"))
    assert load(folder).weights.vision.digest == load(REPO).weights.vision.digest == load(seeing).weights.vision.digest
    assert hub.downloads[-2:] == ["model_visual.safetensors", "model.safetensors"]


def test_an_mtp_head_beside_the_single_file(tmp_path):
    whole = add_head(write_tiny_model(tmp_path / "whole", "qwen3_5"))
    folder = set_apart(whole, tmp_path / "apart", "mtp")
    heads = [read_head(each, load(each).weights, None) for each in (folder, whole)]
    assert contents_of(heads[0]) == contents_of(heads[1])
    (folder / "model_mtp.safetensors").unlink()
    assert contents_of(load(folder).weights) == contents_of(load(whole).weights)


@pytest.mark.parametrize("index", ['{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "damaged"])
def test_an_index_that_is_left_over(hub, original, folder, index):
    (folder / INDEX).write_text(index)
    hub.repos[REPO] = files_of(folder)
    assert contents_of(load(REPO).weights) == contents_of(load(original).weights)


def test_an_encoder_that_was_saved_inside_the_language_model(hub, seeing, tmp_path):
    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        assert any(name.startswith("model.language_model.visual.") for name in tensors)

    edit_tensors(folder := shutil.copytree(seeing, tmp_path / "nested"), nest)
    hub.repos[REPO] = files_of(folder)
    found, expected = load(REPO).weights, load(seeing).weights
    assert contents_of(found) == contents_of(expected) and found.vision.digest == expected.vision.digest
