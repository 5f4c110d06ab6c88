"""Finding the MTP head that a hub repository keeps in a file of its own."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.drafters.support import drafted
from tests.models.support import load, refusal, weights_digest
from tests.models.test_location import REPO, hub  # noqa: F401 - a fixture
from tests.tiny_models import write_gguf
from warmslot.loading.model import open_model
from warmslot.models.hub.cache import RepoCache
from warmslot.models.loaders.gguf.file_names import head_beside

# ruff: noqa: F811


@pytest.fixture(scope="module")
def files(folder_of, tmp_path_factory):
    """The contents of a model's file with its head and without, and of the head alone."""
    folder, scratch = folder_of("qwen3_5"), tmp_path_factory.mktemp("files")

    def written(name, is_wanted, **options):
        def edit(tensors):
            for unwanted in [each for each in tensors if not is_wanted(each)]:
                del tensors[unwanted]

        return write_gguf(folder, scratch / name, edit=edit, **options)

    whole = written("whole.gguf", bool)
    written("mtp-split.gguf", lambda name: "blk.4." in name, tensors_per_part=10)
    return SimpleNamespace(
        whole=whole.read_bytes(),
        trunk=written("trunk.gguf", lambda name: "blk.4." not in name).read_bytes(),
        head=written("head.gguf", lambda name: "blk.4." in name or "blk." not in name).read_bytes(),
        split_head={path.name: path.read_bytes() for path in sorted(scratch.glob("mtp-split*"))},
        digest=weights_digest(open_model(drafted(whole)).weights.drafter),
    )


def head_digest(name=REPO, draft_repo="", **options):
    settings = drafted("", hf_repo=name, **options)
    head = open_model(settings.updated(draft=replace(settings.draft, hf_repo=draft_repo))).weights.drafter
    return head and weights_digest(head)


@pytest.mark.parametrize(
    ("model", "quant", "heads", "chosen"),
    [
        ("m-Q4_K_M.gguf", "", ["mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q8_0.gguf"], 1),
        ("m-Q6_K.gguf", "", ["mtp-m-Q4_0.gguf", "mtp-m-Q8_0.gguf"], 0),  # the first of two that are as near
        ("m-Q4_K_M.gguf", "q4_k_m", ["mtp-m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf"], 1),
        ("m-UD-IQ2_XXS.gguf", "", ["mtp-m-F16.gguf", "mtp-m.gguf"], 1),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0", ["mtp-m-Q8_0.gguf", "Q8_0/mtp-m-F16.gguf"], 1),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "", ["Q4_0/mtp-m-Q8_0.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q6_K.gguf"], 2),
        ("m-Q8_0.gguf", "", ["mtp-m-Q8_0-00001-of-00002.gguf", "mtp-m-F16.gguf"], 1),  # a part is missing
        ("", "Q8_0", ["Q8_0/mtp-m-Q8_0.gguf"], 0),
        ("m-Q8_0.gguf", "", ["other/mtp-m-Q8_0.gguf", "mtp-notes.md", "mmproj-F16.gguf", ".mtp-m.gguf"], None),
    ],
)
def test_the_choice_among_several(model, quant, heads, chosen):
    assert head_beside(model, [model, *heads], quant) == (None if chosen is None else heads[chosen])


def test_the_head_is_fetched_once_and_only_for_drafting(hub, files):
    hub.repos[REPO] = {"mtp-m-Q4_K_M.gguf": files.head, "mtp-m-F16.gguf": b"wrong", "n-Q4_K_M.gguf": files.trunk}
    assert load(hf_repo=REPO).path.endswith("/n-Q4_K_M.gguf") and hub.downloads == ["n-Q4_K_M.gguf"]
    assert head_digest() == files.digest and hub.downloads[1:] == ["mtp-m-Q4_K_M.gguf"]
    hub.requests.clear()
    assert head_digest() == head_digest(f"{REPO}:Q4_K_M") == head_digest(offline=True) == files.digest
    assert not hub.requests and load(hf_repo=REPO, offline=True).path.endswith("/n-Q4_K_M.gguf")


def test_offline_in_a_cache_that_another_program_filled(hub, files, caplog):
    hub.repos[REPO] = {"m-Q4_K_M.gguf": files.trunk} | files.split_head
    load(hf_repo=REPO)
    assert not head_digest(offline=True) and "not in the cache" in caplog.text
    assert head_digest() == files.digest and hub.downloads[1:] == list(files.split_head)
    shutil.rmtree(RepoCache(REPO).blobs.with_name("warmslot"))
    assert head_digest(offline=True) == files.digest


def test_a_head_that_is_added_later_is_found_and_the_model_is_kept(hub, files, caplog):
    hub.repos[REPO] = {"m-Q4_K_M.gguf": files.trunk}
    assert not head_digest() and "the repository has no mtp-*.gguf file" in caplog.text
    hub.push(REPO, {"mtp-m.gguf": files.head, "m-Q4_K_M.gguf": files.trunk + bytes(32)})
    assert head_digest() == head_digest() == head_digest(offline=True) == files.digest
    assert hub.downloads == ["m-Q4_K_M.gguf", "mtp-m.gguf"]


def test_a_model_with_its_own_head_needs_no_other(hub, files):
    hub.repos[REPO] = {"m-Q4_K_M.gguf": files.whole, "mtp-m.gguf": files.head}
    assert head_digest() == files.digest and hub.downloads == ["m-Q4_K_M.gguf"]


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_a_repository_for_drafting_gives_its_head_or_else_its_model(hub, files, quant):
    hub.repos[REPO] = {"m-Q8_0.gguf": files.trunk, "mtp-m-Q8_0.gguf": files.head}
    hub.repos |= {"owner/heads": {"mtp-m-Q8_0.gguf": files.head}, "owner/whole": {"m-Q8_0.gguf": files.whole}}
    for repo in hub.repos:
        for offline in False, True:
            assert head_digest(draft_repo=repo + quant, offline=offline) == files.digest
    assert hub.downloads == ["m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "m-Q8_0.gguf"]


def test_a_head_is_never_taken_for_the_model(hub, files):
    hub.repos[REPO] = {"mtp-m-Q4_K_M.gguf": files.head}
    assert "it has no GGUF files" in refusal(hf_repo=REPO)
    assert "has no Q4_K_M file" in refusal(hf_repo=f"{REPO}:Q4_K_M")
    assert "only an MTP head" in refusal(hf_repo=REPO, hf_file="mtp-m-Q4_K_M.gguf")
    assert not hub.downloads
