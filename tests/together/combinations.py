"""Draws a model, KV types, a drafter, sharing, a tier and a cancellation, and compares replies with cold, lone runs."""

import random
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, SteadyBudget, make_request, prompt
from tests.engine.slot_rig import InlineSlot
from tests.tiny_models import WITH_NEW_STATE, write_tiny_model
from tests.tiny_mtp import add_head
from warmslot.cache.disk.store import DiskStore
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading import builder
from warmslot.loading.model import open_model
from warmslot.models.architecture import kv_shape
from warmslot.settings import DiskSettings, DraftSettings, Settings
from warmslot.speculative.building import with_drafter

FAMILIES = ("llama", "qwen3_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe", *WITH_NEW_STATE)
DRAFTERS = ((), ("ngram-simple",), ("draft-simple",), ("draft-mtp",), ("ngram-simple", "draft-mtp"))
POOL_TOKENS = {"pool": 4096, "ram": 768, "recompute": 768, "disk": 4096}
CHATS, END_OF_TURN = 3, 60
FEW_TOKENS = ((70, 9.0), (71, 9.0))  # so that random weights repeat themselves


class Combination(NamedTuple):
    family: str
    kv_format: KvFormat
    drafters: tuple[str, ...]
    shared_tokens: int
    tier: str
    cancel_step: int | None


def draw(rng, kv_types, families):
    family = rng.choice(families)
    drafters = rng.choice(DRAFTERS if family.startswith("qwen3_5") else DRAFTERS[:3])
    kv_format = KvFormat.of(rng.choice(kv_types), rng.choice(kv_types), rng.choice((0, 64, 256)))
    shared_tokens, tier = rng.choice((0, 64, 200, 385)), rng.choice(list(POOL_TOKENS))
    return Combination(family, kv_format, drafters, shared_tokens, tier, rng.choice((None, 2, 9, 25)))


@cache
def model_folder(scratch, family):
    sizes = {} if "kv_lora_rank" in WITH_NEW_STATE.get(family, ()) else {"head_dim": 64}
    sizes |= {"swa_head_dim": 64} if family == "inkling2" else {}
    folder = write_tiny_model(scratch / family, family, context=1024, **sizes)
    return add_head(folder) if family.startswith("qwen3_5") else folder


def settings_for(combination, scratch, disk_folder):
    """A draft model is the target itself with other KV, so that it is often right and sometimes wrong."""
    model, drafters, tier = str(model_folder(scratch, combination.family)), combination.drafters, combination.tier
    return Settings.of(
        model=model,
        kv_format=combination.kv_format,
        draft=DraftSettings(drafters, model * ("draft-simple" in drafters), kv_format=KvFormat("q4_0", "q4_0")),
        disk=DiskSettings(str(disk_folder) * (tier == "disk"), min_tokens=100, boundary_align_tokens=128),
        context_tokens=POOL_TOKENS[tier],
        cache_ram_mb=16 * (tier == "ram"),
        checkpoint_ram_mb=32,
        slots=CHATS,
        batch_tokens=96,
        device="cpu",
        threads=1,
    )


@contextmanager
def serving(settings):
    weights = open_model(settings).weights
    rig = Rig(1, limits := builder.plan_limits(weights, settings))
    with patch.object(builder, "StepBudget", lambda *_: SteadyBudget()):
        rig.engine = builder.load_engine(weights, limits, settings)
    rig.kv = with_drafter(kv_shape(weights.spec), weights)
    with closing(rig.engine):
        yield rig


def cold(settings, requests):
    plain = Settings.of(
        model=settings.source.model, kv_format=settings.cache.kv_format, slots=1, checkpoints=0, device="cpu", threads=1
    )
    with serving(plain) as rig:
        for number, each in enumerate(requests):
            rig.serve(replace(each, tenant=b"%d" % number))
        return [rig.result(each) for each in requests]


