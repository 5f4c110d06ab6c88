"""An image whose tokens see each other is computed in one step, and nothing else changes a reply to it."""

import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import transformers

from tests.multimodal.gemma_models import write_gemma
from tests.multimodal.support import Rig, noise, prompt_of, request_of
from tests.tiny_assistant import write_assistant
from warmslot.api.pipeline.prompts import Prompt
from warmslot.engine.sequence import ActiveSequence
from warmslot.engine.start import MAX_LEAD_TOKENS
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.split import SplitPart, SplitRunner
from warmslot.loading import builder
from warmslot.loading.model import open_model
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.settings import DraftSettings, Settings

A, B = noise(64, 48), noise(30, 50, 1)
TEXT = Prompt(list(range(10, 40)))
Q8_0, KVARN = KvFormat.of("q8_0", "q8_0"), KvFormat.of("kvarn4", "kvarn4")
CACHES = {
    "window": ("gemma4_moe", {}),
    "pages": ("gemma4_moe", {"swa_full": True}),
    "q8_0": ("gemma3", {"swa_full": True, "kv_format": Q8_0}),
    "kvarn": ("gemma3", {"kv_format": KVARN}),
}


@pytest.fixture(scope="module")
def gemmas(tmp_path_factory):
    return cache(lambda form: write_gemma(tmp_path_factory.mktemp(form), form, head_dim=64))


@pytest.fixture(scope="module", params=CACHES)
def case(request, gemmas):
    """With KVarN, the last image lies where the first group leaves the tail."""
    form, settings = CACHES[request.param]
    model = open_model(Settings.of(model=str(gemmas(form)), **settings))
    prompt = prompt_of(model, "hello", A, B, "7" * (275 if request.param == "kvarn" else 9), A, "the story")
    assert request.param != "kvarn" or prompt.images[2].start < 383 < prompt.images[2].end - 2
    with Rig(model, on_reference=False) as rig:
        cold, of_text = (rig.run(request_of(each, 12, cache_prompt=False)) for each in (prompt, TEXT))
    return SimpleNamespace(model=model, settings=settings, prompt=prompt, cold=cold, of_text=of_text)


def recorded(rig):
    """Returns a list that gets each step's chunks."""
    steps, runner = [], rig.engine.cache.runner
    submit = runner.submit
    runner.submit = lambda batch: (steps.append(list(batch)), submit(batch))
    return steps


def rows_of(prompt):
    """Returns the positions of each image's embeddings, without the tokens that open and close it."""
    return [range(image.start + 1, image.end - 1) for image in prompt.images]


def test_small_steps_and_a_full_batch(case):
    with Rig(case.model, on_reference=False, ubatch_tokens=3, checkpoint_step_tokens=20) as rig:
        steps, announced = recorded(rig), []
        rig.engine.report_long_steps_to(announced.append)
        beside = rig.begin(request_of(TEXT, 120, cache_prompt=False))
        first, second = (rig.begin(request_of(case.prompt, 12, cache_prompt=False), slot) for slot in (1, 2))
        assert rig.finish(first) == rig.finish(second) == case.cold
    assert [each.token for each in rig.outputs[beside.id] if each.token is not None][:12] == [
        d[0] for d in case.of_text
    ]
    images = [(chunk.position, chunk.end) for step in steps for chunk in step if chunk.inserted]
    assert sorted(images) == sorted(2 * [(rows.start, rows.stop) for rows in rows_of(case.prompt)])
    assert all(sum(len(chunk.tokens) for chunk in step if not chunk.inserted) <= 3 for step in steps)
    assert announced == [count for start, end in images for count in (end - start, 0)]


def test_resuming_at_every_token_around_and_inside_an_image(case, monkeypatch):
    limit, rows = ActiveSequence.cache_limit, rows_of(case.prompt)[2]
    with Rig(case.model, on_reference=False, checkpoint_step_tokens=16, checkpoints=64) as rig:
        assert rig.run(request_of(case.prompt, 12)) == case.cold
        for cut in reversed(range(rows.start - 3, rows.stop + 4)):
            monkeypatch.setattr(ActiveSequence, "cache_limit", property(lambda seq, at=cut: min(at, limit.fget(seq))))
            request = request_of(case.prompt, 2)
            assert rig.run(request, cut % 3) == case.cold[:2]
            if rig.engine.checkpoints:  # the intervals that end inside the image have their checkpoint at its end
                cached = rig.cached_tokens(request)
                assert cached >= rows.stop if cut >= rows.stop else rows.start - 32 < cached <= rows.start
            else:
                assert rig.cached_tokens(request) == cut


def until_its_first_token(rig, request):
    while not any(output.token is not None for output in rig.outputs[request.id]):
        rig.woken.clear()
        for output in (outputs := rig.engine.step()):
            rig.outputs[output.request_id].append(output)
        assert outputs or rig.woken.wait(60)


def test_preemption_takes_pages_from_inside_an_image(case):
    pages, starts = pages_for(len(case.prompt.tokens) + 12), set()
    for taken in range(1, pages):
        with Rig(case.model, on_reference=False, context_tokens=PAGE_TOKENS * pages, cache_ram_mb=0) as rig:
            steps, older = recorded(rig), rig.begin(request_of(Prompt([9] * (PAGE_TOKENS * taken - 2)), 1))
            rig.engine.acknowledge(older.id, -MAX_LEAD_TOKENS)  # it waits, as for a slow client
            until_its_first_token(rig, younger := rig.begin(request_of(case.prompt, 12), 1))
            rig.engine.acknowledge(older.id, 0)
            assert rig.finish(younger) == case.cold and rig.outputs[younger.id][-1].preemptions
            starts |= {chunk.position for step in steps for chunk in step if chunk.inserted}
    assert bool(starts - {rows.start for rows in rows_of(case.prompt)}) == (rig.engine.checkpoints is None)


def test_drafts(case, tmp_path):
    """Gemma 3 drafts for itself, and Gemma 4 has an assistant, which reads the images' KV."""
    draft = DraftSettings(("draft-simple",), case.model.path, max_tokens=3)
    if case.model.weights.spec.architecture == "gemma4":
        text = shutil.copytree(case.model.path, tmp_path / "text")
        transformers.AutoConfig.from_pretrained(text).text_config.save_pretrained(text)
        draft = DraftSettings(("draft-mtp",), str(write_assistant(tmp_path / "assistant", text)), max_tokens=3)
    model = open_model(Settings.of(model=case.model.path, draft=draft, **case.settings))
    with Rig(model, on_reference=False, ubatch_tokens=16, draft=draft) as rig:
        first, second = (rig.begin(request_of(case.prompt, 12), slot) for slot in range(2))
        assert rig.finish(first) == rig.finish(second) == case.cold
    assert any(rig.outputs[each.id][-1].drafted_tokens for each in (first, second))


def test_a_split_over_two_devices(case, monkeypatch):
    def load_split(weights, limits, settings):
        halves = [(build_ops(weights, layers=each), kv_shape(weights.spec, each)) for each in (range(2), range(2, 4))]
        first, second = (SplitPart(CpuRunner(ops, kv, limits, 1), kv) for ops, kv in halves)
        return SplitRunner(first, halves[0][0][0].out, second)

    monkeypatch.setattr(builder, "load_runner", load_split)
    with Rig(case.model, on_reference=False) as rig:
        assert rig.run(request_of(case.prompt, 12)) == case.cold
