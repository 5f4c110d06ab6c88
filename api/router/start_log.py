"""Logs what a server has loaded."""

import logging
from collections import Counter

from warmslot.api.app_state import AppState
from warmslot.machine import usable_cores
from warmslot.version import VERSION

log = logging.getLogger("warmslot.serve")

_TIER_NAMES = {"device": "KV pool", "ram": "RAM tier", "checkpoints": "checkpoints in RAM", "disk": "disk tier"}


async def log_start(app: AppState) -> None:
    weights, runtime, hardware = app.model.weights, app.runtime, app.settings.hardware
    by_type = Counter[str]()
    for matrix in weights.matrices.values():
        by_type[matrix.type] += matrix.nbytes
    types = ", ".join(f"{count / by_type.total():.0%} {kind}" for kind, count in by_type.most_common() if count)
    model = f"{weights.spec.architecture}, {app.model.parameter_count / 1e6:,.0f}M parameters, {types}"
    log.info("warmslot %s loaded %s (%s)", VERSION, app.names[0], model)
    log.info(
        "device %s, %d threads, %d slots, a context of %d tokens for a request",
        *(hardware.device, hardware.threads or usable_cores(), runtime.slot_count, app.context_tokens),
    )
    stats = next(filter(None, (await runtime.cluster_stats()).stats), None)
    sizes = [f"{_TIER_NAMES[name]} {_size(limit)}" for name, (_, limit) in (stats.tiers if stats else {}).items()]
    log.info("%s", ", ".join([f"weights {_size(weights.nbytes)}", *sizes]))


def _size(count: int | None) -> str:
    return "without a limit" if count is None else f"{count / 2**20:,.0f} MiB"
