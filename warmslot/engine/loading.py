"""Sizes an engine for a model and this machine, and builds it."""

import logging

from warmslot.engine.engine import Engine
from warmslot.engine.machine import available_memory_bytes, usable_cores
from warmslot.engine.pacing import Pacer
from warmslot.errors import StartupError
from warmslot.kernels.interface import PAGE_TOKENS, Capacity, pages_for
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.config import ModelWeights
from warmslot.settings import Settings

log = logging.getLogger("warmslot.engine")

BASE_PROCESS_BYTES = 700 << 20
SLOT_PROCESS_BYTES = 50 << 20
SPLIT_GRAIN_TOKENS = 256
MIN_FITTED_TOKENS = 4096
FITTED_SHARE = 0.8
"""Of the memory left beside the weights, what a context that the user did not size may take."""


def plan_capacity(weights: ModelWeights, settings: Settings) -> Capacity:
    trained, page_bytes = weights.config.trained_context, kv_shape(weights.config).page_bytes
    available = available_memory_bytes()
    fixed_bytes = weights.nbytes + BASE_PROCESS_BYTES + settings.slots * SLOT_PROCESS_BYTES

    wanted = settings.context_tokens or trained * (1 if settings.kv_unified else settings.slots)
    pool_tokens = wanted
    if not settings.context_tokens:
        fitting = int((available - fixed_bytes) * FITTED_SHARE) // page_bytes * PAGE_TOKENS
        pool_tokens = min(wanted, max(fitting, MIN_FITTED_TOKENS))
    capacity = _divide(pool_tokens, trained, settings)

    kv_bytes = capacity.pages * page_bytes
    if fixed_bytes + kv_bytes > available:
        raise StartupError(
            f"not enough memory: {_gigabytes(fixed_bytes + kv_bytes)} needed ({_gigabytes(weights.nbytes)} of weights, "
            f"{_gigabytes(kv_bytes)} of KV for {capacity.pages * PAGE_TOKENS} tokens, and the processes of "
            f"{settings.slots} slots), {_gigabytes(available)} available; lower -c or -np, or quantise the model"
        )
    if pool_tokens < wanted:
        log.warning("the context is cut from %d to %d tokens to fit in memory; -c sets it", wanted, pool_tokens)
    elif pool_tokens > capacity.pages * PAGE_TOKENS or (settings.kv_unified and pool_tokens > trained):
        log.warning("a slot's context is capped at the %d tokens that the model was trained on", trained)
    return capacity


def _divide(pool_tokens: int, trained_context: int, settings: Settings) -> Capacity:
    if settings.kv_unified:
        context_tokens = min(pool_tokens, trained_context)
        pages = min(pages_for(pool_tokens), settings.slots * pages_for(context_tokens))
    else:
        share = -(-pool_tokens // (settings.slots * SPLIT_GRAIN_TOKENS)) * SPLIT_GRAIN_TOKENS
        context_tokens = min(share, trained_context)
        pages = settings.slots * pages_for(context_tokens)
    return Capacity(max(settings.batch_tokens, settings.slots), settings.slots, context_tokens, pages)


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"


def load_engine(weights: ModelWeights, capacity: Capacity, settings: Settings) -> Engine:
    from warmslot.kernels.cpu.program import CpuProgram  # the front end sizes the engine too, and needs no numba

    config = weights.config
    threads = settings.threads or usable_cores()
    program = CpuProgram(build_ops(weights), kv_shape(config), capacity, threads, show_progress=True)
    block_weights = sum(m.rows * m.columns for name, m in weights.matrices.items() if name.startswith("blk."))
    pacer = Pacer(block_weights, 2 * config.layers * config.heads * config.head_size)
    return Engine(program, capacity, config.vocab_size, pacer)
