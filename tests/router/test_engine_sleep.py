"""An engine that sleeps frees its runner, and wakes with its cache and the same bits."""

import gc
import random
import weakref

import pytest

from tests.engine.rig import make_request, prompt
from tests.together.combinations import END_OF_TURN, Combination, cold, run_together, serving, settings_for, turn
from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.engine.messages import StaleLeaseError
from warmslot.errors import NotEnoughMemoryError
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading.model import open_model
from warmslot.loading.sleep import Sleeper


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("sleep")


def settings_of(scratch, family="llama", kv="f16", drafters=()):
    combination = Combination(family, KvFormat.of(kv, kv), drafters, 0, "pool", None)
    return settings_for(combination, scratch, "").updated(cache_ram_mb=None, checkpoint_ram_mb=None)


def sleeper_of(rig, settings):
    return Sleeper(rig.engine, open_model(settings).weights, rig.engine._limits, settings)


@pytest.mark.parametrize(
    ("family", "kv", "drafters", "cancel_step"),
    [
        ("llama", "f16", (), None),
        ("llama", "kvarn4", ("draft-simple",), 25),
        ("gpt_oss", "q8_0", ("ngram-simple",), None),
        ("qwen3_5", "f16", ("draft-mtp",), 25),
    ],
)
def test_the_next_turn_is_a_hit_and_equals_a_cold_run(scratch, family, kv, drafters, cancel_step):
    settings, rng = settings_of(scratch, family, kv, drafters), random.Random(1)
    with serving(settings) as rig:
        sleeper, chats = sleeper_of(rig, settings), [turn(rng, prompt(seed, 300)) for seed in range(3)]
        requests = chats = run_together(rig, rng, chats, cancel_step)[0]
        for _ in range(2):
            runner = weakref.ref(rig.engine.cache.runner)
            sleeper.sleep()
            assert runner() is None and rig.engine.pool.free_count == rig.engine.pool.size
            assert sleeper.memory_use().cache_bytes > 0 == sleeper.memory_use().host_bytes
            sleeper.wake(lambda: None, 0, 0)
            histories = [each.prompt + rig.tokens(each) for each in chats]
            chats = run_together(rig, rng, [turn(rng, [*each, END_OF_TURN, 5, 6]) for each in histories], None)[0]
            for each, history in zip(chats, histories, strict=True):
                assert len(history) - rig.outputs[each.id][-1].cached_tokens <= 1 + TRAIL_STEP_TOKENS * rig.kv.has_state
            requests = requests + chats
    gc.unfreeze()
    assert [rig.result(each) for each in requests] == cold(settings, requests)


@pytest.mark.parametrize("megabytes", [0, 1])
def test_the_cache_stays_within_the_budget_that_was_given(scratch, megabytes):
    settings = settings_of(scratch).updated(cache_ram_mb=megabytes)
    with serving(settings) as rig:
        for seed in range(4):
            rig.serve(make_request(prompt(seed, 900)))
        assert rig.engine.cache.device_pages * 64 * rig.engine.cache.token_bytes > 2 << 20
        sleeper_of(rig, settings).sleep()
        assert 0.9 * (megabytes << 20) <= rig.engine.cache.ram_bytes <= megabytes << 20


def test_sleeping_again_and_again_adds_at_most_one_pool_to_the_ram_tier(scratch):
    with serving(settings := settings_of(scratch).updated(cache_ram_mb=1, context_tokens=1024)) as rig:
        sleeper, cache = sleeper_of(rig, settings.updated(cache_ram_mb=None)), rig.engine.cache
        for seed in range(5):
            rig.serve(make_request(prompt(seed, 1000)))
            sleeper.sleep()
            sleeper.wake(lambda: None, 0, 0)
        assert 1 << 20 < cache.ram_bytes <= (1 << 20) + 1024 * cache.token_bytes
        with pytest.raises(RuntimeError, match="is awake"):
            rig.engine.wake(cache.runner)


def test_what_a_cancelled_request_sends_late_does_not_touch_a_sleeping_engine(scratch):
    with serving(settings := settings_of(scratch, "qwen3_5")) as rig:
        rig.begin(0, request := make_request(prompt(0, 300), 50))
        rig.step(6)
        (sleeper := sleeper_of(rig, settings)).sleep()
        with pytest.raises(StaleLeaseError):
            rig.end(0, 100)
        with pytest.raises(StaleLeaseError):
            rig.begin(1, make_request(prompt(1)))
        assert rig.engine.step() == []
        rig.engine.check()
        with pytest.raises(NotEnoughMemoryError, match="not enough memory to wake"):
            sleeper.wake(lambda: None, 1 << 50, 0)
        sleeper.wake(lambda: None, 0, 0)
        rig.serve(again := make_request(request.prompt, 50))
        assert rig.outputs[again.id][-1].cached_tokens > 200
    assert [rig.result(again)] == cold(settings, [again])
