"""An engine with the bookkeeping that slots and readers do for it."""

import itertools
import random
import threading
from collections import defaultdict
from dataclasses import replace

from tests.engine.programs import HASH_KV, ROW, VOCAB_SIZE, Deferred, PagedHash, StatefulHash
from warmslot.cache.checkpoints.store import CheckpointSettings
from warmslot.cache.hashes import HashedTokens
from warmslot.engine.engine import CacheConfig, Engine
from warmslot.engine.messages import Lease
from warmslot.engine.reuse.states import TRAIL_COPIES
from warmslot.engine.start import SequenceStart
from warmslot.engine.step_budget import DecodeCosts, StepBudget
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.paging import pages_for
from warmslot.requests import SAMPLERS, EngineRequest, SamplingParams
from warmslot.settings import DraftSettings
from warmslot.structured.manager import GrammarManager

ROOMY = EngineLimits(batch_tokens=32, sequences=3, context_tokens=512, pages=24, scored_tokens=8)
LOOKING_BACK = [
    SamplingParams(seed=3, repeat_penalty=1.3, frequency_penalty=0.4),
    SamplingParams(seed=4, dry_multiplier=2, dry_allowed_length=1),
    SamplingParams(seed=5, mirostat=2, mirostat_eta=0.5),
    SamplingParams(seed=6, samplers=SAMPLERS, adaptive_target=0.3, adaptive_decay=0.5),
]
PLAIN = [SamplingParams(seed=0, temperature=0), SamplingParams(seed=1, temperature=1.5)]

_request_ids = itertools.count()


class SteadyCosts(DecodeCosts):
    """Drafts cost next to nothing, so all that have a chance are checked."""

    def __init__(self, row_s=1e-6, round_s=1e-6):
        super().__init__()
        self.fixed_s, self.row_s, self.round_s = 0.01, row_s, round_s

    def observe(self, rows, seconds):
        pass

    def observe_round(self, seconds):
        pass


class SteadyBudget(StepBudget):
    """Leaves the size of a step to the batch alone, so that a test does not depend on the clock."""

    def __init__(self):
        super().__init__(1, 0)
        self.observed = []
        self.decoding = SteadyCosts()

    def affordable_tokens(self, position, work_planned, is_alone):
        return 1 << 20

    def observe(self, work, seconds):
        self.observed.append((work, seconds))


def prompt(seed, length=40):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def make_request(tokens, max_tokens=8, sampling=PLAIN[1], **fields):
    return EngineRequest(next(_request_ids), tokens, sampling, max_tokens, top_logprobs=3, **fields)


def drawn(outputs):
    """Without the clock and the cache: what must never vary."""
    return [(o.token, o.logprob, o.top, o.finish) for o in outputs if o.token is not None or o.finish]


class Rig:
    def __init__(
        self,
        steps_in_flight,
        limits=ROOMY,
        runner=None,
        vocab_size=VOCAB_SIZE,
        token_bytes=ROW.size,
        vocabulary=None,
        draft=DraftSettings(),  # noqa: B008 (it is frozen)
        **cache,
    ):
        self.runner = Deferred(runner or PagedHash(), steps_in_flight)
        self.budget = SteadyBudget()
        self.woken = threading.Event()
        grammars = vocabulary and GrammarManager(vocabulary, limits.sequences, self.woken.set)
        self.engine = Engine(
            self.runner, limits, vocab_size, self.budget, CacheConfig(token_bytes, **cache), grammars, draft=draft
        )
        self.leases = [Lease(slot_id, 0, 0) for slot_id in range(limits.sequences)]
        self.outputs = defaultdict(list)  # by request id
        self._seen_saves = set()

    def new_lease(self, slot_id):
        self.leases[slot_id] = self.leases[slot_id]._replace(counter=self.leases[slot_id].counter + 1)
        return self.leases[slot_id]

    def begin(self, slot_id, request, reads=True):
        engine, tokens = self.engine, HashedTokens.of(request, self.engine.identity)
        start = SequenceStart.of(request, tokens, engine.saves.disk, bool(engine.checkpoints))
        if request.cache_reuse:
            held = engine.shiftable_tokens(slot_id, tokens.namespace)
            start = start.with_shifts(held, engine.prefixes.find(tokens))
        found = engine.begin_prepared(self.new_lease(slot_id), start, engine.prepare(start))
        if reads:
            self.engine.acknowledge(request.id, 1 << 20)
        return found

    def end(self, slot_id, keep_tokens=0):
        """Returns the tokens that the slot keeps."""
        self.engine.end(self.leases[slot_id], keep_tokens)
        return self.engine._slots[slot_id].region.tokens.tolist()

    def step(self, count=1):
        for _ in range(count):
            outputs = self.engine.step()
            for output in outputs:
                self.outputs[output.request_id].append(output)
        return outputs

    def settle(self):
        for _ in range(10_000):
            self.woken.clear()
            if not self.step():
                if not any(seq.waits_for_mask for seq in self.engine._seqs.values()):
                    return
                assert self.woken.wait(60)
        raise AssertionError("the engine never comes to rest")

    def run(self, *requests):
        for slot_id, each in enumerate(requests):
            self.begin(slot_id, each)
        self.settle()
        return [self.result(each) for each in requests]

    def serve(self, request, slot_id=0):
        """Takes a request from begin to end, and returns its last output."""
        self.begin(slot_id, request)
        self.settle()
        self.end(slot_id, 1 << 20)
        return self.outputs[request.id][-1]

    def cached(self, tokens, tenant=b""):
        return self.engine.prefixes.find(self.hashed(tokens, tenant))

    def hashed(self, tokens, tenant=b""):
        return HashedTokens(self.engine.identity.namespace(tenant)).extended(tokens)

    def new_saves(self):
        """Returns the saves that have fallen due since the last call, whether or not a slot could take them yet."""
        saves = [each.save for each in self.engine.saves.unfinished.values() if each.save.id not in self._seen_saves]
        self._seen_saves.update(save.id for save in saves)
        return saves

    def result(self, request):
        return drawn(self.outputs[request.id])

    def tokens(self, request):
        return [output.token for output in self.outputs[request.id] if output.token is not None]

    @property
    def computed_tokens(self):
        return sum(len(chunk.tokens) for batch in self.runner.submitted for chunk in batch)


def with_states(limits, has_copies=True):
    return replace(limits, states=limits.sequences * (1 + TRAIL_COPIES * has_copies))


def stateful_rig(steps_in_flight, limits=ROOMY, per_sequence=32, step_tokens=0, checkpoint_bytes=1 << 20, **cache):
    """It draws what the plain hash model does."""
    limits = with_states(limits, per_sequence > 0)
    checkpoints = CheckpointSettings(HASH_KV, per_sequence, step_tokens, checkpoint_bytes)
    return Rig(steps_in_flight, limits, StatefulHash(limits.states), checkpoints=checkpoints, **cache)


def cold(request, context_tokens=ROOMY.context_tokens):
    """What the hash model draws for a request alone, with nothing cached and one step at a time."""
    return Rig(1, EngineLimits(512, 1, context_tokens, pages_for(context_tokens))).run(request)[0]
