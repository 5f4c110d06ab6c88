"""Sizes an engine for a model and this machine, and builds it."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from warmslot.engine.encoder_cache import EncoderCache
from warmslot.engine.engine import Engine
from warmslot.engine.speculation.draft_lengths import draft_limits
from warmslot.engine.step_budget import StepBudget
from warmslot.errors import NotEnoughMemoryError
from warmslot.kernels.cuda.runtime import switches
from warmslot.kernels.encoder import MAX_STEP_INPUTS, EncoderRunner, encoder_limits
from warmslot.kernels.interface import EngineLimits, ModelRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Op
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.loading.cache_setup import cache_settings
from warmslot.loading.offload import Offload
from warmslot.loading.window_cache import state_count
from warmslot.machine import available_memory_bytes, usable_cores
from warmslot.models.architecture import active_block_weights, kv_shape
from warmslot.models.decoder import prefill_layers
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings, Drafter, DraftSettings, Rank
from warmslot.speculative.building import (
    Build,
    LastPart,
    assisted_runner,
    drafter_ops,
    drafter_sizes,
    drafting_runner,
    with_drafter,
)

if TYPE_CHECKING:
    from warmslot.kernels.ranks.group import Group
    from warmslot.structured.manager import GrammarManager

log = logging.getLogger("warmslot.engine")

BASE_PROCESS_BYTES = 700 << 20
SLOT_PROCESS_BYTES = 50 << 20
GPU_RESERVE_BYTES = 512 << 20  # for the kernels' code, the graphs and the allocator's rounding
NCCL_BYTES = 512 << 20  # an estimate of its kernels and buffers
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 2048
PACKED_TOKENS = 2048
"""A request to an encoder may pack inputs up to this many tokens."""

SCORED_TOKENS = 32
"""A step computes the logprobs of this many prompt tokens. Each needs a row of logits and the sampler's room for it."""

SPLIT_GRAIN_TOKENS = 256
MIN_FITTED_TOKENS = 4096
FITTED_SHARE = 0.8
"""A context that the user did not size may take this share of the memory that the weights leave."""


class Memory(NamedTuple):
    """The memory, on the host or on a GPU, that must hold the weights and the KV pool."""

    name: str
    available_bytes: int
    working_bytes: Callable[[EngineLimits], int]  # what is needed beside the weights and the pool
    working_name: str  # what an error message calls those bytes


def host_memory(settings: DeviceSettings, kv: KvShape = KvShape()) -> Memory:  # noqa: B008 (it is frozen)
    """Counts the states of `kv` as working memory, as `gpu_memory` does."""
    process_bytes = BASE_PROCESS_BYTES + settings.batch.slots * SLOT_PROCESS_BYTES
    name = f"the processes {'and states ' * kv.has_state}of {settings.batch.slots} slots"
    own_bytes = min(available_memory_bytes(), settings.assigned.host_share_bytes or sys.maxsize)
    available_bytes = max(0, own_bytes - settings.assigned.reserved_bytes)
    return Memory("memory", available_bytes, lambda sizes: process_bytes + kv.states_bytes(sizes), name)


def gpu_memory(weights: ModelWeights, settings: DeviceSettings, free_bytes: int) -> Memory:
    from warmslot.kernels.cuda.runner import device_bytes

    offload = Offload.of(weights, settings)

    def working_bytes(limits: EngineLimits) -> int:
        ops, is_fast = offload.device_ops(), settings.hardware.fast_prefill
        own = encoder_limits(limits) if weights.spec.encoder else limits
        runner_bytes = device_bytes(ops, offload.device_kv, own, is_fast)
        if (drafter := offload.weights.drafter) and offload.is_last:
            sizes = drafter_sizes(drafter, limits, offload.device_layers)
            runner_bytes += device_bytes(drafter_ops(drafter, offload.device_layers), *sizes, is_fast, ops)
        return runner_bytes - offload.device_weight_bytes + GPU_RESERVE_BYTES + NCCL_BYTES * offload.is_split

    return Memory("GPU memory", free_bytes, working_bytes, "the buffers of a step")


class _Plan(NamedTuple):
    """An engine's limits, and the memory that they take."""

    limits: EngineLimits
    pool_tokens: int  # as -c gives them
    weight_bytes: int
    kv_bytes: int
    working_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.working_bytes


