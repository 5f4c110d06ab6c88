"""Chooses whether a model's window layers use the sliding-window cache, or keep every token in pages."""

from dataclasses import replace

from warmslot.engine.reuse.states import TRAIL_COPIES
from warmslot.kernels.kv_format import KvFormat
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings


def with_window_cache(weights: ModelWeights, settings: DeviceSettings) -> ModelWeights:
    """Lets window layers hold only their window, if the windows of all states have fewer tokens than the pool.

    That cache has one window and only f16, cannot be shifted, and resumes only from checkpoints. So layers stay in
    pages if they are quantised or shifted, or if checkpoints are off.
    """
    spec, batch, cache = weights.spec, settings.batch, settings.cache
    windows = {each.window for each in spec.attention.values() if each.window}
    needs_pages = cache.swa_full or cache.shifts_kv or cache.kv_format != KvFormat() or not cache.checkpoints
    if len(windows) != 1 or spec.layers_with("sliding") or needs_pages:
        return weights
    most_tokens = batch.slots * spec.trained_context
    pool_tokens = min(batch.context_tokens, most_tokens) or (spec.trained_context if batch.kv_unified else most_tokens)
    if state_count(settings) * windows.pop() >= pool_tokens:
        return weights
    return replace(weights, spec=spec.with_attention(keeps_window_only=True))


def state_count(settings: DeviceSettings) -> int:
    """Counts the states that a device holds where memory allows: each slot's own, and its copies."""
    return settings.batch.slots * (1 + TRAIL_COPIES * bool(settings.cache.checkpoints))