def turn(rng, tokens):
    sampling = replace(rng.choice(PLAIN + LOOKING_BACK), logit_bias=rng.choice(((), FEW_TOKENS)))
    return make_request(tokens, rng.randint(20, 70), sampling, turn_ends={END_OF_TURN})


def follow_up(rng, first, reply):
    """The next turn, Continue, regenerate or an edit."""
    said, edit = [END_OF_TURN, *prompt(rng.random(), 30)], rng.randrange(len(first.prompt))
    history = first.prompt + reply
    return turn(rng, rng.choice((history + said, history, first.prompt, history[:edit] + said)))


def run_together(rig, rng, requests, cancel_step):
    """A cancelled request is sent again. Answers with the requests that ran, in full or not."""
    for slot_id, each in enumerate(requests):
        rig.begin(slot_id, each)
    ran = list(requests)
    if cancel_step:
        rig.step(cancel_step)
        stopped = requests[slot_id := rng.randrange(len(requests))]
        rig.end(slot_id, rng.choice((0, len(stopped.prompt) + len(rig.tokens(stopped)) // 2)))
        ran.append(make_request(stopped.prompt, stopped.max_tokens, stopped.sampling, turn_ends=stopped.turn_ends))
        rig.begin(slot_id, ran[-1])
        ran[slot_id], ran[-1] = ran[-1], stopped
    rig.settle()
    for slot_id in range(len(requests)):
        rig.end(slot_id, 1 << 20)
    assert not rig.engine.take_failures()
    return ran[: len(requests)], ran[len(requests) :]


def check(seed, kv_types, scratch, families=FAMILIES, **fixed):
    """Returns what it has exercised. `fixed` replaces parts of the drawn combination."""
    rng = random.Random(seed)
    combination = draw(rng, kv_types, families)._replace(**fixed)
    settings = settings_for(combination, scratch, disk_folder := scratch / f"disk-{seed}")
    system = [*prompt(seed, combination.shared_tokens - 1), END_OF_TURN][: combination.shared_tokens]
    firsts = [turn(rng, system + prompt(rng.random(), rng.randint(400, 520) - len(system))) for _ in range(CHATS)]
    cancelled = []
    with serving(settings) as rig:
        if combination.tier == "disk":
            with closing(DiskStore(disk_folder, 1 << 28)) as store:
                slot = InlineSlot(rig, store)
                for each in firsts:
                    slot.serve(each)
        else:
            firsts, cancelled = run_together(rig, rng, firsts, combination.cancel_step)
        seconds = [follow_up(rng, each, rig.tokens(each)) for each in rng.sample(firsts, CHATS)]
        if combination.tier != "disk":
            seconds, more = run_together(rig, rng, seconds, combination.cancel_step)
            cancelled += more
    if combination.tier == "disk":
        with serving(settings) as restarted, closing(DiskStore(disk_folder, 1 << 28)) as store:
            restarted.outputs, slot = rig.outputs, InlineSlot(restarted, store)
            for each in seconds:
                slot.serve(each)
            restarted.leases[0] = restarted.engine._slots[0].lease
            again = [turn(rng, each.prompt + rig.tokens(each)) for each in seconds]
            again, cancelled = run_together(restarted, rng, again, combination.cancel_step)
            seconds += again

    requests = firsts + seconds + cancelled
    for each, expected in zip(requests, cold(settings, requests), strict=True):
        result = rig.result(each)
        assert result == expected[: len(result) if each in cancelled else None], f"seed {seed}: {combination}"
    lasts = [rig.outputs[each.id][-1] for each in seconds]
    seen = Counter([combination.family, *combination.kv_format.types, *combination.drafters])
    seen["cancelled"] = sum(len(rig.tokens(each)) < each.max_tokens for each in cancelled)
    seen[f"hits, {combination.tier}"] = sum(last.cached_tokens > combination.shared_tokens for last in lasts[:CHATS])
    seen["accepted"] = sum(last.accepted_tokens for last in lasts)
    seen["rejected"] = sum(last.drafted_tokens for last in lasts) - seen["accepted"]
    return +seen
