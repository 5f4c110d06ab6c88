"""Maps each path to its handlers, and to the form of its errors."""

from collections.abc import Awaitable, Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple

from warmslot.api.app_state import AppState
from warmslot.api.dialects import chat, completions, infill, native
from warmslot.api.dialects.anthropic import messages
from warmslot.api.dialects.responses import routes as responses
from warmslot.api.dialects.responses.writer import responses_error
from warmslot.api.endpoints import adapters, embeddings, rerank, slots, status, tokens
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ErrorForm
from warmslot.api.monitoring import routes as monitoring
from warmslot.api.pipeline.generation import count_tokens, generate
from warmslot.api.resumable import routes as streams

Handler = Callable[[AppState, RequestContext], Awaitable[None]]


class Route(NamedTuple):
    handlers: dict[str, Handler]  # by method
    error_form: ErrorForm = methodcaller("body")
    is_public: bool = False  # it needs no key
    is_polled: bool = False  # so it is logged only under --verbose


PAGE = Route({}, is_public=True, is_polled=True)
"""The server answers this route itself, since the page needs no model."""

_COUNT = {"object": "response.input_tokens"}

_ROUTES = {  # paths that share a route are separated by spaces
    "/v1/chat/completions /chat/completions": Route({"POST": partial(generate, chat.DIALECT)}),
    "/v1/chat/completions/input_tokens /chat/completions/input_tokens": Route(
        {"POST": partial(count_tokens, chat.DIALECT, _COUNT)}
    ),
    "/apply-template": Route({"POST": chat.apply_template}),
    "/v1/responses /responses": Route({"POST": partial(generate, responses.DIALECT)}, responses_error),
    "/v1/responses/input_tokens /responses/input_tokens": Route(
        {"POST": partial(count_tokens, responses.COUNTING, _COUNT)}, responses_error
    ),
    "/v1/responses/{id}": Route({"GET": responses.retrieve, "DELETE": responses.delete}, responses_error),
    "/v1/responses/{id}/input_items": Route({"GET": responses.input_items}, responses_error),
    "/v1/messages": Route({"POST": partial(generate, messages.DIALECT)}, messages.error_form),
    "/v1/messages/count_tokens": Route({"POST": partial(count_tokens, messages.COUNTING, {})}, messages.error_form),
    "/v1/completions": Route({"POST": partial(generate, completions.DIALECT)}),
    "/completion /completions": Route({"POST": partial(generate, native.DIALECT)}),
    "/infill": Route({"POST": partial(generate, infill.DIALECT)}),
    "/v1/embeddings": Route({"POST": embeddings.openai_embeddings}),
    "/embedding /embeddings": Route({"POST": embeddings.native_embeddings}),
    "/v1/rerank /v1/reranking /rerank /reranking": Route({"POST": rerank.rerank}),
    "/lora-adapters": Route({"GET": adapters.list_adapters, "POST": adapters.set_scales}),
    "/v1/stream /v1/stream/{id:.+}": Route({"GET": streams.follow, "DELETE": streams.cancel}),
    "/v1/streams/lookup": Route({"POST": streams.lookup}),
    "/tokenize": Route({"POST": tokens.tokenize}),
    "/detokenize": Route({"POST": tokens.detokenize}),
    "/health /v1/health": Route({"GET": status.health}, is_public=True, is_polled=True),
    "/ /index.html /web/{name}": PAGE,
    "/metrics": Route({"GET": monitoring.metrics}, is_polled=True),
    "/overview": Route({"GET": monitoring.overview}, is_polled=True),
    "/props": Route({"GET": status.props}),
    "/slots": Route({"GET": slots.slots}),
    "/slots/{id}": Route({"POST": slots.slot_action}),
    "/models /v1/models": Route({"GET": status.models}),
    "/v1/models/{name:.+}": Route({"GET": status.model}),
}
ROUTES = {path: route for paths, route in _ROUTES.items() for path in paths.split()}
