"""Finding a model on disk and on the hub."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.models.mock_hub import MockHub
from tests.models.support import contents_of, load, refusal
from tests.tiny_models import write_gguf, write_tiny_model

REPO = "owner/tiny"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """HF_ENDPOINT and its like are read once, into these constants."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name in ("LLAMA_CACHE", "MODEL_ENDPOINT"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(tmp_path)
        yield hub
        hub.released.set()
        hub.shutdown()


@pytest.fixture(scope="module")
def gguf_bytes(original, tmp_path_factory):
    return write_gguf(original, tmp_path_factory.mktemp("gguf") / "m.gguf").read_bytes()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_local_paths(folder, tmp_path, gguf_bytes, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for typed in ("tiny", "./tiny/", "~/tiny", "tiny/model.safetensors"):
        model = load(typed)
        assert (model.name, model.path) == ("tiny", str(folder))

    Path("only").mkdir()
    for name in ("a.gguf", "mmproj-a.gguf"):
        Path("only", name).write_bytes(gguf_bytes)
    assert load("only").name == "a.gguf"
    Path("only/b.gguf").touch()
    assert "pass one of a.gguf, b.gguf" in refusal("only")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("notes.txt", "neither"), ("pytorch_model.bin", "PyTorch")],
)
def test_a_folder_without_a_usable_model(tmp_path, name, cause):
    (tmp_path / name).write_text("x")
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("typed", ["tinny", "m.gguf", "modles/m.gguf", "./a/b", "/a/b", "~/a", "a/b/c", "tiny/typo"])
def test_a_mistyped_path_never_reaches_the_hub(hub, folder, typed):
    assert refusal(typed).startswith(f"cannot load {typed}: no such file or folder")
    assert not hub.requests


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (["m-BF16.gguf", "m-Q4_0.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"], "", "m-Q4_K_M.gguf"),
        (["m-BF16.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"], "", "m-Q8_0.gguf"),
        (["m-F16.gguf", "m-IQ2_M.gguf", "m-mxfp4.gguf"], "", "m-mxfp4.gguf"),
        (["m-IQ2_M.gguf", "m-UD-Q3_K_XL.gguf"], "", "m-UD-Q3_K_XL.gguf"),
        (["m-BF16.gguf", "m-UD-Q2_K_XL.gguf", "m-UD-Q4_K_XL.gguf"], "", "m-UD-Q4_K_XL.gguf"),
        (["m-IQ1_S.gguf", "m-IQ3_XXS.gguf", "m-Q1_0.gguf"], "", "m-IQ3_XXS.gguf"),
        (["m-Q2_K.gguf", "m-Q3_K_M.gguf"], "", "m-Q3_K_M.gguf"),
        (["m-Q8_0.gguf", "m-UD-Q8_K_XL.gguf"], ":Q8_K_XL", "m-UD-Q8_K_XL.gguf"),
        (["m-Q4_K_M.gguf", "m-Q4_K_S.gguf"], ":q4_k_s", "m-Q4_K_S.gguf"),
        (["a-mmproj-Q8_0.gguf", "m-F16.gguf", "m-Q2_K.gguf", "m.q4_0.gguf"], "", "m.q4_0.gguf"),
        (["m-IQ3_XS.gguf", "m-Q8_0-00001-of-00002.gguf", "model.gguf"], "", "model.gguf"),
        (["m-BF16.gguf", "m-F16.gguf"], ":f16", "m-F16.gguf"),
        (["m-Q4_0_4_4.gguf", "z-Q4_0.gguf"], ":Q4_0", "z-Q4_0.gguf"),
        (["Q4_0/m-Q4_0.gguf", "m-Q8_0.gguf"], ":Q4_0", "Q4_0/m-Q4_0.gguf"),
        (["gemma-4-E2B-it-mmproj.gguf", "gemma-4-E2B_q4_0-it.gguf"], ":Q4_0", "gemma-4-E2B_q4_0-it.gguf"),
        (["m-bf16_q8_0.gguf", "m-q8_0.gguf"], ":Q8_0", "m-q8_0.gguf"),
        (["MTP/m-Q8_0-MTP.gguf", "m-UD-Q4_K_XL.gguf", "mtp-m.gguf"], "", "m-UD-Q4_K_XL.gguf"),
        (["MTP/m-Q8_0-MTP.gguf", "m-Q8_0.gguf"], ":Q8_0", "m-Q8_0.gguf"),
    ],
)
def test_choosing_a_gguf_file(hub, gguf_bytes, files, quant, chosen):
    hub.repos[REPO] = dict.fromkeys(files, gguf_bytes)
    model = load(hf_repo=REPO + quant)
    assert model.path.endswith(chosen)
    assert model.name == REPO + quant
    assert hub.downloads == [chosen]


