"""GET /slots, and POST /slots/{id}?action=save|restore|erase. Both show a tenant only its own work."""

import time
from functools import partial
from typing import Any

import msgspec

from warmslot.actors.supervision.runtime import ask_disk
from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.http.tenants import Salt
from warmslot.api.pipeline.sampling import generation_settings
from warmslot.cache.disk.slot_files import slot_file_path
from warmslot.errors import InvalidRequestError
from warmslot.scheduler.messages import SlotStatus

_COUNT_NAMES = {"save": ("n_saved", "n_written"), "restore": ("n_restored", "n_read")}  # tokens, then bytes


class _ActionBody(msgspec.Struct):
    filename: str | None = None
    cache_salt: Salt | None = None


async def slots(app: AppState, ctx: RequestContext) -> None:
    if not app.settings.status.slots_endpoint:
        raise ApiError(501, "/slots is turned off by --no-slots")
    statuses = await app.runtime.slots()
    wants_idle_slot = ctx.http_request.query.get("fail_on_no_slot", "") not in ("", "0", "false")
    if wants_idle_slot and all(status.is_processing or not status.is_ready for status in statuses):
        raise ApiError(503, "no slot available")
    tenant = ctx.tenant()
    await ctx.send_json([_slot(app, status, is_own=status.tenant == tenant) for status in statuses])


async def slot_action(app: AppState, ctx: RequestContext) -> None:
    if not app.settings.cache.slot_save_path:
        raise ApiError(501, "slot actions are off: start the server with --slot-save-path")
    request = ctx.http_request
    if request.match_info["id"] not in map(str, range(app.runtime.slot_count)):
        raise InvalidRequestError(f"Invalid slot ID: expected 0 to {app.runtime.slot_count - 1}")
    if (action := request.query.get("action")) not in ("save", "restore", "erase"):
        raise InvalidRequestError("Invalid action: expected ?action=save, restore or erase")
    body = await ctx.parse(_ActionBody, lambda body: body, absent=b"{}")
    slot_id, tenant = int(request.match_info["id"]), ctx.tenant(body.cache_salt)
    if action == "erase":
        answer = {"n_erased": await app.runtime.erase_slot(slot_id, tenant)}
    else:
        answer = await _transfer(app, action, slot_id, tenant, body.filename or "")
    await ctx.send_json({"id_slot": slot_id} | answer)


async def _transfer(app: AppState, action: str, slot_id: int, tenant: bytes, filename: str) -> dict[str, Any]:
    folder, timeout_s = app.settings.cache.slot_save_path, app.settings.hardware.device_timeout_s
    path = await ask_disk(lambda: slot_file_path(folder, tenant, filename), timeout_s)
    restore = partial(app.runtime.restore_slot, adapters=app.adapters.current)
    started_at = time.perf_counter()
    moved = await (app.runtime.save_slot if action == "save" else restore)(slot_id, tenant, path)
    timings = {f"{action}_ms": round((time.perf_counter() - started_at) * 1000, 3)}
    tokens_name, bytes_name = _COUNT_NAMES[action]
    return {"filename": filename, tokens_name: moved.tokens, bytes_name: moved.bytes, "timings": timings}


def _slot(app: AppState, status: SlotStatus, *, is_own: bool) -> dict[str, Any]:
    slot = {
        "id": status.id,
        "n_ctx": app.context_tokens,
        "speculative": app.limits.draft_tokens > 0,
        "is_processing": status.is_processing,
        "n_prompt_tokens": status.cached_tokens if is_own else 0,
    }
    if not app.settings.cluster.is_lone:
        slot |= {"replica": app.runtime.replica_of(status.id), "is_ready": status.is_ready}
    if status.sampling is None or not is_own:
        return slot
    next_token = {
        "has_next_token": status.is_processing,
        "n_remain": -1 if status.max_tokens < 0 else status.max_tokens - status.decoded_tokens,
        "n_decoded": status.decoded_tokens,
    }
    params = generation_settings(status.sampling, status.max_tokens)
    del params["logit_bias"], params["dry_sequence_breakers"]  # may quote another user of the same key
    return slot | {"id_task": status.request_id, "params": params, "next_token": [next_token]}
