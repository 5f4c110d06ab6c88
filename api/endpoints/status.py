"""The routes that describe the server: /health, /props and /v1/models."""

from datetime import UTC, datetime
from typing import Any

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.pipeline.sampling import generation_settings


async def health(app: AppState, ctx: RequestContext) -> None:
    ready, total, trouble = app.runtime.health()
    if not ready:
        raise ApiError(503, "no replica is ready" if app.settings.http.api_keys else f"no replica is ready: {trouble}")
    counts = {} if app.settings.cluster.is_lone else {"replicas": total, "replicas_ready": ready}
    await ctx.send_json({"status": "ok"} | counts)


async def props(app: AppState, ctx: RequestContext) -> None:
    model, tokenizer = app.model, app.model.tokenizer
    caps = app.renderer.caps
    await ctx.send_json(
        {
            "default_generation_settings": {
                "params": generation_settings(app.default_sampling, max(app.settings.defaults.max_tokens, -1)),
                "n_ctx": app.context_tokens,
            },
            "total_slots": app.runtime.slot_count,
            "model_alias": app.names[0],
            "model_path": model.path,
            "modalities": {"vision": bool(app.images), "video": False, "audio": False},
            "chat_template": model.template.source,
            "chat_template_caps": {
                "supports_tools": True,
                "supports_tool_calls": True,
                "supports_parallel_tool_calls": caps.parallel_calls or not caps.tool_parser.is_native,
                "supports_system_role": caps.system,
            },
            "chat_format": caps.tool_parser.name,
            "bos_token": "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id]),
            "eos_token": "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id]),
            "build_info": app.build,
            "device": app.settings.hardware.device,
            "fast_prefill": app.settings.hardware.fast_prefill,
            "exact": not app.settings.hardware.fast_prefill,
            "is_sleeping": False,
            "endpoint_slots": app.settings.status.slots_endpoint,
            "endpoint_props": False,
            "endpoint_metrics": app.settings.status.metrics_endpoint,
            "webui": app.settings.status.web_page,
        }
    )


async def models(app: AppState, ctx: RequestContext) -> None:
    name = app.names[0]
    capabilities = ["completion", "multimodal"] if app.images else ["completion"]
    ollama_entry = {"name": name, "model": name, "type": "model", "capabilities": capabilities}
    paging = {"has_more": False, "first_id": name, "last_id": name}
    await ctx.send_json({"object": "list", "data": [_model(app)], "models": [ollama_entry]} | paging)


async def model(app: AppState, ctx: RequestContext) -> None:
    if ctx.http_request.match_info["name"] not in app.names:
        raise ApiError(404, f"no such model: this server has {app.names[0]}")
    await ctx.send_json(_model(app))


def _model(app: AppState) -> dict[str, Any]:
    weights = app.model.weights
    return {
        "id": app.names[0],
        "aliases": app.names,
        "tags": app.settings.status.tags,
        "object": "model",
        "created": app.created,
        "owned_by": "warmslot",
        # The Anthropic client reads the same routes.
        "type": "model",
        "display_name": app.names[0],
        "created_at": datetime.fromtimestamp(app.created, UTC),
        "lifecycle": "active",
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
