"""A drafter changes nothing of its target, and its own KV and drafts depend on the sequence's tokens alone."""

import random

import pytest

from tests.drafters.support import Sequence, blobs_of, drafted, generate, read, running, step, undrafted
from tests.engine.rig import prompt
from warmslot.kernels.drafted_kv import row_parts, state_parts
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams, Step, mask_of
from warmslot.loading.model import open_model
from warmslot.models.architecture import kv_shape
from warmslot.speculative.building import with_drafter

WARM = SamplerParams(seed=3, temperature=0.8, top_logprobs=2)
PAIRS = {
    "head": ("qwen3_5", None, "f16", KvFormat()),
    "quantised head": ("qwen3_5_moe", None, "q4_0", KvFormat.of("q8_0", "q8_0", 64)),
    "model": ("llama", "qwen3", "q8_0", KvFormat()),
    "model for a hybrid": ("qwen3_5", "llama", "f16", KvFormat()),
    "hybrid": ("llama", "qwen3_5", "f16", KvFormat()),
    "windows": ("qwen3_5", "gpt_oss", "f16", KvFormat()),
}


@pytest.fixture(scope="module", params=PAIRS)
def settings(request, folder_of):
    target, drafter, draft_kv, kv_format = PAIRS[request.param]
    return drafted(folder_of(target), folder_of(drafter) if drafter else "", draft_kv, kv_format=kv_format)


@pytest.fixture(scope="module")
def kv(settings):
    weights = open_model(settings).weights
    return with_drafter(kv_shape(weights.spec), weights)


def test_any_mix_of_steps_drafts_and_moves_leaves_what_a_cold_lone_run_does(settings, kv):
    """Pages are dealt out as they are needed, so one that a rejected draft has written soon belongs to another."""
    rng, free, prompts = random.Random(0), list(range(24)), [prompt(seed, 30 + 17 * seed) for seed in range(3)]
    with running(undrafted(settings)) as plain:
        replies = [Sequence(tokens, range(4), params=WARM) for tokens in prompts]
        for reply in replies:
            generate(plain, reply, 180)

    def hold(sequence, tokens):
        while 64 * len(sequence.pages) < tokens:
            sequence.pages.append(free.pop())
        while 64 * len(sequence.pages) >= tokens + 64:
            free.append(sequence.pages.pop())

    def move(runner, sequence):
        index, page = rng.randrange(len(sequence.pages)), free.pop(0)
        if rng.random() < 0.5:
            runner.copy_page(sequence.pages[index], page)
        else:
            runner.write_rows(page, 0, runner.read_rows(sequence.pages[index], 64))
        free.append(sequence.pages[index])
        sequence.pages[index] = page
        if kv.has_state:
            runner.copy_state(sequence.state, 3, sequence.position)
            runner.write_state(sequence.state, sequence.position, runner.read_state(3, sequence.position))

    sequences = {Sequence(tokens, [], i * kv.has_state, params=WARM): replies[i] for i, tokens in enumerate(prompts)}
    proposals = {}
    with running(settings) as runner, running(settings) as cold:
        while going := [each for each in sequences if len(each.answers) < 140]:
            chosen = rng.sample(going, rng.randint(1, len(going)))
            for each in chosen:
                hold(each, len(each.tokens) + 4)
            asked = [each for each in chosen if each.answers and rng.random() < 0.4]
            drafts = runner.propose([each.chunk() for each in asked], [rng.randint(0, 3) for _ in asked])
            proposals |= {tuple(each.tokens): draft for each, draft in zip(asked, drafts, strict=True)}
            chunks = {}
            for each in chosen:  # a draft of which some is right
                right = sequences[each].tokens[len(each.tokens) :][: rng.randint(0, 3)]
                chunks[each] = each.chunk([*right, 7][: rng.randint(0, 4)], most=rng.randint(1, 36))
            step(runner, chunks)
            for each in chosen:
                hold(each, each.position)
            if rng.random() < 0.08:
                move(runner, chosen[0])

        for sequence, reply in sequences.items():
            assert sequence.accepted > 20 and sequence.answers == reply.answers[: len(sequence.answers)]
            alone = read(cold, Sequence(sequence.tokens[:-1], range(4)))
            assert blobs_of(runner, sequence, kv.has_state) == blobs_of(cold, alone, kv.has_state)
        assert len(proposals) > 30
        for tokens, draft in rng.sample(sorted(proposals.items()), 12):
            read(cold, Sequence(tokens[:-1], range(4)))
            head = Sequence(tokens, range(4), position=len(tokens) - 1, params=WARM).chunk()
            assert cold.propose([head], [len(draft)]) == [draft]


def test_blobs_hold_the_targets_own_and_let_another_runner_draft_on(settings, kv):
    with running(settings) as first, running(settings) as second, running(undrafted(settings)) as plain:
        sequence = read(first, Sequence(prompt(0, 100), [0, 1]))
        pages, state = blobs_of(first, sequence, kv.has_state)
        own = [row_parts(kv, page)[0].blob for page in pages], state_parts(kv, state, 100)[0][0].blob
        assert own == blobs_of(plain, read(plain, Sequence(prompt(0, 100), [0, 1])), kv.target.has_state)
        assert (len(pages[0]), len(state)) == (kv.page_bytes, kv.state_blob_bytes(100))
        assert second.numerics == first.numerics != plain.numerics

        restored = Sequence(sequence.tokens, [9, 4], 2 * kv.has_state, 100)
        for page, blob in zip(restored.pages, pages, strict=True):
            second.write_rows(page, 0, blob)
        if kv.has_state:
            second.write_state(restored.state, 100, state)
            with pytest.raises(ValueError, match="bytes"):
                second.write_state(restored.state, 100, state[:-4])
        assert second.propose([restored.chunk()], [4]) == first.propose([sequence.chunk()], [4])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_never_wrong_even_when_it_samples(folder_of, family):
    with running(drafted(folder_of(family), folder_of(family))) as runner:
        sequence = Sequence(prompt(0), range(3), params=WARM)
        assert generate(runner, sequence, 101, 4) == sequence.accepted == 80


def test_a_round_takes_the_drafter_one_step_a_token(folder_of):
    with running(drafted(folder_of("llama"), folder_of("llama"))) as runner:
        steps, compute = [], runner.drafter.compute
        runner.drafter.compute = lambda batch: steps.append(batch) or compute(batch)
        generate(runner, Sequence(prompt(0), range(3)), 101, 4)
        assert len(steps) == 80
        steps.clear()
        generate(runner, Sequence(prompt(1, 64), range(4)), 129)
        assert [len(batch[0].tokens) for batch in steps[1:]] == [64, 64, 64]


def test_a_mask_binds_the_first_token_only(folder_of):
    with running(drafted(folder_of("qwen3_5"))) as runner:
        head = read(runner, Sequence(prompt(0), [0])).chunk()
        masked = SamplerInput(SamplerParams((Step.BIAS, Step.TEMPERATURE)), mask=mask_of([33], 320))
        [draft] = runner.propose([head._replace(draw=masked)], [3])
        assert draft[0] == 33 and draft != [33] * 3


def test_a_shift_turns_the_drafters_keys_too(folder_of):
    settings = drafted(folder_of("llama"), folder_of("llama"))
    weights = open_model(settings).weights
    with running(settings, weights) as runner:
        read(runner, Sequence(prompt(0), [0]))
        runner.write_rows(1, 0, blob := runner.read_rows(0, 40), shift=5)
        target, drafter = row_parts(with_drafter(kv_shape(weights.spec), weights), turned := runner.read_rows(1, 40))
        assert turned != blob and target.blob == drafter.blob