def plan_limits(weights: ModelWeights, settings: DeviceSettings, memory: Memory | None = None) -> EngineLimits:
    """Sizes the KV pool and the batch for the given memory, or else the host's. Raises if they do not fit.

    Where states are large, each slot gets fewer copies of its state, down to one. The copies after the first must fit,
    and must not take more memory than a pool that had to be cut.
    """
    kv, batch, trained = Offload.of(weights, settings).pool_kv, settings.batch, weights.spec.trained_context
    of_model = with_drafter(kv_shape(weights.spec), weights)
    memory, whole = memory or host_memory(settings, of_model), trained * (1 if batch.kv_unified else batch.slots)
    for states in state_choices(state_count(settings) if of_model.has_state else 0, batch.slots):
        plan = _plan_with(states, weights, settings, memory)
        is_cut = not batch.context_tokens and plan.pool_tokens < whole
        crowds_out_pool = is_cut and _copies_bytes(kv, plan.limits, beyond=1) > plan.kv_bytes
        if plan.needed_bytes <= memory.available_bytes and not crowds_out_pool:
            break
    else:
        missing_bytes, is_on_gpu = plan.needed_bytes - memory.available_bytes, settings.hardware.device == "cuda"
        raise NotEnoughMemoryError(_shortage(plan, kv, memory, settings), missing_bytes, is_on_gpu)
    if is_cut:
        message = "the context is cut from %d to %d tokens to fit in %s; -c sets it"
        log.warning(message, whole, plan.pool_tokens, memory.name)
    elif batch.context_tokens > whole and not weights.spec.encoder:
        hint = f"--rope-scale or --override-kv {weights.spec.architecture}.context_length=int:N raises that"
        log.warning("a slot's context is capped at the %d tokens that the model was trained on; %s", trained, hint)
    return plan.limits


def state_choices(most: int, slots: int) -> list[int]:
    """Lists the numbers of states to try. Each has one copy a slot less than the one before, and the last has one."""
    return [most, *range(most - slots, slots, -slots)]


def device_weight_bytes(weights: ModelWeights, settings: DeviceSettings) -> int:
    """Counts the vision encoder too, if it lies on the settings' device."""
    offload = Offload.of(weights, settings)
    holds_encoder = offload.samples and (settings.hardware.device != "cuda" or settings.vision.vision_on_gpu)
    return offload.device_weight_bytes + (weights.vision.nbytes if weights.vision and holds_encoder else 0)


def _plan_with(states: int, weights: ModelWeights, settings: DeviceSettings, memory: Memory) -> _Plan:
    offload, weight_bytes = Offload.of(weights, settings), device_weight_bytes(weights, settings)
    pool_tokens = settings.batch.context_tokens or _fitted_tokens(states, weights, settings, memory, weight_bytes)
    limits = _limits_for(pool_tokens, states, weights, settings)
    return _Plan(
        limits, pool_tokens, weight_bytes, limits.pages * offload.pool_kv.page_bytes, memory.working_bytes(limits)
    )


def _copies_bytes(kv: KvShape, limits: EngineLimits, beyond: int = 0) -> int:
    """Returns the memory that the states' copies take, apart from the first `beyond` of each slot."""
    fewer = replace(limits, states=min(limits.states, (1 + beyond) * limits.sequences))
    return kv.states_bytes(limits) - kv.states_bytes(fewer)


def _shortage(plan: _Plan, kv: KvShape, memory: Memory, settings: DeviceSettings) -> str:
    """Says what does not fit, and which flags would help."""
    limits, ring = plan.limits, kv.window_ring
    freed = {
        "--swa-full": (ring.pool_pages(limits) - limits.pages) * ring.pages.page_bytes,
        "--ctx-checkpoints 0": _copies_bytes(kv, limits),
    }
    return (
        f"not enough {memory.name}: {_gigabytes(plan.needed_bytes)} needed ({_gigabytes(plan.weight_bytes)} of "
        f"weights, {_gigabytes(plan.kv_bytes)} of KV for {limits.pages * PAGE_TOKENS} tokens, and "
        f"{memory.working_name}), {_gigabytes(memory.available_bytes)} available; "
        "lower -c or -np, or quantise the model"
        + ", or keep part of it on the CPU with -ngl or --n-cpu-moe" * (settings.hardware.device == "cuda")
        + "".join(f"; {flag} would free {_gigabytes(count)}" for flag, count in freed.items() if count > 0)
    )


