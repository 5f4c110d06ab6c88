"""Projectors' files, the flags, and what is refused."""

import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.models.test_location import hub  # noqa: F401 - a fixture
from tests.multimodal.models import MARKERS, write_projector
from tests.multimodal.support import file_of, noise
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.errors import StartupError
from warmslot.flags.lacks_vision import lacks_vision
from warmslot.loading.model import open_model
from warmslot.models.image_layouts import GridLayout, Size, TileLayout
from warmslot.multimodal import finding, pixels
from warmslot.multimodal.encoder import VisionEncoder
from warmslot.settings import Settings


def opened(folder, **settings):
    return open_model(
        Settings.of(model=str(folder), **{name: str(v) if name == "mmproj" else v for name, v in settings.items()})
    )


def rows_of(vision):
    encoder = VisionEncoder(vision, False, 1)
    rows = encoder.encode(
        pixels.views(pixels.examine(file := file_of(noise(70, 40)), vision.layout).data(file), vision.layout)
    )
    encoder.close()
    return rows


@pytest.mark.parametrize(("weight_type", "tolerance"), [("f32", 1e-5), ("f16", 0.005), ("bf16", 0.04), ("q8_0", 0.08)])
def test_a_projector_gives_its_folders_rows(folders, model, family, tmp_path, weight_type, tolerance):
    vision = opened(
        folders[family], mmproj=write_projector(folders[family], tmp_path / "p.gguf", weight_type)
    ).weights.vision
    expected = rows_of(model.weights.vision)
    assert np.abs(rows_of(vision) - expected).max() < tolerance * np.abs(expected).max()
    assert vision.digest != model.weights.vision.digest or weight_type == "f32"


def test_an_encoders_digest_is_the_one_that_stored_pages_depend_on(folders, family, tmp_path):
    def count_up(tensors):
        tensors.update({name: np.arange(t.size, dtype=np.float32).reshape(t.shape) for name, t in tensors.items()})

    released = {"smol": "8b846953d4bdfaee4a851149a1f4d5f9", "qwen": "5b04c874477b65ad257e6cc7b3781382"}
    projector = write_projector(folders[family], tmp_path / "p.gguf", edit=count_up)
    assert opened(folders[family], mmproj=projector).weights.vision.digest.hex()[:32] == released[family]


def test_a_projector_of_four_bits_gives_the_rows_of_its_dequantised_copy(folders, tmp_path):
    path = write_projector(folders["qwen"], tmp_path / "p.gguf", "q4_0")
    quantised = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.tensor_type.name == "Q4_0"]
    floats = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in quantised}
    copy = write_projector(folders["qwen"], tmp_path / "f.gguf", "f16", edit=lambda tensors: tensors.update(floats))
    found, expected = (rows_of(opened(folders["qwen"], mmproj=file).weights.vision) for file in (path, copy))
    assert floats and np.array_equal(found, expected)


def test_a_projector_with_the_older_names(folders, models, tmp_path):
    def swap(tensors):
        for name in [name for name in tensors if "ffn_up" in name]:
            other = name.replace("ffn_up", "ffn_down")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    vision = opened(
        folders["smol"], mmproj=write_projector(folders["smol"], tmp_path / "p.gguf", edit=swap)
    ).weights.vision
    assert np.allclose(rows_of(vision), rows_of(models["smol"].weights.vision), atol=1e-5)


