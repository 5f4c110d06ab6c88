"""Runs batched steps for all the regions of one device. It is not thread-safe: one thread commands and steps it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from warmslot.cache.checkpoints.keys import CheckpointKey
from warmslot.cache.checkpoints.store import Checkpoints, CheckpointSettings
from warmslot.cache.disk.saves import Saves
from warmslot.cache.hashes import TOKEN_BYTES, Identity, PageKey
from warmslot.cache.messages import IndexChanges, Origin, Save, Tier
from warmslot.cache.paged.exporter import KvExporter
from warmslot.cache.paged.loading import load_checkpoint, load_pages
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.cache.shift.quantised import Rope
from warmslot.engine.batch_scheduler import plan_step
from warmslot.engine.device_slot import DeviceSlot, RegionStatus
from warmslot.engine.encoder_cache import EncoderCache
from warmslot.engine.leases import Lease, StaleLeaseError
from warmslot.engine.overlap import Result, StepOverlap
from warmslot.engine.reuse.boundaries import CheckpointBoundary
from warmslot.engine.reuse.prefix import may_shift, open_region, pair_twins
from warmslot.engine.reuse.shifting import Opening, Shifter
from warmslot.engine.reuse.states import SequenceState
from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.engine.sequence import ActiveSequence
from warmslot.engine.speculation.speculator import Speculator
from warmslot.engine.stats import EngineStats, take_stats
from warmslot.engine.step_budget import StepBudget
from warmslot.errors import WarmslotError
from warmslot.kernels.interface import EngineLimits, KvBlob, ModelRunner
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.requests import EngineOutput, EngineRequest
from warmslot.settings import DiskSettings, DraftSettings

if TYPE_CHECKING:  # they import llguidance, which an engine without grammars does not need
    from warmslot.structured.grammar_state import GrammarState
    from warmslot.structured.manager import GrammarManager


class CacheConfig(NamedTuple):
    token_bytes: int
    ram_bytes: int | None = 0  # None: no limit
    identity: Identity = Identity()
    keeps_idle_pages: bool = False  # on the device, for as long as any other page can go
    disk: DiskSettings = DiskSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    rope: Rope | None = None  # given if the state is only a tail, which can be shifted


class Engine:
    """A request's life: `begin`, steps until an output has a `finish` (or `halt`, or a failure), then `end`."""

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
    ) -> None:
        self._runner = runner
        self._limits = limits
        self._vocab_size = vocab_size
        self._budget = budget
        self._grammars = grammars
        self._encoder_cache = encoder_cache
        self._failures: list[tuple[int, WarmslotError]] = []
        self._keeps_idle_pages = settings.keeps_idle_pages
        self.identity, self.token_bytes = settings.identity, settings.token_bytes
        self.cache = PageCache(runner, limits.pages, settings.token_bytes, settings.ram_bytes)
        self.pool = self.cache.pool
        copies = range(limits.sequences, limits.states)  # a slot's own state has its number
        self.checkpoints = (
            Checkpoints(self.cache, settings.checkpoints, copies, self._regions) if limits.states else None
        )
        self._kv = settings.checkpoints.kv
        self._shifter = Shifter(self.checkpoints, settings.rope) if self.checkpoints and settings.rope else None
        self.exporter = KvExporter(self.cache, self.identity, self.checkpoints, self._regions)
        self._saves = Saves(self.cache, settings.disk, self.checkpoints)
        self._slots = [DeviceSlot(Region(self.cache), Lease(i, -1, 0)) for i in range(limits.sequences)]
        self._seqs: dict[int, ActiveSequence] = {}  # by request id, oldest first
        self._idle = [slot.region for slot in self._slots]  # with no run, least recently used first
        self._pipeline = StepOverlap(runner, self.pool, budget)
        is_drafting = draft.drafters and limits.draft_tokens
        self._speculator = Speculator(draft, limits, self.cache, budget.decoding, grammars) if is_drafting else None

    def begin(self, lease: Lease, request: EngineRequest) -> int:
        """Opens a lease, which ends any older one, and starts a job under it. Answers with the tokens found cached."""
        slot = self._require_new(lease)
        self._close(slot, lease, None)
        slot.is_open = True
        context_tokens = self._limits.context_tokens
        if not 0 < len(request.prompt) < context_tokens:
            raise ValueError(f"a prompt of {len(request.prompt)} tokens does not suit a context of {context_tokens}")
        if self.checkpoints and not self._shifter:
            request = replace(request, cache_reuse=0, context_shift=None)
        sampler, grammar_state = RequestSampler(request, self._vocab_size), self._grammar_state(request)
        slot_tokens = slot.shared_tokens(self.identity.root(request.tenant), request.prompt)
        region, moves, found_tokens, is_state_approximate = self._open_region(slot, request)
        seq = ActiveSequence(request, lease.slot_id, region, sampler, context_tokens, time.perf_counter())
        seq.moves += moves
        seq.grammar_state, seq.shifter, seq.sources.slot_tokens = grammar_state, self._shifter, slot_tokens
        if self.checkpoints:
            seq.state = SequenceState(self.checkpoints, request, region, lease.slot_id, slot.state_place)
            if is_state_approximate:
                seq.state.become_approximate(found_tokens)
            elif found_tokens:
                found_tokens = self.find(request.tenant, region.tokens.tobytes())
        seq.show(self._encoder_cache.images_for(request) if self._encoder_cache else None)
        if (cold_point := self._saves.cold_point(len(request.prompt), request.anchor_tokens)) > found_tokens:
            seq.cold_point = cold_point
            if seq.state:
                seq.state.marks.add(CheckpointBoundary(cold_point))
        pair_twins(seq, self._seqs.values(), found_tokens)
        self._idle.remove(slot.region)
        slot.region, slot.seq = region, seq
        self._seqs[request.id] = seq
        self._saves.spare_slot_id = lease.slot_id
        return found_tokens

    def end(self, lease: Lease, keep_tokens: int) -> list[int]:
        """Ends a lease, stopping its request in silence, and answers with the tokens that the slot keeps.

        `keep_tokens` counts the prompt and the reply. 0 clears the slot, though its full pages stay in the cache. A
        lease may end before it has begun; the late `begin` is then refused.
        """
        slot = self._slots[lease.slot_id]
        if lease < slot.lease or (lease == slot.lease and not slot.is_open):
            raise StaleLeaseError(lease)
        self._close(slot, lease, keep_tokens)
        return slot.region.tokens.tolist()

    def reap(self, slot_id: int, incarnation: int) -> None:
        """Clears the region of a dead slot actor, and refuses its commands that are still on their way."""
        slot = self._slots[slot_id]
        if incarnation >= slot.lease.incarnation:
            self._close(slot, Lease(slot_id, incarnation + 1, -1), 0)
            self._saves.abandon(slot_id)

    def halt(self, request_id: int) -> EngineOutput | None:
        """Stops computing for a receiver that has hung up. The region keeps its tokens until the lease ends."""
        seq = self._seqs.get(request_id)
        if seq is None:
            return None
        self._retire(seq)
        return seq.output(time.perf_counter(), None, "halted")

    def acknowledge(self, request_id: int, decoded_tokens: int, held_tokens: int = 0) -> None:
        """The receiver has taken this many tokens, so the request may run on. The last few may begin a stop string."""
        if seq := self._seqs.get(request_id):
            seq.acknowledge(decoded_tokens, held_tokens)

    def step(self) -> list[EngineOutput]:
        """An output for each token drawn, or job that advanced. None means that nothing can until a command or a wake.

        Where the runner allows it, the next step is submitted before this one is awaited, and is still in flight on
        return. After an exception none is, and each request stands at its last output.
        """
        outputs: list[EngineOutput] = []
        try:
            while not outputs:
                self._settle_grammars()
                self._fail_unseen()
                starts = {seq: seq.region.length for seq in self._seqs.values()}
                is_copying = self._fill_pipeline()
                if not self._pipeline.is_empty:
                    outputs = self._commit(self._pipeline.collect())
                elif not is_copying:
                    return self._report_reuse(starts, outputs)
                outputs += self._report_reuse(starts, outputs)
        except Exception:
            self._abandon_steps()
            raise
        return outputs

    def check(self) -> None:
        """Raises DeviceLostError if a part of the device has gone while it was idle."""
        self._runner.check()

    def take_failures(self) -> list[tuple[int, WarmslotError]]:
        """The ids of the requests that steps have halted for a fault of their own, each with its error."""
        failures, self._failures = self._failures, []
        return failures

    def regions(self) -> list[RegionStatus]:
        return [slot.status() for slot in self._slots]

    def stats(self, tenant: bytes | None) -> EngineStats:
        root = None if tenant is None else self.identity.root(tenant)
        return take_stats(self.cache, self.checkpoints, self._pipeline, root)

    def tier_tokens(self) -> dict[Tier, int | None]:
        """How many each can hold; None for no limit."""
        ram_bytes = self.cache.ram_limit_bytes
        return {"device": self.pool.size * PAGE_TOKENS, "ram": ram_bytes and ram_bytes // self.token_bytes}

    def take_index_changes(self) -> IndexChanges:
        return self.cache.take_index_changes()

    def announce_everything(self) -> None:
        """For a scheduler that knows nothing yet."""
        self.cache.announce_everything()
        if self.checkpoints:
            self.checkpoints.announce_everything()

    def find(self, tenant: bytes, packed: bytes) -> int:
        """How many of a prompt's tokens need no computing."""
        if self.checkpoints:
            return self.checkpoints.reach(self.identity.root(tenant), packed[:-TOKEN_BYTES]).position
        return self.cache.tree.match(self.identity.root(tenant), packed).tokens

    def load_point(self, request_id: int, tenant: bytes, packed: bytes) -> int | None:
        """The prompt's first page that is not in the pool. None while earlier jobs leave no room there for them all.

        Pages in RAM are loaded again, since those that follow them could only go to RAM too, and might not fit.
        """
        nodes, tokens = self.cache.tree.match(self.identity.root(tenant), packed)
        own = {node.page for node in nodes[: tokens // PAGE_TOKENS] if node.page is not None}
        earlier = (seq for seq in self._seqs.values() if seq.request.id < request_id and not seq.waits_for_receiver)
        taken = {page for seq in earlier for page in seq.region.pages} - own
        return len(own) if len(taken) + pages_for(len(packed) // TOKEN_BYTES) <= self.pool.size else None

    def load(
        self, lease: Lease, tenant: bytes, keys: Sequence[PageKey], blobs: Sequence[KvBlob], origin: Origin
    ) -> int:
        """Caches consecutive pages for a lease that is about to begin, and answers how many had room."""
        self._require_new(lease)
        return load_pages(self.cache, self._kv, self._idle, self.identity.root(tenant), keys, blobs, origin)

    def load_checkpoint(
        self, lease: Lease, tenant: bytes, place: CheckpointKey, blobs: Sequence[KvBlob], origin: Origin
    ) -> bool:
        """After the full pages before it."""
        self._require_new(lease)
        assert self.checkpoints
        root = self.identity.root(tenant)
        return load_checkpoint(self.checkpoints, self.cache, self._idle, root, place, blobs, origin)

    def take_saves(self) -> list[Save]:
        return self._saves.take_due()

    def save_slot(self, lease: Lease, tenant: bytes, packed: bytes) -> Save:
        """Of as many of the tokens as are cached exactly. It ends the lease."""
        self._close(self._require_new(lease), lease, None)
        return self._saves.start(lease.slot_id, "slot", self.identity.root(tenant), packed, self._regions())

    def export(self, save_id: int, page_indexes: Iterable[int]) -> list[bytes]:
        """Stops at a page that is gone."""
        return self._saves.export(save_id, page_indexes)

    def export_checkpoint(self, save_id: int, position: int) -> list[bytes]:
        return self._saves.export_checkpoint(save_id, position)

    def finish_save(self, save_id: int, is_stored: bool) -> None:
        self._saves.finish(save_id, is_stored)

    def erase(self, lease: Lease, tenant: bytes, packed: bytes) -> None:
        """Clears the slot, and drops those of the tokens' pages that no other sequence needs. It ends the lease."""
        self._close(self._require_new(lease), lease, 0)
        self.cache.erase(self.identity.root(tenant), packed)

    def drain(self) -> None:
        """Halts every request, and makes all that is unsaved due."""
        for seq in list(self._seqs.values()):
            self._retire(seq)
        for seq in filter(None, (slot.seq for slot in self._slots)):
            seq.close_state(None)
        for region in self._idle:
            region.release()
        self._saves.offer_the_rest()

    def close(self) -> None:
        self._abandon_steps()
        self._runner.close()
        if self._grammars:
            self._grammars.close()
        if self._encoder_cache:
            self._encoder_cache.close()

    def _regions(self) -> list[Region]:
        return [slot.region for slot in self._slots]

    def _open_region(self, slot: DeviceSlot, request: EngineRequest) -> Opening:
        old, root = slot.region, self.identity.root(request.tenant)
        if self._shifter and may_shift(old, root, request):
            return self._shifter.open_region(old, request, slot.lease.slot_id, slot.state_tokens)
        return open_region(old, root, request)

    def _grammar_state(self, request: EngineRequest) -> "GrammarState | None":
        if self._grammars:
            return self._grammars.grammar_state_for(request, is_alone=not self._seqs)
        if request.is_guided:
            raise ValueError("an engine that has no vocabulary cannot follow a grammar")
        return None

    def _settle_grammars(self) -> None:
        if not self._grammars:
            return
        guided = {seq.grammar_state: seq for seq in self._seqs.values() if seq.grammar_state}
        self._grammars.compute_masks(guided)
        for grammar_state, seq in guided.items():
            if not grammar_state.is_busy and grammar_state.failure:
                self._failures.append((seq.request.id, grammar_state.failure))
                self._retire(seq)

    def _fail_unseen(self) -> None:
        """The runs with an image that cannot be encoded."""
        for seq in list(self._seqs.values()):
            if seq.images and seq.images.failure:
                self._failures.append((seq.request.id, seq.images.failure))
                self._retire(seq)

    def _fill_pipeline(self) -> bool:
        """Answers whether a run has more to copy."""
        seqs, batch_tokens = list(self._seqs.values()), self._limits.batch_tokens
        pipeline, speculator = self._pipeline, self._speculator
        while pipeline.has_room:
            if speculator and pipeline.is_overlapped and speculator.wants_to_draft(seqs):
                break
            if self.checkpoints:
                self.checkpoints.start_step()
            plan = plan_step(seqs, self._idle, self.cache, self._budget, batch_tokens)
            if speculator and plan.lengths:
                speculator.add_drafts(plan, pipeline.is_overlapped)
            if not plan.lengths:
                return plan.is_copying
            pipeline.submit(plan)
        return False

    def _commit(self, results: list[Result]) -> list[EngineOutput]:
        """What the step did for a run that has ended meanwhile is dropped. That KV lies past its region's length."""
        now, outputs = time.perf_counter(), list[EngineOutput]()
        for seq, chunk, answers, hidden in results:
            if seq.is_over:
                continue
            reached_tokens = seq.reached_tokens
            outputs += seq.commit(chunk, answers, hidden, now)
            if seq.request.cache_prompt:
                self._saves.follow(seq.slot_id, seq.region, reached_tokens, seq.cold_point)
            if outputs[-1].finish:
                seq.has_finished = True
                self._retire(seq)
            else:
                seq.shift_if_full()
        return outputs

    def _report_reuse(self, starts: dict[ActiveSequence, int], outputs: list[EngineOutput]) -> list[EngineOutput]:
        """For the runs that advanced only by taking cached KV."""
        now, reported = time.perf_counter(), {output.request_id for output in outputs}
        if len(reported) == len(starts):
            return []
        grown = [seq for seq, start in starts.items() if seq.region.length > start]
        return [seq.output(now, None, None) for seq in grown if seq.request.id not in reported]

    def _abandon_steps(self) -> None:
        self._pipeline.abandon()
        for seq in self._seqs.values():
            seq.abandon_steps()

    def _require_new(self, lease: Lease) -> DeviceSlot:
        slot = self._slots[lease.slot_id]
        if lease <= slot.lease:
            raise StaleLeaseError(lease)
        return slot

    def _close(self, slot: DeviceSlot, lease: Lease, keep_tokens: int | None) -> None:
        """With None, the slot keeps all that it has."""
        if slot.seq and not slot.seq.is_over:
            self._retire(slot.seq)
        if keep_tokens == 0:
            slot.clear(self._saves)
        else:
            slot.keep(keep_tokens, self._saves, self._keeps_idle_pages)
        if self.checkpoints:
            self.checkpoints.note_change()
        if slot.seq and slot.seq.state:
            slot.state_place, slot.state_tokens = slot.seq.state.final_place, slot.seq.state.position
        slot.lease, slot.is_open, slot.seq = lease, False, None

    def _retire(self, seq: ActiveSequence) -> None:
        del self._seqs[seq.request.id]
        seq.retire()
        if self._speculator:
            self._speculator.forget(seq)
        self._idle.append(seq.region)
