"""Continuous batching: runs batched steps for all the regions of one device."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from warmslot.cache.checkpoints.store import Checkpoints, CheckpointSettings
from warmslot.cache.disk.saves import Saves
from warmslot.cache.hashes import HashedTokens, Identity, common_prefix_length, unpack
from warmslot.cache.paged.outline import outline
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.cache.prefix_cache import PrefixCache
from warmslot.cache.shift.quantised import Rope
from warmslot.engine.batch_scheduler import schedule_batch
from warmslot.engine.device_slot import DeviceSlot, RegionStatus
from warmslot.engine.encoder_cache import EncoderCache
from warmslot.engine.messages import EngineStats, Lease, StaleLeaseError
from warmslot.engine.overlap import ChunkResult, StepOverlap
from warmslot.engine.prompt_clock import PromptClock
from warmslot.engine.reuse.prefix import link_prefix_sharers
from warmslot.engine.reuse.shifting import OpenedRegion, Shifter, TailShifter
from warmslot.engine.reuse.states import UNKNOWN, CheckpointedState, SequenceState
from warmslot.engine.sampling.pooling import LoadedHeads, pooler_for
from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.engine.sampling.scoring import PromptScorer
from warmslot.engine.sequence import ActiveSequence, PreparedRequest
from warmslot.engine.speculation.speculator import Speculator
from warmslot.engine.start import SequenceStart
from warmslot.engine.step_budget import StepBudget
from warmslot.errors import WarmslotError
from warmslot.kernels.interface import EngineLimits, ModelRunner
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.models.spec import PoolingHeads
from warmslot.requests import EngineOutput, EngineRequest
from warmslot.settings import DiskSettings, DraftSettings

if TYPE_CHECKING:  # they import llguidance, which an engine without grammars does not need
    from warmslot.structured.grammar_state import GrammarState
    from warmslot.structured.manager import GrammarManager


class CacheConfig(NamedTuple):
    token_bytes: int
    ram_bytes: int | None = 0  # None: no limit
    identity: Identity = Identity()
    keeps_idle_pages: bool = False  # an idle slot's pages stay on the device for as long as any other page can go
    disk: DiskSettings = DiskSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    rope: Rope | None = None  # given if the state is only a tail, which can be shifted


class Engine:
    """A request is begun, takes steps until an output has a `finish` (or it is halted, or fails), and is ended.

    One thread commands and steps the engine. Only `prepare` may run on another.
    """

    def __init__(
        self,
        runner: ModelRunner,
        limits: EngineLimits,
        vocab_size: int,
        budget: StepBudget,
        settings: CacheConfig,
        grammars: "GrammarManager | None" = None,
        encoder_cache: EncoderCache | None = None,
        draft: DraftSettings = DraftSettings(),  # noqa: B008 (it is frozen)
        heads: PoolingHeads = PoolingHeads(),  # noqa: B008
    ) -> None:
        self.is_asleep = False
        self._is_admitting = True
        self._limits = limits
        self._vocab_size = vocab_size
        self._budget = budget
        self._grammars = grammars
        self._heads = LoadedHeads(heads)
        self._encoder_cache = encoder_cache
        self._failures: list[tuple[int, WarmslotError]] = []
        self._keeps_idle_pages = settings.keeps_idle_pages
        self.identity = settings.identity
        self.cache = cache = PageCache(runner, limits.pages, settings.token_bytes, settings.ram_bytes)
        self.pool = cache.pool
        self._slots = [DeviceSlot(Region(cache), Lease(i, -1, 0)) for i in range(limits.sequences)]
        self._seqs: dict[int, ActiveSequence] = {}  # by request id, oldest first
        self._idle = self._regions()  # the regions without an active sequence, least recently used first
        copies = range(limits.sequences, limits.states)  # a slot's own state has the slot's number
        self.checkpoints = Checkpoints(cache, settings.checkpoints, copies, self._regions) if limits.states else None
        self.prefixes = PrefixCache(cache, self.checkpoints, settings.checkpoints.kv, self._regions, self._idle)
        self.saves = Saves(cache, settings.disk, self.checkpoints)
        rope = settings.rope
        self._can_shift = bool(rope or not self.checkpoints)
        self._shifter = TailShifter(self.checkpoints, rope) if self.checkpoints and rope else Shifter()
        self._overlap = StepOverlap(runner, self.pool, budget)
        is_drafting = draft.drafters and limits.draft_tokens
        self._speculator = Speculator(draft, limits, cache, budget.decoding, grammars) if is_drafting else None

    def prepare(self, start: SequenceStart) -> PreparedRequest:
        """Does the work on a request that grows with its prompt. It changes nothing in the engine."""
        request = replace(start.request, prompt=unpack(start.prompt.packed))
        context_tokens = self._limits.context_tokens
        if not 0 < len(request.prompt) < context_tokens:
            raise ValueError(f"a prompt of {len(request.prompt)} tokens does not suit a context of {context_tokens}")
        if not self._can_shift:
            request = replace(request, cache_reuse=0, context_shift=None)
        images = self._encoder_cache.images_for(request) if self._encoder_cache else None
        history = list(images.plain_prompt if images else request.prompt)
        sampler = RequestSampler(request, self._vocab_size)
        if request.max_tokens and sampler.looks_back:
            sampler.draw(history)  # penalties and DRY index the whole history on their first draw
        top = request.prompt_logprobs
        scorer = None if top is None else PromptScorer(request.prompt, min(top, self._vocab_size))
        region, pooler = Region(self.cache, start.prompt), pooler_for(request, self._heads)
        return PreparedRequest(request, start.saves, region, sampler, images, history, scorer, pooler)

    def begin(self, lease: Lease, request: EngineRequest) -> int:
        """Prepares a request and begins it, for a caller that has no slot. No runs are shifted for cache reuse."""
        prompt = HashedTokens.of(request, self.identity)
        start = SequenceStart.of(request, prompt, self.saves.disk, bool(self.checkpoints))
        return self.begin_prepared(lease, start, self.prepare(start))

    def begin_prepared(self, lease: Lease, start: SequenceStart, prepared: PreparedRequest) -> int:
        """Opens a lease, which ends any older one, and begins a request under it. Returns the tokens found cached."""
        if not self.is_new(lease):
            raise StaleLeaseError(lease)
        slot, request, now = self._slots[lease.slot_id], prepared.request, time.perf_counter()
        clock = PromptClock(start.arrived_at or now, "others", start.time_parts_ms)
        clock.switch(now, "restoring")
        self._close(slot, lease, None)
        slot.is_open = True
        grammar_state = self._grammar_state(request)
        opened = self._open_region(slot, prepared.region, start._replace(request=request))
        if prepared.scorer:
            self._find_scores(prepared.scorer, opened.region, request.cache_prompt)
            opened = opened._replace(found_tokens=min(opened.found_tokens, prepared.scorer.next_row))
        state = SequenceState(lease.slot_id)
        if self.checkpoints:
            state = CheckpointedState(self.checkpoints, start, opened.region, lease.slot_id, slot.state_key)
        context_tokens = self._limits.context_tokens
        seq = ActiveSequence(prepared, lease.slot_id, opened, state, self._shifter, grammar_state, context_tokens)
        seq.clock = clock
        link_prefix_sharers(seq, self._seqs.values(), opened.found_tokens)
        self._idle.remove(slot.region)
        slot.region, slot.seq = opened.region, seq
        self._seqs[request.id] = seq
        self.saves.spare_slot_id = lease.slot_id
        clock.switch(time.perf_counter(), "others")
        return opened.found_tokens

    def end(self, lease: Lease, keep_tokens: int | None) -> None:
        """Ends a lease, and stops its request without an output.

        `keep_tokens` counts the prompt and the reply, and None keeps them all. 0 clears the slot, though its full
        pages stay in the cache. A lease may end before it has begun; the late `begin` is then refused.
        """
        slot = self._slots[lease.slot_id]
        if lease < slot.lease or (lease == slot.lease and not slot.is_open):
            raise StaleLeaseError(lease)
        self._close(slot, lease, keep_tokens)

    def reap(self, slot_id: int, incarnation: int) -> None:
        """Clears the region of a dead slot actor, and refuses its commands that are still on their way."""
        if not self.is_reaped(slot_id, incarnation):
            self._close(self._slots[slot_id], Lease(slot_id, incarnation + 1, -1), 0)
            self.saves.remove_writer(slot_id)

    def is_new(self, lease: Lease) -> bool:
        """Tells whether a lease is newer than every one that has begun or ended on its slot.

        None is once the engine is going to sleep, since only a cancelled request can still arrive then.
        """
        return self._is_admitting and lease > self._slots[lease.slot_id].lease

    def is_reaped(self, slot_id: int, incarnation: int) -> bool:
        return incarnation < self._slots[slot_id].lease.incarnation

    def halt(self, request_id: int) -> EngineOutput | None:
        """Stops computing for a receiver that has hung up. The region keeps its tokens until the lease ends."""
        if (seq := self._seqs.get(request_id)) is None:
            return None
        self._retire(seq)
        return seq.output(time.perf_counter(), None, "halted")

    def acknowledge(self, request_id: int, decoded_tokens: int, held_tokens: int = 0) -> None:
        """Lets a request run on, as its receiver has taken that many tokens. The held ones may begin a stop string."""
        if seq := self._seqs.get(request_id):
            seq.acknowledge(decoded_tokens, held_tokens)

    def step(self) -> list[EngineOutput]:
        """Returns an output for each token drawn and each prompt that advanced, or none if all requests must wait.

        Where the runner allows it, the next step is submitted before this one is awaited, and is still in flight on
        return. After an exception none is, and each request stands at its last output.
        """
        outputs: list[EngineOutput] = []
        try:
            while not outputs and not self.is_asleep:
                if self._grammars:
                    self._grammars.compute_masks([s.grammar_state for s in self._seqs.values() if s.grammar_state])
                self._retire_failed()
                starts = {seq: seq.region.length for seq in self._seqs.values()}
                is_copying = self._submit_steps()
                if not self._overlap.is_empty:
                    outputs = self._commit(self._overlap.collect())
                elif not is_copying:
                    return self._report_reuse(starts, outputs)
                outputs += self._report_reuse(starts, outputs)
        except Exception:
            self._abandon_steps()
            raise
        return outputs

    def report_long_steps_to(self, listener: Callable[[int], None]) -> None:
        """A step cannot end inside a two-way image. The listener learns how many such tokens are in flight."""
        self._overlap.on_two_way_tokens = listener

    def check(self) -> None:
        """Raises DeviceLostError if a part of the device has gone while it was idle."""
        if not self.is_asleep:
            self.cache.runner.check()

    def take_failures(self) -> list[tuple[int, WarmslotError]]:
        """Returns the ids of the requests that steps have halted for a fault of their own, each with its error."""
        failures, self._failures = self._failures, []
        return failures

    def regions(self) -> list[RegionStatus]:
        return [slot.status() for slot in self._slots]

    def shiftable_tokens(self, slot_id: int, namespace: bytes) -> bytes:
        """Returns the packed tokens whose KV a slot's region can still read. From another namespace it looks empty."""
        slot = self._slots[slot_id]
        count = self._shifter.usable_tokens(slot.region, slot_id, slot.state_tokens)
        return slot.region.tokens[:count].tobytes() if slot.region.namespace == namespace else b""

    def pages_of_older(self, request_id: int) -> set[int]:
        """Returns the pages of the requests that are older than this one and are advancing."""
        older = (seq for seq in self._seqs.values() if seq.request.id < request_id and not seq.waits_for_receiver)
        return {page for seq in older for page in seq.region.pages}

    def stats(self, namespace: bytes | None) -> EngineStats:
        """Reports the steps, pages and tiers. Given a tenant's namespace, it also outlines their cached prefixes."""
        cache, pool, page_bytes = self.cache, self.pool, self.cache.token_bytes * PAGE_TOKENS
        free, cached = pool.free_count + pool.held_count, cache.device_pages - cache.held_pages
        held = pool.size - free - cached
        tiers: dict[str, tuple[int, int | None]] = {"device": ((cached + held) * page_bytes, pool.size * page_bytes)}
        if cache.ram_limit_bytes != 0:
            tiers["ram"] = cache.ram_bytes, cache.ram_limit_bytes
        if self.checkpoints:
            tiers["checkpoints"] = self.checkpoints.ram_bytes, self.checkpoints.settings.ram_bytes
        prefixes = None if namespace is None else outline(cache.tree, namespace)
        steps, stepped_sequences = self._overlap.submitted_steps, self._overlap.stepped_sequences
        return EngineStats(steps, stepped_sequences, free, cached, held, tiers, prefixes)

    def drain(self) -> None:
        """Halts every request, and makes all that is unsaved due."""
        for seq in list(self._seqs.values()):
            self._retire(seq)
        for seq in filter(None, (slot.seq for slot in self._slots)):
            seq.close_state(None)
        for region in self._idle:
            region.release()
        self.saves.offer_the_rest()

    @property
    def has_open_lease(self) -> bool:
        return any(slot.is_open for slot in self._slots)

    def prepare_to_sleep(self) -> None:
        """Ends every lease, and admits no new one until it has woken."""
        self._is_admitting = False
        for slot in self._slots:
            self._close(slot, slot.lease, None)
        self._abandon_steps()

    def sleep(self, page_room_bytes: int = 0, checkpoint_room_bytes: int = 0) -> None:
        """Moves the cache to RAM, where each tier may grow by that much, and frees the runner and the image encoder."""
        self.prepare_to_sleep()
        for slot in self._slots:
            slot.region.release()
            slot.region.rewind(min(len(slot.region.tokens), slot.region.exact_limit))
            slot.state_key, slot.state_tokens = None, UNKNOWN
        self.cache.empty_pool(page_room_bytes)
        if self.checkpoints:
            self.checkpoints.sweep()
            self.checkpoints.empty_device(checkpoint_room_bytes)
        self._close_device()
        self.is_asleep, self._encoder_cache = True, None
        del self.cache.runner, self._overlap.runner

    def wake(self, runner: ModelRunner, encoder_cache: EncoderCache | None = None) -> None:
        """Takes a runner that was built like the first. Pages come back from RAM as requests need them."""
        if not self.is_asleep:  # its pages would lie in the old runner's pool
            raise RuntimeError("an engine that is awake cannot take another runner")
        self.cache.runner = self._overlap.runner = runner
        self.is_asleep, self._is_admitting, self._encoder_cache = False, True, encoder_cache

    def close(self) -> None:
        if not self.is_asleep:
            self._abandon_steps()
            self._close_device()
        if self._grammars:
            self._grammars.close()

    def _close_device(self) -> None:
        self.cache.runner.close()
        if self._encoder_cache:
            self._encoder_cache.close()

    def _regions(self) -> list[Region]:
        return [slot.region for slot in self._slots]

    def _open_region(self, slot: DeviceSlot, new: Region, start: SequenceStart) -> OpenedRegion:
        """Gives up a slot's old region, or goes on with it. Shifted KV is kept only for a request that asks for it."""
        old, request = slot.region, start.request
        is_own = old.namespace == new.namespace
        kept_tokens = common_prefix_length(old.tokens[: start.kept_tokens], new.tokens) if is_own else 0
        if is_own and request.cache_prompt and request.cache_reuse:
            start = start._replace(kept_tokens=kept_tokens)
            return self._shifter.open_region(old, new, start, slot.lease.slot_id, slot.state_tokens)
        old.release()
        found = new.touch_cached_prefix() if request.cache_prompt else 0
        return OpenedRegion(new, kept_tokens, self.prefixes.find(start.prompt) if found and self.checkpoints else found)

    def _find_scores(self, scorer: PromptScorer, region: Region, uses_cache: bool) -> None:
        """Takes the scores that the cache has, and those of other regions' pages that are not sealed yet."""
        if not uses_cache:
            return
        scorer.add_cached(region.cached())
        for other in self._regions():
            if other.scores is not None and other.namespace == region.namespace:
                scorer.add(0, other.scores[: common_prefix_length(other.tokens, region.tokens)])

    def _grammar_state(self, request: EngineRequest) -> "GrammarState | None":
        if self._grammars:
            return self._grammars.grammar_state_for(request, is_alone=not self._seqs)
        if request.is_guided:
            raise ValueError("an engine that has no vocabulary cannot follow a grammar")
        return None

    def _retire_failed(self) -> None:
        for seq in list(self._seqs.values()):
            if failure := seq.failure:
                self._failures.append((seq.request.id, failure))
                self._retire(seq)

    def _submit_steps(self) -> bool:
        """Submits as many steps as may be in flight. Returns whether a sequence has more to copy from the cache."""
        seqs, overlap, speculator = list(self._seqs.values()), self._overlap, self._speculator
        overlap.submit_late_draws()
        while overlap.has_room:
            if speculator and overlap.is_overlapped and speculator.wants_to_draft(seqs):
                break
            if self.checkpoints:
                self.checkpoints.start_step()
            batch = schedule_batch(seqs, self._idle, self.cache, self._budget, self._limits)
            if speculator and batch.lengths:
                speculator.add_drafts(batch, overlap.is_overlapped)
            rows = batch.rows or 1
            for seq in seqs:
                if seq.clock:
                    seq.switch_clock(seq.clock, batch.lengths.get(seq, 0) / rows)
            if not batch.lengths:
                return batch.is_copying
            overlap.submit(batch)
        return False

    def _commit(self, results: list[ChunkResult]) -> list[EngineOutput]:
        """Drops what the step did for a sequence that has ended meanwhile. That KV lies past its region's length."""
        now, outputs = time.perf_counter(), list[EngineOutput]()
        for seq, chunk, answers, hidden in results:
            if seq.is_over:
                continue
            reached_tokens = seq.reached_tokens
            outputs += seq.commit(chunk, answers, hidden, now)
            for reason, length in seq.saves.passed(reached_tokens, seq.region.exact_tokens) if any(seq.saves) else ():
                self.saves.offer(seq.slot_id, reason, seq.region, length)
            if outputs[-1].finish:
                seq.has_finished = True
                self._retire(seq)
            else:
                seq.shift_if_full()
        return outputs

    def _report_reuse(self, starts: dict[ActiveSequence, int], outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Returns an output for each sequence that advanced only by taking cached KV."""
        now, reported = time.perf_counter(), {output.request_id for output in outputs}
        if len(reported) == len(starts):
            return []
        grown = [seq for seq, start in starts.items() if seq.region.length > start]
        return [seq.output(now, None, None) for seq in grown if seq.request.id not in reported]

    def _abandon_steps(self) -> None:
        self._overlap.abandon()
        for seq in self._seqs.values():
            seq.abandon_steps()

    def _close(self, slot: DeviceSlot, lease: Lease, keep_tokens: int | None) -> None:
        if slot.seq and not slot.seq.is_over:
            self._retire(slot.seq)
        if keep_tokens == 0:
            slot.clear(self.saves)
        else:
            slot.keep(keep_tokens, self.saves, self._keeps_idle_pages)
        if self.checkpoints:
            self.checkpoints.note_change()
        if slot.seq:
            slot.state_key, slot.state_tokens = slot.seq.state.final_key, slot.seq.state.position
        slot.lease, slot.is_open, slot.seq = lease, False, None

    def _retire(self, seq: ActiveSequence) -> None:
        del self._seqs[seq.request.id]
        seq.retire()
        if self._speculator:
            self._speculator.forget(seq)
        self._idle.append(seq.region)