def _fitted_tokens(
    states: int, weights: ModelWeights, settings: DeviceSettings, memory: Memory, weight_bytes: int
) -> int:
    """Sizes the pool when -c is not given. Nothing else needs a GPU's memory, so there it may fill every slot."""
    offload, batch = Offload.of(weights, settings), settings.batch
    trained, page_bytes = weights.spec.trained_context, offload.pool_kv.page_bytes
    wanted = trained * (1 if batch.kv_unified and settings.hardware.device != "cuda" else batch.slots)
    least = max(MIN_FITTED_TOKENS, settings.assigned.least_context_tokens * (1 if batch.kv_unified else batch.slots))

    if not page_bytes or weights.spec.encoder:  # a stage with only window layers has no pages
        return wanted

    def fitting(spare_bytes: int) -> int:
        return min(wanted, max(int(spare_bytes * FITTED_SHARE) // page_bytes * PAGE_TOKENS, least))

    spare_bytes = memory.available_bytes - weight_bytes
    return fitting(spare_bytes - memory.working_bytes(_limits_for(fitting(spare_bytes), states, weights, settings)))


def _limits_for(pool_tokens: int, states: int, weights: ModelWeights, settings: DeviceSettings) -> EngineLimits:
    batch, trained = settings.batch, weights.spec.trained_context
    if weights.spec.encoder:
        return _limits_of_encoder(min(pool_tokens, trained), settings)
    if batch.kv_unified:
        context_tokens = min(pool_tokens, trained)
        pages = min(pages_for(pool_tokens), batch.slots * pages_for(context_tokens))
    else:
        share = -(-pool_tokens // (batch.slots * SPLIT_GRAIN_TOKENS)) * SPLIT_GRAIN_TOKENS
        context_tokens = min(share, trained)
        pages = batch.slots * pages_for(context_tokens)
    suited_tokens = GPU_BATCH_TOKENS if settings.hardware.device == "cuda" else CPU_BATCH_TOKENS
    step_tokens = max(min(batch.batch_tokens, batch.ubatch_tokens or suited_tokens), batch.slots)
    image_tokens = min(weights.vision.two_way_tokens, context_tokens) if weights.vision else 0
    image_room = max(0, image_tokens + batch.slots - 1 - step_tokens)  # the other slots may decode in an image's step
    draft_tokens = max(draft_limits(_usable_drafters(settings.draft, weights)))
    sizes = step_tokens + image_room, batch.slots, context_tokens, pages, states
    return EngineLimits(*sizes, draft_tokens, image_room, SCORED_TOKENS)


def _limits_of_encoder(input_tokens: int, settings: DeviceSettings) -> EngineLimits:
    """A request's context holds the inputs that it packs, and a step takes a whole request. A GPU's takes several."""
    request_tokens, slots = max(input_tokens, PACKED_TOKENS), settings.batch.slots
    step_tokens = max(request_tokens, 4 * PACKED_TOKENS * (settings.hardware.device == "cuda"))
    pages = max(slots * pages_for(request_tokens + 1), pages_for(step_tokens) + MAX_STEP_INPUTS)
    return EngineLimits(step_tokens, slots, request_tokens + 1, pages)


def _usable_drafters(draft: DraftSettings, weights: ModelWeights) -> DraftSettings:
    """Names the model that drafts by what its files turned out to hold, and leaves it out if they did not open."""
    names: list[Drafter] = [name for name in draft.drafters if name == "ngram-simple"]
    if (drafter := weights.drafter) and len(names) < len(draft.drafters):
        names.append("draft-mtp" if drafter.spec.is_mtp_head or drafter.spec.assistant else "draft-simple")
    return replace(draft, drafters=tuple(names))


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"


def load_engine(
    weights: ModelWeights,
    limits: EngineLimits,
    settings: DeviceSettings,
    grammars: "GrammarManager | None" = None,
    encoder_cache: EncoderCache | None = None,
    runner: ModelRunner | None = None,
) -> Engine:
    """Loads the weights onto the settings' device, unless a `runner` has them, and builds an engine around them."""
    spec, kv = weights.spec, with_drafter(kv_shape(weights.spec), weights)
    paged, layers = spec.layers_with("full"), prefill_layers(spec)
    readers = [each for at, each in spec.attention.items() if at in layers and {at, each.kv_source} & {*paged}]
    budget = StepBudget(active_block_weights(weights), sum(2 * each.heads * each.head_size for each in readers))
    runner = runner or load_runner(weights, limits, settings)
    caching = cache_settings(weights, runner, limits, settings)
    draft = _usable_drafters(settings.draft, weights)
    engine = Engine(runner, limits, spec.vocab_size, budget, caching, grammars, encoder_cache, draft, weights.heads)
    tiers = engine.cache.tier_tokens()
    in_ram = "any number" if tiers["ram"] is None else f"{tiers['ram']:,}"
    log.info("the cache holds %s tokens in the KV pool, and %s more in RAM", f"{tiers['device']:,}", in_ram)
    if (copies := limits.states - limits.sequences) > 0:
        size = kv.largest_state_blob_bytes(limits.context_tokens)
        more = caching.checkpoints.ram_bytes // size
        log.info("it holds %d checkpoints of %.3g MB beside the pool, and %d more in RAM", copies, size / 1e6, more)
    return engine


def load_runner(weights: ModelWeights, limits: EngineLimits, settings: DeviceSettings) -> ModelRunner:
    """Builds one runner for the whole model and its drafter, however many devices they lie on."""
    offload, build = Offload.of(weights, settings), partial(build_runner, settings=settings, show_progress=True)
    if weights.drafter and weights.has_assistant:  # refuses a split before any weight is loaded
        drafter_ops(weights.drafter, ranks[-1].layers if (ranks := settings.assigned.ranks) else offload.device_layers)
    if weights.spec.encoder:
        return EncoderRunner(build(offload.device_ops(), offload.device_kv, encoder_limits(limits)), offload.device_kv)
    device: ModelRunner
    if len(ranks := settings.assigned.ranks) < 2:
        part = LastPart(weights, offload.device_layers, offload.device_ops())
        device = build(part.ops, offload.device_kv, limits)
        build_drafter: Build = partial(build, beside=device)
    elif ranks[0].shards > 1:
        from warmslot.loading.parallel.tensor import TensorParallelRunner  # it needs torch

        device = tensor = TensorParallelRunner(weights, limits, settings, build_runner)
        part, build_drafter = tensor.last_part, tensor.build_drafter
    else:
        from warmslot.loading.parallel.pipeline import PipelineParallelRunner

        device = pipeline = PipelineParallelRunner(weights, limits, settings, build_runner)
        part, build_drafter = pipeline.last_part, partial(build, beside=pipeline.last)
    target = offload.runner(partial(build, limits=limits, settings=settings.updated(device="cpu")), device)
    if not weights.drafter:
        return target
    options = weights, limits, build_drafter, settings.draft.min_probability
    return assisted_runner(target, part, *options) if weights.has_assistant else drafting_runner(target, *options)


def build_runner(
    ops: Sequence[Op],
    kv: KvShape,
    limits: EngineLimits,
    settings: DeviceSettings,
    show_progress: bool = False,
    beside: Any = None,
    group: "Group | None" = None,
) -> ModelRunner:
    """Imports a backend only here, since the front end needs neither and a CPU server needs no torch.

    `beside` is a runner of the same backend, whose weights it shares, and whose KV it may borrow.
    """
    threads = settings.hardware.threads or usable_cores()
    if settings.hardware.device == "cuda":
        from warmslot.kernels.cuda.runner import CudaRunner

        *_, rank = Rank(range(0)), *settings.assigned.ranks
        switches.turn_on(rank.switches)
        is_fast = settings.hardware.fast_prefill
        return CudaRunner(ops, kv, limits, is_fast, show_progress, threads, beside, dict(rank.choices), group)

    from warmslot.kernels.cpu.runner import CpuRunner

    return CpuRunner(ops, kv, limits, threads, show_progress, beside, group)
