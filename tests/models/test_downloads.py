"""A model is judged before it is downloaded, and no download has to start twice."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import WeakFileLock, _http
from safetensors.numpy import load_file, save

from tests.models.blocks import write_mixed
from tests.models.mock_hub import MockHub
from tests.models.support import load, refusal
from tests.models.test_location import REPO, files_of, gguf_bytes, hub  # noqa: F401 - fixtures
from tests.server import wait_until
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from warmslot.errors import StartupError
from warmslot.models.hub import downloads
from warmslot.models.hub.cache import RepoCache

# ruff: noqa: F811

LONG_HEADER = {"general.description": "x" * 300_000}  # more than the first request reads
UNSUPPORTED_OUTPUT = {
    "tensor_types": {"output.weight": "Q8_1"},
    "edit": lambda tensors: tensors.update({"output.weight": np.zeros((VOCAB_SIZE, 80), np.uint8)}),
}


def partial_files():
    return sorted(RepoCache(REPO).blobs.glob("*.incomplete"))


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (UNSUPPORTED_OUTPUT | {"metadata": LONG_HEADER}, "Q8_1 weights are not supported"),
        (UNSUPPORTED_OUTPUT | {"tensors_per_part": 8}, "Q8_1 weights are not supported"),
        ({"metadata": {"general.architecture": "rwkv7"}}, "'rwkv7' is not supported"),
        ({"metadata": {"tokenizer.ggml.pre": "soprano"}}, "'soprano'"),
        ({"edit": lambda tensors: tensors.pop("blk.1.ffn_norm.weight")}, "ffn_norm.weight is missing"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, original, tmp_path, options, cause, serves_ranges):
    (tmp_path / "repo").mkdir()
    write_gguf(original, tmp_path / "repo/m-Q4_K_M.gguf", **options)
    hub.repos[REPO] = {name: content + bytes(8 << 20) for name, content in files_of(tmp_path / "repo").items()}
    hub.serves_ranges = serves_ranges
    assert cause in refusal(hf_repo=REPO)
    assert not hub.downloads and not RepoCache(REPO).blobs.exists()
    assert hub.sent_bytes < 3 << 20 or not serves_ranges


@pytest.mark.parametrize(
    ("cut", "cause"), [(0, "is empty"), (3, "not a GGUF file"), (500, "truncated"), (-100, "its tensors need")]
)
def test_a_file_that_was_uploaded_in_part(hub, gguf_bytes, cut, cause):
    hub.repos[REPO] = {"m.gguf": gguf_bytes[:cut]}
    assert cause in refusal(hf_repo=REPO) and not RepoCache(REPO).blobs.exists()


def test_a_files_name_refuses_nothing_and_a_header_needs_no_tensors_values(hub, tmp_path):
    """Llama 3's RoPE divisors are a tensor, and must be positive."""
    folder = write_tiny_model(tmp_path / "model", "llama3", hidden_size=256, intermediate_size=256)
    mixed, _ = write_mixed(folder, np.random.default_rng(0), ["IQ3_S", "IQ2_XS"])
    hub.repos[REPO] = {"m-IQ9_NEW.gguf": mixed.read_bytes()}
    assert "needs F32, F16 or BF16" in refusal(hf_repo=REPO, quantize="q8_0") and not hub.downloads
    assert load(hf_repo=REPO).weights.spec == load(mixed).weights.spec


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": np.ones((VOCAB_SIZE, 8), np.uint32)}, "U32 tensors such as lm_head.weight"),
        ({"score.weight": np.ones((2, 64), np.float32)}, "'score.weight' has no place"),
    ],
)
def test_safetensors_are_refused_by_their_header(hub, original, changes, cause):
    weights = save(load_file(original / "model.safetensors") | changes, {"format": "pt"})
    hub.repos[REPO] = files_of(original) | {"model.safetensors": weights}
    assert cause in refusal(REPO) and "model.safetensors" not in hub.downloads


def test_a_429_on_the_listing_is_waited_out(hub, gguf_bytes, monkeypatch):
    waits = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=waits.append))
    hub.repos[REPO], hub.refused_listings = dict.fromkeys(["m-Q4_K_M.gguf", "m-F16.gguf"], gguf_bytes), 7
    assert "the hub answered 429" in refusal(hf_repo=f"{REPO}:F16")
    assert load(hf_repo=f"{REPO}:F16").path.endswith("F16.gguf") and len(waits) == 6
    hub.refused_listings = 1
    assert load(hf_repo=REPO).path.endswith("Q4_K_M.gguf") and len(waits) == 7


def test_a_cached_file_that_may_be_the_best_is_served_without_waiting(hub, gguf_bytes):
    hub.repos[REPO], hub.refused_listings = {"m-F16.gguf": gguf_bytes}, 2
    assert hf_hub_download(REPO, "m-F16.gguf") == load(hf_repo=REPO).path
    assert hub.refused_listings == 1


def test_a_hub_that_refuses_ranges_still_serves(hub, gguf_bytes):
    hub.repos[REPO], hub.refuses_ranges = {"m.gguf": gguf_bytes}, True
    assert Path(load(hf_repo=REPO).path).read_bytes() == gguf_bytes