def test_hf_file_beats_the_quant(hub, gguf_bytes):
    hub.repos[REPO] = {"m-Q8_0.gguf": b"", "other.gguf": gguf_bytes}
    assert load(hf_repo=f"{REPO}:Q8_0", hf_file="other.gguf").path.endswith("other.gguf")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hf_repo": REPO}, "it is not a GGUF file"),
        ({"hf_repo": "owner/parts"}, "nor a complete GGUF model"),
        ({"hf_repo": f"{REPO}:Q8_0"}, "lacks m-Q8_0-00002-of-00002.gguf"),
        ({"hf_repo": f"{REPO}:Q4_0"}, "no Q4_0 file; its GGUF files are m-IQ2_M.gguf"),
        ({"hf_repo": REPO, "hf_file": "x.gguf"}, "no file x.gguf"),
        ({"hf_repo": "tiny"}, "owner/repository[:quant]"),
        ({"hf_repo": "owner/other"}, "no such repository"),
        ({"model": "owner/other"}, "no local file or folder, and as a hub name: the hub has no such repository"),
    ],
)
def test_refusals_download_nothing(hub, settings, cause):
    hub.repos[REPO] = {"m-IQ2_M.gguf": b"x", "m-Q8_0-00001-of-00002.gguf": b"x"}
    hub.repos["owner/parts"] = {"m-Q8_0-00001-of-00002.gguf": b"x"}
    assert cause in refusal(**settings)
    assert not hub.downloads


def test_a_split_model_is_downloaded_whole_and_resumed(hub, original, tmp_path):
    (tmp_path / "parts").mkdir()
    write_gguf(original, tmp_path / "parts/m-F16.gguf", tensors_per_part=8)
    hub.repos[REPO] = {f"F16/{name}": content for name, content in files_of(tmp_path / "parts").items()}
    first = Path(load(hf_repo=f"{REPO}:F16").path)
    assert hub.downloads == sorted(hub.repos[REPO]) and len(hub.downloads) == 3
    for settings in ({}, {"hf_file": hub.downloads[1]}):
        max(first.parent.iterdir()).unlink()
        assert contents_of(load(hf_repo=REPO, **settings).weights) == contents_of(load(tmp_path / "parts").weights)


def test_a_safetensors_repository(hub, tmp_path):
    source = write_tiny_model(tmp_path / "source", sharded=True)
    hub.repos[REPO] = files_of(source) | {"consolidated.safetensors": b"x", "README.md": b"x", "m-Q4_0_4_4.gguf": b"x"}
    model = load(hf_repo=REPO)
    assert contents_of(model.weights) == contents_of(load(source).weights)
    assert sorted(hub.downloads) == sorted(files_of(source))

    max(Path(model.path).glob("*.safetensors")).unlink()  # as an interrupted download leaves it
    assert contents_of(load(REPO).weights) == contents_of(load(source).weights)


def test_m_prefers_safetensors_and_hf_prefers_gguf(hub, original, gguf_bytes):
    hub.repos[REPO] = files_of(original) | {"m-Q8_0.gguf": gguf_bytes}
    for _ in ("downloading", "cached"):
        assert Path(load(REPO).path).is_dir()
        assert load(hf_repo=REPO).path.endswith(".gguf")


def test_an_unsupported_architecture_is_refused_before_its_weights_are_fetched(hub, original):
    hub.repos[REPO] = files_of(original) | {"config.json": b'{"model_type": "gpt2"}'}
    assert "'gpt2' is not supported" in refusal(REPO)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("settings", [{"model": REPO}, {"hf_repo": REPO}, {"hf_repo": f"{REPO}:F16"}])
def test_a_cached_model_asks_the_hub_nothing(hub, original, gguf_bytes, settings):
    hub.repos[REPO] = files_of(original) | dict.fromkeys(["m-Q8_0.gguf", "m-F16.gguf"], gguf_bytes)
    path = load(**settings).path
    hub.requests.clear()
    assert load(**settings).path == path
    assert not hub.requests


def test_a_cached_second_choice_serves_only_without_the_hub(hub, gguf_bytes, monkeypatch):
    hub.repos[REPO] = dict.fromkeys(["m-Q8_0.gguf", "m-Q4_0.gguf"], gguf_bytes)
    load(hf_repo=f"{REPO}:Q4_0")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert load(hf_repo=REPO).path.endswith("Q4_0.gguf")
        assert "HF_HUB_OFFLINE" in refusal(hf_repo=f"{REPO}:Q8_0")
    assert load(hf_repo=REPO).path.endswith("Q8_0.gguf")


def test_a_download_from_hf_endpoint_shows_its_progress(hub, gguf_bytes, tmp_path):
    hub.repos[REPO] = {"m.gguf": gguf_bytes}
    script = f"from warmslot.loading.model import Settings, open_model; open_model(Settings.of(hf_repo='{REPO}'))"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TQDM_"))}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=True)
    assert "m.gguf: 100%" in child.stderr


def test_a_gated_repository(hub, gguf_bytes):
    hub.repos[REPO], hub.required_token = {"m.gguf": gguf_bytes}, "secret"
    assert "gated" in refusal(hf_repo=REPO)
    assert load(hf_repo=REPO, hf_token="secret").name == REPO


def test_an_unreachable_hub(hub):
    hub.shutdown()
    hub.server_close()
    assert f"cannot download from {hub.url}" in refusal(hf_repo=REPO)
