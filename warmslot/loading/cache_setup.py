"""Sizes an engine's cache, and computes the identity that its page hashes depend on."""

import hashlib

import numpy as np

from warmslot.cache.blobs import can_shift
from warmslot.cache.checkpoints.store import CheckpointSettings
from warmslot.cache.hashes import Identity
from warmslot.cache.shift.quantised import Rope
from warmslot.engine.engine import CacheConfig
from warmslot.kernels.drafted_kv import DraftedKv
from warmslot.kernels.interface import EngineLimits, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.machine import available_memory_bytes
from warmslot.models.architecture import kv_shape
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import with_drafter

RAM_TIER_SHARE = 0.5
"""By default, the RAM tier takes this share of what is free once the model is loaded and a CPU's pool is full."""
CHECKPOINT_SHARE = 0.25


def cache_settings(
    weights: ModelWeights, runner: ModelRunner, limits: EngineLimits, settings: DeviceSettings
) -> CacheConfig:
    kv = with_drafter(kv_shape(weights.spec), weights)
    pool_bytes = 0 if settings.hardware.device == "cuda" else limits.pages * kv.page_bytes + kv.states_bytes(limits)
    assigned = settings.assigned
    free_bytes = available_memory_bytes() // assigned.host_replicas - assigned.reserved_bytes
    spare_bytes = max(0, free_bytes - pool_bytes) // assigned.host_models
    checkpoint_mb = settings.cache.checkpoint_ram_mb
    checkpoint_bytes = int(spare_bytes * CHECKPOINT_SHARE) if checkpoint_mb is None else checkpoint_mb << 20
    checkpoints = 0 if limits.states == limits.sequences else settings.cache.checkpoints  # no state is free for a copy
    leaves_process = settings.disk.folder or settings.cache.slot_save_path or settings.assigned.has_peers
    specs = [each.spec for each in (weights, weights.drafter) if each]
    ropes = [[spec.attention[at].rope for at in spec.layers_with("full")] for spec in specs]
    frequencies = [[np.array(rope.frequencies, np.float32) for rope in each] for each in ropes]
    return CacheConfig(
        token_bytes=kv.token_bytes,
        ram_bytes=ram_tier_bytes(settings.cache.cache_ram_mb, spare_bytes),
        identity=_identify(weights, kv, runner, settings) if leaves_process else Identity(),
        keeps_idle_pages=not settings.cache.cache_idle_slots,
        disk=settings.disk,
        checkpoints=CheckpointSettings(kv, checkpoints, settings.cache.checkpoint_step_tokens, checkpoint_bytes),
        rope=Rope(*frequencies) if can_shift(kv) else None,
    )


def ram_tier_bytes(cache_ram_mb: int | None, spare_bytes: int) -> int | None:
    if cache_ram_mb is None:
        return max(0, int(spare_bytes * RAM_TIER_SHARE))
    return None if cache_ram_mb < 0 else cache_ram_mb << 20


def _identify(weights: ModelWeights, kv: KvShape, runner: ModelRunner, settings: DeviceSettings) -> Identity:
    """Hashes the KV of two tokens too, in case a compiler or a library rounds differently under the same name."""
    from warmslot.models.identity import Digests

    for position, token in enumerate((1, weights.spec.vocab_size // 2)):
        runner.run([SequenceChunk([token], position, [0])])
    is_fast = settings.hardware.fast_prefill and settings.hardware.device == "cuda"
    description = f"{runner.numerics} kv={kv.format} fast_prefill={is_fast}".encode()
    if isinstance(kv, DraftedKv) and weights.drafter:  # as numerics, so a slot file opens with another drafter or none
        description += Digests(weights.drafter.without(weights)).loaded()
    computed = runner.read_rows(0, 2) + (runner.read_state(0, 2) if kv.has_state else b"")
    digests, numerics = Digests(weights), hashlib.sha256(description + computed).digest()
    return Identity(digests.loaded(), numerics, digests.stored(), digests.in_old_slot_files(), runner.numerics)
