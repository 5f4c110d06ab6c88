"""An engine with a drafter, as the server loads it, against the cold, lone run of one without."""

from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from tests.drafters.support import Sequence, drafted, generate, running, undrafted
from tests.drafters.training import text, write_trained
from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, SteadyBudget, make_request, prompt
from tests.engine.slot_rig import InlineSlot
from tests.engine.test_embeddings import embedding, embedding_request
from tests.multimodal import support as vision
from tests.tiny_mtp import write_model_and_projector
from warmslot.cache.disk.store import DiskStore
from warmslot.kernels.drafted_kv import row_parts
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading import builder
from warmslot.loading.model import open_model
from warmslot.models.architecture import kv_shape
from warmslot.settings import DiskSettings
from warmslot.speculative.building import with_drafter

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def drafting_whatever_the_clock_says():
    with patch.object(builder, "StepBudget", lambda *_: SteadyBudget()):
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    target, small, scratch = map(tmp_path_factory.mktemp, ("target", "small", "scratch"))
    write_trained(target, small, scratch)
    return target, small


@pytest.fixture(params=["draft-mtp", "draft-simple"])
def settings(request, trained):
    target, small = trained
    sizes = {"slots": 3, "context_tokens": 1024, "batch_tokens": 48, "cache_ram_mb": 0}
    return drafted(target, "" if request.param == "draft-mtp" else small, **sizes)


@contextmanager
def serving(settings):
    weights = open_model(settings).weights
    rig = Rig(1, limits := builder.plan_limits(weights, settings))
    rig.engine = builder.load_engine(weights, limits, settings)
    rig.kv = with_drafter(kv_shape(weights.spec), weights)
    with closing(rig.engine):
        yield rig


def cold(settings, *requests):
    with serving(undrafted(settings).updated(slots=1, checkpoints=0, context_tokens=512, batch_tokens=512)) as rig:
        return [rig.run(replace(each, cache_prompt=False))[0] for each in requests]


def counts(rig, each):
    last = rig.outputs[each.id][-1]
    return last.accepted_tokens, last.drafted_tokens


@pytest.mark.parametrize("sampling", [PLAIN[0], replace(PLAIN[1], temperature=1.0), LOOKING_BACK[0]])
def test_most_tokens_come_from_drafts_and_the_reply_is_the_same(settings, sampling):
    each = make_request(text(1000, 20), 80, sampling)
    with serving(settings) as rig:
        assert rig.run(each) == cold(settings, each)
        accepted, drafted_tokens = counts(rig, each)
    assert (20 if sampling.repeat_penalty > 1 else 40) <= accepted <= drafted_tokens


def test_a_hit_is_a_hit_for_the_drafter_too(settings):
    first, again = (make_request(text(1001, 40), 24, PLAIN[0]) for _ in range(2))
    with serving(settings) as rig:
        rig.serve(first)
        assert rig.serve(again, slot_id=1).cached_tokens == 39
        assert rig.result(again) == rig.result(first) and counts(rig, again) == counts(rig, first)


@pytest.mark.parametrize("cache_ram_mb", [0, 16])
def test_sharers_in_a_small_pool_beside_a_cancelled_one(settings, cache_ram_mb):
    kv_format = KvFormat.of("kvarn4", "kvarn4") if cache_ram_mb else KvFormat()
    settings = settings.updated(context_tokens=448, cache_ram_mb=cache_ram_mb, kv_format=kv_format)
    requests = [make_request(text(1002, 80) + text(seed, 9 * seed), 250) for seed in range(1, 4)]
    with serving(settings) as rig:
        for slot_id, each in enumerate(requests):
            rig.begin(slot_id, each)
        rig.step(30)
        rig.end(1)
        rig.begin(1, late := make_request(requests[1].prompt, 100))
        rig.settle()
        finished = [requests[0], late, requests[2]]
        assert [rig.result(each) for each in finished] == cold(settings, *finished)
        assert all(counts(rig, each)[0] > 10 and rig.outputs[each.id][-1].cached_tokens >= 80 for each in finished[1:])


