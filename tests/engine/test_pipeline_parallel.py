"""A model split over processes gives the unsplit model's bits, with every feature."""

import itertools
import random
import threading
import time
from dataclasses import replace

import psutil
import pytest

from tests.engine.rig import LOOKING_BACK, make_request, prompt
from tests.server import wait_until
from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import add_head
from tests.together.combinations import FEW_TOKENS, cold, follow_up, run_together, serving, turn
from warmslot.errors import StartupError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading.model import open_model
from warmslot.loading.offload import Offload, split_layers
from warmslot.settings import DraftSettings, PipelineStage, Settings

pytestmark = pytest.mark.slow


def split(folder, shares, **fields):
    fields = {"slots": 3, "batch_tokens": 48, "context_tokens": 768, "cache_ram_mb": 16, "threads": 1} | fields
    settings = Settings.of(model=str(folder), device="cpu", checkpoint_ram_mb=32, **fields)
    return settings.updated(
        stages=tuple(map(PipelineStage, split_layers(open_model(settings).weights.spec, 0, shares)))
    )


def embedded(rig):
    rig.serve(each := make_request(prompt(3, 100), 0, cache_prompt=False, pooling="none"))
    return b"".join(output.embedding for output in rig.outputs[each.id])


@pytest.mark.parametrize(
    ("family", "shares", "kv", "drafter"),
    [
        ("llama", (2, 1, 1), "f16", "ngram-simple"),
        ("qwen3_5", (1, 1), "kvarn4", "draft-mtp"),
        ("gpt_oss", (1, 1), "f16", "ngram-simple"),
        ("mistral", (1, 1), "f16", "ngram-simple"),
        ("gemma4", (1, 1), "q8_0", "ngram-simple"),
    ],
)
def test_chats_in_a_small_pool_equal_the_unsplit_models(tmp_path, family, shares, kv, drafter):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"gpt_oss": layers, "gemma4": {}}.get(family, {"num_hidden_layers": 4})
    folder = write_tiny_model(tmp_path, family, head_dim=64, context=1024, **sizes)
    if drafter == "draft-mtp":
        add_head(folder)
    settings = split(folder, shares, kv_format=KvFormat.of(kv, kv), draft=DraftSettings((drafter,)))
    rng = random.Random(0)
    with serving(settings) as rig:
        firsts = [turn(rng, prompt(0, 130) + prompt(seed, 200)) for seed in (1, 2, 3)]
        firsts[0] = replace(firsts[0], sampling=replace(LOOKING_BACK[0], logit_bias=FEW_TOKENS))
        firsts, _ = run_together(rig, rng, firsts, 9)
        seconds, _ = run_together(rig, rng, [follow_up(rng, each, rig.tokens(each)) for each in firsts], None)
        rows, numerics = embedded(rig), rig.engine.cache.runner.numerics
    assert [rig.result(each) for each in firsts + seconds] == cold(settings, firsts + seconds)
    assert sum(rig.outputs[each.id][-1].cached_tokens for each in seconds) > 3 * 130
    assert any(rig.outputs[each.id][-1].drafted_tokens for each in firsts + seconds)
    with serving(settings.updated(stages=())) as whole:
        assert (rows, numerics) == (embedded(whole), whole.engine.cache.runner.numerics)


def test_each_stage_has_a_step_to_work_on_and_a_dead_one_is_noticed(tmp_path):
    before = set(psutil.Process().children())
    with serving(split(write_tiny_model(tmp_path), (1, 1), slots=4)) as rig:
        runner, in_flight = rig.engine.cache.runner, []
        collect = runner.collect
        runner.collect = lambda: (in_flight.append([len(step.batch) for step in runner._steps]), collect())[1]
        rig.serve(make_request(prompt(0, 480), 0))
        assert in_flight[:9] == [[1, 1]] * 9  # the pieces of one prompt
        in_flight.clear()
        rig.run(*(make_request([seed], 20) for seed in range(4)))
        assert in_flight[:37] == [[2, 2]] * 37

        (worker,) = set(psutil.Process().children()) - before
        worker.suspend()
        with pytest.raises(StartupError, match="stopped for 1 s"):
            runner._earlier[0].loaded(1)
        (waking := threading.Timer(0.5, worker.resume)).start()
        runner._ping_at, began = 0.0, time.monotonic()
        rig.engine.check()  # which waits for a frozen stage, so the device falls silent
        assert time.monotonic() - began > 0.4
        waking.join()

        worker.kill()
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1)
        with pytest.raises(DeviceLostError, match="stage has died"):
            rig.engine.check()
        with pytest.raises(DeviceLostError, match="stage has died"):
            rig.serve(make_request(prompt(1)))
    assert not worker.is_running()


def test_layers_follow_the_shares_and_each_device_gets_a_paged_one(tmp_path):
    # recurrent and paged in turn
    weights = open_model(Settings.of(model=str(write_tiny_model(tmp_path, "qwen3_5")))).weights
    config = replace(weights.spec, layers=weights.spec.layers[1:2] * 8)
    assert split_layers(config, 0, (3, 1)) == [range(6), range(6, 8)]
    assert split_layers(config, 2, (1, 1, 1)) == [range(2, 4), range(4, 6), range(6, 8)]
    for shares in itertools.product((1, 100), repeat=2):
        parts = split_layers(weights.spec, 0, shares)
        assert 1 in parts[0] and 3 in parts[1]
        held = [Offload(weights, 0, 0, part).device_weight_bytes for part in parts]
        assert max(held) < weights.nbytes <= sum(held)
    with pytest.raises(StartupError, match="cannot split over 3 devices: only 2 layers have full attention"):
        split_layers(weights.spec, 0, (1, 1, 1))
