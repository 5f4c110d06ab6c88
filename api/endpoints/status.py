"""The routes that describe the server: /health, /props and /v1/models."""

from datetime import UTC, datetime
from typing import Any

from warmslot.api.app_state import Service
from warmslot.api.http.context import Exchange
from warmslot.api.http.errors import ApiError
from warmslot.api.pipeline.request import sampling_params


async def health(service: Service, exchange: Exchange) -> None:
    ready, total, trouble = service.runtime.health()
    if not ready:
        raise ApiError(503, "no replica is ready" if service.settings.api_keys else f"no replica is ready: {trouble}")
    counts = {} if service.settings.is_lone else {"replicas": total, "replicas_ready": ready}
    await exchange.send_json({"status": "ok"} | counts)


async def props(service: Service, exchange: Exchange) -> None:
    model, tokenizer = service.model, service.model.tokenizer
    traits = service.prompter.traits
    await exchange.send_json(
        {
            "default_generation_settings": {
                "params": sampling_params(service.default_sampling, max(service.settings.max_tokens, -1)),
                "n_ctx": service.capacity.context_tokens,
            },
            "total_slots": service.runtime.slot_count,
            "model_alias": service.names[0],
            "model_path": model.path,
            "modalities": {"vision": bool(service.images), "video": False, "audio": False},
            "chat_template": model.template.source,
            "chat_template_caps": {
                "supports_tools": True,
                "supports_tool_calls": True,
                "supports_parallel_tool_calls": traits.parallel_calls or not traits.format.is_native,
                "supports_system_role": traits.system,
            },
            "chat_format": traits.format.name,
            "bos_token": "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id]),
            "eos_token": "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id]),
            "build_info": service.build,
            "device": service.settings.device,
            "fast_prefill": service.settings.fast_prefill,
            "exact": not service.settings.fast_prefill,
            "is_sleeping": False,
            "endpoint_slots": service.settings.slots_endpoint,
            "endpoint_props": False,
            "endpoint_metrics": service.settings.metrics_endpoint,
            "webui": service.settings.web_page,
        }
    )


async def models(service: Service, exchange: Exchange) -> None:
    name = service.names[0]
    capabilities = ["completion", "multimodal"] if service.images else ["completion"]
    ollama_entry = {"name": name, "model": name, "type": "model", "capabilities": capabilities}
    paging = {"has_more": False, "first_id": name, "last_id": name}
    await exchange.send_json({"object": "list", "data": [_model(service)], "models": [ollama_entry]} | paging)


async def model(service: Service, exchange: Exchange) -> None:
    if exchange.request.match_info["name"] not in service.names:
        raise ApiError(404, f"no such model: this server has {service.names[0]}")
    await exchange.send_json(_model(service))


def _model(service: Service) -> dict[str, Any]:
    weights = service.model.weights
    return {
        "id": service.names[0],
        "aliases": service.names,
        "tags": service.settings.tags,
        "object": "model",
        "created": service.created,
        "owned_by": "warmslot",
        # The Anthropic client reads the same routes.
        "type": "model",
        "display_name": service.names[0],
        "created_at": datetime.fromtimestamp(service.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": service.capacity.context_tokens - 1,
        "meta": {
            "vocab_type": service.model.tokenizer.vocab_type,
            "n_vocab": weights.config.vocab_size,
            "n_ctx": service.capacity.context_tokens,
            "n_ctx_train": weights.config.trained_context,
            "n_embd": weights.config.hidden_size,
            "n_params": service.model.parameter_count,
            "size": weights.nbytes,
        },
    }