def resized(name, shape):
    return lambda tensors: tensors.update({name: np.zeros(shape, np.float32)})


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("smol", {}, "its type, idefics3, does not fit a model of the architecture qwen35"),
        ("qwen", {"metadata": {"clip.projector_type": "llama4"}}, "type 'llama4' are not supported"),
        ("qwen", {"metadata": {"clip.vision.is_deepstack_layers": [False, True]}}, "it has 1 DeepStack layers"),
        ("qwen", {"metadata": {"clip.vision.attention.head_count": 3}}, "does not suit 3 heads"),
        ("qwen", {"metadata": {"clip.vision.image_std": [0.0] * 3}}, "image_std"),
        ("qwen", {"edit": resized("mm.2.weight", (96, 128))}, "a model of width 96, and this one has 64"),
        ("qwen", {"edit": resized("v.blk.1.attn_out.weight", (32, 64))}, "v.blk.1.attn_out.weight has shape"),
        ("qwen", {"edit": resized("v.pre_ln.weight", (32,))}, "unknown tensor v.pre_ln.weight"),
        ("qwen", {"edit": lambda tensors: tensors.pop("v.post_ln.bias")}, "v.post_ln.bias is missing"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(folders, tmp_path, source, changes, message):
    with pytest.raises(StartupError, match=f"cannot use the projector .*p.gguf: .*{message}"):
        opened(folders["qwen"], mmproj=write_projector(folders[source], tmp_path / "p.gguf", **changes))


def test_other_files_and_models_are_refused(folders, tmp_path):
    text = write_tiny_model(tmp_path / "text")
    projector = write_projector(folders["smol"], tmp_path / "p.gguf")
    (cut := tmp_path / "cut.gguf").write_bytes(projector.read_bytes()[:-100])
    for folder, file, message in [
        (text, projector, "needs the token <fake_token_around_image>"),
        (folders["smol"], cut, "truncated"),
        (folders["smol"], tmp_path / "none.gguf", "No such file"),
        (folders["smol"], write_gguf(text, tmp_path / "text.gguf"), "holds no projector"),
    ]:
        with pytest.raises(StartupError, match=message):
            opened(folder, mmproj=file)


def test_a_folder_whose_encoder_cannot_run_serves_text(folders, tmp_path, monkeypatch, caplog):
    assert "--no-mmproj" in opened(folders["smol"], uses_vision=False).no_vision_reason
    (shutil.copytree(folders["smol"], tmp_path / "model") / "preprocessor_config.json").unlink()
    assert not opened(tmp_path / "model").weights.vision and "preprocessor_config.json is missing" in caplog.text

    monkeypatch.setattr(finding, "find_spec", lambda name: name != "torch")
    model = opened(folders["smol"])
    assert not model.weights.vision and "need torch: run `pip install '.[vision]'`" in model.no_vision_reason
    assert model.no_vision_reason in caplog.text
    with pytest.raises(StartupError, match=r"\[vision\]"):
        opened(folders["smol"], mmproj="p.gguf")


def test_make_installs_the_libraries_only_for_a_model_that_needs_them(folders, tmp_path, monkeypatch):
    seeing, text = ["-m", str(folders["smol"])], ["-m", str(write_tiny_model(tmp_path))]
    assert not lacks_vision(seeing)
    monkeypatch.setattr(finding, "find_spec", lambda name: name != "PIL")
    assert lacks_vision(seeing)
    assert not any(map(lacks_vision, [text, [*seeing, "--no-mmproj"], ["--help"], ["-m", str(tmp_path / "none.gguf")]]))


def test_a_text_server_imports_neither_torch_nor_pillow(folders):
    script = f"""
import sys
import warmslot.api.http.routes
from warmslot.engine.encoder_cache import EncoderCache
from warmslot.loading.model import Settings, open_model
settings = Settings.of(model={str(folders["smol"])!r}, uses_vision=False)
EncoderCache(open_model(settings).weights, settings, print).close()
assert not {{"torch", "PIL"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def seeing_gguf(tmp_path):
    text = write_tiny_model(tmp_path / "text")
    tokenizer = json.loads((text / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    metadata = {"tokenizer.ggml.tokens": [*MARKERS["smol"][:2], *tokens[2:]]}
    return write_gguf(text, tmp_path / "m.gguf", metadata=metadata).read_bytes()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"clip.projector_type": "llama4"}}, "type 'llama4' are not supported"),
        ({"edit": resized("v.pre_ln.weight", (32,))}, "unknown tensor v.pre_ln.weight"),
    ],
)
def test_a_projector_is_refused_before_its_download(folders, tmp_path, hub, seeing_gguf, caplog, changes, cause):  # noqa: F811
    projector = write_projector(folders["smol"], tmp_path / "p.gguf", **changes)
    hub.repos["some/model"] = {"m.gguf": seeing_gguf, "mmproj-f16.gguf": projector.read_bytes()}
    assert not open_model(Settings.of(hf_repo="some/model")).weights.vision
    assert cause in caplog.text and hub.downloads == ["m.gguf"]


def test_a_repositorys_projector_comes_with_its_model(folders, tmp_path, hub, seeing_gguf, monkeypatch):  # noqa: F811
    files = {"m-Q8_0.gguf": seeing_gguf}
    files |= {"mmproj-m-f16.gguf": write_projector(folders["smol"], tmp_path / "p.gguf").read_bytes()}
    hub.repos["some/model"] = files | {"mmproj-m-Q8_0.gguf": b"not wanted"}
    assert not open_model(Settings.of(hf_repo="some/model:Q8_0", uses_vision=False)).weights.vision
    assert hub.downloads == ["m-Q8_0.gguf"]
    assert (model := open_model(Settings.of(hf_repo="some/model:Q8_0"))).weights.vision
    assert hub.downloads == list(files)
    hub.requests.clear()
    assert open_model(Settings.of(hf_repo="some/model:Q8_0")).weights.vision and not hub.requests
    monkeypatch.setattr(finding, "find_spec", lambda name: None)
    assert lacks_vision(["-hf", "some/model:Q8_0"]) and not lacks_vision(["-m", model.path])
    assert lacks_vision(["-m", model.path, "--mmproj", str(tmp_path / "p.gguf")])
    assert "without --mmproj" in opened(model.path).no_vision_reason


def rows_in(layout, size):
    return sum(piece.area for piece in layout.markup(layout.sizes(size)[-1]) if isinstance(piece, Size))


@pytest.mark.parametrize("layout", [TileLayout(512, 8, 2048), GridLayout(32, 65536, 16777216)])
@pytest.mark.parametrize(("least", "most"), [(0, 0), (0, 64), (0, 300), (400, 0), (300, 300), (1500, 4000)])
def test_the_flags_bound_a_images_tokens(layout, least, most):
    layout = layout.limited(least, most)
    assert layout.most_tokens <= (most or 16384)
    for size in [(1, 1), (640, 480), (1, 65535), (65535, 1000), (8000, 8000), (333, 777)]:
        assert 1 <= rows_in(layout, Size(*size)) <= layout.most_tokens
    assert rows_in(layout, Size(40, 30)) >= least or least == most
    assert rows_in(layout, Size(8000, 8000)) > layout.most_tokens // 5


def test_limits_that_cannot_be_kept_are_refused(folders):
    with pytest.raises(StartupError, match="at least 4"):
        opened(folders["smol"], image_max_tokens=3)
    with pytest.raises(StartupError, match="more than --image-max-tokens"):
        opened(folders["qwen"], image_min_tokens=9, image_max_tokens=8)
