"""The routes that list, load and unload models, and report changes of their status."""

from datetime import UTC, datetime
from typing import Any

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext, sse
from warmslot.api.http.errors import ApiError
from warmslot.api.router.dispatch import NamedModel, is_set
from warmslot.api.router.manager import ModelManager
from warmslot.api.router.served_model import ServedModel


async def list_models(models: ModelManager, ctx: RequestContext) -> None:
    if models.is_router and is_set(ctx, "reload"):
        await models.reload()
    entries = [_entry(models, each) for each in models.models]
    ollama_entries = [
        {
            "name": each.name,
            "model": each.name,
            "type": "model",
            "capabilities": ["completion", "multimodal"] if _reads_images(each) else ["completion"],
        }
        for each in models.models
    ]
    names = [entry["id"] for entry in entries] or [None]
    paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    await ctx.send_json({"object": "list", "data": entries, "models": ollama_entries} | paging)


async def show_model(models: ModelManager, ctx: RequestContext) -> None:
    await ctx.send_json(_entry(models, models.find(ctx.http_request.match_info["name"])))


async def load(models: ModelManager, ctx: RequestContext) -> None:
    """Answers at once, as llama-server does. The list of models and the events tell how the load ends."""
    if (served := await _in_body(models, ctx)).is_awake:
        raise ApiError(400, f"model {served.name} is already running")
    models.load(served)
    await ctx.send_json({"success": True})


async def unload(models: ModelManager, ctx: RequestContext) -> None:
    served = await _in_body(models, ctx)
    if not served.app and not served.loading:
        raise ApiError(400, f"model {served.name} is not running")
    await models.unload(served)
    await ctx.send_json({"success": True})


async def events(models: ModelManager, ctx: RequestContext) -> None:
    """Sends each model's status, and then its changes. A client that reads slowly misses states, but not the last."""

    def current() -> tuple[dict[str, dict[str, Any]], int]:
        return {each.name: {"status": each.status} | _failure(each) for each in models.models}, models.reloads

    await ctx.connection.begin_events()
    seen = dict[str, dict[str, Any]](), models.reloads
    async with ctx.pinging(lambda: b":\n\n", models.settings.http.ping_interval_s):
        while ctx.http_request.method != "HEAD":
            (before, reloads_before), (now, reloads) = seen, (seen := current())
            changes = [_status_event(name, now[name], name in before) for name in now if now[name] != before.get(name)]
            changes += [{"model": name, "event": "model_remove"} for name in before if name not in now]
            changes += [{"model": "*", "event": "models_reload"}] if reloads != reloads_before else []
            await ctx.send_events(b"".join(map(sse, changes)))
            await models.until(lambda: current() != seen)


async def _in_body(models: ModelManager, ctx: RequestContext) -> ServedModel:
    if not models.is_router:
        raise ApiError(501, "loading and unloading need a router: start with --models-dir or --models-preset")
    served = models.find(await ctx.parse(NamedModel, lambda body: body.model or ""))
    ctx.model_name = served.name
    return served


def _status_event(name: str, data: dict[str, Any], is_change: bool) -> dict[str, Any]:
    """llama-server announces the start of a load under one name, and all later changes under another."""
    kind = "status_change" if is_change and data["status"] != "loading" else "model_status"
    return {"model": name, "event": kind, "data": data}


def _failure(served: ServedModel) -> dict[str, Any]:
    has_failed = served.failure and served.status != "loading"
    return {"failed": True, "exit_code": 1, "error": served.failure} if has_failed else {}


def _reads_images(served: ServedModel) -> bool:
    return bool(served.app.images if served.app else served.listing.settings.vision.mmproj)


def _entry(models: ModelManager, served: ServedModel) -> dict[str, Any]:
    status, created = served.listing.settings.status, models.shared.created
    entry: dict[str, Any] = {
        "id": served.name,
        "aliases": status.aliases or [served.name],
        "tags": status.tags,
        "object": "model",
        "created": created,
        "owned_by": "warmslot",
        "architecture": {
            "input_modalities": ["text", "image"] if _reads_images(served) else ["text"],
            "output_modalities": ["text"],
        },
        # The Anthropic client reads the same routes.
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
    }
    if models.is_router:
        entry["source"] = served.listing.source
        entry["status"] = {"value": served.status, "args": ["warmslot", *served.listing.arguments]} | _failure(served)
    return entry | (_sizes(served.app) if served.app else {})


def _sizes(app: AppState) -> dict[str, Any]:
    weights = app.model.weights
    return {
        "max_input_tokens": app.context_tokens - 1,
        "meta": {
            "vocab_type": app.model.tokenizer.vocab_type,
            "n_vocab": weights.spec.vocab_size,
            "n_ctx": app.context_tokens,
            "n_ctx_train": weights.spec.trained_context,
            "n_embd": weights.spec.hidden_size,
            "n_params": app.model.parameter_count,
            "size": weights.nbytes,
        },
    }
