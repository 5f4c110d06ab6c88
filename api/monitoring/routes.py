"""The routes that show what the server is doing: /metrics and /overview."""

from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.activity import overview_fields
from warmslot.engine.messages import EngineStats
from warmslot.scheduler.messages import SlotStatus


async def metrics(app: AppState, ctx: RequestContext) -> None:
    if not app.settings.status.metrics_endpoint:
        raise ApiError(501, "/metrics is off: start the server with --metrics")
    await app.shared.gather_metrics()
    data = app.metrics.scrape(await app.runtime.cluster_stats())
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4, "Process-Start-Time-Unix": str(app.created)}
    await ctx.connection.send(data, 200, headers)


async def overview(app: AppState, ctx: RequestContext) -> None:
    """Shows the tenant's own work, and of other tenants only the slots and the room that they take."""
    if not app.settings.status.slots_endpoint:
        raise ApiError(501, "/overview is turned off by --no-slots")
    cluster_stats = await app.runtime.cluster_stats(tenant := ctx.tenant(), app.adapters.current)
    replicas = [
        {"id": number, "slots": [_slot(slot, tenant) for slot in cluster_stats.slots[number]]} | _device(stats)
        for number, stats in enumerate(cluster_stats.stats)
    ]
    load = {"n_ctx": app.context_tokens, "replicas": replicas, "queued": cluster_stats.queued_requests}
    load["is_sleeping"] = app.runtime.is_asleep
    await ctx.send_json(load | overview_fields(await app.shared.activities(app, tenant)))


def _slot(status: SlotStatus, tenant: bytes) -> dict[str, Any]:
    slot = {"id": status.id, "state": "down" if not status.is_ready else "busy" if status.is_processing else "idle"}
    if status.tenant != tenant:
        return slot
    if status.is_processing and status.is_ready:
        slot["state"] = "generating" if status.decoded_tokens else "reading"
    return slot | {"tokens": status.cached_tokens}


def _device(stats: EngineStats | None) -> dict[str, Any]:
    if stats is None or stats.prefixes is None:
        return {"is_ready": False, "tiers": [], "prefixes": [], "has_more_prefixes": False}
    tiers = [
        {"name": name, "limit_bytes": limit, "used": None if limit is None else round(used / max(1, limit), 2)}
        for name, (used, limit) in stats.tiers.items()
    ]
    branches, is_whole = stats.prefixes
    prefixes = [branch._asdict() for branch in branches]
    return {"is_ready": True, "tiers": tiers, "prefixes": prefixes, "has_more_prefixes": not is_whole}
