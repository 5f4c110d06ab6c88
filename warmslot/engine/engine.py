"""Runs batched steps for all the regions of one device. It is not thread-safe: one thread commands and steps it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from warmslot.cache.checkpoints.keys import Place
from warmslot.cache.checkpoints.store import Checkpoints, CheckpointSettings
from warmslot.cache.disk.saves import Saves
from warmslot.cache.hashes import TOKEN_BYTES, Identity, PageKey
from warmslot.cache.messages import IndexChanges, Origin, Save, Tier
from warmslot.cache.paged.exporter import Lender
from warmslot.cache.paged.loading import load_checkpoint, load_pages
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.cache.shift.quantised import Rope
from warmslot.engine.batch_scheduler import plan_step
from warmslot.engine.device_slot import RegionStatus, Tenancy
from warmslot.engine.encoder_cache import Gallery
from warmslot.engine.leases import Lease, StaleLeaseError
from warmslot.engine.overlap import Pipeline, Result
from warmslot.engine.reuse.boundaries import Mark
from warmslot.engine.reuse.prefix import may_shift, open_region, pair_twins
from warmslot.engine.reuse.shifting import Opening, Shifter
from warmslot.engine.reuse.states import RunState
from warmslot.engine.sampling.sampler import JobSampler
from warmslot.engine.sequence import Run
from warmslot.engine.speculation.speculator import Speculator
from warmslot.engine.stats import Vitals, take_vitals
from warmslot.engine.step_budget import Pacer
from warmslot.errors import WarmslotError
from warmslot.kernels.interface import Capacity, Image, Program
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.requests import Job, Output
from warmslot.settings import DiskSettings, DraftSettings

if TYPE_CHECKING:  # they import llguidance, which an engine without grammars does not need
    from warmslot.structured.grammar_state import Guide
    from warmslot.structured.manager import Guides


class CacheSettings(NamedTuple):
    token_bytes: int
    ram_bytes: int | None = 0  # None: no limit
    identity: Identity = Identity()
    keeps_idle_pages: bool = False  # on the device, for as long as any other page can go
    disk: DiskSettings = DiskSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    rope: Rope | None = None  # given if the state is only a tail, which can be shifted


class Engine:
    """A job's life: `begin`, steps until an output has a `finish` (or `halt`, or a failure), then `end`."""

    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        vocab_size: int,
        pacer: Pacer,
        settings: CacheSettings,
        guides: "Guides | None" = None,
        gallery: Gallery | None = None,
        draft: DraftSettings = DraftSettings(),  # noqa: B008 (it is frozen)
    ) -> None:
        self._program = program
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._pacer = pacer
        self._guides = guides
        self._gallery = gallery
        self._failures: list[tuple[int, WarmslotError]] = []
        self._keeps_idle_pages = settings.keeps_idle_pages
        self.identity, self.token_bytes = settings.identity, settings.token_bytes
        self.cache = PageCache(program, capacity.pages, settings.token_bytes, settings.ram_bytes)
        self.pool = self.cache.pool
        copies = range(capacity.sequences, capacity.states)  # a slot's own state has its number
        self.checkpoints = (
            Checkpoints(self.cache, settings.checkpoints, copies, self._regions) if capacity.states else None
        )
        self._kv = settings.checkpoints.kv
        self._shifter = Shifter(self.checkpoints, settings.rope) if self.checkpoints and settings.rope else None
        self.lender = Lender(self.cache, self.identity, self.checkpoints, self._regions)
        self._saves = Saves(self.cache, settings.disk, self.checkpoints)
        self._tenancies = [Tenancy(Region(self.cache), Lease(i, -1, 0)) for i in range(capacity.sequences)]
        self._runs: dict[int, Run] = {}  # by job id, oldest first
        self._idle = [tenancy.region for tenancy in self._tenancies]  # with no run, least recently used first
        self._pipeline = Pipeline(program, self.pool, pacer)
        is_drafting = draft.drafters and capacity.draft_tokens
        self._speculator = Speculator(draft, capacity, self.cache, pacer.decoding, guides) if is_drafting else None

    def begin(self, lease: Lease, job: Job) -> int:
        """Opens a lease, which ends any older one, and starts a job under it. Answers with the tokens found cached."""
        tenancy = self._require_new(lease)
        self._close(tenancy, lease, None)
        tenancy.is_open = True
        context_tokens = self._capacity.context_tokens
        if not 0 < len(job.prompt) < context_tokens:
            raise ValueError(f"a prompt of {len(job.prompt)} tokens does not suit a context of {context_tokens}")
        if self.checkpoints and not self._shifter:
            job = replace(job, cache_reuse=0, context_shift=None)
        sampler, guide = JobSampler(job, self._vocab_size), self._guide(job)
        slot_tokens = tenancy.shared_tokens(self.identity.root(job.tenant), job.prompt)
        region, moves, found_tokens, is_state_approximate = self._open_region(tenancy, job)
        run = Run(job, lease.slot_id, region, sampler, context_tokens, time.perf_counter())
        run.moves += moves
        run.guide, run.shifter, run.sources.slot_tokens = guide, self._shifter, slot_tokens
        if self.checkpoints:
            run.state = RunState(self.checkpoints, job, region, lease.slot_id, tenancy.state_place)
            if is_state_approximate:
                run.state.become_approximate(found_tokens)
            elif found_tokens:
                found_tokens = self.find(job.tenant, region.tokens.tobytes())
        run.show(self._gallery.pictures_for(job) if self._gallery else None)
        if (cold_point := self._saves.cold_point(len(job.prompt), job.anchor_tokens)) > found_tokens:
            run.cold_point = cold_point
            if run.state:
                run.state.marks.add(Mark(cold_point))
        pair_twins(run, self._runs.values(), found_tokens)
        self._idle.remove(tenancy.region)
        tenancy.region, tenancy.run = region, run
        self._runs[job.id] = run
        self._saves.spare_slot_id = lease.slot_id
        return found_tokens

    def end(self, lease: Lease, keep_tokens: int) -> list[int]:
        """Ends a lease, stopping its job in silence, and answers with the tokens that the slot keeps.

        `keep_tokens` counts the prompt and the reply. 0 clears the slot, though its full pages stay in the cache. A
        lease may end before it has begun; the late `begin` is then refused.
        """
        tenancy = self._tenancies[lease.slot_id]
        if lease < tenancy.lease or (lease == tenancy.lease and not tenancy.is_open):
            raise StaleLeaseError(lease)
        self._close(tenancy, lease, keep_tokens)
        return tenancy.region.tokens.tolist()

    def reap(self, slot_id: int, incarnation: int) -> None:
        """Clears the region of a dead slot actor, and refuses its commands that are still on their way."""
        tenancy = self._tenancies[slot_id]
        if incarnation >= tenancy.lease.incarnation:
            self._close(tenancy, Lease(slot_id, incarnation + 1, -1), 0)
            self._saves.abandon(slot_id)

    def halt(self, job_id: int) -> Output | None:
        """Stops computing for a receiver that has hung up. The region keeps its tokens until the lease ends."""
        run = self._runs.get(job_id)
        if run is None:
            return None
        self._retire(run)
        return run.output(time.perf_counter(), None, "halted")

    def acknowledge(self, job_id: int, decoded_tokens: int, held_tokens: int = 0) -> None:
        """The receiver has taken this many tokens, so the job may run on. The last few may begin a stop string."""
        if run := self._runs.get(job_id):
            run.acknowledge(decoded_tokens, held_tokens)

    def step(self) -> list[Output]:
        """An output for each token drawn, or job that advanced. None means that nothing can until a command or a wake.

        Where the program allows it, the next step is submitted before this one is awaited, and is still in flight on
        return. After an exception none is, and each job stands at its last output.
        """
        outputs: list[Output] = []
        try:
            while not outputs:
                self._settle_guides()
                self._fail_unseen()
                starts = {run: run.region.length for run in self._runs.values()}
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
        self._program.check()

    def take_failures(self) -> list[tuple[int, WarmslotError]]:
        """The ids of the jobs that steps have halted for a fault of their own, each with its error."""
        failures, self._failures = self._failures, []
        return failures

    def regions(self) -> list[RegionStatus]:
        return [tenancy.status() for tenancy in self._tenancies]

    def vitals(self, tenant: bytes | None) -> Vitals:
        root = None if tenant is None else self.identity.root(tenant)
        return take_vitals(self.cache, self.checkpoints, self._pipeline, root)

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

    def load_point(self, job_id: int, tenant: bytes, packed: bytes) -> int | None:
        """The prompt's first page that is not in the pool. None while earlier jobs leave no room there for them all.

        Pages in RAM are loaded again, since those that follow them could only go to RAM too, and might not fit.
        """
        nodes, tokens = self.cache.tree.match(self.identity.root(tenant), packed)
        own = {node.page for node in nodes[: tokens // PAGE_TOKENS] if node.page is not None}
        earlier = (run for run in self._runs.values() if run.job.id < job_id and not run.waits_for_receiver)
        taken = {page for run in earlier for page in run.region.pages} - own
        return len(own) if len(taken) + pages_for(len(packed) // TOKEN_BYTES) <= self.pool.size else None

    def load(
        self, lease: Lease, tenant: bytes, keys: Sequence[PageKey], images: Sequence[Image], origin: Origin
    ) -> int:
        """Caches consecutive pages for a lease that is about to begin, and answers how many had room."""
        self._require_new(lease)
        return load_pages(self.cache, self._kv, self._idle, self.identity.root(tenant), keys, images, origin)

    def load_checkpoint(
        self, lease: Lease, tenant: bytes, place: Place, images: Sequence[Image], origin: Origin
    ) -> bool:
        """After the full pages before it."""
        self._require_new(lease)
        assert self.checkpoints
        root = self.identity.root(tenant)
        return load_checkpoint(self.checkpoints, self.cache, self._idle, root, place, images, origin)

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
        """Halts every job, and makes all that is unsaved due."""
        for run in list(self._runs.values()):
            self._retire(run)
        for run in filter(None, (tenancy.run for tenancy in self._tenancies)):
            run.close_state(None)
        for region in self._idle:
            region.release()
        self._saves.offer_the_rest()

    def close(self) -> None:
        self._abandon_steps()
        self._program.close()
        if self._guides:
            self._guides.close()
        if self._gallery:
            self._gallery.close()

    def _regions(self) -> list[Region]:
        return [tenancy.region for tenancy in self._tenancies]

    def _open_region(self, tenancy: Tenancy, job: Job) -> Opening:
        old, root = tenancy.region, self.identity.root(job.tenant)
        if self._shifter and may_shift(old, root, job):
            return self._shifter.open_region(old, job, tenancy.lease.slot_id, tenancy.state_tokens)
        return open_region(old, root, job)

    def _guide(self, job: Job) -> "Guide | None":
        if self._guides:
            return self._guides.guide_for(job, is_alone=not self._runs)
        if job.is_guided:
            raise ValueError("an engine that has no vocabulary cannot follow a grammar")
        return None

    def _settle_guides(self) -> None:
        if not self._guides:
            return
        guided = {run.guide: run for run in self._runs.values() if run.guide}
        self._guides.settle(guided)
        for guide, run in guided.items():
            if not guide.is_busy and guide.failure:
                self._failures.append((run.job.id, guide.failure))
                self._retire(run)

    def _fail_unseen(self) -> None:
        """The runs with a picture that cannot be encoded."""
        for run in list(self._runs.values()):
            if run.pictures and run.pictures.failure:
                self._failures.append((run.job.id, run.pictures.failure))
                self._retire(run)

    def _fill_pipeline(self) -> bool:
        """Answers whether a run has more to copy."""
        runs, batch_tokens = list(self._runs.values()), self._capacity.batch_tokens
        pipeline, speculator = self._pipeline, self._speculator
        while pipeline.has_room:
            if speculator and pipeline.is_overlapped and speculator.wants_to_draft(runs):
                break
            if self.checkpoints:
                self.checkpoints.start_step()
            plan = plan_step(runs, self._idle, self.cache, self._pacer, batch_tokens)
            if speculator and plan.lengths:
                speculator.add_drafts(plan, pipeline.is_overlapped)
            if not plan.lengths:
                return plan.is_copying
            pipeline.submit(plan)
        return False

    def _commit(self, results: list[Result]) -> list[Output]:
        """What the step did for a run that has ended meanwhile is dropped. That KV lies past its region's length."""
        now, outputs = time.perf_counter(), list[Output]()
        for run, segment, answers, hidden in results:
            if run.is_over:
                continue
            reached_tokens = run.reached_tokens
            outputs += run.commit(segment, answers, hidden, now)
            if run.job.cache_prompt:
                self._saves.follow(run.slot_id, run.region, reached_tokens, run.cold_point)
            if outputs[-1].finish:
                run.has_finished = True
                self._retire(run)
            else:
                run.shift_if_full()
        return outputs

    def _report_reuse(self, starts: dict[Run, int], outputs: list[Output]) -> list[Output]:
        """For the runs that advanced only by taking cached KV."""
        now, reported = time.perf_counter(), {output.job_id for output in outputs}
        if len(reported) == len(starts):
            return []
        grown = [run for run, start in starts.items() if run.region.length > start]
        return [run.output(now, None, None) for run in grown if run.job.id not in reported]

    def _abandon_steps(self) -> None:
        self._pipeline.abandon()
        for run in self._runs.values():
            run.abandon_steps()

    def _require_new(self, lease: Lease) -> Tenancy:
        tenancy = self._tenancies[lease.slot_id]
        if lease <= tenancy.lease:
            raise StaleLeaseError(lease)
        return tenancy

    def _close(self, tenancy: Tenancy, lease: Lease, keep_tokens: int | None) -> None:
        """With None, the slot keeps all that it has."""
        if tenancy.run and not tenancy.run.is_over:
            self._retire(tenancy.run)
        if keep_tokens == 0:
            tenancy.clear(self._saves)
        else:
            tenancy.keep(keep_tokens, self._saves, self._keeps_idle_pages)
        if self.checkpoints:
            self.checkpoints.note_change()
        if tenancy.run and tenancy.run.state:
            tenancy.state_place, tenancy.state_tokens = tenancy.run.state.final_place, tenancy.run.state.position
        tenancy.lease, tenancy.is_open, tenancy.run = lease, False, None

    def _retire(self, run: Run) -> None:
        del self._runs[run.job.id]
        run.retire()
        if self._speculator:
            self._speculator.forget(run)
        self._idle.append(run.region)