def test_the_disk_serves_the_drafter_and_no_server_without_it(settings, tmp_path):
    def served(settings):
        with serving(settings.updated(slots=1, disk=DiskSettings(str(tmp_path), min_tokens=100))) as rig:
            with closing(DiskStore(tmp_path, 1 << 28)) as store:
                cached_tokens = InlineSlot(rig, store).serve(each := make_request(text(1006, 110), 20, PLAIN[0]))
            return cached_tokens, rig.result(each), counts(rig, each)

    first, again, plain = map(served, (settings, settings, undrafted(settings)))
    assert (first[0], again[0], plain[0]) == (0, 109, 0)
    assert again[1:] == first[1:] and first[2][0] > 5 and plain[1] == first[1]


@pytest.mark.parametrize("kind", ["f16", "kvarn4"])
def test_shifted_kv_is_shifted_for_the_drafter_too(folder_of, kind):
    """With one layer, a key depends on nothing but its token and its position."""
    folder = folder_of("llama", head_dim=64, num_hidden_layers=1)
    settings = drafted(folder, folder, slots=1, kv_format=KvFormat.of(kind, kind))
    old, keys = prompt(0, 500), []
    for is_shifted in (True, False):
        with serving(settings) as rig:
            if is_shifted:
                rig.serve(make_request(old, 1))
            rig.run(each := make_request([*old[:20], *old[50:], 5], 1, cache_reuse=64))
            assert rig.outputs[each.id][-1].is_approximate == is_shifted
            keys.append(np.frombuffer(row_parts(rig.kv, rig.engine._slots[0].region.blob(3))[1].blob, np.float16))
    assert np.abs(keys[0] - keys[1]).max() < 0.01


def test_an_embedding_is_the_same_beside_a_drafter(settings):
    document = embedding_request(text(1003, 100), "mean")
    with serving(settings) as rig, serving(undrafted(settings)) as plain:
        rig.run(make_request(text(1004, 10), 20), document)
        plain.run(document)
        assert embedding(rig.outputs[document.id]) == embedding(plain.outputs[document.id])


def test_a_draft_ends_before_an_unlikely_token(settings):
    """Any phrase may follow the one that ends after two more tokens."""
    settings = settings.updated(draft=replace(settings.draft, min_probability=0.7))
    with running(settings) as runner:
        generate(runner, sequence := Sequence(text(1005, 29), [0]), 1)
        assert runner.propose([sequence.chunk()], [4]) == [text(1005, 32)[30:]]


def test_a_drafter_that_cannot_be_used_takes_no_room_and_changes_nothing(trained):
    settings, each = drafted(trained[1], slots=1), make_request(text(0, 10))
    assert builder.plan_limits(open_model(settings).weights, settings).draft_tokens == 0
    with serving(settings) as rig:
        assert rig.run(each) == cold(settings, each)


def test_images_with_a_projector_and_either_drafter(tmp_path):
    path, projector = write_model_and_projector(tmp_path)
    replies = []
    for settings in (undrafted(drafted(path)), drafted(path), drafted(path, path)):
        model = open_model(settings.updated(mmproj=str(projector)))
        assert (model.weights.spec.trained_context, model.weights.spec.attention[1].head_size) == (262_144, 64)
        prompt = vision.prompt_of(model, "Look: ", vision.noise(40, 32), "and", vision.noise(24, 48, 1), "Alike?")
        with vision.Rig(model, on_reference=False, draft=settings.draft, batch_tokens=16) as rig:
            first, again = vision.request_of(prompt, 12), vision.request_of(prompt, 12)
            replies += rig.run(first), rig.run(again, 1)
            assert rig.cached_tokens(again) == len(prompt.tokens) - 1
            assert bool(rig.outputs[again.id][-1].drafted_tokens) == bool(settings.draft.drafters)
    assert replies == replies[:1] * 6
