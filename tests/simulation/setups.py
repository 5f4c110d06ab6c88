"""What a seed decides before its first event. Each has only some features, since faults can hide one another."""

from dataclasses import replace
from typing import NamedTuple

from tests.engine.rig import with_states
from tests.simulation.audits import DISK_PAGE_BYTES
from tests.simulation.model import HYBRID_KV, PAGE_BYTES, PLAIN_KV, TAILED_HYBRID_KV, TAILED_KV
from warmslot.cache.checkpoints.store import CheckpointSettings
from warmslot.cache.disk.index import BASE_BYTES
from warmslot.engine.speculation.draft_lengths import draft_limits
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.paging import pages_for
from warmslot.settings import DiskSettings, DraftSettings

FEATURES = (
    "tenants",
    "pins",
    "reuse",
    "shifts",
    "cancels",
    "slot actions",
    "deaths",
    "restarts",
    "disk faults",
    "wrong plans",
)
ROOMY_DISK_PAGES = 10_000
SMALL_LIMITS = {
    "warmslot.engine.reuse.prefix.MAX_COPIED_BYTES": PAGE_BYTES,
    "warmslot.engine.sequence.MAX_LEAD_TOKENS": 34,
    "warmslot.cache.disk.saves.MAX_RESCUED_BYTES": 2 * PAGE_BYTES,
    "warmslot.cache.checkpoints.store.MAX_MOVED_BYTES": 1,
    "warmslot.cache.disk.saves.MAX_WAITING_SAVES": 2,
}
"""Limits that a model of this size would never reach."""


class Setup(NamedTuple):
    features: tuple[str, ...]
    constants: dict[str, int]
    limits: EngineLimits
    steps_in_flight: int
    ram_bytes: int | None
    keeps_idle_pages: bool
    disk: DiskSettings
    disk_bytes: int
    slot_folder: str
    buffer_pages: int
    similarity: float
    max_queued: int
    checkpoints: CheckpointSettings = CheckpointSettings(PLAIN_KV)
    draft: DraftSettings = DraftSettings()
    draft_accuracy: float = 0  # of the model that drafts
    is_pipeline_parallel: bool = False

    @property
    def state_bytes(self):
        return self.checkpoints.kv.largest_state_blob_bytes(self.limits.context_tokens)

    @property
    def kinds(self):
        kv = self.checkpoints.kv
        return {"plain": not kv.has_state, "hybrid": kv.recurrent.layers > 0, "tail": kv.format.tail_tokens > 0}


def choose_setup(rng, folder):
    setup = _plain_setup(rng, folder)
    if rng.random() < 0.5:
        setup = _with_state(rng, setup)
    if rng.random() < 0.5:
        setup = _with_drafts(rng, setup)
    has_stages = rng.random() < 0.25 and set(setup.draft.drafters) <= {"ngram-simple"}
    return setup._replace(steps_in_flight=rng.choice((2, 3, 6)), is_pipeline_parallel=True) if has_stages else setup


def _with_drafts(rng, setup):
    drafters = rng.choice((("ngram-simple",), ("draft-simple",), ("draft-mtp",), ("ngram-simple", "draft-simple")))
    draft = DraftSettings(drafters, max_tokens=rng.choice((None, None, 1, 64)), min_tokens=rng.choice((0, 0, 0, 2)))
    limits = replace(setup.limits, draft_tokens=max(draft_limits(draft)))
    return setup._replace(limits=limits, draft=draft, draft_accuracy=rng.choice((0.3, 0.8, 0.97)))


def _with_state(rng, setup):
    kv = rng.choice((HYBRID_KV, TAILED_KV, TAILED_HYBRID_KV))
    ram_bytes = rng.choice((0, 2, 6, 1000)) * kv.largest_state_blob_bytes(setup.limits.context_tokens)
    checkpoints = CheckpointSettings(kv, rng.choice((0, 1, 3, 32, 32, 32)), rng.choice((0, 20, 64)), ram_bytes)
    return setup._replace(
        features=tuple(feature for feature in setup.features if feature not in ("reuse", "shifts")),
        limits=with_states(setup.limits, checkpoints.per_sequence > 0),
        checkpoints=checkpoints,
    )


def _plain_setup(rng, folder):
    slots, context_tokens = rng.choice((1, 2, 3, 4)), rng.choice((100, 192, 256, 330))
    disk = DiskSettings(
        folder=str(folder / "disk") if rng.random() < 0.6 else "",
        min_tokens=rng.choice((1, 40, 100)),
        cold_max_tokens=rng.choice((0, 200, 1000)),
        continued_interval_tokens=rng.choice((0, 50, 128)),
        boundary_trim_tokens=8,
        boundary_align_tokens=rng.choice((1, 32, 64)),
    )
    pages = pages_for(context_tokens) + rng.choice((0, 0, 1, 3, 6, 16))
    return Setup(
        features=tuple(feature for feature in FEATURES if rng.random() < 0.55),
        constants={name: value for name, value in SMALL_LIMITS.items() if rng.random() < 0.35},
        limits=EngineLimits(rng.choice((16, 50, 64, 256)), slots, context_tokens, pages),
        steps_in_flight=rng.choice((1, 2)),
        ram_bytes=rng.choice((0, 0, PAGE_BYTES, 3 * PAGE_BYTES + 100, 10 * PAGE_BYTES, None)),
        keeps_idle_pages=rng.random() < 0.3,
        disk=disk,
        disk_bytes=BASE_BYTES + rng.choice((3, 8, 20, ROOMY_DISK_PAGES)) * DISK_PAGE_BYTES,
        slot_folder=str(folder / "slots"),
        buffer_pages=rng.choice((1, 2, 8)),
        similarity=rng.choice((0, 0.1, 0.5)),
        max_queued=rng.choice((5, 100)),
    )
