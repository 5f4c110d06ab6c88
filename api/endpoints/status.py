"""The routes that describe the server: /health and /props."""

from warmslot.api.app_state import BUILD, AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.pipeline.sampling import generation_settings
from warmslot.api.router.dispatch import watching
from warmslot.api.router.manager import ModelManager


async def health(models: ModelManager, ctx: RequestContext) -> None:
    """A router is healthy whatever its models do, and so is a server whose model sleeps."""
    if models.is_router or not models.models[0].is_awake:
        await ctx.send_json({"status": "ok"})
        return
    app = models.apps[0]
    ready, total, trouble = app.runtime.health()
    if not ready:
        raise ApiError(503, "no replica is ready" if app.settings.http.api_keys else f"no replica is ready: {trouble}")
    counts = {} if app.settings.cluster.is_lone else {"replicas": total, "replicas_ready": ready}
    await ctx.send_json({"status": "ok"} | counts)


async def props(models: ModelManager, ctx: RequestContext) -> None:
    if not models.is_router or ctx.http_request.query.get("model"):
        await watching(_model_props, loads=True)(models, ctx)
        return
    router = models.settings.router
    await ctx.send_json(
        {"role": "router", "max_instances": router.models_max, "models_autoload": router.autoloads, "build_info": BUILD}
    )


async def _model_props(app: AppState, ctx: RequestContext) -> None:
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
            "build_info": BUILD,
            "device": app.settings.hardware.device,
            "fast_prefill": app.settings.hardware.fast_prefill,
            "exact": not app.settings.hardware.fast_prefill,
            "is_sleeping": app.runtime.is_asleep,
            "endpoint_slots": app.settings.status.slots_endpoint,
            "endpoint_props": False,
            "endpoint_metrics": app.settings.status.metrics_endpoint,
            "webui": app.settings.status.web_page,
        }
    )
