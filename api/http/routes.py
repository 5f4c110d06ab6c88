"""Maps each path to its handlers, and to the form of its errors."""

from functools import partial
from operator import methodcaller
from typing import NamedTuple

from warmslot.api.dialects import chat, completions, infill, native
from warmslot.api.dialects.anthropic import messages
from warmslot.api.dialects.responses import routes as responses
from warmslot.api.dialects.responses.writer import responses_error
from warmslot.api.endpoints import adapters, embeddings, rerank, slots, status, tokens
from warmslot.api.http.errors import ErrorForm
from warmslot.api.monitoring import routes as monitoring
from warmslot.api.pipeline.generation import count_tokens, generate
from warmslot.api.resumable import routes as streams
from warmslot.api.router import routes as router
from warmslot.api.router.dispatch import Handler, waking, watching


class Route(NamedTuple):
    handlers: dict[str, Handler]  # by method
    error_form: ErrorForm = methodcaller("body")
    is_public: bool = False  # it needs no key
    is_polled: bool = False  # so it is logged only under --verbose
    lacking: tuple[str, ...] = ()  # the methods that only llama-server has here


PAGE = Route({}, is_public=True, is_polled=True)
MARKDOWN = Route({}, is_polled=True)
"""The server answers these routes itself, since the page needs no model."""

MODEL_EVENTS = Route({"GET": router.events}, is_polled=True)
"""This route answers while the only model is loading, and a stopping server does not wait for it."""

_COUNT = {"object": "response.input_tokens"}

_ROUTES = {  # paths that share a route are separated by spaces
    "/v1/chat/completions /chat/completions": Route({"POST": waking(partial(generate, chat.DIALECT))}),
    "/v1/chat/completions/input_tokens /chat/completions/input_tokens": Route(
        {"POST": waking(partial(count_tokens, chat.DIALECT, _COUNT))}
    ),
    "/apply-template": Route({"POST": waking(chat.apply_template)}),
    "/v1/responses /responses": Route({"POST": waking(partial(generate, responses.DIALECT))}, responses_error),
    "/v1/responses/input_tokens /responses/input_tokens": Route(
        {"POST": waking(partial(count_tokens, responses.COUNTING, _COUNT))}, responses_error
    ),
    "/v1/responses/{id}": Route({"GET": responses.retrieve, "DELETE": responses.delete}, responses_error),
    "/v1/responses/{id}/input_items": Route({"GET": responses.input_items}, responses_error),
    "/v1/messages": Route({"POST": waking(partial(generate, messages.DIALECT))}, messages.error_form),
    "/v1/messages/count_tokens": Route(
        {"POST": waking(partial(count_tokens, messages.COUNTING, {}))}, messages.error_form
    ),
    "/v1/completions": Route({"POST": waking(partial(generate, completions.DIALECT))}),
    "/completion /completions": Route({"POST": waking(partial(generate, native.DIALECT))}),
    "/infill": Route({"POST": waking(partial(generate, infill.DIALECT))}),
    "/v1/embeddings": Route({"POST": waking(embeddings.openai_embeddings)}),
    "/embedding /embeddings": Route({"POST": waking(embeddings.native_embeddings)}),
    "/v1/rerank /v1/reranking /rerank /reranking": Route({"POST": waking(rerank.rerank)}),
    "/lora-adapters": Route(
        {"GET": watching(adapters.list_adapters, loads=True), "POST": watching(adapters.set_scales, loads=True)}
    ),
    "/v1/stream /v1/stream/{id:.+}": Route({"GET": streams.follow, "DELETE": streams.cancel}),
    "/v1/streams/lookup": Route({"POST": streams.lookup}),
    "/tokenize": Route({"POST": waking(tokens.tokenize)}),
    "/detokenize": Route({"POST": waking(tokens.detokenize)}),
    "/health /v1/health": Route({"GET": status.health}, is_public=True, is_polled=True),
    "/ /index.html /web/{name}": PAGE,
    "/markdown": MARKDOWN,
    "/metrics": Route({"GET": watching(monitoring.metrics)}, is_polled=True),
    "/overview": Route({"GET": watching(monitoring.overview)}, is_polled=True),
    "/props": Route({"GET": status.props}, lacking=("POST",)),
    "/slots": Route({"GET": watching(slots.slots)}),
    "/slots/{id}": Route({"POST": waking(slots.slot_action, needs_driver=True)}),
    "/models /v1/models": Route({"GET": router.list_models}, is_polled=True, lacking=("POST", "DELETE")),
    "/models/load": Route({"POST": router.load}),
    "/models/unload": Route({"POST": router.unload}),
    "/models/sse": MODEL_EVENTS,
    "/v1/models/{name:.+}": Route({"GET": router.show_model}),
    "/v1/chat/completions/control /audio/transcriptions /v1/audio/transcriptions /audio/speech /v1/audio/speech /tts "
    "/v1/realtime /v1/systemone /cors-proxy /tools": Route({}, lacking=("GET", "POST")),
}
ROUTES = {path: route for paths, route in _ROUTES.items() for path in paths.split()}