def test_ctrl_c_in_a_servers_download_costs_no_byte_that_was_written(hub, gguf_bytes):
    chunk = constants.DOWNLOAD_CHUNK_SIZE
    hub.repos[REPO], hub.stall_at = {"m.gguf": gguf_bytes + np.random.default_rng(0).bytes(2 * chunk)}, chunk + 1000
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "LLAMA_"))}
    environment |= {"MODEL_ENDPOINT": hub.url, "LLAMA_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": hub.url}
    command = [sys.executable, "-m", "warmslot", "serve", "--port", "0", "-hf", REPO]
    with subprocess.Popen(command, env=environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}) as server:
        deadline = time.monotonic() + 120
        while [path.stat().st_size for path in partial_files()] != [chunk] and server.poll() is None:
            assert time.monotonic() < deadline or server.kill()
            time.sleep(0.02)
        server.send_signal(signal.SIGINT)
    hub.released.set()
    assert Path(load(hf_repo=REPO).path).read_bytes() == hub.repos[REPO]["m.gguf"]
    assert hub.starts == [0, chunk] and not partial_files()


@pytest.fixture
def partial(hub, gguf_bytes, monkeypatch):
    """What is left of a download of m-Q8_0.gguf that failed after 5,000 bytes."""

    def fail(url, out, **_):
        out.write(gguf_bytes[:5000])
        raise ConnectionResetError

    hub.repos[REPO] = {"m-Q8_0.gguf": gguf_bytes, "m-F16.gguf": gguf_bytes + b"f16"}
    with monkeypatch.context() as patch, pytest.raises(StartupError, match="ConnectionResetError"):
        patch.setattr(downloads, "http_get", fail)
        load(hf_repo=REPO)
    (path,) = partial_files()
    return path


@pytest.mark.parametrize(
    ("change", "serves_ranges", "starts"),
    [
        (lambda whole: whole[:5000], True, [5000]),
        (lambda whole: whole[:5000], False, [5000]),
        (lambda whole: b"", True, [0]),
        (lambda whole: whole, True, []),
        (lambda whole: bytes(5000), True, [5000, 0]),  # as after a power cut
        (lambda whole: whole + b"more", True, [0]),
    ],
)
def test_whatever_a_partial_file_holds_the_result_is_the_hubs(hub, partial, gguf_bytes, change, serves_ranges, starts):
    partial.write_bytes(change(gguf_bytes))
    hub.serves_ranges = serves_ranges
    assert Path(load(hf_repo=REPO).path).read_bytes() == gguf_bytes
    assert hub.starts == starts and not partial_files()


def test_a_partial_file_outlives_other_downloads_and_commits_but_not_a_new_version(hub, partial, gguf_bytes):
    hub.push(REPO, {"README.md": b"new"})
    load(hf_repo=f"{REPO}:F16")
    assert partial_files() == [partial]
    hub.push(REPO, {"m-Q8_0.gguf": gguf_bytes + b"newer"})
    assert Path(load(hf_repo=REPO).path).read_bytes() == gguf_bytes + b"newer"
    assert not partial_files()


def test_partial_files_that_nothing_will_resume_are_removed_unless_they_are_being_written(hub, partial):
    load(hf_repo=f"{REPO}:F16")
    os.utime(partial, (0, time.time() - 15 * 24 * 3600))
    _, busy, foreign = paths = [partial.with_name(f"{stem}.incomplete") for stem in ("a.0123abcd", "b.0123abcd", "c")]
    for path in paths:
        path.touch()
    with WeakFileLock(RepoCache(REPO).lock_path("b")):
        load(hf_repo=f"{REPO}:F16", offline=True)
    assert partial_files() == [busy, foreign]


def test_two_starts_share_one_download(hub, gguf_bytes, caplog):
    hub.repos[REPO], hub.stall_at = {"m.gguf": gguf_bytes}, 1000
    with caplog.at_level("INFO", "warmslot"), ThreadPoolExecutor(2) as pool:
        paths = pool.map(lambda _: load(hf_repo=REPO).path, range(2))
        wait_until(lambda: "waiting for another process that is downloading m.gguf" in caplog.text)
        hub.released.set()
    assert len(set(paths)) == 1 and hub.downloads == ["m.gguf"]


def test_a_download_that_cannot_fit_does_not_start(hub, gguf_bytes, monkeypatch):
    hub.repos[REPO] = {"m.gguf": gguf_bytes}
    monkeypatch.setattr(downloads.shutil, "disk_usage", lambda _: SimpleNamespace(free=len(gguf_bytes) - 1))
    assert "GB free" in refusal(hf_repo=REPO) and not hub.downloads


def test_the_token_does_not_follow_a_redirect_to_the_files_storage(hub, partial, gguf_bytes):
    with MockHub() as storage:
        threading.Thread(target=storage.serve_forever, args=(0.01,), daemon=True).start()
        hub.storage, hub.required_token, storage.repos = storage, "secret", hub.repos
        try:
            path = Path(load(hf_repo=REPO, hf_token="secret").path)
        finally:
            storage.shutdown()
    assert path.read_bytes() == gguf_bytes and storage.starts == [5000]
    assert storage.tokens == {None} and "Bearer secret" in hub.tokens


def test_a_cache_without_symbolic_links_holds_a_file_once(hub, partial, gguf_bytes, monkeypatch):
    """The file systems of external disks and network shares often have none."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    path = Path(load(hf_repo=REPO).path)
    assert path.read_bytes() == gguf_bytes and hub.starts == [5000]
    assert not list(RepoCache(REPO).blobs.iterdir())


def test_a_listed_name_cannot_lead_out_of_the_cache(hub, gguf_bytes, tmp_path):
    (outside := tmp_path / "m.gguf").write_bytes(gguf_bytes)
    RepoCache(REPO).snapshot_folder(hub.commit).mkdir(parents=True)
    for name in (str(outside), "../../../../m.gguf"):
        hub.repos[REPO] = {name: gguf_bytes}
        assert "outside the repository" in refusal(hf_repo=REPO)
