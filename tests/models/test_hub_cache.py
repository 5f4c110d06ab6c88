"""A hub name keeps its meaning, whatever other programs and other names have left in the cache."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tests.models.support import load, refusal
from tests.models.test_location import REPO, files_of, gguf_bytes, hub  # noqa: F401 - fixtures
from tests.tiny_models import write_gguf

# ruff: noqa: F811

LEFT_BY_TRANSFORMERS = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
OTHERS = {
    "1_Pooling/config.json": b'{"pooling_mode_lasttoken": true}',
    "chat_template.jinja": b"own {{ messages[0].content }}",
    "generation_config.json": b'{"eos_token_id": [2, 77]}',
}


@pytest.fixture
def half_cached(hub, original):
    hub.repos[REPO] = files_of(original) | OTHERS
    folder = [Path(hf_hub_download(REPO, file)) for file in LEFT_BY_TRANSFORMERS][-1].parent
    hub.downloads.clear()
    return folder


def assert_whole(model):
    assert (model.pooling, 77 in model.tokenizer.stop_tokens) == ("last", True)
    assert model.template.source.startswith("own")


@pytest.mark.parametrize("has_moved_on", [False, True])
def test_a_folder_that_transformers_left_is_completed_from_its_own_commit(hub, half_cached, has_moved_on, caplog):
    if has_moved_on:
        hub.push(REPO, {"model.safetensors": b"other weights", "chat_template.jinja": b"newer"})
    assert_whole(load(REPO))
    assert sorted(hub.downloads) == sorted(OTHERS)
    hub.requests.clear()
    for offline in (False, True):
        assert_whole(load(REPO, offline=offline))
    assert not hub.requests and "incomplete" not in caplog.text


def test_a_commit_that_is_gone_from_the_hub_gives_way_to_the_newest(hub, half_cached):
    hub.push(REPO, {})
    hub.history.clear()
    assert_whole(model := load(REPO))
    assert Path(model.path).name == hub.commit and "model.safetensors" not in hub.downloads


def test_without_the_hub_a_folder_that_may_lack_files_is_called_so(hub, half_cached, caplog):
    assert load(REPO, offline=True).path == str(half_cached)
    assert "may be incomplete" in caplog.text and all(file in caplog.text for file in OTHERS)


def test_without_the_hub_a_folder_that_is_known_to_lack_a_file_is_refused(hub, half_cached):
    load(REPO)
    (half_cached / "chat_template.jinja").unlink()
    assert "the cached copy lacks chat_template.jinja" in refusal(REPO, offline=True)
    assert_whole(load(REPO))


@pytest.mark.parametrize("is_whole", [False, True])
def test_without_the_hub_a_newer_copy_replaces_a_whole_one_only_if_it_has_the_same_files(hub, half_cached, is_whole):
    load(REPO)
    hub.push(REPO, {"README.md": b"new"})
    for file in hub.repos[REPO] if is_whole else LEFT_BY_TRANSFORMERS:
        hf_hub_download(REPO, file)
    assert_whole(model := load(REPO, offline=True))
    assert Path(model.path).name == (hub.commit if is_whole else half_cached.name)
    assert_whole(model := load(REPO))
    assert Path(model.path).name == hub.commit


def test_the_listing_that_hf_download_keeps_is_as_good_as_warmslots(hub, half_cached):
    files = {name: {"size": 1, "blob_id": "0" * 40} for name in hub.repos[REPO]}
    (trees := half_cached.parents[1] / "trees").mkdir()
    (trees / f"{hub.commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert "the cached copy lacks" in refusal(REPO, offline=True)


@pytest.fixture
def quants(hub, gguf_bytes):
    hub.repos[REPO] = {f"m-{quant}.gguf": gguf_bytes + quant.encode() for quant in ("Q4_K_M", "Q8_0", "F16")}


@pytest.mark.parametrize("first_user", ["warmslot", "another program"])
def test_a_new_commit_and_another_type_leave_the_plain_name_alone(hub, quants, gguf_bytes, first_user):
    path = load(hf_repo=REPO).path if first_user == "warmslot" else hf_hub_download(REPO, "m-Q4_K_M.gguf")
    hub.push(REPO, {"m-Q4_K_M.gguf": gguf_bytes + b"newer"})
    other = load(hf_repo=f"{REPO}:Q8_0").path
    hub.requests.clear()
    for offline in (False, True):
        assert load(hf_repo=REPO, offline=offline).path == load(hf_repo=f"{REPO}:Q4_K_M", offline=offline).path == path
        assert load(hf_repo=f"{REPO}:Q8_0", offline=offline).path == other
    assert not hub.requests

    updated = hf_hub_download(REPO, "m-Q4_K_M.gguf")  # as `hf download` does
    hub.push(REPO, {})
    load(hf_repo=f"{REPO}:F16")
    assert load(hf_repo=REPO).path == updated != path
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_cached_q8_0_does_not_stand_in_for_the_hubs_q4_k_m(hub, quants):
    load(hf_repo=f"{REPO}:Q8_0")
    assert load(hf_repo=REPO, offline=True).path.endswith("Q8_0.gguf")
    assert load(hf_repo=REPO).path.endswith("Q4_K_M.gguf")


def test_a_repositorys_best_file_keeps_its_commit_whatever_its_type(hub, gguf_bytes):
    hub.repos[REPO] = {"m-IQ3_S.gguf": gguf_bytes}
    path = hf_hub_download(REPO, "m-IQ3_S.gguf")
    hub.push(REPO, {"m-IQ3_S.gguf": gguf_bytes + b"newer"})
    assert load(hf_repo=REPO).path == path
    hub.requests.clear()
    assert load(hf_repo=REPO).path == path and not hub.requests


def test_a_revision_that_another_program_pinned_serves_only_without_the_hub(hub, quants, gguf_bytes):
    pinned = Path(hf_hub_download(REPO, "m-Q4_K_M.gguf", revision=hub.commit))
    hub.push(REPO, {"m-Q4_K_M.gguf": gguf_bytes + b"newer"})
    assert load(hf_repo=REPO, offline=True).path == str(pinned)
    (pinned.parents[2] / "refs").mkdir()
    (pinned.parents[2] / "refs" / "experiment").write_text(pinned.parent.name)
    assert "not in the cache" in refusal(hf_repo=REPO, offline=True)
    shutil.rmtree(pinned.parents[2] / "refs")
    assert Path(load(hf_repo=REPO).path).parent.name == hub.commit


@pytest.mark.parametrize("content", ["", "{", '{"version": 2, "files": []}'])
def test_a_listing_that_cannot_be_read_is_fetched_again(hub, half_cached, content):
    load(REPO)
    (record := half_cached.parents[1] / "warmslot" / f"{hub.commit}.json").write_text(content)
    assert_whole(load(REPO))
    assert json.loads(record.read_text()) == {"version": 1, "files": sorted(hub.repos[REPO])}


def test_llama_cache_and_model_endpoint_beat_the_hf_variables(hub, original, tmp_path, monkeypatch):
    hub.repos[REPO] = {"m.gguf": write_gguf(original, tmp_path / "m.gguf").read_bytes()}
    (tmp_path / "token").write_text("saved login")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "ENDPOINT", elsewhere := f"{hub.url}/elsewhere")
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", elsewhere + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("MODEL_ENDPOINT", f"{hub.url}/")
    monkeypatch.setenv("LLAMA_CACHE", "llama")
    path = Path(load(hf_repo=REPO).path)
    assert path == tmp_path / "llama/models--owner--tiny/snapshots" / hub.commit / "m.gguf"
    assert (path.parents[2] / "refs/main").read_text() == hub.commit  # by which llama.cpp finds it
    assert hub.tokens == {None} and not Path(constants.HF_HUB_CACHE).exists()
    assert load(hf_repo=REPO, offline=True).path == str(path)
    monkeypatch.setenv("HF_TOKEN", "given")
    assert "MODEL_ENDPOINT" in refusal(hf_repo="owner/other")
    assert hub.tokens == {None, "Bearer given"}
