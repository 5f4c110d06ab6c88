"""An engine with an assistant, as the server loads it, against the cold, lone run of one without."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

from tests.drafters.support import drafted, undrafted
from tests.drafters.test_engine import cold, counts, drafting_whatever_the_clock_says, serving  # noqa: F401 - a fixture
from tests.engine.rig import make_request, prompt
from tests.engine.slot_rig import InlineSlot
from tests.engine.test_embeddings import embedding, embedding_request
from tests.kv_quant.test_files import save
from tests.multimodal import support as vision
from tests.multimodal.gemma_models import write_gemma
from tests.tiny_assistant import write_assistant
from tests.together.combinations import follow_up, run_together, turn
from warmslot.cache.disk.store import DiskStore
from warmslot.errors import StartupError
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading.model import open_model
from warmslot.requests import SamplingParams
from warmslot.settings import DiskSettings, Rank

pytestmark = pytest.mark.slow

# Two random models agree on about half of such tokens, since they draw them with the same random numbers.
HOT = SamplingParams(seed=1, temperature=25, top_k=0, top_p=1, min_p=0)


@pytest.fixture(scope="module")
def settings_of(folder_of, tmp_path_factory):
    model_of = partial(folder_of, intermediate_size=128)
    assistants = {
        family: write_assistant(tmp_path_factory.mktemp("assistant"), model_of(family), text={"hidden_size": 64})
        for family in ("gemma4", "gemma4_moe")
    }
    sizes = {"slots": 3, "context_tokens": 1024, "batch_tokens": 48, "cache_ram_mb": 16, "checkpoint_ram_mb": 32}
    return lambda family="gemma4", **fields: drafted(
        model_of(family), assistants[family], kind="draft-mtp", **sizes | fields
    )


def stages(*cuts):
    return tuple(Rank(range(start, stop)) for start, stop in pairwise(cuts))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma4", {}),
        ("gemma4", {"swa_full": True, "context_tokens": 640}),
        ("gemma4_moe", {"kv_format": KvFormat.of("kvarn4", "kvarn4"), "context_tokens": 640}),
        ("gemma4_moe", {"ranks": stages(0, 2, 4)}),
        ("gemma4_moe", {"ranks": tuple(Rank(range(4), shard=shard, shards=2) for shard in range(2))}),
    ],
    ids=["windows", "whole windows in a small pool", "KVarN in a small pool", "split", "tensor parallel"],
)
def test_chats_beside_a_cancelled_one_equal_cold_runs(settings_of, family, fields):
    settings, rng = settings_of(family, **fields), random.Random(0)
    with serving(settings) as rig:
        firsts = [replace(turn(rng, prompt(0, 130) + prompt(seed, 110)), sampling=HOT) for seed in (1, 2, 3)]
        firsts, _ = run_together(rig, rng, firsts, 12)
        seconds = [replace(follow_up(rng, each, rig.tokens(each)), sampling=HOT) for each in firsts]
        seconds, _ = run_together(rig, rng, seconds, None)
    requests = firsts + seconds
    assert [rig.result(each) for each in requests] == cold(settings.updated(ranks=()), *requests)
    assert sum(rig.outputs[each.id][-1].cached_tokens for each in seconds) > 2 * 130
    accepted, drafted_tokens = map(sum, zip(*(counts(rig, each) for each in requests), strict=True))
    assert 20 < accepted < drafted_tokens - 20


@pytest.mark.parametrize("swa_full", [False, True])
def test_each_sequence_drafts_as_it_would_alone_and_cold(settings_of, swa_full):
    requests = [make_request(prompt(seed, 60), 40, HOT) for seed in range(3)]
    with serving(settings_of(swa_full=swa_full, batch_tokens=256)) as rig:
        proposals, propose = {}, (runner := rig.engine.cache.runner).propose

        def noting(chunks, lengths):
            drafts = propose(chunks, lengths)
            proposals[len(proposals)] = [(each.position, *draft) for each, draft in zip(chunks, drafts, strict=True)]
            return drafts

        runner.propose = noting
        rig.run(*requests)
        together, sizes = {each for step in proposals.values() for each in step}, set(map(len, proposals.values()))
        proposals.clear()
        for again in (make_request(each.prompt, 40, HOT) for each in requests):
            assert rig.serve(again, slot_id=1).cached_tokens == 59
    assert 3 in sizes and together == {each for [each] in proposals.values()}


def test_the_disk_serves_a_server_with_the_assistant_what_one_without_it_stored(settings_of, tmp_path):
    def served(settings, folder):
        with serving(settings.updated(slots=1, disk=DiskSettings(str(folder), min_tokens=100))) as rig:
            with closing(DiskStore(folder, 1 << 28)) as store:
                cached_tokens = InlineSlot(rig, store).serve(each := make_request(prompt(0, 110), 30, HOT))
            return cached_tokens, rig.result(each), counts(rig, each)

    settings = settings_of()
    plain, warm = (served(each, tmp_path / "shared") for each in (undrafted(settings), settings))
    first = served(settings, tmp_path / "empty")
    assert (plain[0], warm[0], first[0]) == (0, 109, 0)
    assert warm[1:] == first[1:] and first[2][0] > 3 and plain[1] == first[1]


@pytest.mark.parametrize("saves_with_assistant", [False, True])
def test_a_slot_file_serves_a_server_with_the_assistant_and_one_without(settings_of, tmp_path, saves_with_assistant):
    assisted = settings_of(slots=1, slot_save_path=str(tmp_path))
    saving, restoring = (assisted, undrafted(assisted))[:: 1 if saves_with_assistant else -1]
    with serving(saving) as rig:
        (slot := InlineSlot(rig)).serve(first := make_request(prompt(0, 110), 30, HOT))
        save(slot, path := tmp_path / "chat")
        saved = first.prompt + rig.tokens(first)[:-1]
    with serving(restoring) as rig:
        (slot := InlineSlot(rig)).serve(make_request(saved, 0), slot_file=path)
        assert slot.serve(following := make_request([*saved, 70], 30, HOT)) == len(saved)
    assert [rig.result(following)] == cold(assisted, following)
    assert (counts(rig, following)[0] > 3) != saves_with_assistant


@pytest.mark.parametrize("form", ["gemma4", "gemma4_moe"])
def test_it_drafts_after_images_and_while_another_sequence_reads_them(tmp_path, form):
    target = write_gemma(tmp_path / "target", form)
    settings = drafted(target, write_assistant(tmp_path / "assistant", target), kind="draft-mtp")
    model, image = open_model(settings), vision.noise(64, 48)
    prompts = [vision.prompt_of(model, *parts) for parts in (("hello", image), (image, "and", image.rotate(180)))]
    requests = [replace(vision.request_of(each, 40), sampling=HOT) for each in prompts]

    def replies(rig, requests):
        for slot, request in enumerate(requests):
            rig.engine.acknowledge(rig.begin(request, slot).id, request.max_tokens)
        return list(map(rig.finish, requests))

    with vision.Rig(open_model(undrafted(settings)), on_reference=False) as plain:
        expected = [reply for each in requests for reply in replies(plain, [replace(each, cache_prompt=False)])]
    with vision.Rig(model, on_reference=False, ubatch_tokens=16, draft=settings.draft) as rig:
        assert replies(rig, requests) == expected
    assert all(3 < accepted < count for accepted, count in (counts(rig, each) for each in requests))


def test_an_embedding_in_the_same_steps_changes_neither_itself_nor_a_draft(settings_of):
    document, (beside, alone) = embedding_request(prompt(3, 200), "mean"), (make_request([5], 20, HOT) for _ in "ab")
    with serving(settings_of(batch_tokens=256)) as rig, serving(undrafted(settings_of())) as plain:
        rig.run(beside, document)
        rig.run(alone)
        plain.run(document)
    assert embedding(rig.outputs[document.id]) == embedding(plain.outputs[document.id])
    assert (rig.result(beside), counts(rig, beside)) == (rig.result(alone), counts(rig, alone))


def test_a_split_between_the_layers_that_it_reads_is_refused(settings_of):
    with pytest.raises(StartupError, match="reads the KV of layer 2, and the last device starts at layer 3"):
        serving(settings_of("gemma4_moe", ranks=stages(0, 3, 4))).__enter__()
