"""A model split over processes gives the unsplit model's bits, with every feature."""

import itertools
import logging
import random
import re
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from tests.engine.rig import LOOKING_BACK, make_request, prompt
from tests.engine.slot_rig import InlineSlot
from tests.parallel.support import WIDE, embedded, split
from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import add_head
from tests.together.combinations import FEW_TOKENS, cold, follow_up, run_together, serving, turn
from warmslot.cache.disk.store import DiskStore
from warmslot.errors import StartupError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.ranks.group import Group
from warmslot.loading.model import open_model
from warmslot.loading.offload import Offload, split_layers
from warmslot.loading.parallel.processes import RankProcess
from warmslot.settings import DiskSettings, DraftSettings, Settings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mode", "family", "shares", "kv", "drafter"),
    [
        ("layer", "llama", (2, 1, 1), "f16", "ngram-simple"),
        ("layer", "qwen3_5", (1, 1), "kvarn4", "draft-mtp"),
        ("layer", "gpt_oss", (1, 1), "f16", "ngram-simple"),
        ("layer", "mistral", (1, 1), "f16", "ngram-simple"),
        ("layer", "gemma4", (1, 1), "q8_0", "ngram-simple"),
        ("tensor", "llama", (1, 1, 1, 1), "q8_0", "ngram-simple"),
        ("tensor", "qwen3_5", (1, 1), "kvarn4", "draft-mtp"),
        ("tensor", "gpt_oss", (1, 1), "f16", "draft-simple"),
    ],
)
def test_chats_in_a_small_pool_equal_the_unsplit_models(tmp_path, mode, family, shares, kv, drafter):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"gpt_oss": layers, "gemma4": {}}.get(family, {"num_hidden_layers": 4})
    sizes |= WIDE if mode == "tensor" and family != "gpt_oss" else {"head_dim": 64}
    folder = write_tiny_model(tmp_path, family, context=1024, **sizes)
    if drafter == "draft-mtp":
        add_head(folder)
    draft = DraftSettings((drafter,), str(folder) * (drafter == "draft-simple"))
    settings = split(folder, shares, mode, kv_format=KvFormat.of(kv, kv), draft=draft)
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
    with serving(settings.updated(ranks=())) as whole:
        assert (rows, numerics) == (embedded(whole), whole.engine.cache.runner.numerics)


def test_each_stage_has_a_step_to_work_on(tmp_path):
    with serving(split(write_tiny_model(tmp_path), (1, 1), slots=4)) as rig:
        runner, in_flight = rig.engine.cache.runner, []
        collect = runner.collect
        runner.collect = lambda: (in_flight.append([len(step.batch) for step in runner._steps]), collect())[1]
        rig.serve(make_request(prompt(0, 480), 0))
        assert in_flight[:9] == [[1, 1]] * 9  # the pieces of one prompt
        in_flight.clear()
        rig.run(*(make_request([seed], 20) for seed in range(4)))
        assert in_flight[:37] == [[2, 2]] * 37


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_a_frozen_rank_silences_the_device_and_a_dead_one_loses_it(tmp_path, mode):
    before = set(psutil.Process().children())
    with serving(split(write_tiny_model(tmp_path, intermediate_size=128), (1, 1), mode)) as rig:
        ranks, (worker,) = rig.engine.cache.runner._ranks, set(psutil.Process().children()) - before
        worker.suspend()
        with pytest.raises(StartupError, match="stopped for 1 s"):
            ranks.others[0].loaded(Future(), 1)
        (waking := threading.Timer(0.5, worker.resume)).start()
        ranks._ping_at, began = 0.0, time.monotonic()
        rig.engine.check()
        assert time.monotonic() - began > 0.4
        waking.join()

        worker.suspend()
        (killing := threading.Timer(0.3, worker.kill)).start()  # while a step waits for it
        with pytest.raises(DeviceLostError, match="rank has died"):
            rig.serve(make_request(prompt(1)))
        killing.join()
        ranks.others[0]._reader.join(60)
        with pytest.raises(DeviceLostError, match="rank has died"):
            rig.engine.check()
    assert not worker.is_running()


@pytest.mark.parametrize(("mode", "unused"), [("layer", ["broadcast", "all_gather"]), ("tensor", ["send", "receive"])])
def test_a_split_opens_no_connection_that_it_does_not_use(tmp_path, monkeypatch, mode, unused):
    for name in unused:
        monkeypatch.delattr(Group, name)
    with serving(split(write_tiny_model(tmp_path, intermediate_size=128), (1, 1), mode)) as rig:
        rig.serve(make_request(prompt(1)))


def test_a_rank_that_dies_once_it_has_loaded_fails_the_start(tmp_path, monkeypatch):
    def loaded_and_killed(rank, answer, timeout_s):
        numerics = loaded(rank, answer, timeout_s)
        rank._process.kill()
        rank._process.wait()
        return numerics

    loaded = RankProcess.loaded
    monkeypatch.setattr(RankProcess, "loaded", loaded_and_killed)
    with pytest.raises(DeviceLostError, match=r"rank has died$"), serving(split(write_tiny_model(tmp_path), (1, 1))):
        pass


def test_ranks_and_the_unsplit_model_read_each_others_pages_on_disk(tmp_path, caplog):
    caplog.set_level(logging.INFO, "warmslot")
    folder, disk = write_tiny_model(tmp_path, "qwen3_5_moe", **WIDE), tmp_path / "disk"
    ranked = split(folder, (1, 1), "tensor", disk=DiskSettings(str(disk), min_tokens=100, boundary_align_tokens=128))
    tokens, requests, results = prompt(0, 200), [], []
    for settings in ranked, ranked.updated(ranks=()), ranked:
        with serving(settings) as rig, closing(DiskStore(disk, 1 << 28)) as store:
            InlineSlot(rig, store).serve(request := make_request(tokens, 20))
        assert rig.outputs[request.id][-1].cached_tokens >= (len(tokens) - 150) * bool(requests)
        tokens = tokens + rig.tokens(request) + prompt(len(tokens), 130)
        requests.append(request)
        results.append(rig.result(request))
    assert results == cold(ranked, requests)
    assert re.search(r"tensor parallel: rank 1 of 2 runs on the CPU, with \d+ MiB of weights and \d+ MiB", caplog.text)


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
